//! The host's handles. A handle is never an address, so any value that C passes is safe to look up.
//!
//! ```text
//!  63    56 55           24 23     0
//!  | type  |  generation   | index |
//! ```
//!
//! Using an object takes only its own entry's lock, and never waits for that: so threads share no
//! cache line, and a forked child cannot hang on a lock whose holder is gone.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, TryLockError, TryLockResult};

use bytemuck::{Pod, Zeroable};
use cofferdam::embed::{Mutex, OnceLock};

use crate::status::{Failure, Result, Status};

const INDEX_BITS: u32 = 24;
const TYPE_SHIFT: u32 = 56;
/// A bit in the type of each handle that a guest has made. Those are in no table.
const GUESTS: u8 = 0x80;

/// To C, a pointer to an incomplete type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);

    fn index(self) -> usize {
        self.0 as usize % (1 << INDEX_BITS)
    }

    fn tag(self) -> u8 {
        (self.0 >> TYPE_SHIFT) as u8
    }
}

/// An array that grows without moving, so that it can be read with no lock.
pub struct Chunks<T>([OnceLock<Box<[T]>>; (INDEX_BITS - FIRST_CHUNK.ilog2()) as usize]);

/// Each later chunk is twice the size of the one before.
const FIRST_CHUNK: usize = 16;

impl<T: Default> Chunks<T> {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; (INDEX_BITS - FIRST_CHUNK.ilog2()) as usize])
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        let (chunk, within) = Self::locate(index)?;
        self.0.get(chunk)?.get()?.get(within)
    }

    /// The caller must hold a lock that a fork waits for. `None` past about 16 million elements.
    pub fn get_or_grow(&self, index: usize) -> Option<&T> {
        let (chunk, within) = Self::locate(index)?;
        let fresh = || (0..FIRST_CHUNK << chunk).map(|_| T::default()).collect();
        self.0.get(chunk)?.get_or_init(fresh).get(within)
    }

    #[inline]
    fn locate(index: usize) -> Option<(usize, usize)> {
        let position = index.checked_add(FIRST_CHUNK)?;
        let chunk = (position.ilog2() - FIRST_CHUNK.ilog2()) as usize;
        Some((chunk, position - (FIRST_CHUNK << chunk)))
    }
}

#[repr(align(128))]
struct Entry<T> {
    /// Zero while the entry is empty. It changes only under the write lock.
    handle: AtomicU64,
    object: RwLock<Option<T>>,
}

impl<T> Default for Entry<T> {
    fn default() -> Self {
        Self { handle: 0.into(), object: RwLock::new(None) }
    }
}

/// All of the host's objects of one type.
pub struct Table<T> {
    tag: u8,
    name: &'static str,
    entries: Chunks<Entry<T>>,
    /// The next handle of each empty entry, and the number of entries that have ever been used.
    vacancies: Mutex<(Vec<Handle>, usize)>,
}

impl<T> Table<T> {
    /// `tag` is a letter that no other table has.
    pub const fn new(tag: u8, name: &'static str) -> Self {
        Self { tag, name, entries: Chunks::new(), vacancies: Mutex::new((Vec::new(), 0)) }
    }

    pub fn insert(&self, object: T) -> Result<Handle> {
        let (handle, entry) = self.vacancy().ok_or_else(|| {
            Status::SYSTEM.because(format!("there are too many {} handles: free some", self.name))
        })?;
        let mut guard = entry.object.write().unwrap_or_else(PoisonError::into_inner);
        *guard = Some(object);
        entry.handle.store(handle.0, Relaxed);
        Ok(handle)
    }

    /// Runs `body` on the object, which other threads may be reading too.
    #[inline]
    pub fn with<R>(&self, handle: Handle, body: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        let (guard, _) = self.lock(handle, RwLock::try_read)?;
        body(guard.as_ref().ok_or_else(|| self.bad(handle))?)
    }

    #[inline]
    pub fn with_mut<R>(&self, handle: Handle, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let (mut guard, _) = self.lock(handle, RwLock::try_write)?;
        body(guard.as_mut().ok_or_else(|| self.bad(handle))?)
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        let (mut guard, entry) = self.lock(handle, RwLock::try_write)?;
        entry.handle.store(0, Relaxed);
        let object = guard.take();
        drop(guard);
        // An entry whose generations have run out is not used again.
        let next = Handle(handle.0 + (1 << INDEX_BITS));
        self.vacancies.lock().0.extend(Some(next).filter(|next| next.tag() == self.tag));
        object.ok_or_else(|| self.bad(handle))
    }

    /// A handle of this type that has never been given out, for an object that is kept elsewhere.
    pub fn handle_outside(&self) -> Handle {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Handle(u64::from(self.tag | GUESTS) << TYPE_SHIFT | NEXT.fetch_add(1, Relaxed))
    }

    /// Why `handle` names no object.
    #[cold]
    pub fn bad(&self, handle: Handle) -> Failure {
        let name = self.name;
        Status::BAD_HANDLE.because(match handle {
            Handle::NULL => format!("the {name} is NULL"),
            _ if handle.tag() & !GUESTS != self.tag => format!("that is no {name}'s handle"),
            _ => format!(
                "the {name} has been freed, or was neither made by this caller nor given to it"
            ),
        })
    }

    #[cold]
    pub fn busy(&self) -> Failure {
        let name = self.name;
        Status::BUSY
            .because(format!("the {name} is in use, by another thread or by a call in progress"))
    }

    #[inline]
    fn lock<'a, G>(
        &'a self,
        handle: Handle,
        try_lock: impl FnOnce(&'a RwLock<Option<T>>) -> TryLockResult<G>,
    ) -> Result<(G, &'a Entry<T>)> {
        let is_named = |entry: &&Entry<T>| entry.handle.load(Relaxed) == handle.0;
        // Looking first keeps a stale handle from making the entry's new object busy.
        let entry = self.entries.get(handle.index()).filter(is_named);
        let entry = entry.filter(|_| handle != Handle::NULL).ok_or_else(|| self.bad(handle))?;
        let guard = match try_lock(&entry.object) {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Err(self.busy()),
        };
        if is_named(&entry) { Ok((guard, entry)) } else { Err(self.bad(handle)) }
    }

    fn vacancy(&self) -> Option<(Handle, &Entry<T>)> {
        let (free, used) = &mut *self.vacancies.lock();
        if let Some(handle) = free.pop() {
            return Some((handle, self.entries.get(handle.index())?));
        }
        let entry = self.entries.get_or_grow(*used)?;
        let handle = Handle(u64::from(self.tag) << TYPE_SHIFT | *used as u64);
        *used += 1;
        Some((handle, entry))
    }
}
