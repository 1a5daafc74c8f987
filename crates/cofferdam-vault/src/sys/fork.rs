//! Giving a forked child its own copy of every vault.
//!
//! A child would share hidden frames with its parent, and inherits no lock on memory. So the parent
//! encrypts what has changed, and the child starts with its secret vaults parked.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use super::chamber::{Chamber, RESIDENT};
use super::directory::ALL;
use super::frame::Grade;
use super::keyring::Keyring;
use super::residents::{RESIDENTS, Residents};
use super::room::{Origin, State};
use super::{Trouble, say};

type Held = (Vec<MutexGuard<'static, State>>, Option<MutexGuard<'static, usize>>);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// Runs while no other thread can make, drop, park or unpark a vault.
pub(super) fn before_fork() {
    let all = ALL.lock_while_forking();
    let states = all.values().filter(|chamber| is_resident(chamber)).map(|chamber| {
        // SAFETY: the directory keeps it until after the guard is dropped.
        let chamber: &'static Chamber = unsafe { &*Arc::as_ptr(chamber) };
        let (room, mut state) = (chamber.room(), chamber.room().lock());
        if room.origin == Origin::Secret {
            let opened = chamber.tenancy.opened_here().max(room.entered_here(&state));
            room.copy_for_child(&mut state, opened == Some(true));
        }
        state
    });
    HELD.set(Some(ManuallyDrop::new((states.collect(), Keyring::existing().map(Keyring::lock)))));
}

pub(super) fn after_fork() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Runs in the child, once locks can be taken again.
pub(super) fn settle_in_child() {
    if let Some(keyring) = Keyring::existing() {
        keyring.settle_in_child();
    }
    let mut residents = RESIDENTS.lock();
    let mut all: Vec<_> = ALL.lock().values().filter(|each| is_resident(each)).cloned().collect();
    // Parking one that is shared would wipe the parent's, so none is admitted until all are out.
    all.retain(|chamber| disinherit(chamber, &mut residents));
    for chamber in all {
        let holds = chamber.holds.load(Relaxed);
        let is_open = holds > 0 || chamber.tenancy.opened_here().is_some();
        if residents.admit(&chamber, false, holds).is_err() && is_open {
            die(&chamber);
        }
    }
}

/// Says whether the vault has lost pages that it needs back at once.
fn disinherit(chamber: &Chamber, residents: &mut Residents) -> bool {
    let room = chamber.room();
    let holds = room.keep_own_scopes(&mut room.lock());
    let is_open = holds > 0 || chamber.tenancy.opened_here().is_some();
    let loses_pages = room.origin == Origin::Secret || room.origin == Origin::Stack && !is_open;
    if !loses_pages {
        chamber.holds.store(RESIDENT | holds, Relaxed);
        let mut state = room.lock();
        let locked = if room.plan.is_secret { room.lock_in_place(&mut state) } else { Ok(()) };
        room.settle(&mut state);
        locked.unwrap_or_else(|_: Trouble| die(chamber));
        return false;
    }
    residents.forget(chamber);
    chamber.holds.store(holds, Relaxed);
    // SAFETY: a scope of this thread's gets the same bytes back before it goes on.
    unsafe { room.abandon(&mut room.lock()) };
    if !is_open {
        chamber.tenancy.evict();
    }
    // A worker may drop root at once, and could not lock a lasting frame after that.
    is_open || chamber.is_pinned.load(Relaxed) || room.lock().grade == Grade::Lasting
}

fn is_resident(chamber: &Chamber) -> bool {
    chamber.holds.load(Relaxed) & RESIDENT != 0
}

fn die(chamber: &Chamber) -> ! {
    say([&chamber.plan().label, " cannot be locked in a forked child: raise `ulimit -l`"]);
    std::process::abort()
}
