//! The host's views of a domain's memory file, which spare small copies a system call.

use std::cell::RefCell;
use std::os::fd::AsFd;

use cofferdam_os::fork;
use cofferdam_os::pages::{Pages, Source};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::LARGEST_PAGE;

const WINDOW_BYTES: u64 = 1 << 20;

/// Past this, the kernel copies as fast, and does not fill the file's holes by reading them.
const MAX_COPY: usize = 16 << 10;

/// Views of the parts of the file that were used first, by offset. No view is ever replaced, since
/// that would cost more than it saves.
pub(crate) struct Windows {
    open: RefCell<(u32, Vec<(u64, Pages)>)>,
    most: usize,
}

/// `file` must be the same each time, and sealed against shrinking. A copy that returns `false` has
/// done nothing, and the caller falls back to a system call.
impl Windows {
    pub fn few() -> Self {
        Self { open: RefCell::default(), most: 8 }
    }

    /// No views at all, for a private domain.
    pub fn none() -> Self {
        Self { most: 0, ..Self::few() }
    }

    #[inline]
    pub fn read(&self, file: impl AsFd, offset: u64, into: &mut [u8]) -> bool {
        let Some(from) = self.pointer(file, offset, into.len()) else { return false };
        // SAFETY: the window is mapped, and no slice points into it.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        // The child may be writing, so the compiler must not go back to the source for the bytes.
        std::hint::black_box(into);
        true
    }

    #[inline]
    pub fn write(&self, file: impl AsFd, offset: u64, bytes: &[u8]) -> bool {
        let Some(to) = self.pointer(file, offset, bytes.len()) else { return false };
        // SAFETY: the window is mapped, and no slice points into it.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        true
    }

    fn pointer(&self, file: impl AsFd, offset: u64, length: usize) -> Option<*mut u8> {
        let (start, within) = (offset - offset % WINDOW_BYTES, (offset % WINDOW_BYTES) as usize);
        let fits = length <= MAX_COPY && within + length <= WINDOW_BYTES as usize;
        let (fork_generation, windows) = &mut *self.open.borrow_mut();
        if std::mem::replace(fork_generation, fork::generation()) != fork::generation() {
            // After a fork, the views show the parent's file.
            windows.clear();
        }
        let index = windows.iter().position(|(other, _)| *other == start);
        if fits && index.is_none() && windows.len() < self.most {
            let (rights, source) =
                (ProtFlags::READ | ProtFlags::WRITE, Source::Shared(file.as_fd(), start));
            let window = Pages::new(WINDOW_BYTES as usize, rights, source).ok()?;
            window.keep_out_of_core_dumps().ok()?;
            windows.push((start, window));
            return Some(windows.last()?.1.pointer(within..within + length));
        }
        Some(windows[index.filter(|_| fits)?].1.pointer(within..within + length))
    }
}

/// Fails now if the file system would not let the child map the file.
pub(crate) fn check_mappable(rights: ProtFlags, source: Source<'_>) -> Result<(), Errno> {
    Pages::new(LARGEST_PAGE as usize, rights, source).map(drop)
}
