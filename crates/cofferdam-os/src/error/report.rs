//! The link from an error to a guest's crash report. A trait, so that vaults need no unwinder.

use std::fmt::{self, Formatter};
use std::path::PathBuf;
use std::sync::Arc;

use super::refusal::shell_word;
use super::{Error, Frame, Refusal};

/// The state that a guest left, and the work that explains it.
pub trait Report: Send + Sync {
    fn facts(&self) -> Facts<'_>;

    /// The guest's frames. The first call may be slow, since it unwinds.
    fn backtrace(&self) -> &[Frame];

    fn fingerprint(&self) -> String;

    /// One line: what happened, and where.
    fn write_headline(&self, f: &mut Formatter<'_>) -> fmt::Result;

    /// The rest of the full report. Each line starts with a line break.
    fn write_details(&self, f: &mut Formatter<'_>) -> fmt::Result;
}

/// A core file of a guest. It displays as the command that opens it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreFile {
    /// The core file itself.
    pub path: PathBuf,
    /// The program to give the debugger. For a library, that is a stub beside the core file.
    pub program: PathBuf,
}

impl fmt::Display for CoreFile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "gdb {} {}", shell_word(&self.program), shell_word(&self.path))
    }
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
