//! The bottom layer of [Cofferdam](https://docs.rs/cofferdam): its errors, and its use of Linux and
//! the CPU. Use that crate instead: this one may change in any release.
//!
//! | Job | Modules |
//! |---|---|
//! | errors | [`error`] |
//! | memory | [`pages`], [`blocks`], [`shared`], [`sealed`], [`locked`], [`pkey`], [`checked`], [`scrub`] |
//! | files and sockets | [`descriptor`], [`io`] |
//! | living in a host | [`signals`], [`fork`], [`thread`], [`lane`], [`host`], `cpu` |
//!
//! Engines and vaults join the signal handler and the fork handlers through [`hooks`].
#![allow(unsafe_code, reason = "this crate wraps the system in sound interfaces")]
#![allow(missing_docs, reason = "it is internal")]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Cofferdam runs on Linux, on x86-64 and aarch64");

#[forbid(unsafe_code)]
pub mod blocks;
pub mod checked;
#[cfg(target_arch = "x86_64")]
pub mod cpu;
pub mod descriptor;
#[forbid(unsafe_code)]
pub mod error;
pub mod fork;
pub mod hooks;
pub mod host;
pub mod io;
pub mod lane;
pub mod locked;
pub mod pagemap;
pub mod pages;
pub mod pkey;
pub mod scrub;
pub mod sealed;
pub mod shared;
pub mod signals;
pub mod thread;

pub use error::{Error, ErrorKind, Frame, Refusal, Result};

/// What a domain may do with a Region, or what a thread may do with a vault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No access: a read or a write faults.
    None,
    /// Reading only.
    Read,
    /// Reading and writing.
    ReadWrite,
}
