//! Says why the interpreter has crashed, if its own native code has followed a handle.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::handle;

const MESSAGE: &str = "cofferdam: native code outside the domain crashed while it held a pointer into \
    a cofferdam.CDLL's memory, which only that library can follow. Free it with the same library's \
    `free`, or copy from it with ctypes.string_at\n";

static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

#[cfg(target_arch = "x86_64")]
fn holds_a_handle(info: &libc::siginfo_t, context: &libc::mcontext_t) -> bool {
    // The CPU does not say which address it was, if it is one that cannot be mapped.
    let general = &context.gregs[..libc::REG_RIP as usize];
    info.si_code == libc::SI_KERNEL && general.iter().any(|word| handle::is(word.cast_unsigned()))
}

#[cfg(target_arch = "aarch64")]
fn holds_a_handle(info: &libc::siginfo_t, context: &libc::mcontext_t) -> bool {
    info.si_code > 0 && context.regs.iter().any(|&word| handle::is(word))
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Full = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let Some(earlier) = EARLIER.get() else { return };
    // SAFETY: the kernel's arguments are valid, each call is safe in a handler, and the earlier
    // handler has the signature that its flags declare.
    unsafe {
        if holds_a_handle(&*info, &(*context.cast::<libc::ucontext_t>()).uc_mcontext) {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        }
        match earlier.sa_sigaction {
            libc::SIG_IGN if (*info).si_code <= 0 => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                // A fault comes again by itself, with its details intact for the core dump.
                if (*info).si_code <= 0 {
                    libc::raise(signal);
                }
            }
            full if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Full>(full)(signal, info, context);
            }
            plain => std::mem::transmute::<usize, extern "C" fn(c_int)>(plain)(signal),
        }
    }
}

/// Installs the handler. Call it before the core installs its own, which goes in front and passes
/// on the host's own faults.
pub fn explain_stray_handles() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that its flags
    // declare.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action);
        if EARLIER.set(action).is_ok() {
            action.sa_sigaction = on_fault as *const () as usize;
            action.sa_flags |= libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
        }
    }
}
