//! The layout of a slot, which is the same under every engine, though under process it goes on.
//! Addresses are offsets from its base.
//!
//! ```text
//!   0               1 MiB                          4 GiB - 1 MiB   4 GiB
//!   | .. | trampolines | guest memory                        | .. |
//! ```

use std::ops::Range;

pub const SLOT_BYTES: usize = 1 << 32;

/// The addresses that can be mapped. Small and slightly negative pointers always fault.
pub const USABLE: Range<u64> = 1 << 20..SLOT_BYTES as u64 - (1 << 20);

/// The end of the addresses that every engine has.
pub const LOW_ADDRESSES: u64 = USABLE.end;

/// The end of those that the process engine has. An aarch64 kernel may give a process only 512 GiB.
pub const MOST_ADDRESSES: u64 = if cfg!(target_arch = "aarch64") { 1 << 38 } else { 1 << 44 };

/// The addresses that lead to the host. The first is where calls return, and the rest are callbacks.
pub const TRAMPOLINES: Range<u64> = USABLE.start - TRAMPOLINE_BYTES..USABLE.start;

pub const TRAMPOLINE_BYTES: u64 = 1 << 16;

/// The size of one trampoline: room for a call instruction, and even, as C++ requires of a
/// function's address.
pub const TRAMPOLINE_STRIDE: u64 = 8;
