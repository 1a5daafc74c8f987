//! Owned ranges of the host's address space.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::io::checked;

const SPARSE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// The rights of data.
pub const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// What fills new pages.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Zeros,
    /// A file from this offset on, copied on write.
    Private(BorrowedFd<'a>, u64),
    Shared(BorrowedFd<'a>, u64),
}

impl<'a> Source<'a> {
    pub fn file(self) -> Option<BorrowedFd<'a>> {
        match self {
            Self::Zeros => None,
            Self::Private(file, _) | Self::Shared(file, _) => Some(file),
        }
    }
}

/// A mapping that is unmapped on drop. It hands out no reference, so its pages may change at any
/// time.
#[derive(Debug)]
pub struct Pages {
    start: usize,
    length: usize,
}

impl Pages {
    pub fn new(length: usize, protection: ProtFlags, source: Source<'_>) -> Result<Self> {
        // SAFETY: with no fixed address, the kernel picks unused address space.
        let start = unsafe { map(ptr::null_mut(), length, protection, MapFlags::empty(), source) }?;
        Ok(Self { start: start.expose_provenance(), length })
    }

    /// Reserves exactly `range`, with no access. Fails with `EXIST` if any of it is in use.
    pub fn reserve(range: Range<usize>) -> Result<Self> {
        let (start, flags) = (ptr::without_provenance_mut(range.start), MapFlags::FIXED_NOREPLACE);
        // SAFETY: `FIXED_NOREPLACE` keeps the call from replacing any mapping.
        let start = unsafe { map(start, range.len(), ProtFlags::empty(), flags, Source::Zeros) }?;
        Ok(Self { start: start.expose_provenance(), length: range.len() })
    }

    /// Two writable mappings of the same anonymous pages.
    #[cfg(target_arch = "x86_64")]
    pub fn twins(length: usize) -> Result<(Self, Self)> {
        let own = |start: *mut c_void| Self { start: start.expose_provenance(), length };
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the kernel picks unused address space, and moving no bytes leaves the first view.
        unsafe {
            let first = own(mm::mmap_anonymous(ptr::null_mut(), length, rights, flags)?);
            let second = mm::mremap(first.pointer(0..0).cast(), 0, length, MremapFlags::MAYMOVE)?;
            Ok((first, own(second)))
        }
    }

    /// # Safety
    /// The range is a mapping that nothing else owns.
    pub unsafe fn from_raw(start: *mut u8, length: usize) -> Self {
        Self { start: start.expose_provenance(), length }
    }

    pub fn address(&self) -> usize {
        self.start
    }

    #[expect(clippy::len_without_is_empty, reason = "a mapping is never empty")]
    pub fn len(&self) -> usize {
        self.length
    }

