//! aarch64.

pub mod convention;
mod cpu;
pub mod linux;
pub mod long_double;
pub mod signal_frame;
pub mod unwind;

pub use convention::{Registers, Returned};
pub use cpu::{Cpu, Extended, reg};

pub const NAME: &str = "aarch64";

/// The part of the stack below the pointer that a function may use without moving it.
pub const RED_ZONE: u64 = 0;

/// What a call instruction puts on the stack.
pub const RETURN_ADDRESS_BYTES: u64 = 0;

pub const ELF_MACHINE: u16 = object::elf::EM_AARCH64;

/// The relocation that puts a symbol's address in a word.
pub const GLOB_DAT: u32 = object::elf::R_AARCH64_GLOB_DAT;

pub const INTERPRETER: &str = "/lib/ld-linux-aarch64.so.1";

/// `None`, since the canary here is a read-only variable of the dynamic loader, not one per thread.
pub const CANARY_OFFSET: Option<u64> = None;
