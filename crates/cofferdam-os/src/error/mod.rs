//! Errors.
//!
//! A failed call has to be cheap, so an error holds the guest's raw state, as a [`Report`].
//! Unwinding, looking up names and formatting wait until somebody asks.

mod escape;
mod frame;
mod kind;
mod refusal;
mod report;
mod serde;

use std::error::Error as _;
use std::fmt;

pub use escape::Escaped;
pub use frame::{Frame, Location};
pub use kind::ErrorKind;
pub use refusal::Refusal;
pub use report::{CoreFile, Facts, Report};

const MAX_CAUSES: usize = 32;

/// The result of anything that Cofferdam does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call, or anything else, failed.
///
/// `{}` gives one line:
///
/// ```text
/// bad read of 0x8 in crc32_z+0x5e (libz.so.1.2.13)
/// ```
///
/// `{:#}` and `{:?}` give the full report, which adds the causes, the fingerprint, the guest's
/// backtrace, the end of its standard error and what its policy refused. All three escape control
/// characters, so they are safe to print. The accessors return what the guest left, unescaped.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    /// Empty if there is a report, which describes itself.
    message: String,
    report: Option<Box<dyn Report>>,
    /// Innermost first.
    context: Vec<String>,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
    /// If the policy asks for a core file: that file, or why there is none.
    core_file: Option<Box<Result<CoreFile, String>>>,
}

impl Error {
    /// An error that no guest caused, for code that is built on Cofferdam.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (message, context) = (message.into(), Vec::new());
        Self(Box::new(Inner {
            kind,
            message,
            report: None,
            context,
            source: None,
            core_file: None,
        }))
    }

    /// The operating system refused something that was needed in order to `action`.
    pub fn system(action: &str, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let fix = match cause.raw_os_error() {
            Some(libc::EMFILE) => ": raise `ulimit -n`",
            Some(libc::EBADF) => ": if the host has closed its descriptors, make this again",
            Some(libc::EFBIG) => ": lift `ulimit -f`, which also covers files in memory",
            _ => "",
        };
        Self::new(ErrorKind::System, format!("cannot {action}: {cause}{fix}"))
    }

    /// Attaches the error that led to this one, such as a callback's own.
    pub fn with_source(mut self, source: Box<dyn std::error::Error + Send + Sync>) -> Self {
        self.0.source = Some(source);
        self
    }

    /// Puts `what` and a colon before the message, as in "while loading libfoo.so: ...".
    pub fn context(mut self, what: impl Into<String>) -> Self {
        self.0.context.push(what.into());
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the guest said as it panicked or called `guest::fail`.
    pub fn message(&self) -> Option<&str> {
        let text = self.0.report.as_ref().map_or(Some(&*self.0.message), |it| it.facts().detail);
        text.filter(|_| matches!(self.kind(), ErrorKind::Panic | ErrorKind::Failed))
    }

    /// The guest address that was read, written or jumped to, if the CPU gave one.
    pub fn address(&self) -> Option<u64> {
        self.facts().address
    }

    /// The signal that ended the guest, or would have ended it as a process of its own.
    pub fn signal(&self) -> Option<i32> {
        self.facts().signal
    }

    /// The status that the guest passed to `exit`.
    pub fn exit_status(&self) -> Option<i32> {
        self.facts().exit_status
    }

    /// The guest's calls in progress, innermost first. Empty if no guest was running.
    ///
    /// The backtrace is worked out on first use, which reads any debug information. It covers at
    /// most 16 KiB of stack and 64 frames, besides the inlined ones. A hostile guest can forge it.
    pub fn backtrace(&self) -> &[Frame] {
        self.0.report.as_ref().map_or(&[], |report| report.backtrace())
    }

    /// Sixteen hexadecimal digits that are the same for the same bug on every run, for grouping
    /// crashes. `None` if no guest was running.
    pub fn fingerprint(&self) -> Option<String> {
        self.0.report.as_ref().map(|report| report.fingerprint())
    }

    /// The core file of the first crash with this fingerprint, if the policy asks for core files.
    pub fn core_file(&self) -> Option<&CoreFile> {
        self.0.core_file.as_deref()?.as_ref().ok()
    }

    /// The end of what the guest wrote to its standard error.
    pub fn stderr(&self) -> &[u8] {
        self.facts().stderr
    }

    /// What the guest recently asked for and its policy did not allow.
    pub fn refusals(&self) -> &[Refusal] {
        self.facts().refusals
    }

    /// Those of the [refusals](Self::refusals) that could have changed the guest's answer: the
    /// first 16, oldest first.
    pub fn missing_grants(&self) -> &[Refusal] {
        self.facts().missing_grants
    }

    /// The reports of the guest's child processes that crashed, or outlasted a program: the first 16.
    pub fn child_reports(&self) -> &[std::sync::Arc<Self>] {
        self.facts().child_reports
    }

    fn facts(&self) -> Facts<'_> {
        self.0.report.as_ref().map(|report| report.facts()).unwrap_or_default()
    }

    fn write_headline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for what in self.0.context.iter().rev() {
            write!(f, "{}: ", Escaped::text(what))?;
        }
        match &self.0.report {
            Some(report) => report.write_headline(f),
            None => write!(f, "{}", Escaped::text(&self.0.message)),
        }
    }
}

/// The error for a guest's ending.
pub fn from_report(kind: ErrorKind, report: impl Report + 'static) -> Error {
    let mut error = Error::new(kind, String::new());
    error.0.report = Some(Box::new(report));
    error
}

/// Notes the error's core file, or why there is none.
pub fn with_core_file(mut error: Error, file: Result<CoreFile, String>) -> Error {
    error.0.core_file = Some(Box::new(file));
    error
}

/// Changes the kind to `Refused` if the guest gave up after a refusal. A crash keeps its kind.
pub fn blame_refusal(mut error: Error) -> Error {
    use ErrorKind::{Exited, Failed, Panic, UncaughtException};
    let gave_up = matches!(error.kind(), Exited | Failed | Panic | UncaughtException);
    if gave_up && !error.missing_grants().is_empty() {
        error.0.kind = ErrorKind::Refused;
    }
    error
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { fmt::Debug::fmt(self, f) } else { self.write_headline(f) }
    }
}

/// The full report, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_headline(f)?;
        for cause in std::iter::successors(self.source(), |&cause| cause.source()).take(MAX_CAUSES)
        {
            write!(f, "\ncaused by: {}", Escaped::text(&cause.to_string()))?;
        }
        let Some(report) = &self.0.report else { return Ok(()) };
        write!(f, "\nfingerprint: {}", report.fingerprint())?;
        match self.0.core_file.as_deref() {
            Some(Ok(file)) => write!(f, "\ncore file: {file}")?,
            Some(Err(why)) => write!(f, "\ncore file: {}", Escaped::text(why))?,
            None => {}
        }
        report.write_details(f)
    }
}

/// Wraps the error, which `downcast` or `get_ref` gives back.
impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Timeout => std::io::ErrorKind::TimedOut,
            ErrorKind::OutOfMemory => std::io::ErrorKind::OutOfMemory,
            ErrorKind::Refused => std::io::ErrorKind::PermissionDenied,
            _ => std::io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<Error>();
    assert!(size_of::<Result<()>>() == size_of::<usize>());
};
