//! A guest thread's registers.

use bytemuck::{Pod, Zeroable};

use crate::arch::{Registers, Returned};

const ARGUMENTS: [usize; 6] = [reg::RDI, reg::RSI, reg::RDX, reg::RCX, 8, 9];
const X87_BYTES: usize = 112;

/// The numbers of the general registers.
pub mod reg {
    pub const COUNT: usize = 16;
    pub const SP: usize = RSP;
    /// Where a system call's result goes.
    pub const RESULT: usize = RAX;

    pub const RAX: usize = 0;
    pub const RCX: usize = 1;
    pub const RDX: usize = 2;
    pub const RBX: usize = 3;
    pub const RSP: usize = 4;
    pub const RSI: usize = 6;
    pub const RDI: usize = 7;
    pub const R11: usize = 11;
}

/// A guest thread's registers. Any values are safe to run with.
#[repr(C)]
#[derive(Clone, Debug)]
pub struct Cpu {
    pub general: [u64; reg::COUNT],
    pub ip: u64,
    pub flags: u64,
    pub thread_pointer: u64,
    /// The low halves of `xmm0` to `xmm7`: all of the vector state that calls and returns pass.
    pub floats: [u64; 8],
    pub extended: Extended,
}

/// The vector and x87 registers, as `xsave` and `fnsave` write them.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Extended {
    pub vector: [u8; Extended::VECTOR_BYTES],
    pub x87: [u8; X87_BYTES],
    padding: [u8; 16],
}

impl Extended {
    /// The `xsave` area up to the end of AVX-512.
    pub const VECTOR_BYTES: usize = cofferdam_os::cpu::XSAVE_BYTES;
    pub const MXCSR: usize = 24;
    const HEADER: usize = 512;
    const X87_STATUS: usize = 4;
    const X87_TAGS: usize = 8;
    const X87_TOP: usize = 28;

    fn initial() -> Self {
        let mut state = Self::zeroed();
        state.vector[Self::MXCSR..][..2].copy_from_slice(&0x1f80u16.to_le_bytes());
        state.x87[..2].copy_from_slice(&0x37fu16.to_le_bytes());
        state.set_x87_stack(0, 0xffff);
        state
    }

    fn set_x87_stack(&mut self, top: u8, tags: u16) {
        self.x87[Self::X87_STATUS + 1] = self.x87[Self::X87_STATUS + 1] & !0x38 | top << 3;
        self.x87[Self::X87_TAGS..][..2].copy_from_slice(&tags.to_le_bytes());
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Cpu {
    pub fn new() -> Self {
        let extended = Extended::initial();
        Self { general: [0; 16], ip: 0, flags: 0, thread_pointer: 0, floats: [0; 8], extended }
    }

    pub fn extended(&self) -> &Extended {
        &self.extended
    }

    /// Sets the state that a guest gave, less the bits on which `xrstor` would fault.
    pub fn set_extended(&mut self, mut state: Extended) {
        // The features are unknown only where translate cannot run. The other engines do their own
        // masking.
        let components =
            cofferdam_os::cpu::features().map_or(u8::MAX, |features| features.components as u8);
        state.vector[Extended::MXCSR + 2..][..2].fill(0);
        state.vector[Extended::HEADER] &= components;
        state.vector[Extended::HEADER + 1..][..63].fill(0);
        self.extended = state;
    }

    /// True if the state that lasts from call to call is equal: thread pointer, x87 state and
    /// MXCSR.
    pub fn keeps_the_same_as(&self, other: &Self) -> bool {
        let mxcsr = Extended::MXCSR..Extended::MXCSR + 4;
        (self.thread_pointer, self.extended.x87) == (other.thread_pointer, other.extended.x87)
            && self.extended.vector[mxcsr.clone()] == other.extended.vector[mxcsr]
    }

    pub fn reset_extended(&mut self) {
        self.extended = Extended::initial();
    }

    /// Zeroes the registers that carry neither a callback's arguments nor its caller's state.
    pub fn forget_unpassed(&mut self) {
        self.general[10..=reg::R11].fill(0);
        self.extended.vector[Extended::MXCSR + 8..].fill(0);
        self.extended.x87[Extended::X87_TOP..].fill(0);
    }

    /// Zeroes the registers that [`forget_unpassed`](Self::forget_unpassed) leaves, once a call is
    /// over.
    #[inline(always)]
    pub fn forget_passed(&mut self) {
        (self.general, self.floats) = Default::default();
    }

    /// Makes the vector registers hold `floats`, and nothing else.
    pub fn spread_floats(&mut self) {
        const XMM: usize = 160;
        const SSE: u8 = 1 << 1;
        let vector = &mut self.extended.vector;
        vector[XMM..].fill(0);
        vector[Extended::HEADER] = SSE;
        for (register, value) in vector[XMM..].chunks_mut(16).zip(self.floats) {
            register[..8].copy_from_slice(&value.to_le_bytes());
        }
    }

    /// The number and arguments of the system call that the thread has just made.
    pub fn system_call(&self) -> (i32, [u64; 6]) {
        let arguments = [reg::RDI, reg::RSI, reg::RDX, 10, 8, 9];
        (self.general[reg::RAX] as i32, arguments.map(|register| self.general[register]))
    }

    #[inline(always)]
    pub fn arguments(&self) -> Registers {
        // Written out, since the compiler does not inline `map` here.
        let ([a, b, c, d, e, f], all) = (ARGUMENTS, &self.general);
        let integer = [all[a], all[b], all[c], all[d], all[e], all[f]];
        Registers { integer, vector: self.floats, vector_count: self.general[reg::RAX] }
    }

    #[inline(always)]
    pub fn set_arguments(&mut self, arguments: &Registers) {
        for (register, value) in ARGUMENTS.into_iter().zip(arguments.integer) {
            self.general[register] = value;
        }
        (self.general[reg::RAX], self.floats) = (arguments.vector_count, arguments.vector);
    }

    #[inline(always)]
    pub fn take_result(&mut self, in_x87: bool) -> Returned {
        Returned {
            integer: [self.general[reg::RAX], self.general[reg::RDX]],
            vector: [self.floats[0], self.floats[1]],
            x87: if in_x87 { self.pop_x87().map(Some) } else { [None; 2] },
        }
    }

    #[inline(always)]
    pub fn set_result(&mut self, result: &Returned) {
        [self.general[reg::RAX], self.general[reg::RDX]] = result.integer;
        [self.floats[0], self.floats[1]] = result.vector;
        if let [Some(first), second] = result.x87 {
            self.push_x87(first, second);
        }
    }

    /// Pops `st0` and `st1`, and empties the x87 stack, which holds only the result at a return.
    fn pop_x87(&mut self) -> [[u8; 10]; 2] {
        self.extended.set_x87_stack(0, 0xffff);
        bytemuck::pod_read_unaligned(&self.extended.x87[Extended::X87_TOP..][..20])
    }

    fn push_x87(&mut self, first: [u8; 10], second: Option<[u8; 10]>) {
        let (top, tags) = if second.is_some() { (6, 0x0fff) } else { (7, 0x3fff) };
        self.extended.set_x87_stack(top, tags);
        let registers = [first, second.unwrap_or_default()];
        self.extended.x87[Extended::X87_TOP..][..20].copy_from_slice(registers.as_flattened());
    }
}
