//! Our entry in front of every signal handler in the process.
//!
//! A handler that interrupts a guest would start on the guest's stack, with its `fs`, and with
//! neither accessible. So each handler is replaced by a stub of its own that puts this right first.
//! A host that saves a stub, to restore it or to chain to it, gets just that handler.
//!
//! Before Linux 6.12 the signal stack has a key, which is closed when a handler starts, and a second
//! signal at that moment would be fatal. There the kernel blocks them all, and the entry then sets
//! the mask that the host asked for.

use std::arch::global_asm;
use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::{io, ptr};

use cofferdam_os::fork::Mutex;
use cofferdam_os::pkey::Key;
use cofferdam_os::signals::set_mask;
use libc::{siginfo_t, ucontext_t};

use super::claim::{Frame, Verdict};
use super::thread::{TABLE, Thread};
use super::{SUPPORT, Support, gate};
use crate::arch::RED_ZONE;

const STUBS: usize = 256;
const STUB_BYTES: usize = 16;

/// Flags in [`HANDLERS`]: the host did not ask for the signal stack, or did ask for `SA_NODEFER`.
const ON_ORDINARY_STACK: usize = 1 << 63;
const MAY_NEST: usize = 1 << 62;
const ADDRESS: usize = !(ON_ORDINARY_STACK | MAY_NEST);

/// The signals that no mask blocks.
const UNBLOCKABLE: u64 = 1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1);

/// The handler behind each stub. An entry is written once.
static HANDLERS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];

/// The mask that each handler asked for, with [`UNBLOCKABLE`] to show that it has been written.
static MASKS: [AtomicU64; STUBS] = [const { AtomicU64::new(0) }; STUBS];

/// The bits of PKRU that keep a handler from its own stack.
static STACK_KEY_BITS: AtomicU32 = AtomicU32::new(0);

/// What the entry has pushed. The return address follows.
#[repr(C)]
struct Arrival {
    signal: usize,
    info: *mut siginfo_t,
    frame: *mut ucontext_t,
    /// Nonzero if `found_fs` is to be put back.
    restores_fs: usize,
    found_fs: usize,
    /// How far this record moves after the handler, and its length with the kernel's frame.
    way_back: isize,
    length: usize,
}

/// What the entry does next: moves its stack pointer, and calls the handler unless that is zero.
#[repr(C)]
struct Onward {
    handler: usize,
    moved_by: isize,
}

global_asm!(
    include_str!("wrap.s"),
    stubs = const STUBS,
    stub_bytes = const STUB_BYTES,
    gettid = const libc::SYS_gettid,
    alignment_flag = const gate::ALIGNMENT_FLAG,
    host_fs = const offset_of!(Thread, host_fs),
    table = sym TABLE,
    stack_key_bits = sym STACK_KEY_BITS,
    arrive = sym arrive,
    shift = sym shift,
);

unsafe extern "C" {
    fn cofferdam_keys_stubs();
}

/// The kernel's `sigaction`, used directly since the C library hides its own signals' handlers.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

pub(super) fn open_at_entry(stack_key: Option<Key>) {
    STACK_KEY_BITS.store(stack_key.map_or(0, Key::bits), Ordering::Release);
}

fn has_stack_key() -> bool {
    STACK_KEY_BITS.load(Ordering::Acquire) != 0
}

/// The handler that `address` stands for.
pub(crate) fn unwrapped(address: usize) -> usize {
    let index = address.wrapping_sub(gate::address(cofferdam_keys_stubs)) / STUB_BYTES;
    HANDLERS.get(index).map_or(address, |entry| entry.load(Ordering::Acquire) & ADDRESS)
}

/// Wraps a handler before it is installed, so that it is never bare. This is async-signal-safe.
pub(crate) fn wrap(new: &mut libc::sigaction) {
    // SAFETY: the first word of a set is the kernel's.
    let mask = unsafe { &mut *(&raw mut new.sa_mask).cast::<u64>() };
    let action =
        Action { handler: new.sa_sigaction, flags: new.sa_flags as u64, restorer: 0, mask: *mask };
    // With no stub left, the next look at all handlers fails.
    if let (Some(_), Some(action)) = (SUPPORT.get(), wrapped(action)) {
        (new.sa_sigaction, new.sa_flags) = (action.handler, action.flags as c_int);
        *mask = action.mask;
    }
}

