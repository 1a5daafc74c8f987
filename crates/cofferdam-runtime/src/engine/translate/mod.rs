//! The translate engine: guest code is rewritten as it is reached, and only rewritten code runs.

mod code;
mod emulate;
mod faults;
mod file_cache;
mod lane;
mod own_cache;
mod parking;
mod perf_map;
mod piece;
mod prepare;
mod returns;
mod slot_cache;
mod sources;
mod store;
pub(crate) mod sys;
mod unit;

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::cpu;
use cofferdam_translate::Frame;

use self::code::{Code, SharedCode};
use self::file_cache::{FileCache, Pause};
pub(super) use self::parking::Idle;
pub(super) use self::returns::inherit_shadow;
use self::slot_cache::{Residency, Spares};
pub(super) use self::slot_cache::{SLOT_CACHE, Thawed};
use self::store::Store;
use self::sys::code::CodeMemory;
use self::sys::{GuestThread, Left, Seat, Slot, TRAMPOLINES};
use super::backend::{Backend, Context};
use super::errors::no_room;
use super::{Capabilities, EngineState, Exit, Fault, Roots, Runner};
use crate::arch::{Cpu, Registers, Returned};
use crate::memory::{MemoryManager, Snapshot};
use crate::report::Module;
use crate::{Engine, Error, ErrorKind, Policy, Result};

/// An interrupt that comes during a translation is lost, so the monitor gets a turn this often.
const PAUSE_AFTER: Duration = Duration::from_millis(2);

pub(super) struct TranslateBackend {
    memory: MemoryManager<Slot>,
    code: Code,
    /// The code that a rollback returns to. `None` if another engine took the checkpoint.
    checkpoint_code: Option<Arc<SharedCode>>,
    residency: Residency,
    /// The time spent translating since the last pause.
    busy: Duration,
    /// The time spent translating the code of files, which the monitor has yet to hear of.
    unreported: Duration,
}

/// What the domains of one checkpoint share, or some processes of one domain.
pub(super) struct Shared {
    code: Arc<SharedCode>,
    /// It is for a process that has yet to map the code's files.
    is_lent: bool,
    spares: Spares,
}

impl Backend for TranslateBackend {
    type Space = Slot;
    type Context = GuestThread;
    type Shared = Shared;

    const CAPABILITIES: Capabilities = Capabilities {
        engine: Engine::Translate,
        hides_memory: false,
        checks_returns: true,
        hides_code_by_keys: false,
        reads_host_memory: false,
        has_real_addresses: false,
        has_own_process: false,
    };

