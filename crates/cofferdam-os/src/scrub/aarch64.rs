//! Wiping registers and the stack on aarch64. `x86_64.rs` documents each function.

use std::arch::asm;

#[inline(always)]
pub fn clear_registers() {
    // SAFETY: the assembly changes only registers that it declares clobbered.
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
    // SAFETY: the loop writes only below the stack pointer, and downwards. Like a deep recursion,
    // it meets the guard page before any other memory.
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
