//! The table of all keys. An owner gets a free key, evicts another owner, or sleeps.
//!
//! A call takes all the keys that it needs or none, and holds none while it waits, so calls cannot
//! deadlock. A thread can hold one scope while it waits for another, so it sleeps only if some key
//! that it could take is not held by another sleeper.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::inherit::Retired;
use super::pool::{KeyEntry, KeyPool, Use};
use super::{Key, KeyKind, KeyOwner, Keyed, scope};
use crate::checked::{CheckedGuard, CheckedMutex, CheckedWord};
use crate::signals;

/// The keys kept for calls. One instruction can touch a domain's own memory and two Regions.
pub const FOR_CALLS: usize = 3;

const MOST_READABLE: usize = 4;

/// A waiting scope gives up once no scope has been given a key for this long. Scopes can wait for
/// each other in ways that the table cannot see, as at a barrier.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// How often a waiting scope checks whether a retired key can be reclaimed.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The futex bit of every thread that waits for a scope. Calls use the other bits.
const SCOPES: u32 = 1 << 31;

static TABLE: CheckedMutex<KeyTable> = CheckedMutex::new(KeyTable {
    is_kernel_exhausted: false,
    secret: KeyPool::new(2),
    readable: KeyPool::new(1),
    retired: Vec::new(),
    calls: VecDeque::new(),
    tickets: 0,
    scopes: Vec::new(),
    last_served: None,
});

/// The bits of the keys that are inherited, and not retired yet.
static INHERITED: CheckedWord = CheckedWord::new(0);

/// The futex bits of the waiters to wake when a key is released.
static WAITING: AtomicU32 = AtomicU32::new(0);
/// The futex word on which waiters sleep. Each wake-up increments it.
static WAKE_COUNT: AtomicU32 = AtomicU32::new(0);

/// Why a thread did not get its keys.
#[derive(Debug)]
pub enum HoldError {
    /// A signal interrupted a waiting call, or a scope was told not to wait.
    Busy,
    /// Waiting would not help: at most this many keys can be held at once.
    TooMany(usize),
    /// Threads that were started inside scopes may still have the remaining keys.
    Inherited,
    System(Errno),
}

struct KeyTable {
    /// The kernel had no key left when it was last asked.
    is_kernel_exhausted: bool,
    secret: KeyPool,
    readable: KeyPool,
    retired: Vec<Retired>,
    /// The tickets of the calls that wait, in order.
    calls: VecDeque<u32>,
    tickets: u32,
    /// For each thread that waits for a scope, the bits of the keys that it holds.
    scopes: Vec<u32>,
    /// When a waiting scope last got its key.
    last_served: Option<Instant>,
}

/// The queues decide only who waits, so they are not checked.
impl Hash for KeyTable {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.secret.entries, &self.readable.entries, &self.retired).hash(hasher);
    }
}

/// Takes `count` keys out of the table for good, and reserves [`FOR_CALLS`] more for calls.
pub fn set_aside(count: usize) -> Option<Vec<Key>> {
    let mut table = TABLE.lock_against_forks();
    let needed = count + FOR_CALLS;
    while !table.secret.shrink_scopes(needed) {
        table.grow(KeyKind::Secret)?;
    }
    let keys = (0..count).map(|_| table.secret.remove()).collect::<Option<_>>()?;
    table.secret.for_calls = FOR_CALLS;
    Some(keys)
}

/// Holds the owners' keys for a call, until [`release`].
#[inline(always)]
pub fn hold<P: Keyed>(owners: &[Arc<KeyOwner<P>>]) -> Result<(), HoldError> {
    // Skip the queue only if no call is in it, or back-to-back calls would starve the waiters.
    let is_pinned = || matches!(owners, [only] if only.is_pinned());
    let mut held = 0;
    if WAITING.load(Relaxed) & !SCOPES == 0 || is_pinned() {
        while owners.get(held).is_some_and(|owner| owner.hold().is_some()) {
            held += 1;
        }
    }
    if held == owners.len() { Ok(()) } else { hold_slowly(owners, held) }
}

/// Releases the keys that [`hold`] took.
///
/// # Safety
/// Each release matches one successful `hold` of the same owners, and no guest still runs with
/// their keys. Otherwise a key that is in use could pass to another owner's pages.
#[inline(always)]
pub unsafe fn release<P: Keyed>(owners: &[Arc<KeyOwner<P>>]) {
    for owner in owners {
        owner.release();
    }
    wake();
}

