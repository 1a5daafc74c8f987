//! Figures for monitoring. Each domain counts for itself, so calls share no cache line.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam_os::fork::Mutex;
use rustc_hash::FxHashMap;

/// What an [`Image`](crate::Image)'s domains have done, dropped ones included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls made, whether or not they succeeded.
    pub calls: u64,
    /// Calls that were cut short: by a crash, a timeout, a cancellation or a failed callback.
    pub faults: u64,
    /// Rollbacks, for any reason.
    pub rollbacks: u64,
    /// Times that the fault budget has had the image loaded again.
    pub reloads: u64,
    /// Domains that exist now.
    pub domains: u64,
    /// Their mappings in bytes, as [`Policy::memory`](crate::Policy::memory) counts them.
    pub memory: u64,
}

/// A number that one thread changes and any may read.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline(always)]
    pub fn add_one(&self) {
        self.set(self.0.load(Relaxed) + 1);
    }

    #[inline(always)]
    pub fn is_zero(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

/// One domain's figures.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct DomainStats {
    pub calls: Count,
    pub faults: Count,
    pub rollbacks: Count,
    pub memory: Count,
}

impl DomainStats {
    fn add_history_to(&self, sum: &mut Counters) {
        sum.calls += self.calls.0.load(Relaxed);
        sum.faults += self.faults.0.load(Relaxed);
        sum.rollbacks += self.rollbacks.0.load(Relaxed);
    }
}

/// The figures of live domains, by their address, and the sum of those of dropped domains.
#[derive(Default)]
pub(crate) struct ImageStats(Mutex<(FxHashMap<usize, Arc<DomainStats>>, Counters)>);

impl ImageStats {
    pub fn add(&self, domain: &Arc<DomainStats>) {
        self.0.lock().0.insert(Arc::as_ptr(domain).addr(), domain.clone());
    }

    pub fn remove(&self, domain: &Arc<DomainStats>) {
        let (live, past) = &mut *self.0.lock();
        if live.remove(&Arc::as_ptr(domain).addr()).is_some() {
            domain.add_history_to(past);
        }
    }

    pub fn read(&self, reloads: u32) -> Counters {
        let (live, past) = &*self.0.lock();
        let mut sum = Counters { reloads: reloads.into(), domains: live.len() as u64, ..*past };
        for domain in live.values() {
            domain.add_history_to(&mut sum);
            sum.memory += domain.memory.0.load(Relaxed);
        }
        sum
    }
}
