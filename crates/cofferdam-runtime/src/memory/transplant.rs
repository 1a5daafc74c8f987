//! Giving one address space the contents of another, as `fork` does.
//!
//! Only written pages are copied. Mappings that the two have in common stay in place, so a slot that
//! has held an earlier copy takes few system calls and no page faults.

use std::ops::Range;

use rustix::io::Errno;

use super::ranges::gaps;
use super::snapshot::{ZEROS, for_each_page};
use super::{
    AddressSpace, Backing, Bounce, Denied, GuestMemory, Mapping, MemoryManager, PAGE, Rights,
};

pub const PIECE_BYTES: u64 = 64 << 10;

/// An address space's mappings other than Regions, each with its written pages in ascending order.
pub struct Outline(Vec<(Mapping, Vec<Range<u64>>)>);

/// The contents of an address space, in the host's memory.
pub struct SavedMemory {
    outline: Outline,
    bytes: Vec<u8>,
}

impl Outline {
    /// What the child of a `fork` inherits.
    pub fn for_child(mut self) -> Self {
        self.0.retain(|(mapping, _)| !mapping.traits.is_kept_from_children);
        for (mapping, written) in &mut self.0 {
            mapping.traits.is_locked = false;
            if mapping.traits.wiped_in_copies {
                written.clear();
            }
        }
        self
    }

    pub fn written(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().flat_map(|(_, written)| written.iter().cloned())
    }

    /// The written pages of the mapping, if the outline has just that one.
    fn written_in(&self, mapping: &Mapping) -> Option<&[Range<u64>]> {
        let index = self.0.binary_search_by_key(&mapping.range.start, |it| it.0.range.start);
        let (own, written) = &self.0[index.ok()?];
        own.is_same_as(mapping).then_some(written)
    }
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    pub fn outline(&mut self) -> Result<Outline, Errno> {
        let table = self.table.clone();
        let own = table.all().iter().filter(|it| !matches!(it.backing, Backing::Region(_)));
        let entries = own.map(|mapping| Ok((mapping.clone(), self.written_pages(mapping)?)));
        entries.collect::<Result<_, _>>().map(Outline)
    }

    /// What the mappings take now, with the most that their page tables could.
    pub fn written_bytes(&mut self) -> Result<u64, Errno> {
        let mapped_in = self.space.mapped_in();
        let tables =
            self.table.all().iter().map(|it| it.cost(mapped_in) - it.charge()).sum::<u64>();
        Ok(tables + self.outline()?.written().map(|run| run.end - run.start).sum::<u64>())
    }

    /// The pages of a mapping that may differ from its backing, in ascending order.
    pub fn written_pages(&mut self, mapping: &Mapping) -> Result<Vec<Range<u64>>, Errno> {
        if mapping.pristine || mapping.backing.is_shared() {
            return Ok(Vec::new());
        }
        match self.space.copied_pages(mapping.range.clone()) {
            Some(runs) => Ok(runs),
            None => self.search_for_data(mapping),
        }
        .map(|runs| self.with_saved_pages(runs, &mapping.range))
    }

    /// The pages of an anonymous mapping that may hold something other than zeros.
    pub fn used_pages(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let runs = self.space.copied_pages(range.clone());
        self.with_saved_pages(runs.unwrap_or_else(|| Vec::from([range.clone()])), range)
    }

    fn with_saved_pages(&self, mut runs: Vec<Range<u64>>, range: &Range<u64>) -> Vec<Range<u64>> {
        runs.extend(self.snapshot.iter().flat_map(|saved| saved.parts_from_files(range)));
        runs.sort_unstable_by_key(|run| run.start);
        gaps(gaps(runs.into_iter(), range.clone()), range.clone()).collect()
    }

    /// Reads a whole mapping, for want of the kernel's help.
    fn search_for_data(&mut self, mapping: &Mapping) -> Result<Vec<Range<u64>>, Errno> {
        let (mut runs, is_anonymous) = (Vec::new(), matches!(mapping.backing, Backing::Zeros));
        for_each_page::<Errno>(&mut self.space, mapping, |page, bytes| {
            runs.extend((!is_anonymous || bytes != ZEROS).then_some(page..page + PAGE));
            Ok(())
        })?;
        Ok(runs)
    }

