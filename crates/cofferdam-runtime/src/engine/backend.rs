//! The interface that an engine implements.

use std::any::Any;
use std::ffi::OsStr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_options::Interface;
use cofferdam_os::pkey;
use rustix::time::{ClockId, clock_gettime};

use super::errors::{check_headroom, no_room, system_or_lock};
use super::{Exit, Runner};
use crate::arch::{Cpu, Registers, Returned};
use crate::memory::{AddressSpace, MemoryManager, Snapshot, cannot_lock};
use crate::report::Module;
use crate::{Engine, Error, ErrorKind, Policy, Result};

/// One guest process under one engine: a slot, and the means to run code in it.
///
/// Whatever belongs to a running thread is in its [`Context`], which each such method is given. A
/// backend has one context, which guest threads take turns in. Others run in parallel by [`Runner`]s.
pub(super) trait Backend: Sized {
    type Space: AddressSpace + 'static;
    type Context: Context + Send;
    /// What the engine keeps with a checkpoint, for all the domains that start from it.
    type Shared: Any + Send + Sync;

    const CAPABILITIES: Capabilities;

    /// A slot with nothing mapped. `shared` is that of the checkpoint which it is about to restore.
    fn new(policy: &Policy, shared: Option<&Self::Shared>) -> Result<(Self, Self::Context)>;

    fn memory(&self) -> &MemoryManager<Self::Space>;

    fn memory_mut(&mut self) -> &mut MemoryManager<Self::Space>;

    /// Calls a function with `arguments`, and nothing else in any register. The backend writes the
    /// return address, at `sp`.
    fn call(
        &mut self,
        thread: &mut Self::Context,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit;

    /// Returns from a callback, with the general registers and `floats` in the thread's [`Cpu`].
    fn answer(&mut self, thread: &mut Self::Context) -> Exit;

    /// Goes on from the whole state in the thread's [`Cpu`].
    fn resume(&mut self, thread: &mut Self::Context) -> Exit;

    /// The means to run a thread with these registers on a lane, or `None` if it must wait for the
    /// calling thread. No two runners at a time have the same `number`, which counts from 1.
    fn runner(&mut self, _: &mut Self::Context, _: &Cpu, number: usize) -> Result<Option<Runner>>;

    /// What to keep with a checkpoint whose memory is `snapshot`, which has just been taken.
    fn share(
        &mut self,
        thread: &mut Self::Context,
        snapshot: &Arc<Snapshot>,
    ) -> Result<Self::Shared>;

    /// What to keep with a commit, which has the same code as the checkpoint that it follows.
    fn share_again(last: &Self::Shared) -> Self::Shared;

    /// What lets another process of the same domain run this one's translations, if it has any.
    fn lend_code(&mut self, _: &mut Self::Context) -> Result<Option<Self::Shared>> {
        Ok(None)
    }

    /// True if the backend is running the translations that were lent as `shared`.
    fn has_code(&self, _shared: &Self::Shared) -> bool {
        true
    }

    /// Readies the backend for another checkpoint, before that one's snapshot is mapped.
    fn adopt_checkpoint(&mut self, _: &Arc<EngineState>) -> Result<()> {
        Ok(())
    }

    /// Like [`adopt_checkpoint`](Self::adopt_checkpoint), for a commit. The guest's life goes on.
    fn adopt_commit(&mut self, _: &Arc<EngineState>) -> Result<()> {
        Ok(())
    }

    /// Returns the memory, and the engine's own state, to the checkpoint that was last adopted.
    fn roll_back(&mut self, thread: &mut Self::Context) -> Result<()>;

    /// Gives a forked host its own copy of all that the engine would share with the parent.
    fn after_host_fork(&mut self, thread: &mut Self::Context) -> Result<()>;

    /// True if [`call_fast`](Self::call_fast) may be used now.
    #[inline(always)]
    fn has_fast_path(&self, _: &Self::Context) -> bool {
        false
    }

    /// Like [`call`](Self::call), with the results in registers. `None` means that the guest has
    /// done something other than return, and [`fast_call_exit`](Self::fast_call_exit) says what.
    #[inline(always)]
    fn call_fast(
        &mut self,
        _: &mut Self::Context,
        _function: u64,
        _: &Registers,
        _sp: u64,
    ) -> Option<Returned> {
        None
    }

    fn fast_call_exit(&mut self, _: &mut Self::Context) -> Exit {
        unreachable!("this engine has no fast path")
    }

    /// The files that the guest has mapped as code.
    fn modules(&self) -> Arc<[Module]> {
        self.memory().modules()
    }

    /// Hears that the monitor has put a return address on top of the thread's stack.
    fn trust_return_address(&mut self, _: &mut Self::Context) {}

    /// A clock that runs while the guest does.
    fn cpu_time(&self) -> Duration {
        thread_cpu_time()
    }

    /// Hears which program or library is about to be loaded.
    fn name_guest(&mut self, _: &OsStr) {}

    /// Does now whatever the first calls of `roots` would have to do to ready their code.
    fn prepare(&mut self, _: &mut Self::Context, _: &Roots) -> Result<()> {
        Ok(())
    }

    /// The time that has gone into readying the code of files to run, since this was last called.
    fn take_preparation_time(&mut self) -> Duration {
        Duration::ZERO
    }

    /// The guest's bytes that do not count as the host's resident memory.
    fn memory_elsewhere(&self) -> u64 {
        0
    }

    /// Ends the guest's child process, if it has one. The guest can go on in another.
    fn release_process(&mut self) {}

    /// Makes sure that a guest which has left runs no instruction until it is entered again.
    fn hold_still(&mut self) {}

    /// Wipes the engine's own copies of a private guest's registers. If the only entry since the
    /// last wipe was one call that took no signal, returns the host's stack pointer during it.
    fn forget_registers(&mut self, _: &mut Self::Context) -> Option<usize> {
        None
    }

    /// Moves an empty slot so that a program linked at low addresses fits, or says why it cannot.
    fn offer_low_addresses(&mut self) -> Result<(), &'static str> {
        Ok(())
    }

