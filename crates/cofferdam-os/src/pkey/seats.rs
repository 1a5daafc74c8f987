//! Getting a key: at once, by taking one over, or after a sleep.
//!
//! A call takes all the keys that it needs or none, and holds none while it waits for anything, so
//! calls cannot deadlock. A thread can hold a scope while it waits for another. It sleeps only if
//! some key that would do is not held by a sleeper.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::heirs::Retired;
use super::pool::{Pool, Seat, Use};
use super::{Key, Keyed, Kind, Tenant, scope};
use crate::fork::{Guard, Mutex};
use crate::signals;

/// One instruction can touch a domain's own memory and two Regions.
pub const FOR_CALLS: usize = 3;

const MOST_READABLE: usize = 4;

/// Scopes can also wait for each other in ways that we cannot see, as at a barrier. So one gives up
/// when none has been given a key for this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// How often a waiting scope looks whether a retired key's heirs have ended.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// The futex bit of all who wait for a scope. Calls have the others.
const SCOPES: u32 = 1 << 31;

static SEATS: Mutex<Seats> = Mutex::new(Seats {
    secret: Pool::new(2),
    readable: Pool::new(1),
    retired: Vec::new(),
    calls: VecDeque::new(),
    tickets: 0,
    scopes: Vec::new(),
    last_served: None,
});

/// The bits of the keys that are inherited, and not retired yet.
static INHERITED: AtomicU32 = AtomicU32::new(0);

/// The futex bits of those who should look again when a key is released.
static WAITING: AtomicU32 = AtomicU32::new(0);
/// What they sleep on.
static CHANCES: AtomicU32 = AtomicU32::new(0);

/// Why a thread did not get its keys.
#[derive(Debug)]
pub enum Unseated {
    /// A signal came while a call waited, or a scope was not to wait.
    Busy,
    /// Waiting would not help: there are only this many to be had at once.
    TooMany(usize),
    /// There would be more, but for threads that were started inside scopes.
    Inherited,
    System(Errno),
}

struct Seats {
    secret: Pool,
    readable: Pool,
    retired: Vec<Retired>,
    /// The tickets of the calls that wait, in order.
    calls: VecDeque<u32>,
    tickets: u32,
    /// For each thread that waits for a scope, the bits of the keys that it holds.
    scopes: Vec<u32>,
    /// When such a thread last got its key.
    last_served: Option<Instant>,
}

/// Takes `count` keys out of the sharing, and from now on keeps [`FOR_CALLS`] from scopes and pins.
pub fn set_aside(count: usize) -> Option<Vec<Key>> {
    let mut seats = SEATS.lock();
    let needed = count + FOR_CALLS;
    while !seats.secret.squeeze(needed) {
        seats.grow(Kind::Secret)?;
    }
    let keys = (0..count).map(|_| seats.secret.remove()).collect::<Option<_>>()?;
    seats.secret.for_calls = FOR_CALLS;
    Some(keys)
}

/// Holds the tenants' keys for a call, until [`release`].
#[inline(always)]
pub fn hold<P: Keyed>(tenants: &[Arc<Tenant<P>>]) -> Result<(), Unseated> {
    // Calls that follow each other closely must not keep the queue waiting for ever.
    let is_pinned = || matches!(tenants, [only] if only.is_pinned());
    let mut held = 0;
    if WAITING.load(Relaxed) & !SCOPES == 0 || is_pinned() {
        while tenants.get(held).is_some_and(|tenant| tenant.hold().is_some()) {
            held += 1;
        }
    }
    if held == tenants.len() { Ok(()) } else { hold_slowly(tenants, held) }
}

#[inline(always)]
pub fn release<P: Keyed>(tenants: &[Arc<Tenant<P>>]) {
    for tenant in tenants {
        tenant.release();
    }
    wake();
}

#[cold]
fn hold_slowly<P: Keyed>(tenants: &[Arc<Tenant<P>>], held: usize) -> Result<(), Unseated> {
    if held > 0 {
        release(&tenants[..held]);
    }
    queue_for(&tenants.iter().map(|tenant| tenant.clone() as _).collect::<Vec<_>>())
}

fn queue_for(tenants: &[Arc<Tenant>]) -> Result<(), Unseated> {
    let mut seats = SEATS.lock();
    if seats.calls.is_empty() && seats.hold_all(tenants)? {
        return Ok(());
    }
    let ticket = seats.tickets;
    seats.tickets = ticket.wrapping_add(1);
    seats.calls.push_back(ticket);
    seats.announce();
    let outcome = loop {
        let chances = CHANCES.load(SeqCst);
        if seats.calls.front() == Some(&ticket) {
            match seats.hold_all(tenants) {
                Ok(false) => {}
                outcome => break outcome.map(drop),
            }
        }
        let woken;
        (seats, woken) = sleep(seats, chances, bit(ticket), None);
        if woken == Err(Errno::INTR) {
            break Err(Unseated::Busy);
        }
    };
    seats.calls.retain(|&other| other != ticket);
    seats.announce();
    drop(seats);
    wake();
    outcome
}

