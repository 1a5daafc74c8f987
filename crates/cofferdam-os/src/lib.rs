//! The bottom layer of [Cofferdam](https://docs.rs/cofferdam): its errors, and its use of Linux and
//! the CPU. Use that crate instead: this one may change in any release.
//!
//! Engines and vaults join the signal handler and the fork handlers through [`hooks`].
#![allow(unsafe_code, reason = "this crate wraps the system in sound interfaces")]
#![allow(missing_docs, reason = "it is internal")]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Cofferdam runs on Linux, on x86-64 and aarch64");

#[cfg(target_arch = "x86_64")]
pub mod copy;
#[cfg(target_arch = "x86_64")]
pub mod cpu;
mod deferred;
pub mod descriptor;
pub mod environment;
#[forbid(unsafe_code)]
pub mod error;
pub mod fork;
pub mod futex;
pub mod hooks;
pub mod io;
pub mod linker;
pub mod loaded;
pub mod locked;
pub mod pages;
pub mod pkey;
pub mod scrub;
pub mod sealed;
pub mod shared;
mod shared_copy;
pub mod signal_check;
pub mod signals;
pub mod socket;
pub mod start;
pub mod terminal;
pub mod thread;
pub mod timer;

pub use error::{Error, ErrorKind, Frame, Refusal, Result};

/// What a domain may do with a Region, or what a thread may do with a vault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing: any access is a fault.
    None,
    /// Read it.
    Read,
    /// Read it and write it.
    ReadWrite,
}
