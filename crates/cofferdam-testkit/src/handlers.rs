//! Signal handlers and masks, as a C host sets them.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use libc::{sigaction, siginfo_t, sigset_t};

pub type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Returns the handler that was there.
pub fn install(signal: c_int, handler: Handler, flags: c_int, mask: sigset_t) -> usize {
    // SAFETY: zeros are a valid `sigaction`, and the tests' handlers are async-signal-safe.
    unsafe {
        let (mut new, mut old): (sigaction, sigaction) = (mem::zeroed(), mem::zeroed());
        (new.sa_sigaction, new.sa_flags, new.sa_mask) = (handler as usize, flags, mask);
        assert_eq!(sigaction(signal, &new, &mut old), 0);
        old.sa_sigaction
    }
}

pub fn no_signals() -> sigset_t {
    // SAFETY: zeros are the empty set.
    unsafe { mem::zeroed() }
}

pub fn all_signals() -> sigset_t {
    let mut set = no_signals();
    // SAFETY: the set is a local.
    unsafe { libc::sigfillset(&mut set) };
    set
}

pub fn block_all() {
    // SAFETY: the set is initialised.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals(), ptr::null_mut()) };
}

pub fn is_blocked(signal: c_int) -> bool {
    let mut set = no_signals();
    // SAFETY: the set is a local.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut set);
        libc::sigismember(&set, signal) == 1
    }
}

/// Makes this thread like one that C has started.
pub fn remove_signal_stack() {
    let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
    // SAFETY: no handler is running.
    assert_eq!(unsafe { libc::sigaltstack(&none, ptr::null_mut()) }, 0);
}

/// Uses as much stack as a profiler that unwinds into a buffer of its own.
#[inline(never)]
pub fn use_large_frame() {
    std::hint::black_box(&mut [1u8; 32 << 10]);
}

pub fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

pub fn send(thread: libc::pthread_t, signal: c_int) {
    // SAFETY: the tests signal only threads that outlive the sender.
    assert_eq!(unsafe { libc::pthread_kill(thread, signal) }, 0);
}
