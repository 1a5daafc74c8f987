//! Letting writes through, and undoing them.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::descriptor::NoHostCode;
use cofferdam_os::locked;
use cofferdam_os::pages::WRITABLE;
use rustix::io::Errno;

use super::copy_on_write::{CopyOnWrite, NOBODY};
use super::ranges::{gaps, overlap};
use super::working_set::Entry;
use super::{AddressSpace, Headroom, Mapping, MemoryManager, PAGE, Rights, Snapshot, page_down};

/// Pages that are not tracked one by one change protection this many bytes at a time, which bounds
/// both faults and host mappings.
pub(super) const CHUNK: u64 = 2 << 20;

/// Past the first few pages, a write fault makes this many bytes dirty.
const GROUP: u64 = 64 << 10;

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Lifts the write protection from `range`, which the guest must have the right to write, and
    /// records its pages as dirty or remapped.
    pub fn allow_writes(&mut self, range: Range<u64>) -> Result<(), Errno> {
        self.halt_lanes();
        let mut page = page_down(range.start);
        while page < range.end {
            let mapping = self.table.at(page).filter(|mapping| mapping.rights.contains(WRITABLE));
            let mapping = mapping.ok_or(Errno::FAULT)?.clone();
            let is_tracked = mapping.backing.is_shared() || self.working.contains(page);
            let pages = if is_tracked { page..page + PAGE } else { self.track(page, &mapping) };
            self.will_change(&pages);
            self.splits.cut(&pages);
            // The kernel merges writable neighbours.
            let reach = |page: u64| if self.working.contains(page) { PAGE } else { 0 };
            self.splits
                .join(&(pages.start - reach(pages.start - PAGE)..pages.end + reach(pages.end)));
            page = pages.end;
            let outcome = self.space.allow_writes(pages, mapping.rights);
            self.could_not_lock = outcome == Err(locked::CANNOT_LOCK);
            outcome?;
        }
        Ok(())
    }

    /// Records `page` and some of its neighbours as dirty or remapped, and returns them.
    fn track(&mut self, page: u64, mapping: &Mapping) -> Range<u64> {
        let around =
            |size| overlap(&mapping.range, &(page - page % size..page - page % size + size));
        let locked = self.space.locked_bytes();
        // With less headroom a whole mapping becomes writable at once. That comes later if writable
        // pages are locked, since a whole stack would be too much to lock.
        let headroom_to_split = if locked.is_some() { Headroom::Scarce } else { Headroom::Ample };
        let is_exact = self.working.bytes() < 4 * GROUP || mapping.rights.contains(Rights::EXEC);
        let group = around(if is_exact { PAGE } else { GROUP });
        let can_copy_back = self.snapshot.is_some() && !self.is_private && !self.splits.are_many();
        let pages = if self.splits.headroom() < headroom_to_split {
            mapping.range.clone()
        } else if can_copy_back && !self.remapped.overlaps(&group) {
            self.working.add([group.clone()]);
            return group;
        } else {
            around(locked.map_or(CHUNK, locked::grain))
        };
        self.remapped.insert(pages.clone());
        pages
    }

    /// Makes the address space hold `snapshot`, whatever it held before, and keeps the Regions.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Errno> {
        if !snapshot.is_whole() {
            return Err(Errno::STALE);
        }
        let is_new = self.table.all().is_empty() && self.remapped.is_empty();
        if !is_new {
            self.mark_remapped(self.usable());
        }
        // Locked pages cannot be given back, and a private domain's have no copy to compare with.
        let slot =
            self.space.host_slot().filter(|_| !self.is_private && !snapshot.has_locked_memory);
        (self.kernel, self.writer) = (slot.and_then(CopyOnWrite::new), NOBODY);
        self.snapshot = Some(snapshot.clone());
        if is_new {
            let _scope = NoHostCode::enter();
            self.table = snapshot.table.clone();
            self.place_pieces(&snapshot, &self.usable())?;
        }
        self.restore_mappings(&snapshot)
    }

    /// Hears that the slot has moved, and is empty again. Only `restore` or loading may follow.
    pub fn forget_all_but_regions(&mut self) {
        (self.table, self.snapshot, self.charged) = (Arc::default(), None, 0);
        (self.kernel, self.working) = Default::default();
        self.remapped.clear();
        self.reprotected.clear();
    }

    /// Returns to the snapshot that was last restored.
    #[inline]
    pub fn roll_back(&mut self) -> Result<(), Errno> {
        let was_used = self.writer != NOBODY;
        self.find_written_pages();
        let snapshot = self.snapshot.take().ok_or(Errno::INVAL)?;
        let outcome = self.return_to(&snapshot);
        self.snapshot = Some(snapshot);
        outcome.map(|()| self.begin_cycle(was_used))
    }

    #[inline]
    fn return_to(&mut self, snapshot: &Snapshot) -> Result<(), Errno> {
        if !(self.remapped.is_empty() && self.reprotected.is_empty()) {
            if self.restore_in_place(snapshot).is_err() {
                self.mark_remapped(self.usable());
            }
            self.restore_mappings(snapshot)?;
        }
        let mut index = 0;
        while let Some(&Entry { page, .. }) = self.working.entries().get(index) {
            let Some(mapping) = snapshot.table.at_or_above(page) else { break };
            // The other pages are closed, and were put back before that.
            let span = self.working.span(&mapping.range);
            index = span.end;
            if mapping.rights.contains(WRITABLE) {
                self.revert(span, Some(snapshot))?;
            }
        }
        if self.working.tick() && self.give_up_stale_pages().is_err() {
            self.stop_kernel_tracking();
            self.restore_mappings(snapshot)?;
        }
        Ok(())
    }

    /// Makes clean again the pages that recent calls have left alone, so that rollbacks skip them.
    #[cold]
    pub(super) fn give_up_stale_pages(&mut self) -> Result<(), Errno> {
        for run in self.working.take_stale() {
            let is_tracked_by_faults = |it: &Mapping| {
                it.rights.contains(WRITABLE) && (self.kernel.is_none() || !it.is_data())
            };
            for part in self.table.parts(&run).into_iter().filter(is_tracked_by_faults) {
                self.splits.cut(&part.range);
                self.space.make_clean(part.range, part.rights - Rights::WRITE)?;
            }
            let is_code = |it: &Mapping| it.rights.contains(Rights::EXEC);
            let code = self.table.overlapping(&run).iter().filter(|it| is_code(it));
            if let Some(kernel) = &self.kernel {
                // An engine may have patched code, which discarding would undo.
                let mut data = gaps(code.map(|it| it.range.clone()), run);
                data.try_for_each(|range| kernel.slot.discard(range))?;
            }
        }
        Ok(())
    }

    /// What the checkpoint holds in a word of writable memory.
    #[cfg(target_arch = "x86_64")]
    pub fn saved_word(&self, address: u64) -> Option<u64> {
        let snapshot = self.snapshot.as_ref()?;
        snapshot.table.at(address).filter(|mapping| mapping.rights.contains(WRITABLE))?;
        Some(u64::from_le_bytes(snapshot.bytes(address, 8)?.try_into().ok()?))
    }

    /// Has the next rollback map `range` again.
    pub fn mark_remapped(&mut self, range: Range<u64>) {
        self.forget_changes(&range);
        self.remapped.insert(range);
    }

    /// Hears that the pages of `range` are about to be replaced.
    pub(super) fn forget_changes(&mut self, range: &Range<u64>) {
        self.narrow_offer(None);
        self.will_change(range);
        self.working.forget(range);
        self.reprotected.remove(range);
    }

    pub(super) fn restore_mappings(&mut self, snapshot: &Snapshot) -> Result<(), Errno> {
        self.table = snapshot.table.clone();
        self.charged = self.table.cost(self.space.mapped_in());
        self.has_unreserved = self.table.all().iter().any(|it| it.traits.is_unreserved);
        for region in self.regions.iter() {
            Arc::make_mut(&mut self.table).replace(&region.range, [region.clone()]);
        }
        while let Some(range) = self.remapped.pop() {
            self.forget_changes(&range);
            self.splits.join(&range);
            if snapshot.contents.gaps(range.clone()).next().is_some() {
                self.space.place(&Mapping::zeros(range.clone(), Rights::empty()))?;
            }
            self.place_pieces(snapshot, &range)?;
            let mut regions =
                self.regions.iter().filter(|each| !overlap(&each.range, &range).is_empty());
            regions.try_for_each(|region| self.space.place(region))?;
        }
        Ok(())
    }

    /// Maps the snapshot's part of `range`. Its gaps must hold inaccessible zeros already.
    fn place_pieces(&mut self, snapshot: &Snapshot, range: &Range<u64>) -> Result<(), Errno> {
        for piece in snapshot.contents.parts(range) {
            self.splits.cut(&piece.range);
            snapshot.place(&piece, &mut self.space)?;
        }
        // Strict accounting of memory may refuse that much writable memory.
        if self.start_kernel_tracking(range).is_err() {
            self.stop_kernel_tracking();
        }
        Ok(())
    }
}
