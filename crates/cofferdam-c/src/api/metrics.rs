//! Counters as C has them.

use bytemuck::{Pod, Zeroable};
use cofferdam::Counters;

use crate::status::Status;

/// `cofferdam_metrics`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Metrics {
    totals: [u64; 8],
    failures: [u64; 128],
}

impl From<Counters> for Metrics {
    fn from(counters: Counters) -> Self {
        let Counters { calls, faults, rollbacks, reloads, refusals, domains, memory, .. } =
            counters;
        let nanoseconds = counters.time.as_nanos() as u64;
        let totals = [calls, faults, rollbacks, reloads, refusals, nanoseconds, domains, memory];
        let mut failures = [0; 128];
        for (kind, count) in counters.failures.iter() {
            failures[Status::of(kind).0 as usize] += count;
        }
        Self { totals, failures }
    }
}
