//! Wiping registers and the stack on aarch64. Each function does what its namesake for x86-64 says.

use std::arch::asm;

#[inline(always)]
pub fn clear_registers() {
    // SAFETY: it changes only what is named clobbered.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17",
            r"mov x\n, xzr",
            r"movi v\n\().2d, #0",
            ".endr",
            ".irp n, 18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            r"movi v\n\().2d, #0",
            ".endr",
            "mov x18, xzr",
            clobber_abi("C"),
            options(nostack),
        );
    }
}

#[inline(always)]
pub fn wipe_stack(bytes: usize) {
    // SAFETY: it writes only below the stack pointer, downwards as a guard page needs.
    unsafe {
        asm!(
            "mov {top}, sp",
            "2:",
            "stp xzr, xzr, [sp, #-16]!",
            "subs {bytes}, {bytes}, #16",
            "b.hi 2b",
            "mov sp, {top}",
            top = out(reg) _,
            bytes = inout(reg) bytes => _,
        );
    }
}
