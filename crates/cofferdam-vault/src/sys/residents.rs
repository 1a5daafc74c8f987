//! Which secret vaults have pages. One that needs some takes them from one that has been idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cofferdam_os::fork::Mutex;
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::chamber::{Chamber, Hold, RESIDENT};
use super::frame::{Frame, Grade};
use super::room::Origin;
use super::{Trouble, directory};

/// Each costs two mappings. More are resident only while they are open or pinned.
const MOST: usize = 2048;

/// What Linux lets an ordinary user lock, unless that is changed.
const USUAL_LIMIT: usize = 8 << 20;

pub(super) static RESIDENTS: Mutex<Residents> =
    Mutex::new(Residents { queue: BTreeMap::new(), turns: 0, locked: 0 });

pub(super) struct Residents {
    /// Those that may be parked, by turn.
    queue: BTreeMap<u64, Arc<Chamber>>,
    turns: u64,
    /// The bytes in frames that count toward `RLIMIT_MEMLOCK`.
    locked: usize,
}

pub(super) fn admit_new(chamber: &Arc<Chamber>) -> Result<(), Trouble> {
    let mut residents = RESIDENTS.lock();
    if chamber.room().is_parkable() {
        return residents.admit(chamber, true, 0);
    }
    chamber.holds.store(RESIDENT, Release);
    chamber.room().furnish()
}

#[inline(never)]
pub(super) fn admit(chamber: &Chamber) -> Result<Hold<'_>, Trouble> {
    let mut residents = RESIDENTS.lock();
    match chamber.try_hold() {
        Some(hold) => Ok(hold),
        None => residents.admit(chamber, false, 1).map(|()| Hold(chamber)),
    }
}

pub(super) fn set_pinned(chamber: &Chamber, pinned: bool) {
    let mut residents = RESIDENTS.lock();
    chamber.is_pinned.store(pinned, Relaxed);
    residents.dequeue(chamber);
    if chamber.room().is_parkable() && chamber.holds.load(Relaxed) & RESIDENT != 0 {
        residents.enqueue(chamber);
    }
}

/// Parks an idle vault, for other secrets that need its locked memory. `false` if there is none.
pub(crate) fn yield_locked_memory() -> bool {
    RESIDENTS.lock().park_one(0, limits().0).is_some()
}

/// Wipes a vault that has no handle left, and so no scope unless one was jumped out of.
pub(super) fn retire(chamber: &Chamber) -> Result<(), Trouble> {
    let (mut residents, room) = (RESIDENTS.lock(), chamber.room());
    if chamber.holds.swap(0, Acquire) & RESIDENT == 0 {
        return Ok(());
    }
    chamber.tenancy.set_pinned(false);
    let has_no_key = chamber.tenancy.evict();
    // SAFETY: without a handle, nothing refers to the vault or can open it.
    unsafe {
        if room.is_parkable() {
            residents.forget(chamber);
            room.park(false, 0)?;
        } else {
            room.vacate()?;
        }
    }
    if has_no_key { Ok(()) } else { Err(Trouble::NoKey) }
}

impl Residents {
    /// Gives pages to a vault that is not resident, and then this many holds.
    pub fn admit(&mut self, chamber: &Chamber, is_new: bool, holds: usize) -> Result<(), Trouble> {
        let frame = self.frame_for(chamber)?;
        let locked = if frame.grade.is_counted() { chamber.room().area.len() } else { 0 };
        // SAFETY: a vault that is not resident has no scope, except in a child that has just been
        // forked, where the copy holds what the pages did.
        unsafe { chamber.room().unpark(frame, is_new) }?;
        self.locked += locked;
        self.enqueue(chamber);
        chamber.holds.store(RESIDENT | holds, Release);
        Ok(())
    }

    /// Stops counting a vault that is about to lose its pages.
    pub fn forget(&mut self, chamber: &Chamber) {
        self.dequeue(chamber);
        if chamber.room().lock().grade.is_counted() {
            self.locked -= chamber.room().area.len();
        }
    }

