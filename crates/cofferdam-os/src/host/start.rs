//! The constructor, which runs when the process starts or loads Cofferdam, and what it records.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{mem, ptr};

/// The entry of a guest's auxiliary vector that holds the address for host calls.
pub const AT_HOST_CALL: u64 = u32::from_be_bytes(*b"host") as u64;

static BLOCKED: AtomicU64 = AtomicU64::new(0);
static IGNORES_BROKEN_PIPES: AtomicU64 = AtomicU64::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
pub(crate) static CONSTRUCTOR: extern "C" fn() = construct;

extern "C" fn construct() {
    // A guest would run the fork handlers after every rollback.
    if host_call_entry().is_some() {
        return;
    }
    // The first fork handlers to be registered take their locks last. Registering now keeps the
    // host's handlers from waiting for a thread that waits for ours.
    crate::fork::watch();

    // SAFETY: blocking the empty set changes nothing.
    BLOCKED.store(unsafe { crate::signals::change_mask(libc::SIG_BLOCK, 0) }, Relaxed);
    IGNORES_BROKEN_PIPES.store(ignored(libc::SIGPIPE), Relaxed);
}

/// Has `function` run when the process exits, or when it unloads Cofferdam.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: the function is safe to call, and the C library runs it before its file is unloaded.
    unsafe { libc::atexit(function) };
}

/// The address for host calls, if this code is running inside a domain.
pub fn host_call_entry() -> Option<usize> {
    // SAFETY: `getauxval` only reads the auxiliary vector, and gives 0 for a missing entry.
    Some(unsafe { libc::getauxval(AT_HOST_CALL) } as usize).filter(|&address| address != 0)
}

/// The signals that the process's parent has left blocked, and those that are ignored. Rust's
/// runtime ignores `SIGPIPE` by itself, which does not count.
pub fn inherited_signals() -> (u64, u64) {
    let others = (1..=64).filter(|&signal| signal != libc::SIGPIPE).map(ignored);
    (BLOCKED.load(Relaxed), others.sum::<u64>() | IGNORES_BROKEN_PIPES.load(Relaxed))
}

/// The signal's bit, if it is ignored.
fn ignored(signal: i32) -> u64 {
    // SAFETY: zeros are a valid `sigaction`, which is only read.
    let handler = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    u64::from(handler == libc::SIG_IGN) << (signal - 1)
}