/// Holds the tenant's key for a scope, on a thread that holds the keys with the bits `held`.
pub(super) fn hold_for_scope(
    tenant: &Arc<Tenant>,
    held: u32,
    may_sleep: bool,
) -> Result<Key, Unseated> {
    let usage = if held == 0 { Use::OuterScope } else { Use::InnerScope };
    let mut seats = SEATS.lock();
    match seats.hold(tenant, usage)? {
        Some(key) => return Ok(key),
        None if !may_sleep => return Err(Unseated::Busy),
        None => seats.scopes.push(held),
    }
    let started = Instant::now();
    seats.announce();
    let outcome = loop {
        let chances = CHANCES.load(SeqCst);
        if let Some(outcome) = seats.hold(tenant, usage).transpose() {
            seats.last_served = Some(Instant::now());
            break outcome;
        }
        let waited = seats.last_served.map_or(started, |served| served.max(started)).elapsed();
        // A thread that holds nothing is in nobody's way, so it can wait for the sleepers too.
        let stuck = if held == 0 { 0 } else { seats.scopes.iter().fold(0, |all, bits| all | bits) };
        let has_heirs = !seats.retired.is_empty() || INHERITED.load(SeqCst) != 0;
        let pool = seats.pool(tenant.kind);
        let is_stuck = |(_, seat): (_, &Seat)| seat.key.bits() & stuck != 0;
        if has_heirs && waited >= PATIENCE {
            break Err(Unseated::Inherited);
        } else if waited >= PATIENCE
            || !has_heirs && pool.candidates(use_of(tenant, usage)).all(is_stuck)
        {
            break Err(Unseated::TooMany(pool.limit(Use::InnerScope)));
        }
        let at_most = if has_heirs { LOOK_AGAIN } else { PATIENCE - waited };
        (seats, _) = sleep(seats, chances, SCOPES, Some(at_most));
    };
    if let Some(index) = seats.scopes.iter().position(|&bits| bits == held) {
        seats.scopes.swap_remove(index);
    }
    seats.announce();
    drop(seats);
    // Others may be waiting for the same tenant.
    wake();
    outcome
}

/// Hears that a new thread may have `key`, which this one holds.
pub(super) fn note_inherited(key: Key) {
    let seats = &mut *SEATS.lock();
    let all = seats.secret.seats.iter_mut().chain(&mut seats.readable.seats);
    all.filter(|seat| seat.key == key).for_each(|seat| seat.is_inherited = true);
    INHERITED.fetch_or(key.bits(), SeqCst);
}

/// Comes after a scope has released `key`. The last one to do so closes the pages to its heirs.
#[inline(always)]
pub(super) fn retire_if_inherited(key: Key) {
    #[cold]
    fn retire() {
        SEATS.lock().retire_inherited();
    }
    if INHERITED.load(SeqCst) & key.bits() != 0 {
        retire();
    }
}

impl Key {
    /// Takes one out of the sharing for good. It is closed in every thread.
    pub fn set_aside() -> Option<Self> {
        SEATS.lock().spare()
    }
}

impl<P: Keyed> Tenant<P> {
    /// Gives up its key now. `false` if it is held, or its pages could not be moved.
    pub fn vacate(self: &Arc<Self>) -> bool {
        SEATS.lock().pool(self.kind).vacate(&(self.clone() as _)) == Ok(true)
    }

    /// Says whether it keeps its key, or the next that it gets. `false` if too few would be left.
    pub fn set_pinned(&self, pinned: bool) -> bool {
        let mut seats = SEATS.lock();
        if pinned == self.is_pinned() {
            return true;
        }
        // From here on its own seat does not count as a scope's.
        self.is_pinned.store(pinned, Relaxed);
        while pinned && !(seats.pool(self.kind).has_spare() && seats.pool(self.kind).squeeze(1)) {
            if seats.grow(self.kind).is_none() {
                self.is_pinned.store(false, Relaxed);
                return false;
            }
        }
        let pool = seats.pool(self.kind);
        pool.pinned = if pinned { pool.pinned + 1 } else { pool.pinned - 1 };
        drop(seats);
        wake();
        true
    }
}

/// Runs on the thread that forked, while no lock is held.
pub fn after_fork_in_child() {
    let seats = &mut *SEATS.lock_while_forking();
    // This is the only thread, so it is the only possible heir.
    for Retired { key, kind, .. } in std::mem::take(&mut seats.retired) {
        seats.pool(kind).add(key);
    }
    for seat in seats.secret.seats.iter_mut().chain(&mut seats.readable.seats) {
        seat.tenant.iter().for_each(|tenant| tenant.set_holds(scope::count(seat.key)));
        seat.is_inherited = false;
        scope::close_inherited(seat.key);
    }
    INHERITED.store(0, SeqCst);
    seats.calls.clear();
    seats.scopes.clear();
    seats.announce();
}

