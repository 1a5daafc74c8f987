//! The host's views of a domain's memory file, which spare small copies and rollbacks a system call.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::AsFd;

use cofferdam_os::fork;
use cofferdam_os::pages::{Pages, Source};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use rustix::process::{Resource, getrlimit};

use super::LARGEST_PAGE;
use crate::engine::layout::USABLE;

const PAGE: usize = crate::memory::PAGE as usize;

/// Past this, the kernel copies as fast, and does not fill the file's holes by reading them.
const MAX_COPY: usize = 16 << 10;

pub(crate) struct Windows {
    /// For the monitor's copies.
    narrow: Views,
    /// For rollbacks, unless the host's address space is limited.
    wide: Option<Views>,
}

/// `file` must be the same each time, and sealed against shrinking. A copy that returns `false` or
/// `None` has done nothing, and the caller falls back to a system call.
impl Windows {
    pub fn few() -> Self {
        let is_unlimited = getrlimit(Resource::As).current.is_none();
        Self {
            narrow: Views::new(8, 1 << 20),
            wide: is_unlimited.then(|| Views::new(16, 32 << 20)),
        }
    }

    /// No views at all, for a private domain.
    pub fn none() -> Self {
        Self { narrow: Views::new(0, 1 << 20), wide: None }
    }

    #[inline]
    pub fn read(&self, file: impl AsFd, offset: u64, into: &mut [u8]) -> bool {
        let Some(from) = self.narrow.pointer(file, offset, into.len()) else { return false };
        // SAFETY: the window is mapped, and no slice points into it.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        // The child may be writing, so the compiler must not go back to the source for the bytes.
        std::hint::black_box(into);
        true
    }

    #[inline]
    pub fn write(&self, file: impl AsFd, offset: u64, bytes: &[u8]) -> bool {
        let Some(to) = self.narrow.pointer(file, offset, bytes.len()) else { return false };
        // SAFETY: the window is mapped, and no slice points into it.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        true
    }

    /// Compares the bytes at `offset` with `saved`.
    #[inline]
    pub fn differs(&self, file: impl AsFd, offset: u64, saved: &[u8]) -> Option<bool> {
        let at = self.for_rollbacks().pointer(file, offset, saved.len())?;
        // SAFETY: the window is mapped.
        Some(unsafe { libc::memcmp(at.cast(), saved.as_ptr().cast(), saved.len()) } != 0)
    }

    /// Like [`write`](Self::write), through the views that rollbacks use.
    #[inline]
    pub fn put_back(&self, file: impl AsFd, offset: u64, saved: &[u8]) -> bool {
        let Some(to) = self.for_rollbacks().pointer(file, offset, saved.len()) else {
            return false;
        };
        // SAFETY: the window is mapped, and no slice points into it.
        unsafe { to.copy_from_nonoverlapping(saved.as_ptr(), saved.len()) };
        true
    }

    /// Zeroes `range`. It may have done a part, if it returns `false`.
    pub fn put_back_zeros(&self, file: impl AsFd, mut range: Range<u64>) -> bool {
        while !range.is_empty() {
            let Some((to, room)) = self.for_rollbacks().at(&file, range.start) else {
                return false;
            };
            let length = room.min((range.end - range.start) as usize);
            // SAFETY: the bytes lie in the window, and no slice points into it.
            unsafe { to.write_bytes(0, length) };
            range.start += length as u64;
        }
        true
    }

    /// Zeroes the pages of `range` that are in memory and hold something. Returns the runs of the
    /// others, which may be holes or in swap.
    pub fn zero_used(&self, file: impl AsFd, range: Range<u64>) -> Vec<Range<u64>> {
        static ZEROS: [u8; PAGE] = [0; PAGE];
        let (mut others, mut next, mut residency) = (Vec::new(), range.start, [0u8; 512]);
        let mut unused_from = range.start;
        while next < range.end {
            let Some((first, room)) = self.for_rollbacks().at(&file, next) else { break };
            let length = room.min((range.end - next) as usize).min(residency.len() * PAGE);
            // SAFETY: the range lies in the window, and there is a byte for each of its pages.
            if unsafe { libc::mincore(first.cast(), length, residency.as_mut_ptr()) } != 0 {
                break;
            }
            for (index, state) in residency[..length / PAGE].iter().enumerate() {
                let page = first.wrapping_add(index * PAGE).cast();
                // SAFETY: the page lies in the window, and no slice points into it.
                if state & 1 != 0 && unsafe { libc::memcmp(page, ZEROS.as_ptr().cast(), PAGE) } != 0
                {
                    // SAFETY: as above.
                    unsafe { libc::memset(page, 0, PAGE) };
                    others.extend(Some(unused_from..next).filter(|run| !run.is_empty()));
                    unused_from = next + PAGE as u64;
                }
                next += PAGE as u64;
            }
        }
        others.extend(Some(unused_from..range.end).filter(|run| !run.is_empty()));
        others
    }

    #[inline]
    fn for_rollbacks(&self) -> &Views {
        self.wide.as_ref().unwrap_or(&self.narrow)
    }
}

/// Views of the parts of the file that were used first, by offset. No view is ever replaced, since
/// that would cost more than it saves. The mailbox is in none of them.
struct Views {
    open: RefCell<(u32, Vec<(u64, Pages)>)>,
    most: usize,
    /// The size of each, which is a power of two.
    bytes: usize,
}

impl Views {
    fn new(most: usize, bytes: usize) -> Self {
        Self { open: RefCell::default(), most, bytes }
    }

    #[inline]
    fn pointer(&self, file: impl AsFd, offset: u64, length: usize) -> Option<*mut u8> {
        let (pointer, room) = (length <= MAX_COPY).then(|| self.at(file, offset))??;
        (length <= room).then_some(pointer)
    }

    /// A pointer to `offset`, and the number of bytes that its view has from there on.
    #[inline]
    fn at(&self, file: impl AsFd, offset: u64) -> Option<(*mut u8, usize)> {
        let within = offset.checked_sub(USABLE.start)? as usize & (self.bytes - 1);
        let start = offset - within as u64;
        let (fork_generation, views) = &mut *self.open.borrow_mut();
        if std::mem::replace(fork_generation, fork::generation()) != fork::generation() {
            // After a fork, the views show the parent's file.
            views.clear();
        }
        let index = views.iter().position(|(other, _)| *other == start).unwrap_or(views.len());
        if index == views.len() && index < self.most {
            let (rights, source) =
                (ProtFlags::READ | ProtFlags::WRITE, Source::Shared(file.as_fd(), start));
            let view = Pages::new(self.bytes, rights, source).ok()?;
            view.keep_out_of_core_dumps().ok()?;
            views.push((start, view));
        }
        Some((views.get(index)?.1.pointer(within..self.bytes), self.bytes - within))
    }
}

/// Fails now if the file system would not let the child map the file.
pub(crate) fn check_mappable(rights: ProtFlags, source: Source<'_>) -> Result<(), Errno> {
    Pages::new(LARGEST_PAGE as usize, rights, source).map(drop)
}
