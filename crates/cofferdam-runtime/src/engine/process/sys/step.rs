//! System calls that the host asks the stub to make.

use std::ops::Range;
use std::os::fd::RawFd;

use bytemuck::{Pod, Zeroable};
use cofferdam_os::pages::Source;
use rustix::mm::{MapFlags, ProtFlags};

/// One system call. If it fails, the stub leaves the error in the mailbox and exits.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub(crate) struct Step {
    pub(super) number: i64,
    pub(super) args: [u64; 6],
    pub(super) may_fail: u64,
}

impl Step {
    /// Ends a list of steps.
    pub(super) const END: Self = Self { number: -1, args: [0; 6], may_fail: 0 };

    /// Does nothing, but must be approved like any other.
    pub const PAUSE: Self = Self { number: libc::SYS_getpid, ..Self::END };

    pub(super) fn new(number: i64, given: &[u64]) -> Self {
        let mut args = [0; 6];
        args[..given.len()].copy_from_slice(given);
        Self { number, args, may_fail: 0 }
    }

    pub(super) fn optional(self) -> Self {
        Self { may_fail: 1, ..self }
    }

    /// Maps `source`, whose file is the child's descriptor `number`.
    pub fn map(range: Range<u64>, rights: ProtFlags, source: Source<'_>, number: RawFd) -> Self {
        let (flags, offset) = match source {
            Source::Zeros => (MapFlags::PRIVATE.bits() | libc::MAP_ANONYMOUS as u32, 0),
            Source::Private(_, offset) => (MapFlags::PRIVATE.bits(), offset),
            Source::Shared(_, offset) => (MapFlags::SHARED.bits(), offset),
        };
        let (length, flags) = (range.end - range.start, flags | MapFlags::FIXED.bits());
        let args = [range.start, length, rights.bits().into(), flags.into(), number as u64, offset];
        Self::new(libc::SYS_mmap, &args)
    }

    /// The step that keeps what this one maps out of core dumps, if it maps anything. A debugger
    /// ignores `PR_SET_DUMPABLE`, and heeds only this.
    pub fn keep_out_of_core_dumps(&self) -> Option<Self> {
        let args = [self.args[0], self.args[1], libc::MADV_DONTDUMP as u64];
        (self.number == libc::SYS_mmap).then(|| Self::new(libc::SYS_madvise, &args))
    }

    pub fn protect(range: Range<u64>, rights: ProtFlags) -> Self {
        Self::new(libc::SYS_mprotect, &[range.start, range.end - range.start, rights.bits().into()])
    }

    pub fn unmap(range: Range<u64>) -> Self {
        Self::new(libc::SYS_munmap, &[range.start, range.end - range.start])
    }
}
