//! Pages that stay in the memory file after the guest has unmapped them.
//!
//! A call that is rolled back makes the same mappings each time, and zeroing a page costs far less
//! than faulting it in again. A kept page is inaccessible, and holds old data until it is used again.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::memory::overlap;

/// Each run may cost the child a mapping.
const MAX_RUNS: usize = 64;

/// How many rollbacks a run may go unused for.
const PATIENCE: u32 = 4;

/// A domain that was rolled back longer ago than this gains little from keeping pages.
const CYCLE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Kept {
    /// Each run, with the value of the clock when it was last in use.
    runs: Vec<(Range<u64>, u32)>,
    /// Counts rollbacks.
    clock: u32,
    rolled_back_at: Option<Instant>,
}

impl Kept {
    /// Adds `range`, if that is likely to pay.
    pub fn offer(&mut self, range: Range<u64>) {
        if self.rolled_back_at.is_none_or(|time| time.elapsed() > CYCLE) {
            return;
        }
        let (clock, mut joined) = (self.clock, range.clone());
        let touches = |(run, used): &mut (Range<u64>, u32)| {
            *used == clock && (run.end == range.start || run.start == range.end)
        };
        for (run, _) in self.runs.extract_if(.., touches) {
            joined = joined.start.min(run.start)..joined.end.max(run.end);
        }
        if self.runs.len() < MAX_RUNS || joined != range {
            self.runs.push((joined, clock));
        }
    }

    /// The kept parts of `range`, in no order.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|(run, _)| overlap(run, range)).filter(|part| !part.is_empty())
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        let overlaps = |(run, _): &mut (Range<u64>, u32)| !overlap(run, range).is_empty();
        for (run, used) in Vec::from_iter(self.runs.extract_if(.., overlaps)) {
            let rest = [run.start..range.start, range.end..run.end].into_iter();
            self.runs.extend(rest.filter(|part| !part.is_empty()).map(|part| (part, used)));
        }
    }

    /// True if the runs take at most `room` bytes, and have not been split too often.
    #[inline]
    pub fn fits(&self, room: u64) -> bool {
        let bytes: u64 = self.runs.iter().map(|(run, _)| run.end - run.start).sum();
        bytes <= room && self.runs.len() <= 2 * MAX_RUNS
    }

    /// Counts a rollback. Removes and returns the runs that have gone unused for too long.
    pub fn tick(&mut self) -> Vec<Range<u64>> {
        (self.clock, self.rolled_back_at) = (self.clock.wrapping_add(1), Some(Instant::now()));
        let clock = self.clock;
        let stale = self.runs.extract_if(.., |(_, used)| clock.wrapping_sub(*used) > PATIENCE);
        stale.map(|(run, _)| run).collect()
    }

    pub fn take_all(&mut self) -> Vec<Range<u64>> {
        self.runs.drain(..).map(|(run, _)| run).collect()
    }
}
