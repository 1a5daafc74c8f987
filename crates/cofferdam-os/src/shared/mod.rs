//! Memory that the host and its guests map at once.

mod copy;
mod fork;
pub mod futex;

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use self::copy::fixed_size_file;
pub(crate) use self::fork::{after_fork, before_fork, copy_regions};
use crate::fork::Mutex;
use crate::pages::{Pages, Source, WRITABLE};

/// No descriptor can have this number, so every use of it fails.
const NO_FILE: RawFd = RawFd::MAX;

static ALL: Mutex<Vec<Weak<SharedMemory>>> = Mutex::new(Vec::new());

/// The units of [`SharedMemory::users`]: a host view that reads, a host view that writes, and a
/// guest that may write.
const READER: usize = 1;
const WRITER: usize = 1 << 31;
const GUEST: usize = 1 << 32;

/// A file in memory, and the host's mapping of it. A forked child gets a copy.
///
/// Views exclude only the writers that [`admit_writing_guest`](Self::admit_writing_guest) counts.
/// Use the descriptor only to map the file, or while there is no view.
#[derive(Debug)]
pub struct SharedMemory {
    /// A descriptor that a forked child replaces, and that a daemon may close.
    file: AtomicI32,
    /// The file's device and inode, by which a closed or reused descriptor is noticed.
    identity: [AtomicU64; 2],
    length: u64,
    /// The memory is a private domain's.
    is_secret: bool,
    pages: Pages,
    users: AtomicUsize,
    /// The host's pages are a private mapping, which the kernel copies at a fork.
    is_private: AtomicBool,
    has_lost_contents: AtomicBool,
}

impl SharedMemory {
    pub fn new(length: usize) -> io::Result<Arc<Self>> {
        Self::partly_mapped(length as u64, length, false)
    }

    /// Memory of `length` bytes, of which the host maps the first `mapped`.
    pub fn partly_mapped(length: u64, mapped: usize, is_secret: bool) -> io::Result<Arc<Self>> {
        assert!(mapped as u64 <= length, "a view past the end of the file would fault");
        let mut all = ALL.lock();
        let file = fixed_size_file(length)?;
        let pages = Pages::new(mapped, WRITABLE, Source::Shared(file.as_fd(), 0))?;
        let (identity, users, is_private, has_lost_contents) = Default::default();
        let memory = Arc::new(Self {
            file: NO_FILE.into(),
            identity,
            length,
            is_secret,
            pages,
            users,
            is_private,
            has_lost_contents,
        });
        memory.set_file(Some(file));
        if all.len() == all.capacity() {
            all.retain(|other| other.strong_count() > 0);
            let alive = all.len();
            all.reserve(alive);
        }
        all.push(Arc::downgrade(&memory));
        Ok(memory)
    }

    /// True if the descriptor is known to be gone, so that no guest can map the memory.
    pub fn is_lost(&self) -> bool {
        self.file.load(Ordering::Relaxed) == NO_FILE
    }

    /// The descriptor, unless a fork has lost it or the host has closed it.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        let number = self.file.load(Ordering::Relaxed);
        let expected = self.identity.each_ref().map(|it| it.load(Ordering::Relaxed));
        if identity_of(number) != Some(expected) {
            self.file.store(NO_FILE, Ordering::Relaxed);
            return None;
        }
        // SAFETY: the descriptor is still ours, and only `set_file` closes it.
        Some(unsafe { BorrowedFd::borrow_raw(number) })
    }

    /// True if a fork could not copy the contents, even for the host.
    pub fn has_lost_contents(&self) -> bool {
        self.has_lost_contents.load(Ordering::Relaxed)
    }

    pub fn pointer(&self) -> *mut u8 {
        self.pages.pointer(0..0)
    }

    /// Keep the guard for as long as a slot maps the memory writable. `None` while the host has a
    /// view.
    pub fn admit_writing_guest(self: &Arc<Self>) -> Option<BorrowGuard> {
        self.borrow(GUEST, |users| users % GUEST == 0)
    }

    /// A view for reading. `None` while a guest or another view may write.
    pub fn view(self: &Arc<Self>) -> Option<View> {
        self.borrow(READER, |users| users < WRITER - 1).map(View)
    }

    /// A view for writing. `None` while a guest may write, or the host has another view.
    pub fn view_mut(self: &Arc<Self>) -> Option<ViewMut<'static>> {
        Some(ViewMut(self.borrow(WRITER, |users| users == 0)?, PhantomData))
    }

    fn borrow(self: &Arc<Self>, share: usize, allowed: fn(usize) -> bool) -> Option<BorrowGuard> {
        let add = |users| allowed(users).then(|| users + share);
        self.users.fetch_update(Ordering::Acquire, Ordering::Relaxed, add).ok()?;
        Some(BorrowGuard { memory: self.clone(), share })
    }

    /// Replaces the descriptor. Called only when nothing borrows it: on creation, on drop, and in a
    /// child that has just been forked.
    fn set_file(&self, file: Option<File>) {
        if let Some(old) = self.file() {
            // SAFETY: the descriptor is ours, and its number is overwritten below.
            drop(unsafe { File::from_raw_fd(old.as_raw_fd()) });
        }
        let number = file.map_or(NO_FILE, File::into_raw_fd);
        for (kept, part) in self.identity.iter().zip(identity_of(number).unwrap_or_default()) {
            kept.store(part, Ordering::Relaxed);
        }
        self.file.store(number, Ordering::Relaxed);
    }
}

/// The device and inode. A `Descriptor` tracks these too, but may take a lock, which a fork handler
/// cannot.
fn identity_of(number: RawFd) -> Option<[u64; 2]> {
    // SAFETY: `fstat` harms nothing, whoever has the number now.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(number) }).ok()?;
    Some([status.st_dev, status.st_ino])
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: that number is never open, so it cannot be closed or reused under the borrow.
        self.file().unwrap_or(unsafe { BorrowedFd::borrow_raw(NO_FILE) })
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.set_file(None);
    }
}

/// Counts one reader or writer of a [`SharedMemory`], until it is dropped.
#[derive(Debug)]
pub struct BorrowGuard {
    memory: Arc<SharedMemory>,
    share: usize,
}

impl BorrowGuard {
    /// A view for writing, if this guard is that of the only guest that may write. The guest must
    /// not run while its guard is borrowed.
    pub fn lend(&mut self) -> Option<ViewMut<'_>> {
        Some(ViewMut(self.memory.borrow(WRITER, |users| users == GUEST)?, PhantomData))
    }
}

impl Drop for BorrowGuard {
    fn drop(&mut self) {
        self.memory.users.fetch_sub(self.share, Ordering::Release);
    }
}

#[derive(Debug)]
pub struct View(BorrowGuard);

#[derive(Debug)]
pub struct ViewMut<'a>(BorrowGuard, PhantomData<&'a mut BorrowGuard>);

impl View {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the guard keeps out every writer, host or guest.
        unsafe { std::slice::from_raw_parts(self.0.memory.pointer(), self.0.memory.pages.len()) }
    }
}

impl ViewMut<'_> {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the guard keeps out every other view, and every guest that could write.
        unsafe { std::slice::from_raw_parts(self.0.memory.pointer(), self.0.memory.pages.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Guests that read it do so through other addresses.
        unsafe {
            std::slice::from_raw_parts_mut(self.0.memory.pointer(), self.0.memory.pages.len())
        }
    }
}
