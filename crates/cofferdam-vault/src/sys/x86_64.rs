//! Registers and stacks on x86-64.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;
use std::ptr;

/// Calls `function(argument)` with the stack pointer at `top`.
///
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
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Finds out, with no system call, whether a signal was delivered.
///
/// Linux clears a thread's pointer to its restartable sequence whenever it preempts the thread or
/// gives it a signal. So the pointer is set to a sequence of no instructions, and read again later.
#[derive(Clone, Copy, Hash)]
pub(super) struct SignalDetector {
    /// The offset of the C library's `struct rseq` from the thread pointer.
    offset: isize,
}

#[repr(C, align(32))]
struct Sequence {
    version_and_flags: u64,
    start: &'static u32,
    length: u64,
    /// The kernel requires the C library's signature just before this address.
    abort: &'static u32,
}

static SIGNED: [u32; 2] = [0x5305_3053, 0];
static EMPTY: Sequence =
    Sequence { version_and_flags: 0, start: &SIGNED[1], length: 0, abort: &SIGNED[1] };

impl SignalDetector {
    /// `None` with a C library from before 2.35.
    pub fn find() -> Option<Self> {
        // SAFETY: glibc declares `__rseq_offset` as a `ptrdiff_t`.
        let offset = unsafe {
            libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>().as_ref()
        };
        offset.map(|&offset| Self { offset })
    }

    #[inline(always)]
    pub fn arm(self) {
        let sequence = ptr::from_ref(&EMPTY);
        // SAFETY: the field is for any code on this thread to set, and the sequence is valid.
        unsafe { asm!("mov fs:[{} + 8], {}", in(reg) self.offset, in(reg) sequence) };
    }

    /// True if it is certain that no signal has come since [`arm`](Self::arm).
    #[inline(always)]
    pub fn saw_no_signal(self) -> bool {
        let (cpu, sequence): (i32, *const Sequence);
        // SAFETY: as above.
        unsafe {
            asm!(
                "mov {cpu:e}, fs:[{offset} + 4]",
                "mov {sequence}, fs:[{offset} + 8]",
                "mov qword ptr fs:[{offset} + 8], 0",
                offset = in(reg) self.offset,
                cpu = out(reg) cpu,
                sequence = out(reg) sequence,
            );
        }
        // The CPU's number is negative unless the area is registered with the kernel.
        cpu >= 0 && ptr::eq(sequence, &EMPTY)
    }
}
