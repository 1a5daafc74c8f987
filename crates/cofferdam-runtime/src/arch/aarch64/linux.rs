//! The kernel's interface: the names in `libc`, and what else differs between CPUs.
#![allow(non_upper_case_globals, reason = "the kernel's own spelling")]

use bytemuck::{Pod, Zeroable};
pub(crate) use libc::*;

pub(crate) const SYSCALL_BYTES: u64 = 4;

pub(crate) const PLATFORM: &[u8] = b"aarch64\0";

pub(crate) const SYS_renameat: i64 = 38;
pub(crate) const SYS_sync_file_range: i64 = 84;
pub(crate) const SYS_getrlimit: i64 = 163;
pub(crate) const SYS_setrlimit: i64 = 164;

/// Gives each name a number that no guest can ask for, since a guest's has 32 bits.
macro_rules! absent {
    ($number:expr;) => {};
    ($number:expr; $name:ident $($rest:ident)*) => {
        pub(crate) const $name: i64 = $number;
        absent!($name + 1; $($rest)*);
    };
}

absent!(1 << 32;
    SYS_access SYS_alarm SYS_arch_prctl SYS_chmod SYS_chown SYS_creat SYS_dup2 SYS_epoll_create
    SYS_epoll_wait SYS_eventfd SYS_fork SYS_futimesat SYS_getpgrp SYS_lchown SYS_link SYS_lstat
    SYS_mkdir SYS_mknod SYS_open SYS_pause SYS_pipe SYS_poll SYS_readlink SYS_rename SYS_rmdir
    SYS_select SYS_stat SYS_symlink SYS_time SYS_unlink SYS_utime SYS_utimes SYS_vfork
    SYS_inotify_init SYS_signalfd
);

/// aarch64 has no such flag, so no call has it set.
pub(crate) const MAP_32BIT: i32 = 0;

/// Entries of the auxiliary vector that describe the CPU.
///
/// Guests are told only of features that add nothing to a [`Cpu`](super::Cpu): not of SVE, SME,
/// pointer authentication or memory tags, nor of the ID registers, which would reveal them.
pub(crate) fn capabilities() -> [[u64; 2]; 2] {
    const PLAIN: u64 = HWCAP_FP
        | HWCAP_ASIMD
        | HWCAP_AES
        | HWCAP_PMULL
        | HWCAP_SHA1
        | HWCAP_SHA2
        | HWCAP_CRC32
        | HWCAP_ATOMICS
        | HWCAP_FPHP
        | HWCAP_ASIMDHP
        | HWCAP_ASIMDRDM
        | HWCAP_JSCVT
        | HWCAP_FCMA
        | HWCAP_LRCPC
        | HWCAP_SHA3
        | HWCAP_SM3
        | HWCAP_SM4
        | HWCAP_ASIMDDP
        | HWCAP_SHA512
        | HWCAP_ASIMDFHM
        | HWCAP_USCAT
        | HWCAP_ILRCPC
        | HWCAP_FLAGM;
    /// FLAGM2, FRINT, I8MM and BF16.
    const PLAIN2: u64 = 1 << 7 | 1 << 8 | 1 << 13 | 1 << 14;
    let (first, second) = rustix::param::linux_hwcap();
    [[AT_HWCAP, first as u64 & PLAIN], [AT_HWCAP2, second as u64 & PLAIN2]]
}

/// Orders the arguments of `clone`: flags, stack, parent's id, child's id and thread pointer.
pub(crate) fn clone_arguments([flags, stack, parent_id, tls, child_id, _]: [u64; 6]) -> [u64; 5] {
    [flags, stack, parent_id, child_id, tls]
}

/// `struct stat`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GuestStat {
    pub device: u64,
    pub inode: u64,
    pub mode: u32,
    pub links: u32,
    pub user: u32,
    pub group: u32,
    pub special_device: u64,
    pub padding: u64,
    pub size: u64,
    pub block_size: u32,
    pub more_padding: u32,
    pub blocks: u64,
    pub accessed: [i64; 2],
    pub modified: [i64; 2],
    pub changed: [i64; 2],
    pub reserved: u64,
}

const _: () = assert!(size_of::<GuestStat>() == size_of::<stat>());

/// `struct epoll_event`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GuestEvent {
    pub flags: u32,
    padding: u32,
    pub data: u64,
}

impl GuestEvent {
    pub fn new(flags: u32, data: u64) -> Self {
        Self { flags, padding: 0, data }
    }
}
