//! What only the keys engine has. On a CPU without keys, `scripts/test` runs these in an emulator.
#![allow(unsafe_code, reason = "the tests play a host that uses the C library directly")]

#[macro_use]
extern crate testkit;

#[cfg(target_arch = "x86_64")]
mod hardening;
#[cfg(target_arch = "x86_64")]
mod hosts;
#[cfg(target_arch = "x86_64")]
mod loading;
#[cfg(target_arch = "x86_64")]
mod memory;
#[cfg(target_arch = "x86_64")]
mod sharing;
#[cfg(target_arch = "x86_64")]
mod support;

use testkit::harness::main;
