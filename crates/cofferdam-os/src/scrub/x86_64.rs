//! Wiping registers and the stack on x86-64.

use std::arch::asm;

/// Zeroes every register that a function need not preserve.
#[inline(always)]
pub fn clear_registers() {
    // SAFETY: each instruction is one that the CPU has, and changes only what is named clobbered.
    unsafe {
        if is_x86_feature_detected!("avx512vl") {
            asm!(
                ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                r"vpxord xmm\n, xmm\n, xmm\n",
                ".endr",
                clobber_abi("C"),
                options(nostack),
            );
        }
        if is_x86_feature_detected!("avx") {
            asm!("vzeroupper", clobber_abi("C"), options(nostack));
        }
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"xorps xmm\n, xmm\n",
            ".endr",
            ".irp register, eax,ecx,edx,esi,edi,r8d,r9d,r10d,r11d",
            r"xor \register, \register",
            ".endr",
            clobber_abi("C"),
            options(nostack),
        );
    }
}

/// Zeroes at least this many bytes of the stack that the caller's callees have used.
#[inline(always)]
pub fn wipe_stack(bytes: usize) {
    // SAFETY: the loop writes only below the stack pointer, and downwards. Like a deep recursion,
    // it meets the guard page before any other memory.
    unsafe {
        asm!(
            "mov {top}, rsp",
            "xorps {zero}, {zero}",
            "2:",
            "sub rsp, 64",
            ".irp at, 48,32,16,0",
            r"movups [rsp + \at], {zero}",
            ".endr",
            "sub {bytes}, 64",
            "ja 2b",
            "mov rsp, {top}",
            top = out(reg) _,
            zero = out(xmm_reg) _,
            bytes = inout(reg) bytes => _,
        );
    }
}
