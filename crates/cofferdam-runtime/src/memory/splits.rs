//! Keeping count of the kernel's mappings, since a process that runs out of them aborts.
//!
//! Each slot notes where it may have split one. The kernel merges some again, and the host has its
//! own, so now and then a census in `/proc` corrects the sum.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cofferdam_os::fork::LazyLock;

use super::MappedIn;

pub(crate) static MAX_MAP_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    limit.and_then(|text| text.trim().parse().ok()).unwrap_or(65_530)
});

/// Far more splits than an ordinary guest has.
const MANY: usize = 1024;

/// The host's mappings that a slot takes before anything is mapped in it.
const FIXED: i64 = 8;

/// A census waits this many times as long as the last one took, and no less than `SOONEST`. The
/// wait is shorter while guests are being refused.
const PATIENCE: u32 = 200;
const PATIENCE_IN_NEED: u32 = 10;
const SOONEST: Duration = Duration::from_millis(100);

/// The splits in all slots, now and at the last census.
static SUM: AtomicI64 = AtomicI64::new(0);
static SUM_AT_CENSUS: AtomicI64 = AtomicI64::new(0);
/// What to add to the sum, to get the process's mappings.
static CORRECTION: AtomicI64 = AtomicI64::new(0);
/// When the next census is due, in milliseconds from `START`.
static NEXT_CENSUS: AtomicU64 = AtomicU64::new(0);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// How many of its mappings the process has left.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Headroom {
    /// Under an eighth, which is kept for the host.
    Gone,
    /// Under a quarter: domains share slots, and a guest with many mappings gets no more.
    Scarce,
    /// Under a half: writes are no longer tracked page by page.
    Limited,
    Ample,
}

impl Headroom {
    pub fn now() -> Self {
        let (limit, sum) = (*MAX_MAP_COUNT as i64, SUM.load(Relaxed));
        if (sum - SUM_AT_CENSUS.load(Relaxed)).abs() > limit / 16
            || START.elapsed().as_millis() as u64 >= NEXT_CENSUS.load(Relaxed)
        {
            take_census(sum);
        }
        Self::with(sum)
    }

    fn with(sum: i64) -> Self {
        let limit = *MAX_MAP_COUNT as i64;
        match (limit - sum - CORRECTION.load(Relaxed)) * 8 / limit.max(1) {
            ..1 => Self::Gone,
            1 => Self::Scarce,
            2..4 => Self::Limited,
            _ => Self::Ample,
        }
    }
}

#[cold]
fn take_census(sum: i64) {
    let start = Instant::now();
    let wait = |time: Duration| {
        NEXT_CENSUS.store((START.elapsed() + time.max(SOONEST)).as_millis() as u64, Relaxed)
    };
    // Keeps other threads from taking a census meanwhile.
    wait(SOONEST);
    SUM_AT_CENSUS.store(sum, Relaxed);
    let count = |maps| BufReader::new(maps).split(b'\n').map_while(Result::ok).count() as i64;
    match File::open("/proc/thread-self/maps").map(count) {
        Ok(count) => CORRECTION.store(count - sum, Relaxed),
        Err(_) => _ = CORRECTION.fetch_max(0, Relaxed),
    }
    wait(
        start.elapsed()
            * if Headroom::with(sum) > Headroom::Scarce { PATIENCE } else { PATIENCE_IN_NEED },
    );
}

/// The addresses in a slot at which a mapping of the kernel's may begin or end.
pub(super) struct Splits {
    addresses: BTreeSet<u64>,
    mapped_in: MappedIn,
}

impl Splits {
    pub fn new(mapped_in: MappedIn) -> Self {
        if mapped_in != MappedIn::Nowhere {
            SUM.fetch_add(FIXED, Relaxed);
        }
        Self { addresses: BTreeSet::new(), mapped_in }
    }

    /// Notes that `range` has become unlike its neighbours.
    pub fn cut(&mut self, range: &Range<u64>) {
        // A child has room for any number of addresses, and only whether they are many matters.
        if self.mapped_in == MappedIn::Child && self.addresses.len() > 16 * MANY {
            return;
        }
        let added = [range.start, range.end].map(|at| i64::from(self.addresses.insert(at)));
        self.count(added[0] + added[1]);
    }

    /// Notes that `range` has become one mapping.
    pub fn join(&mut self, range: &Range<u64>) {
        let inner = self.addresses.range(range.start..range.end.max(range.start));
        let inner = Vec::from_iter(inner.copied().filter(|&at| at != range.start));
        inner.iter().for_each(|at| _ = self.addresses.remove(at));
        self.count(-(inner.len() as i64));
    }

    pub fn are_many(&self) -> bool {
        self.addresses.len() > MANY
    }

    pub fn headroom(&self) -> Headroom {
        if self.mapped_in == MappedIn::Child { Headroom::Ample } else { Headroom::now() }
    }

    pub fn may_grow(&self) -> bool {
        self.headroom() > if self.are_many() { Headroom::Scarce } else { Headroom::Gone }
    }

    fn count(&self, change: i64) {
        if self.mapped_in == MappedIn::Host && change != 0 {
            SUM.fetch_add(change, Relaxed);
        }
    }
}

impl Drop for Splits {
    fn drop(&mut self) {
        self.count(-(self.addresses.len() as i64));
        if self.mapped_in != MappedIn::Nowhere {
            SUM.fetch_sub(FIXED, Relaxed);
        }
    }
}
