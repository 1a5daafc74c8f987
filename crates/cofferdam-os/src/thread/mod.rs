//! The host's threads: preparing one to run guests, and sending it signals.

mod stack;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr};

use rustix::process::getpriority_process;
use rustix::thread::{CpuSet, sched_getaffinity};

pub use self::stack::{StackPosition, stack_left};
use crate::fork;
use crate::signals::{HANDLED, INTERRUPT, INTERRUPT_TAG, WRAPPERS};

thread_local! {
    static PREPARED: Cell<bool> = const { Cell::new(false) };
    /// The fork generation, and this thread's id in it.
    static ID: Cell<(u32, i32)> = const { Cell::new((u32::MAX, 0)) };
}

/// Unblocks our signals, once: a fault whose signal is blocked kills the process.
#[inline(always)]
pub fn prepare() {
    if !PREPARED.get() {
        unblock();
    }
}

/// Unblocks our signals on this thread.
#[cold]
pub fn unblock() {
    let ours = HANDLED.into_iter().chain(WRAPPERS.iter().map(|wrapper| wrapper.signal));
    // SAFETY: the set is initialised before use.
    unsafe {
        let mut set = mem::zeroed();
        ours.for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
    // The first thread's bounds come from /proc, which a `chroot` may take away.
    stack_left();
    PREPARED.set(true);
}

/// Runs `spawn` with every signal blocked, so that a new thread takes none of the host's. A fault
/// meanwhile ends the process.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are initialised before use.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let spawned = spawn();
    // SAFETY: the set is the one that was just read.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    spawned
}

/// The priority, CPUs and scheduling policy that a thread or a child inherits from its starter.
#[derive(PartialEq)]
pub struct Scheduling(Option<i32>, Option<CpuSet>, i64);

impl Scheduling {
    pub fn of_this_thread() -> Self {
        // SAFETY: it takes only a number.
        let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) };
        Self(getpriority_process(None).ok(), sched_getaffinity(None).ok(), policy)
    }
}

/// This thread's id, without a system call.
#[inline]
pub fn id() -> i32 {
    if ID.get().0 != fork::generation() {
        ID.set((fork::generation(), rustix::thread::gettid().as_raw_nonzero().get()));
    }
    ID.get().1
}

/// Stops the guest that a thread of this process is running, or the system call that it is in.
pub fn interrupt(thread: i32) {
    send_tagged(thread, INTERRUPT);
}

/// Sends a signal with our tag, by which our handlers recognise it.
pub fn send_tagged(thread: i32, signal: i32) {
    // A `siginfo_t` for `SI_QUEUE`: number, errno, code, padding, sender, value.
    let mut info = [0usize; 16];
    info[..4].copy_from_slice(&[signal as usize, libc::SI_QUEUE as u32 as usize, 0, INTERRUPT_TAG]);
    // SAFETY: the kernel only reads the 128 bytes of `info`. Callers retry a lost signal.
    unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, signal, &info) };
}

/// Sends this thread a signal that stops the process, and returns once it has been continued.
pub fn raise(signal: i32) {
    // SAFETY: `raise` takes no pointer.
    unsafe { libc::raise(signal) };
}

/// The process's group and session. Either is 0 if its leader is in an outer namespace.
pub fn group_and_session() -> [u64; 2] {
    // SAFETY: neither call takes a pointer, or can fail for the calling process.
    unsafe { [libc::getpgid(0), libc::getsid(0)].map(|id| id as u64) }
}

/// A number above zero that no other thread of this process has, or has ever had.
#[inline(always)]
pub fn serial() -> u64 {
    thread_local!(static SERIAL: Cell<u64> = const { Cell::new(0) });
    #[cold]
    fn assign() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        SERIAL.set(NEXT.fetch_add(1, Ordering::Relaxed));
        SERIAL.get()
    }
    match SERIAL.get() {
        0 => assign(),
        serial => serial,
    }
}