    /// A pointer to `range`, which must lie inside.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.length);
        ptr::with_exposed_provenance_mut(self.start + range.start)
    }

    /// Unmaps all but `range`, which must be whole pages.
    pub fn trim(self, range: Range<usize>) -> Self {
        // `munmap` rounds up, so it would take part of an unaligned range too.
        assert!((range.start | range.end).is_multiple_of(rustix::param::page_size()));
        let kept = Self { start: self.pointer(range.clone()).addr(), length: range.len() };
        drop(Self { start: self.start, length: range.start });
        drop(Self { start: self.start + range.end, length: self.length - range.end });
        std::mem::forget(self);
        kept
    }

    /// Puts new pages in place of `range`.
    ///
    /// # Safety
    /// No reference points into `range`.
    pub unsafe fn replace(
        &self,
        range: Range<usize>,
        protection: ProtFlags,
        source: Source<'_>,
    ) -> Result<()> {
        let (start, length) = (self.pointer(range.clone()).cast(), range.len());
        // SAFETY: the range is ours, and the caller vouches that nothing refers to it.
        unsafe { map(start, length, protection, MapFlags::FIXED, source) }.map(drop)
    }

    /// Moves `other` to `offset`. A fixed `mmap` that a file system refuses can leave a hole for
    /// another thread's mapping to land in, and a move cannot.
    ///
    /// # Safety
    /// No reference points into the pages that `other` replaces.
    pub unsafe fn adopt(&self, offset: usize, other: Self) -> Result<()> {
        let length = other.length;
        let (from, to) = (other.pointer(0..length), self.pointer(offset..offset + length));
        // SAFETY: both ranges are ours, and the caller vouches that nothing refers to either.
        unsafe { mm::mremap_fixed(from.cast(), length, length, MremapFlags::MAYMOVE, to.cast()) }?;
        std::mem::forget(other);
        Ok(())
    }

    /// # Safety
    /// No reference points into `range`.
    pub unsafe fn protect(&self, range: Range<usize>, protection: ProtFlags) -> Result<()> {
        let flags = MprotectFlags::from_bits_retain(protection.bits());
        // SAFETY: the range is ours, and the caller vouches that nothing refers to it.
        unsafe { mm::mprotect(self.pointer(range.clone()).cast(), range.len(), flags) }
    }

    /// # Safety
    /// No reference points into `range`.
    pub unsafe fn protect_with_key(
        &self,
        range: Range<usize>,
        protection: ProtFlags,
        key: u32,
    ) -> Result<()> {
        let (start, protection) = (self.pointer(range.clone()), protection.bits() as usize);
        // SAFETY: the range is ours, and the caller vouches that nothing refers to it.
        checked(unsafe {
            libc::syscall(libc::SYS_pkey_mprotect, start, range.len(), protection, key)
        })
        .map(drop)
    }

    /// Frees the process's own copies of the pages, which then hold what they were mapped from.
    ///
    /// # Safety
    /// No reference points into `range`.
    pub unsafe fn discard(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the range is ours, and the caller vouches that nothing refers to it.
        unsafe {
            mm::madvise(self.pointer(range.clone()).cast(), range.len(), Advice::LinuxDontNeed)
        }
    }

    pub fn forbid_huge_pages(&self, range: Range<usize>) -> Result<()> {
        let start = self.pointer(range.clone()).cast();
        // SAFETY: the advice changes no contents.
        match unsafe { mm::madvise(start, range.len(), Advice::LinuxNoHugepage) } {
            // This kernel has no huge pages.
            Err(Errno::INVAL) => Ok(()),
            outcome => outcome,
        }
    }

    /// Keeps the pages that are present in `range`, and those that are touched later, out of swap.
    pub fn set_locked(&self, range: Range<usize>, is_locked: bool) -> Result<()> {
        let (start, length) = (self.pointer(range.clone()).cast(), range.len());
        // SAFETY: the range is ours, and neither call changes its contents.
        unsafe {
            match is_locked {
                true => mm::mlock_with(start, length, mm::MlockFlags::ONFAULT),
                false => mm::munlock(start, length),
            }
        }
    }

    /// Takes the faults that writing all of `range` would, in one go. Older kernels decline.
    pub fn populate_for_writing(&self, range: Range<usize>) {
        let start = self.pointer(range.clone()).cast();
        // SAFETY: the range is ours, and the advice changes no contents.
        _ = unsafe { mm::madvise(start, range.len(), Advice::LinuxPopulateWrite) };
    }

    pub fn keep_out_of_core_dumps(&self) -> Result<()> {
        self.keep_part_out_of_core_dumps(0..self.length)
    }

    pub fn keep_part_out_of_core_dumps(&self, range: Range<usize>) -> Result<()> {
        self.set_undumped(range, true)
    }

    pub fn set_undumped(&self, range: Range<usize>, is_undumped: bool) -> Result<()> {
        let advice = if is_undumped { Advice::LinuxDontDump } else { Advice::LinuxDoDump };
        // SAFETY: the advice changes nothing in this process.
        unsafe { mm::madvise(self.pointer(range.clone()).cast(), range.len(), advice) }
    }

    /// # Safety
    /// A child process neither uses nor drops these pages.
    pub unsafe fn keep_from_children(&self) -> Result<()> {
        // SAFETY: the advice changes nothing in this process, and the caller answers for children.
        unsafe { mm::madvise(self.pointer(0..0).cast(), self.length, Advice::LinuxDontFork) }
    }
}

/// Like [`Pages::populate_for_writing`], for the whole pages of a buffer.
pub fn populate(buffer: &mut [u8]) {
    let page = rustix::param::page_size();
    if let Some(rest) = buffer.get_mut(buffer.as_ptr().align_offset(page)..) {
        let length = rest.len() / page * page;
        // SAFETY: the range is borrowed, and the advice changes no contents.
        _ = unsafe { mm::madvise(rest.as_mut_ptr().cast(), length, Advice::LinuxPopulateWrite) };
    }
}

/// An inaccessible mapping that keeps a part of a file out of swap.
pub struct LockedPages(#[expect(dead_code, reason = "dropping it unlocks them")] Pages);

impl LockedPages {
    pub fn new(file: BorrowedFd<'_>, part: Range<u64>) -> Result<Self> {
        let length = (part.end - part.start) as usize;
        let pages = Pages::new(length, ProtFlags::READ, Source::Shared(file, part.start))?;
        pages.keep_out_of_core_dumps()?;
        // SAFETY: the pages are ours, and nothing refers to them.
        unsafe {
            mm::mlock(pages.pointer(0..length).cast(), length)?;
            pages.protect(0..length, ProtFlags::empty())?;
        }
        Ok(Self(pages))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever borrowed from its owner is gone.
        // A failure (an empty range, or the limit on mappings) only leaks address space.
        let _ = unsafe { mm::munmap(self.pointer(0..0).cast(), self.length) };
    }
}

/// # Safety
/// As for `mmap`.
unsafe fn map(
    start: *mut c_void,
    length: usize,
    protection: ProtFlags,
    flags: MapFlags,
    source: Source<'_>,
) -> Result<*mut c_void> {
    // SAFETY: passed on to the caller.
    unsafe {
        match source {
            Source::Zeros => mm::mmap_anonymous(start, length, protection, flags | SPARSE),
            Source::Private(file, at) => {
                mm::mmap(start, length, protection, flags | SPARSE, file, at)
            }
            Source::Shared(file, at) => {
                mm::mmap(start, length, protection, flags | MapFlags::SHARED, file, at)
            }
        }
    }
}
