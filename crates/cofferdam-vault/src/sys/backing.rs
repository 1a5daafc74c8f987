//! Pages for secrets: out of core dumps, and if possible out of swap and of the kernel's own map.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr;

use cofferdam_os::io::checked;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::pkey::Key;
use cofferdam_os::sealed::check_file_size;
use rustix::io::Result;
use rustix::mm::{self, MremapFlags};

use super::WRITABLE;
use super::area::{self, Area};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum BackingKind {
    Swappable,
    Locked,
    /// From `memfd_secret`. Such pages are locked too, and a forked child shares them.
    Hidden,
    /// Locked by privilege, for good, so not counted toward `RLIMIT_MEMLOCK` once root is dropped.
    /// A forked child shares such pages.
    Privileged,
}

impl BackingKind {
    /// True if the pages count toward `RLIMIT_MEMLOCK`.
    pub fn is_counted(self) -> bool {
        matches!(self, Self::Locked | Self::Hidden)
    }
}

/// Writable zeroed pages, ready to be moved into an [`Area`].
pub(super) struct Backing {
    pages: Pages,
    pub kind: BackingKind,
}

impl Backing {
    pub fn swappable(length: usize) -> Result<Self> {
        let pages = Pages::new(length, WRITABLE, Source::Zeros)?;
        pages.keep_out_of_core_dumps()?;
        Ok(Self { pages, kind: BackingKind::Swappable })
    }

    pub fn locked(length: usize) -> Result<Self> {
        let Self { pages, .. } = Self::swappable(length)?;
        // SAFETY: `mlock` changes no byte and no right.
        unsafe { mm::mlock(pages.pointer(0..0).cast(), length) }?;
        Ok(Self { pages, kind: BackingKind::Locked })
    }

    /// Hidden if the kernel can do that, and otherwise locked.
    pub fn best(length: usize) -> Result<Self> {
        Self::hidden(length).or_else(|_| Self::locked(length))
    }

    /// Uses System V shared memory, whose lock alone belongs to the pages and not to the process.
    pub fn privileged(length: usize) -> Result<Self> {
        // SAFETY: the segment is new, and is mapped in unused space. The commands take no buffer.
        let pages = unsafe {
            let id = checked(libc::shmget(libc::IPC_PRIVATE, length, 0o600))? as i32;
            let command = |command| checked(libc::shmctl(id, command, ptr::null_mut()));
            let start = libc::shmat(id, ptr::null(), 0);
            let pages =
                checked(start as libc::c_long).map(|_| Pages::from_raw(start.cast(), length));
            // After `IPC_RMID`, the segment is freed with its last mapping.
            command(libc::IPC_RMID).and(pages).and_then(|it| command(libc::SHM_LOCK).and(Ok(it)))?
        };
        pages.keep_out_of_core_dumps()?;
        Ok(Self { pages, kind: BackingKind::Privileged })
    }

    fn hidden(length: usize) -> std::io::Result<Self> {
        check_file_size(length as u64)?;
        // SAFETY: `memfd_secret` takes no pointer, and returns a new descriptor.
        let file = unsafe {
            let number = checked(libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC))?;
            OwnedFd::from_raw_fd(number as i32)
        };
        rustix::fs::ftruncate(&file, length as u64)?;
        let pages = Pages::new(length, WRITABLE, Source::Shared(file.as_fd(), 0))?;
        // Some kernels charge a hidden page at its first touch, and raise `SIGBUS` past the limit.
        // So let the kernel touch each page first, which gives an error instead.
        for page in (0..length).step_by(rustix::param::page_size()) {
            let time = pages.pointer(page..page).cast::<[u64; 2]>();
            // SAFETY: nothing else refers to the page.
            unsafe {
                checked(libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_MONOTONIC, time))?;
                time.write([0; 2]);
            }
        }
        Ok(Self { pages, kind: BackingKind::Hidden })
    }

    /// Maps an area's hidden pages again, which is far cheaper than hiding new ones.
    ///
    /// # Safety
    /// The area holds hidden pages that are writable and wiped, and is emptied next.
    pub unsafe fn reuse_hidden(area: &Area) -> Result<Self> {
        // SAFETY: with an old length of zero the kernel makes a second mapping, in unused space.
        unsafe {
            let start = mm::mremap(area.pointer().cast(), 0, area.len(), MremapFlags::MAYMOVE)?;
            Ok(Self { pages: Pages::from_raw(start.cast(), area.len()), kind: BackingKind::Hidden })
        }
    }

    pub fn pointer(&self) -> *mut u8 {
        self.pages.pointer(0..0)
    }

    pub fn put_under(&self, key: Key) -> Result<()> {
        let start = self.pages.address();
        // SAFETY: a `Backing` hands out no reference.
        unsafe { area::protect(start..start + self.pages.len(), WRITABLE, key) }
    }

    /// # Safety
    /// No reference points into the area.
    pub unsafe fn move_to(self, area: &Area) -> Result<()> {
        let (from, to, length) = (self.pointer().cast(), area.pointer().cast(), area.len());
        assert_eq!(length, self.pages.len());
        // SAFETY: both ranges are ours, and the caller vouches that nothing refers to the area.
        unsafe { mm::mremap_fixed(from, length, length, MremapFlags::MAYMOVE, to) }?;
        std::mem::forget(self);
        Ok(())
    }
}
