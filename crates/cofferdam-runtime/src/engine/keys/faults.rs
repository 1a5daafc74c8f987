//! Signals that stopped native code: system calls, the harmless ones, and real faults.

use cofferdam_os::signals::INTERRUPT;
use iced_x86::{Decoder, DecoderOptions, Instruction, Register};

use super::sys::{self, Entry, GuestThread, Left};
use super::{KeysBackend, inspect};
use crate::arch::{Cpu, reg};
use crate::engine::backend::Context;
use crate::engine::sys::{Caught, WAS_WRITE};
use crate::engine::{Exit, Fault};
use crate::memory::{Backing, GuestMemory, MemoryManager, PAGE};
use crate::{Error, ErrorKind, Result};

/// In a page fault's error code.
const WAS_FETCH: u64 = 1 << 4;

const SEGV_PKUERR: i32 = 4;

/// What the kernel may need below a stack pointer for a signal's frame.
const FRAME_ROOM: u64 = 2 * PAGE;

impl KeysBackend {
    pub(super) fn after_signal(
        &mut self,
        thread: &mut GuestThread,
        caught: Caught,
    ) -> Result<Exit> {
        let (memory, ip) = (&mut self.memory, thread.cpu().ip);
        if let Some(pages) = thread.take_trampled() {
            if !pages.is_empty() {
                memory.mark_remapped(pages);
            }
            wrap_new_handlers()?;
        }
        let (slot, address) = (&mut memory.space.raw, caught.address as u64);
        let Caught { signal, code, error, .. } = caught;
        match (signal, code) {
            (INTERRUPT, _) => return Ok(Exit::Paused),
            _ if !slot.holds(ip) => return Ok(Fault::jump(ip).into()),
            (libc::SIGSYS, _) => return Ok(Exit::Syscall),
            (libc::SIGILL, _) => return Ok(self.illegal_instruction(thread, caught)),
            (libc::SIGSEGV, SEGV_PKUERR) if slot.favour_region(address) => return Ok(Exit::Paused),
            // The kernel raises this when it finds no room for the frame of an unwrapped handler.
            (libc::SIGSEGV, libc::SI_KERNEL) if wrap_new_handlers()? => return Ok(Exit::Paused),
            _ => {}
        }

        let kind = match error {
            _ if error & WAS_FETCH != 0 => ErrorKind::BadJump,
            _ if error & WAS_WRITE != 0 => ErrorKind::BadWrite,
            _ => ErrorKind::BadRead,
        };
        let has_address =
            code != libc::SI_KERNEL && (signal, code) != (libc::SIGBUS, libc::BUS_ADRALN);
        let fault = Fault::of_signal(
            signal,
            code,
            has_address.then_some((kind, address)),
            memory,
            thread.cpu(),
        );
        if code == SEGV_PKUERR || !fault.is_first_write(memory)? {
            return Ok(fault.into());
        }
        // A host's signal can arrive on the guest's stack, and the kernel must be able to write its frame.
        let below = address.saturating_sub(FRAME_ROOM)..address;
        let is_on_stack = address.abs_diff(thread.cpu().general[reg::SP]) < PAGE;
        if is_on_stack && memory.check_writable(below.start, FRAME_ROOM).is_ok() {
            memory.allow_writes(below).map_err(|cause| {
                memory.take_lock_failure().unwrap_or_else(|| super::no_room("track a write", cause))
            })?;
        }
        Ok(Exit::Paused)
    }

    /// Handles `SIGILL`, which may come from an instruction that inspection has made a trap.
    fn illegal_instruction(&mut self, thread: &mut GuestThread, caught: Caught) -> Exit {
        let original = original_instruction(&self.memory, thread.cpu().ip);
        let name = original.as_ref().and_then(inspect::name_of);
        let area = original.filter(|_| name == Some("xrstor")).and_then(|instruction| {
            let value = |register, _, _| value_of(register, thread.cpu());
            Some((instruction.virtual_address(0, 0, value)?, instruction.next_ip()))
        });
        let Some((area, next)) = area else {
            let fault =
                Fault::of_signal(caught.signal, caught.code, None, &self.memory, thread.cpu());
            return Fault { detail: name.map(Into::into), ..fault }.into();
        };
        // The dynamic loader needs `xrstor` to bind lazily. The gate runs it, and leaves PKRU out.
        let entry = Entry::Restore(area);
        match self.memory.space.raw.enter(thread, entry) {
            Left::Restored => {
                thread.cpu_mut().ip = next;
                Exit::Paused
            }
            left => self.serve(thread, entry, left),
        }
    }
}

fn wrap_new_handlers() -> Result<bool> {
    sys::wrap_new_handlers().map_err(|cause| Error::system("install signal handlers", cause))
}

fn original_instruction(memory: &MemoryManager, ip: u64) -> Option<Instruction> {
    let mapping = memory.table().at(ip)?;
    let Backing::Sealed(file) = &mapping.backing else { return None };
    let bytes = file.bytes().get((mapping.offset + (ip - mapping.range.start)) as usize..)?;
    Some(Decoder::with_ip(64, bytes, ip, DecoderOptions::NONE).decode())
}

fn value_of(register: Register, cpu: &Cpu) -> Option<u64> {
    match register {
        Register::FS => Some(cpu.thread_pointer),
        Register::GS => None,
        _ if register.is_segment_register() => Some(0),
        _ => cpu.general.get(register.number()).copied(),
    }
}
