//! The engines, loader and monitor of [Cofferdam](https://docs.rs/cofferdam). Use that crate instead:
//! this one may change in any release.
//!
//! ```text
//! monitor → loader → engine → memory → report → elf → policy → disk → arch
//! ```
#![allow(missing_docs, reason = "it is internal")]
#![cfg_attr(
    not(all(translate, keys, process)),
    allow(dead_code, unused_imports, reason = "some parts serve only an engine that is not built")
)]

pub mod arch;
pub mod disk;
pub mod elf;
pub mod engine;
#[cfg(all(any(test, fuzzing), translate))]
pub mod fuzz;
pub mod loader;
pub mod memory;
pub mod monitor;
pub mod policy;
pub mod report;

use cofferdam_os::{Error, ErrorKind, Refusal, Result};

pub use policy::{Engine, Needs, OverBudget, Policy, Recorder};
