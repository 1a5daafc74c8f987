//! The handler itself: offering a signal to the engines, and else passing it to the host's handler.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use libc::{mcontext_t, sigaction, siginfo_t, ucontext_t};

use super::install::{Displaced, displaced, first_word, our_action, set_action};
use super::{CLAIMS, FATAL_ADDRESSES, HANDLED, INTERRUPT, is_tagged, set_mask};
use crate::pkey;

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Our handler has one entry point for each time that it is put in front. A host that saved an
/// entry point, to chain to or to restore, thus reaches the handlers that were behind it then.
pub(super) const ENTRIES: [Handler; 8] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
];

unsafe extern "C" fn enter<const ENTRY: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    frame: *mut c_void,
) {
    // SAFETY: the caller passes a signal handler's arguments.
    unsafe { handle(signal, info, frame, ENTRY) }
}

/// # Safety
/// The first three arguments are those of a signal handler.
unsafe fn handle(signal: c_int, info: *mut siginfo_t, frame: *mut c_void, entry: usize) {
    // SAFETY: the kernel, or a handler that chains to ours, passes a signal's details and frame.
    unsafe {
        let frame = frame.cast::<ucontext_t>();
        if signal == INTERRUPT {
            // Our interrupt loses its tag if it cannot be queued, or merges with the host's
            // `SIGURG`. So an untagged one stops the guest too, which does no harm.
            if !is_tagged(&*info) {
                pass_on(signal, info, frame, entry);
            }
            claim(signal, &*info, &mut (*frame).uc_mcontext);
        } else if signal == libc::SIGSEGV && pkey::let_read(info, frame) {
            // The read is tried again.
        } else if (*info).si_code <= 0 {
            pass_on(signal, info, frame, entry);
        } else if !claim(signal, &*info, &mut (*frame).uc_mcontext) {
            let address = (*info).si_addr().addr();
            match signal == libc::SIGSEGV && FATAL_ADDRESSES.iter().any(|it| it(address)) {
                // No other handler may let the process go on, nor may a scope that opens meanwhile.
                true => die(signal, true),
                false => pass_on(signal, info, frame, entry),
            }
        }
    }
}

/// # Safety
/// As for [`Claim`](super::Claim).
unsafe fn claim(signal: c_int, info: &siginfo_t, state: &mut mcontext_t) -> bool {
    // SAFETY: passed on to the caller.
    CLAIMS.iter().any(|claim| unsafe { claim(signal, info, state) })
}

/// Does what would have happened without our handler.
///
/// # Safety
/// The arguments are those of a signal handler.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, frame: *mut ucontext_t, entry: usize) {
    let Some(index) = HANDLED.iter().position(|&handled| handled == signal) else { return };
    // SAFETY: the handlers are called as their flags say.
    unsafe {
        // A handler that we displaced may chain back to us. The frame's `uc_link`, which the
        // kernel clears and ignores, remembers how far down the chain this signal has come.
        let tried = (*frame).uc_link;
        let mut next = match tried.addr().checked_sub(1) {
            None => Some(entry),
            Some(tried) => tried.checked_sub(1).map(|older| older.min(entry)),
        };
        // A handler that was installed after ours may instead restore ours, and raise the signal
        // again.
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        while let Some(entry @ 1..) = next
            && (*info).si_code == libc::SI_TKILL
            && displaced(index, entry)
                .is_some_and(|it| it.busy_on.load(Ordering::Relaxed) == thread)
        {
            next = Some(entry - 1);
        }
        let node = next.and_then(|entry| displaced(index, entry)).filter(|node| {
            !node.spent.fetch_or(node.action.sa_flags & libc::SA_RESETHAND != 0, Ordering::Relaxed)
        });
        let was_sent = (*info).si_code <= 0;
        match node.map(|node| (node, node.action.sa_sigaction)) {
            None | Some((_, libc::SIG_DFL | libc::SIG_IGN)) if signal == INTERRUPT => {}
            Some((_, libc::SIG_IGN)) if was_sent => {}
            None | Some((_, libc::SIG_DFL | libc::SIG_IGN)) => die(signal, was_sent),
            Some((node, handler)) => {
                let mask = set_mask(mask_for(&node.action, signal, frame));
                (*frame).uc_link = ptr::without_provenance_mut(next.map_or(0, |entry| entry + 1));
                // A handler without `SA_SIGINFO` ignores the other two arguments.
                let handler: unsafe extern "C" fn(c_int, *mut siginfo_t, *mut ucontext_t) =
                    mem::transmute(handler);
                node.busy_on.store(if was_sent { 0 } else { thread }, Ordering::Relaxed);
                handler(signal, info, frame);
                node.busy_on.store(0, Ordering::Relaxed);
                (*frame).uc_link = tried;
                if was_sent {
                    stay_in_front(signal, node, entry);
                }
                set_mask(mask);
            }
        }
    }
}

// These are never inlined into `pass_on`, which may nest several deep on a small signal stack.

#[inline(never)]
fn die(signal: c_int, was_sent: bool) {
    // SAFETY: the default action is always valid.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        // A fault comes again by itself, with its details intact for the core dump.
        if was_sent || signal == libc::SIGTRAP {
            libc::raise(signal);
        }
    }
}

/// Installs our handler again if the host's has reset the action. That handler expects a fault to
/// recur and end the process, but a signal that was sent does not recur.
#[inline(never)]
fn stay_in_front(signal: c_int, handler: &Displaced, entry: usize) {
    if set_action(signal, None).is_ok_and(|now| now.sa_sigaction == libc::SIG_DFL) {
        handler.spent.store(true, Ordering::Relaxed);
        let _ = set_action(signal, Some(&our_action(&handler.action, entry)));
    }
}

/// The mask that the kernel would have given a handler.
///
/// # Safety
/// `frame` is a signal's.
unsafe fn mask_for(action: &sigaction, signal: c_int, frame: *const ucontext_t) -> u64 {
    let own = u64::from(action.sa_flags & libc::SA_NODEFER == 0) << (signal - 1);
    // SAFETY: the frame's set is at least a word long.
    own | first_word(&action.sa_mask) | unsafe { *(&raw const (*frame).uc_sigmask).cast::<u64>() }
}
