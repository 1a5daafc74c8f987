//! The secret vaults that have pages. A vault that needs pages parks an idle one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam_os::fork::Mutex;
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::backing::{Backing, BackingKind};
use super::pages::Origin;
use super::state::{RESIDENT, ResidencyGuard, VaultState};
use super::{VaultError, registry};

/// The most idle vaults that stay resident, at two mappings each. Open and pinned ones may add to
/// it.
const MAX_QUEUED: usize = 2048;

/// Linux's default `RLIMIT_MEMLOCK`.
const USUAL_LIMIT: usize = 8 << 20;

pub(super) static RESIDENT_SET: Mutex<ResidentSet> =
    Mutex::new(ResidentSet { queue: BTreeMap::new(), last_position: 0, locked: 0 });

pub(super) struct ResidentSet {
    /// The vaults that may be parked, oldest first.
    queue: BTreeMap<u64, Arc<VaultState>>,
    last_position: u64,
    /// The resident bytes that count toward `RLIMIT_MEMLOCK`.
    locked: usize,
}

pub(super) fn admit_new(vault: &Arc<VaultState>) -> Result<(), VaultError> {
    let mut resident_set = RESIDENT_SET.lock();
    if vault.pages().is_parkable() {
        return resident_set.admit(vault, true, 0);
    }
    vault.holds.set(RESIDENT);
    vault.pages().init_protection()
}

#[inline(never)]
pub(super) fn admit(vault: &VaultState) -> Result<ResidencyGuard<'_>, VaultError> {
    let mut resident_set = RESIDENT_SET.lock();
    match vault.try_hold() {
        Some(hold) => Ok(hold),
        None => resident_set.admit(vault, false, 1).map(|()| ResidencyGuard(vault)),
    }
}

pub(super) fn set_pinned(vault: &VaultState, pinned: bool) {
    let mut resident_set = RESIDENT_SET.lock();
    vault.is_pinned.store(pinned, Relaxed);
    resident_set.dequeue(vault);
    if vault.pages().is_parkable() && vault.holds.get() & RESIDENT != 0 {
        resident_set.enqueue(vault);
    }
}

/// Parks an idle vault, for other secrets that need its locked memory. `false` if there is none.
pub(crate) fn yield_locked_memory() -> bool {
    RESIDENT_SET.lock().park_one(0, limits().0).is_some()
}

/// Wipes a vault that has no handle left, and so no scope unless one was jumped out of.
pub(super) fn retire(vault: &VaultState) -> Result<(), VaultError> {
    let (mut resident_set, pages) = (RESIDENT_SET.lock(), vault.pages());
    if vault.holds.update(|holds| (holds & RESIDENT != 0).then_some(0)).is_none() {
        return Ok(());
    }
    vault.scoped.set_pinned(false);
    let has_no_key = vault.scoped.evict();
    // SAFETY: without a handle, nothing refers to the vault or can open it.
    unsafe {
        if pages.is_parkable() {
            resident_set.forget(vault);
            pages.park(false, 0)?;
        } else {
            pages.release()?;
        }
    }
    if has_no_key { Ok(()) } else { Err(VaultError::NoKey) }
}

impl ResidentSet {
    /// Gives pages to a vault that is not resident, and sets its count of holds.
    pub fn admit(
        &mut self,
        vault: &VaultState,
        is_new: bool,
        holds: u64,
    ) -> Result<(), VaultError> {
        let backing = self.backing_for(vault)?;
        let locked = if backing.kind.is_counted() { vault.pages().area.len() } else { 0 };
        // SAFETY: a vault that is not resident has no scope, except in a child that has just been
        // forked, where the copy holds what the pages did.
        unsafe { vault.pages().unpark(backing, is_new) }?;
        self.locked += locked;
        self.enqueue(vault);
        vault.holds.set(RESIDENT | holds);
        Ok(())
    }

    /// Stops counting a vault that is about to lose its pages.
    pub fn forget(&mut self, vault: &VaultState) {
        self.dequeue(vault);
        if vault.pages().lock().backing_kind.is_counted() {
            self.locked -= vault.pages().area.len();
        }
    }