impl Seats {
    fn pool(&mut self, kind: Kind) -> &mut Pool {
        match kind {
            Kind::Secret => &mut self.secret,
            Kind::Readable => &mut self.readable,
        }
    }

    fn spare(&mut self) -> Option<Key> {
        Key::allocate().or_else(|| self.secret.has_spare().then(|| self.secret.remove())?)
    }

    fn grow(&mut self, kind: Kind) -> Option<()> {
        if kind == Kind::Secret {
            let key = Key::allocate().or_else(|| self.recall(kind));
            return key.map(|key| self.secret.add(key));
        } else if let Some(key) = self.recall(kind) {
            self.readable.add(key);
            return Some(());
        }
        let retired = self.retired.iter().filter(|retired| retired.kind == kind);
        if self.readable.seats.len() + retired.count() == MOST_READABLE {
            return None;
        }
        signals::install().ok()?;
        let key = self.spare()?;
        key.make_readable();
        self.readable.add(key);
        Some(())
    }

    fn retire_inherited(&mut self) {
        for kind in [Kind::Secret, Kind::Readable] {
            for seat in self.pool(kind).remove_inherited() {
                INHERITED.fetch_and(!seat.key.bits(), SeqCst);
                self.retired.push(Retired::new(seat.key, kind, seat.since));
            }
        }
    }

    /// A retired key whose heirs have all ended.
    fn recall(&mut self, kind: Kind) -> Option<Key> {
        let index = self.retired.iter_mut().position(|it| it.kind == kind && it.has_no_heir())?;
        let key = self.retired.remove(index).key;
        scope::close_inherited(key);
        Some(key)
    }

    fn announce(&self) {
        let first = self.calls.front().map_or(0, |&ticket| bit(ticket));
        WAITING.store(if self.scopes.is_empty() { first } else { first | SCOPES }, SeqCst);
    }

    /// `None` if all the keys that it could take are held.
    fn hold(&mut self, tenant: &Arc<Tenant>, usage: Use) -> Result<Option<Key>, Unseated> {
        if let Some(key) = tenant.hold() {
            return Ok(Some(key));
        }
        // The tenant may still have the seat of a key that it has just lost.
        self.retire_inherited();
        let allowance = use_of(tenant, usage);
        let mut index = self.pool(tenant.kind).vacancy(tenant, allowance);
        while index.is_none() && self.grow(tenant.kind).is_some() {
            index = self.pool(tenant.kind).vacancy(tenant, allowance);
        }
        let pool = self.pool(tenant.kind);
        if index.is_none() {
            index = pool.evict_oldest(allowance).map_err(Unseated::System)?;
        }
        index.map(|index| pool.seat(index, tenant, usage)).transpose().map_err(Unseated::System)
    }

    /// `false` if the keys that it would take are held.
    fn hold_all(&mut self, tenants: &[Arc<Tenant>]) -> Result<bool, Unseated> {
        // Those that have a key come first, so that the others do not take it.
        let (mut held, rest): (Vec<_>, Vec<_>) = tenants.iter().partition(|t| t.hold().is_some());
        for tenant in rest {
            let outcome = self.hold(tenant, Use::Call);
            if let Ok(Some(_)) = outcome {
                held.push(tenant);
                continue;
            }
            held.into_iter().for_each(|tenant| tenant.release());
            let own_pins = tenants.iter().filter(|tenant| tenant.is_pinned()).count();
            let free = self.secret.limit(Use::Call).saturating_sub(self.secret.held_by_scopes());
            let most = free + own_pins;
            return outcome.and(if tenants.len() > most {
                Err(Unseated::TooMany(most))
            } else {
                Ok(false)
            });
        }
        Ok(true)
    }
}

/// A pinned tenant's key is counted already, so it can take any.
fn use_of(tenant: &Tenant, usage: Use) -> Use {
    if tenant.is_pinned() { Use::Call } else { usage }
}

fn bit(ticket: u32) -> u32 {
    1 << (ticket % SCOPES.ilog2())
}

fn sleep(
    seats: Guard<'static, Seats>,
    chances: u32,
    bit: u32,
    at_most: Option<Duration>,
) -> (Guard<'static, Seats>, Result<(), Errno>) {
    drop(seats);
    let bit = NonZeroU32::new(bit).expect("each sleeper has a bit");
    let at_most = at_most.and_then(|time| Timespec::try_from(time).ok());
    let until = at_most.map(|time| clock_gettime(ClockId::Monotonic) + time);
    let woken = futex::wait_bitset(&CHANCES, futex::Flags::PRIVATE, chances, until.as_ref(), bit);
    (SEATS.lock(), woken)
}

#[inline(always)]
pub(super) fn wake() {
    #[cold]
    fn wake(bits: NonZeroU32) {
        CHANCES.fetch_add(1, SeqCst);
        let _ = futex::wake_bitset(&CHANCES, futex::Flags::PRIVATE, i32::MAX as u32, bits);
    }
    if let Some(bits) = NonZeroU32::new(WAITING.load(SeqCst)) {
        wake(bits);
    }
}
