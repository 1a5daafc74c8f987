//! Vaults, private domains, sealed pointers and the shadow stack. The tests of very many vaults are in `scale`.
#![allow(unsafe_code, reason = "the tests play a host with stray reads and writes")]

#[allow(dead_code, reason = "the tests of hosts use the rest")]
#[path = "../host/child.rs"]
mod child;
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "the tests of the process engine use the rest")]
#[path = "../process/observe.rs"]
mod observe;
#[path = "../common/over_read.rs"]
mod over_read;
#[allow(dead_code, reason = "the tests of hosts use the rest")]
#[path = "../host/tenant.rs"]
mod tenant;

mod adopted;
mod contents;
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
mod support;
