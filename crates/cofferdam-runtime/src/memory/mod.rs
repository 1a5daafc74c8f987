//! A domain's memory: what is mapped, what has changed since the checkpoint, and putting it back.
//!
//! Each page of a slot is in one of three states.
//!
//! | State | The host has mapped it | A rollback |
//! |---|---|---|
//! | clean | as the snapshot has it, and never writable | does nothing |
//! | hot | writable, since the guest's first write faulted | copies it back, and leaves it hot |
//! | loose | as the guest asked, since it changed the mapping | maps the snapshot again |
//!
//! So a rollback costs what was written, and a steady stream of calls makes no system call. A private
//! domain has no hot pages, since the host has no view of its snapshot to copy them from.

mod access;
mod bounce;
mod manager;
mod parked;
mod ranges;
mod rollback;
mod sealed_file;
mod slot;
mod snapshot;
mod splits;
mod table;

pub use access::{BadAddress, GuestMemory};
pub(crate) use bounce::Bounce;
pub use manager::{Denied, MemoryManager};
pub(crate) use parked::Parked;
pub(crate) use ranges::Ranges;
pub use sealed_file::SealedFile;
pub(crate) use slot::{AddressSpace, Slot};
pub(crate) use snapshot::Snapshot;
pub(crate) use splits::{MAX_MAP_COUNT, Room};
pub use table::{Backing, Mapping, Rights, Table};

/// The guest's page size.
pub const PAGE: u64 = 4096;

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> u64 {
    page_down(address.saturating_add(PAGE - 1))
}
