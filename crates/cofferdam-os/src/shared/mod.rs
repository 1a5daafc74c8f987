//! Memory that the host and its guests map at once.

mod copy;
pub mod futex;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use rustix::mm::ProtFlags;

use self::copy::{Copy, file_holding, fixed_size_file};
use crate::fork::Mutex;
use crate::pages::{Pages, Source};

/// No descriptor can have this number, so every use of it fails.
const NO_FILE: RawFd = RawFd::MAX;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static ALL: Mutex<Vec<Weak<SharedMemory>>> = Mutex::new(Vec::new());

/// During a fork, the copies that the child will get.
static COPIES: Mutex<Copies> = Mutex::new(Vec::new());

type Copies = Vec<(Arc<SharedMemory>, io::Result<Copy>)>;

/// In [`SharedMemory::users`]: one host view that reads, one that writes, one guest that may write.
const READER: usize = 1;
const WRITER: usize = 1 << 31;
const GUEST: usize = 1 << 32;

#[derive(Debug)]
pub struct SharedMemory {
    /// A descriptor that a forked child replaces, and that a daemon may close.
    file: AtomicI32,
    /// The device and inode that it leads to for as long as it is ours.
    identity: [AtomicU64; 2],
    length: u64,
    /// It is a private domain's.
    is_secret: bool,
    pages: Pages,
    users: AtomicUsize,
    /// The host's pages are not the file's, and a fork copies them by itself.
    is_private: AtomicBool,
    has_lost_contents: AtomicBool,
}

impl SharedMemory {
    pub fn new(length: usize) -> io::Result<Arc<Self>> {
        Self::partly_mapped(length as u64, length, false)
    }

    /// Memory of which the host maps only the first bytes.
    pub fn partly_mapped(length: u64, mapped: usize, is_secret: bool) -> io::Result<Arc<Self>> {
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

    /// Whether it is known to have no file, and so no way into a guest.
    pub fn is_lost(&self) -> bool {
        self.file.load(Ordering::Relaxed) == NO_FILE
    }

    /// Its descriptor, unless that has been lost or the host has closed it.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        let number = self.file.load(Ordering::Relaxed);
        let expected = self.identity.each_ref().map(|it| it.load(Ordering::Relaxed));
        if identity_of(number) != Some(expected) {
            self.file.store(NO_FILE, Ordering::Relaxed);
            return None;
        }
        // SAFETY: it is ours, and only `set_file` closes it.
        Some(unsafe { BorrowedFd::borrow_raw(number) })
    }

    /// Whether a fork has left not even the host with a copy.
    pub fn has_lost_contents(&self) -> bool {
        self.has_lost_contents.load(Ordering::Relaxed)
    }

    pub fn pointer(&self) -> *mut u8 {
        self.pages.pointer(0..0)
    }

    /// Held for as long as a slot maps the memory writable. `None` while the host has a view.
    pub fn admit_writing_guest(self: &Arc<Self>) -> Option<Claim> {
        self.claim(GUEST, |users| users % GUEST == 0)
    }

    /// `None` while anybody else may write.
    pub fn view(self: &Arc<Self>) -> Option<View> {
        self.claim(READER, |users| users < WRITER - 1).map(View)
    }

