//! Guests that try to get out, or to use the host up. Each test ends by checking the host.
#![allow(unsafe_code, reason = "it reads the host's own state")]

#[macro_use]
extern crate testkit;

#[cfg(target_arch = "x86_64")]
mod failures;
#[cfg(target_arch = "x86_64")]
mod greed;
#[cfg(target_arch = "x86_64")]
mod instructions;
#[cfg(target_arch = "x86_64")]
mod races;
#[cfg(target_arch = "x86_64")]
mod system_calls;
#[cfg(target_arch = "x86_64")]
mod witness;

use testkit::harness::main;
