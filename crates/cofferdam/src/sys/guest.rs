//! This crate's code, when it finds itself inside a domain.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam_runtime::monitor::host_call::{AT_HOST_CALL, REFUSED};

const UNKNOWN: usize = 0;
const IN_THE_HOST: usize = 1;

/// The address to which host calls go, or one of the above.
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
    // SAFETY: it only reads the auxiliary vector, and gives 0 for an entry that is not there.
    let trampoline = (unsafe { libc::getauxval(AT_HOST_CALL) } as usize).max(IN_THE_HOST);
    TRAMPOLINE.store(trampoline, Relaxed);
    trampoline
}

/// Whether the caller is running inside a domain.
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

/// Makes a host call with the address and length of `bytes`, and two numbers. Given those, none of this
/// crate's services writes.
pub(crate) fn tell(service: u64, bytes: &[u8], [c, d]: [u64; 2]) -> u64 {
    // SAFETY: the host only reads `bytes`.
    unsafe {
        host_call(service, [bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64, c, d, 0])
    }
}

/// Has the host fill `buffer`.
pub(crate) fn ask(service: u64, buffer: &mut [u8]) -> u64 {
    let address = buffer.as_mut_ptr().expose_provenance() as u64;
    // SAFETY: the host writes no more than this length there.
    unsafe { host_call(service, [address, buffer.len() as u64, 0, 0, 0]) }
}

/// The arguments of a sandboxed call. Only the host can make one, by calling an entry.
#[repr(C)]
pub struct Inbox {
    start: *mut u8,
    length: usize,
}

impl Inbox {
    #[inline(always)]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the host has filled this memory for this call alone, and never passes null.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

/// The bytes of a Region that the host has granted for the call in progress.
pub(crate) struct Granted(usize, usize);

impl Granted {
    /// Takes the address and the length from the host's own message.
    pub fn new([address, length]: [u64; 2]) -> Self {
        assert!(is_guest());
        Self(address as usize, length as usize)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the Region is mapped there, and its owner has lent it to this call.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.0), self.1) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. The body gets this far only with a Region that was lent mutably.
        unsafe {
            std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.0), self.1)
        }
    }
}

/// Has the guest's `malloc` keep what is freed, and get `ahead` bytes of heap now. Growing the heap
/// in a call costs system calls and page faults, and in a transient domain it does so every time.
pub(crate) fn keep_heap(ahead: usize) {
    const LARGEST_THRESHOLD: i32 = 32 << 20;
    // SAFETY: these only tune the allocator, and free what they allocate.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_THRESHOLD);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGEST_THRESHOLD);
        libc::free(std::hint::black_box(libc::malloc(ahead)));
    }
}
