//! Letting writes through, and undoing them.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::locked;
use rustix::io::Errno;

use super::dirty::DirtyTracker;
use super::ranges::overlap;
use super::{AddressSpace, Headroom, Mapping, MemoryManager, PAGE, Rights, Snapshot, page_down};

/// Pages that are not tracked one by one change protection this many bytes at a time, which bounds
/// both faults and host mappings.
pub(super) const CHUNK: u64 = 2 << 20;

const WRITABLE: Rights = Rights::READ.union(Rights::WRITE);

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Lifts the write protection from `range`, which the guest must have the right to write, and
    /// records its pages as dirty or remapped.
    pub fn allow_writes(&mut self, range: Range<u64>) -> Result<(), Errno> {
        let mut page = page_down(range.start);
        // With less headroom a whole mapping becomes writable at once. That comes later if writable
        // pages are locked, since a whole stack would be too much to lock.
        let headroom_to_split =
            if self.space.locked_bytes().is_some() { Headroom::Scarce } else { Headroom::Ample };
        while page < range.end {
            let mapping = self.table.at(page).filter(|mapping| mapping.rights.contains(WRITABLE));
            let mapping = mapping.ok_or(Errno::FAULT)?;
            let (mut pages, rights) = (page..page + PAGE, mapping.rights);
            let can_copy_back =
                self.snapshot.is_some() && !self.is_private && !self.remapped.overlaps(&pages);
            if !mapping.backing.is_shared() && !self.is_dirty(page) {
                if self.splits.headroom() < headroom_to_split {
                    pages = mapping.range.clone();
                    self.remapped.insert(pages.clone());
                } else if !(can_copy_back && self.dirty.track(page)) {
                    let size = self.space.locked_bytes().map_or(CHUNK, locked::grain);
                    let chunk = page - page % size;
                    pages = overlap(&mapping.range, &(chunk..chunk + size));
                    self.remapped.insert(pages.clone());
                }
            }
            self.will_change(&pages);
            self.splits.cut(&pages);
            page = pages.end;
            let outcome = self.space.allow_writes(pages, rights);
            self.could_not_lock = outcome == Err(locked::CANNOT_LOCK);
            outcome?;
        }
        Ok(())
    }

    pub(super) fn is_dirty(&self, page: u64) -> bool {
        self.dirty.pages().binary_search(&page).is_ok()
    }

    /// Makes the address space hold `snapshot`, whatever it held before, and keeps the Regions.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Errno> {
        if self.table.all().is_empty() && self.remapped.is_empty() {
            // A new slot holds inaccessible zeros already.
            snapshot.contents.all().iter().for_each(|piece| self.splits.cut(&piece.range));
            let mut pieces = snapshot.contents.all().iter();
            pieces.try_for_each(|piece| snapshot.place(piece, &mut self.space))?;
        } else {
            self.mark_remapped(self.usable());
        }
        self.snapshot = Some(snapshot);
        self.restore_mappings()
    }

    /// Hears that the slot has moved, and is empty again. Only `restore` or loading may follow.
    pub fn forget_all_but_regions(&mut self) {
        (self.table, self.snapshot, self.charged) = (Arc::default(), None, 0);
        self.dirty.forget(&(0..u64::MAX));
        self.remapped.clear();
    }

    /// Returns to the snapshot that was last restored.
    #[inline]
    pub fn roll_back(&mut self) -> Result<(), Errno> {
        if !self.remapped.is_empty() {
            self.restore_mappings()?;
        }
        let Some(snapshot) = &self.snapshot else { return Err(Errno::INVAL) };
        self.dirty.before_rollback(&mut self.space, &self.table, snapshot);
        for &page in self.dirty.pages() {
            let saved = snapshot.page(page);
            if !self.space.write(page, saved) {
                // A dirty page is read-only only while it is watched as code.
                let range = page..page + PAGE;
                self.code_changes.watched |= self.watched.move_to(&range, &mut self.disturbed);
                self.space.protect(range, WRITABLE)?;
                self.space.write(page, saved).then_some(()).ok_or(Errno::FAULT)?;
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
        self.will_change(&range);
        self.dirty.forget(&range);
        self.remapped.insert(range);
    }

    fn restore_mappings(&mut self) -> Result<(), Errno> {
        let snapshot = self.snapshot.clone().ok_or(Errno::INVAL)?;
        self.table = snapshot.table.clone();
        self.charged = self.table.charge();
        for region in self.regions.iter() {
            Arc::make_mut(&mut self.table).replace(&region.range, [region.clone()]);
        }
        while let Some(range) = self.remapped.pop() {
            self.will_change(&range);
            self.dirty.forget(&range);
            let pieces = snapshot.contents.parts(&range);
            self.splits.join(&range);
            pieces.iter().for_each(|piece| self.splits.cut(&piece.range));
            if pieces.iter().map(Mapping::len).sum::<u64>() < range.end - range.start {
                self.space.place(&Mapping::zeros(range.clone(), Rights::empty()))?;
            }
            pieces.iter().try_for_each(|piece| snapshot.place(piece, &mut self.space))?;
            let mut regions =
                self.regions.iter().filter(|each| !overlap(&each.range, &range).is_empty());
            regions.try_for_each(|region| self.space.place(region))?;
        }
        Ok(())
    }
}
