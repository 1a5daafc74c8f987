//! Which parts of a vault or a Region are allocated.
//!
//! The records lie outside that memory, so they need no scope, and no guest can change them.

use std::ops::Range;

const GRANULE: usize = 16;

// A granule's state. They are bytes, so that a new table is untouched zeros.
const FREE: u8 = 0;
const FIRST: u8 = 1;
const LATER: u8 = 2;

/// A next-fit allocator. Free neighbours need no merging.
#[derive(Default)]
pub struct Blocks {
    /// Empty until the first allocation.
    granules: Vec<u8>,
    next: usize,
}

impl Blocks {
    /// Sets aside `length` bytes. `capacity` must be the same each time.
    pub fn take(&mut self, length: usize, capacity: usize) -> Option<Range<usize>> {
        if self.granules.is_empty() {
            self.granules = vec![FREE; capacity.div_ceil(GRANULE)];
        }
        let count = length.max(1).div_ceil(GRANULE);
        let fits = |first: &usize| first * GRANULE + length <= capacity;
        let gap = |from| self.gap(from, count).filter(fits);
        let first = gap(self.next).or_else(|| gap(0))?;
        self.next = first + count;
        self.granules[first..self.next].fill(LATER);
        self.granules[first] = FIRST;
        Some(first * GRANULE..first * GRANULE + length)
    }

    /// The block that starts at `start`, with its padding.
    pub fn find(&self, start: usize, capacity: usize) -> Option<Range<usize>> {
        let (first, later) = self.granules.get(start / GRANULE..)?.split_first()?;
        let count = || 1 + later.iter().take_while(|&&granule| granule == LATER).count();
        let is_start = *first == FIRST && start.is_multiple_of(GRANULE);
        is_start.then(|| start..capacity.min(start + count() * GRANULE))
    }

    pub fn give_back(&mut self, block: Range<usize>) {
        self.granules[block.start / GRANULE..block.end.div_ceil(GRANULE)].fill(FREE);
    }

    fn gap(&self, from: usize, count: usize) -> Option<usize> {
        let mut first = from;
        loop {
            let window = self.granules.get(first..)?.get(..count)?;
            match window.iter().rposition(|&granule| granule != FREE) {
                None => return Some(first),
                Some(used) => first += used + 1,
            }
        }
    }
}

impl std::fmt::Debug for Blocks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Blocks").finish_non_exhaustive()
    }
}