    fn backing_for(&mut self, vault: &VaultState) -> Result<Backing, VaultError> {
        let (pages, (limit, hidden_limit)) = (vault.pages(), limits());
        let length = pages.area.len();
        let is_lockable = length <= limit;
        // A forked child would share hidden pages, and must not share its parent's stack.
        let may_hide = *pages.origin != Origin::Stack;
        // Once the host has dropped root, a vault of this size could not be locked again.
        if may_hide
            && limit == usize::MAX
            && length > share_of(hidden_limit.min(USUAL_LIMIT))
            && let Ok(backing) = Backing::privileged(length)
        {
            return Ok(backing);
        }
        let (mut spare, wanted) = (None, if may_hide { length } else { 0 });
        while self.queue.len() >= MAX_QUEUED
            || is_lockable && self.locked + length > share_of(limit)
        {
            let Some(backing) = self.park_one(if spare.is_none() { wanted } else { 0 }, limit)
            else {
                break;
            };
            spare = spare.or(backing);
        }
        loop {
            let outcome = match spare.take() {
                Some(backing) => Ok(backing),
                None if !is_lockable => Err(Errno::NOMEM),
                None if may_hide && self.locked + length <= share_of(hidden_limit) => {
                    Backing::best(length)
                }
                None => Backing::locked(length),
            };
            let Err(errno) = outcome else { return Ok(outcome?) };
            match is_lockable.then(|| self.park_one(wanted, limit)).flatten() {
                Some(backing) => spare = backing,
                None if pages.config.must_lock => return Err(VaultError::CannotLock(errno)),
                None => return Ok(Backing::swappable(length)?),
            }
        }
    }

    /// Parks an idle vault, giving recently used ones a second chance. `None` if none is idle. The
    /// inner value is the vault's pages, if they are hidden and `wanted` bytes long.
    fn park_one(&mut self, wanted: usize, limit: usize) -> Option<Option<Backing>> {
        let count = self.queue.len();
        for step in 0..2 * count {
            let (_, vault) = self.queue.pop_first()?;
            // The fast path for keys does not set `is_recent`, so having a key counts as recent
            // use.
            let is_recent = vault.is_recent.swap(false, Relaxed) || vault.scoped.has_key();
            // The keyring's page is always locked too.
            let pages = vault.pages();
            let can_return = !pages.config.must_lock || pages.area.len() + page_size() <= limit;
            let is_due = can_return && (!is_recent || step >= count);
            let parked = is_due.then(|| self.park(&vault, wanted));
            match parked.flatten() {
                None => self.push(vault),
                backing => return backing,
            }
        }
        None
    }

    fn park(&mut self, vault: &VaultState, wanted: usize) -> Option<Option<Backing>> {
        vault.holds.update(|holds| (holds == RESIDENT).then_some(0))?;
        // SAFETY: the vault has no hold and no key, and getting either again needs our lock.
        let parked = vault.scoped.evict().then(|| unsafe { vault.pages().park(true, wanted) });
        let parked = parked.and_then(Result::ok);
        match parked {
            Some(_) => self.forget(vault),
            None => vault.holds.set(RESIDENT),
        }
        parked
    }

    fn enqueue(&mut self, vault: &VaultState) {
        if !vault.is_pinned.load(Relaxed)
            && vault.pages().lock().backing_kind != BackingKind::Privileged
        {
            self.push(registry::share(vault));
        }
    }

    fn push(&mut self, vault: Arc<VaultState>) {
        self.last_position += 1;
        vault.queue_position.store(self.last_position, Relaxed);
        self.queue.insert(self.last_position, vault);
    }

    fn dequeue(&mut self, vault: &VaultState) {
        self.queue.remove(&vault.queue_position.load(Relaxed));
    }
}

/// The bytes that this process may lock, and those that it may hide, a limit that no privilege
/// lifts. Read each time, since a host may drop its privileges.
fn limits() -> (usize, usize) {
    let limit = getrlimit(Resource::Memlock).current.map_or(usize::MAX, |bytes| bytes as usize);
    let sets = capabilities(None);
    let is_exempt = sets.is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (if is_exempt { usize::MAX } else { limit }, limit)
}

/// The part of a limit that vaults may use. The host, or its user's other processes, get the rest.
fn share_of(limit: usize) -> usize {
    limit - limit / 4
}
