//! A domain's memory: what is mapped, what has changed since the checkpoint, and putting it back.
//!
//! This layer knows no engine. A [`MemoryManager`] keeps the table of mappings, and has an engine's
//! [`AddressSpace`] carry out each change. Each page is in one of four states.
//!
//! | State | How it got there | A rollback |
//! |---|---|---|
//! | clean | it has not been written lately | does nothing |
//! | dirty | it was written, and is in the working set | compares it, and copies it back |
//! | reprotected | an anonymous mapping was changed in place | does the same, and restores its rights |
//! | remapped | any other change of a mapping | maps the snapshot again |
//!
//! The kernel finds the dirty pages where it can: see `copy_on_write`. Elsewhere, and for code, clean
//! pages are write-protected, and the first write is a signal. Written pages that are tracked in
//! neither way count as remapped. That includes all of a private domain's, since the host has no
//! view of its snapshot to copy them from.

mod access;
mod address_space;
mod bounce;
mod commit;
mod copy_on_write;
mod execute_only;
mod in_place;
pub mod installed;
mod ledger;
mod manager;
#[cfg(translate)]
mod parked;
mod ranges;
mod reclaim;
mod revert;
mod rollback;
mod sealed_file;
mod snapshot;
mod splits;
mod sys;
mod table;
mod transplant;
mod watch;
mod working_set;

pub use access::{BadAddress, GuestMemory};
pub(crate) use address_space::differs_by_copying;
pub use address_space::{AddressSpace, HostSlot, MappedIn};
pub(crate) use bounce::Bounce;
pub(crate) use manager::cannot_lock;
pub use manager::{Denied, MemoryManager};
#[cfg(translate)]
pub(crate) use parked::ParkedMemory;
pub(crate) use ranges::{Ranges, gaps, overlap};
pub(crate) use reclaim::{Reclaimer, Scope, Spare, WORTH_RECLAIMING};
pub use sealed_file::SealedFile;
pub(crate) use snapshot::Snapshot;
pub(crate) use splits::Headroom;
#[cfg(translate)]
pub(crate) use splits::MAX_MAP_COUNT;
pub use table::{Backing, Mapping, Rights, Table};
pub(crate) use transplant::{Outline, PIECE_BYTES, SavedMemory, pieces};

/// The guest's page size.
pub const PAGE: u64 = 4096;

/// The memory limit of a policy that sets none.
pub const DEFAULT_LIMIT: u64 = 4 << 30;

/// The bytes that a policy's `limit` allows.
pub fn limit_in_force(limit: u64) -> u64 {
    if limit == u64::MAX { DEFAULT_LIMIT } else { limit }
}

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> u64 {
    page_down(address.saturating_add(PAGE - 1))
}
