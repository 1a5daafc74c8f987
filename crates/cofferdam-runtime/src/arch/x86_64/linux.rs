//! The kernel's interface: the names in `libc`, and what else differs between CPUs.

use bytemuck::{Pod, Zeroable};
pub(crate) use libc::*;

pub(crate) const SYSCALL_BYTES: u64 = 2;

pub(crate) const PLATFORM: &[u8] = b"x86_64\0";

/// Entries of the auxiliary vector that describe the CPU. There are none: guests ask `cpuid`.
pub(crate) fn capabilities() -> [[u64; 2]; 0] {
    []
}

/// Orders the arguments of `clone`: flags, stack, parent's id, child's id and thread pointer.
pub(crate) fn clone_arguments([arguments @ .., _]: [u64; 6]) -> [u64; 5] {
    arguments
}

/// `struct stat`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GuestStat {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub padding: u32,
    pub special_device: u64,
    pub size: u64,
    pub block_size: u64,
    pub blocks: u64,
    pub accessed: [i64; 2],
    pub modified: [i64; 2],
    pub changed: [i64; 2],
    pub reserved: [u64; 3],
}

const _: () = assert!(size_of::<GuestStat>() == size_of::<stat>());

/// `struct epoll_event`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct GuestEvent {
    pub flags: u32,
    pub data: u64,
}

impl GuestEvent {
    pub fn new(flags: u32, data: u64) -> Self {
        Self { flags, data }
    }
}
