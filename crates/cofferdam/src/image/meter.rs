//! Adding up the figures of many domains: those of an image, or of a sandboxed function.

use std::collections::BTreeMap;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use rustc_hash::FxHashMap;

use super::{Counters, DomainStats};
use crate::{ErrorKind, Refusal};

const MAX_REFUSALS: usize = 16;

/// How many names keep their totals once their meters have gone.
const MAX_RETIRED: usize = 1024;

/// The process's meters, and the totals of those that have gone, so that no total ever falls.
struct Registry {
    meters: Vec<Meter>,
    retired: BTreeMap<String, Counters>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { meters: Vec::new(), retired: BTreeMap::new() });

/// The counters and the latest refusals of a set of domains. Clones are handles to the same meter.
///
/// A domain starts on its image's meter. [`count_in`](crate::embed::DomainExt::count_in)
/// moves it to another, for an interface that makes and drops domains on its user's behalf.
#[derive(Clone)]
pub struct Meter(Arc<Named>);

struct Named {
    name: String,
    readings: Mutex<Readings>,
}

#[derive(Default)]
struct Readings {
    /// The figures of live domains, by their address.
    live: FxHashMap<usize, Arc<DomainStats>>,
    dropped: Counters,
    refusals: Vec<Refusal>,
}

impl Meter {
    /// A meter with no domains. `name` is its label in metrics, where equal names are added up.
    pub fn new(name: impl Into<String>) -> Self {
        let meter = Self(Arc::new(Named { name: name.into(), readings: Mutex::default() }));
        let Registry { meters, retired } = &mut *REGISTRY.lock();
        for gone in meters.extract_if(.., |it| Arc::strong_count(&it.0) == 1) {
            if retired.len() < MAX_RETIRED || retired.contains_key(&gone.0.name) {
                retired.entry(gone.0.name.clone()).or_default().add(&gone.counters());
            }
        }
        meters.push(meter.clone());
        meter
    }

    /// The sum over the meter's domains, dropped ones included.
    pub fn counters(&self) -> Counters {
        let readings = self.0.readings.lock();
        let mut sum = readings.dropped;
        readings.live.values().for_each(|domain| sum.add(&domain.read()));
        sum
    }

    /// The last 16 things that the meter's domains were refused, oldest first. They outlast
    /// rollbacks, and tell which paths exist, so show them to no guest.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.0.readings.lock().refusals.clone()
    }

    /// The totals of all meters that the process has had, by name.
    #[cfg(feature = "metrics")]
    pub(crate) fn all() -> BTreeMap<String, Counters> {
        let (meters, mut totals) = {
            let registry = REGISTRY.lock();
            (registry.meters.clone(), registry.retired.clone())
        };
        for meter in meters {
            totals.entry(meter.0.name.clone()).or_default().add(&meter.counters());
        }
        totals
    }

    pub(crate) fn add(&self, domain: &Arc<DomainStats>) {
        self.0.readings.lock().live.insert(Arc::as_ptr(domain).addr(), domain.clone());
    }

    /// Removes a domain with all that it has counted.
    pub(crate) fn remove(&self, domain: &Arc<DomainStats>) {
        self.0.readings.lock().live.remove(&Arc::as_ptr(domain).addr());
    }

    /// Removes a domain, and keeps what it has counted.
    pub(crate) fn retire(&self, domain: &Arc<DomainStats>) {
        let mut readings = self.0.readings.lock();
        if readings.live.remove(&Arc::as_ptr(domain).addr()).is_some() {
            readings.dropped.add(&Counters { domains: 0, memory: 0, ..domain.read() });
        }
    }

    /// Counts a failure that was found once its domain had been given back.
    #[cold]
    pub(crate) fn count_failure(&self, kind: ErrorKind) {
        let stats = DomainStats::new();
        stats.failures[kind as usize].add(1);
        self.0.readings.lock().dropped.add(&Counters { domains: 0, ..stats.read() });
    }

    pub(crate) fn note_refusals(&self, refusals: &[Refusal]) {
        let kept = &mut self.0.readings.lock().refusals;
        kept.retain(|earlier| !refusals.contains(earlier));
        kept.extend_from_slice(refusals);
        kept.drain(..kept.len().saturating_sub(MAX_REFUSALS));
    }
}
