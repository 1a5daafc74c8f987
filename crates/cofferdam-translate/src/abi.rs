//! What translated code and the host agree on.

/// The words just below the slot that translated code uses. No 32-bit address reaches them.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Cells {
    /// The guest's own value of the register that holds its stack pointer, by register number.
    pub displaced: [u64; 16],
    /// What `note_return` and `check_return` work on.
    pub return_address: u64,
    /// The guest's `fs` base.
    pub thread_pointer: u64,
    /// The slot's host address, a multiple of 4 GiB.
    pub slot: u64,
    /// The look-up table: for each guest address, a host address or zero.
    pub table: u64,
    /// `u32::MAX`, which no comparison of 64 bits can have as its constant.
    pub last_address: u64,
    /// The guest address that an exit or a look-up is about.
    pub target: u32,
    /// The [`Reason`] for an exit.
    pub reason: u32,
    /// Set once the guest has read or written MXCSR, which the gate then keeps for it.
    pub uses_mxcsr: u32,
    /// The guest's [`ALIGNMENT_CHECK`] flag. The CPU's stays clear, since the host's signal
    /// handlers would inherit it.
    pub alignment_check: u32,
    /// Routine that leaves for the host with `reason`.
    pub exit: u64,
    /// Routine that leaves for the host, to have `target` translated.
    pub link: u64,
    /// Routine that goes on at `target`, wherever it is translated.
    pub look_up: u64,
    /// Routine, called, that swaps in the guest's x87 state if it is not in yet.
    pub claim_x87: u64,
    /// Routine, called, that notes `return_address` as belonging at the address in `r11`.
    pub note_return: u64,
    /// Routine, called, that leaves with [`Reason::ChangedReturn`] unless that is what was noted.
    pub check_return: u64,
}

impl Cells {
    /// Where the cells start, from the slot's base.
    pub const OFFSET: i32 = -4096;
}

/// Why translated code left for the host. The frame is [`Frame::STANDARD`](crate::Frame).
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// `syscall`. The target is the next instruction.
    Syscall = 1,
    /// `cpuid`. The target is the next instruction.
    Cpuid,
    /// `xgetbv`. The target is the next instruction.
    Xgetbv,
    /// The `ret` at the target does not find the address that was noted for it.
    ChangedReturn,
    /// The instruction at the target cannot run: ask [`Code::trap`](crate::Code::trap) why.
    Trap,
}

impl Reason {
    /// The reason that [`Cells::reason`] holds.
    pub fn from_cell(value: u32) -> Self {
        let known = [Self::Syscall, Self::Cpuid, Self::Xgetbv, Self::ChangedReturn];
        known.into_iter().find(|&reason| reason as u32 == value).unwrap_or(Self::Trap)
    }
}

/// No pointer lies above this, and a 32-bit index that has gone a little below zero does.
pub(crate) const FAR_OFFSET: u64 = (1 << 32) - (1 << 20);

/// The AC bit of the flags.
pub const ALIGNMENT_CHECK: u32 = 1 << 18;

/// The length of the prologue through which look-ups enter: it reloads `rcx` from `[rsp - 8]`.
pub const TABLE_ENTRY_BYTES: u32 = 5;

/// A store this far below the private stack's top precedes a call. The store faults while the
/// host's signal handlers, which run on that stack, still have this much room.
pub const STACK_RESERVE: u32 = 254 << 10;

/// The `xsave` components that a guest has: x87, SSE, AVX and AVX-512. Not PKRU, and not tiles.
pub const XSAVE_COMPONENTS: u32 = 0b1110_0111;
