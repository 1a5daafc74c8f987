//! Claiming the signals that translated code, or a copy to or from its slot, has caused.

use std::ffi::c_int;
use std::io;

use cofferdam_os::signals::{self, Claim};
use libc::{REG_EFL, REG_ERR, REG_RIP, REG_RSP, mcontext_t, siginfo_t};

use super::code::CODE_BYTES;
use super::{gate, seat, slot};
use crate::engine::sys::Caught;

pub(super) fn install() -> io::Result<()> {
    static CLAIM: Claim = claim;
    // SAFETY: `claim` takes no lock, and resumes a thread only at the gate's exit or a copy's end.
    unsafe { signals::CLAIMS.add(&CLAIM) };
    signals::install()
}

/// # Safety
/// As for [`Claim`].
unsafe fn claim(signal: c_int, info: &siginfo_t, state: &mut mcontext_t) -> bool {
    let registers = &mut state.gregs;
    // SAFETY: it is a plain word, whichever variant the kernel filled in.
    let address = unsafe { info.si_addr().addr() };
    let (ip, sp) = (registers[REG_RIP as usize] as usize, registers[REG_RSP as usize] as usize);

    if let Some((context, gate)) = seat::of_stack(sp) {
        // SAFETY: this thread is on the context's private stack, so it is inside `GuestThread::enter`.
        let context = unsafe { &mut *context };
        let is_step = signal == libc::SIGTRAP && info.si_code == libc::TRAP_TRACE;
        let in_guest = context.code.iter().any(|&start| ip.wrapping_sub(start) < CODE_BYTES)
            || gate.guest_part().contains(&ip);
        if in_guest || is_step {
            registers[REG_EFL as usize] &= !gate::TRAP_FLAG as i64;
        }
        if in_guest {
            let error = registers[REG_ERR as usize] as u64;
            context.caught = Caught { signal, code: info.si_code, address, error, ip };
            registers[REG_RIP as usize] = gate::address(gate.exit) as i64;
        }
        return in_guest || is_step;
    }

    // SAFETY: the slot is live, unless the host is using its memory while it drops it.
    let rescue = slot::rescue_of_memory(address).map(|rescue| unsafe { &*rescue });
    matches!(signal, libc::SIGSEGV | libc::SIGBUS)
        && rescue.is_some_and(|rescue| rescue.end_copy(registers))
}
