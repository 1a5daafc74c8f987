//! Opening an owner's pages to the host's own code, on one thread.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use rustix::mm::ProtFlags;

use super::{HoldError, Key, KeyKind, KeyOwner, KeyRights, Keyed, inherit, table};

thread_local! {
    /// For each key, this thread's scopes that write, above those that only read. It is one word,
    /// since a load stalls after a narrower store.
    static SCOPES: [Cell<u64>; 16] = const { [const { Cell::new(0) }; 16] };
}

const ONE_WRITING: u64 = 1 << 32;

/// Owns an owner that is opened in scopes.
#[derive(Debug)]
pub struct ScopedPages<P: Keyed>(Arc<KeyOwner<P>>);

/// One scope. Scopes nest, and can end in any order.
pub struct KeyScope<'a> {
    owner: &'a KeyOwner<dyn Keyed>,
    key: Key,
    writable: bool,
    on_this_thread: PhantomData<*mut ()>,
}

impl<P: Keyed> ScopedPages<P> {
    /// Takes pages that are as `rekey(None)` leaves them.
    pub fn new(pages: P, kind: KeyKind) -> Self {
        Self(KeyOwner::new(pages, kind))
    }

    #[inline(always)]
    pub fn pages(&self) -> &P {
        &self.0.pages
    }

    /// Sleeps while every key is held, unless that could be for ever or no scope gets one for two seconds.
    #[inline(always)]
    pub fn open(&self, writable: bool) -> Result<KeyScope<'_>, HoldError> {
        self.begin(writable, true)
    }

    /// Fails with [`HoldError::Busy`] where [`open`](Self::open) would sleep.
    #[inline(always)]
    pub fn try_open(&self, writable: bool) -> Result<KeyScope<'_>, HoldError> {
        self.begin(writable, false)
    }

    /// Opens it only if it has a key. That takes no lock, and moves no page.
    #[inline(always)]
    pub fn open_if_keyed(&self, writable: bool) -> Option<KeyScope<'_>> {
        Some(self.opened(self.0.hold()?, writable))
    }

    /// Whether this thread may write, if it has a scope.
    pub fn opened_here(&self) -> Option<bool> {
        self.held_here().map(|key| scopes(key) >= ONE_WRITING)
    }

    /// It may be out of date at once.
    pub fn has_key(&self) -> bool {
        self.0.key().is_some()
    }

    /// Says whether it keeps its key, or the next that it gets. `false` if too few would be left.
    pub fn set_pinned(&self, pinned: bool) -> bool {
        self.0.set_pinned(pinned)
    }

    /// Gives up its key now. `false` if it is open, or its pages could not be moved.
    pub fn evict(&self) -> bool {
        self.0.evict()
    }

    /// A key that this thread holds cannot pass to another owner, so there is no race.
    fn held_here(&self) -> Option<Key> {
        self.0.key().filter(|&key| count(key) > 0)
    }

    #[inline(always)]
    fn begin(&self, writable: bool, may_sleep: bool) -> Result<KeyScope<'_>, HoldError> {
        let key = match self.0.hold() {
            Some(key) => key,
            None => take_over(self.0.clone(), may_sleep)?,
        };
        Ok(self.opened(key, writable))
    }

    #[inline(always)]
    fn opened(&self, key: Key, writable: bool) -> KeyScope<'_> {
        notice_heirs();
        change(key, writable, 1);
        KeyScope { owner: &*self.0, key, writable, on_this_thread: PhantomData }
    }
}

impl<P: Keyed> Drop for ScopedPages<P> {
    fn drop(&mut self) {
        if self.0.is_pinned() {
            self.0.set_pinned(false);
        }
        // If this fails, the entry keeps the pages until it can be rid of them.
        self.0.evict();
    }
}

impl Drop for KeyScope<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        notice_heirs();
        change(self.key, self.writable, -1);
        self.owner.release();
        table::retire_if_inherited(self.key);
        table::wake();
    }
}

/// Starts a thread that closes this one's scopes before all else, and so is no heir.
pub fn spawn_outside_scopes<R: Send + 'static>(
    body: impl FnOnce() -> R + Send + 'static,
) -> io::Result<JoinHandle<R>> {
    let held: Vec<_> = (1..16).map(Key).filter(|&key| count(key) > 0).collect();
    notice_heirs();
    let thread = Builder::new().spawn(move || {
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

/// Comes before each change to this thread's scopes. Says whether it has started a thread since.
#[inline(always)]
pub(super) fn notice_heirs() -> bool {
    #[cold]
    fn note_open_keys() {
        let least = |key: Key| if key.at_rest().is_empty() { 1 } else { ONE_WRITING };
        (1..16).map(Key).filter(|&key| scopes(key) >= least(key)).for_each(table::note_inherited);
    }
    let has_started = inherit::has_started_thread();
    if has_started {
        note_open_keys();
    }
    has_started
}

/// This thread's scopes under `key`.
pub(super) fn count(key: Key) -> u32 {
    (scopes(key) / ONE_WRITING + scopes(key) % ONE_WRITING) as u32
}

#[cold]
fn take_over(owner: Arc<KeyOwner>, may_sleep: bool) -> Result<Key, HoldError> {
    let held = (1..16).map(Key).filter(|&key| count(key) > 0).fold(0, |all, key| all | key.bits());
    table::hold_for_scope(&owner, held, may_sleep)
}

fn scopes(key: Key) -> u64 {
    SCOPES.with(|all| all[key.0 as usize % 16].get())
}

#[inline(always)]
fn change(key: Key, writable: bool, by: i64) {
    let counts = SCOPES.with(|all| {
        let cell = &all[key.0 as usize % 16];
        let step = if writable { by * ONE_WRITING as i64 } else { by };
        cell.set(cell.get().wrapping_add_signed(step));
        cell.get()
    });
    let protection = match counts {
        0 => key.at_rest(),
        1..ONE_WRITING => ProtFlags::READ,
        _ => ProtFlags::WRITE,
    };
    // SAFETY: there is a key, and whatever refers to its pages borrows from one of the scopes.
    unsafe { KeyRights::current().with(key, protection).apply() };
}
