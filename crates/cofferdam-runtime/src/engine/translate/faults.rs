//! Signals that stopped translated code: the harmless ones, and real faults.

use cofferdam_os::signals::INTERRUPT;
use cofferdam_translate::{Frame, Trap};

use super::Translator;
use super::sys::context::Caught;
use super::sys::slot::Slot;
use crate::engine::{Exit, Fault};
use crate::memory::{AddressSpace, MemoryManager};
use crate::{ErrorKind, Result};

/// In a page fault's error code.
const WAS_WRITE: u64 = 1 << 1;

const ILL_ILLOPN: i32 = 2;

impl Translator {
    /// Gives `None` if the guest has run on, and left again.
    pub(super) fn after_signal(
        &mut self,
        memory: &mut MemoryManager,
        caught: Caught,
    ) -> Result<Option<Exit>> {
        let slot = memory.slot.translate();
        let is_step = caught.signal == libc::SIGTRAP && caught.code == libc::TRAP_TRACE;
        if caught.signal == INTERRUPT || is_step {
            // The state between two guest instructions is at most a few steps away.
            if !self.code.mark(caught.ip).is_some_and(|(mark, offset)| mark.is_exact_at(offset)) {
                slot.retry(true);
                return Ok(None);
            }
            self.recover(slot, caught);
            return Ok(Some(Exit::Paused));
        }
        if caught.signal == libc::SIGSEGV && slot.is_private_guard(caught.address) {
            slot.forget_returns();
            slot.retry(false);
            return Ok(None);
        }
        if self.code.mark(caught.ip).is_some_and(|(mark, _)| mark.is_wild()) {
            self.recover(slot, caught);
            return Ok(Some(wild_access(memory).into()));
        }

        let kind =
            if caught.error & WAS_WRITE == 0 { ErrorKind::BadRead } else { ErrorKind::BadWrite };
        let access = slot.guest_address(caught.address).map(|address| (kind, address));
        let fault = Fault::of_signal(caught.signal, caught.code, access, memory);
        if !fault.is_first_write(memory)? {
            self.recover(memory.slot.translate(), caught);
            return Ok(Some(fault.into()));
        }
        if !memory.code_changes.watched || self.code.mark(caught.ip).is_none() {
            memory.slot.translate().retry(false);
            return Ok(None);
        }
        // The guest is changing code that has been translated, perhaps the very code that it runs.
        self.recover(memory.slot.translate(), caught);
        self.code.let_write(caught.ip);
        Ok(Some(Exit::Paused))
    }

    /// Turns the CPU's registers at a signal into the guest's.
    fn recover(&self, slot: &mut Slot, caught: Caught) {
        let (&mut mut general, &mut displaced) = slot.registers();
        let ip = match self.code.mark(caught.ip) {
            Some((mark, offset)) => {
                mark.recover(offset, &mut general, &displaced, |at| slot.spilled(at))
            }
            None => {
                // The gate touches only the return address, and so stands for no guest instruction.
                Frame::STANDARD.recover(&mut general, &displaced);
                0
            }
        };
        (slot.cpu_mut().general, slot.cpu_mut().ip) = (general, ip.into());
        slot.forget_returns();
    }
}

/// The fault that the CPU raises for the instruction pointer's access outside the slot.
fn wild_access(memory: &mut MemoryManager) -> Fault {
    let (ip, registers) = (memory.slot.cpu().ip, memory.slot.cpu().general);
    let bytes = super::sources::read_executable(memory, ip, ip + 15);
    let code = cofferdam_translate::Code { start: ip as u32, bytes: &bytes };
    // The CPU does not say which address it was, unless that is canonical.
    let access = code.wild_access(ip as u32, &registers).and_then(|access| {
        let kind = if access.is_write { ErrorKind::BadWrite } else { ErrorKind::BadRead };
        matches!(access.address as i64 >> 47, 0 | -1).then_some((kind, access.address))
    });
    Fault::of_signal(libc::SIGSEGV, libc::SI_KERNEL, access, memory)
}

/// Explains why the instruction at the instruction pointer was not translated.
pub(super) fn trap(memory: &mut MemoryManager) -> Fault {
    let ip = memory.slot.cpu().ip;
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
            memory.slot.cpu_mut().ip += 1;
            illegal(libc::SIGTRAP, libc::SI_KERNEL, "int3".into())
        }
    }
}
