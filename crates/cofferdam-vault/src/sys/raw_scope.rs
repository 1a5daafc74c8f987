//! Scopes that are begun and ended by separate calls.

use std::cell::RefCell;

use rustix::io::Errno;

use super::VaultError;
use super::state::{Handle, Scope, VaultState};

thread_local! {
    /// Each scope is dropped before the handle that it borrows from.
    static OPEN: RefCell<Vec<(Scope<'static>, Handle)>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn open(handle: &Handle, writable: bool) -> Result<(), VaultError> {
    // SAFETY: the state does not move, and the handle beside the scope keeps it alive.
    let vault: &'static VaultState = unsafe { &*std::ptr::from_ref::<VaultState>(handle) };
    let entry = (vault.scope(writable)?, handle.clone());
    // This fails in a thread that is ending, where nothing would close the scope.
    OPEN.try_with(|open| open.borrow_mut().push(entry)).map_err(|_| Errno::SRCH.into())
}

pub(super) fn close(vault: &VaultState) -> bool {
    let take = |open: &RefCell<Vec<(Scope<'static>, Handle)>>| {
        let mut open = open.borrow_mut();
        let index =
            open.iter().rposition(|(_, other)| std::ptr::eq::<VaultState>(&**other, vault))?;
        Some(open.remove(index))
    };
    OPEN.try_with(take).is_ok_and(|entry| entry.is_some())
}
