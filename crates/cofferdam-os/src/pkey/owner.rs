//! Pages that share one key, which they can lose and get back.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::io::Result;

use super::Key;

const KEY_SHIFT: u32 = 28;
const HOLDS: u32 = (1 << KEY_SHIFT) - 1;

/// Counts the times that an owner has been given a key.
static ASSIGNMENTS: AtomicU32 = AtomicU32::new(0);

/// An owner's pages.
pub trait Keyed: Send + Sync + 'static {
    /// Puts all of them under `key`. `None` means that they have lost theirs, and that nothing may
    /// be reached through it any more.
    ///
    /// It runs on any thread, under the lock for all keys, so it must not ask for one.
    fn rekey(&self, key: Option<Key>) -> Result<()>;
}

/// What a thread that does not hold an owner's key may do under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// Nothing.
    Secret,
    /// Read. Such keys are never secret again, so there are only a few.
    Readable,
}

#[derive(Debug)]
pub struct KeyOwner<P: ?Sized = dyn Keyed> {
    /// The key that all of its pages have, above the number of holds on it. Zero with no key.
    state: AtomicU32,
    last_used: AtomicU64,
    pub(super) is_pinned: AtomicBool,
    pub(super) kind: KeyKind,
    pub pages: P,
}

impl<P: Keyed> KeyOwner<P> {
    /// Takes pages that are as `rekey(None)` leaves them.
    pub fn new(pages: P, kind: KeyKind) -> Arc<Self> {
        let (state, last_used, is_pinned) = Default::default();
        Arc::new(Self { state, last_used, is_pinned, kind, pages })
    }
}

impl<P: Keyed + ?Sized> KeyOwner<P> {
    /// Its key, which stays its own only while it is held.
    #[inline(always)]
    pub fn key(&self) -> Option<Key> {
        key_in(self.state.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_pinned(&self) -> bool {
        self.is_pinned.load(Relaxed)
    }

    /// Holds its key, if it has one.
    #[inline(always)]
    pub(super) fn hold(&self) -> Option<Key> {
        let add = |state: u32| (state != 0 && state & HOLDS != HOLDS).then(|| state + 1);
        let key = key_in(self.state.fetch_update(SeqCst, Relaxed, add).ok()?);
        self.last_used.store(now(), Relaxed);
        key
    }

    #[inline(always)]
    pub(super) fn release(&self) {
        self.state.fetch_sub(1, SeqCst);
    }

    pub(super) fn is_held(&self) -> bool {
        self.state.load(SeqCst) & HOLDS != 0
    }

    pub(super) fn last_used(&self) -> u64 {
        self.last_used.load(Relaxed)
    }

    /// Moves its pages to `key`, and holds that.
    pub(super) fn take_key(&self, key: Key) -> Result<()> {
        self.pages.rekey(Some(key))?;
        ASSIGNMENTS.fetch_add(1, Relaxed);
        self.last_used.store(now(), Relaxed);
        self.state.store(key.0 << KEY_SHIFT | 1, SeqCst);
        Ok(())
    }

    /// `false` if the key is held. After an error, some pages may still have it.
    pub(super) fn give_up_key(&self) -> Result<bool> {
        match self.state.fetch_update(SeqCst, SeqCst, |state| (state & HOLDS == 0).then_some(0)) {
            Ok(_) => self.pages.rekey(None).and(Ok(true)),
            Err(_) => Ok(false),
        }
    }

    /// For a forked child, which has only one of the threads that held the key.
    pub(super) fn set_holds(&self, holds: u32) {
        self.state.store(self.state.load(Relaxed) & !HOLDS | holds, Relaxed);
    }
}

#[inline(always)]
fn key_in(state: u32) -> Option<Key> {
    (state != 0).then_some(Key(state >> KEY_SHIFT))
}

/// Orders uses exactly within a thread. Across threads it tells only which assignment came between,
/// since a shared clock would have every call write the same cache line.
#[inline(always)]
fn now() -> u64 {
    thread_local!(static USES: Cell<u32> = const { Cell::new(0) });
    USES.set(USES.get().wrapping_add(1));
    u64::from(ASSIGNMENTS.load(Relaxed)) << 32 | u64::from(USES.get())
}
