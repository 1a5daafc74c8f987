//! The registers that carry arguments and results.

pub const INTEGER_ARGUMENTS: usize = 6;
pub const VECTOR_ARGUMENTS: usize = 8;

/// The registers that carry arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Registers {
    /// `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9`.
    pub integer: [u64; INTEGER_ARGUMENTS],
    /// The low halves of `xmm0` to `xmm7`.
    pub vector: [u64; VECTOR_ARGUMENTS],
    /// How many vector registers are used, which a variadic function expects in `al`.
    pub vector_count: u64,
}

impl Registers {
    /// Sets the count of vector registers, and the address for a result that is returned in memory.
    #[inline(always)]
    pub fn describe(&mut self, vector_count: u64, result_address: Option<u64>) {
        self.vector_count = vector_count;
        if let Some(address) = result_address {
            self.integer[0] = address;
        }
    }
}

/// The registers that carry a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Returned {
    /// `rax` and `rdx`.
    pub integer: [u64; 2],
    /// The low halves of `xmm0` and `xmm1`.
    pub vector: [u64; 2],
    /// `st0` and `st1`. An `Option` has no fixed layout, so assembly must leave this field alone.
    pub x87: [Option<[u8; 10]>; 2],
}
