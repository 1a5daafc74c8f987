//! Signals that arrive while a thread is inside the gate.

use std::ffi::c_int;
use std::ops::Range;

use cofferdam_os::pkey::{Key, KeyRights};
use cofferdam_os::signals::{self, HANDLED, INTERRUPT};
use libc::{REG_CSGSFS, REG_EFL, REG_ERR, REG_RIP, REG_RSP, siginfo_t, ucontext_t};

use super::gate::{self, Context};
use super::thread::Thread;
use crate::arch::linux::SYSCALL_BYTES;
use crate::engine::sys::{Caught, set_gs};

/// The interrupt that a signal handler sends to its own thread. It is not [`INTERRUPT`], since only
/// `SIGSYS` is sure to reach our entry.
const REMINDER: c_int = libc::SIGSYS;

const SEGV_ACCERR: c_int = 2;
const SEGV_PKUERR: c_int = 4;
const SYS_USER_DISPATCH: c_int = 2;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// The segments of 64-bit user code.
pub(super) const CODE_SEGMENT: u64 = 0x33;
pub(super) const STACK_SEGMENT: u64 = 0x2b;

const PAGE: usize = 4096;

/// How far from its stack pointer a handler of the host's is taken to be using its stack.
const LARGEST_FRAME: usize = 1 << 20;

/// Where a frame holds each general register, by its number.
const GENERAL: [c_int; 16] = {
    use libc::*;
    let low = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    let mut all = [0; 16];
    let mut number = 0;
    while number < 8 {
        (all[number], all[number + 8]) = (low[number], REG_R8 + number as c_int);
        number += 1;
    }
    all
};

/// Whose signal it was, and what it stopped.
pub(super) enum Verdict {
    /// The signal was the engine's, and has been dealt with.
    Ours,
    /// The signal stopped an unwrapped handler, which is to go on with the host's `fs`.
    Healed,
    /// The signal is the host's, and has stopped the guest or the gate.
    InGuest,
    /// The signal is the host's, and has stopped a signal handler.
    InHost,
}

/// A signal, and the state of this thread where it stopped.
pub(super) struct Frame {
    signal: c_int,
    info: *mut siginfo_t,
    state: *mut ucontext_t,
}

impl Frame {
    /// True if a guest can cause `signal`, or be its target. A host's handler that chains to ours
    /// for such a signal passes the frame on.
    pub fn is_wanted(signal: c_int) -> bool {
        signal == libc::SIGSYS || HANDLED.contains(&signal)
    }

    /// # Safety
    /// The arguments are those of a signal handler that is running on this thread.
    pub unsafe fn new(signal: c_int, info: *mut siginfo_t, state: *mut ucontext_t) -> Self {
        Self { signal, info, state }
    }

    /// True for a [`REMINDER`] that we have sent, which no handler of the host's may see.
    pub fn is_reminder(&self) -> bool {
        // SAFETY: the details are valid.
        self.signal == REMINDER && signals::is_tagged(unsafe { &*self.info })
    }

    pub fn sp(&self) -> usize {
        self.get(REG_RSP) as usize
    }

    /// The signals that were blocked where the thread stopped.
    pub fn mask(&self) -> u64 {
        // SAFETY: the frame is valid, and the first word of the mask is the kernel's.
        unsafe { *(&raw const (*self.state).uc_sigmask).cast::<u64>() }
    }

    pub fn signal_stack(&self) -> Range<usize> {
        // SAFETY: the frame is valid.
        let stack = unsafe { (*self.state).uc_stack };
        stack.ss_sp.addr()..stack.ss_sp.addr() + stack.ss_size
    }

    /// Decides whose signal this is, and makes the guest leave if it is ours.
    ///
    /// # Safety
    /// `thread` is this thread, and is inside the gate.
    pub unsafe fn claim(&mut self, thread: *mut Thread, has_wrong_fs: bool) -> Verdict {
        // SAFETY: inside the gate, nothing else refers to the context. The details are valid.
        let (context, info) = unsafe { (&mut *(*thread).running, &*self.info) };
        let ip = self.get(REG_RIP) as usize;
        let in_gate = gate::code().contains(&ip);
        if self.is_reminder() {
            self.signal = INTERRUPT;
        }
        // Keys do not stop a guest from jumping to the host's code, where it has its own rights.
        if !in_gate && !context.slot.contains(&ip) && self.rights().0 & Key::HOST.bits() == 0 {
            // SAFETY: the thread's pages are live.
            return self.heal(context, unsafe { (*thread).terms.guest_rights }, has_wrong_fs);
        }
        let is_ours = match self.signal {
            INTERRUPT => signals::is_tagged(info),
            libc::SIGSYS => info.si_code == SYS_USER_DISPATCH,
            signal => HANDLED.contains(&signal) && info.si_code > 0,
        };
        // An interrupt in the gate is lost, and sent again. One with no tag may be ours too.
        if if self.signal == INTERRUPT { !in_gate } else { is_ours } {
            // SAFETY: as above.
            unsafe { self.catch(context, thread, in_gate) };
        }
        if is_ours { Verdict::Ours } else { Verdict::InGuest }
    }

