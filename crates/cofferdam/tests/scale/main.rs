//! More domains and vaults than the kernel has mappings for.

#[macro_use]
extern crate testkit;

#[cfg(target_arch = "x86_64")]
mod costs;
#[cfg(target_arch = "x86_64")]
mod domains;
#[cfg(target_arch = "x86_64")]
mod stray_writes;
mod vaults;

use testkit::harness::main;