#[cold]
fn hold_slowly<P: Keyed>(owners: &[Arc<KeyOwner<P>>], held: usize) -> Result<(), HoldError> {
    if held > 0 {
        // SAFETY: `hold` has just taken these holds, and no guest has run with them.
        unsafe { release(&owners[..held]) };
    }
    queue_for(&owners.iter().map(|owner| owner.clone() as _).collect::<Vec<_>>())
}

fn queue_for(owners: &[Arc<KeyOwner>]) -> Result<(), HoldError> {
    let mut table = TABLE.lock_against_forks();
    if table.calls.is_empty() && table.hold_all(owners)? {
        return Ok(());
    }
    let ticket = table.tickets;
    table.tickets = ticket.wrapping_add(1);
    table.calls.push_back(ticket);
    table.publish_waiters();
    let outcome = loop {
        let wake_count = WAKE_COUNT.load(SeqCst);
        if table.calls.front() == Some(&ticket) {
            match table.hold_all(owners) {
                Ok(false) => {}
                outcome => break outcome.map(drop),
            }
        }
        let woken;
        (table, woken) = sleep(table, wake_count, bit(ticket), None);
        if woken == Err(Errno::INTR) {
            break Err(HoldError::Busy);
        }
    };
    table.calls.retain(|&other| other != ticket);
    table.publish_waiters();
    drop(table);
    wake();
    outcome
}

/// Holds the owner's key for a scope, on a thread that holds the keys with the bits `held`.
pub(super) fn hold_for_scope(
    owner: &Arc<KeyOwner>,
    held: u32,
    may_sleep: bool,
) -> Result<Key, HoldError> {
    let usage = if held == 0 { Use::OuterScope } else { Use::InnerScope };
    let mut table = TABLE.lock_against_forks();
    match table.hold(owner, usage)? {
        Some(key) => return Ok(key),
        None if !may_sleep => return Err(HoldError::Busy),
        None => table.scopes.push(held),
    }
    let started = Instant::now();
    table.publish_waiters();
    let outcome = loop {
        let wake_count = WAKE_COUNT.load(SeqCst);
        if let Some(outcome) = table.hold(owner, usage).transpose() {
            table.last_served = Some(Instant::now());
            break outcome;
        }
        let waited = table.last_served.map_or(started, |served| served.max(started)).elapsed();
        // A thread that holds no key blocks nobody, so it can wait for the sleepers' keys too.
        let stuck = if held == 0 { 0 } else { table.scopes.iter().fold(0, |all, bits| all | bits) };
        let any_inherited = !table.retired.is_empty() || INHERITED.get() != 0;
        let pool = table.pool(*owner.kind);
        let is_stuck = |(_, entry): (_, &KeyEntry)| entry.key.bits() & stuck != 0;
        if any_inherited && waited >= STALL_TIMEOUT {
            break Err(HoldError::Inherited);
        } else if waited >= STALL_TIMEOUT
            || !any_inherited && pool.candidates(use_of(owner, usage)).all(is_stuck)
        {
            break Err(HoldError::TooMany(pool.limit(Use::InnerScope)));
        }
        let at_most = if any_inherited { POLL_INTERVAL } else { STALL_TIMEOUT - waited };
        (table, _) = sleep(table, wake_count, SCOPES, Some(at_most));
    };
    if let Some(index) = table.scopes.iter().position(|&bits| bits == held) {
        table.scopes.swap_remove(index);
    }
    table.publish_waiters();
    drop(table);
    // Others may be waiting for the same owner.
    wake();
    outcome
}

/// Records that a new thread may have inherited `key`, which this thread holds.
pub(super) fn note_inherited(key: Key) {
    let table = &mut *TABLE.lock_against_forks();
    let all = table.secret.entries.iter_mut().chain(&mut table.readable.entries);
    all.filter(|entry| entry.key == key).for_each(|entry| entry.is_inherited = true);
    INHERITED.update(|bits| Some(bits | u64::from(key.bits())));
}

