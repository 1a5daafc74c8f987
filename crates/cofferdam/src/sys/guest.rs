//! The guest's side of host calls, for when this crate's own code runs inside a domain.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam_os::host::start::host_call_entry;
use cofferdam_runtime::monitor::host_call::REFUSED;

const UNKNOWN: usize = 0;
const IN_THE_HOST: usize = 1;

/// The address to which host calls go, or `UNKNOWN` or `IN_THE_HOST`.
static TRAMPOLINE: AtomicUsize = AtomicUsize::new(UNKNOWN);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn start() {
        if !is_guest() {
            cofferdam_os::host::loaded::keep_own_files();
        }
    }
    start
};

#[inline(always)]
fn trampoline() -> usize {
    match TRAMPOLINE.load(Relaxed) {
        UNKNOWN => find_trampoline(),
        known => known,
    }
}

#[cold]
fn find_trampoline() -> usize {
    let trampoline = host_call_entry().unwrap_or(IN_THE_HOST);
    TRAMPOLINE.store(trampoline, Relaxed);
    trampoline
}

/// True if the caller is running inside a domain.
#[inline(always)]
pub fn is_guest() -> bool {
    trampoline() != IN_THE_HOST
}

/// Asks the host for a service. Outside a domain, the answer is [`REFUSED`].
///
/// # Safety
/// The arguments must be what the service expects, since the host may write through them.
pub unsafe fn host_call(service: u64, [a, b, c, d, e]: [u64; 5]) -> u64 {
    type HostCall = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
    match trampoline() {
        IN_THE_HOST => REFUSED,
        // SAFETY: the host gave this address for a callback of this type.
        trampoline => unsafe {
            std::mem::transmute::<usize, HostCall>(trampoline)(service, a, b, c, d, e)
        },
    }
}

/// Makes a host call with the address and length of `bytes`, and two numbers. `service` must be
/// one that only reads the guest's memory.
pub(crate) fn tell(service: u64, bytes: &[u8], [c, d]: [u64; 2]) -> u64 {
    // SAFETY: the host only reads `bytes`.
    unsafe {
        host_call(service, [bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64, c, d, 0])
    }
}
