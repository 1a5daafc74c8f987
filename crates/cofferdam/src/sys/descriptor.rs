//! Descriptors that outlive a call, in a host that may close them all and reuse their numbers.
//!
//! One more descriptor, the sentinel, stands for the rest. Once it is gone, so are all that were
//! opened before: they are neither used nor closed, and those that can be are opened again.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};

use rustix::fs::{MemfdFlags, OFlags};
use rustix::io::{Errno, Result};

use super::deferred;
use super::fork::{self, Mutex};

/// The sentinel's number, if there is one, and its device and inode.
static SENTINEL: AtomicI32 = AtomicI32::new(-1);
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static REPLACING: Mutex<()> = Mutex::new(());

/// How often the sentinel has been found gone.
static GENERATION: AtomicU32 = AtomicU32::new(0);

// SAFETY: no process has a descriptor of this number, and a static is never dropped.
static CLOSED: LazyLock<OwnedFd> = LazyLock::new(|| unsafe { OwnedFd::from_raw_fd(RawFd::MAX) });

thread_local! {
    /// Within a [`Scope`]: whether the sentinel has been seen in it.
    static IS_SEEN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// A time in which this thread runs none of the host's code, so that one look will do.
pub(crate) struct Scope(Option<bool>);

impl Scope {
    pub fn enter() -> Self {
        Self(IS_SEEN.replace(Some(false)))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        IS_SEEN.set(self.0.and(Some(false)));
    }
}

fn generation() -> u32 {
    if IS_SEEN.get() != Some(true) {
        if !has_sentinel() {
            replace_sentinel();
        }
        IS_SEEN.set(IS_SEEN.get().and(Some(true)));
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
        new.and_then(above_streams).and_then(|it| Ok((rustix::fs::fstat(&it)?, it)))
    {
        IDENTITY[0].store(status.st_dev, SeqCst);
        IDENTITY[1].store(status.st_ino, SeqCst);
        SENTINEL.store(new.into_raw_fd(), SeqCst);
    }
}

/// A host that has closed a standard stream may yet write to its number, or put a file there.
fn above_streams(fd: OwnedFd) -> Result<OwnedFd> {
    match std::os::fd::AsRawFd::as_raw_fd(&fd) {
        0..=2 => rustix::io::fcntl_dupfd_cloexec(fd, 3),
        _ => Ok(fd),
    }
}

type Reopen = Arc<dyn Fn() -> Result<OwnedFd> + Send + Sync>;

/// An `OwnedFd` that gives `EBADF` once the host has closed it.
pub(crate) struct Descriptor {
    /// `None` only while it is dropped.
    fd: Option<OwnedFd>,
    generation: u32,
    reopen: Option<(Reopen, OnceLock<Box<Self>>)>,
    /// For a file that the host may have locked.
    opening: Option<deferred::Opening>,
}

impl Descriptor {
    pub fn shared(fd: impl Into<Self>) -> Arc<Self> {
        Arc::new(fd.into())
    }

    /// One that `reopen` can replace.
    pub fn lasting(
        fd: OwnedFd,
        reopen: impl Fn() -> Result<OwnedFd> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::reopened_by(fd, Arc::new(reopen))
    }

    fn reopened_by(fd: OwnedFd, reopen: Reopen) -> Result<Self> {
        let mut descriptor = Self::from(above_streams(fd)?);
        descriptor.reopen = Some((reopen, OnceLock::new()));
        Ok(descriptor)
    }

    /// Opens a file for a guest, in such a way that closing it leaves the host's locks alone.
    /// `expected` is the device and inode that `open` should find, if the file exists already.
    pub fn for_guest(
        expected: Option<(u64, u64)>,
        flags: OFlags,
        open: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<Self> {
        let opening = deferred::Opening { flags, fork_generation: fork::generation() };
        let kept = expected.and_then(|identity| deferred::take(identity, opening));
        let mut descriptor = kept.map_or_else(|| open().map(Self::from), Ok)?;
        descriptor.opening = Some(opening);
        Ok(descriptor)
    }

    /// Unlike dropping it, reports a write that the file system had put off and then failed.
    pub fn close(mut self) -> Result<()> {
        self.release().map_or(Ok(()), super::io::close)
    }

    /// The same for one that stays open. A file system reports when any duplicate is closed.
    pub fn report_failed_writes(&self) -> Result<()> {
        let duplicate =
            (!deferred::is_locked(self)).then(|| rustix::io::fcntl_dupfd_cloexec(self, 0));
        duplicate.and_then(Result::ok).map_or(Ok(()), super::io::close)
    }

    /// Gives the descriptor, if it is to be closed now.
    fn release(&mut self) -> Option<OwnedFd> {
        let fd = self.fd.take()?;
        if self.generation != generation() {
            std::mem::forget(fd);
            return None;
        }
        match self.opening {
            Some(opening) => deferred::keep_if_locked(fd, opening),
            None => Some(fd),
        }
    }

    #[cold]
    fn replacement(&self) -> Result<&Self> {
        let (reopen, replacement) = self.reopen.as_ref().ok_or(Errno::BADF)?;
        if let Some(replacement) = replacement.get() {
            return Ok(replacement);
        }
        let new = Box::new(Self::reopened_by(reopen()?, reopen.clone())?);
        Ok(replacement.get_or_init(|| new))
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        Self { fd: Some(fd), generation: generation(), reopen: None, opening: None }
    }
}

impl Deref for Descriptor {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        match &self.fd {
            Some(fd) if self.generation == generation() => fd,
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
