//! Which parts of a vault are allocated. The books are kept outside, so they need no scope.

use std::ops::Range;

const GRAIN: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Grain {
    Free,
    First,
    Later,
}

/// A next-fit allocator. Free neighbours need no merging.
#[derive(Default)]
pub(crate) struct Blocks {
    /// Empty until the first allocation.
    grains: Vec<Grain>,
    next: usize,
}

impl Blocks {
    pub(super) fn take(&mut self, length: usize, capacity: usize) -> Option<Range<usize>> {
        self.grains.resize(capacity.div_ceil(GRAIN), Grain::Free);
        let count = length.max(1).div_ceil(GRAIN);
        let fits = |first: &usize| first * GRAIN + length <= capacity;
        let gap = |from| self.gap(from, count).filter(fits);
        let first = gap(self.next).or_else(|| gap(0))?;
        self.next = first + count;
        self.grains[first..self.next].fill(Grain::Later);
        self.grains[first] = Grain::First;
        Some(first * GRAIN..first * GRAIN + length)
    }

    /// The block that starts at `start`, with its padding.
    pub(super) fn find(&self, start: usize, capacity: usize) -> Option<Range<usize>> {
        let (first, later) = self.grains.get(start / GRAIN..)?.split_first()?;
        let count = 1 + later.iter().take_while(|&&grain| grain == Grain::Later).count();
        let is_start = *first == Grain::First && start.is_multiple_of(GRAIN);
        is_start.then(|| start..capacity.min(start + count * GRAIN))
    }

    pub(super) fn give_back(&mut self, block: Range<usize>) {
        self.grains[block.start / GRAIN..block.end.div_ceil(GRAIN)].fill(Grain::Free);
    }

    fn gap(&self, from: usize, count: usize) -> Option<usize> {
        let mut first = from;
        loop {
            let window = self.grains.get(first..)?.get(..count)?;
            match window.iter().rposition(|&grain| grain != Grain::Free) {
                None => return Some(first),
                Some(used) => first += used + 1,
            }
        }
    }
}
