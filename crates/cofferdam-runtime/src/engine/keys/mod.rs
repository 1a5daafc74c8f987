//! The keys engine: guest code runs natively, with every protection key but its own closed.

mod faults;
mod inspect;
mod lane;
mod slot;
mod sys;

use std::sync::Arc;

use cofferdam_os::pkey::HoldError;

use self::slot::KeyedSlot;
use self::sys::{Entry, GuestThread, Left, Reservation};
use super::backend::{Backend, Context};
use super::errors::out_of_mappings;
use super::layout::TRAMPOLINE_STRIDE;
use super::{Capabilities, EngineState, Exit, Fault, Runner};
use crate::arch::{Cpu, RETURN_ADDRESS_BYTES, Registers, Returned, reg};
use crate::memory::{GuestMemory, MemoryManager, Snapshot, cannot_lock};
use crate::{Engine, Error, ErrorKind, Policy, Result};

pub(super) struct KeysBackend {
    memory: MemoryManager<KeyedSlot>,
    /// How a call has left the fast path, until the monitor asks.
    unreported: Option<(Entry, Left)>,
}

impl Backend for KeysBackend {
    type Space = KeyedSlot;
    type Context = GuestThread;
    /// A checkpoint holds real addresses, so it can be restored only where it was taken.
    type Shared = Arc<Reservation>;

    const CAPABILITIES: Capabilities = Capabilities {
        engine: Engine::Keys,
        hides_memory: true,
        checks_returns: false,
        hides_code_by_keys: true,
        reads_host_memory: true,
        has_real_addresses: true,
        has_own_process: false,
    };

