//! A space without a slot: just how it differs from its snapshot.

use std::ops::Range;

use rustix::io::Errno;

use super::snapshot::{ZEROS, for_each_page};
use super::table::Table;
use super::{
    AddressSpace, Backing, Mapping, MemoryManager, PAGE, Rights, Slot, Snapshot, page_down,
};
use crate::Policy;

#[derive(Default)]
pub struct Parked {
    /// The ranges to map afresh from the table.
    loose: Vec<Range<u64>>,
    /// Each lies within one page.
    spans: Vec<Range<u64>>,
    /// Their contents, one after another.
    bytes: Vec<u8>,
}

impl Parked {
    fn keep(&mut self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.bytes.try_reserve(bytes.len()).map_err(|_| Errno::NOMEM)?;
        self.spans.push(address..address + bytes.len() as u64);
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Keeps the part of a page from its first changed line to its last.
    fn keep_changes(&mut self, page: u64, bytes: &[u8], before: &[u8]) -> Result<(), Errno> {
        const LINE: usize = 256;
        let lines = bytes.chunks(LINE).zip(before.chunks(LINE)).enumerate();
        let mut changed = lines.filter(|(_, (new, old))| new != old).map(|(line, _)| line * LINE);
        let Some(first) = changed.next() else { return Ok(()) };
        self.keep(page + first as u64, &bytes[first..changed.next_back().unwrap_or(first) + LINE])
    }
}

impl MemoryManager {
    /// Copies out every page that [`unpark`](Self::unpark) could not get from anywhere else.
    pub fn park(&mut self) -> Result<Parked, Errno> {
        let snapshot = self.snapshot.clone().ok_or(Errno::INVAL)?;
        let mut parked = Parked { loose: self.loose.all().to_vec(), ..Parked::default() };
        let mut contents = [0; PAGE as usize];
        for &page in self.hot.iter().filter(|&&page| !self.loose.overlaps(&(page..page + PAGE))) {
            self.slot.read(page, &mut contents).then_some(()).ok_or(Errno::FAULT)?;
            parked.keep_changes(page, &contents, snapshot.page(page))?;
        }
        let parts = self.loose.all().iter().flat_map(|range| self.table.parts(range));
        for part in parts.filter(|part| !part.pristine && !part.backing.is_shared()) {
            let starts_zeroed = matches!(part.backing, Backing::Zeros);
            for_each_page(&mut self.slot, &part, |page, bytes| {
                if starts_zeroed && bytes == ZEROS { Ok(()) } else { parked.keep(page, bytes) }
            })?;
        }
        parked.bytes.shrink_to_fit();
        Ok(parked)
    }

    /// Makes a space that holds just its snapshot into what `books` was when it was parked.
    pub fn unpark(&mut self, books: &Self, parked: &Parked) -> Result<(), Errno> {
        self.copy_books(books);
        self.code_changes.layout |= !parked.loose.is_empty();
        let table = self.table.clone();
        for range in &parked.loose {
            self.loosen(range.clone());
            self.slot.place(&Mapping::zeros(range.clone(), Rights::empty()))?;
            self.splits.join(range);
            for part in table.parts(range) {
                self.splits.cut(&part.range);
                self.slot.place(&part)?;
            }
        }
        self.regions.iter().try_for_each(|region| self.slot.place(region))?;
        let mut rest = &parked.bytes[..];
        for span in &parked.spans {
            let bytes = rest.split_off(..(span.end - span.start) as usize).ok_or(Errno::INVAL)?;
            self.refill(&table, span.start, bytes)?;
        }
        Ok(())
    }

    /// The books of a space that holds just `snapshot`.
    pub fn of_snapshot(slot: Slot, snapshot: &Snapshot, policy: &Policy) -> Self {
        Self {
            table: snapshot.table.clone(),
            charged: snapshot.table.charge(),
            ..Self::new(slot, policy)
        }
    }

    /// A space with these books and no memory of its own.
    pub fn stand_in(&self, slot: Slot) -> Self {
        let mut stand_in = Self::with_limits(slot, self.memory_limit, self.mapping_limit);
        stand_in.copy_books(self);
        stand_in
    }

    /// Takes over all that can be asked of `other` without touching its pages.
    pub fn copy_books(&mut self, other: &Self) {
        self.table = other.table.clone();
        self.regions.clone_from(&other.regions);
        (self.charged, self.held, self.memory_limit) =
            (other.charged, other.held, other.memory_limit);
    }

    pub fn has_regions(&self) -> bool {
        !self.regions.is_empty()
    }

    /// Writes in a page, whatever the guest's own rights to it are now.
    fn refill(&mut self, table: &Table, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let page = page_down(address);
        let (range, rights) = (page..page + PAGE, table.at(page).ok_or(Errno::FAULT)?.rights);
        if !rights.contains(Rights::WRITE) {
            self.slot.protect(range.clone(), Rights::READ | Rights::WRITE)?;
        } else if !self.loose.overlaps(&range) && self.hot.binary_search(&page).is_err() {
            self.open(range.clone())?;
        }
        if !self.slot.write(address, bytes) {
            self.open(range.clone())?;
            self.slot.write(address, bytes).then_some(()).ok_or(Errno::FAULT)?;
        }
        if rights.contains(Rights::WRITE) { Ok(()) } else { self.slot.protect(range, rights) }
    }
}
