//! The memory behind vaults, and all of this crate's unsafe code.
//!
//! A vault keeps one address for life. Only a bounded set of secret vaults has pages there, since
//! each costs mappings and locked memory. The rest are *parked*, as ciphertext on the heap.
//!
//! ```text
//!    guard │ slack ┊ bytes │ guard         resident: locked pages
//!              ▲       │
//!       opened │       ▼ idle, and another needs pages
//!    guard │    nothing    │ guard         parked: nonce, tag and ciphertext
//! ```
//!
//! | Technique | Its pages when closed | When open |
//! |---|---|---|
//! | keys | under its key, or else as for pages | the thread has rights under the key |
//! | pages | inaccessible, or read-only if it is not secret | `mprotect` has opened them |
//! | cipher | zeros, or the bytes with a tag if it is not secret | decrypted, or checked |
//!
//! Whatever decides which pages open, or when they close, is a [`cofferdam_os::checked`] record.
//!
//! Locks are taken in this order: the resident set, the key table, a vault's pages, the keyring.
#![allow(unsafe_code)]

mod area;
mod backing;
mod contents;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod cpu;
mod fork;
mod keyring;
mod nonce;
mod pages;
mod raw_scope;
mod registry;
mod resident;
mod scrub;
mod seals;
mod stack;
mod state;
mod unsafe_api;

use std::hash::{Hash, Hasher};

use cofferdam_os::pages::WRITABLE;
use rustix::io::Errno;

pub(crate) use self::contents::Contents;
pub(crate) use self::seals::{Ticket, is_genuine};
pub(crate) use self::stack::Stack;
pub(crate) use self::state::Handle;
use crate::Technique;

/// The options of one vault, checked and resolved.
#[derive(Clone, Debug)]
pub(crate) struct VaultConfig {
    /// The vault's name, quoted and escaped.
    pub label: Box<str>,
    /// Never `Auto`.
    pub technique: Technique,
    /// A scope that finds no protection key free opens the pages to every thread.
    pub may_fall_back: bool,
    pub is_secret: bool,
    pub must_lock: bool,
    /// The key that an execute-only vault is under while it is closed.
    pub code_key: Option<cofferdam_os::pkey::Key>,
}

/// All but the label, in few words, since each scope checks them.
impl Hash for VaultConfig {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { technique, may_fall_back, is_secret, must_lock, code_key, label: _ } = *self;
        let flags = [technique as u8, may_fall_back.into(), is_secret.into(), must_lock.into()];
        (u32::from_ne_bytes(flags), code_key).hash(hasher);
    }
}

/// Why a vault was not made or opened.
#[derive(Clone, Copy, Debug)]
pub(crate) enum VaultError {
    /// Every protection key is in use.
    NoKey,
    /// New threads may have inherited every protection key that is not in use.
    KeysInherited,
    CannotLock(Errno),
    Tampered,
    /// The memory to adopt belongs to another vault.
    Overlaps,
    /// A scope would write to memory that was adopted as read-only.
    ReadOnly,
    System(Errno),
}

impl From<Errno> for VaultError {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

impl From<std::io::Error> for VaultError {
    fn from(cause: std::io::Error) -> Self {
        Self::System(Errno::from_io_error(&cause).unwrap_or(Errno::IO))
    }
}

/// Adds our signal, fork and reclaim hooks. Called before any vault or keyring is made.
fn add_hooks() {
    use cofferdam_os::fork::ForkHook;
    static FORK: ForkHook = ForkHook {
        before: fork::before_fork,
        after: fork::after_fork,
        in_child: fork::reinit_in_child,
    };
    static FATAL: fn(usize) -> bool = registry::report_fault;
    static RECLAIM: fn() -> bool = resident::yield_locked_memory;
    cofferdam_os::fork::add_hook(&FORK);
    // SAFETY: `report_fault` only tries a lock, sleeps and writes, and changes no context.
    unsafe {
        cofferdam_os::signals::FATAL_ADDRESSES.add(&FATAL);
        cofferdam_os::locked::RECLAIMERS.add(&RECLAIM);
    }
}

/// Writes one line to standard error. It is async-signal-safe.
fn print_message(parts: [&str; 2]) {
    let line = ["cofferdam: the vault ", parts[0], parts[1], "\n"];
    let line = line.map(|part| std::io::IoSlice::new(part.as_bytes()));
    // SAFETY: an `IoSlice` is an `iovec`.
    unsafe { libc::writev(libc::STDERR_FILENO, line.as_ptr().cast(), line.len() as i32) };
}
