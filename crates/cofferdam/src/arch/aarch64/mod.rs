//! aarch64.

mod cpu;
pub(crate) mod linux;
pub(crate) mod long_double;
pub(crate) mod signal_frame;
pub(crate) mod unwind;

pub(crate) use cpu::{Cpu, Extended, reg};

pub(crate) const NAME: &str = "aarch64";

/// The part of the stack below the pointer that a function may use without moving it.
pub(crate) const RED_ZONE: u64 = 0;

/// What a call instruction puts on the stack.
pub(crate) const RETURN_ADDRESS_BYTES: u64 = 0;

pub(crate) const ELF_MACHINE: u16 = object::elf::EM_AARCH64;

/// The relocation that puts a symbol's address in a word.
pub(crate) const GLOB_DAT: u32 = object::elf::R_AARCH64_GLOB_DAT;

pub(crate) const INTERPRETER: &str = "/lib/ld-linux-aarch64.so.1";

/// The stack canary is not a thread's here, but a read-only variable of the dynamic loader's.
pub(crate) const CANARY_OFFSET: Option<u64> = None;
