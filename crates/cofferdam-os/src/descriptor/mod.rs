//! Descriptors that outlive a call, in a host that may close them all and reuse their numbers.
//!
//! A descriptor counts as closed if its inode has changed, or if the *sentinel*, an extra
//! descriptor of ours, has been closed since it was opened. The inode alone would not tell: the
//! host may open the same file, and all `epoll` instances have one inode. A closed descriptor's
//! number is neither used nor closed again, and its file is reopened where that is possible.

mod deferred;

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{
    AtomicI32, AtomicU32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use rustix::fs::{MemfdFlags, OFlags};
use rustix::io::{Errno, Result};

use crate::fork::{self, LazyLock, Mutex, OnceLock};

/// The sentinel's number, if there is one, and its device and inode.
static SENTINEL: AtomicI32 = AtomicI32::new(-1);
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static REPLACING: Mutex<()> = Mutex::new(());

/// How often the sentinel has been found closed.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Numbers the checks of the sentinel, across all threads.
static CHECKS: AtomicU64 = AtomicU64::new(1);

/// In [`Descriptor::checked_at`]: the host has closed the descriptor.
const GONE: u64 = u64::MAX;

// SAFETY: no process has a descriptor of this number, and a static is never dropped.
static CLOSED: LazyLock<OwnedFd> = LazyLock::new(|| unsafe { OwnedFd::from_raw_fd(RawFd::MAX) });

thread_local! {
    /// `None` outside a [`NoHostCode`]. Inside, true once the sentinel has been checked.
    static IS_CHECKED: Cell<Option<bool>> = const { Cell::new(None) };
    /// The number of this thread's latest check of the sentinel.
    static LAST_CHECK: Cell<u64> = const { Cell::new(0) };
}

/// Marks a period in which this thread runs no host code, so that one check of each descriptor is
/// enough.
pub struct NoHostCode(Option<bool>);

impl NoHostCode {
    pub fn enter() -> Self {
        Self(IS_CHECKED.replace(Some(false)))
    }
}

impl Drop for NoHostCode {
    fn drop(&mut self) {
        IS_CHECKED.set(self.0.and(Some(false)));
    }
}

fn generation() -> u32 {
    if IS_CHECKED.get() != Some(true) {
        if !has_sentinel() {
            replace_sentinel();
        }
        IS_CHECKED.set(IS_CHECKED.get().and(Some(true)));
        LAST_CHECK.set(CHECKS.fetch_add(1, Relaxed));
    }
    GENERATION.load(SeqCst)
}

fn has_sentinel() -> bool {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` harms nothing, whoever has the number now, and fills in all if it succeeds.
    let status = unsafe {
        (libc::fstat(SENTINEL.load(SeqCst), status.as_mut_ptr()) == 0).then(|| status.assume_init())
    };
    status.is_some_and(|it| [it.st_dev, it.st_ino] == IDENTITY.each_ref().map(|it| it.load(SeqCst)))
}

#[cold]
fn replace_sentinel() {
    let _guard = REPLACING.lock();
    if has_sentinel() {
        return;
    }
    if SENTINEL.swap(-1, SeqCst) >= 0 {
        GENERATION.fetch_add(1, SeqCst);
    }
    let new = rustix::fs::memfd_create("cofferdam-sentinel", MemfdFlags::CLOEXEC);
    if let Ok((status, new)) =
        new.map(above_streams).and_then(|it| Ok((rustix::fs::fstat(&it)?, it)))
    {
        IDENTITY[0].store(status.st_dev, SeqCst);
        IDENTITY[1].store(status.st_ino, SeqCst);
        SENTINEL.store(new.into_raw_fd(), SeqCst);
    }
}

/// Moves `fd` above 2. A host that has closed a standard stream may still write to that number, or
/// put a file there.
pub fn above_streams(fd: OwnedFd) -> OwnedFd {
    match std::os::fd::AsRawFd::as_raw_fd(&fd) {
        0..=2 => rustix::io::fcntl_dupfd_cloexec(&fd, 3).unwrap_or(fd),
        _ => fd,
    }
}

/// The device and the inode.
fn identity(fd: &OwnedFd) -> Option<(u64, u64)> {
    rustix::fs::fstat(fd).ok().map(|status| (status.st_dev, status.st_ino))
}

type Reopen = Arc<dyn Fn() -> Result<OwnedFd> + Send + Sync>;

/// An `OwnedFd` that gives `EBADF` once the host has closed it.
pub struct Descriptor {
    /// `None` only during `close` and `drop`.
    fd: Option<OwnedFd>,
    generation: u32,
    identity: Option<(u64, u64)>,
    /// The number of the check that last confirmed `identity`.
    checked_at: AtomicU64,
    reopen: Option<(Reopen, OnceLock<Box<Self>>)>,
    /// How a guest opened the file, which the host may have locked.
    mode: Option<deferred::OpenMode>,
}

impl Descriptor {
    pub fn shared(fd: impl Into<Self>) -> Arc<Self> {
        Arc::new(fd.into())
    }

    /// A descriptor that `reopen` replaces if the host closes it.
    pub fn lasting(
        fd: OwnedFd,
        reopen: impl Fn() -> Result<OwnedFd> + Send + Sync + 'static,
    ) -> Self {
        Self::reopened_by(fd, Arc::new(reopen))
    }

    fn reopened_by(fd: OwnedFd, reopen: Reopen) -> Self {
        let mut descriptor = Self::from(fd);
        descriptor.reopen = Some((reopen, OnceLock::new()));
        descriptor
    }

    /// Opens a file for a guest, in such a way that closing it leaves the host's locks alone.
    /// `expected` is the device and inode that `open` should find, if the file exists already.
    pub fn for_guest(
        expected: Option<(u64, u64)>,
        flags: OFlags,
        open: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<Self> {
        let mode = deferred::OpenMode { flags, fork_generation: fork::generation() };
        let kept = expected.map_or(Ok(None), |identity| deferred::take(identity, mode))?;
        let mut descriptor = kept.map_or_else(|| open().map(Self::from), Ok)?;
        descriptor.mode = Some(mode);
        Ok(descriptor)
    }

    /// Closes the descriptor. Unlike `drop`, this reports a delayed write that failed.
    pub fn close(mut self) -> Result<()> {
        self.release().map_or(Ok(()), crate::io::close)
    }

    /// Reports a delayed write that failed, by closing a duplicate. The descriptor stays open.
    pub fn report_failed_writes(&self) -> Result<()> {
        let is_safe = self.identity.is_some_and(|it| !deferred::may_be_locked(self, it));
        let duplicate = is_safe.then(|| rustix::io::fcntl_dupfd_cloexec(self, 0));
        duplicate.and_then(Result::ok).map_or(Ok(()), crate::io::close)
    }

    /// Returns the descriptor if it should be closed now.
    fn release(&mut self) -> Option<OwnedFd> {
        let (is_open, fd) = (self.is_open(), self.fd.take()?);
        if !is_open {
            std::mem::forget(fd);
            return None;
        }
        match self.identity.zip(self.mode) {
            Some((identity, mode)) => deferred::keep_if_locked(fd, identity, mode),
            None => Some(fd),
        }
    }

    /// True if the number still leads to the original file.
    pub fn is_open(&self) -> bool {
        let checked_at = self.checked_at.load(Relaxed);
        let Some(fd) = self.fd.as_ref().filter(|_| checked_at != GONE) else { return false };
        let is_open = self.generation == generation()
            && (checked_at == LAST_CHECK.get() || identity(fd) == self.identity);
        self.checked_at.fetch_max(if is_open { LAST_CHECK.get() } else { GONE }, Relaxed);
        is_open
    }

    #[cold]
    fn replacement(&self) -> Result<&Self> {
        let (reopen, replacement) = self.reopen.as_ref().ok_or(Errno::BADF)?;
        if let Some(replacement) = replacement.get() {
            return Ok(replacement);
        }
        let new = Box::new(Self::reopened_by(reopen()?, reopen.clone()));
        Ok(replacement.get_or_init(|| new))
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        let (fd, generation) = (above_streams(fd), generation());
        let (identity, checked_at) = (identity(&fd), LAST_CHECK.get().into());
        Self { fd: Some(fd), generation, identity, checked_at, reopen: None, mode: None }
    }
}

impl Deref for Descriptor {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        match &self.fd {
            Some(fd) if self.is_open() => fd,
            _ => self.replacement().map_or(&CLOSED, |replacement| replacement),
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        drop(self.release());
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fd.fmt(f)
    }
}
