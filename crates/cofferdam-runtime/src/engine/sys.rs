//! What the gates of the two in-process engines have in common.
#![allow(unsafe_code)]

use std::arch::asm;

/// The flags that a guest may set: the status flags, direction, and the bit that detects `cpuid`.
pub const GUEST_FLAGS: u64 = 0x20_0cd5;

/// In a page fault's error code.
pub const WAS_WRITE: u64 = 1 << 1;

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

/// A label in an engine's `gate.s`. It is never called as a function.
pub type Routine = unsafe extern "C" fn();

pub fn address(routine: Routine) -> usize {
    routine as usize
}

/// Runs the guest until it leaves. Always inlined, so that no `ret` of ours comes between the
/// guest's call of a callback and its return.
///
/// # Safety
/// `gs` and the context are as `entry` expects, and lead only to confined code or the gate; the
/// signal handlers are in place; and no reference points into the context.
#[inline(always)]
pub unsafe fn enter<C>(context: *mut C, entry: Routine) {
    // SAFETY: the gate comes back with the stack pointer, direction flag and floating-point modes
    // as they were. Every other register is saved here or declared clobbered.
    unsafe {
        asm!(
            "push rbx",
            "push rbp",
            "lea rax, [rip + 2f]",
            "jmp rsi",
            "2:",
            "pop rbp",
            "pop rbx",
            in("rdi") context,
            in("rsi") entry,
            out("r12") _,
            out("r13") _,
            out("r14") _,
            out("r15") _,
            clobber_abi("C"),
        );
    }
}

/// Points `gs` at `base`. Nothing restores it, since writing it costs more than a whole call.
#[inline(always)]
pub fn set_gs(base: usize, has_instructions: bool) {
    const ARCH_SET_GS: libc::c_long = 0x1001;
    thread_local!(static SELECTED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    // SAFETY: neither Rust nor the C library uses `gs` on x86-64 Linux, and the kernel has said
    // whether the instructions work.
    unsafe {
        if has_instructions {
            let current: usize;
            asm!("rdgsbase {}", out(reg) current, options(nomem, nostack, preserves_flags));
            if current != base {
                asm!("wrgsbase {}", in(reg) base, options(nostack, preserves_flags));
            }
        } else if SELECTED.get() != base {
            assert_eq!(libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, base), 0, "cannot set gs");
            SELECTED.set(base);
        }
    }
}
