//! What Cofferdam's tests and benchmarks share. They depend on it under the name `testkit`.
//!
//! A test that cannot run everywhere starts with a function of [`needs`]. Its program must use the
//! [`harness`], which reports a skipped test as ignored.
#![allow(unsafe_code, reason = "tests play a host that uses the C library directly")]
#![allow(missing_docs, clippy::new_without_default, reason = "only this workspace uses the crate")]

pub mod child;
mod commands;
mod guests;
pub mod handlers;
pub mod harness;
pub mod input;
pub mod library;
pub mod needs;
pub mod observe;
pub mod over_read;
pub mod pictures;
pub mod seccomp;
pub mod tenant;
pub mod vaults;

pub use cofferdam_testkit_macros::test;
pub use commands::{repository, rustc, samples, succeed};
pub use guests::{
    clone_of, compile, engine, fails, guest_library, guest_source, in_slot, open, policy,
};