    fn frame_for(&mut self, chamber: &Chamber) -> Result<Frame, Trouble> {
        let (room, (limit, hidden_limit)) = (chamber.room(), limits());
        let length = room.area.len();
        let is_lockable = length <= limit;
        // A child must not share its parent's stack, as it would a hidden frame.
        let may_hide = room.origin != Origin::Stack;
        // Once the host has dropped root, one of this size could not be locked again.
        if may_hide
            && limit == usize::MAX
            && length > share_of(hidden_limit.min(USUAL_LIMIT))
            && let Ok(frame) = Frame::lasting(length)
        {
            return Ok(frame);
        }
        let (mut spare, wanted) = (None, if may_hide { length } else { 0 });
        while self.queue.len() >= MOST || is_lockable && self.locked + length > share_of(limit) {
            let Some(frame) = self.park_one(if spare.is_none() { wanted } else { 0 }, limit) else {
                break;
            };
            spare = spare.or(frame);
        }
        loop {
            let outcome = match spare.take() {
                Some(frame) => Ok(frame),
                None if !is_lockable => Err(Errno::NOMEM),
                None if may_hide && self.locked + length <= share_of(hidden_limit) => {
                    Frame::best(length)
                }
                None => Frame::locked(length),
            };
            let Err(errno) = outcome else { return Ok(outcome?) };
            match is_lockable.then(|| self.park_one(wanted, limit)).flatten() {
                Some(frame) => spare = frame,
                None if room.plan.must_lock => return Err(Trouble::CannotLock(errno)),
                None => return Ok(Frame::swappable(length)?),
            }
        }
    }

    /// `None` if none is idle. Otherwise its frame, if that is `wanted` bytes long and worth having.
    fn park_one(&mut self, wanted: usize, limit: usize) -> Option<Option<Frame>> {
        let count = self.queue.len();
        for step in 0..2 * count {
            let (_, chamber) = self.queue.pop_first()?;
            // A scope that only switches a protection key does not stop to say that it was there.
            let is_recent = chamber.is_recent.swap(false, Relaxed) || chamber.tenancy.has_key();
            // The keyring's page is always locked too.
            let room = chamber.room();
            let can_return = !room.plan.must_lock || room.area.len() + page_size() <= limit;
            let is_due = can_return && (!is_recent || step >= count);
            let parked = is_due.then(|| self.park(&chamber, wanted));
            match parked.flatten() {
                None => self.push(chamber),
                frame => return frame,
            }
        }
        None
    }

    fn park(&mut self, chamber: &Chamber, wanted: usize) -> Option<Option<Frame>> {
        chamber.holds.compare_exchange(RESIDENT, 0, Acquire, Relaxed).ok()?;
        // SAFETY: it has no hold and no key, and either needs our lock to be had again.
        let parked = chamber.tenancy.evict().then(|| unsafe { chamber.room().park(true, wanted) });
        let parked = parked.and_then(Result::ok);
        match parked {
            Some(_) => self.forget(chamber),
            None => chamber.holds.store(RESIDENT, Release),
        }
        parked
    }

    fn enqueue(&mut self, chamber: &Chamber) {
        if !chamber.is_pinned.load(Relaxed) && chamber.room().lock().grade != Grade::Lasting {
            self.push(directory::share(chamber));
        }
    }

    fn push(&mut self, chamber: Arc<Chamber>) {
        self.turns += 1;
        chamber.turn.store(self.turns, Relaxed);
        self.queue.insert(self.turns, chamber);
    }

    fn dequeue(&mut self, chamber: &Chamber) {
        self.queue.remove(&chamber.turn.load(Relaxed));
    }
}

/// What this process may lock, and what it may hide, from which no privilege exempts it. Asked
/// each time, since a host may drop its privileges.
fn limits() -> (usize, usize) {
    let limit = getrlimit(Resource::Memlock).current.map_or(usize::MAX, |bytes| bytes as usize);
    let sets = capabilities(None);
    let is_exempt = sets.is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (if is_exempt { usize::MAX } else { limit }, limit)
}

/// The host, or another process of its user, may want to lock something too.
fn share_of(limit: usize) -> usize {
    limit - limit / 4
}
