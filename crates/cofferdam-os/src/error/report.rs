//! The link from an error to a guest's crash report. A trait, so that vaults need no unwinder.

use std::fmt::{self, Formatter};
use std::sync::Arc;

use super::{Error, Frame, Refusal};

/// The state that a guest left, and the work that explains it.
pub trait Report: Send + Sync {
    fn facts(&self) -> Facts<'_>;

    /// The guest's frames. The first call may be slow, since it unwinds.
    fn backtrace(&self) -> &[Frame];

    /// One line: what happened, and where.
    fn write_headline(&self, f: &mut Formatter<'_>) -> fmt::Result;

    /// The rest of the full report. Each line starts with a line break.
    fn write_details(&self, f: &mut Formatter<'_>) -> fmt::Result;
}

/// What the accessors of [`Error`] return.
#[derive(Default)]
pub struct Facts<'a> {
    pub detail: Option<&'a str>,
    pub address: Option<u64>,
    pub signal: Option<i32>,
    pub exit_status: Option<i32>,
    pub stderr: &'a [u8],
    pub refusals: &'a [Refusal],
    pub missing_grants: &'a [Refusal],
    pub child_reports: &'a [Arc<Error>],
}
