//! Copying to and from pages that may turn out not to be accessible.

use std::arch::asm;
use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{REG_RAX, REG_RIP, REG_RSP};

/// Where a copy resumes after a fault. Each slot has one, which the signal handler finds by
/// address.
#[derive(Default)]
#[repr(C)]
pub struct Rescue {
    /// Zero outside a copy.
    sp: AtomicUsize,
    ip: AtomicUsize,
}

impl Rescue {
    pub const fn new() -> Self {
        Self { sp: AtomicUsize::new(0), ip: AtomicUsize::new(0) }
    }

    /// Copies like `memcpy`, but returns `false` on a fault in the slot.
    ///
    /// # Safety
    /// The ranges do not overlap; one is in this slot, and the other is valid; the signal handlers
    /// are in place; and no other thread copies in this slot.
    #[inline]
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, length: usize) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { self.run(libc::memcpy as *const (), to, from, length) != 0 }
    }

    /// Zeroes like `memset`, but returns `false` on a fault in the slot.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), with the range in this slot.
    #[inline]
    pub unsafe fn zero(&self, to: *mut u8, length: usize) -> bool {
        // SAFETY: passed on to the caller. The null pointer is `memset`'s byte.
        unsafe { self.run(libc::memset as *const (), to, std::ptr::null(), length) != 0 }
    }

    /// True if the bytes are equal, and `false` after a fault in the slot.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline]
    pub unsafe fn is_equal(&self, one: *mut u8, other: *const u8, length: usize) -> bool {
        unsafe extern "C" fn routine(one: *const c_void, other: *const c_void, n: usize) -> usize {
            // SAFETY: the ranges are as the caller of the method has promised.
            usize::from(unsafe { libc::memcmp(one, other, n) } == 0)
        }
        // SAFETY: passed on to the caller.
        unsafe { self.run(routine as *const (), one, other, length) != 0 }
    }

    /// Calls a C function of these three arguments. Returns its result, or zero after a fault.
    #[inline(always)]
    unsafe fn run(&self, routine: *const (), to: *mut u8, from: *const u8, length: usize) -> usize {
        let result: usize;
        // SAFETY: after a fault the handler goes on at the label, with the stack pointer recorded
        // here and zero for a result. Every other register is saved here or declared clobbered.
        unsafe {
            asm!(
                "push rbx",
                "push rbp",
                "lea rax, [rip + 2f]",
                "mov [rcx + {ip}], rax",
                "mov [rcx + {sp}], rsp",
                "call r8",
                "2:",
                "pop rbp",
                "pop rbx",
                ip = const offset_of!(Self, ip),
                sp = const offset_of!(Self, sp),
                in("rdi") to,
                in("rsi") from,
                in("rdx") length,
                in("rcx") self,
                in("r8") routine,
                out("rax") result,
                out("r12") _,
                out("r13") _,
                out("r14") _,
                out("r15") _,
                clobber_abi("C"),
            );
        }
        self.sp.store(0, Relaxed);
        result
    }

    /// Makes the copy return `false`, if `registers` are those of the copying thread. Returns true
    /// if so.
    pub fn end_copy(&self, registers: &mut [i64; 23]) -> bool {
        let (sp, ip) = (self.sp.load(Relaxed), self.ip.load(Relaxed));
        // Only the copying thread has its stack pointer just below the recorded one.
        let is_copying = sp != 0 && sp.wrapping_sub(registers[REG_RSP as usize] as usize) < 8 << 10;
        if is_copying {
            registers[REG_RSP as usize] = sp as i64;
            registers[REG_RIP as usize] = ip as i64;
            registers[REG_RAX as usize] = 0;
        }
        is_copying
    }
}
