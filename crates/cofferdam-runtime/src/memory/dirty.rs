//! Knowing which pages a guest has written since its checkpoint.

use std::ops::Range;

use super::{AddressSpace, Bounce, PAGE, Rights, Snapshot, Table};

/// Finds the pages that a rollback must copy back from the snapshot.
///
/// A tracker covers only pages that are still mapped as the snapshot has them. The
/// [`MemoryManager`](super::MemoryManager) maps all others again, and does the copying.
pub(super) trait DirtyTracker {
    /// Hears that `page` is about to become writable. Returns `false` to leave it untracked.
    fn track(&mut self, page: u64) -> bool;

    /// Stops tracking `range`, whose mapping has changed.
    fn forget(&mut self, range: &Range<u64>);

    /// Every tracked page that may differ from the snapshot, in ascending order.
    fn pages(&self) -> &[u64];

    /// Runs before each rollback reads [`pages`](Self::pages). It may change pages' protection.
    fn before_rollback<S>(&mut self, space: &mut S, table: &Table, snapshot: &Snapshot)
    where
        S: AddressSpace + ?Sized;
}

/// Past this many pages, copying them back costs more than it is likely to save.
const MAX_PAGES: usize = 256;

/// A write fault costs about as much as this many copies of the page.
const ROLLBACKS_PER_SWEEP: u32 = 128;

/// Learns of a page from the fault at its first write. The page then stays writable across
/// rollbacks, so a steady stream of calls takes no fault and makes no system call.
#[derive(Default)]
pub(super) struct FaultTracker {
    pages: Vec<u64>,
    rollbacks: u32,
}

impl DirtyTracker for FaultTracker {
    fn track(&mut self, page: u64) -> bool {
        match self.pages.binary_search(&page) {
            Ok(_) => {}
            Err(index) if self.pages.len() < MAX_PAGES => self.pages.insert(index, page),
            Err(_) => return false,
        }
        true
    }

    fn forget(&mut self, range: &Range<u64>) {
        self.pages.retain(|page| !range.contains(page));
    }

    #[inline]
    fn pages(&self) -> &[u64] {
        &self.pages
    }

    #[inline]
    fn before_rollback<S>(&mut self, space: &mut S, table: &Table, snapshot: &Snapshot)
    where
        S: AddressSpace + ?Sized,
    {
        self.rollbacks = self.rollbacks.wrapping_add(1);
        if self.rollbacks.is_multiple_of(ROLLBACKS_PER_SWEEP) {
            self.sweep(space, table, snapshot);
        }
    }
}

impl FaultTracker {
    /// Write-protects the pages that the last call left unchanged, so that rollbacks skip them.
    #[cold]
    fn sweep<S>(&mut self, space: &mut S, table: &Table, snapshot: &Snapshot)
    where
        S: AddressSpace + ?Sized,
    {
        let mut contents = Bounce::new(PAGE as usize);
        self.pages.retain(|&page| {
            let rights = table.at(page).map_or(Rights::READ, |mapping| mapping.rights);
            let is_unchanged = space.read(page, &mut contents) && *contents == *snapshot.page(page);
            !(is_unchanged && space.protect(page..page + PAGE, rights - Rights::WRITE).is_ok())
        });
    }
}
