//! Scopes that are begun and ended by separate calls.

use std::cell::RefCell;

use cofferdam_os::checked::{Checked, CheckedWord, ensure};
use rustix::io::Errno;

use super::VaultError;
use super::state::{Handle, Scope, VaultState};

/// The scope is dropped before the handle that it borrows from.
type Entry = Checked<(Scope<'static>, Handle)>;

struct OpenScopes(Vec<Entry>);

thread_local! {
    static OPEN: RefCell<OpenScopes> = const { RefCell::new(OpenScopes(Vec::new())) };
    /// The list's length. A scope that a stray write had cut off the list would never close.
    static COUNT: CheckedWord = const { CheckedWord::new(EMPTY) };
}

/// Not zero, which a changed thread pointer could find in a neighbouring count.
const EMPTY: u64 = 1 << 31;

pub(super) fn open(handle: &Handle, writable: bool) -> Result<(), VaultError> {
    // SAFETY: the state does not move, and the handle beside the scope keeps it alive.
    let vault: &'static VaultState = unsafe { &*std::ptr::from_ref::<VaultState>(handle) };
    let entry = Checked::new((vault.scope(writable)?, handle.clone()));
    // This fails in a thread that is ending, where nothing would close the scope.
    with_list(|list| list.push(entry)).ok_or(Errno::SRCH.into())
}

pub(super) fn close(vault: &VaultState) -> bool {
    let take = |list: &mut Vec<Entry>| {
        let index = list.iter().rposition(|it| std::ptr::eq::<VaultState>(&*it.1, vault))?;
        Some(list.remove(index))
    };
    with_list(take).flatten().is_some()
}

/// `None` in a thread that is ending, whose list has been dropped.
#[inline(always)]
fn with_list<R>(body: impl FnOnce(&mut Vec<Entry>) -> R) -> Option<R> {
    let run = |open: &RefCell<OpenScopes>| {
        let mut open = open.try_borrow_mut().ok()?;
        let list = &mut open.0;
        ensure_count(list.len());
        let result = body(list);
        COUNT.with(|count| count.set(EMPTY + list.len() as u64));
        Some(result)
    };
    OPEN.try_with(run).ok().flatten().or_else(|| {
        ensure_count(0);
        None
    })
}

#[inline(always)]
fn ensure_count(length: usize) {
    ensure(COUNT.with(CheckedWord::get) == EMPTY + length as u64);
}

impl Drop for OpenScopes {
    fn drop(&mut self) {
        ensure_count(self.0.len());
        COUNT.with(|count| count.set(EMPTY));
    }
}
