//! Giving a forked child its own copy of every vault.
//!
//! A child would share hidden pages with its parent, and inherits no memory lock. So the parent
//! encrypts what has changed, and the child starts with its secret vaults parked.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam_os::checked::CheckedGuard;

use super::backing::BackingKind;
use super::keyring::Keyring;
use super::pages::{Origin, PageState};
use super::registry::ALL;
use super::resident::{RESIDENT_SET, ResidentSet};
use super::state::{RESIDENT, VaultState};
use super::{VaultError, print_message};

type Held = (Vec<CheckedGuard<'static, PageState>>, Option<CheckedGuard<'static, usize>>);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// Runs while no other thread can make, drop, park or unpark a vault.
pub(super) fn before_fork() {
    let all = ALL.lock_while_forking();
    let states = all.values().filter(|vault| is_resident(vault)).map(|vault| {
        // SAFETY: the registry keeps the vault alive until after the guard is dropped.
        let vault: &'static VaultState = unsafe { &*Arc::as_ptr(vault) };
        let (pages, mut state) = (vault.pages(), vault.pages().lock());
        if *pages.origin == Origin::Secret {
            let opened = vault.scoped.opened_here().max(pages.entered_here(&state));
            pages.copy_for_child(&mut state, opened == Some(true));
        }
        state
    });
    HELD.set(Some(ManuallyDrop::new((states.collect(), Keyring::existing().map(Keyring::lock)))));
}

pub(super) fn after_fork() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Runs in the child, once locks can be taken again.
pub(super) fn reinit_in_child() {
    if let Some(keyring) = Keyring::existing() {
        keyring.reinit_in_child();
    }
    let mut resident_set = RESIDENT_SET.lock();
    let mut all: Vec<_> = ALL.lock().values().filter(|each| is_resident(each)).cloned().collect();
    // Admitting a vault may park another, and parking shared pages would wipe the parent's. So
    // every vault is detached first.
    all.retain(|vault| detach_from_parent(vault, &mut resident_set));
    for vault in all {
        let holds = vault.holds.get();
        let is_open = holds > 0 || vault.scoped.opened_here().is_some();
        if resident_set.admit(&vault, false, holds).is_err() && is_open {
            die(&vault);
        }
    }
}

/// Drops pages that the parent may share, and locks the others again. Returns true if the vault
/// needs new pages at once.
fn detach_from_parent(vault: &VaultState, resident_set: &mut ResidentSet) -> bool {
    let pages = vault.pages();
    let holds = pages.keep_own_scopes(&mut pages.lock());
    let is_open = holds > 0 || vault.scoped.opened_here().is_some();
    let loses_pages = *pages.origin == Origin::Secret || *pages.origin == Origin::Stack && !is_open;
    if !loses_pages {
        vault.holds.set(RESIDENT | holds);
        let mut state = pages.lock();
        let locked = if pages.config.is_secret { pages.lock_in_place(&mut state) } else { Ok(()) };
        pages.close_unneeded(&mut state);
        locked.unwrap_or_else(|_: VaultError| die(vault));
        return false;
    }
    resident_set.forget(vault);
    vault.holds.set(holds);
    // SAFETY: a scope of this thread's gets the same bytes back before it goes on.
    unsafe { pages.discard(&mut pages.lock()) };
    if !is_open {
        vault.scoped.evict();
    }
    // A worker may drop root at once, and could not lock privileged pages after that.
    is_open || vault.is_pinned.load(Relaxed) || pages.lock().backing_kind == BackingKind::Privileged
}

fn is_resident(vault: &VaultState) -> bool {
    vault.holds.get() & RESIDENT != 0
}

fn die(vault: &VaultState) -> ! {
    print_message([
        &vault.config().label,
        " cannot be locked in a forked child: raise `ulimit -l`",
    ]);
    std::process::abort()
}
