//! Opening an owner's pages to the host's own code, on one thread.

use std::hash::{Hash, Hasher};
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use rustix::mm::ProtFlags;

use super::{HoldError, Key, KeyKind, KeyOwner, KeyRights, Keyed, inherit, table};
use crate::checked::CheckedWord;

thread_local! {
    /// For each key, this thread's counts of reading scopes and of writing ones.
    static SCOPES: [[CheckedWord; 2]; 16] =
        const { [const { [const { CheckedWord::new(0) }; 2] }; 16] };
}

/// A [`KeyOwner`] whose pages the host opens in scopes. Dropping it gives up the key.
#[derive(Debug)]
pub struct ScopedPages<P: Keyed>(Arc<KeyOwner<P>>);

/// Keeps a key held, and open on this thread. Scopes nest, and can end in any order.
pub struct KeyScope<'a> {
    owner: &'a KeyOwner<dyn Keyed>,
    key: Key,
    writable: bool,
    on_this_thread: PhantomData<*mut ()>,
}

impl<P: Keyed> ScopedPages<P> {
    /// Starts with no key. `pages` must be as `rekey(None)` leaves them.
    pub fn new(pages: P, kind: KeyKind) -> Self {
        Self(KeyOwner::new(pages, kind))
    }

    #[inline(always)]
    pub fn pages(&self) -> &P {
        &self.0.pages
    }

    /// Opens the pages. Sleeps while every key is held, but fails if that could deadlock, or if no
    /// scope gets a key for two seconds.
    #[inline(always)]
    pub fn open(&self, writable: bool) -> Result<KeyScope<'_>, HoldError> {
        self.begin(writable, true)
    }

    /// Fails with [`HoldError::Busy`] where [`open`](Self::open) would sleep.
    #[inline(always)]
    pub fn try_open(&self, writable: bool) -> Result<KeyScope<'_>, HoldError> {
        self.begin(writable, false)
    }

    /// Opens the pages only if they have a key, which takes no lock and no system call.
    #[inline(always)]
    pub fn open_if_keyed(&self, writable: bool) -> Option<KeyScope<'_>> {
        Some(self.opened(self.0.hold()?, writable))
    }

    /// `None` if this thread has no scope. Otherwise, true if one of its scopes writes.
    pub fn opened_here(&self) -> Option<bool> {
        self.held_here().map(|key| scopes(key, true) > 0)
    }

    /// True if the pages have a key. Another thread can change that at any time.
    pub fn has_key(&self) -> bool {
        self.0.key().is_some()
    }

    /// See [`KeyOwner::set_pinned`].
    pub fn set_pinned(&self, pinned: bool) -> bool {
        self.0.set_pinned(pinned)
    }

    /// See [`KeyOwner::evict`].
    pub fn evict(&self) -> bool {
        self.0.evict()
    }

    /// The key, if this thread has a scope on it. A held key cannot change owners, so there is no
    /// race.
    fn held_here(&self) -> Option<Key> {
        self.0.key().filter(|&key| count(key) > 0)
    }

    #[inline(always)]
    fn begin(&self, writable: bool, may_sleep: bool) -> Result<KeyScope<'_>, HoldError> {
        let key = match self.0.hold() {
            Some(key) => key,
            None => acquire_key(self.0.clone(), may_sleep)?,
        };
        Ok(self.opened(key, writable))
    }

    #[inline(always)]
    fn opened(&self, key: Key, writable: bool) -> KeyScope<'_> {
        note_new_threads();
        change(key, writable, 1);
        KeyScope { owner: &*self.0, key, writable, on_this_thread: PhantomData }
    }
}

impl<P: Keyed> Drop for ScopedPages<P> {
    fn drop(&mut self) {
        if self.0.is_pinned() {
            self.0.set_pinned(false);
        }
        // If this fails, the key's entry keeps the pages alive until a later eviction succeeds.
        self.0.evict();
    }
}

impl Hash for KeyScope<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (std::ptr::from_ref(self.owner), self.key, self.writable).hash(hasher);
    }
}

impl Drop for KeyScope<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        note_new_threads();
        change(self.key, self.writable, -1);
        self.owner.release();
        table::retire_if_inherited(self.key);
        table::wake();
    }
}

/// Starts a thread that first drops the rights from this thread's scopes, and so inherits no key.
pub fn spawn_outside_scopes<R: Send + 'static>(
    builder: Builder,
    body: impl FnOnce() -> R + Send + 'static,
) -> io::Result<JoinHandle<R>> {
    let held: Vec<_> = (1..16).map(Key).filter(|&key| count(key) > 0).collect();
    note_new_threads();
    let thread = builder.spawn(move || {
        held.into_iter().for_each(close_inherited);
        body()
    });
    inherit::has_started_thread();
    thread
}

/// Leaves this thread no rights under `key` but those of its own scopes.
pub(super) fn close_inherited(key: Key) {
    change(key, false, 0);
}

/// Marks this thread's open keys as inherited if it has started a thread since the last call, and
/// returns true if so. Called before each change to the thread's scopes.
#[inline(always)]
pub(super) fn note_new_threads() -> bool {
    #[cold]
    fn note_open_keys() {
        let is_open =
            |&key: &Key| rights(key, scopes(key, false), scopes(key, true)) != key.at_rest();
        (1..16).map(Key).filter(is_open).for_each(table::note_inherited);
    }
    let has_started = inherit::has_started_thread();
    if has_started {
        note_open_keys();
    }
    has_started
}

/// The number of this thread's scopes under `key`.
pub(super) fn count(key: Key) -> u32 {
    (scopes(key, false) + scopes(key, true)) as u32
}

#[cold]
fn acquire_key(owner: Arc<KeyOwner>, may_sleep: bool) -> Result<Key, HoldError> {
    let held = (1..16).map(Key).filter(|&key| count(key) > 0).fold(0, |all, key| all | key.bits());
    table::hold_for_scope(&owner, held, may_sleep)
}

#[inline(always)]
fn scopes(key: Key, writable: bool) -> u64 {
    SCOPES.with(|all| all[key.0 as usize % 16][usize::from(writable)].get())
}

/// What a thread with so many scopes may do under `key`.
#[inline(always)]
fn rights(key: Key, reading: u64, writing: u64) -> ProtFlags {
    match (reading, writing) {
        (0, 0) => key.at_rest(),
        (_, 0) => ProtFlags::READ,
        _ => ProtFlags::WRITE,
    }
}

/// Adds `by` to this thread's count of scopes, and sets its rights to match.
#[inline(always)]
fn change(key: Key, writable: bool, by: i64) {
    let (own, other) = SCOPES.with(|all| {
        let counts = &all[key.0 as usize % 16];
        let own = counts[usize::from(writable)].get().wrapping_add_signed(by);
        counts[usize::from(writable)].set(own);
        (own, counts[usize::from(!writable)].get())
    });
    let protection = if writable { rights(key, other, own) } else { rights(key, own, other) };
    // SAFETY: there is a key, and whatever refers to its pages borrows from one of the scopes.
    unsafe { KeyRights::current().with(key, protection).apply() };
}
