//! Figures for monitoring. Each domain counts for itself, so calls share no cache line.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytemuck::Contiguous;

use crate::ErrorKind;

const KINDS: usize = ErrorKind::MAX_VALUE as usize + 1;

/// What a set of domains has done, dropped ones included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls made, whether or not they succeeded.
    pub calls: u64,
    /// Calls that were cut short, for any reason.
    pub faults: u64,
    /// The same calls, by their kind of error.
    pub failures: Failures,
    /// Rollbacks, for any reason.
    pub rollbacks: u64,
    /// Times that the fault budget has had the image loaded again.
    pub reloads: u64,
    /// Requests that the policy has refused, whether or not they failed their call.
    pub refusals: u64,
    /// The wall time of the calls, with their callbacks. While a domain's calls take less than
    /// 5 µs on average, only a random sample of them is timed.
    pub time: Duration,
    /// Domains that exist now.
    pub domains: u64,
    /// Their mappings in bytes, as [`Policy::memory`](crate::Policy::memory) counts them.
    pub memory: u64,
}

impl Counters {
    pub(super) fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.faults += other.faults;
        self.failures.0.iter_mut().zip(other.failures.0).for_each(|(sum, count)| *sum += count);
        self.rollbacks += other.rollbacks;
        self.reloads += other.reloads;
        self.refusals += other.refusals;
        self.time += other.time;
        self.domains += other.domains;
        self.memory += other.memory;
    }
}

/// A number of failed calls for each [`ErrorKind`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failures([u64; KINDS]);

impl Failures {
    /// How many calls have failed in this way.
    pub fn of(&self, kind: ErrorKind) -> u64 {
        self.0[kind as usize]
    }

    /// Each kind that has occurred, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (ErrorKind, u64)> + use<> {
        (0..).map_while(ErrorKind::from_integer).zip(self.0).filter(|&(_, count)| count > 0)
    }
}

impl Default for Failures {
    fn default() -> Self {
        Self([0; KINDS])
    }
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// A number that one thread changes and any may read.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

/// One domain's figures.
#[repr(align(128))]
pub(crate) struct DomainStats {
    pub calls: Count,
    pub failures: [Count; KINDS],
    pub rollbacks: Count,
    pub reloads: Count,
    pub refusals: Count,
    pub nanoseconds: Count,
    pub memory: Count,
}

impl DomainStats {
    pub fn new() -> Self {
        let [calls, rollbacks, reloads, refusals, nanoseconds, memory] = Default::default();
        let failures = std::array::from_fn(|_| Count::default());
        Self { calls, failures, rollbacks, reloads, refusals, nanoseconds, memory }
    }

    pub(super) fn read(&self) -> Counters {
        let failures = self.failures.each_ref().map(Count::get);
        Counters {
            calls: self.calls.get(),
            faults: failures.iter().sum(),
            failures: Failures(failures),
            rollbacks: self.rollbacks.get(),
            reloads: self.reloads.get(),
            refusals: self.refusals.get(),
            time: Duration::from_nanos(self.nanoseconds.get()),
            domains: 1,
            memory: self.memory.get(),
        }
    }
}
