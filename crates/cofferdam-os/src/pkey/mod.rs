//! Sharing the CPU's 15 protection keys among any number of domains, Regions and vaults.
//!
//! Each of those is a [`KeyOwner`]: pages that have one key, or none. An owner that needs a key
//! takes the least recently used one that is not *held*.
//!
//! | Held by | For as long as | With every key in use |
//! |---|---|---|
//! | a call | the guest runs: not during a callback or a system call | sleeps in a queue |
//! | a scope | the host keeps a [`KeyScope`] | sleeps, unless that could deadlock |
//! | a pin | the owner is pinned | is refused |
//!
//! A key is closed in every thread that does not hold it, so passing it on changes no thread's
//! rights. The exception is a key that a new thread may have inherited: see `inherit`. Keys come
//! from the kernel one at a time, as they are needed, and are never given back.
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, unused_imports, reason = "part of it is for the keys engine")
)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "absent.rs")]
mod cpu;
mod inherit;
mod owner;
mod pool;
mod rights;
mod scope;
mod table;

#[cfg(target_arch = "x86_64")]
pub use self::cpu::XSAVE_COMPONENT;
pub use self::cpu::check;
pub(crate) use self::cpu::let_read;
pub use self::inherit::sees_new_threads;
pub use self::owner::{KeyKind, KeyOwner, Keyed};
pub use self::rights::{Key, KeyRights, RightsGuard};
pub use self::scope::{KeyScope, ScopedPages, spawn_outside_scopes};
pub(crate) use self::table::after_fork_in_child;
pub use self::table::{FOR_CALLS, HoldError, hold, release, set_aside};
