//! A domain's memory without a slot: its mappings, and how its pages differ from its snapshot.

use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;

use super::snapshot::{ZEROS, for_each_page};
use super::working_set::Entry;
use super::{
    AddressSpace, Backing, MappedIn, Mapping, MemoryManager, PAGE, Rights, Snapshot, Table,
    page_down,
};
use crate::Policy;

/// All that is needed, beside the snapshot, to rebuild a domain's memory in any slot.
pub struct ParkedMemory {
    table: Arc<Table>,
    regions: Arc<[Mapping]>,
    /// The ranges to map afresh from the table.
    remapped: Vec<Range<u64>>,
    /// The addresses of the saved bytes. Each span lies within one page.
    spans: Vec<Range<u64>>,
    /// The spans' contents, one after another.
    bytes: Vec<u8>,
}

impl ParkedMemory {
    /// Memory that holds just `snapshot`.
    pub fn unchanged(snapshot: &Snapshot) -> Self {
        Self::new(snapshot.table.clone(), Arc::default(), Vec::new())
    }

    fn new(table: Arc<Table>, regions: Arc<[Mapping]>, remapped: Vec<Range<u64>>) -> Self {
        Self { table, regions, remapped, spans: Vec::new(), bytes: Vec::new() }
    }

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

impl<S: AddressSpace> MemoryManager<S> {
    /// A manager that knows the mappings of `snapshot`, over a `space` that has none of its own.
    pub fn of_snapshot(space: S, snapshot: &Snapshot, policy: &Policy) -> Self {
        let (table, charged) = (snapshot.table.clone(), snapshot.table.cost(MappedIn::Nowhere));
        Self { table, charged, ..Self::new(space, policy) }
    }
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// A manager that knows this one's mappings and limits, over a `space` that has none of its own.
    pub fn stand_in<T: AddressSpace>(&self, space: T) -> MemoryManager<T> {
        let (regions, charged, held) = (self.regions.clone(), self.charged, self.held);
        let empty = MemoryManager::with_table(space, self.table.clone(), self.memory_limit);
        MemoryManager { regions, charged, held, mapping_limit: self.mapping_limit, ..empty }
    }

    /// Copies out every page that [`unpark`](Self::unpark) could not get from anywhere else.
    pub fn park(&mut self) -> Result<ParkedMemory, Errno> {
        let snapshot = self.snapshot.clone().ok_or(Errno::INVAL)?;
        self.find_written_pages();
        while let Some(range) = self.reprotected.pop() {
            self.mark_remapped(range);
        }
        let remapped = self.remapped.all().to_vec();
        let mut parked = ParkedMemory::new(self.table.clone(), self.regions.clone(), remapped);
        let mut contents = [0; PAGE as usize];
        for &Entry { page, .. } in self.working.entries() {
            let is_writable =
                self.table.at(page).is_some_and(|it| it.rights.contains(Rights::WRITE));
            if is_writable && !self.remapped.overlaps(&(page..page + PAGE)) {
                self.space.read(page, &mut contents).then_some(()).ok_or(Errno::FAULT)?;
                parked.keep_changes(page, &contents, snapshot.page(page))?;
            }
        }
        let parts = self.remapped.all().iter().flat_map(|range| self.table.parts(range));
        for part in parts.filter(|part| !part.pristine && !part.backing.is_shared()) {
            let starts_zeroed = matches!(part.backing, Backing::Zeros);
            for_each_page(&mut self.space, &part, |page, bytes| {
                if starts_zeroed && bytes == ZEROS { Ok(()) } else { parked.keep(page, bytes) }
            })?;
        }
        parked.bytes.shrink_to_fit();
        Ok(parked)
    }

    /// Rebuilds what was parked. The address space must hold just the same snapshot.
    pub fn unpark(&mut self, parked: &ParkedMemory) -> Result<(), Errno> {
        self.note_writer();
        self.narrow_offer(None);
        parked.regions.iter().for_each(|region| self.forget_changes(&region.range));
        (self.table, self.regions) = (parked.table.clone(), parked.regions.clone());
        self.charged = self.table.cost(self.space.mapped_in());
        self.code_changes.layout |= !parked.remapped.is_empty();
        for range in &parked.remapped {
            self.mark_remapped(range.clone());
            self.space.place(&Mapping::zeros(range.clone(), Rights::empty()))?;
            self.splits.join(range);
            for part in parked.table.parts(range) {
                self.splits.cut(&part.range);
                self.space.place(&part)?;
            }
        }
        self.regions.iter().try_for_each(|region| self.space.place(region))?;
        let mut rest = &parked.bytes[..];
        for span in &parked.spans {
            let bytes = rest.split_off(..(span.end - span.start) as usize).ok_or(Errno::INVAL)?;
            self.refill(span.start, bytes)?;
        }
        Ok(())
    }

    /// Writes within one page, whatever the guest's own rights to it are now.
    fn refill(&mut self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let page = page_down(address);
        let (range, rights) = (page..page + PAGE, self.table.at(page).ok_or(Errno::FAULT)?.rights);
        if !rights.contains(Rights::WRITE) {
            self.space.protect(range.clone(), Rights::READ | Rights::WRITE)?;
        } else if self.kernel.is_some() && rights == Rights::READ | Rights::WRITE {
            // The page is writable already.
        } else if !self.remapped.overlaps(&range) && !self.working.contains(page) {
            self.allow_writes(range.clone())?;
        }
        if !self.space.write(address, bytes) {
            self.allow_writes(range.clone())?;
            self.space.write(address, bytes).then_some(()).ok_or(Errno::FAULT)?;
        }
        if rights.contains(Rights::WRITE) { Ok(()) } else { self.space.protect(range, rights) }
    }
}
