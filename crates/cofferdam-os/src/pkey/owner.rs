//! Pages that share one key, which they can lose and get back.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::io::Result;

use super::Key;
use crate::checked::{Checked, CheckedWord};

const KEY_SHIFT: u32 = 28;
const HOLDS: u64 = (1 << KEY_SHIFT) - 1;

/// Counts the times that any owner has been given a key.
static ASSIGNMENTS: AtomicU32 = AtomicU32::new(0);

/// The pages of a [`KeyOwner`].
pub trait Keyed: Send + Sync + 'static {
    /// Puts all of the pages under `key`. With `None` they have lost their key, and must no longer
    /// be reachable through it.
    ///
    /// Runs on any thread, under the key table's lock, so it must not ask for a key.
    fn rekey(&self, key: Option<Key>) -> Result<()>;
}

/// What a thread that does not hold an owner's key may do under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyKind {
    /// No access.
    Secret,
    /// Reading. Such a key is never secret again, so there are only a few.
    Readable,
}

/// Pages that compete for a key: a domain's slot, a Region or a vault.
#[derive(Debug)]
pub struct KeyOwner<P: ?Sized = dyn Keyed> {
    /// The key's number in the top four bits, and the count of holds below. Zero with no key.
    state: CheckedWord,
    last_used: AtomicU64,
    pub(super) is_pinned: AtomicBool,
    pub(super) kind: Checked<KeyKind>,
    pub pages: P,
}

impl<P: Keyed> KeyOwner<P> {
    /// An owner with no key. `pages` must be as `rekey(None)` leaves them.
    pub fn new(pages: P, kind: KeyKind) -> Arc<Self> {
        let (state, last_used, is_pinned) = Default::default();
        Arc::new(Self { state, last_used, is_pinned, kind: Checked::new(kind), pages })
    }
}

impl<P: Keyed + ?Sized> KeyOwner<P> {
    /// The current key. Unless it is held, another owner can take it at any time.
    #[inline(always)]
    pub fn key(&self) -> Option<Key> {
        key_in(self.state.get())
    }

    #[inline(always)]
    pub fn is_pinned(&self) -> bool {
        self.is_pinned.load(Relaxed)
    }

    /// Holds the current key, if there is one.
    #[inline(always)]
    pub(super) fn hold(&self) -> Option<Key> {
        let add = |state: u64| (state != 0 && state & HOLDS != HOLDS).then(|| state + 1);
        let key = key_in(self.state.update(add)?);
        self.last_used.store(now(), Relaxed);
        key
    }

    #[inline(always)]
    pub(super) fn release(&self) {
        self.state.add(-1);
    }

    pub(super) fn is_held(&self) -> bool {
        self.state.get() & HOLDS != 0
    }

    pub(super) fn last_used(&self) -> u64 {
        self.last_used.load(Relaxed)
    }

    /// Moves the pages to `key`, and holds it.
    pub(super) fn take_key(&self, key: Key) -> Result<()> {
        self.pages.rekey(Some(key))?;
        ASSIGNMENTS.fetch_add(1, Relaxed);
        self.last_used.store(now(), Relaxed);
        self.state.set(u64::from(key.0) << KEY_SHIFT | 1);
        Ok(())
    }

    /// Moves the pages off their key. `false` if it is held. After an error, some pages may still
    /// have it.
    pub(super) fn give_up_key(&self) -> Result<bool> {
        match self.state.update(|state| (state & HOLDS == 0).then_some(0)) {
            Some(_) => self.pages.rekey(None).and(Ok(true)),
            None => Ok(false),
        }
    }

    /// For a forked child, which has only one of the threads that held the key.
    pub(super) fn set_holds(&self, holds: u32) {
        self.state.set(self.state.get() & !HOLDS | u64::from(holds));
    }
}

#[inline(always)]
fn key_in(state: u64) -> Option<Key> {
    (state != 0).then_some(Key(state as u32 >> KEY_SHIFT))
}

/// A timestamp for eviction. It orders one thread's uses exactly, and different threads' only by
/// the assignments between them: a shared clock would have every call write one cache line.
#[inline(always)]
fn now() -> u64 {
    thread_local!(static USES: Cell<u32> = const { Cell::new(0) });
    USES.set(USES.get().wrapping_add(1));
    u64::from(ASSIGNMENTS.load(Relaxed)) << 32 | u64::from(USES.get())
}
