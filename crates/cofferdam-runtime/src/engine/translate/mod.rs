//! The translate engine: guest code is rewritten as it is reached, and only the rewriting runs.

mod cache;
mod code;
mod faults;
mod perf_map;
mod returns;
mod sources;
pub(crate) mod sys;

use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::cpu;
use cofferdam_os::fork::Mutex;
use cofferdam_translate::{Frame, Reason};
use rustc_hash::FxHashMap;

use self::cache::Cache;
use self::code::Code;
pub(super) use self::code::SharedCode;
use super::translate::sys::context::reg;
use super::translate::sys::slot::{Left, Slot, TRAMPOLINES};
use super::{EngineState, Exit, Fault, Kept, Runner, TRAMPOLINE_BYTES, no_room};
use crate::arch::{Registers, Returned};
use crate::memory::{self, MemoryManager, Snapshot};
use crate::report::Module;
use crate::{Error, ErrorKind, Policy, Result};

const _: () = assert!((TRAMPOLINES.end - TRAMPOLINES.start) as u64 == TRAMPOLINE_BYTES);

/// An interrupt that comes during a translation is lost, so the monitor gets a turn this often.
const PAUSE_AFTER: Duration = Duration::from_millis(2);

pub(super) struct Translator {
    code: Code,
    /// The time spent translating since the last pause.
    busy: Duration,
    /// The time spent on the code of files, which the monitor has yet to hear of.
    unreported: Duration,
}

impl Translator {
    /// An empty slot, which will run `shared` code if it is given.
    pub fn new(shared: Option<&Arc<SharedCode>>, policy: &Policy) -> Result<(Self, memory::Slot)> {
        let features = cpu::features().map_err(|lack| {
            Error::new(
                ErrorKind::Unsupported,
                format!("the translate engine cannot run here: {lack}"),
            )
        })?;
        let code = match shared {
            Some(shared) => Code::shared(shared)?,
            None => Code::new(Arc::new(Cache::new(None)?)),
        };
        let mut slot = Slot::new(features, code.memory())
            .map_err(|cause| no_room("reserve a domain", cause))?;
        if policy.checks_returns {
            renew_shadow(&mut slot)?;
        }
        Ok((Self::around(code), memory::Slot::Translate(slot)))
    }

    /// For a machine that has no slot.
    pub fn idle(shared: &Arc<SharedCode>) -> Result<Self> {
        Code::shared(shared).map(Self::around)
    }

    fn around(code: Code) -> Self {
        Self { code, busy: Duration::ZERO, unreported: Duration::ZERO }
    }

    /// The code of a checkpoint of `memory`.
    pub fn share(
        &mut self,
        memory: &mut MemoryManager,
        snapshot: &Arc<Snapshot>,
    ) -> Result<Arc<SharedCode>> {
        self.code.catch_up(memory)?;
        self.code.share(snapshot)
    }

    /// Enters the guest, and deals with the exits that are the engine's own business.
    #[inline(always)]
    fn run(&mut self, memory: &mut MemoryManager, enter: impl FnOnce(&mut Slot)) -> Exit {
        if let Err(error) = self.code.catch_up(memory) {
            return Exit::Failed(error);
        }
        enter(memory.slot.translate());
        self.fast_call_exit(memory)
    }

    /// Whether a call needs nothing but the gate.
    #[inline(always)]
    pub fn has_fast_path(memory: &MemoryManager) -> bool {
        matches!(&memory.slot, memory::Slot::Translate(slot) if !slot.has_shadow())
            && memory.code_changes == Default::default()
    }

