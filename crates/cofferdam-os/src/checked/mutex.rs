//! A lock whose contents are checked each time that it is taken.
//!
//! The lock's own word is checked too. The standard lock would take a changed one for "locked", and
//! a scope that waited for ever to close would leave its vault open.

use std::cell::UnsafeCell;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::thread::futex;

use super::{checksum, ensure};
use crate::fork::NoFork;

const FREE: u32 = 0x6b43_a9b5;
const LOCKED: u32 = 0x1c69_b3f7;
const CONTENDED: u32 = 0xd2e0_58ce;

/// In place of the sum until the first unlock, since a `const fn` cannot hash.
const NEW: u64 = 0x94d0_49bb_1331_11eb;

/// The check covers what the value's `Hash` covers.
pub struct CheckedMutex<T> {
    word: AtomicU32,
    sum: AtomicU64,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that holds the lock reaches the value.
unsafe impl<T: Send> Sync for CheckedMutex<T> {}
impl<T> std::panic::RefUnwindSafe for CheckedMutex<T> {}

pub struct CheckedGuard<'a, T: Hash> {
    mutex: &'a CheckedMutex<T>,
    /// As for the standard guard, sharing this one shares the value.
    lends: PhantomData<&'a mut T>,
    _no_fork: Option<NoFork>,
}

impl<T: Hash> CheckedMutex<T> {
    pub const fn new(value: T) -> Self {
        Self { word: AtomicU32::new(FREE), sum: AtomicU64::new(NEW), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> CheckedGuard<'_, T> {
        self.lock_with(None)
    }

    /// Forks wait for the guard, as for that of a [`fork::Mutex`](crate::fork::Mutex).
    pub(crate) fn lock_against_forks(&self) -> CheckedGuard<'_, T> {
        self.lock_with(Some(NoFork::new()))
    }

    #[inline(always)]
    fn lock_with(&self, _no_fork: Option<NoFork>) -> CheckedGuard<'_, T> {
        if self.word.compare_exchange(FREE, LOCKED, Acquire, Relaxed).is_err() {
            wait_for(&self.word);
        }
        let guard = CheckedGuard { mutex: self, lends: PhantomData, _no_fork };
        let sum = self.sum.load(Relaxed);
        ensure(sum == checksum(&*guard) || sum == NEW);
        guard
    }
}

#[cold]
fn wait_for(word: &AtomicU32) {
    const SPINS: usize = 100;
    for _ in (0..SPINS).take_while(|_| word.load(Relaxed) == LOCKED) {
        std::hint::spin_loop();
    }
    if word.compare_exchange(FREE, LOCKED, Acquire, Relaxed).is_ok() {
        return;
    }
    loop {
        match word.swap(CONTENDED, Acquire) {
            FREE => return,
            found => ensure(found == LOCKED || found == CONTENDED),
        }
        let _ = futex::wait(word, futex::Flags::PRIVATE, CONTENDED, None);
    }
}

impl<T: Hash> Deref for CheckedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T: Hash> DerefMut for CheckedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed mutably.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T: Hash> Drop for CheckedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mutex.sum.store(checksum(&**self), Relaxed);
        if self.mutex.word.swap(FREE, Release) != LOCKED {
            let _ = futex::wake(&self.mutex.word, futex::Flags::PRIVATE, 1);
        }
    }
}
