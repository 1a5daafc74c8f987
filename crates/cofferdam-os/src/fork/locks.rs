//! The standard library's locks, made so that a fork waits for their holders.
//!
//! A child has only the thread that forked, and would wait for ever for a lock that another held.

use std::ops::{Deref, DerefMut};
use std::sync::{self, PoisonError};

use super::NoFork;

/// A mutex that a fork waits for. Hold it briefly, and never while running a guest or user code.
#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

pub struct Guard<'a, T> {
    value: sync::MutexGuard<'a, T>,
    _no_fork: NoFork,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    /// Nested guards must be dropped in reverse order, since only the outermost holds off forks.
    pub fn lock(&self) -> Guard<'_, T> {
        let _no_fork = NoFork::new();
        Guard { value: self.lock_while_forking(), _no_fork }
    }

    /// Never waits, since a signal handler may have interrupted the lock's holder.
    pub fn try_lock_in_handler(&self) -> Option<sync::MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    /// For fork handlers, which may keep the guard across the fork.
    pub fn lock_while_forking(&self) -> sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// A cell that is written once, and that no child of `fork` inherits half written.
#[derive(Debug)]
pub struct OnceLock<T>(sync::OnceLock<T>);

impl<T> OnceLock<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self(sync::OnceLock::new())
    }

    /// The value, if it has been written.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.0.get()
    }

    /// The value, made by `make` if there is none. Forks wait for `make`, so keep it brief.
    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| self.init(make))
    }

    #[cold]
    fn init(&self, make: impl FnOnce() -> T) -> &T {
        let _no_fork = NoFork::new();
        self.0.get_or_init(make)
    }
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// A value that is made at its first use, in a [`OnceLock`].
pub struct LazyLock<T> {
    value: OnceLock<T>,
    make: fn() -> T,
}

impl<T> LazyLock<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { value: OnceLock::new(), make }
    }
}

impl<T> Deref for LazyLock<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.get_or_init(self.make)
    }
}
