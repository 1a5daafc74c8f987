//! The keys engine's hooks in the signal handler. A guest's own faults are claimed earlier, in `wrap`.

use std::ffi::c_int;

use cofferdam_os::signals::{CLAIMS, Claim, WRAPPERS, Wrapper};
use libc::{REG_RIP, mcontext_t, siginfo_t};

use super::{arena, gate, wrap};

pub(super) fn add_hooks() {
    static CLAIM: Claim = claim;
    static WRAPPER: Wrapper = Wrapper {
        signal: libc::SIGSYS,
        wrap: wrap::wrap,
        unwrap: wrap::unwrapped,
        wrap_installed: || wrap::wrap_handlers().map(drop),
    };
    // SAFETY: `claim` takes no lock, and resumes a thread only where its own copy or peek has said.
    // The wrapper puts in an action only a stub that goes on to the action's own handler.
    unsafe {
        CLAIMS.add(&CLAIM);
        WRAPPERS.add(&WRAPPER);
    }
}

/// Ends the host's copy or peek that has met a guest's inaccessible page.
///
/// # Safety
/// As for [`Claim`].
unsafe fn claim(signal: c_int, info: &siginfo_t, state: &mut mcontext_t) -> bool {
    // SAFETY: it is a plain word, whichever variant the kernel filled in.
    let address = unsafe { info.si_addr().addr() };
    matches!(signal, libc::SIGSEGV | libc::SIGBUS)
        && (gate::skip_peek(&mut state.gregs[REG_RIP as usize])
            || arena::rescue_at(address).is_some_and(|rescue| rescue.end_copy(&mut state.gregs)))
}
