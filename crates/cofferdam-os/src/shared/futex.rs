//! Futexes in files, on which other processes wait too.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::time::Instant;

use rustix::io::Result;
use rustix::mm::ProtFlags;
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::io::checked;
use crate::pages::{Pages, Source};

/// A futex word in a file. Only the kernel touches it, so a truncated file gives an error and no
/// signal.
pub struct SharedWord {
    page: Pages,
    offset: usize,
}

impl SharedWord {
    pub fn new(file: BorrowedFd<'_>, offset: u64) -> Result<Self> {
        let size = rustix::param::page_size();
        let within = offset as usize % size;
        let page = Pages::new(size, ProtFlags::READ, Source::Shared(file, offset - within as u64))?;
        Ok(Self { page, offset: within })
    }

    pub fn wait(&self, expected: u32, bits: u32, until: Option<Instant>) -> Result<()> {
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        let deadline = left.and_then(|left| {
            clock_gettime(ClockId::Monotonic).checked_add(Timespec::try_from(left).ok()?)
        });
        self.call(libc::FUTEX_WAIT_BITSET, expected, deadline.as_ref(), bits).map(drop)
    }

    /// Returns the number of waiters woken.
    pub fn wake(&self, count: u32, bits: u32) -> u64 {
        self.call(libc::FUTEX_WAKE_BITSET, count.min(i32::MAX as u32), None, bits).unwrap_or(0)
            as u64
    }

    fn call(&self, command: i32, value: u32, time: Option<&Timespec>, bits: u32) -> Result<usize> {
        let word = self.page.pointer(self.offset..self.offset + size_of::<u32>());
        let time = time.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: these commands only read the word and the time, and the kernel checks both.
        checked(unsafe { libc::syscall(libc::SYS_futex, word, command, value, time, 0, bits) })
    }
}
