//! What only the process engine has: a child to keep in its place, and to clear away.
#![allow(unsafe_code, reason = "the tests play a host that uses the C library directly")]

#[macro_use]
extern crate testkit;

mod fallback;
mod hostile;
mod lifetime;
#[cfg(target_arch = "x86_64")]
mod reset;

use cofferdam::{Engine, Policy};
use testkit::harness::main;
use testkit::tenant;

fn policy() -> Policy {
    Policy::new().engine(Engine::Process)
}

fn load_tenant() -> tenant::Tenant {
    tenant::Tenant::open_with(tenant::library(), &policy()).unwrap()
}