    /// Keeps the domain's protection key from being given to another, if it has one.
    fn set_pinned(&mut self, _is_pinned: bool) -> Result<()> {
        Ok(())
    }
}

/// A running guest thread: its registers, and whatever the engine needs to enter and leave it.
pub(super) trait Context {
    /// The registers that the thread left with, or is to start with.
    fn cpu(&self) -> &Cpu;

    fn cpu_mut(&mut self) -> &mut Cpu;

    /// Hears that the stack is not the one that the last exit left.
    fn switched_stack(&mut self) {}
}

/// The code that is to be readied ahead of its first call, along with all that it calls.
pub enum Roots {
    /// Every function of the file that was loaded with this bias.
    File {
        bias: u64,
    },
    Functions(Vec<u64>),
}

/// What an engine can do. Code outside this module asks this, and never which engine it has.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The name, for reports.
    pub engine: Engine,
    /// The guest's memory can be hidden from the host, as a private domain needs.
    pub hides_memory: bool,
    pub checks_returns: bool,
    /// Execute-only code takes protection keys.
    pub hides_code_by_keys: bool,
    /// The guest can be allowed to read the host's memory.
    pub reads_host_memory: bool,
    /// Guest addresses are the host's too, so only one domain at a time can run from a checkpoint.
    pub has_real_addresses: bool,
    /// The guest runs in a child process, whose use of the CPU and of memory is not the host's.
    pub has_own_process: bool,
}