    /// `None` while anybody else may write, or the host has another view.
    pub fn view_mut(self: &Arc<Self>) -> Option<ViewMut<'static>> {
        Some(ViewMut(self.claim(WRITER, |users| users == 0)?, PhantomData))
    }

    fn claim(self: &Arc<Self>, share: usize, allowed: fn(usize) -> bool) -> Option<Claim> {
        let add = |users| allowed(users).then(|| users + share);
        self.users.fetch_update(Ordering::Acquire, Ordering::Relaxed, add).ok()?;
        Some(Claim { memory: self.clone(), share })
    }

    fn copy(&self) -> io::Result<Copy> {
        if let Some(file) = self.file() {
            return Copy::of(file, self.length, self.is_secret);
        } else if self.length != self.pages.len() as u64 {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(self.pages.len())?;
        // SAFETY: both sides have this length, and any bytes that a guest writes meanwhile will do.
        unsafe {
            self.pointer().copy_to(bytes.as_mut_ptr(), self.pages.len());
            bytes.set_len(self.pages.len());
        }
        Ok(Copy::Heap(vec![(0, bytes)]))
    }

    /// In a child, puts `copy` where the parent's memory is.
    fn switch_to(&self, copy: io::Result<Copy>) {
        let Ok(copy) = copy else {
            // Pointers that the host has kept then read what the parent has, and cannot change it.
            self.lose(Source::Private(self.as_fd(), 0));
            return self.set_file(None);
        };
        // This frees a descriptor for the new file, and no guest can reach the parent's any more.
        self.set_file(None);
        match copy {
            Copy::File(file) => self.adopt(file),
            Copy::Heap(parts) => match file_holding(&parts, self.length) {
                Ok(file) => self.adopt(file),
                Err(_) => self.keep_for_host(&parts),
            },
        }
    }

    fn adopt(&self, file: File) {
        match self.remap(WRITABLE, Source::Shared(file.as_fd(), 0)) {
            true => self.set_file(Some(file)),
            false => self.lose(Source::Private(file.as_fd(), 0)),
        }
    }

    fn keep_for_host(&self, parts: &[(u64, Vec<u8>)]) {
        self.is_private.store(true, Ordering::Relaxed);
        if !self.remap(WRITABLE, Source::Zeros) {
            return self.lose(Source::Zeros);
        }
        for (at, bytes) in parts {
            let [start, end] = [0, bytes.len()].map(|it| self.pages.len().min(*at as usize + it));
            // SAFETY: the range lies in the writable pages, and the child has no other thread.
            unsafe { self.pages.pointer(start..end).copy_from(bytes.as_ptr(), end - start) };
        }
    }

    fn lose(&self, stand_in: Source<'_>) {
        self.has_lost_contents.store(true, Ordering::Relaxed);
        self.is_private.store(true, Ordering::Relaxed);
        // Pages with no rights count against no limit that the old ones did not.
        let choices =
            [(WRITABLE, stand_in), (WRITABLE, Source::Zeros), (ProtFlags::empty(), Source::Zeros)];
        if !choices.into_iter().any(|(protection, source)| self.remap(protection, source)) {
            std::process::abort();
        }
    }

    /// Only for a child that has just been forked. It unmaps first, since a process that has used up
    /// its mappings may not even replace one.
    fn remap(&self, protection: ProtFlags, source: Source<'_>) -> bool {
        // SAFETY: the range is ours. The child's one thread is in `fork`, so nothing reads it or
        // takes its place before `switch_to` has filled it again.
        unsafe {
            let _ = rustix::mm::munmap(self.pointer().cast(), self.pages.len());
            self.pages.replace(0..self.pages.len(), protection, source).is_ok()
        }
    }

    /// Only for such a child, or when this is made or dropped: nothing borrows the descriptor then.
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

/// A `Descriptor` would know this too, but may take a lock, which a fork handler cannot.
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

#[derive(Debug)]
pub struct Claim {
    memory: Arc<SharedMemory>,
    share: usize,
}

impl Claim {
    /// A view through the claim of the only guest that may write, which is idle while borrowed.
    pub fn lend(&mut self) -> Option<ViewMut<'_>> {
        Some(ViewMut(self.memory.claim(WRITER, |users| users == GUEST)?, PhantomData))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.memory.users.fetch_sub(self.share, Ordering::Release);
    }
}

#[derive(Debug)]
pub struct View(Claim);

#[derive(Debug)]
pub struct ViewMut<'a>(Claim, PhantomData<&'a mut Claim>);

impl View {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the claim keeps out every writer, host or guest.
        unsafe { std::slice::from_raw_parts(self.0.memory.pointer(), self.0.memory.pages.len()) }
    }
}

impl ViewMut<'_> {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the claim keeps out every other view, and every guest that could write.
        unsafe { std::slice::from_raw_parts(self.0.memory.pointer(), self.0.memory.pages.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Guests that read it do so through other addresses.
        unsafe {
            std::slice::from_raw_parts_mut(self.0.memory.pointer(), self.0.memory.pages.len())
        }
    }
}

/// Copies the Regions ahead of a fork, while other threads can still take locks and meet deadlines.
/// A domain's memory has to wait, since it must agree with what the heap says of it.
pub fn copy_regions() -> Copies {
    let all = Vec::from_iter(to_copy(&ALL.lock()));
    let regions = all.into_iter().filter(|memory| memory.length == memory.pages.len() as u64);
    regions.map(with_copy).collect()
}

/// Copies the rest here, because the parent goes on writing as soon as the fork is done.
pub fn before_fork(mut copies: Copies) {
    let done = BTreeSet::from_iter(copies.iter().map(|(memory, _)| Arc::as_ptr(memory)));
    let all = ALL.lock_while_forking();
    copies.extend(to_copy(&all).filter(|it| !done.contains(&Arc::as_ptr(it))).map(with_copy));
    *COPIES.lock_while_forking() = copies;
}

fn to_copy(all: &[Weak<SharedMemory>]) -> impl Iterator<Item = Arc<SharedMemory>> {
    all.iter().filter_map(Weak::upgrade).filter(|memory| !memory.is_private.load(Ordering::Relaxed))
}

fn with_copy(memory: Arc<SharedMemory>) -> (Arc<SharedMemory>, io::Result<Copy>) {
    let copy = memory.copy();
    (memory, copy)
}

pub fn after_fork(in_child: bool) {
    let mut copies = std::mem::take(&mut *COPIES.lock_while_forking());
    if in_child {
        // Those that are files go first, since each frees a descriptor that the rest can use.
        copies.sort_unstable_by_key(|(_, copy)| !matches!(copy, Ok(Copy::File(_))));
        copies.into_iter().for_each(|(memory, copy)| memory.switch_to(copy));
    }
}
