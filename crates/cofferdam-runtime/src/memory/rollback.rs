//! Noticing writes, and undoing them.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::locked;
use rustix::io::Errno;

use super::ranges::overlap;
use super::{
    AddressSpace, Bounce, Mapping, MemoryManager, PAGE, Ranges, Rights, Room, Snapshot, page_down,
};

/// Past this many, copying pages back costs more than it is likely to save.
const MAX_HOT: usize = 256;

/// Further writes open this much at a time, which bounds both faults and host mappings.
const CHUNK: u64 = 2 << 20;

/// A write fault costs about as much as this many copies of the page.
const ROLLBACKS_BEFORE_COOLING: u32 = 128;

const WRITABLE: Rights = Rights::READ.union(Rights::WRITE);

impl MemoryManager {
    /// Lets writes through to `range`, where the guest has the right to write.
    pub fn open(&mut self, range: Range<u64>) -> Result<(), Errno> {
        let mut page = page_down(range.start);
        // A whole stack would be too much to lock.
        let room_for_parts =
            if self.slot.locked_bytes().is_some() { Room::Scarce } else { Room::Ample };
        while page < range.end {
            let mapping = self.table.at(page).filter(|mapping| mapping.rights.contains(WRITABLE));
            let mapping = mapping.ok_or(Errno::FAULT)?;
            let (mut opened, rights) = (page..page + PAGE, mapping.rights);
            let is_loose =
                self.snapshot.is_none() || self.is_private || self.loose.overlaps(&opened);
            match self.hot.binary_search(&page) {
                _ if mapping.backing.is_shared() => {}
                Ok(_) => {}
                Err(_) if self.splits.room() < room_for_parts => {
                    opened = mapping.range.clone();
                    self.loose.insert(opened.clone());
                }
                Err(index) if !is_loose && self.hot.len() < MAX_HOT => self.hot.insert(index, page),
                Err(_) => {
                    let size = self.slot.locked_bytes().map_or(CHUNK, locked::grain);
                    let chunk = page - page % size;
                    opened = overlap(&mapping.range, &(chunk..chunk + size));
                    self.loose.insert(opened.clone());
                }
            }
            self.will_change(&opened);
            self.splits.cut(&opened);
            page = opened.end;
            let outcome = self.slot.open(opened, rights);
            self.could_not_lock = outcome == Err(locked::CANNOT_LOCK);
            outcome?;
        }
        Ok(())
    }

    /// Asks to hear, through `code_changes`, of the next change to the code in `range`, or to which
    /// parts of it are code.
    pub fn watch(&mut self, range: Range<u64>) -> Result<(), Errno> {
        let unit = match self.splits.room() {
            Room::Gone | Room::Scarce => 1 << 32,
            Room::Ample if !self.splits.are_many() => PAGE,
            _ => CHUNK,
        };
        let is_tracked = |it: &&Mapping| it.rights.contains(Rights::WRITE | Rights::EXEC);
        let unit = if self.table.overlapping(&range).iter().any(|it| is_tracked(&it)) {
            unit
        } else {
            PAGE
        };
        let range = range.start - range.start % unit..range.end.next_multiple_of(unit);
        self.watched.insert(range.clone());
        self.table.overlapping(&range).iter().filter(is_tracked).try_for_each(|mapping| {
            let part = overlap(&mapping.range, &range);
            self.splits.cut(&part);
            self.slot.protect(part, Rights::READ)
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

    /// Makes the slot hold `snapshot`, whatever it held before, and keeps the Regions.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Errno> {
        if self.table.all().is_empty() && self.loose.is_empty() {
            // A new slot holds inaccessible zeros already.
            snapshot.contents.all().iter().for_each(|piece| self.splits.cut(&piece.range));
            let mut pieces = snapshot.contents.all().iter();
            pieces.try_for_each(|piece| snapshot.place(piece, &mut self.slot))?;
        } else {
            self.loosen(self.usable());
        }
        self.snapshot = Some(snapshot);
        self.restore_mappings()
    }

    /// For a slot that has moved, and is empty again. Only `restore` or loading may follow.
    pub fn forget_all_but_regions(&mut self) {
        (self.table, self.snapshot, self.charged) = (Arc::default(), None, 0);
        self.hot.clear();
        self.loose.clear();
    }

    #[inline]
    pub fn roll_back(&mut self) -> Result<(), Errno> {
        if !self.loose.is_empty() {
            self.restore_mappings()?;
        }
        self.rollbacks = self.rollbacks.wrapping_add(1);
        if self.rollbacks.is_multiple_of(ROLLBACKS_BEFORE_COOLING) {
            self.cool();
        }
        let Some(snapshot) = &self.snapshot else { return Err(Errno::INVAL) };
        for &page in &self.hot {
            let saved = snapshot.page(page);
            if !self.slot.write(page, saved) {
                // Only watching makes a hot page read-only.
                let range = page..page + PAGE;
                self.code_changes.watched |= self.watched.move_to(&range, &mut self.disturbed);
                self.slot.protect(range, WRITABLE)?;
                self.slot.write(page, saved).then_some(()).ok_or(Errno::FAULT)?;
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
    pub fn loosen(&mut self, range: Range<u64>) {
        self.will_change(&range);
        self.hot.retain(|page| !range.contains(page));
        self.loose.insert(range);
    }

    fn will_change(&mut self, range: &Range<u64>) {
        self.code_changes.watched |= self.watched.move_to(range, &mut self.disturbed);
    }

    fn restore_mappings(&mut self) -> Result<(), Errno> {
        let snapshot = self.snapshot.clone().ok_or(Errno::INVAL)?;
        self.table = snapshot.table.clone();
        self.charged = self.table.charge();
        for region in &self.regions {
            Arc::make_mut(&mut self.table).replace(&region.range, [region.clone()]);
        }
        while let Some(range) = self.loose.pop() {
            self.will_change(&range);
            self.hot.retain(|page| !range.contains(page));
            let pieces = snapshot.contents.parts(&range);
            self.splits.join(&range);
            pieces.iter().for_each(|piece| self.splits.cut(&piece.range));
            if pieces.iter().map(Mapping::len).sum::<u64>() < range.end - range.start {
                self.slot.place(&Mapping::zeros(range.clone(), Rights::empty()))?;
            }
            pieces.iter().try_for_each(|piece| snapshot.place(piece, &mut self.slot))?;
            let mut regions =
                self.regions.iter().filter(|each| !overlap(&each.range, &range).is_empty());
            regions.try_for_each(|region| self.slot.place(region))?;
        }
        Ok(())
    }

    /// Stops copying the pages that the last call left alone.
    #[cold]
    fn cool(&mut self) {
        let Some(snapshot) = &self.snapshot else { return };
        let mut contents = Bounce::new(PAGE as usize);
        self.hot.retain(|&page| {
            let rights = self.table.at(page).map_or(Rights::READ, |mapping| mapping.rights);
            let is_unchanged =
                self.slot.read(page, &mut contents) && *contents == *snapshot.page(page);
            !(is_unchanged && self.slot.protect(page..page + PAGE, rights - Rights::WRITE).is_ok())
        });
    }
}