impl Capabilities {
    /// Fails if the policy asks for something that the engine cannot do.
    fn check(&self, policy: &Policy) -> Result<()> {
        let message = if policy.reads_host_memory && !self.reads_host_memory {
            "only the keys engine can let a guest read the host's memory: choose that engine, or \
             pass the data in a Region"
                .into()
        } else if policy.is_private && !self.hides_memory {
            format!(
                "the {} engine cannot hide a domain from the host: choose auto, keys or process \
                 for a private one",
                self.engine.name()
            )
        } else if policy.checks_returns && !self.checks_returns {
            format!(
                "only the translate engine can check return addresses: choose that engine, or do \
                 without {}",
                Interface::current().option("check_return_addresses")
            )
        } else if policy.hides_code && self.hides_code_by_keys && pkey::check().is_err() {
            format!(
                "without protection keys, only the translate engine can make code execute-only: \
                 choose that engine, or do without {}",
                Interface::current().option("execute_only_code")
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// The engine's part of a checkpoint.
///
/// The snapshot and the registers suit any engine with the same guest addresses, which lets `auto`
/// restore a translate checkpoint under the process engine.
pub struct EngineState {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) cpu: Cpu,
    capabilities: Capabilities,
    shared: Box<dyn Any + Send + Sync>,
}

impl EngineState {
    /// The capabilities of the engine that took the checkpoint.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub fn has_locked_memory(&self) -> bool {
        self.snapshot.has_locked_memory
    }

    /// What engine `B` keeps with the checkpoint, or `None` if another engine took it.
    pub(super) fn shared<B: Backend>(&self) -> Option<&B::Shared> {
        self.shared.downcast_ref()
    }
}

/// What one process's engine has made of its code, for others that will map the same files at the
/// same addresses.
pub struct Translations {
    pub(super) engine: Engine,
    shared: Option<Box<dyn Any + Send + Sync>>,
}

impl Translations {
    fn shared<B: Backend>(&self) -> Option<&B::Shared> {
        self.shared.as_ref()?.downcast_ref()
    }
}

/// What a new slot starts from.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Nothing,
    Checkpoint(&'a Arc<EngineState>),
    /// Nothing is mapped, but some code has been translated.
    Code(&'a Translations),
}

/// A backend with its thread's context. The steps that are the same for every engine are here.
pub(super) struct Instance<B: Backend> {
    pub backend: B,
    pub thread: B::Context,
}

impl<B: Backend> Instance<B> {
    pub fn new(policy: &Policy, origin: Origin<'_>) -> Result<Self> {
        B::CAPABILITIES.check(policy)?;
        let (action, shared) = match origin {
            Origin::Nothing => ("load a library", None),
            Origin::Checkpoint(state) => ("map a domain", state.shared::<B>()),
            Origin::Code(translations) => ("start a process", translations.shared::<B>()),
        };
        check_headroom(action)?;
        let (backend, thread) = B::new(policy, shared)?;
        let mut instance = Self { backend, thread };
        if let Origin::Checkpoint(state) = origin {
            instance.restore(state)?;
        }
        Ok(instance)
    }

    pub fn translations(&mut self) -> Result<Translations> {
        let shared = self.backend.lend_code(&mut self.thread)?.map(|it| Box::new(it) as _);
        Ok(Translations { engine: B::CAPABILITIES.engine, shared })
    }

    pub fn has(&self, translations: &Translations) -> bool {
        translations.engine == B::CAPABILITIES.engine
            && translations.shared::<B>().is_none_or(|shared| self.backend.has_code(shared))
    }

    pub fn capabilities(&self) -> Capabilities {
        B::CAPABILITIES
    }

    pub fn freeze(
        &mut self,
        dead: Range<u64>,
        visit: &mut dyn FnMut(u64, &[u8]),
    ) -> Result<EngineState> {
        check_headroom("take a checkpoint")?;
        let snapshot = Snapshot::take(self.backend.memory_mut(), dead, visit);
        let snapshot = Arc::new(snapshot.map_err(|why| system_or_lock("take a checkpoint", why))?);
        let shared = Box::new(self.backend.share(&mut self.thread, &snapshot)?);
        let cpu = self.thread.cpu().clone();
        Ok(EngineState { snapshot, cpu, capabilities: B::CAPABILITIES, shared })
    }

    pub fn freeze_changes(
        &mut self,
        last: &EngineState,
        (dead, is_shared): (&Range<u64>, bool),
        visit: &mut dyn FnMut(u64, &[u8]),
    ) -> Result<Option<EngineState>> {
        check_headroom("commit")?;
        Ok(last.shared::<B>().and_then(|shared| {
            let snapshot =
                Arc::new(self.backend.memory_mut().save_changes(dead, is_shared, visit)?);
            let (shared, cpu) = (Box::new(B::share_again(shared)), self.thread.cpu().clone());
            Some(EngineState { snapshot, cpu, capabilities: B::CAPABILITIES, shared })
        }))
    }

    pub fn go_on_from_changes(&mut self, state: &Arc<EngineState>) -> Result<()> {
        self.backend.adopt_commit(state)?;
        let adopted = self.backend.memory_mut().go_on_from_changes(state.snapshot.clone());
        adopted.map_err(|cause| no_room("commit", cause))
    }

    pub fn restore(&mut self, state: &Arc<EngineState>) -> Result<()> {
        self.backend.adopt_checkpoint(state)?;
        let restored = self.backend.memory_mut().restore(state.snapshot.clone());
        restored.map_err(|cause| no_room("map a domain", cause))?;
        self.roll_back(state)
    }

    /// `state` must be the one that was last restored.
    #[inline]
    pub fn roll_back(&mut self, state: &EngineState) -> Result<()> {
        self.backend.roll_back(&mut self.thread)?;
        self.thread.cpu_mut().clone_from(&state.cpu);
        Ok(())
    }

    pub fn after_host_fork(&mut self) -> Result<()> {
        self.backend.after_host_fork(&mut self.thread)?;
        let memory = self.backend.memory_mut();
        if memory.space.locked_bytes().is_some() {
            cofferdam_os::locked::check_after_fork().map_err(|_| cannot_lock())?;
        }
        memory.after_host_fork().map_err(|_| {
            Error::new(ErrorKind::System, "cannot give this process its own copy of the domain")
        })
    }
}

/// The calling thread's CPU time, which includes that of any guest that runs on it.
pub(super) fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
