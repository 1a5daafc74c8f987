//! What a report needs to know about a guest's system calls. Every part is bounded.

use std::path::PathBuf;

use crate::Refusal;

const MAX_ENTRIES: usize = 16;
const MAX_STDERR: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Record {
    /// The missing grants, and then the refusals that are only listed.
    refusals: Vec<Refusal>,
    missing_grants: usize,
    rejected: Vec<(PathBuf, String)>,
    stderr: Vec<u8>,
}

impl Record {
    /// Lists a refusal that the guest can be trusted to cope with, or to report.
    pub fn refuse(&mut self, refusal: Refusal) {
        if !self.missing_grants().contains(&refusal) {
            keep_latest(&mut self.refusals, self.missing_grants, refusal);
        }
    }

    /// Notes a refusal that could change the answer, and so fails the call.
    pub fn miss_grant(&mut self, refusal: Refusal) {
        if self.missing_grants < MAX_ENTRIES && !self.missing_grants().contains(&refusal) {
            self.refusals.retain(|earlier| *earlier != refusal);
            self.refusals.insert(self.missing_grants, refusal);
            self.missing_grants += 1;
        }
    }

    /// The first 16.
    pub fn missing_grants(&self) -> &[Refusal] {
        &self.refusals[..self.missing_grants]
    }

    /// The missing grants, and then the last 16 other refusals, oldest first.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    /// The last 16 files that the loader found and could not use, each with the reason.
    pub fn rejected(&self) -> &[(PathBuf, String)] {
        &self.rejected
    }

    /// The last 4 KiB that the guest wrote to its standard error.
    pub fn stderr(&self) -> &[u8] {
        &self.stderr
    }

    #[inline]
    pub fn clear(&mut self) {
        self.refusals.clear();
        self.missing_grants = 0;
        self.rejected.clear();
        self.stderr.clear();
    }

    pub(super) fn reject(&mut self, path: PathBuf, reason: String) {
        keep_latest(&mut self.rejected, 0, (path, reason));
    }

    pub(super) fn append_stderr(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(MAX_STDERR)..];
        self.stderr.drain(..(self.stderr.len() + bytes.len()).saturating_sub(MAX_STDERR));
        self.stderr.extend_from_slice(bytes);
    }
}

/// Leaves the first `kept` entries alone.
fn keep_latest<T: PartialEq>(entries: &mut Vec<T>, kept: usize, entry: T) {
    entries.retain(|earlier| *earlier != entry);
    if entries.len() == kept + MAX_ENTRIES {
        entries.remove(kept);
    }
    entries.push(entry);
}
