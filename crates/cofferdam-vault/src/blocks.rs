//! Which parts of a vault are allocated. The records are outside the vault, so they need no scope.

use std::ops::Range;

const GRANULE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Granule {
    Free,
    First,
    Later,
}

/// A next-fit allocator. Free neighbours need no merging.
#[derive(Default)]
pub(crate) struct Blocks {
    /// Empty until the first allocation.
    granules: Vec<Granule>,
    next: usize,
}

impl Blocks {
    pub(super) fn take(&mut self, length: usize, capacity: usize) -> Option<Range<usize>> {
        self.granules.resize(capacity.div_ceil(GRANULE), Granule::Free);
        let count = length.max(1).div_ceil(GRANULE);
        let fits = |first: &usize| first * GRANULE + length <= capacity;
        let gap = |from| self.gap(from, count).filter(fits);
        let first = gap(self.next).or_else(|| gap(0))?;
        self.next = first + count;
        self.granules[first..self.next].fill(Granule::Later);
        self.granules[first] = Granule::First;
        Some(first * GRANULE..first * GRANULE + length)
    }

    /// The block that starts at `start`, with its padding.
    pub(super) fn find(&self, start: usize, capacity: usize) -> Option<Range<usize>> {
        let (first, later) = self.granules.get(start / GRANULE..)?.split_first()?;
        let count = 1 + later.iter().take_while(|&&granule| granule == Granule::Later).count();
        let is_start = *first == Granule::First && start.is_multiple_of(GRANULE);
        is_start.then(|| start..capacity.min(start + count * GRANULE))
    }

    pub(super) fn give_back(&mut self, block: Range<usize>) {
        self.granules[block.start / GRANULE..block.end.div_ceil(GRANULE)].fill(Granule::Free);
    }

    fn gap(&self, from: usize, count: usize) -> Option<usize> {
        let mut first = from;
        loop {
            let window = self.granules.get(first..)?.get(..count)?;
            match window.iter().rposition(|&granule| granule != Granule::Free) {
                None => return Some(first),
                Some(used) => first += used + 1,
            }
        }
    }
}