    /// Makes a call that [`has_fast_path`](Self::has_fast_path). If it gives no results, ask why it left.
    #[inline(always)]
    pub fn call_fast(
        memory: &mut MemoryManager,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Option<Returned> {
        memory.slot.translate().call(function as u32, arguments, sp)
    }

    #[inline(always)]
    pub fn fast_call_exit(&mut self, memory: &mut MemoryManager) -> Exit {
        let slot = memory.slot.translate();
        match slot.trampoline() {
            Some(address) => through_trampoline(slot, address),
            None => self.serve(memory),
        }
    }

    #[cold]
    fn serve(&mut self, memory: &mut MemoryManager) -> Exit {
        loop {
            let slot = memory.slot.translate();
            let exit = match slot.left() {
                Left::Trampoline(address) => return through_trampoline(slot, address),
                Left::Unlinked(address) => self.translate_and_run(memory, address, false),
                Left::Missed(address) => self.translate_and_run(memory, address, true),
                Left::Exit(reason, address) => {
                    leave_standard_frame(slot, address);
                    return emulate(memory, reason);
                }
                Left::Signal(caught) => self.after_signal(memory, caught),
            };
            if let Some(exit) = exit.unwrap_or_else(|error| Some(Exit::Failed(error))) {
                return exit;
            }
        }
    }

    /// Gives `None` if the guest has run on, and left again.
    fn translate_and_run(
        &mut self,
        memory: &mut MemoryManager,
        address: u32,
        publish: bool,
    ) -> Result<Option<Exit>> {
        leave_standard_frame(memory.slot.translate(), address);
        if self.busy > PAUSE_AFTER && !self.code.is_stepping() {
            self.busy = Duration::ZERO;
            return Ok(Some(Exit::Paused));
        }
        let start = Instant::now();
        let found = self.code.entry(address, publish, memory)?;
        let time = start.elapsed();
        self.busy += time;
        if self.code.is_from_file(address) {
            self.unreported += time;
        }
        let Some((code, entry)) = found else {
            return Ok(Some(Fault::jump(address.into()).into()));
        };
        let slot = memory.slot.translate();
        enter_standard_frame(slot);
        slot.jump(&code, entry);
        Ok(None)
    }
}

impl Runner for Translator {
    #[inline(always)]
    fn call(
        &mut self,
        memory: &mut MemoryManager,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit {
        self.run(
            memory,
            #[inline(always)]
            |slot| {
                slot.note_return(sp as u32, TRAMPOLINES.start.into());
                slot.call(function as u32, arguments, sp);
            },
        )
    }

    #[inline(always)]
    fn answer(&mut self, memory: &mut MemoryManager) -> Exit {
        if memory.slot.checks_returns()
            && let Err(fault) = returns::check(memory)
        {
            return fault.into();
        }
        self.run(
            memory,
            #[inline(always)]
            |slot| {
                enter_standard_frame(slot);
                slot.answer();
            },
        )
    }

    fn resume(&mut self, memory: &mut MemoryManager) -> Exit {
        self.run(memory, |slot| {
            enter_standard_frame(slot);
            slot.resume(slot.cpu().ip as u32);
        })
    }

    #[inline]
    fn roll_back(&mut self, memory: &mut MemoryManager, frozen: &EngineState) -> Result<()> {
        memory.roll_back().map_err(|cause| no_room("roll back", cause))?;
        if memory.slot.checks_returns() {
            renew_shadow(memory.slot.translate())?;
        }
        let Kept::Translate(shared) = &frozen.kept else {
            // The image was loaded again on another engine, so there is no code to share.
            memory.code_changes.layout = true;
            return Ok(());
        };
        self.code.return_to(shared, memory)
    }

    fn adopt_after_fork(&mut self, memory: &mut MemoryManager) -> Result<()> {
        self.code.start_afresh(memory)
    }

    fn modules(&mut self, memory: &mut MemoryManager) -> Arc<[Module]> {
        if memory.code_changes.layout { memory.modules() } else { self.code.modules() }
    }

    fn take_preparation_time(&mut self) -> Duration {
        std::mem::take(&mut self.unreported)
    }

    fn switched_stack(&mut self, memory: &mut MemoryManager) {
        memory.slot.translate().forget_returns();
    }

    fn trust_return_address(&mut self, memory: &mut MemoryManager) {
        returns::trust(memory);
    }
}

#[cold]
fn renew_shadow(slot: &mut Slot) -> Result<()> {
    slot.renew_shadow().map_err(|cause| no_room("reserve a shadow for return addresses", cause))
}

#[inline(always)]
fn through_trampoline(slot: &mut Slot, address: u32) -> Exit {
    leave_standard_frame(slot, address);
    Exit::through_trampoline((address - TRAMPOLINES.start).into())
}

fn emulate(memory: &mut MemoryManager, reason: Reason) -> Exit {
    let cpu = memory.slot.translate().cpu_mut();
    let (leaf, subleaf) = (cpu.general[reg::RAX] as u32, cpu.general[reg::RCX] as u32);
    match reason {
        Reason::Syscall => {
            (cpu.general[reg::RCX], cpu.general[reg::R11]) = (cpu.ip, cpu.flags);
            return Exit::Syscall;
        }
        Reason::Cpuid => {
            let registers = [reg::RAX, reg::RBX, reg::RCX, reg::RDX];
            for (register, value) in registers.into_iter().zip(cpuid(leaf, subleaf)) {
                cpu.general[register] = value.into();
            }
        }
        Reason::Xgetbv => {
            let components = cpu::features().map_or(0, |features| features.components);
            (cpu.general[reg::RAX], cpu.general[reg::RDX]) = (components.into(), 0);
        }
        Reason::ChangedReturn => {
            memory.slot.translate().forget_returns();
            return returns::check(memory).map_or_else(Exit::from, |()| Exit::Paused);
        }
        Reason::Trap => return faults::trap(memory).into(),
    }
    Exit::Paused
}

#[inline(always)]
fn enter_standard_frame(slot: &mut Slot) {
    let (general, displaced) = slot.registers();
    Frame::STANDARD.establish(general, displaced);
}

#[inline(always)]
fn leave_standard_frame(slot: &mut Slot, ip: u32) {
    let (general, displaced) = slot.registers();
    Frame::STANDARD.recover(general, displaced);
    slot.cpu_mut().ip = ip.into();
}

/// Remembers the answers, since a hypervisor takes microseconds over each.
fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    const REMEMBERED: usize = 256;
    static ANSWERS: Mutex<FxHashMap<(u32, u32), [u32; 4]>> =
        Mutex::new(FxHashMap::with_hasher(rustc_hash::FxBuildHasher));
    let ask = || cofferdam_translate::filter_cpuid(leaf, subleaf, cpu::cpuid(leaf, subleaf));
    let mut answers = ANSWERS.lock();
    if answers.len() == REMEMBERED {
        answers.clear();
    }
    *answers.entry((leaf, subleaf)).or_insert_with(ask)
}