/// Called after a scope has released `key`. If the key is inherited, the last release moves the
/// pages off it, out of the inheriting threads' reach.
#[inline(always)]
pub(super) fn retire_if_inherited(key: Key) {
    #[cold]
    fn retire() {
        TABLE.lock_against_forks().retire_inherited();
    }
    if INHERITED.get() as u32 & key.bits() != 0 {
        retire();
    }
}

impl Key {
    /// Takes one key out of the table for good. The key is closed in every thread.
    pub fn set_aside() -> Option<Self> {
        TABLE.lock_against_forks().spare()
    }
}

impl<P: Keyed> KeyOwner<P> {
    /// Gives up the owner's key now. `false` if the key is held, or the pages could not be moved.
    pub fn evict(self: &Arc<Self>) -> bool {
        TABLE.lock_against_forks().pool(*self.kind).evict(&(self.clone() as _)) == Ok(true)
    }

    /// Pins or unpins the owner. A pinned owner keeps its key, or the next that it gets. `false` if
    /// pinning would leave too few keys.
    pub fn set_pinned(&self, pinned: bool) -> bool {
        let mut table = TABLE.lock_against_forks();
        if pinned == self.is_pinned() {
            return true;
        }
        // From here on, the owner's entry does not count as a scope's.
        self.is_pinned.store(pinned, Relaxed);
        while pinned
            && !(table.pool(*self.kind).has_spare() && table.pool(*self.kind).shrink_scopes(1))
        {
            if table.grow(*self.kind).is_none() {
                self.is_pinned.store(false, Relaxed);
                return false;
            }
        }
        let pool = table.pool(*self.kind);
        pool.pinned = if pinned { pool.pinned + 1 } else { pool.pinned - 1 };
        drop(table);
        wake();
        true
    }
}

/// Drops the holds of the threads that a forked child does not have.
///
/// # Safety
/// The caller is the fork handler of a new child, which has no other thread.
pub(crate) unsafe fn after_fork_in_child() {
    let table = &mut *TABLE.lock();
    // No other thread is left to have inherited a retired key.
    for Retired { key, kind, .. } in std::mem::take(&mut table.retired) {
        table.pool(kind).add(key);
    }
    for entry in table.secret.entries.iter_mut().chain(&mut table.readable.entries) {
        entry.owner.iter().for_each(|owner| owner.set_holds(scope::count(entry.key)));
        entry.is_inherited = false;
        scope::close_inherited(entry.key);
    }
    INHERITED.set(0);
    table.calls.clear();
    table.scopes.clear();
    table.publish_waiters();
}

impl KeyTable {
    fn pool(&mut self, kind: KeyKind) -> &mut KeyPool {
        match kind {
            KeyKind::Secret => &mut self.secret,
            KeyKind::Readable => &mut self.readable,
        }
    }

    fn spare(&mut self) -> Option<Key> {
        self.allocate().or_else(|| self.secret.has_spare().then(|| self.secret.remove())?)
    }

    fn allocate(&mut self) -> Option<Key> {
        let key = Key::allocate();
        self.is_kernel_exhausted = key.is_none();
        key
    }

    /// False if growing would only cost a system call that has already failed.
    fn can_grow(&self) -> bool {
        !self.is_kernel_exhausted || !self.retired.is_empty()
    }

    fn grow(&mut self, kind: KeyKind) -> Option<()> {
        if kind == KeyKind::Secret {
            let key = self.allocate().or_else(|| self.reclaim(kind));
            return key.map(|key| self.secret.add(key));
        } else if let Some(key) = self.reclaim(kind) {
            self.readable.add(key);
            return Some(());
        }
        let retired = self.retired.iter().filter(|retired| retired.kind == kind);
        if self.readable.entries.len() + retired.count() == MOST_READABLE {
            return None;
        }
        signals::install().ok()?;
        let key = self.spare()?;
        key.make_readable();
        self.readable.add(key);
        Some(())
    }

    fn retire_inherited(&mut self) {
        for kind in [KeyKind::Secret, KeyKind::Readable] {
            for entry in self.pool(kind).remove_inherited() {
                INHERITED.update(|bits| Some(bits & !u64::from(entry.key.bits())));
                self.retired.push(Retired::new(entry.key, kind, entry.since));
            }
        }
    }

    /// A retired key that no live thread can have inherited.
    fn reclaim(&mut self, kind: KeyKind) -> Option<Key> {
        let index =
            self.retired.iter_mut().position(|it| it.kind == kind && it.is_reclaimable())?;
        let key = self.retired.remove(index).key;
        scope::close_inherited(key);
        Some(key)
    }

