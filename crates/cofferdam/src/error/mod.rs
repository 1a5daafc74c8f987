//! Errors, and the reports that they carry.
//!
//! A failed call has to be cheap, so an error holds only the raw state of the guest. Unwinding,
//! looking up names and formatting wait until somebody asks.

mod abort;
mod crash;
mod demangle;
mod escape;
mod frame;
mod interface;
mod kind;
mod refusal;
mod report;
mod serde;
#[cfg(test)]
mod tests;
mod unwind;

use std::sync::OnceLock;

pub(crate) use crash::{Crash, Module};
pub(crate) use escape::Escaped;
pub use frame::Frame;
pub use interface::Interface;
pub use kind::ErrorKind;
pub use refusal::Refusal;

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
/// `{:#}` and `{:?}` give the full report, which adds the causes, the guest's backtrace, the end
/// of its standard error and what its policy refused. All three escape control characters, so they
/// are safe to print. The accessors return what the guest left, unescaped.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    /// Empty for a crash, which describes itself.
    message: String,
    crash: Option<Crash>,
    backtrace: OnceLock<Vec<Frame>>,
    /// Innermost first.
    context: Vec<String>,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_parts(kind, message.into(), None)
    }

    /// The operating system refused something that we needed in order to `action`.
    pub(crate) fn system(action: &str, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let fix = match cause.raw_os_error() {
            Some(libc::EMFILE) => ": raise `ulimit -n`",
            Some(libc::EBADF) => ": if the host has closed its descriptors, make this again",
            Some(libc::EFBIG) => ": lift `ulimit -f`, which also covers files in memory",
            _ => "",
        };
        Self::new(ErrorKind::System, format!("cannot {action}: {cause}{fix}"))
    }

    /// Costs one allocation.
    pub(crate) fn crashed(crash: Crash) -> Self {
        Self::from_parts(crash.kind, String::new(), Some(crash))
    }

    fn from_parts(kind: ErrorKind, message: String, crash: Option<Crash>) -> Self {
        let (backtrace, context, source) = Default::default();
        Self(Box::new(Inner { kind, message, crash, backtrace, context, source }))
    }

    /// Attaches the error that led to this one, such as a callback's own.
    pub(crate) fn with_source(mut self, source: Box<dyn std::error::Error + Send + Sync>) -> Self {
        self.0.source = Some(source);
        self
    }

    /// Puts `what` and a colon before the message, as in "while loading libfoo.so: ...".
    pub(crate) fn context(mut self, what: impl Into<String>) -> Self {
        self.0.context.push(what.into());
        self
    }

    /// A guest that gives up after a refusal has most likely done so because of it. A crash stays
    /// a crash.
    pub(crate) fn or_refused(mut self) -> Self {
        use ErrorKind::{Exited, Failed, Panic, UncaughtException};
        let gave_up = matches!(self.kind(), Exited | Failed | Panic | UncaughtException);
        if gave_up && !self.missing_grants().is_empty() {
            self.0.kind = ErrorKind::Refused;
        }
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the guest said as it panicked or [failed](crate::guest::fail).
    pub fn message(&self) -> Option<&str> {
        let text = self.crash().map_or(Some(&*self.0.message), |crash| crash.detail.as_deref());
        text.filter(|_| matches!(self.kind(), ErrorKind::Panic | ErrorKind::Failed))
    }

    /// The guest address that was read, written or jumped to, if the CPU gave one.
    pub fn address(&self) -> Option<u64> {
        self.crash()?.address
    }

    /// The signal that ended the guest, or would have ended it as a process of its own.
    pub fn signal(&self) -> Option<i32> {
        self.crash()?.signal
    }

    /// The status that the guest passed to `exit`.
    pub fn exit_status(&self) -> Option<i32> {
        self.crash()?.exit_status
    }

    /// The guest's calls in progress, innermost first. Empty if no guest was running.
    ///
    /// It is worked out on first use, and covers at most 64 frames and 16 KiB of stack. A hostile
    /// guest can forge it.
    pub fn backtrace(&self) -> &[Frame] {
        // A call that ends only in a refusal has returned.
        let crash = self.crash().filter(|crash| crash.kind != ErrorKind::Refused);
        self.0.backtrace.get_or_init(|| crash.map(unwind::backtrace).unwrap_or_default())
    }

    /// The end of what the guest wrote to its standard error.
    pub fn stderr(&self) -> &[u8] {
        self.crash().map_or(&[], |crash| &crash.stderr)
    }

    /// What the guest recently asked for and its policy did not allow.
    pub fn refusals(&self) -> &[Refusal] {
        self.crash().map_or(&[], |crash| &crash.refusals)
    }

    /// Those of the [refusals](Self::refusals) that could have changed the guest's answer: the
    /// first 16, oldest first.
    pub fn missing_grants(&self) -> &[Refusal] {
        self.crash().map_or(&[], |crash| &crash.refusals[..crash.missing_grants])
    }

    fn crash(&self) -> Option<&Crash> {
        self.0.crash.as_ref()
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
