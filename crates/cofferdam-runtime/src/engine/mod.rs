//! Engines. Each has one job: to run a guest thread, confined, until it needs the monitor.
//!
//! An engine has two halves. Its [`AddressSpace`] holds the guest's memory, and its [`Runner`] runs code
//! there. [`Machine`] joins them, and is all that the rest of the crate sees.

mod fault;
#[cfg_attr(not(target_arch = "x86_64"), path = "absent/keys.rs")]
mod keys;
mod parking;
pub(crate) mod process;
mod spares;
#[cfg_attr(not(target_arch = "x86_64"), path = "absent/translate.rs")]
pub(crate) mod translate;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_options::Interface;
use cofferdam_os::locked;
use rustix::time::{ClockId, clock_gettime};

pub(crate) use self::fault::Fault;
pub(crate) use self::keys::KeyedSlot;
use self::keys::{Native, Place};
pub(crate) use self::parking::Shelved;
use self::parking::{Lodging, Seat};
pub(crate) use self::process::ProcessSlot;
use self::process::Supervisor;
use self::spares::Spares;
use self::translate::{SharedCode, Translator};
use crate::arch::Cpu;
use crate::arch::{Registers, Returned};
use crate::memory::{AddressSpace, GuestMemory, MemoryManager, Room, Slot, Snapshot};
use crate::report::Module;
use crate::{Engine, Error, ErrorKind, Policy, Result};

/// Guest addresses that lead to the host lie just below the usable ones. The first is where calls
/// return, and the rest are callbacks.
const TRAMPOLINE_BYTES: u64 = 1 << 16;

/// Room for a call instruction, and even, as C++ requires of a function's address.
const TRAMPOLINE_STRIDE: u64 = 8;

/// Why a guest thread stopped. Its registers are in the [`Cpu`].
pub enum Exit {
    /// It went to the return address. Only the result registers and `rsp` need be kept.
    Returned,
    /// It called the callback with this index. Of the vector registers, only `floats` is kept.
    Callback(usize),
    /// Its instruction pointer is past the system call.
    Syscall,
    /// It was interrupted, or the engine gives the monitor a chance to look up.
    Paused,
    Fault(Box<Fault>),
    Failed(Error),
}

impl Exit {
    /// The exit of a guest that has gone `offset` bytes into the trampolines.
    #[inline(always)]
    fn through_trampoline(offset: u64) -> Self {
        match offset {
            0 => Self::Returned,
            _ => Self::Callback((offset.div_ceil(TRAMPOLINE_STRIDE) - 1) as usize),
        }
    }
}

