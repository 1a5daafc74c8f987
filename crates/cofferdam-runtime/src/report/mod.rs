//! Explaining how a guest ended. Each step waits until somebody asks: the first line and the
//! fingerprint need unwinding and symbols, and only the backtrace needs debug information.

mod abort;
pub(crate) mod core_file;
mod crash;
mod debug_files;
mod demangle;
mod dwarf;
mod dwarf_tables;
mod fingerprint;
mod frames;
#[cfg(test)]
mod tests;
mod text;
mod unwind;

use std::fmt::{self, Formatter};
use std::time::Instant;

use cofferdam_os::error::{self, Facts, Frame, Report};
use cofferdam_os::fork::OnceLock;

pub(crate) use self::abort::kind_of_abort;
pub(crate) use self::crash::Crash;
pub use self::crash::Module;
pub(crate) use self::frames::symbolize;
use crate::{Error, ErrorKind};

struct LazyReport {
    crash: Crash,
    /// The frames on the stack, by their symbols, each with an address in its current instruction.
    frames: OnceLock<(Vec<Frame>, Vec<u64>)>,
    /// The same with source lines, and with the functions that are inlined into them.
    backtrace: OnceLock<Vec<Frame>>,
}

impl LazyReport {
    fn frames(&self) -> &(Vec<Frame>, Vec<u64>) {
        lazily(&self.frames, || match self.crash.kind {
            // A call that ends only in a refusal has returned.
            ErrorKind::Refused => Default::default(),
            _ => unwind::backtrace(&self.crash),
        })
    }
}

/// This work is too slow for forks to wait for, so racing threads each do it.
fn lazily<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = make();
        cell.get_or_init(|| value)
    })
}

impl From<Crash> for Error {
    fn from(crash: Crash) -> Self {
        let (frames, backtrace) = (OnceLock::new(), OnceLock::new());
        error::from_report(crash.kind, LazyReport { crash, frames, backtrace })
    }
}

impl Report for LazyReport {
    fn facts(&self) -> Facts<'_> {
        let crash = &self.crash;
        Facts {
            detail: crash.detail.as_deref(),
            address: crash.address,
            signal: crash.signal,
            exit_status: crash.exit_status,
            stderr: &crash.stderr,
            refusals: &crash.refusals,
            missing_grants: &crash.refusals[..crash.missing_grants],
            child_reports: &crash.children,
        }
    }

    fn backtrace(&self) -> &[Frame] {
        let (frames, instructions) = self.frames();
        lazily::<Vec<_>>(&self.backtrace, || {
            let deadline = Instant::now() + dwarf::TIME_LIMIT;
            let expand =
                |(frame, &at)| frames::with_source(frame, at, self.crash.module_at(at), deadline);
            frames.iter().zip(instructions).flat_map(expand).collect()
        })
    }

    fn fingerprint(&self) -> String {
        fingerprint::of(&self.crash, &self.frames().0)
    }

    fn write_headline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        text::headline(f, self)
    }

    fn write_details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        text::details(f, self)
    }
}
