//! What a host thread needs before it can close key 0.
//!
//! ```text
//!                          gs
//!                           v
//!   | guard | signal stack | Terms | Thread |
//! ```

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{io, ptr};

use cofferdam_os::fork::{self, OnceLock};
use cofferdam_os::pages::{Pages, Source, WRITABLE};
use cofferdam_os::pkey::{Key, KeyRights};
use rustix::mm::{Advice, ProtFlags};

use super::Support;
use super::gate::{self, Context};

const PAGE: usize = 4096;
const SIGNAL_STACK: Range<usize> = PAGE..PAGE + (256 << 10);

/// The most that `kernel.pid_max` can be.
const THREAD_IDS: usize = 1 << 22;

/// Each prepared thread, by its id, which is all that a signal handler can trust at first. The table
/// is sparse, and a forked child finds it empty.
pub(super) static TABLE: AtomicPtr<*mut Thread> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// This thread's pages, and the fork generation in which the kernel was told of them.
    static CURRENT: Cell<(*mut Thread, u32)> = const { Cell::new((ptr::null_mut(), u32::MAX)) };
}

/// What the gate needs while it has the guest's rights. Guests can read this page, and not write it.
#[repr(C, align(4096))]
pub(super) struct Terms {
    /// What the gate must have written to PKRU, on the way in and on the way out.
    pub guest_rights: KeyRights,
    pub host_rights: KeyRights,
    /// Where the gate goes on in the slot.
    pub call_site: usize,
    /// Where the trampolines go on in the gate.
    pub returned: usize,
    pub called: usize,
}

#[repr(C)]
pub(super) struct Thread {
    pub terms: Terms,
    /// Null outside the gate.
    pub running: *mut Context,
    pub host_fs: usize,
    id: usize,
    /// A word that holds this thread's address for as long as it has our signal stack.
    witness: *const usize,
    own_witness: usize,
    pages: Pages,
}

pub(super) fn make_table() -> io::Result<()> {
    if TABLE.load(Ordering::Acquire).is_null() {
        let pages = Pages::new(THREAD_IDS * size_of::<usize>(), WRITABLE, Source::Zeros)?;
        let table = pages.pointer(0..0);
        // SAFETY: zeros are null pointers.
        unsafe { rustix::mm::madvise(table.cast(), pages.len(), Advice::LinuxWipeOnFork) }?;
        std::mem::forget(pages);
        TABLE.store(table.cast(), Ordering::Release);
    }
    Ok(())
}

/// This thread, ready to run guests.
#[inline(always)]
pub(super) fn current(support: &Support) -> io::Result<*mut Thread> {
    match CURRENT.get() {
        (thread, generation)
            // SAFETY: a generation is recorded only with live pages.
            if generation == fork::generation() && unsafe { has_witness(thread) } =>
        {
            Ok(thread)
        }
        _ => prepare(support),
    }
}

#[cold]
fn prepare(support: &Support) -> io::Result<*mut Thread> {
    support.host_rights();
    super::wrap_new_handlers()?;
    if CURRENT.get().0.is_null() {
        CURRENT.set((allocate(support)?, u32::MAX));
    }
    let thread = CURRENT.get().0;
    // SAFETY: the pages are this thread's until it ends, and the table has room for any id.
    unsafe {
        (*thread).id = cofferdam_os::thread::id() as usize;
        TABLE.load(Ordering::Acquire).add((*thread).id).write(thread);
        use_signal_stack(thread)?;
    }
    cofferdam_os::thread::unblock();
    unregister_rseq()?;
    dispatch_below(support.arena_end)?;
    CURRENT.set((thread, fork::generation()));
    Ok(thread)
}

/// Installs our signal stack, in such a way that its removal can be noticed.
///
/// Rust's runtime turns a thread's signal stack off, whichever that is by then, and unmaps its own
/// before the thread's last destructors run. They may still make calls, and asking the kernel each
/// time would cost more than a call. So the stack that ours displaces is marked as a witness.
///
/// # Safety
/// `thread` is this thread's.
unsafe fn use_signal_stack(thread: *mut Thread) -> io::Result<()> {
    // SAFETY: the pages outlive their use as a stack. The displaced one was the kernel's to write,
    // and no handler is on it, or the call would have failed.
    unsafe {
        let (ss_sp, ss_size) = ((*thread).pages.pointer(SIGNAL_STACK).cast(), SIGNAL_STACK.len());
        let mut displaced = std::mem::zeroed();
        check(libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: 0, ss_size }, &mut displaced))?;
        let witness = match displaced.ss_sp {
            start if start == ss_sp && has_witness(thread) => return Ok(()),
            start if start == ss_sp || displaced.ss_flags & libc::SS_DISABLE != 0 => {
                &raw mut (*thread).own_witness
            }
            // The displaced stack's lowest page may be a guard, and its top is the first to be used.
            start => start.byte_add(displaced.ss_size - size_of::<usize>()).cast(),
        };
        witness.write_unaligned(thread.addr());
        (*thread).witness = witness;
    }
    Ok(())
}

/// True if the thread still has our signal stack.
///
/// # Safety
/// `thread` is this thread's, and has had its signal stack.
#[inline(always)]
unsafe fn has_witness(thread: *mut Thread) -> bool {
    // SAFETY: the pages are live, and the signal handler makes up for a witness that is not.
    unsafe { gate::cofferdam_keys_peek((*thread).witness) == thread.addr() }
}

