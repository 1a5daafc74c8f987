//! The page below the slot, in which the gate keeps a guest thread's registers.

use cofferdam_os::cpu::copy::Rescue;
use cofferdam_translate::Cells;

pub(crate) use crate::arch::{Cpu, Extended, reg};

/// A signal that stopped a guest.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Caught {
    pub signal: i32,
    pub code: i32,
    /// The host address that was accessed.
    pub address: usize,
    /// The page fault's error code.
    pub error: u64,
    /// The host address of the instruction.
    pub ip: usize,
}

/// The page below the slot. While a guest runs, it belongs to the gate and the signal handler.
#[repr(C)]
pub struct Context {
    pub cells: Cells,
    /// Where the two caches' code starts.
    pub code: [usize; 2],
    /// A word for each guest address, for the return address that belongs there. Usually absent.
    pub shadow: usize,
    pub host_sp: usize,
    pub host_ip: usize,
    pub private_sp: usize,
    pub resume_ip: usize,
    pub rescue: Rescue,
    pub scratch: u64,
    pub caught: Caught,
    pub components: u32,
    pub host_mxcsr: u32,
    pub host_x87_control: u32,
    /// The x87 registers hold the guest's state.
    pub x87_claimed: u32,
    pub has_avx: bool,
    pub has_avx_512: bool,
    pub cpu: Cpu,
}

const _: () = assert!(size_of::<Context>() <= -Cells::OFFSET as usize);
const _: () = assert!(std::mem::offset_of!(Context, cells) == 0);
