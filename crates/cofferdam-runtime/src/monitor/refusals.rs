//! Who may see a guest's refusals.
//!
//! A refusal tells that a path exists, which no guest may learn. So while the host works for a
//! guest, as in a nested call, refusals are kept from that guest and fail its own call instead.

use std::cell::RefCell;
use std::path::Path;

use super::Monitor;
use super::ending::Ending;
use crate::{Error, Refusal, Result};

thread_local! {
    /// While this thread works for a guest, the grants that were found missing meanwhile.
    static FOR_GUEST: RefCell<Option<Vec<Refusal>>> = const { RefCell::new(None) };
}

/// Marks work that the host does for a guest. Such work nests, so this keeps the outer list.
pub struct ForGuest(Option<Vec<Refusal>>);

impl ForGuest {
    pub fn start() -> Self {
        Self(FOR_GUEST.try_with(|list| list.replace(Some(Vec::new()))).ok().flatten())
    }

    /// Ends the work, and returns the grants that were found missing.
    pub fn finish(self) -> Vec<Refusal> {
        FOR_GUEST.try_with(|list| list.replace(self.0)).ok().flatten().unwrap_or_default()
    }
}

impl Monitor {
    /// The refusals, for whoever is calling. A guest is told of none.
    pub fn refusals(&self) -> &[Refusal] {
        if self.pass_refusals_up() { &[] } else { self.record.refusals() }
    }

    /// The refusals, and how many there have ever been. These are for the host's counters alone.
    #[inline(always)]
    pub fn recorded_refusals(&self) -> (&[Refusal], u64) {
        (self.record.refusals(), self.record.total_refused())
    }

    pub fn child_reports(&self) -> &[std::sync::Arc<crate::Error>] {
        self.record.child_reports()
    }

    /// Ends a call on the slow path, and fails it if a grant has been found missing. If a guest is
    /// calling, the refusal stays in the record, since this guest remembers what it did not find.
    /// `has_streams` says that buffered streams are left, which the next call must flush too.
    pub fn finish_call(&mut self, has_streams: bool) -> Result<()> {
        let lacks_grant = !self.record.missing_grants().is_empty();
        self.process.life_mut().set_needs_slow_path(has_streams || lacks_grant);
        if !lacks_grant || self.pass_refusals_up() {
            return Ok(());
        }
        Err(self.report(Ending::Refused))
    }

    /// Lets the guest read one file, or pass through a directory, until a rollback undoes that.
    /// Returns false if the path is hidden or missing.
    pub fn admit_path(&mut self, path: &Path) -> Result<bool> {
        let admitted = self.process.parts().files.admit(path);
        admitted.map_err(|cause| Error::system(&format!("grant reading {path:?}"), cause))
    }

    /// True if the guest may read a file that exists. If a grant is missing, the call will fail.
    pub fn demand_file(&mut self, path: &Path) -> bool {
        self.process.note_side_effect();
        self.process.files().demand(path, &mut self.record)
    }

    /// Adds the grants that were found missing while the host worked for this guest.
    pub fn inherit_refusals(&mut self, refusals: Vec<Refusal>) {
        for refusal in refusals {
            self.record.miss_grant(refusal);
            self.process.note_side_effect();
        }
    }

    /// Passes the missing grants to the guest that is calling. Returns false if the host is.
    fn pass_refusals_up(&self) -> bool {
        let pass = |list: &RefCell<Option<Vec<Refusal>>>| {
            let mut list = list.borrow_mut();
            list.iter_mut().for_each(|list| list.extend_from_slice(self.record.missing_grants()));
            list.is_some()
        };
        FOR_GUEST.try_with(pass) == Ok(true)
    }
}
