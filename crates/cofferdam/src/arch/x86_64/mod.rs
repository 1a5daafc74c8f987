//! x86-64.

mod cpu;
pub(crate) mod linux;
pub(crate) mod long_double;
pub(crate) mod signal_frame;
pub(crate) mod unwind;

pub(crate) use cpu::{Cpu, Extended, reg};

pub(crate) const NAME: &str = "x86-64";

/// The part of the stack below the pointer that a function may use without moving it.
pub(crate) const RED_ZONE: u64 = 128;

/// What a call instruction puts on the stack.
pub(crate) const RETURN_ADDRESS_BYTES: u64 = 8;

pub(crate) const ELF_MACHINE: u16 = object::elf::EM_X86_64;

/// The relocation that puts a symbol's address in a word.
pub(crate) const GLOB_DAT: u32 = object::elf::R_X86_64_GLOB_DAT;

pub(crate) const INTERPRETER: &str = "/lib64/ld-linux-x86-64.so.2";

/// Where the stack canary is, from the thread pointer.
pub(crate) const CANARY_OFFSET: Option<u64> = Some(0x28);