    /// Records the guest's state, and sends the thread to the way out of the gate.
    ///
    /// # Safety
    /// `thread` is this thread.
    unsafe fn catch(&mut self, context: &mut Context, thread: *mut Thread, in_gate: bool) {
        // SAFETY: these are plain words, whichever variant the kernel filled in.
        let (code, address, abi) = unsafe {
            (
                (*self.info).si_code,
                (*self.info).si_addr().addr(),
                self.info.cast::<u32>().add(7).read(),
            )
        };
        let (error, ip) = (self.get(REG_ERR), self.get(REG_RIP) as usize);
        let is_foreign_call = self.signal == libc::SIGSYS && abi != AUDIT_ARCH_X86_64;
        let signal = if is_foreign_call { libc::SIGILL } else { self.signal };
        context.caught = Caught { signal, code, address, error, ip };
        // In the gate, some registers may still be the host's.
        if !in_gate {
            context.cpu.general = GENERAL.map(|register| self.get(register));
            let back = if is_foreign_call { SYSCALL_BYTES } else { 0 };
            (context.cpu.ip, context.cpu.flags) = (ip as u64 - back, self.get(REG_EFL));
        }
        self.set(REG_RIP, gate::address(gate::cofferdam_keys_caught) as u64);
        self.set(REG_RSP, context.host_sp as u64);
        self.set(REG_EFL, 0);
        self.set(REG_CSGSFS, CODE_SEGMENT | STACK_SEGMENT << 48);
        // The guest may have changed `gs` and PKRU as well.
        set_gs(thread.addr(), true);
        // SAFETY: the thread's pages are live.
        self.set_rights(unsafe { (*thread).terms.guest_rights });
    }

    /// Rescues a host's handler that was installed too late to be wrapped. It has interrupted the
    /// guest, and has now faulted on the guest's stack or thread-local storage.
    fn heal(&mut self, context: &mut Context, guests: KeyRights, has_wrong_fs: bool) -> Verdict {
        // SAFETY: these are plain words, whichever variant the kernel filled in.
        let (code, address) = unsafe { ((*self.info).si_code, (*self.info).si_addr().addr()) };
        if self.signal != libc::SIGSEGV || code <= 0 {
            return Verdict::InHost;
        }
        let is_on_stack = context.slot.contains(&address)
            && context.slot.contains(&self.sp())
            && address.abs_diff(self.sp()) < LARGEST_FRAME;
        let healed = KeyRights(self.rights().0 & guests.0);
        if has_wrong_fs || (code == SEGV_PKUERR && is_on_stack && healed != self.rights()) {
            self.set_rights(healed);
        } else if !(code == SEGV_ACCERR && is_on_stack && trample(context, address)) {
            return Verdict::InHost;
        }
        // The guest needs its `fs` back, so interrupt it as soon as that handler returns.
        // SAFETY: the frame is valid, and the first word of the mask is the kernel's.
        unsafe {
            *(&raw mut (*self.state).uc_sigmask).cast::<u64>() |= 1 << (REMINDER - 1);
            let mut mask = std::mem::zeroed();
            libc::sigaddset(&mut mask, REMINDER);
            libc::pthread_sigmask(libc::SIG_BLOCK, &mask, std::ptr::null_mut());
        }
        context.trampled.get_or_insert(0..0);
        cofferdam_os::thread::send_tagged(
            rustix::thread::gettid().as_raw_nonzero().get(),
            REMINDER,
        );
        Verdict::Healed
    }

    fn get(&self, register: c_int) -> u64 {
        // SAFETY: the frame is valid.
        unsafe { (*self.state).uc_mcontext.gregs[register as usize] as u64 }
    }

    fn set(&mut self, register: c_int, value: u64) {
        // SAFETY: the frame is valid.
        unsafe { (*self.state).uc_mcontext.gregs[register as usize] = value as i64 };
    }

    fn rights(&self) -> KeyRights {
        // SAFETY: the frame is valid, and the engine runs only where there are keys.
        unsafe { KeyRights::in_frame(self.state) }
    }

    fn set_rights(&mut self, new: KeyRights) {
        // SAFETY: as above. The new rights are for the gate, or add to what a handler had.
        unsafe { new.put_in_frame(self.state) };
    }
}

/// Makes a page of the slot writable from a signal handler, and records it for the next rollback.
fn trample(context: &mut Context, address: usize) -> bool {
    let page = address - address % PAGE;
    let known = context.trampled.take().filter(|range| !range.is_empty()).unwrap_or(page..page);
    context.trampled = Some(known.start.min(page)..known.end.max(page + PAGE));
    let start = std::ptr::with_exposed_provenance_mut(page);
    // SAFETY: no reference points into the slot. The page keeps its key.
    unsafe { libc::mprotect(start, PAGE, libc::PROT_READ | libc::PROT_WRITE) == 0 }
}
