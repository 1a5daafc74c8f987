//! A guest thread's registers.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::arch::{Registers, Returned};

/// The numbers of the general registers: `x0` to `x30`, and the stack pointer.
pub mod reg {
    pub const COUNT: usize = 32;
    pub const SP: usize = 31;
    /// Where a system call's result goes.
    pub const RESULT: usize = 0;

    pub const FRAME: usize = 29;
    pub const LINK: usize = 30;
}

/// A guest thread's registers. Any values are safe to run with.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Cpu {
    pub general: [u64; reg::COUNT],
    pub ip: u64,
    pub flags: u64,
    pub thread_pointer: u64,
    padding: u64,
    pub extended: Extended,
}

/// The floating-point and vector registers, as the record in a signal's frame has them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Extended {
    /// The record's kind and size, which are set only in a signal's frame.
    pub header: [u32; 2],
    pub status: u32,
    pub control: u32,
    pub vector: [u128; 32],
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Cpu {
    pub fn set_extended(&mut self, state: Extended) {
        self.extended = state;
    }

    pub fn new() -> Self {
        Self::zeroed()
    }

    /// True if the state that lasts from call to call is equal: thread pointer and floating-point
    /// modes.
    pub fn keeps_the_same_as(&self, other: &Self) -> bool {
        let kept = |cpu: &Self| (cpu.thread_pointer, cpu.extended.control, cpu.extended.status);
        kept(self) == kept(other)
    }

    /// Zeroes the registers that carry neither a callback's arguments nor its caller's state.
    pub fn forget_unpassed(&mut self) {
        self.general[9..=17].fill(0);
        let (kept, scratch) = self.extended.vector[8..].split_at_mut(8);
        kept.iter_mut().for_each(|register| *register &= u128::from(u64::MAX));
        scratch.fill(0);
    }

    /// Zeroes the registers that [`forget_unpassed`](Self::forget_unpassed) leaves, once a call is
    /// over.
    pub fn forget_passed(&mut self) {
        (self.general, self.extended.vector) = Default::default();
    }

    /// The number and arguments of the system call that the thread has just made.
    pub fn system_call(&self) -> (i32, [u64; 6]) {
        (self.general[8] as i32, from_fn(|index| self.general[index]))
    }

    #[inline(always)]
    pub fn arguments(&self) -> Registers {
        Registers {
            integer: from_fn(|index| self.general[index]),
            vector: from_fn(|index| self.extended.vector[index]),
            result_address: self.general[8],
        }
    }

    #[inline(always)]
    pub fn set_arguments(&mut self, arguments: &Registers) {
        self.set_first(&arguments.integer, &arguments.vector);
        self.general[8] = arguments.result_address;
    }

    #[inline(always)]
    pub fn take_result(&mut self, _in_x87: bool) -> Returned {
        Returned {
            integer: from_fn(|index| self.general[index]),
            vector: from_fn(|index| self.extended.vector[index]),
        }
    }

    #[inline(always)]
    pub fn set_result(&mut self, result: &Returned) {
        self.set_first(&result.integer, &result.vector);
    }

    #[inline(always)]
    fn set_first(&mut self, integer: &[u64], vector: &[u128]) {
        self.general[..integer.len()].copy_from_slice(integer);
        self.extended.vector[..vector.len()].copy_from_slice(vector);
    }
}
