//! What an engine must do with a guest's pages.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::pagemap::Pagemap;
use rustix::io::Errno;

use super::{Bounce, Mapping, Rights};

/// A guest's pages, as one engine holds them.
///
/// The [`MemoryManager`](super::MemoryManager) decides what is mapped, and an address space carries
/// that out. Every range is page-aligned, and lies in [`usable`](Self::usable) or is a Region's.
pub trait AddressSpace {
    /// The guest addresses that can be mapped. The trampolines lie just below them.
    fn usable(&self) -> Range<u64>;

    /// Which process's `vm.max_map_count` the pages count toward.
    fn mapped_in(&self) -> MappedIn;

    /// True if the CPU fetches instructions from these pages, so that they need the right to execute.
    fn runs_natively(&self) -> bool;

    /// Maps fresh pages from the mapping's backing, in place of what was there.
    fn map(&mut self, mapping: &Mapping) -> Result<(), Errno>;

    /// Like [`map`](Self::map), and keeps the pages out of core dumps if the mapping asks for that.
    fn place(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        self.map(mapping)?;
        match mapping.traits.is_undumped {
            true => self.set_undumped(mapping.range.clone(), true),
            false => Ok(()),
        }
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno>;

    /// Gives pages their full `rights`, because something is about to write them.
    fn allow_writes(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        self.protect(range, rights)
    }

    /// The bytes locked so far, if every written page must stay out of swap. Private pages then
    /// become writable only through [`allow_writes`](Self::allow_writes), which locks them.
    fn locked_bytes(&self) -> Option<u64> {
        None
    }

    /// Keeps pages out of swap until they are replaced, or lets them go there again.
    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno>;

    /// Keeps pages out of core dumps until they are replaced, or lets them in again. The default
    /// suits pages that the host does not map.
    fn set_undumped(&mut self, _: Range<u64>, _is_undumped: bool) -> Result<(), Errno> {
        Ok(())
    }

    /// Copies from mapped pages. Returns `false` if they turn out not to be readable.
    #[must_use]
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    /// Copies to mapped pages. Returns `false` if they are write-protected at the moment.
    #[must_use]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool;

    /// True unless the bytes at `address`, which lie in one page, can be read and equal `saved`.
    fn differs(&self, address: u64, saved: &[u8]) -> bool {
        differs_by_copying(self, address, saved)
    }

    /// Like [`write`](Self::write), for a rollback's page.
    #[must_use]
    fn put_back(&mut self, page: u64, saved: &[u8]) -> bool {
        self.write(page, saved)
    }

    /// Fills mapped pages with zeros. Returns `false` if that must be done page by page.
    #[must_use]
    fn put_back_zeros(&mut self, _: Range<u64>) -> bool {
        false
    }

    /// Write-protects pages that hold what they were mapped from, and whose copies may be freed.
    fn make_clean(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        self.protect(range, rights)
    }

    /// The pages of private mappings that have been written since they were mapped, and perhaps
    /// some more, in ascending order. `None` if the kernel does not tell.
    fn copied_pages(&self, range: Range<u64>) -> Option<Vec<Range<u64>>> {
        let (base, mut runs) = (self.host_slot()?.base(), Vec::new());
        let found =
            |run: Range<usize>| runs.push((run.start - base) as u64..(run.end - base) as u64);
        let range = base + range.start as usize..base + range.end as usize;
        Pagemap::get()?.scan([range], found).ok().and(Some(runs))
    }

    /// The slot, if it consists of the host's own private mappings.
    fn host_slot(&self) -> Option<Arc<dyn HostSlot>> {
        None
    }
}

/// [`AddressSpace::differs`], for pages that the host cannot reach in place.
pub fn differs_by_copying<S: AddressSpace + ?Sized>(space: &S, address: u64, saved: &[u8]) -> bool {
    let mut contents = Bounce::new(saved.len());
    !space.read(address, &mut contents) || *contents != *saved
}

/// A slot in the host's own address space. Any thread can use this, and it keeps the slot reserved.
pub trait HostSlot: Send + Sync {
    /// What to add to a guest address, to get the host's.
    fn base(&self) -> usize;

    fn usable(&self) -> Range<u64>;

    /// Frees the process's own copies of the pages, which then hold what they were mapped from.
    fn discard(&self, range: Range<u64>) -> Result<(), Errno>;

    /// Holds until the pages are replaced.
    fn forbid_huge_pages(&self, range: Range<u64>) -> Result<(), Errno>;
}

/// The process that holds an address space's mappings.
#[derive(Clone, Copy, PartialEq)]
pub enum MappedIn {
    Host,
    Child,
    /// The domain is idle, and has lent its slot out.
    Nowhere,
}
