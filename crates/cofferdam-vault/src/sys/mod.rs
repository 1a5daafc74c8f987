//! Memory that is closed except inside a scope.
//!
//! A vault keeps one address for life. Only a bounded set of secret vaults has pages there, since
//! each costs mappings and locked memory. The rest are *parked*, as ciphertext on the heap.
//!
//! ```text
//!    guard │ slack ┊ bytes │ guard         resident: a frame of locked pages
//!              ▲       │
//!       opened │       ▼ idle, and another needs the room
//!    guard │    nothing    │ guard         parked: nonce, tag and ciphertext
//! ```
//!
//! | Technique | Its pages when closed | When open |
//! |---|---|---|
//! | keys | under its key, or else as for pages | the thread has rights under the key |
//! | pages | inaccessible, or read-only if it is not secret | `mprotect` has opened them |
//! | cipher | zeros, or the bytes with a tag if it is not secret | decrypted, or checked |
//!
//! Locks are taken in this order: the residents, the protection keys, a room, the keyring.
#![allow(unsafe_code)]

mod area;
mod chamber;
mod contents;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod cpu;
mod directory;
mod fork;
mod frame;
mod keyring;
mod nonce;
mod residents;
mod room;
mod scrub;
mod seals;
mod stack;
mod unchecked;
mod unscoped;

use rustix::io::Errno;
use rustix::mm::ProtFlags;

pub(crate) use self::chamber::Handle;
pub(crate) use self::contents::Contents;
pub(crate) use self::seals::{Ticket, is_genuine};
pub(crate) use self::stack::Stack;
use crate::Technique;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// What a vault is to be.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// Its name, quoted and escaped.
    pub label: Box<str>,
    /// Never `Auto`.
    pub technique: Technique,
    /// A scope that finds no protection key free opens the pages to every thread.
    pub may_fall_back: bool,
    pub is_secret: bool,
    pub must_lock: bool,
}

/// Why a vault was not made or opened.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Trouble {
    /// Every protection key is in use.
    NoKey,
    /// Those that are not in use have passed to new threads.
    KeysInherited,
    CannotLock(Errno),
    Tampered,
    /// The memory to adopt belongs to another vault.
    Overlaps,
    /// It is adopted memory that was never writable.
    ReadOnly,
    System(Errno),
}

impl From<Errno> for Trouble {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

impl From<std::io::Error> for Trouble {
    fn from(cause: std::io::Error) -> Self {
        Self::System(Errno::from_io_error(&cause).unwrap_or(Errno::IO))
    }
}

/// Joins the handlers of signals and forks. It is called before any vault or key is made.
fn add_hooks() {
    use cofferdam_os::fork::ForkHook;
    static FORK: ForkHook = ForkHook {
        before: fork::before_fork,
        after: fork::after_fork,
        in_child: fork::settle_in_child,
    };
    static FATAL: fn(usize) -> bool = directory::report_touch;
    static RECLAIM: fn() -> bool = residents::yield_locked_memory;
    cofferdam_os::fork::HOOKS.add(&FORK);
    cofferdam_os::signals::FATAL_ADDRESSES.add(&FATAL);
    cofferdam_os::locked::RECLAIMERS.add(&RECLAIM);
}

/// The outcome of a system call that is made through the C library.
fn checked(result: libc::c_long) -> Result<libc::c_long, Errno> {
    match result {
        0.. => Ok(result),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// Writes one line to standard error. It is async-signal-safe.
fn say(parts: [&str; 2]) {
    let line = ["cofferdam: the vault ", parts[0], parts[1], "\n"];
    let line = line.map(|part| std::io::IoSlice::new(part.as_bytes()));
    // SAFETY: an `IoSlice` is an `iovec`.
    unsafe { libc::writev(libc::STDERR_FILENO, line.as_ptr().cast(), line.len() as i32) };
}