    fn new(policy: &Policy, shared: Option<&Shared>) -> Result<(Self, GuestThread)> {
        let features = cpu::features().map_err(|lack| {
            let message = format!("the translate engine cannot run here: {lack}");
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let code = match shared {
            Some(shared) => Code::shared(&shared.code, shared.is_lent)?,
            None => Code::new(FileCache::new(Arc::new(Store::new(policy, features)))?),
        };
        let (slot, mut thread) = Slot::new(features, code.memory())
            .map_err(|cause| no_room("reserve a domain", cause))?;
        if policy.checks_returns {
            renew_shadow(&mut thread)?;
        }
        let backend = Self {
            memory: MemoryManager::new(slot, policy),
            code,
            checkpoint_code: None,
            residency: Residency::Owned,
            busy: Duration::ZERO,
            unreported: Duration::ZERO,
        };
        Ok((backend, thread))
    }

    #[inline(always)]
    fn memory(&self) -> &MemoryManager<Slot> {
        &self.memory
    }

    #[inline(always)]
    fn memory_mut(&mut self) -> &mut MemoryManager<Slot> {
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
        self.run(
            thread,
            #[inline(always)]
            |thread| {
                thread.note_return(sp as u32, TRAMPOLINES.start.into());
                thread.call(function as u32, arguments, sp);
            },
        )
    }

    #[inline(always)]
    fn answer(&mut self, thread: &mut GuestThread) -> Exit {
        if thread.has_shadow()
            && let Err(fault) = returns::check(&self.memory, thread)
        {
            return fault.into();
        }
        self.run(
            thread,
            #[inline(always)]
            |thread| {
                enter_standard_frame(thread);
                thread.answer();
            },
        )
    }

    fn resume(&mut self, thread: &mut GuestThread) -> Exit {
        self.run(thread, |thread| {
            enter_standard_frame(thread);
            thread.resume(thread.cpu().ip as u32);
        })
    }

    fn runner(&mut self, thread: &mut GuestThread, cpu: &Cpu, _: usize) -> Result<Option<Runner>> {
        self.ready_for_lane(thread, cpu.ip as u32)
    }

    fn share(&mut self, thread: &mut GuestThread, snapshot: &Arc<Snapshot>) -> Result<Shared> {
        self.code.catch_up(&mut self.memory, thread)?;
        Ok(Shared { code: self.code.share(snapshot)?, is_lent: false, spares: Spares::default() })
    }

    fn share_again(last: &Shared) -> Shared {
        Shared { code: last.code.clone(), is_lent: false, spares: Spares::default() }
    }

    fn lend_code(&mut self, thread: &mut GuestThread) -> Result<Option<Shared>> {
        let code = self.code.lend(&mut self.memory, thread)?;
        Ok(Some(Shared { code, is_lent: true, spares: Spares::default() }))
    }

    fn has_code(&self, shared: &Shared) -> bool {
        self.code.is_from(&shared.code)
    }

    fn adopt_checkpoint(&mut self, state: &Arc<EngineState>) -> Result<()> {
        self.checkpoint_code = state.shared::<Self>().map(|shared| shared.code.clone());
        if let Residency::Borrowed(handle) = &self.residency {
            handle.set_checkpoint(state);
        }
        Ok(())
    }

    fn adopt_commit(&mut self, state: &Arc<EngineState>) -> Result<()> {
        self.adopt_checkpoint(state)
    }

    #[inline]
    fn roll_back(&mut self, thread: &mut GuestThread) -> Result<()> {
        self.memory.roll_back().map_err(|cause| no_room("roll back", cause))?;
        if thread.has_shadow() {
            renew_shadow(thread)?;
        }
        let Some(shared) = &self.checkpoint_code else {
            self.memory.code_changes.layout = true;
            return Ok(());
        };
        self.code.return_to(shared, &mut self.memory, thread)
    }

    fn after_host_fork(&mut self, thread: &mut GuestThread) -> Result<()> {
        self.code.replace_fixed(&mut self.memory, thread)
    }

    #[inline(always)]
    fn has_fast_path(&self, thread: &GuestThread) -> bool {
        !thread.has_shadow()
            && self.memory.code_changes == Default::default()
            && !self.has_borrowed_slot()
    }

    #[inline(always)]
    fn call_fast(
        &mut self,
        thread: &mut GuestThread,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Option<Returned> {
        self.memory.note_writer();
        thread.call(function as u32, arguments, sp)
    }

    #[inline(always)]
    fn fast_call_exit(&mut self, thread: &mut GuestThread) -> Exit {
        match thread.trampoline() {
            Some(address) => through_trampoline(thread, address),
            None => self.serve(thread),
        }
    }

    fn modules(&self) -> Arc<[Module]> {
        if self.memory.code_changes.layout { self.memory.modules() } else { self.code.modules() }
    }

    fn trust_return_address(&mut self, thread: &mut GuestThread) {
        returns::trust(&self.memory, thread);
    }

    fn name_guest(&mut self, name: &OsStr) {
        self.code.name_guest(name);
    }

    fn prepare(&mut self, thread: &mut GuestThread, roots: &Roots) -> Result<()> {
        self.code.catch_up(&mut self.memory, thread)?;
        self.code.prepare(roots, &self.memory)
    }

    fn take_preparation_time(&mut self) -> Duration {
        std::mem::take(&mut self.unreported)
    }
}

impl TranslateBackend {
    /// Enters the guest, and deals with the exits that are the engine's own business.
    #[inline(always)]
    fn run(&mut self, thread: &mut GuestThread, enter: impl FnOnce(&mut GuestThread)) -> Exit {
        if let Err(error) = self.code.catch_up(&mut self.memory, thread) {
            return Exit::Failed(error);
        }
        self.memory.note_writer();
        enter(thread);
        self.fast_call_exit(thread)
    }

    /// Translates code and handles harmless signals, until the guest needs the monitor.
    #[cold]
    fn serve(&mut self, thread: &mut GuestThread) -> Exit {
        loop {
            let exit = match thread.left() {
                Left::Trampoline(address) => return through_trampoline(thread, address),
                Left::Unlinked(address) => self.translate_and_run(thread, address, false),
                Left::Missed(address) => self.translate_and_run(thread, address, true),
                Left::Exit(reason, address) => {
                    leave_standard_frame(thread, address);
                    return emulate::emulate(&self.memory, thread, reason);
                }
                Left::Signal(caught) => self.after_signal(thread, caught),
            };
            if let Some(exit) = exit.unwrap_or_else(|error| Some(Exit::Failed(error))) {
                return exit;
            }
        }
    }

    /// Returns `None` if the guest has run on, and left again.
    fn translate_and_run(
        &mut self,
        thread: &mut GuestThread,
        address: u32,
        publish: bool,
    ) -> Result<Option<Exit>> {
        leave_standard_frame(thread, address);
        if self.busy > PAUSE_AFTER && !self.code.is_stepping() {
            self.busy = Duration::ZERO;
            return Ok(Some(Exit::Paused));
        }
        if let Some(pause) = publish.then(|| self.code.take_pause(address)).flatten() {
            go_on_from(pause, thread);
            return Ok(None);
        }
        let Some((code, entry)) = self.translate(thread, address, publish)? else {
            return Ok(Some(Fault::jump(address.into()).into()));
        };
        enter_standard_frame(thread);
        thread.jump(&code, entry);
        Ok(None)
    }

    /// [`Code::entry`], with the time that it takes put on record.
    fn translate(
        &mut self,
        thread: &mut GuestThread,
        address: u32,
        publish: bool,
    ) -> Result<Option<(Arc<CodeMemory>, u32)>> {
        let start = Instant::now();
        let found = self.code.entry(address, publish, &mut self.memory, thread)?;
        let time = start.elapsed();
        self.busy += time;
        if self.code.is_from_file(address) {
            self.unreported += time;
        }
        Ok(found)
    }
}

fn go_on_from(pause: Pause, thread: &mut GuestThread<impl Seat>) {
    let (general, displaced) = thread.registers();
    pause.frame.establish(general, displaced);
    // The frame may take the private stack to have room.
    thread.forget_returns();
    thread.jump_in_files(pause.offset);
}

#[cold]
fn renew_shadow(thread: &mut GuestThread) -> Result<()> {
    thread.renew_shadow().map_err(|cause| no_room("reserve a shadow for return addresses", cause))
}

#[inline(always)]
fn through_trampoline(thread: &mut GuestThread, address: u32) -> Exit {
    leave_standard_frame(thread, address);
    Exit::through_trampoline((address - TRAMPOLINES.start).into())
}

/// Moves the guest's registers to where translated code has them at a call or a return.
#[inline(always)]
fn enter_standard_frame(thread: &mut GuestThread<impl Seat>) {
    let (general, displaced) = thread.registers();
    Frame::STANDARD.establish(general, displaced);
}

/// Undoes [`enter_standard_frame`], for a guest that has left at `ip`.
#[inline(always)]
fn leave_standard_frame(thread: &mut GuestThread<impl Seat>, ip: u32) {
    let (general, displaced) = thread.registers();
    Frame::STANDARD.recover(general, displaced);
    thread.cpu_mut().ip = ip.into();
}
