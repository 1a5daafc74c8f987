//! x86-64.

pub mod convention;
mod cpu;
pub mod linux;
pub mod long_double;
pub mod signal_frame;
pub mod unwind;

pub use convention::{Registers, Returned};
pub use cpu::{Cpu, Extended, reg};

pub const NAME: &str = "x86-64";

/// The part of the stack below the pointer that a function may use without moving it.
pub const RED_ZONE: u64 = 128;

/// What a call instruction puts on the stack.
pub const RETURN_ADDRESS_BYTES: u64 = 8;

pub const ELF_MACHINE: u16 = object::elf::EM_X86_64;

/// The relocation that puts a symbol's address in a word.
pub const GLOB_DAT: u32 = object::elf::R_X86_64_GLOB_DAT;

pub const INTERPRETER: &str = "/lib64/ld-linux-x86-64.so.2";

/// The stack canary's offset from the thread pointer.
pub const CANARY_OFFSET: Option<u64> = Some(0x28);
