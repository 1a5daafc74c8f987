//! The operating system and the CPU. All of the crate's `unsafe` code is below this module.
#![allow(unsafe_code)]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Cofferdam runs on Linux, on x86-64 and aarch64");

pub(crate) mod cast;
#[cfg(target_arch = "x86_64")]
pub(crate) mod code;
#[cfg(target_arch = "x86_64")]
pub(crate) mod context;
#[cfg(target_arch = "x86_64")]
mod copy;
#[cfg(target_arch = "x86_64")]
pub(crate) mod cpu;
mod deferred;
pub(crate) mod descriptor;
pub(crate) mod environment;
pub(crate) mod fork;
pub(crate) mod futex;
#[cfg(target_arch = "x86_64")]
mod gate;
pub(crate) mod guest;
pub(crate) mod io;
#[cfg_attr(not(target_arch = "x86_64"), path = "absent_keys.rs")]
pub(crate) mod keys;
pub(crate) mod linker;
pub(crate) mod loaded;
pub(crate) mod locked;
mod pages;
pub(crate) mod pkey;
pub(crate) mod process;
pub(crate) mod sealed;
pub(crate) mod shared;
mod shared_copy;
pub(crate) mod signal_check;
pub(crate) mod signals;
#[cfg(target_arch = "x86_64")]
pub(crate) mod slot;
pub(crate) mod socket;
pub(crate) mod spot;
pub(crate) mod start;
pub(crate) mod terminal;
pub(crate) mod thread;
pub(crate) mod timer;
pub(crate) mod vault;

pub(crate) use pages::{LockedPages, Source};
