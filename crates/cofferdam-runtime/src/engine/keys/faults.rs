//! Signals that stopped native code: system calls, the harmless ones, and real faults.

use cofferdam_os::signals::INTERRUPT;
use iced_x86::{Decoder, DecoderOptions, Instruction, Register};

use super::sys::{self, Entry, Left};
use super::{inspect, serve};
use crate::arch::reg;
use crate::engine::translate::sys::context::Caught;
use crate::engine::{Exit, Fault};
use crate::memory::{AddressSpace, Backing, GuestMemory, MemoryManager, PAGE};
use crate::{Error, ErrorKind, Result};

/// In a page fault's error code.
const WAS_WRITE: u64 = 1 << 1;
const WAS_FETCH: u64 = 1 << 4;

const SEGV_PKUERR: i32 = 4;

/// What the kernel may need below a stack pointer for a signal's frame.
const FRAME_ROOM: u64 = 2 * PAGE;

pub(super) fn after_signal(memory: &mut MemoryManager, caught: Caught) -> Result<Exit> {
    if let Some(pages) = memory.slot.keys().raw.take_trampled() {
        if !pages.is_empty() {
            memory.loosen(pages);
        }
        wrap_new_handlers()?;
    }
    let (slot, address) = (&mut memory.slot.keys().raw, caught.address as u64);
    let Caught { signal, code, error, .. } = caught;
    match (signal, code) {
        (INTERRUPT, _) => return Ok(Exit::Paused),
        _ if !slot.holds(slot.cpu().ip) => return Ok(Fault::jump(slot.cpu().ip).into()),
        (libc::SIGSYS, _) => return Ok(Exit::Syscall),
        (libc::SIGILL, _) => return Ok(illegal_instruction(memory, caught)),
        (libc::SIGSEGV, SEGV_PKUERR) if slot.favour_region(address) => return Ok(Exit::Paused),
        // So it is too when the frame for a handler that is not wrapped finds no room.
        (libc::SIGSEGV, libc::SI_KERNEL) if wrap_new_handlers()? => return Ok(Exit::Paused),
        _ => {}
    }

    let kind = match error {
        _ if error & WAS_FETCH != 0 => ErrorKind::BadJump,
        _ if error & WAS_WRITE != 0 => ErrorKind::BadWrite,
        _ => ErrorKind::BadRead,
    };
    let has_address = code != libc::SI_KERNEL && (signal, code) != (libc::SIGBUS, libc::BUS_ADRALN);
    let fault = Fault::of_signal(signal, code, has_address.then_some((kind, address)), memory);
    if code == SEGV_PKUERR || !fault.is_first_write(memory)? {
        return Ok(fault.into());
    }
    let below = address.saturating_sub(FRAME_ROOM)..address;
    let is_on_stack = address.abs_diff(memory.slot.cpu().general[reg::SP]) < PAGE;
    if is_on_stack && memory.check_writable(below.start, FRAME_ROOM).is_ok() {
        memory.open(below).map_err(|cause| {
            memory.take_lock_failure().unwrap_or_else(|| super::no_room("track a write", cause))
        })?;
    }
    Ok(Exit::Paused)
}

fn wrap_new_handlers() -> Result<bool> {
    sys::wrap_new_handlers().map_err(|cause| Error::system("install signal handlers", cause))
}

/// Looks for the instruction that inspection has made a trap.
fn illegal_instruction(memory: &mut MemoryManager, caught: Caught) -> Exit {
    let original = original_instruction(memory, memory.slot.cpu().ip);
    let name = original.as_ref().and_then(inspect::name_of);
    let area = original.filter(|_| name == Some("xrstor")).and_then(|instruction| {
        let value = |register, _, _| value_of(register, memory);
        Some((instruction.virtual_address(0, 0, value)?, instruction.next_ip()))
    });
    let Some((area, next)) = area else {
        let fault = Fault::of_signal(caught.signal, caught.code, None, memory);
        return Fault { detail: name.map(Into::into), ..fault }.into();
    };
    // The dynamic loader needs it to bind lazily. The gate does it, and leaves PKRU out.
    let (slot, entry) = (&mut memory.slot.keys().raw, Entry::Restore(area));
    match slot.enter(entry) {
        Left::Restored => {
            slot.cpu_mut().ip = next;
            Exit::Paused
        }
        left => serve(memory, entry, left),
    }
}

fn original_instruction(memory: &MemoryManager, ip: u64) -> Option<Instruction> {
    let mapping = memory.table().at(ip)?;
    let Backing::Sealed(file) = &mapping.backing else { return None };
    let bytes = file.bytes().get((mapping.offset + (ip - mapping.range.start)) as usize..)?;
    Some(Decoder::with_ip(64, bytes, ip, DecoderOptions::NONE).decode())
}

fn value_of(register: Register, memory: &MemoryManager) -> Option<u64> {
    let cpu = memory.slot.cpu();
    match register {
        Register::FS => Some(cpu.thread_pointer),
        Register::GS => None,
        _ if register.is_segment_register() => Some(0),
        _ => cpu.general.get(register.number()).copied(),
    }
}
