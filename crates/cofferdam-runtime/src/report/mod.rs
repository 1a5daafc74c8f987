//! Explaining how a guest ended. Unwinding and looking up names wait until somebody asks.

mod abort;
mod crash;
mod demangle;
mod frames;
#[cfg(test)]
mod tests;
mod text;
mod unwind;

use std::fmt::{self, Formatter};

use cofferdam_os::error::{self, Facts, Frame, Report};
use cofferdam_os::fork::OnceLock;

pub(crate) use self::abort::kind_of_abort;
pub(crate) use self::crash::Crash;
pub use self::crash::Module;
pub(crate) use self::frames::symbolize;
use crate::{Error, ErrorKind};

struct LazyReport {
    crash: Crash,
    backtrace: OnceLock<Vec<Frame>>,
}

impl From<Crash> for Error {
    fn from(crash: Crash) -> Self {
        error::from_report(crash.kind, LazyReport { crash, backtrace: OnceLock::new() })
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
        match self.crash.kind {
            // A call that ends only in a refusal has returned.
            ErrorKind::Refused => &[],
            _ => self.backtrace.get().unwrap_or_else(|| {
                // Unwinding is too slow for forks to wait for, so racing threads each do it.
                let frames = unwind::backtrace(&self.crash);
                self.backtrace.get_or_init(|| frames)
            }),
        }
    }

    fn write_headline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        text::headline(f, self)
    }

    fn write_details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        text::details(f, self)
    }
}
