//! The keys engine: guest code runs natively, with every protection key but its own closed.

mod faults;
mod inspect;
mod mirror;
pub(crate) mod sys;

use std::sync::Arc;

use cofferdam_os::pkey::HoldError;

pub(crate) use self::mirror::KeyedSlot;
pub(super) use super::keys::sys::Place;
use super::keys::sys::{Entry, Left};
use super::{EngineState, Exit, Fault, Runner, TRAMPOLINE_BYTES, TRAMPOLINE_STRIDE};
use crate::arch::Registers;
use crate::arch::{RETURN_ADDRESS_BYTES, reg};
use crate::memory::{AddressSpace, GuestMemory, MemoryManager};
use crate::{Error, ErrorKind, Result};

const _: () = assert!(
    sys::TRAMPOLINE_BYTES == TRAMPOLINE_BYTES && sys::TRAMPOLINE_STRIDE == TRAMPOLINE_STRIDE
);

/// All of its state is in the slot.
pub(super) struct Native;

impl Runner for Native {
    #[inline(always)]
    fn call(
        &mut self,
        memory: &mut MemoryManager,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit {
        memory.slot.keys().cpu_mut().set_call(arguments, sp);
        run(memory, Entry::Call(function))
    }

    #[inline(always)]
    fn answer(&mut self, memory: &mut MemoryManager) -> Exit {
        run(memory, Entry::Answer)
    }

    fn resume(&mut self, memory: &mut MemoryManager) -> Exit {
        let slot = memory.slot.keys();
        if let Err(error) = slot.check_code() {
            Exit::Failed(error)
        } else if slot.raw.holds(slot.cpu().ip) {
            run(memory, Entry::Resume)
        } else {
            Fault::jump(slot.cpu().ip).into()
        }
    }

    fn roll_back(&mut self, memory: &mut MemoryManager, _: &EngineState) -> Result<()> {
        let slot = memory.slot.keys();
        let _reach = slot.raw.reach();
        slot.raw.wipe_landing();
        slot.forget_finding();
        memory.roll_back().map_err(|cause| no_room("roll back", cause))
    }

    fn adopt_after_fork(&mut self, memory: &mut MemoryManager) -> Result<()> {
        // Pages keep their keys, and each thread is prepared again when it first enters.
        memory.slot.keys().lock_again().map_err(|_| super::cannot_lock())
    }

    #[inline(always)]
    fn forget_registers(&mut self, memory: &mut MemoryManager) -> Option<usize> {
        memory.slot.keys().raw.take_plain_call()
    }
}

/// Where the slot is, which is where a checkpoint of it must be restored.
pub(super) fn place_of(memory: &mut MemoryManager) -> Arc<Place> {
    memory.slot.keys().raw.place().clone()
}

pub(super) fn move_to(memory: &mut MemoryManager, place: &Arc<Place>) -> Result<()> {
    let slot = memory.slot.keys();
    if !Arc::ptr_eq(slot.raw.place(), place) {
        slot.move_to(place)?;
        memory.forget_all_but_regions();
    }
    Ok(())
}

/// Makes an empty slot start at address 0, or says why it cannot.
pub(super) fn move_to_lowest(memory: &mut MemoryManager) -> Result<(), &'static str> {
    let place = memory.slot.keys().lowest_place();
    place.and_then(|place| move_to(memory, &place).ok()).ok_or(
        "it is not position-independent, and under the keys engine such a program needs the \
         lowest GiB of addresses, which the host or another one is using: link it as PIE, or use \
         the translate or process engine",
    )
}

pub(super) fn set_pinned(memory: &mut MemoryManager, pinned: bool) -> Result<()> {
    let message = "cannot pin another domain, since too few protection keys would be left for \
                   the rest: unpin or drop one";
    let is_set = memory.slot.keys().raw.set_pinned(pinned);
    if is_set { Ok(()) } else { Err(Error::new(ErrorKind::Unavailable, message)) }
}

#[inline(always)]
fn run(memory: &mut MemoryManager, entry: Entry) -> Exit {
    let slot = memory.slot.keys();
    match slot.raw.enter(entry) {
        Left::Trampoline(number) => through_trampoline(slot, number),
        left => serve(memory, entry, left),
    }
}

#[inline(always)]
fn through_trampoline(slot: &mut KeyedSlot, number: u32) -> Exit {
    slot.cpu_mut().ip = slot.raw.return_address() + u64::from(number) * TRAMPOLINE_STRIDE;
    number.checked_sub(1).map_or(Exit::Returned, |index| Exit::Callback(index as usize))
}

#[inline(never)]
fn serve(memory: &mut MemoryManager, entry: Entry, left: Left) -> Exit {
    match left {
        Left::Trampoline(number) => through_trampoline(memory.slot.keys(), number),
        Left::Signal(caught) => faults::after_signal(memory, caught).unwrap_or_else(Exit::Failed),
        Left::Restored | Left::InGate => {
            let detail = Some("in the gate between the domain and the host".into());
            Fault { detail, ..Fault::jump(memory.slot.cpu().ip) }.into()
        }
        Left::NoKeys(HoldError::Busy) => postpone(memory, entry),
        Left::NoKeys(HoldError::TooMany(_) | HoldError::Inherited) => {
            Exit::Failed(Error::new(ErrorKind::Unavailable, "too few protection keys are left"))
        }
        Left::NoKeys(HoldError::System(cause)) => {
            Exit::Failed(no_room("give a domain a protection key", cause))
        }
        Left::Unprepared(cause) => {
            Exit::Failed(Error::system("prepare this thread for the keys engine", cause))
        }
    }
}

/// Lets the monitor look up from a wait for a key, with a state that it can resume.
fn postpone(memory: &mut MemoryManager, entry: Entry) -> Exit {
    let call_site = memory.slot.keys().raw.call_site();
    let returns_to = memory.read_value(memory.slot.cpu().general[reg::SP]);
    let cpu = memory.slot.cpu_mut();
    cpu.ip = match entry {
        Entry::Resume | Entry::Restore(_) => return Exit::Paused,
        Entry::Answer => returns_to.unwrap_or(0),
        Entry::Call(function) => {
            let (arguments, sp) = (cpu.arguments(), cpu.general[reg::SP]);
            cpu.general.fill(0);
            cpu.set_arguments(&arguments);
            (cpu.general[reg::SP], cpu.general[reg::R11]) = (sp, function);
            call_site
        }
    };
    cpu.general[reg::SP] = cpu.general[reg::SP].wrapping_add(RETURN_ADDRESS_BYTES);
    cpu.flags = 0;
    cpu.spread_floats();
    Exit::Paused
}

fn no_room(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    if cause.kind() != std::io::ErrorKind::OutOfMemory {
        return Error::system(action, cause);
    }
    let message = format!(
        "cannot {action}: out of address space or mappings. Under the keys engine each domain \
         reserves 4 GiB, without using them, and makes about 50 mappings: lift `ulimit -v`, raise \
         vm.max_map_count, drop some domains, or use the translate engine"
    );
    Error::new(ErrorKind::System, message)
}