/// The running half of an engine.
trait Runner {
    /// Calls a function with `arguments`, and nothing else in any register. The return address is
    /// still to be written, at `sp`.
    fn call(
        &mut self,
        memory: &mut MemoryManager,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit;

    /// Returns from a callback, with the general registers and `floats` in the [`Cpu`].
    fn answer(&mut self, memory: &mut MemoryManager) -> Exit;

    /// Goes on from the whole state in the [`Cpu`].
    fn resume(&mut self, memory: &mut MemoryManager) -> Exit;

    /// Makes `memory`, whose snapshot is that of `frozen`, hold that snapshot again.
    fn roll_back(&mut self, memory: &mut MemoryManager, frozen: &EngineState) -> Result<()>;

    /// Gives a forked child its own copy of all that it would otherwise share with its parent.
    fn adopt_after_fork(&mut self, memory: &mut MemoryManager) -> Result<()>;

    /// The files that the guest has mapped as code.
    fn modules(&mut self, memory: &mut MemoryManager) -> Arc<[Module]> {
        memory.modules()
    }

    /// Hears that the stack is not the one that the last exit left.
    fn switched_stack(&mut self, _: &mut MemoryManager) {}

    /// Hears that the monitor has put a return address on top of the stack.
    fn trust_return_address(&mut self, _: &mut MemoryManager) {}

    /// A clock that runs while the guest does. All of its threads are on the caller's.
    fn cpu_time(&mut self, _: &mut MemoryManager) -> Duration {
        clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
    }

    /// The time since it was last asked that has gone into readying the code of files to run.
    fn take_preparation_time(&mut self) -> Duration {
        Duration::ZERO
    }

    /// The bytes of the guest's that do not count as the host's resident memory.
    fn memory_elsewhere(&mut self, _: &mut MemoryManager) -> u64 {
        0
    }

    /// Hears that the calling thread's priority has changed.
    fn inherit_priority(&mut self, _: &mut MemoryManager) {}

    /// Makes sure that a guest which has left runs no instruction until it is entered again.
    fn hold_still(&mut self, _: &mut MemoryManager) {}

    /// Wipes its own copies of a private guest's registers. If the guest has made just one plain
    /// call since the last time, says where the host's stack pointer was meanwhile.
    fn forget_registers(&mut self, _: &mut MemoryManager) -> Option<usize> {
        None
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each call a load")]
#[repr(u8)]
enum AnyRunner {
    Translate(Translator),
    Keys(Native),
    Process(Supervisor),
}

impl AnyRunner {
    fn translate(code: Option<&Arc<SharedCode>>, policy: &Policy) -> Result<(Self, Slot)> {
        match Translator::new(code, policy) {
            Ok((runner, slot)) => Ok((Self::Translate(runner), slot)),
            // Guests have the same addresses under both, so this serves for a checkpoint too.
            Err(why) if policy.engine == Engine::Auto && !policy.checks_returns => {
                tracing::info!(%why, "using the process engine");
                Self::process(policy)
            }
            Err(why) => Err(why),
        }
    }

    fn keys(place: Option<&Arc<Place>>, policy: &Policy) -> Result<(Self, Slot)> {
        KeyedSlot::new(place, policy).map(|slot| (Self::Keys(Native), Slot::Keys(slot)))
    }

    fn process(policy: &Policy) -> Result<(Self, Slot)> {
        Supervisor::new(policy).map(|(runner, slot)| (Self::Process(runner), slot))
    }
}

macro_rules! each {
    ($any:expr, $runner:ident => $body:expr) => {
        match $any {
            AnyRunner::Translate($runner) => $body,
            AnyRunner::Keys($runner) => $body,
            AnyRunner::Process($runner) => $body,
        }
    };
}

/// A slot, and the means to run code in it.
pub struct Machine {
    pub memory: MemoryManager,
    runner: AnyRunner,
    lodging: Lodging,
}

/// The state of a machine that is between calls.
pub struct EngineState {
    memory: Arc<Snapshot>,
    cpu: Cpu,
    kept: Kept,
    spares: Spares,
}

/// What a checkpoint's engine keeps with it.
enum Kept {
    Translate(Arc<SharedCode>),
    Keys(Arc<Place>),
    Process,
}

impl EngineState {
    pub fn has_locked_memory(&self) -> bool {
        self.memory.has_locked_memory
    }

    pub fn has_real_addresses(&self) -> bool {
        matches!(self.kept, Kept::Keys(_))
    }

    pub fn engine(&self) -> Engine {
        match self.kept {
            Kept::Translate(_) => Engine::Translate,
            Kept::Keys(_) => Engine::Keys,
            Kept::Process => Engine::Process,
        }
    }
}

impl Machine {
    /// The index of the last trampoline, which every guest has.
    pub const HOST_CALL: usize = (TRAMPOLINE_BYTES / TRAMPOLINE_STRIDE - 2) as usize;
    pub const MAX_CALLBACKS: usize = Self::HOST_CALL;

    /// A machine with nothing mapped, on the engine that the policy chooses.
    pub fn new(policy: &Policy) -> Result<Self> {
        if policy.reads_host_memory && policy.engine != Engine::Keys {
            let message = "only the keys engine can let a guest read the host's memory: choose \
                           that engine, or pass the data in a Region";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        check_room("load a library")?;
        let (runner, slot) = match policy.engine {
            Engine::Auto if policy.is_private => AnyRunner::process(policy)?,
            Engine::Translate if policy.is_private => {
                let message = "the translate engine cannot hide a domain from the host: choose \
                               auto, keys or process for a private one";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Engine::Auto | Engine::Translate => AnyRunner::translate(None, policy)?,
            Engine::Keys => AnyRunner::keys(None, policy)?,
            Engine::Process => AnyRunner::process(policy)?,
        };
        if policy.checks_returns && !matches!(runner, AnyRunner::Translate(_)) {
            let message = format!(
                "only the translate engine can check return addresses: choose that engine, or do \
                 without {}",
                Interface::current().option("check_return_addresses")
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Self::assemble(runner, slot, policy))
    }

    pub fn thaw(frozen: &Arc<EngineState>, policy: &Arc<Policy>) -> Result<Self> {
        if let Some(spare) = frozen.spares.take(policy) {
            return Ok(spare);
        }
        let lodging = match (&frozen.kept, Seat::take()) {
            // Parking would lose the shadow.
            _ if policy.checks_returns => Lodging::Own,
            (Kept::Translate(code), None) => {
                return Ok(Self::tenant(
                    frozen,
                    AnyRunner::Translate(Translator::idle(code)?),
                    policy,
                ));
            }
            (Kept::Translate(_), Some(seat)) => Lodging::Seated(seat),
            (Kept::Keys(_) | Kept::Process, _) => Lodging::Own,
        };
        Ok(Self { lodging, ..Self::in_new_slot(frozen, policy)? })
    }

    fn assemble(runner: AnyRunner, slot: Slot, policy: &Policy) -> Self {
        Self { memory: MemoryManager::new(slot, policy), runner, lodging: Lodging::Own }
    }

    fn in_new_slot(frozen: &Arc<EngineState>, policy: &Policy) -> Result<Self> {
        check_room("map a domain")?;
        let (runner, slot) = match &frozen.kept {
            Kept::Translate(code) => AnyRunner::translate(Some(code), policy)?,
            Kept::Keys(place) => AnyRunner::keys(Some(place), policy)?,
            Kept::Process => AnyRunner::process(policy)?,
        };
        let mut machine = Self::assemble(runner, slot, policy);
        machine.restore(frozen)?;
        Ok(machine)
    }

    /// Freezes the present state, leaving out the `dead` part of the stack.
    /// `visit` sees each page that is saved, unless it is all zeros.
    pub fn freeze(
        &mut self,
        dead: Range<u64>,
        visit: impl FnMut(u64, &[u8]),
    ) -> Result<EngineState> {
        check_room("take a checkpoint")?;
        let memory = Snapshot::take(&mut self.memory, dead, visit);
        let memory = Arc::new(memory.map_err(|cause| system_or_lock("take a checkpoint", cause))?);
        let kept = match &mut self.runner {
            AnyRunner::Translate(translator) => {
                Kept::Translate(translator.share(&mut self.memory, &memory)?)
            }
            AnyRunner::Keys(_) => Kept::Keys(keys::place_of(&mut self.memory)),
            AnyRunner::Process(_) => Kept::Process,
        };
        Ok(EngineState { memory, cpu: self.cpu().clone(), kept, spares: Spares::default() })
    }

    /// Makes `frozen` the state that [`roll_back`](Self::roll_back) returns to, and returns to it.
    pub fn restore(&mut self, frozen: &Arc<EngineState>) -> Result<()> {
        self.wake()?;
        self.lodge_with(frozen);
        if let Kept::Keys(place) = &frozen.kept {
            keys::move_to(&mut self.memory, place)?;
        }
        self.memory
            .restore(frozen.memory.clone())
            .map_err(|cause| no_room("map a domain", cause))?;
        self.roll_back(frozen)
    }

    #[inline]
    pub fn roll_back(&mut self, frozen: &EngineState) -> Result<()> {
        self.wake()?;
        each!(&mut self.runner, runner => runner.roll_back(&mut self.memory, frozen))?;
        self.cpu_mut().clone_from(&frozen.cpu);
        Ok(())
    }

    pub fn adopt_after_fork(&mut self) -> Result<()> {
        if matches!(self.lodging, Lodging::Resting(_)) {
            // The shelf sees to it.
            return Ok(());
        }
        each!(&mut self.runner, runner => runner.adopt_after_fork(&mut self.memory))?;
        if self.memory.slot.locked_bytes().is_some() {
            locked::check_after_fork().map_err(|_| cannot_lock())?;
        }
        self.memory.adopt_after_fork().map_err(|_| {
            Error::new(ErrorKind::System, "cannot give this process its own copy of the domain")
        })
    }

    /// A loader that the kernel has had no room for blames the file.
    pub fn cause_of_failed_load(&mut self, error: Error) -> Error {
        let error = self.memory.take_lock_failure().unwrap_or(error);
        let cause = std::io::ErrorKind::OutOfMemory;
        if self.memory.ran_short { no_room("map a library", cause) } else { error }
    }

    pub fn engine(&self) -> Engine {
        match self.runner {
            AnyRunner::Translate(_) => Engine::Translate,
            AnyRunner::Keys(_) => Engine::Keys,
            AnyRunner::Process(_) => Engine::Process,
        }
    }

    pub fn modules(&mut self) -> Arc<[Module]> {
        each!(&mut self.runner, runner => runner.modules(&mut self.memory))
    }

    pub fn switched_stack(&mut self) {
        each!(&mut self.runner, runner => runner.switched_stack(&mut self.memory));
    }

    pub fn trust_return_address(&mut self) {
        each!(&mut self.runner, runner => runner.trust_return_address(&mut self.memory));
    }

    pub fn cpu_time(&mut self) -> Duration {
        each!(&mut self.runner, runner => runner.cpu_time(&mut self.memory))
    }

    pub fn take_preparation_time(&mut self) -> Duration {
        each!(&mut self.runner, runner => runner.take_preparation_time())
    }

    pub fn memory_elsewhere(&mut self) -> u64 {
        each!(&mut self.runner, runner => runner.memory_elsewhere(&mut self.memory))
    }

    pub fn inherit_priority(&mut self) {
        each!(&mut self.runner, runner => runner.inherit_priority(&mut self.memory));
    }

    /// Comes before the host borrows memory that the guest may write.
    pub fn hold_still(&mut self) {
        each!(&mut self.runner, runner => runner.hold_still(&mut self.memory));
    }

    /// Leaves nothing of a private guest's registers where the host could read it. While a callback
    /// is in progress, those that the calling convention passes or keeps must stay.
    #[inline(always)]
    pub fn cover_tracks(&mut self, is_in_callback: bool) {
        let gate_sp = each!(&mut self.runner, runner => runner.forget_registers(&mut self.memory));
        if gate_sp.is_none() {
            self.cpu_mut().forget_unpassed();
        }
        if !is_in_callback {
            self.cpu_mut().forget_passed();
        }
        cofferdam_os::scrub::wipe_traces(gate_sp);
    }

    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        self.memory.slot.cpu()
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        self.memory.slot.cpu_mut()
    }

    pub fn return_address(&self) -> u64 {
        self.memory.usable().start - TRAMPOLINE_BYTES
    }

    pub fn callback_address(&self, index: usize) -> u64 {
        self.return_address() + (index as u64 + 1) * TRAMPOLINE_STRIDE
    }

    /// Whether its addresses are the host's too. Only one machine at a time can then thaw what it
    /// freezes.
    pub fn has_real_addresses(&self) -> bool {
        matches!(self.runner, AnyRunner::Keys(_))
    }

    /// Readies an empty machine for a program that cannot move, or says why it cannot be.
    pub fn offer_low_addresses(&mut self) -> Result<(), &'static str> {
        if self.has_real_addresses() { keys::move_to_lowest(&mut self.memory) } else { Ok(()) }
    }

    pub fn set_pinned(&mut self, pinned: bool) -> Result<()> {
        match self.runner {
            AnyRunner::Keys(_) => keys::set_pinned(&mut self.memory, pinned),
            _ => Ok(()),
        }
    }

    /// Calls a function. `sp` is where its return address goes.
    #[inline(always)]
    pub fn call(&mut self, function: u64, arguments: &Registers, sp: u64) -> Exit {
        each!(&mut self.runner, runner => runner.call(&mut self.memory, function, arguments, sp))
    }

    /// Whether [`call_fast`](Self::call_fast) will do, with no waking before or resting after.
    #[inline(always)]
    pub fn has_fast_path(&self) -> bool {
        Translator::has_fast_path(&self.memory) && !matches!(self.lodging, Lodging::Awake(..))
    }

    /// Calls a function by the shortest way. If it does not simply return, ask why it left.
    #[inline(always)]
    pub fn call_fast(&mut self, function: u64, arguments: &Registers, sp: u64) -> Option<Returned> {
        Translator::call_fast(&mut self.memory, function, arguments, sp)
    }

    pub fn fast_call_exit(&mut self) -> Exit {
        let AnyRunner::Translate(translator) = &mut self.runner else {
            unreachable!("no other is plain")
        };
        translator.fast_call_exit(&mut self.memory)
    }

    /// The arguments of the callback that the guest has just called.
    #[inline(always)]
    pub fn arguments(&self) -> Registers {
        self.cpu().arguments()
    }

    /// Puts a callback's result where [`answer`](Self::answer) will take it from.
    #[inline(always)]
    pub fn set_result(&mut self, result: &Returned) {
        self.cpu_mut().set_result(result);
    }

    /// Returns from a callback.
    #[inline(always)]
    pub fn answer(&mut self) -> Exit {
        each!(&mut self.runner, runner => runner.answer(&mut self.memory))
    }

    /// Goes on from the state in the [`Cpu`].
    pub fn resume(&mut self) -> Exit {
        each!(&mut self.runner, runner => runner.resume(&mut self.memory))
    }
}

/// Leaves the host its reserve of mappings.
fn check_room(action: &str) -> Result<()> {
    match Room::now() {
        Room::Gone => Err(no_room(action, std::io::ErrorKind::OutOfMemory)),
        _ => Ok(()),
    }
}

pub(crate) fn cannot_lock() -> Error {
    let message = format!(
        "cannot keep the private domain's memory out of swap: raise `ulimit -l`, drop some private \
         domains, or use {}",
        Interface::current().option("allow_swap")
    );
    Error::new(ErrorKind::System, message)
}

fn system_or_lock(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    let is_lock = cause.raw_os_error() == Some(locked::CANNOT_LOCK.raw_os_error());
    if is_lock { cannot_lock() } else { Error::system(action, cause) }
}

/// Names the limits that a process with many domains, or a tight `ulimit`, runs into.
fn no_room(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    if cause.kind() != std::io::ErrorKind::OutOfMemory {
        return Error::system(action, cause);
    }
    let message = format!(
        "cannot {action}: out of address space or mappings. Each domain reserves 8 GiB and each \
         image 33 GiB, without using them: lift `ulimit -v`, raise vm.max_map_count, or drop some \
         domains"
    );
    Error::new(ErrorKind::System, message)
}
