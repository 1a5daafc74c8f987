//! What differs from one CPU to another. Each has a directory, and all offer the same names.
//!
//! Code that needs `unsafe` is in the `sys` module of each engine.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod this_cpu;

pub use this_cpu::*;

/// What a signal's frame holds besides the registers, in layouts that every CPU shares.
pub(crate) struct Delivery {
    /// A `siginfo_t`, which starts with the signal's number.
    pub info: [u64; 16],
    /// The kind of the fault, if it has an address.
    pub access: Option<crate::ErrorKind>,
    /// A `stack_t`.
    pub alternate_stack: [u64; 3],
    /// The signal mask to go back to.
    pub blocked: u64,
    pub handler: u64,
    /// Where the handler returns to, if the guest has said.
    pub restorer: Option<u64>,
}

impl Cpu {
    #[inline(always)]
    pub fn set_call(&mut self, arguments: &crate::arch::Registers, sp: u64) {
        self.set_arguments(arguments);
        self.general[reg::SP] = sp;
    }
}

fn read_value<T: bytemuck::Pod, E>(
    read: impl Fn(u64, &mut [u8]) -> Result<(), E>,
    address: u64,
) -> Result<T, E> {
    let mut value = T::zeroed();
    read(address, bytemuck::bytes_of_mut(&mut value))?;
    Ok(value)
}
