//! Cofferdam's signal handler, which claims what a guest caused and passes everything else on.
//!
//! `install` puts the handler in front of the host's, `handler` runs when a signal arrives, and
//! [`check`] notices when the host has displaced it.

pub mod check;
mod handler;
mod install;
pub mod timer;

use std::ffi::c_int;
use std::io;

use libc::{mcontext_t, sigaction, siginfo_t};

pub use self::install::{Interrupter, install, prefer_alternate_stack, put_in_front};
use crate::hooks::Hooks;

/// Handles a fault or an interrupt if an engine's guest caused it, and returns true if so.
///
/// # Safety
/// The context is this thread's, where the signal interrupted it.
pub type Claim = unsafe fn(c_int, &siginfo_t, &mut mcontext_t) -> bool;

/// A hook must be async-signal-safe, and must leave a context that the thread can safely resume.
pub static CLAIMS: Hooks<Claim> = Hooks::new();

/// Each hook returns true if a fault at the address must end the process, after printing why. A
/// hook must be async-signal-safe.
pub static FATAL_ADDRESSES: Hooks<fn(usize) -> bool> = Hooks::new();

/// The hooks of an engine that needs every signal handler to be entered through a stub.
pub struct Wrapper {
    /// The engine's own signal, which must stay unblocked like those in [`HANDLED`].
    pub signal: c_int,
    /// Puts the stub in front of an action's handler. Async-signal-safe.
    pub wrap: fn(&mut sigaction),
    /// The handler behind a stub's address. Any other address is returned unchanged.
    pub unwrap: fn(usize) -> usize,
    /// Wraps every handler that is installed.
    pub wrap_installed: fn() -> io::Result<()>,
}

/// A hook must leave each action with a valid handler.
pub static WRAPPERS: Hooks<Wrapper> = Hooks::new();

/// The signal that stops a running guest. It is ignored by default, so a stray one does no harm.
pub const INTERRUPT: c_int = libc::SIGURG;

/// The value that tells our interrupts from the host's own.
pub(crate) const INTERRUPT_TAG: usize = 0xc0ff_e2da;

/// The faults, and then [`INTERRUPT`].
pub const HANDLED: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, INTERRUPT];

/// True if the signal carries our tag.
pub fn is_tagged(info: &siginfo_t) -> bool {
    // SAFETY: `si_value` is a plain word, whichever variant the kernel filled in.
    matches!(info.si_code, libc::SI_QUEUE | libc::SI_TIMER)
        && unsafe { info.si_value() }.sival_ptr.addr() == INTERRUPT_TAG
}

/// Replaces this thread's signal mask, and returns the old one.
///
/// # Safety
/// As for [`change_mask`].
pub unsafe fn set_mask(new: u64) -> u64 {
    // SAFETY: passed on to the caller.
    unsafe { change_mask(libc::SIG_SETMASK, new) }
}

/// `sigprocmask` on the kernel's own one-word sets. Returns the old mask.
///
/// # Safety
/// The call unblocks no signal that code further up the stack needs blocked, as a handler on a
/// small stack does.
#[inline(always)]
pub unsafe fn change_mask(how: c_int, set: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets are locals, of the size that is given.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &set, &mut old, size_of::<u64>()) };
    old
}
