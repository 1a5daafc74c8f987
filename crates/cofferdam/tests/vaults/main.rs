//! Vaults, private domains, sealed pointers and the shadow stack. The tests of very many vaults are in `scale`.
#![allow(unsafe_code, reason = "the tests play a host with stray reads and writes")]

#[macro_use]
extern crate testkit;

mod adopted;
mod contents;
mod execute_only;
mod faults;
mod fork;
mod grants;
mod heirs;
mod locking;
mod private;
mod private_pages;
mod proof;
mod scopes;
mod sealed;
mod shadow_stack;
mod stacks;

use testkit::harness::main;
