//! Giving an idle domain's working set back to the kernel.
//!
//! The domain's owner may never use it again, so a thread does this. That thread discards only
//! pages that would come back with the same contents, and runs only while some are on offer.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cofferdam_os::fork::{self, Mutex};
use cofferdam_os::{pkey, thread};

use super::{HostSlot, PAGE, Snapshot, Table};

/// A smaller working set is not worth a thread's attention.
pub(crate) const WORTH_RECLAIMING: u64 = 1 << 20;

const IDLE_AFTER: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(250);

/// The host writes a few pages after each rollback, for the stack canary. More mean real use.
const MAX_KEPT: usize = 16;

static QUEUE: Mutex<Queue> = Mutex::new(Queue { offers: Vec::new(), thread_in: None });

struct Queue {
    offers: Vec<Weak<Mutex<State>>>,
    /// The fork generation in which the thread is running.
    thread_in: Option<u32>,
}

/// One domain's side of the arrangement.
#[derive(Default)]
pub(crate) struct Reclaimer {
    state: Option<Arc<Mutex<State>>>,
    /// What the last offer covered, if it has not been withdrawn.
    scope: Option<Scope>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// The pages that nothing is mapped at. They hold zeros, even while the guest runs.
    Unmapped,
    /// Those, and the pages that a rollback has just put back.
    All,
}

#[derive(Default)]
struct State {
    offer: Option<Offer>,
    /// The pages that have been written since the offer was made.
    kept: Vec<u64>,
    has_been_taken: bool,
    /// The fork generation in which this was put in the queue.
    queued_in: Option<u32>,
}

struct Offer {
    pages: Box<dyn Spare>,
    scope: Scope,
    since: Instant,
}

/// Pages that a domain can do without.
pub(crate) trait Spare: Send {
    /// Frees those in `scope`, except for the ascending `kept`.
    fn discard(&self, scope: Scope, kept: &[u64]);
}

struct InHost {
    slot: Arc<dyn HostSlot>,
    table: Arc<Table>,
    snapshot: Arc<Snapshot>,
}

impl Reclaimer {
    /// The offer holds until the mappings change, and must be withdrawn before they do.
    pub fn offer(
        &mut self,
        scope: Scope,
        slot: &Arc<dyn HostSlot>,
        table: &Arc<Table>,
        snapshot: &Arc<Snapshot>,
    ) {
        let (slot, table, snapshot) = (slot.clone(), table.clone(), snapshot.clone());
        self.offer_spare(scope, Box::new(InHost { slot, table, snapshot }));
    }

    /// Like [`offer`](Self::offer), for pages that are not in the host's own address space.
    pub fn offer_spare(&mut self, scope: Scope, pages: Box<dyn Spare>) {
        let shared = self.state.get_or_insert_default();
        let mut state = shared.lock();
        state.offer = Some(Offer { pages, scope, since: Instant::now() });
        state.kept.clear();
        let is_queued = state.queued_in.replace(fork::generation()) == Some(fork::generation());
        drop(state);
        self.scope = Some(scope);
        if !is_queued {
            enqueue(shared);
        }
    }

    /// Takes one page out of the offer, before it is written. Returns `false` if that cannot be done.
    pub fn keep(&mut self, page: u64) -> bool {
        let Some(state) = self.state.as_ref().filter(|_| self.scope == Some(Scope::All)) else {
            return true;
        };
        let mut state = state.lock();
        let may_keep = !state.has_been_taken && state.kept.len() < MAX_KEPT;
        if may_keep && !state.kept.contains(&page) {
            state.kept.push(page);
        }
        may_keep
    }

    /// Leaves at most `scope` on offer. Returns `true` if pages have been discarded meanwhile.
    #[inline]
    pub fn narrow(&mut self, scope: Option<Scope>) -> bool {
        let Some(state) = self.state.as_ref().filter(|_| self.scope.is_some()) else {
            return false;
        };
        let mut state = state.lock();
        state.offer = state.offer.take().zip(scope).map(|(offer, scope)| Offer { scope, ..offer });
        self.scope = scope;
        std::mem::take(&mut state.has_been_taken)
    }
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        // Another domain may get the slot's addresses next.
        self.narrow(None);
    }
}

#[cold]
fn enqueue(state: &Arc<Mutex<State>>) {
    let mut queue = QUEUE.lock();
    queue.offers.push(Arc::downgrade(state));
    if queue.thread_in != Some(fork::generation()) {
        let builder = std::thread::Builder::new().name("cofferdam-idle".into());
        // If the host may start no thread, the next domain's offer tries again.
        let started = thread::without_signals(|| pkey::spawn_outside_scopes(builder, reclaim));
        queue.thread_in = started.is_ok().then(fork::generation);
    }
}

fn reclaim() {
    loop {
        std::thread::sleep(CHECK_EVERY);
        let mut offers = std::mem::take(&mut QUEUE.lock().offers);
        offers.retain(|state| state.upgrade().is_some_and(|state| state.lock().poll()));
        let mut queue = QUEUE.lock();
        queue.offers.append(&mut offers);
        if queue.offers.is_empty() {
            queue.thread_in = None;
            return;
        }
    }
}

impl State {
    /// Takes the offer if it is old enough. Returns `true` if it is to stay in the queue.
    fn poll(&mut self) -> bool {
        if let Some(offer) = self.offer.take_if(|offer| offer.since.elapsed() >= IDLE_AFTER) {
            self.kept.sort_unstable();
            offer.pages.discard(offer.scope, &self.kept);
            self.has_been_taken = true;
        }
        self.queued_in = self.queued_in.filter(|_| self.offer.is_some());
        self.offer.is_some()
    }
}

impl Spare for InHost {
    fn discard(&self, scope: Scope, kept: &[u64]) {
        let unmapped = self.snapshot.unmapped_in_both(&self.table, self.slot.usable());
        let restored = self.table.all().iter().filter(|it| scope == Scope::All && it.is_data());
        for Range { mut start, end } in unmapped.chain(restored.map(|it| it.range.clone())) {
            let range = start..end;
            for &stop in kept.iter().filter(|page| range.contains(page)).chain([&end]) {
                // A page that stays is found again by the next scan.
                let _ = (start < stop).then(|| self.slot.discard(start..stop));
                start = stop + PAGE;
            }
        }
    }
}
