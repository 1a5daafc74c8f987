//! A domain's memory: what is mapped, what has changed since the checkpoint, and putting it back.
//!
//! This layer knows no engine. A [`MemoryManager`] keeps the table of mappings, and has an engine's
//! [`AddressSpace`] carry out each change. Each page is in one of three states.
//!
//! | State | The host has mapped it | A rollback |
//! |---|---|---|
//! | clean | as the snapshot has it, and never writable | does nothing |
//! | dirty | writable, since the guest's first write faulted | copies it back, and leaves it writable |
//! | remapped | as the guest asked, since it changed the mapping | maps the snapshot again |
//!
//! So a rollback costs what was written, and a steady stream of calls makes no system call. Written
//! pages that are not tracked one by one count as remapped. That includes all of a private domain's,
//! since the host has no view of its snapshot to copy them from.

mod access;
mod address_space;
mod bounce;
mod dirty;
mod manager;
#[cfg(translate)]
mod parked;
mod ranges;
mod rollback;
mod sealed_file;
mod snapshot;
mod splits;
mod table;
mod watch;

pub use access::{BadAddress, GuestMemory};
pub use address_space::{AddressSpace, MappedIn};
pub(crate) use bounce::Bounce;
pub(crate) use manager::cannot_lock;
pub use manager::{Denied, MemoryManager};
#[cfg(translate)]
pub(crate) use parked::ParkedMemory;
pub(crate) use ranges::Ranges;
pub use sealed_file::SealedFile;
pub(crate) use snapshot::Snapshot;
pub(crate) use splits::Headroom;
#[cfg(translate)]
pub(crate) use splits::MAX_MAP_COUNT;
pub use table::{Backing, Mapping, Rights, Table};

/// The guest's page size.
pub const PAGE: u64 = 4096;

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> u64 {
    page_down(address.saturating_add(PAGE - 1))
}
