//! Telling an engine that keeps translations when the code behind them may have changed.

use std::ops::Range;

use rustix::io::Errno;

use super::ranges::overlap;
use super::rollback::CHUNK;
use super::{AddressSpace, Headroom, Mapping, MemoryManager, PAGE, Ranges, Rights};

/// What has happened to the guest's code since the engine last cleared this.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CodeChanges {
    /// An executable mapping came, went or changed.
    pub layout: bool,
    /// A watched page may have changed. [`MemoryManager::take_disturbed`] says which.
    pub watched: bool,
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Write-protects the code in `range`, so that `code_changes` reports the next change to its
    /// bytes or its rights.
    pub fn watch(&mut self, range: Range<u64>) -> Result<(), Errno> {
        // Each protected run splits a mapping of the kernel's, so runs grow as those get scarce.
        let unit = match self.splits.headroom() {
            Headroom::Gone | Headroom::Scarce => 1 << 32,
            Headroom::Ample if !self.splits.are_many() => PAGE,
            _ => CHUNK,
        };
        let is_writable_code = |it: &&Mapping| it.rights.contains(Rights::WRITE | Rights::EXEC);
        let must_protect = self.table.overlapping(&range).iter().any(|it| is_writable_code(&it));
        let unit = if must_protect { unit } else { PAGE };
        let range = range.start - range.start % unit..range.end.next_multiple_of(unit);
        self.watched.insert(range.clone());
        self.table.overlapping(&range).iter().filter(is_writable_code).try_for_each(|mapping| {
            let part = overlap(&mapping.range, &range);
            self.splits.cut(&part);
            self.space.protect(part, Rights::READ)
        })
    }

    /// The pages that are no longer watched, since they may have changed.
    pub fn take_disturbed(&mut self) -> Ranges {
        std::mem::take(&mut self.disturbed)
    }

    pub fn stop_watching(&mut self) {
        self.watched.clear();
        self.disturbed.clear();
    }

    pub(super) fn will_change(&mut self, range: &Range<u64>) {
        self.code_changes.watched |= self.watched.move_to(range, &mut self.disturbed);
    }
}
