//! Signals that stopped translated code: the harmless ones, and real faults.

use cofferdam_os::signals::INTERRUPT;
use cofferdam_translate::{Frame, Mark, Trap};

use super::TranslateBackend;
use super::code::Caches;
use super::sys::{GuestThread, Seat};
use crate::arch::Cpu;
use crate::engine::backend::Context;
use crate::engine::sys::{Caught, WAS_WRITE};
use crate::engine::{Exit, Fault};
use crate::memory::MemoryManager;
use crate::{ErrorKind, Result};

const ILL_ILLOPN: i32 = 2;

impl TranslateBackend {
    /// Returns `None` if the guest has run on, and left again.
    pub(super) fn after_signal(
        &mut self,
        thread: &mut GuestThread,
        caught: Caught,
    ) -> Result<Option<Exit>> {
        let mark = match absorb(thread, caught, &self.code.caches()) {
            Absorbed::RanOn => return Ok(None),
            Absorbed::Paused => return Ok(Some(Exit::Paused)),
            Absorbed::Fault(mark) => mark,
        };
        if mark.is_some_and(|(mark, _)| mark.is_wild()) {
            recover(thread, mark);
            return Ok(Some(wild_access(&self.memory, thread.cpu()).into()));
        }

        let kind =
            if caught.error & WAS_WRITE == 0 { ErrorKind::BadRead } else { ErrorKind::BadWrite };
        let access = thread.guest_address(caught.address).map(|address| (kind, address));
        let fault =
            Fault::of_signal(caught.signal, caught.code, access, &self.memory, thread.cpu());
        if !fault.is_first_write(&mut self.memory)? {
            recover(thread, mark);
            return Ok(Some(fault.into()));
        }
        if !self.memory.code_changes.watched || mark.is_none() {
            thread.retry(false);
            return Ok(None);
        }
        // The guest is changing code that has been translated, perhaps the very code that it runs.
        recover(thread, mark);
        self.code.let_write(caught.ip);
        Ok(Some(Exit::Paused))
    }
}

/// What has come of a signal.
pub(super) enum Absorbed {
    /// The guest has run on, and left again.
    RanOn,
    Paused,
    /// Nothing has been done yet. This is the instruction's mark, and its offset.
    Fault(Option<(Mark, u32)>),
}

/// Deals with the signals of which a guest never learns.
pub(super) fn absorb(
    thread: &mut GuestThread<impl Seat>,
    caught: Caught,
    caches: &Caches,
) -> Absorbed {
    let address = thread.in_original(caught.ip);
    let mark = caches.mark(address);
    let is_step = caught.signal == libc::SIGTRAP && caught.code == libc::TRAP_TRACE;
    if caught.signal == INTERRUPT || is_step {
        // The state between two guest instructions is at most a few steps away.
        if !mark.is_some_and(|(mark, offset)| mark.is_exact_at(offset)) {
            thread.retry(true);
            return Absorbed::RanOn;
        }
        recover(thread, mark);
        caches.fixed.note_pause(thread.cpu().ip as u32, address);
        return Absorbed::Paused;
    }
    if caught.signal == libc::SIGSEGV && thread.is_private_guard(caught.address) {
        thread.forget_returns();
        thread.retry(false);
        return Absorbed::RanOn;
    }
    Absorbed::Fault(mark)
}

/// Turns the CPU's registers at a signal into the guest's.
pub(super) fn recover(thread: &mut GuestThread<impl Seat>, mark: Option<(Mark, u32)>) {
    let (&mut mut general, &mut displaced) = thread.registers();
    let ip = match mark {
        Some((mark, offset)) => {
            mark.recover(offset, &mut general, &displaced, |at| thread.spilled(at))
        }
        None => {
            // The gate touches only the return address, and so stands for no guest instruction.
            Frame::STANDARD.recover(&mut general, &displaced);
            0
        }
    };
    (thread.cpu_mut().general, thread.cpu_mut().ip) = (general, ip.into());
    thread.forget_returns();
}

/// The fault that the CPU would raise natively for the current instruction's access outside the slot.
pub(super) fn wild_access(memory: &MemoryManager, cpu: &Cpu) -> Fault {
    let (ip, registers) = (cpu.ip, cpu.general);
    let bytes = super::sources::read_executable(memory, ip, ip + 15);
    let code = cofferdam_translate::Code { start: ip as u32, bytes: &bytes };
    // The CPU does not say which address it was, unless that is canonical.
    let access = code.wild_access(ip as u32, &registers).and_then(|access| {
        let kind = if access.is_write { ErrorKind::BadWrite } else { ErrorKind::BadRead };
        matches!(access.address as i64 >> 47, 0 | -1).then_some((kind, access.address))
    });
    Fault::of_signal(libc::SIGSEGV, libc::SI_KERNEL, access, memory, cpu)
}

/// Explains why the instruction at the instruction pointer was not translated.
pub(super) fn trap(memory: &MemoryManager, cpu: &mut Cpu) -> Fault {
    let ip = cpu.ip;
    let illegal = |signal, code, name| Fault {
        detail: Some(name),
        ..Fault::new(ErrorKind::IllegalInstruction, signal, code)
    };
    let bytes = super::sources::read_executable(memory, ip, ip + 15);
    match (cofferdam_translate::Code { start: ip as u32, bytes: &bytes }).trap(ip as u32) {
        Trap::Truncated => Fault::jump(ip + bytes.len() as u64),
        // Programs try these under a handler for the signal that the CPU gives, to find a hypervisor.
        Trap::Refused(name) if matches!(&*name, "in" | "out" | "hlt" | "cli" | "sti") => {
            illegal(libc::SIGSEGV, libc::SI_KERNEL, name.into())
        }
        Trap::Refused(name) => illegal(libc::SIGILL, ILL_ILLOPN, name.into()),
        Trap::Breakpoint => {
            cpu.ip += 1;
            illegal(libc::SIGTRAP, libc::SI_KERNEL, "int3".into())
        }
    }
}
