//! A fair lock around one domain, which the domain's own callbacks can enter again.
//!
//! The holder hands the lock straight to the thread that has waited longest. While the holder's guest
//! runs, it may call back, and the callback lends the domain to nested guards on the same thread. The
//! GIL orders all of this, so the atomics need not.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::Duration;

use cofferdam::Domain;
use pyo3::prelude::*;

use super::thread_id;
use crate::error::{Failure, unsupported};
use crate::lock;

const NOBODY: usize = 0;
/// The holder was left behind by a fork, and the domain's state is unknown.
const LOST: usize = 1;

/// How often a thread that waits looks for Ctrl-C.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct DomainLock<S> {
    domain: UnsafeCell<Domain>,
    state: UnsafeCell<S>,
    holder: AtomicUsize,
    /// True while the holder is in [`DomainGuard::run`], and so has not borrowed the state.
    is_running: AtomicBool,
    /// The domain, while the holder is in a callback and has no guard within it.
    lent: AtomicPtr<Domain>,
    queue: Mutex<VecDeque<(usize, Thread)>>,
    has_queue: AtomicBool,
}

// SAFETY: the cells are reached only through a `DomainGuard`, and at most one of those is usable.
unsafe impl<S: Send> Sync for DomainLock<S> {}

pub struct DomainGuard<'a, S> {
    lock: &'a DomainLock<S>,
    domain: NonNull<Domain>,
    is_nested: bool,
}

impl<S> DomainLock<S> {
    pub fn new(domain: Domain, state: S) -> Self {
        let (holder, is_running, lent, queue, has_queue) = Default::default();
        let (domain, state) = (UnsafeCell::new(domain), UnsafeCell::new(state));
        Self { domain, state, holder, is_running, lent, queue, has_queue }
    }

    /// Waits for the lock. If a fork has lost the domain, `replace` makes another.
    #[inline]
    pub fn acquire(
        &self,
        py: Python<'_>,
        replace: impl FnOnce() -> cofferdam::Result<(Domain, S)>,
    ) -> Result<DomainGuard<'_, S>, Failure> {
        let me = thread_id();
        match self.holder.load(Relaxed) {
            NOBODY => self.holder.store(me, Relaxed),
            LOST => {
                let (domain, state) = replace()?;
                // SAFETY: whoever was using the old ones is not in this process. They are leaked.
                unsafe { (self.domain.get().write(domain), self.state.get().write(state)) };
                self.holder.store(me, Relaxed);
            }
            holder if holder == me => return self.acquire_nested(),
            _ => self.wait(py, me)?,
        }
        let domain = NonNull::new(self.domain.get()).expect("it is a field");
        Ok(DomainGuard { lock: self, domain, is_nested: false })
    }

    fn acquire_nested(&self) -> Result<DomainGuard<'_, S>, Failure> {
        let domain = NonNull::new(self.lent.load(Relaxed)).ok_or_else(|| {
            unsupported(
                "this thread is in the middle of a call to the library, so a signal handler cannot \
                 use it: set a flag, or load a second CDLL",
            )
        })?;
        self.lent.store(ptr::null_mut(), Relaxed);
        Ok(DomainGuard { lock: self, domain, is_nested: true })
    }

    #[cold]
    fn wait(&self, py: Python<'_>, me: usize) -> PyResult<()> {
        while self.holder.load(Relaxed) != me {
            lock(&self.queue).push_back((me, thread::current()));
            self.has_queue.store(true, Relaxed);
            py.detach(|| thread::park_timeout(PATIENCE));
            if self.holder.load(Relaxed) == me {
                break;
            }
            // A signal handler may use the library too, so it must not find this thread queued.
            lock(&self.queue).retain(|(thread, _)| *thread != me);
            py.check_signals()?;
            if self.holder.load(Relaxed) == NOBODY {
                self.holder.store(me, Relaxed);
            }
        }
        Ok(())
    }

    #[cold]
    fn hand_on(&self) {
        let mut queue = lock(&self.queue);
        if let Some((next, thread)) = queue.pop_front() {
            self.holder.store(next, Relaxed);
            thread.unpark();
        }
        self.has_queue.store(!queue.is_empty(), Relaxed);
    }

    /// Runs a callback's `body`, in which guards get `domain`. `None`, unless the guest has called
    /// back from within [`DomainGuard::run`].
    pub fn lend<R>(&self, domain: &mut Domain, body: impl FnOnce() -> R) -> Option<R> {
        struct TakeBack<'a, S>(&'a DomainLock<S>);
        impl<S> Drop for TakeBack<'_, S> {
            fn drop(&mut self) {
                self.0.lent.store(ptr::null_mut(), Relaxed);
                self.0.is_running.store(true, Relaxed);
            }
        }
        if self.holder.load(Relaxed) != thread_id() || !self.is_running.load(Relaxed) {
            return None;
        }
        self.is_running.store(false, Relaxed);
        self.lent.store(domain, Relaxed);
        let _take_back = TakeBack(self);
        Some(body())
    }

    /// Runs `body` unless the domain is in use, and never releases the lock.
    pub fn acquire_for_good(&self, body: impl FnOnce(&mut Domain)) {
        if self.holder.compare_exchange(NOBODY, thread_id(), Acquire, Relaxed).is_ok() {
            // SAFETY: this thread is the holder, and has no guard.
            body(unsafe { &mut *self.domain.get() });
        }
    }

    /// Drops the claims of the threads that a fork has left behind.
    pub fn forget_other_threads(&self) {
        lock(&self.queue).clear();
        if ![NOBODY, thread_id()].contains(&self.holder.load(Relaxed)) {
            self.holder.store(LOST, Relaxed);
            self.is_running.store(false, Relaxed);
            self.lent.store(ptr::null_mut(), Relaxed);
        }
    }
}

impl<S> DomainGuard<'_, S> {
    /// True within a callback.
    pub fn is_nested(&self) -> bool {
        self.is_nested
    }

    #[inline]
    pub fn parts(&mut self) -> (&mut Domain, &mut S) {
        // SAFETY: any other guard is further up this thread's stack, in `run`, and its domain is
        // lent.
        unsafe { (self.domain.as_mut(), &mut *self.lock.state.get()) }
    }

    /// Runs `body` without the GIL, and lets the guest call back meanwhile.
    #[inline]
    pub fn run<R: Send>(
        &mut self,
        py: Python<'_>,
        body: impl FnOnce(&mut Domain) -> R + Send,
    ) -> R {
        // SAFETY: as above.
        let domain = unsafe { self.domain.as_mut() };
        self.lock.is_running.store(true, Relaxed);
        let result = py.detach(|| body(domain));
        self.lock.is_running.store(false, Relaxed);
        result
    }
}

impl<S> Drop for DomainGuard<'_, S> {
    #[inline]
    fn drop(&mut self) {
        self.lock.is_running.store(false, Relaxed);
        if self.is_nested {
            return self.lock.lent.store(self.domain.as_ptr(), Relaxed);
        }
        self.lock.holder.store(NOBODY, Relaxed);
        if self.lock.has_queue.load(Relaxed) {
            self.lock.hand_on();
        }
    }
}
