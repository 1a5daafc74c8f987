//! The registers that carry arguments and results.

/// The number of integer registers for arguments, and of vector registers.
pub const ARGUMENT_REGISTERS: usize = 8;

/// A value of up to this many floating-point numbers, all alike, takes a vector register for each.
pub const MAX_MEMBERS: usize = 4;

/// The registers that carry arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// `x0` to `x7`.
    pub integer: [u64; ARGUMENT_REGISTERS],
    /// `q0` to `q7`.
    pub vector: [u128; ARGUMENT_REGISTERS],
    /// `x8`.
    pub result_address: u64,
}

impl Registers {
    /// Sets the address for a result that is returned in memory. This ABI passes no vector count.
    #[inline(always)]
    pub fn describe(&mut self, _vector_count: u64, result_address: Option<u64>) {
        self.result_address = result_address.unwrap_or(0);
    }
}

/// The registers that carry a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Returned {
    /// `x0` and `x1`.
    pub integer: [u64; 2],
    /// `q0` to `q3`.
    pub vector: [u128; MAX_MEMBERS],
}
