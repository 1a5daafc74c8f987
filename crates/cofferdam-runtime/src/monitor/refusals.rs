//! What a guest has been refused, and who gets to hear of it.
//!
//! A refusal tells that a path exists, which no guest may learn. So while the host works for a
//! guest, as in a nested call, refusals are kept from that guest and fail its own call instead.

use std::cell::RefCell;

use rustix::io::Errno;

use super::Monitor;
use super::syscall::Reply;
use crate::{ErrorKind, Refusal, Result};

thread_local! {
    /// While this thread works for a guest, the grants that were found missing meanwhile.
    static FOR_GUEST: RefCell<Option<Vec<Refusal>>> = const { RefCell::new(None) };
}

/// Marks work that a guest has asked for. It holds the list of the enclosing such work.
pub struct ForGuest(Option<Vec<Refusal>>);

impl ForGuest {
    pub fn start() -> Self {
        Self(FOR_GUEST.try_with(|list| list.replace(Some(Vec::new()))).ok().flatten())
    }

    /// Gives the grants that were found missing.
    pub fn finish(self) -> Vec<Refusal> {
        FOR_GUEST.try_with(|list| list.replace(self.0)).ok().flatten().unwrap_or_default()
    }
}

impl Monitor {
    /// The refusals, for whoever is calling. A guest is told of none.
    pub fn refusals(&self) -> &[Refusal] {
        if self.pass_refusals_up() { &[] } else { self.record.refusals() }
    }

    /// Fails if a grant has been found missing, unless a guest is calling. The record then keeps
    /// it, since this guest remembers what it did not find.
    pub fn check_grants(&mut self) -> Result<()> {
        if self.record.missing_grants().is_empty() || self.pass_refusals_up() {
            return Ok(());
        }
        Err(self.refused())
    }

    /// Takes on what was refused in work for this guest.
    pub fn inherit_refusals(&mut self, refusals: Vec<Refusal>) {
        for refusal in refusals {
            self.record.miss_grant(refusal);
            (self.touched, self.has_chores) = (true, true);
        }
    }

    /// Says whether there is a guest to pass them to.
    fn pass_refusals_up(&self) -> bool {
        let pass = |list: &RefCell<Option<Vec<Refusal>>>| {
            let mut list = list.borrow_mut();
            list.iter_mut().for_each(|list| list.extend_from_slice(self.record.missing_grants()));
            list.is_some()
        };
        FOR_GUEST.try_with(pass) == Ok(true)
    }

    fn refused(&mut self) -> crate::Error {
        crate::Error::from(self.crash(ErrorKind::Refused))
    }

    pub(super) fn refuse_process(&mut self) -> Reply {
        self.record.miss_grant(Refusal::Process);
        Err(Errno::PERM.into())
    }
}
