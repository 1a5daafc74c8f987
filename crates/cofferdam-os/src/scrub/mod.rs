//! Wiping the traces of a secret: from memory, registers, the stack and the frames of signals.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod cpu;

use std::{mem, ptr};

pub use self::cpu::{clear_registers, wipe_stack};
use crate::thread::stack_left;

/// Allows for the red zone, and for a handler's first frames, which save the registers again.
const AROUND_A_SIGNAL: usize = 2 << 10;

/// Zeroes memory in a way that no compiler leaves out.
///
/// # Safety
/// The bytes are writable by this thread, and nothing else refers to them.
#[inline(always)]
pub unsafe fn wipe(start: *mut u8, length: usize) {
    // SAFETY: passed on to the caller. The empty assembly counts as reading the zeros.
    unsafe {
        start.write_bytes(0, length);
        std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags, readonly));
    }
}

/// Wipes what running a guest has left in this thread's registers and below its stack pointer.
/// `gate_sp` is the lowest stack pointer of the run, if that was one fast-path call with no signal.
#[inline(always)]
pub fn wipe_traces(gate_sp: Option<usize>) {
    const FOR_LEAF_FUNCTIONS: usize = 2 << 10;
    const FOR_THE_MONITOR: usize = 64 << 10;
    const ON_A_COROUTINE: usize = 16 << 10;
    clear_registers();
    let here = (&raw const gate_sp).addr();
    wipe_stack(match gate_sp {
        Some(sp) => here.saturating_sub(sp) + FOR_LEAF_FUNCTIONS,
        None => {
            wipe_top_of_signal_stack(FOR_THE_MONITOR / 2);
            let room = stack_left().map(|left| left.saturating_sub(FOR_LEAF_FUNCTIONS));
            room.map_or(ON_A_COROUTINE, |room| room.min(FOR_THE_MONITOR))
        }
    });
}

/// Wipes the registers that any signal has left on this thread's alternate stack.
#[cold]
pub fn wipe_signal_stack() {
    wipe_top_of_signal_stack(signal_bytes());
}

fn wipe_top_of_signal_stack(bytes: usize) {
    if let SignalStack::Idle { top, size } = SignalStack::current() {
        let length = size.min(bytes);
        // SAFETY: the thread has given this memory over to signals, and is handling none on it.
        unsafe { wipe(top.sub(length), length) };
    }
}

/// How much stack the delivery of a signal uses.
#[cold]
pub fn signal_bytes() -> usize {
    // Kernels that do not say have frames under 4 KiB on x86-64, and under 5 KiB on aarch64.
    // SAFETY: `getauxval` has no preconditions.
    let frame = unsafe { libc::getauxval(libc::AT_MINSIGSTKSZ) } as usize;
    frame.max(5 << 10) + AROUND_A_SIGNAL
}

/// A thread's alternate stack for signals.
pub enum SignalStack {
    None,
    InUse,
    Idle { top: *mut u8, size: usize },
}

impl SignalStack {
    pub fn current() -> Self {
        // SAFETY: zeros are a valid `stack_t`, which the kernel only fills in.
        let (result, stack) = unsafe {
            let mut stack: libc::stack_t = mem::zeroed();
            (libc::sigaltstack(ptr::null(), &mut stack), stack)
        };
        let top = stack.ss_sp.cast::<u8>().wrapping_add(stack.ss_size);
        match stack.ss_flags {
            flags if result != 0 || flags & libc::SS_DISABLE != 0 => Self::None,
            flags if flags & libc::SS_ONSTACK != 0 => Self::InUse,
            _ => Self::Idle { top, size: stack.ss_size },
        }
    }
}
