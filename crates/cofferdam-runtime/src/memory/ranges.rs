//! Sets of addresses.

use std::ops::Range;

/// The addresses that are in both ranges, which may be none.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The parts of `within` that none of the ascending `ranges` covers.
pub(crate) fn gaps(
    ranges: impl Iterator<Item = Range<u64>>,
    within: Range<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let mut start = within.start;
    let ends = ranges.chain(std::iter::once(within.end..within.end));
    ends.filter_map(move |next| {
        let gap = start..next.start.min(within.end);
        start = start.max(next.end);
        (!gap.is_empty()).then_some(gap)
    })
}

/// Sorted ranges that do not touch. Past a limit they are merged across their gaps, so the set
/// may hold more than was put in, and never less.
#[derive(Debug, Default)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    const MAX: usize = 1024;

    pub fn insert(&mut self, range: Range<u64>) {
        let mut touched = self.0.partition_point(|other| other.end < range.start)
            ..self.0.partition_point(|other| other.start <= range.end);
        if self.0.len() >= Self::MAX {
            touched = 0..self.0.len();
        }
        let widen =
            |all: Range<u64>, one: &Range<u64>| all.start.min(one.start)..all.end.max(one.end);
        let merged = self.0[touched.clone()].iter().fold(range, widen);
        self.0.splice(touched, [merged]);
    }

    /// Moves this set's part of `range` to `other`. Returns `true` if there was any.
    pub fn move_to(&mut self, range: &Range<u64>, other: &mut Self) -> bool {
        let touched = self.0.partition_point(|one| one.end <= range.start)
            ..self.0.partition_point(|one| one.start < range.end);
        if touched.is_empty() || range.is_empty() {
            return false;
        }
        let (start, end) = (self.0[touched.start].start, self.0[touched.end - 1].end);
        let rest = [start..range.start, range.end..end].into_iter().filter(|it| !it.is_empty());
        self.0.splice(touched, rest).for_each(|moved| other.insert(overlap(&moved, range)));
        true
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        self.move_to(range, &mut Self::default());
    }

    /// True if the next insertion adds no more than its own range.
    pub fn has_room(&self) -> bool {
        self.0.len() < Self::MAX
    }

    pub fn gaps(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        gaps(self.0.iter().cloned(), within)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        let next = self.0.partition_point(|other| other.end <= range.start);
        self.0.get(next).is_some_and(|other| other.start < range.end)
    }

    pub fn all(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pop(&mut self) -> Option<Range<u64>> {
        self.0.pop()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
