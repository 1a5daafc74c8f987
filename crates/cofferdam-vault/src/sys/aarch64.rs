//! Registers and stacks on aarch64. `x86_64.rs` documents each item.

use std::arch::naked_asm;
use std::ffi::c_void;

/// # Safety
/// Below `top`, which is aligned to 16 bytes, is unused writable memory with a guard page under it.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on(
    argument: *mut c_void,
    function: unsafe extern "C" fn(*mut c_void),
    top: *mut u8,
) {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa sp, 0",
        "ret",
        ".cfi_endproc",
    )
}

/// aarch64 has no detector, so a signal is always assumed.
#[derive(Clone, Copy, Hash)]
pub(super) enum SignalDetector {}

impl SignalDetector {
    pub fn find() -> Option<Self> {
        None
    }

    pub fn arm(self) {
        match self {}
    }

    pub fn saw_no_signal(self) -> bool {
        match self {}
    }
}
