//! The fork handlers, a count of forks, and locks that a child never inherits held.

mod locks;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use self::locks::{Guard, LazyLock, Mutex, OnceLock};
use crate::hooks::Hooks;

/// A higher layer's fork handlers. Add them before making any state that needs them.
pub struct ForkHook {
    /// Runs while no other thread holds a [`Mutex`].
    pub before: fn(),
    /// Runs in both processes, before other threads may lock a [`Mutex`] again.
    pub after: fn(),
    /// Runs in the child, once locks can be taken again.
    pub in_child: fn(),
}

static HOOKS: Hooks<ForkHook> = Hooks::new();

static GENERATION: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Read-locked by a thread that holds any of this module's locks, and write-locked across a fork.
static NO_FORK: RwLock<()> = RwLock::new(());

thread_local! {
    /// The write guard, during a fork. With no destructor, it works in a thread that is ending.
    static FORKING: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> = const { Cell::new(None) };
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// Adds `hook`, unless it has been added already.
pub fn add_hook(hook: &'static ForkHook) {
    // SAFETY: fork hooks are plain functions, which run outside any signal handler of ours.
    unsafe { HOOKS.add(hook) };
}

/// The number of forks between the first process and this one.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// A number that changes as each fork begins, in this process or an ancestor. If it is read under a
/// [`Mutex`], no fork is under way.
pub fn count() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// Registers the fork handlers, once. The constructor and [`Mutex::lock`] call this.
pub(crate) fn watch() {
    extern "C" fn before() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        // A crash reporter may fork from a signal handler, over a lock that its thread holds.
        if LOCKS_HELD.get() == 0 {
            let regions = crate::shared::copy_regions();
            let guard = NO_FORK.write().unwrap_or_else(PoisonError::into_inner);
            LOCKS_HELD.set(1);
            FORKS.fetch_add(1, Ordering::Relaxed);
            crate::shared::before_fork(regions);
            HOOKS.iter().for_each(|hook| (hook.before)());
            FORKING.set(Some(ManuallyDrop::new(guard)));
        }
    }
    fn after(in_child: bool) {
        if let Some(guard) = FORKING.take() {
            HOOKS.iter().for_each(|hook| (hook.after)());
            // SAFETY: `in_child` is true only in the handler of a new child, which has one thread.
            unsafe {
                crate::shared::after_fork(in_child);
                if in_child {
                    crate::pkey::after_fork_in_child();
                }
            }
            LOCKS_HELD.set(0);
            drop(ManuallyDrop::into_inner(guard));
            if in_child {
                HOOKS.iter().for_each(|hook| (hook.in_child)());
                crate::locked::relock_in_child();
            }
        }
    }
    extern "C" fn in_parent() {
        after(false);
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
        after(true);
    }
    extern "C" fn register() {
        // This keeps the linker from leaving the constructor out.
        std::hint::black_box(&crate::host::start::CONSTRUCTOR);
        // SAFETY: the handlers are plain functions, which glibc forgets if we are unloaded.
        let failure =
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(failure, 0, "out of memory");
    }
    // Unlike `std::sync::Once`, `pthread_once` starts again in a child that was forked midway.
    static ONCE: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: the word is a `pthread_once_t`, and is used for nothing else.
    unsafe { libc::pthread_once(ONCE.as_ptr(), register) };
}

/// Makes forks wait until it is dropped. Nested ones must be dropped in reverse order, since only
/// the outermost holds the lock.
///
/// `dl_iterate_phdr` and `setlocale` need one too: glibc does not reset their locks in a child.
pub(crate) struct NoFork {
    _guard: Option<RwLockReadGuard<'static, ()>>,
}

impl NoFork {
    pub(crate) fn new() -> Self {
        watch();
        // A second read lock would wait for a fork that waits for the first.
        let is_first = LOCKS_HELD.replace(LOCKS_HELD.get() + 1) == 0;
        Self { _guard: is_first.then(|| NO_FORK.read().unwrap_or_else(PoisonError::into_inner)) }
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
    }
}