    /// Reads whole pages of one mapping, even if the guest has made them inaccessible.
    pub fn read_pages(&mut self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        let range = address..address + into.len() as u64;
        let is_closed = self.table.at(address).ok_or(Errno::FAULT)?.rights.is_empty();
        if is_closed {
            self.space.protect(range.clone(), Rights::READ)?;
        }
        let is_read = self.space.read(address, into);
        if is_closed {
            self.space.protect(range, Rights::empty())?;
        }
        if is_read { Ok(()) } else { Err(Errno::FAULT) }
    }

    /// Becomes what `outline` describes, and keeps its own Regions. `read` supplies the written
    /// pages, in ascending order.
    pub fn take_on(
        &mut self,
        outline: &Outline,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<(), Errno>,
    ) -> Result<(), Denied> {
        for (mapping, written) in self.outline()?.0 {
            let Some(wanted) = outline.written_in(&mapping) else {
                self.unmap(mapping.range)?;
                continue;
            };
            let mut unwanted =
                written.into_iter().flat_map(|run| gaps(wanted.iter().cloned(), run));
            unwanted.try_for_each(|run| self.discard(run))?;
        }
        let mut buffer = Bounce::new(PIECE_BYTES as usize);
        for (mapping, written) in &outline.0 {
            if self.table.at(mapping.range.start).is_none() {
                self.map(mapping.clone())?;
            }
            for piece in written.iter().flat_map(pieces) {
                let bytes = &mut buffer[..(piece.end - piece.start) as usize];
                read(piece.start, bytes)?;
                self.write_pages(piece, bytes, mapping.rights)?;
            }
        }
        Ok(())
    }

    /// Writes pages to which the guest has only `rights`.
    fn write_pages(&mut self, at: Range<u64>, bytes: &[u8], rights: Rights) -> Result<(), Denied> {
        if rights.contains(Rights::WRITE) {
            return Ok(self.write(at.start, bytes).map_err(|_| Errno::FAULT)?);
        }
        let mut present = Bounce::new(bytes.len());
        if self.read(at.start, &mut present).is_ok() && *present == *bytes {
            return Ok(());
        }
        self.protect(at.clone(), Rights::WRITE)?;
        self.write_pages(at.clone(), bytes, Rights::WRITE)?;
        self.protect(at, rights)
    }

    /// Takes the Regions and the limits of the address space that this one is about to replace.
    pub fn succeed(&mut self, old: &MemoryManager) -> Result<(), Denied> {
        (self.memory_limit, self.held, self.elsewhere) =
            (old.memory_limit, old.held, old.elsewhere);
        old.regions.iter().try_for_each(|region| self.grant(region.clone()))
    }

    pub fn save(&mut self, outline: Outline) -> Result<SavedMemory, Errno> {
        let (mut bytes, length) = (Vec::new(), outline.written().map(|it| it.end - it.start));
        bytes.try_reserve_exact(length.sum::<u64>() as usize).map_err(|_| Errno::NOMEM)?;
        for run in outline.written() {
            let start = bytes.len();
            bytes.resize(start + (run.end - run.start) as usize, 0);
            self.read_pages(run.start, &mut bytes[start..])?;
        }
        Ok(SavedMemory { outline, bytes })
    }

    pub fn load(&mut self, saved: &SavedMemory) -> Result<(), Denied> {
        let mut rest = &saved.bytes[..];
        self.take_on(&saved.outline, |_, into| {
            into.copy_from_slice(rest.split_off(..into.len()).ok_or(Errno::INVAL)?);
            Ok(())
        })
    }
}

/// Splits a run into pieces that are worth copying at once.
pub fn pieces(run: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = run.end;
    run.clone().step_by(PIECE_BYTES as usize).map(move |start| start..end.min(start + PIECE_BYTES))
}
