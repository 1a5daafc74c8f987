//! What a report needs to know about a guest's system calls. Every part is bounded.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::io::Errno;

use crate::{Error, Refusal};

const MAX_ENTRIES: usize = 16;
const MAX_STDERR: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Record {
    /// The missing grants, and then the refusals that are only listed.
    refusals: Vec<Refusal>,
    missing_grants: usize,
    /// How many requests have been refused. No rollback resets this.
    total_refused: u64,
    rejected: Vec<(PathBuf, String)>,
    stderr: Vec<u8>,
    child_reports: Vec<Arc<Error>>,
    /// The guest has been refused memory in this call.
    is_starved: bool,
}

impl Record {
    /// Lists a refusal that the guest can be trusted to cope with, or to report.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.total_refused += 1;
        if !self.missing_grants().contains(&refusal) {
            keep_latest(&mut self.refusals, self.missing_grants, refusal);
        }
    }

    /// Lists a request that no grant would allow, and fails it with `errno`.
    pub fn unsupported<T, E: From<Errno>>(
        &mut self,
        what: impl Into<Cow<'static, str>>,
        errno: Errno,
    ) -> Result<T, E> {
        self.refuse(Refusal::Unsupported(what.into()));
        Err(errno.into())
    }

    /// Fails a request, and with it the call.
    pub fn refuse_outright<T, E: From<Errno>>(&mut self, refusal: Refusal) -> Result<T, E> {
        self.miss_grant(refusal);
        Err(Errno::PERM.into())
    }

    /// Notes a refusal that could change the answer, and so fails the call.
    pub fn miss_grant(&mut self, refusal: Refusal) {
        self.total_refused += 1;
        self.list_missing_grant(refusal);
    }

    fn list_missing_grant(&mut self, refusal: Refusal) {
        if self.missing_grants < MAX_ENTRIES && !self.missing_grants().contains(&refusal) {
            self.refusals.retain(|earlier| *earlier != refusal);
            self.refusals.insert(self.missing_grants, refusal);
            self.missing_grants += 1;
        }
    }

    /// The first 16 refusals that fail the call.
    pub fn missing_grants(&self) -> &[Refusal] {
        &self.refusals[..self.missing_grants]
    }

    /// The missing grants, and then the last 16 other refusals, oldest first.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    #[inline(always)]
    pub fn total_refused(&self) -> u64 {
        self.total_refused
    }

    /// The last 16 files that the loader found and could not use, each with the reason.
    pub fn rejected(&self) -> &[(PathBuf, String)] {
        &self.rejected
    }

    /// The last 4 KiB that the guest wrote to its standard error.
    pub fn stderr(&self) -> &[u8] {
        &self.stderr
    }

    /// The first 16 reports of children.
    pub fn child_reports(&self) -> &[Arc<Error>] {
        &self.child_reports
    }

    pub fn report_child(&mut self, report: Error) {
        if self.child_reports.len() < MAX_ENTRIES {
            tracing::warn!(%report, "a guest's child has ended badly");
            self.child_reports.push(Arc::new(report));
        }
    }

    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    #[inline(always)]
    pub fn set_starved(&mut self, is_starved: bool) {
        self.is_starved = is_starved;
    }

    /// Starts again with only a checkpoint's missing grants.
    #[inline]
    pub fn reset(&mut self, missing_grants: &[Refusal]) {
        self.refusals.clear();
        self.missing_grants = 0;
        self.rejected.clear();
        self.stderr.clear();
        missing_grants.iter().for_each(|refusal| self.list_missing_grant(refusal.clone()));
        self.child_reports.clear();
    }

    pub fn reject(&mut self, path: PathBuf, reason: String) {
        keep_latest(&mut self.rejected, 0, (path, reason));
    }

    pub fn append_stderr(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(MAX_STDERR)..];
        self.stderr.drain(..(self.stderr.len() + bytes.len()).saturating_sub(MAX_STDERR));
        self.stderr.extend_from_slice(bytes);
    }
}

/// Adds an entry, and drops the oldest one after the first `kept` if the list is full.
fn keep_latest<T: PartialEq>(entries: &mut Vec<T>, kept: usize, entry: T) {
    entries.retain(|earlier| *earlier != entry);
    if entries.len() == kept + MAX_ENTRIES {
        entries.remove(kept);
    }
    entries.push(entry);
}