/// Wraps every installed handler, once the engine is in use. Returns `true` if any was bare.
pub(crate) fn wrap_handlers() -> io::Result<bool> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if SUPPORT.get().is_none() {
        return Ok(false);
    }
    let _guard = ONE_AT_A_TIME.lock();
    let too_many =
        || io::Error::other(format!("the host has used over {STUBS} different handlers"));
    let mut found = false;
    for signal in 1..=64 {
        let mut action = exchange(signal, None)?;
        if signal == libc::SIGSYS && action.handler <= libc::SIG_IGN {
            // SAFETY: the handler is async-signal-safe. The C library supplies the restorer.
            unsafe { libc::sigaction(signal, &for_stray_system_calls(), ptr::null_mut()) };
            action = exchange(signal, None)?;
        }
        let mut installed = action;
        loop {
            let wanted = wrapped(action).ok_or_else(too_many)?;
            if wanted == installed {
                break;
            }
            let displaced = exchange(signal, Some(&wanted))?;
            // If the host has changed it meanwhile, its change is the one to wrap.
            if displaced != installed {
                action = displaced;
            }
            (installed, found) = (wanted, true);
        }
    }
    Ok(found)
}

fn for_stray_system_calls() -> libc::sigaction {
    extern "C" fn die(signal: c_int) {
        // SAFETY: both are async-signal-safe.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    // SAFETY: zeros are a valid `sigaction`.
    libc::sigaction { sa_sigaction: die as *const () as usize, ..unsafe { std::mem::zeroed() } }
}

/// `action` behind a stub, or `None` if no stub is left.
fn wrapped(action: Action) -> Option<Action> {
    const NEEDED: u64 = (libc::SA_ONSTACK | libc::SA_SIGINFO) as u64;
    let mask = if has_stack_key() { !UNBLOCKABLE } else { action.mask };
    let as_stub = |handler| Action { handler, flags: action.flags | NEEDED, mask, ..action };
    if action.handler <= libc::SIG_IGN {
        return Some(action);
    } else if unwrapped(action.handler) != action.handler {
        // A host that restores a handler with `signal` drops the flags and the mask.
        return Some(as_stub(action.handler));
    }
    let has = |flag: c_int| action.flags & flag as u64 != 0;
    let entry = action.handler
        | if has(libc::SA_ONSTACK) { 0 } else { ON_ORDINARY_STACK }
        | if has(libc::SA_NODEFER) { MAY_NEST } else { 0 };
    let asked = action.mask | UNBLOCKABLE;
    let fits = |(handler, mask): (&AtomicUsize, &AtomicU64)| {
        let taken = handler.compare_exchange(0, entry, Ordering::AcqRel, Ordering::Acquire);
        if taken.is_ok() {
            mask.store(asked, Ordering::Release);
        }
        taken.err().is_none_or(|other| other == entry && mask.load(Ordering::Acquire) == asked)
    };
    let index = HANDLERS.iter().zip(&MASKS).position(fits)?;
    Some(as_stub(gate::address(cofferdam_keys_stubs) + index * STUB_BYTES))
}

fn exchange(signal: c_int, new: Option<&Action>) -> io::Result<Action> {
    let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), Action::default());
    // SAFETY: both are laid out as the kernel expects, and a stub ends in the handler that it hides.
    match unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &raw mut old, 8usize) } {
        0 => Ok(old),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Decides what becomes of a signal. It runs with the host's `fs`, and `thread` is null
/// unless this thread has run guests.
///
/// # Safety
/// Only the entry calls it.
unsafe extern "C" fn arrive(arrival: *mut Arrival, stub: usize, thread: *mut Thread) -> Onward {
    SUPPORT.get().map(Support::host_rights);
    let entry = HANDLERS[stub].load(Ordering::Acquire);
    let mut onward = Onward { handler: entry & ADDRESS, moved_by: 0 };
    // SAFETY: the entry passes what it has pushed, and this thread's own pages. A frame is used
    // only where it must be one: a host that chains to a plain handler passes a number alone.
    unsafe {
        let Arrival { signal, info, frame, found_fs, .. } = *arrival;
        let is_from_kernel = frame.addr() == arrival.add(1).addr() + size_of::<usize>();
        let has_wrong_fs = !thread.is_null() && found_fs != (*thread).host_fs;
        (*arrival).restores_fs = has_wrong_fs.into();
        let is_inside = !thread.is_null() && !(*thread).running.is_null();
        if is_inside {
            (*(*thread).running).left_no_trace = false;
        }
        let has_frame = is_from_kernel || is_inside && Frame::is_wanted(signal as c_int);
        if !has_frame {
            return onward;
        }
        let mut frame = Frame::new(signal as c_int, info, frame);
        if frame.is_reminder() {
            onward.handler = 0;
        }
        let mut free_below = frame.sp().wrapping_sub(RED_ZONE as usize);
        let mut may_move = is_from_kernel && entry & ON_ORDINARY_STACK != 0;
        if is_inside {
            match frame.claim(thread, has_wrong_fs) {
                Verdict::Ours => {
                    // In the gate an interrupt stops nothing, so the guest's `fs` is put back here.
                    if let Some(fs) = (*(*thread).running).displaced_fs.take() {
                        ((*arrival).restores_fs, (*arrival).found_fs) = (1, fs);
                    }
                    return Onward { handler: 0, ..onward };
                }
                Verdict::Healed => {
                    if has_wrong_fs {
                        (*(*thread).running).displaced_fs = Some(found_fs);
                    }
                    (*arrival).restores_fs = 0;
                    return Onward { handler: 0, ..onward };
                }
                Verdict::InGuest => free_below = (*(*thread).running).host_sp - RED_ZONE as usize,
                Verdict::InHost => may_move = false,
            }
        }
        let own = u64::from(entry & MAY_NEST == 0) << (signal.wrapping_sub(1) % 64);
        let mask = frame.mask() | MASKS[stub].load(Ordering::Acquire) | own;
        if may_move {
            onward.moved_by = move_frame(arrival, &frame, free_below);
            // Before Linux 6.12, the end of a signal reads the frame with the guest's rights.
            if is_inside && has_stack_key() {
                (*arrival.wrapping_byte_offset(onward.moved_by)).way_back = -onward.moved_by;
            }
        }
        if is_from_kernel && has_stack_key() {
            set_mask(mask);
        }
    }
    onward
}

/// Copies all that is on the signal stack to where the kernel would have put it for the host, if
/// the kernel has switched stacks. Returns the distance.
///
/// # Safety
/// The frame follows `arrival`, and the stack below `free_below` is this thread's and unused.
unsafe fn move_frame(arrival: *mut Arrival, frame: &Frame, free_below: usize) -> isize {
    const XSAVE_ALIGNMENT: isize = 64;
    let stack = frame.signal_stack();
    if !stack.contains(&arrival.addr()) || stack.contains(&frame.sp()) {
        return 0;
    }
    let distance = free_below.wrapping_sub(stack.end) as isize & -XSAVE_ALIGNMENT;
    // SAFETY: the two stacks are apart, and the caller vouches for both.
    unsafe {
        (*arrival).length = stack.end - arrival.addr();
        shift(arrival, distance);
    }
    distance
}

/// Copies `arrival` and the kernel's frame by `distance`, and adjusts the pointers in them.
///
/// # Safety
/// `arrival` has its length, and as many bytes at that distance are apart from it and unused.
unsafe extern "C" fn shift(arrival: *mut Arrival, distance: isize) {
    let moved = arrival.wrapping_byte_offset(distance);
    // SAFETY: the caller vouches for the bytes, and the pointers lead into the copy once they are moved.
    unsafe {
        ptr::copy_nonoverlapping(arrival.cast::<u8>(), moved.cast(), (*arrival).length);
        (*moved).info = (*moved).info.wrapping_byte_offset(distance);
        (*moved).frame = (*moved).frame.wrapping_byte_offset(distance);
        let vectors = &raw mut (*(*moved).frame).uc_mcontext.fpregs;
        *vectors = (*vectors).wrapping_byte_offset(distance);
    }
}