    fn publish_waiters(&self) {
        let first = self.calls.front().map_or(0, |&ticket| bit(ticket));
        WAITING.store(if self.scopes.is_empty() { first } else { first | SCOPES }, SeqCst);
    }

    /// Holds a key for `owner`. `None` if every key that it could take is held.
    fn hold(&mut self, owner: &Arc<KeyOwner>, usage: Use) -> Result<Option<Key>, HoldError> {
        if let Some(key) = owner.hold() {
            return Ok(Some(key));
        }
        // The owner may still have the entry of an inherited key that it has just lost.
        if INHERITED.get() != 0 {
            self.retire_inherited();
        }
        let index = self.find_entry(owner, use_of(owner, usage)).map_err(HoldError::System)?;
        let pool = self.pool(*owner.kind);
        index.map(|index| pool.assign(index, owner, usage)).transpose().map_err(HoldError::System)
    }

    /// A free entry, a new one or an idle owner's, in that order.
    fn find_entry(&mut self, owner: &Arc<KeyOwner>, usage: Use) -> Result<Option<usize>, Errno> {
        let kind = *owner.kind;
        loop {
            if let Some(index) = self.pool(kind).free_entry(owner, usage) {
                return Ok(Some(index));
            }
            // The readable pool can also grow at the cost of the other.
            let grows_first = kind == KeyKind::Readable || self.can_grow();
            if grows_first && self.grow(kind).is_some() {
                continue;
            }
            let evicted = self.pool(kind).evict_oldest(usage)?;
            // With nothing to evict, ask the kernel again: the host may have freed a key since.
            if evicted.is_some() || grows_first || self.grow(kind).is_none() {
                return Ok(evicted);
            }
        }
    }

    /// Holds every owner's key, or none. `false` if the call has to wait.
    fn hold_all(&mut self, owners: &[Arc<KeyOwner>]) -> Result<bool, HoldError> {
        // Owners that have a key go first, so that the others do not evict them.
        let (mut held, rest): (Vec<_>, Vec<_>) = owners.iter().partition(|t| t.hold().is_some());
        for owner in rest {
            let outcome = self.hold(owner, Use::Call);
            if let Ok(Some(_)) = outcome {
                held.push(owner);
                continue;
            }
            held.into_iter().for_each(|owner| owner.release());
            let own_pins = owners.iter().filter(|owner| owner.is_pinned()).count();
            let free = self.secret.limit(Use::Call).saturating_sub(self.secret.held_by_scopes());
            let most = free + own_pins;
            return outcome.and(if owners.len() > most {
                Err(HoldError::TooMany(most))
            } else {
                Ok(false)
            });
        }
        Ok(true)
    }
}

/// A pinned owner's key is already counted as a pin, so no quota for scopes applies.
fn use_of(owner: &KeyOwner, usage: Use) -> Use {
    if owner.is_pinned() { Use::Call } else { usage }
}

fn bit(ticket: u32) -> u32 {
    1 << (ticket % SCOPES.ilog2())
}

fn sleep(
    table: CheckedGuard<'static, KeyTable>,
    wake_count: u32,
    bit: u32,
    at_most: Option<Duration>,
) -> (CheckedGuard<'static, KeyTable>, Result<(), Errno>) {
    drop(table);
    let bit = NonZeroU32::new(bit).expect("each sleeper has a bit");
    let at_most = at_most.and_then(|time| Timespec::try_from(time).ok());
    let until = at_most.map(|time| clock_gettime(ClockId::Monotonic) + time);
    let woken =
        futex::wait_bitset(&WAKE_COUNT, futex::Flags::PRIVATE, wake_count, until.as_ref(), bit);
    (TABLE.lock_against_forks(), woken)
}

#[inline(always)]
pub(super) fn wake() {
    #[cold]
    fn wake(bits: NonZeroU32) {
        WAKE_COUNT.fetch_add(1, SeqCst);
        let _ = futex::wake_bitset(&WAKE_COUNT, futex::Flags::PRIVATE, i32::MAX as u32, bits);
    }
    if let Some(bits) = NonZeroU32::new(WAITING.load(SeqCst)) {
        wake(bits);
    }
}
