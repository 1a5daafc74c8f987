//! The page in which the gate keeps a guest thread's registers.

use cofferdam_translate::Cells;

use crate::arch::Cpu;
use crate::engine::sys::Caught;

/// It lies below the slot, or in a lane's annex. While a guest runs, it belongs to the gate and the
/// signal handler.
#[repr(C)]
pub struct Context {
    pub cells: Cells,
    /// The context's own.
    pub address: usize,
    /// Where the code of the shared cache starts, and that of the domain's own.
    pub code: [usize; 2],
    /// The address of the shadow of return addresses, or 0 if returns are not checked.
    pub shadow: usize,
    pub host_sp: usize,
    pub host_ip: usize,
    pub private_sp: usize,
    pub resume_ip: usize,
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

const _: () = assert!(std::mem::offset_of!(Context, cells) == 0);