    fn new(policy: &Policy, reservation: Option<&Self::Shared>) -> Result<(Self, GuestThread)> {
        let support = sys::support().map_err(|lack| {
            let message = format!(
                "the keys engine cannot run here: {lack}. The translate and process engines need \
                 no keys"
            );
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let memory = MemoryManager::new(KeyedSlot::new(support, reservation, policy)?, policy);
        Ok((Self { memory, unreported: None }, GuestThread::new(support)))
    }

    #[inline(always)]
    fn memory(&self) -> &MemoryManager<KeyedSlot> {
        &self.memory
    }

    #[inline(always)]
    fn memory_mut(&mut self) -> &mut MemoryManager<KeyedSlot> {
        &mut self.memory
    }

    #[inline(always)]
    fn call(
        &mut self,
        thread: &mut GuestThread,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit {
        thread.cpu_mut().set_call(arguments, sp);
        self.run(thread, Entry::Call(function))
    }

    #[inline(always)]
    fn has_fast_path(&self, _: &GuestThread) -> bool {
        // After a private call, the host must cover its tracks.
        !self.memory.space.raw.is_private()
    }

    #[inline(never)]
    fn call_fast(
        &mut self,
        thread: &mut GuestThread,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Option<Returned> {
        thread.cpu_mut().set_call(arguments, sp);
        self.memory.note_writer();
        let entry = Entry::Call(function);
        match self.memory.space.raw.enter(thread, entry) {
            Left::Trampoline(0) => Some(thread.cpu_mut().take_result(false)),
            left => {
                self.unreported = Some((entry, left));
                None
            }
        }
    }

    fn fast_call_exit(&mut self, thread: &mut GuestThread) -> Exit {
        let (entry, left) = self.unreported.take().expect("a call has left the fast path");
        self.serve(thread, entry, left)
    }

    #[inline(always)]
    fn answer(&mut self, thread: &mut GuestThread) -> Exit {
        self.run(thread, Entry::Answer)
    }

    fn resume(&mut self, thread: &mut GuestThread) -> Exit {
        let (slot, ip) = (&self.memory.space, thread.cpu().ip);
        if let Err(error) = slot.check_code() {
            Exit::Failed(error)
        } else if slot.raw.holds(ip) {
            self.run(thread, Entry::Resume)
        } else {
            Fault::jump(ip).into()
        }
    }

    fn runner(&mut self, _: &mut GuestThread, _: &Cpu, number: usize) -> Result<Option<Runner>> {
        let slot = &self.memory.space;
        Ok(slot.check_code().is_ok().then(|| lane::runner(&slot.raw, number)))
    }

    fn share(&mut self, _: &mut GuestThread, _: &Arc<Snapshot>) -> Result<Self::Shared> {
        Ok(self.memory.space.raw.reservation().clone())
    }

    fn share_again(last: &Self::Shared) -> Self::Shared {
        last.clone()
    }

    fn adopt_checkpoint(&mut self, state: &Arc<EngineState>) -> Result<()> {
        state.shared::<Self>().map_or(Ok(()), |reservation| self.move_to(reservation))
    }

    fn roll_back(&mut self, _: &mut GuestThread) -> Result<()> {
        let slot = &mut self.memory.space;
        let _reach = slot.raw.reach();
        slot.raw.wipe_landing();
        slot.forget_finding();
        self.memory.roll_back().map_err(|cause| no_room("roll back", cause))
    }

    fn after_host_fork(&mut self, _: &mut GuestThread) -> Result<()> {
        // Pages keep their keys, and each host thread is prepared again when it first enters.
        self.memory.space.lock_again().map_err(|_| cannot_lock())
    }

    #[inline(always)]
    fn forget_registers(&mut self, thread: &mut GuestThread) -> Option<usize> {
        thread.take_gate_sp()
    }

    fn offer_low_addresses(&mut self) -> Result<(), &'static str> {
        let lowest = self.memory.space.lowest_reservation();
        lowest.and_then(|reservation| self.move_to(&reservation).ok()).ok_or(
            "it is not position-independent, and under the keys engine such a program needs the \
             lowest GiB of addresses, which the host or another one is using: link it as PIE, or \
             use the translate or process engine",
        )
    }

    fn set_pinned(&mut self, is_pinned: bool) -> Result<()> {
        let message = "cannot pin another domain, since too few protection keys would be left for \
                       the rest: unpin or drop one";
        let is_set = self.memory.space.raw.set_pinned(is_pinned);
        if is_set { Ok(()) } else { Err(Error::new(ErrorKind::Unavailable, message)) }
    }
}

impl KeysBackend {
    /// Moves to an empty slot in `reservation`, unless the slot is there already.
    fn move_to(&mut self, reservation: &Arc<Reservation>) -> Result<()> {
        if !Arc::ptr_eq(self.memory.space.raw.reservation(), reservation) {
            // Another domain may get the old slot at once.
            self.memory.stop_kernel_tracking();
            self.memory.space.move_to(reservation)?;
            self.memory.forget_all_but_regions();
        }
        Ok(())
    }

    #[inline(always)]
    fn run(&mut self, thread: &mut GuestThread, entry: Entry) -> Exit {
        self.memory.note_writer();
        match self.memory.space.raw.enter(thread, entry) {
            Left::Trampoline(number) => self.through_trampoline(thread, number),
            left => self.serve(thread, entry, left),
        }
    }

    #[inline(always)]
    fn through_trampoline(&self, thread: &mut GuestThread, number: u32) -> Exit {
        let first = self.memory.space.raw.return_address();
        thread.cpu_mut().ip = first + u64::from(number) * TRAMPOLINE_STRIDE;
        number.checked_sub(1).map_or(Exit::Returned, |index| Exit::Callback(index as usize))
    }

    #[inline(never)]
    fn serve(&mut self, thread: &mut GuestThread, entry: Entry, left: Left) -> Exit {
        match left {
            Left::Trampoline(number) => self.through_trampoline(thread, number),
            Left::Signal(caught) => self.after_signal(thread, caught).unwrap_or_else(Exit::Failed),
            Left::Restored | Left::InGate => {
                let detail = Some("in the gate between the domain and the host".into());
                Fault { detail, ..Fault::jump(thread.cpu().ip) }.into()
            }
            Left::NoKeys(HoldError::Busy) => self.postpone(thread.cpu_mut(), entry),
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

    /// Turns an entry that is waiting for a key into a state that can be resumed, so that the monitor
    /// can check deadlines meanwhile.
    fn postpone(&self, cpu: &mut Cpu, entry: Entry) -> Exit {
        let call_site = self.memory.space.raw.call_site();
        let returns_to = self.memory.read_value(cpu.general[reg::SP]);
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
}

fn no_room(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let advice = "Under the keys engine each domain reserves 4 GiB, without using them, and makes \
                  about 50 mappings: lift `ulimit -v`, raise vm.max_map_count, drop some domains, \
                  or use the translate engine";
    out_of_mappings(action, cause.into(), advice)
}
