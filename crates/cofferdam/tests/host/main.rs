//! Living in someone else's process, and sharing domains among its threads and tasks.
#![allow(unsafe_code, reason = "the tests play a host that uses the C library directly")]

#[macro_use]
extern crate testkit;

mod allocators;
mod crashes;
mod daemons;
mod exit;
mod fork;
mod limits;
mod mappings;
mod pool;
mod pool_jobs;
mod pool_state;
mod privileges;
mod signals;
mod soak;
mod tasks;
mod working_set;

use testkit::harness::main;