fn allocate(support: &Support) -> io::Result<*mut Thread> {
    let own = SIGNAL_STACK.end..SIGNAL_STACK.end + size_of::<Thread>();
    let pages = Pages::new(own.end, ProtFlags::empty(), Source::Zeros)?;
    let thread = pages.pointer(own.clone()).cast::<Thread>();
    let terms = Terms {
        guest_rights: KeyRights::NONE,
        host_rights: KeyRights::NONE,
        call_site: 0,
        returned: gate::address(gate::cofferdam_keys_returned),
        called: gate::address(gate::cofferdam_keys_called),
    };
    let stack_key = support.stack_key.unwrap_or(Key::HOST);
    // SAFETY: the pages are new, this thread has our keys open, and `rdfsbase` only reads.
    unsafe {
        pages.protect(own.clone(), WRITABLE)?;
        pages.protect_with_key(own.start..own.start + PAGE, WRITABLE, support.gate_key.number())?;
        pages.protect_with_key(SIGNAL_STACK, WRITABLE, stack_key.number())?;
        free_at_exit(thread)?;
        let host_fs;
        asm!("rdfsbase {}", out(reg) host_fs, options(nomem, nostack, preserves_flags));
        thread.write(Thread {
            terms,
            running: ptr::null_mut(),
            host_fs,
            id: 0,
            witness: &raw const (*thread).own_witness,
            own_witness: 0,
            pages,
        });
    }
    Ok(thread)
}

/// Frees the pages when the thread ends. A POSIX key's destructor runs after those of
/// `thread_local!`, which may still make calls.
fn free_at_exit(thread: *mut Thread) -> io::Result<()> {
    unsafe extern "C" fn free(thread: *mut c_void) {
        let thread = thread.cast::<Thread>();
        CURRENT.set((ptr::null_mut(), u32::MAX));
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: the thread is outside the gate, and signals no longer use the pages when they go.
        unsafe {
            libc::sigaltstack(&none, ptr::null_mut());
            let entry = TABLE.load(Ordering::Acquire).add((*thread).id);
            // After a fork, the id may be another thread's.
            if entry.read() == thread {
                entry.write_volatile(ptr::null_mut());
            }
            drop((&raw const (*thread).pages).read());
        }
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: the key is a local, and its values are what `free` expects.
        (unsafe { libc::pthread_key_create(&mut key, Some(free)) } == 0).then_some(key)
    };
    let key = KEY.get_or_init(create).ok_or(io::Error::other("no thread-specific key is left"))?;
    // SAFETY: the key is live.
    match unsafe { libc::pthread_setspecific(key, thread.cast()) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Probes for Syscall User Dispatch, by turning it on for no address at all.
pub(super) fn check_dispatch() -> io::Result<()> {
    dispatch_below(0)
}

/// Turns this thread's system calls from below `address` into `SIGSYS`.
fn dispatch_below(address: usize) -> io::Result<()> {
    const SET_SYSCALL_USER_DISPATCH: c_int = 59;
    const ON: usize = 1;
    // SAFETY: no pointer is passed, and none of our code or the C library's is below `address`.
    check(unsafe {
        libc::prctl(SET_SYSCALL_USER_DISPATCH, ON, address, usize::MAX - address, 0usize)
    })
}

/// Turns restartable sequences off. The kernel writes their area with the guest's rights, and kills
/// the process if it cannot.
fn unregister_rseq() -> io::Result<()> {
    /// An area of the one size that every kernel accepts.
    #[repr(C, align(32))]
    struct Area([u32; 8]);
    const REGISTER: c_int = 0;
    const UNREGISTER: c_int = 1;
    const SIGNATURE: u32 = 0x5305_3053;
    let rseq = |area: usize, length: usize, action: c_int| {
        // SAFETY: the C library copes with an area that is not registered, and ours outlives its use.
        check(unsafe { libc::syscall(libc::SYS_rseq, area, length, action, SIGNATURE) } as c_int)
    };
    if let Some(offset) = c_library_variable::<isize>(c"__rseq_offset") {
        // SAFETY: `pthread_self` has no preconditions.
        let area = (unsafe { libc::pthread_self() } as usize).wrapping_add_signed(offset);
        let size = c_library_variable::<u32>(c"__rseq_size").unwrap_or(0) as usize;
        let lengths = [32, size, size.next_multiple_of(32)];
        lengths.into_iter().any(|length| rseq(area, length, UNREGISTER).is_ok());
    }
    // Registering a probe succeeds only if no other area is left.
    let mut probe = Area([0; 8]);
    let probe = (&raw mut probe.0).expose_provenance();
    match rseq(probe, size_of::<Area>(), REGISTER) {
        Ok(()) => rseq(probe, size_of::<Area>(), UNREGISTER),
        Err(cause) if cause.raw_os_error() != Some(libc::EINVAL) => Ok(()),
        Err(_) => Err(io::Error::other(
            "it has restartable sequences that are not the C library's: turn them off, as in \
             tcmalloc's per-CPU caches",
        )),
    }
}

fn c_library_variable<T: bytemuck::Pod>(name: &CStr) -> Option<T> {
    // SAFETY: the callers name variables of the type that they ask for.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<T>().as_ref().copied() }
}

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
