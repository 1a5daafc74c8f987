//! One guest process, and how it is saved and rolled back.

use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use super::Role;
use super::exec::Linking;
use super::files::{Files, OwnFiles};
use super::life::{CanarySearch, Life, LifeState};
use super::signals::Faults;
use super::threads::{ThreadGroup, robust};
use crate::arch::reg;
use crate::engine::{EngineState, Machine};
use crate::memory::page_down;
use crate::{Policy, Result};

pub(super) struct Process {
    machine: Machine,
    files: Files,
    group: ThreadGroup,
    faults: Faults,
    life: Life,
    /// `files` or `group` may differ from the checkpoint's. Only [`parts`](Self::parts) lends them
    /// mutably, and it sets this, so a rollback after a call with no system call copies neither.
    is_dirty: bool,
    /// The dynamic loader's addresses, while it may open libraries without a grant.
    dynamic_loader: Option<Range<u64>>,
    pub linking: Option<Arc<Linking>>,
}

/// A process that is waiting for its turn. Its machine is with its address space, and the rest of a
/// [`Process`] is the whole domain's.
pub(super) struct Suspended {
    pub files: OwnFiles,
    pub group: ThreadGroup,
    faults: Faults,
    dynamic_loader: Option<Range<u64>>,
    linking: Option<Arc<Linking>>,
    pub is_starved: bool,
    /// Until its first turn, the address at which it is to find its id.
    pub new_id_address: Option<u64>,
}

/// A process in a checkpoint.
pub(super) struct ProcessState {
    machine: Arc<EngineState>,
    files: Files,
    group: ThreadGroup,
    life: LifeState,
}

/// Separate borrows of a process's parts.
pub(super) struct Parts<'a> {
    pub machine: &'a mut Machine,
    pub files: &'a mut Files,
    pub group: &'a mut ThreadGroup,
    pub faults: &'a mut Faults,
}

impl Process {
    pub fn new(files: Files, policy: &Policy, role: Role) -> Result<Self> {
        let group = ThreadGroup::new(role, policy);
        Ok(Self::assemble(Machine::new(policy)?, files, group, Life::new(policy)))
    }

    pub fn thaw(saved: &ProcessState, policy: &Arc<Policy>) -> Result<Self> {
        let machine = Machine::thaw(&saved.machine, policy)?;
        let (files, life) = (saved.files.instantiate(), Life::thaw(&saved.life, policy));
        let mut process = Self::assemble(machine, files, saved.group.clone(), life);
        process.group.forget_id();
        Ok(process)
    }

    fn assemble(machine: Machine, files: Files, group: ThreadGroup, life: Life) -> Self {
        let faults = Faults::default();
        Self {
            machine,
            files,
            group,
            faults,
            life,
            is_dirty: false,
            dynamic_loader: None,
            linking: None,
        }
    }

    /// Completes a child, whose threads and signals are `group`.
    pub fn fork(&mut self, mut group: ThreadGroup, id_address: u64, policy: &Policy) -> Suspended {
        Suspended {
            files: self.files.fork(group.id(), policy.max_descriptors),
            group,
            faults: Faults::default(),
            dynamic_loader: self.dynamic_loader.clone(),
            linking: self.linking.clone(),
            is_starved: false,
            new_id_address: Some(id_address),
        }
    }

    /// Trades places with another process, but for the machine.
    pub fn exchange(&mut self, other: &mut Suspended) {
        self.files.exchange(&mut other.files);
        swap(&mut self.group, &mut other.group);
        swap(&mut self.faults, &mut other.faults);
        swap(&mut self.dynamic_loader, &mut other.dynamic_loader);
        swap(&mut self.linking, &mut other.linking);
    }

    #[inline(always)]
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    #[inline(always)]
    pub fn machine_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    #[inline(always)]
    pub fn group(&self) -> &ThreadGroup {
        &self.group
    }

    pub fn faults_mut(&mut self) -> &mut Faults {
        &mut self.faults
    }

    #[inline(always)]
    pub fn life(&self) -> &Life {
        &self.life
    }

    pub fn life_mut(&mut self) -> &mut Life {
        &mut self.life
    }

    /// Lends the parts for changing, and has the next rollback put them back.
    pub fn parts(&mut self) -> Parts<'_> {
        self.is_dirty = true;
        let Self { machine, files, group, faults, .. } = self;
        Parts { machine, files, group, faults }
    }

    /// Makes the call in progress end on the slow path, which checks for refusals and flushes
    /// streams, and makes the next rollback reset the monitor's own state.
    pub fn note_side_effect(&mut self) {
        self.is_dirty = true;
        self.life.set_needs_slow_path(true);
    }

    pub fn dynamic_loader(&self) -> Option<&Range<u64>> {
        self.dynamic_loader.as_ref()
    }

    pub fn set_dynamic_loader(&mut self, addresses: Option<Range<u64>>) {
        self.dynamic_loader = addresses;
    }

    /// Renews what a snapshot cannot hold, before the guest runs.
    pub fn prepare_call(&mut self) -> Result<()> {
        let memory = &mut self.machine.memory;
        self.life.renew_stale_canary(memory)?;
        if let Some(id) = self.life.own_thread_id() {
            self.is_dirty |= self.group.rename_running_thread(id, memory);
        }
        self.life.lock_memory_again(memory)
    }

    pub fn find_fork_handlers(&mut self, near: u64) -> bool {
        self.life.find_fork_handlers(&self.machine.memory, near)
    }

    pub fn save(&mut self, sp: u64, is_private: bool) -> Result<ProcessState> {
        let files = self.files.checkpoint()?;
        self.machine.wake()?;
        if is_private {
            self.machine.cover_tracks(false);
        }
        let (dead, mut search) =
            (self.set_stack(sp), CanarySearch::new(&self.machine, &self.group));
        let machine = self.machine.freeze(dead, |page, bytes| search.visit(page, bytes))?;
        Ok(self.state_around(machine, files, search))
    }

    pub fn save_changes(
        &mut self,
        last: &ProcessState,
        sp: u64,
        is_shared: bool,
    ) -> Result<Option<ProcessState>> {
        let files = self.files.checkpoint()?;
        self.machine.wake()?;
        let dead = self.set_stack(sp);
        let mut search = CanarySearch::after(last.life.canary(), &self.machine, &self.group);
        let visit = |page, bytes: &[u8]| search.visit(page, bytes);
        let machine = self.machine.freeze_changes(&last.machine, &dead, is_shared, visit)?;
        Ok(machine.map(|machine| self.state_around(machine, files, search)))
    }

    pub fn go_on_from_changes(&mut self, saved: &ProcessState) -> Result<()> {
        if self.is_dirty {
            self.files.roll_back(&saved.files);
        }
        self.machine.go_on_from_changes(&saved.machine)
    }

    /// Puts the stack pointer at `sp`, and returns the dead part of the stack.
    fn set_stack(&mut self, sp: u64) -> Range<u64> {
        self.machine.cpu_mut().general[reg::SP] = sp;
        self.group.layout.stack.start..page_down(sp)
    }

    fn state_around(
        &self,
        machine: EngineState,
        files: Files,
        search: CanarySearch,
    ) -> ProcessState {
        let life = self.life.save(&self.machine.memory, search, machine.has_locked_memory());
        ProcessState { machine: Arc::new(machine), files, group: self.group.clone(), life }
    }

    /// Takes a machine that suits the checkpoint, if the guest or the checkpoint has changed engines.
    #[inline]
    pub fn match_engine(&mut self, saved: &ProcessState, policy: &Arc<Policy>) -> Result<()> {
        if self.machine.suits(&saved.machine) {
            return Ok(());
        }
        self.abandon_shared_mutexes();
        self.machine.start_over(&saved.machine, policy)
    }

    pub fn restore(&mut self, saved: &ProcessState) -> Result<()> {
        self.machine.restore(&saved.machine)?;
        self.reset(saved);
        self.life.forget_stale_canary();
        saved.life.renew_canary(&mut self.machine.memory)
    }

    /// True if a rollback has more to put back than memory and registers.
    #[inline(always)]
    pub fn needs_reset(&self, saved: &ProcessState) -> bool {
        self.is_dirty || saved.life.has_fork_handlers()
    }

    #[inline]
    pub fn roll_back(&mut self, saved: &ProcessState) -> Result<()> {
        if self.life.shares_memory() {
            self.abandon_shared_mutexes();
            self.life.set_needs_slow_path(true);
        }
        if self.needs_reset(saved) {
            self.reset(saved);
        }
        self.machine.roll_back(&saved.machine)?;
        saved.life.renew_canary(&mut self.machine.memory)
    }

    fn reset(&mut self, saved: &ProcessState) {
        self.files.roll_back(&saved.files);
        let memory = &mut *self.machine.memory;
        (memory.held, memory.elsewhere) = (0, 0);
        self.group.clone_from(&saved.group);
        self.group.forget_id();
        self.life.start(&saved.life);
        (self.faults, self.is_dirty) = (Faults::default(), false);
    }

    pub fn retire(&mut self, saved: &ProcessState) {
        if !self.life.has_host_forked() {
            self.abandon_shared_mutexes();
            self.machine.retire(&saved.machine);
        }
    }

    /// Releases the robust mutexes in shared memory, for which other processes may be waiting.
    pub fn abandon_shared_mutexes(&mut self) {
        if self.life.shares_memory() || self.group.kin.has_company {
            robust::abandon_shared(&mut self.machine.memory, &mut self.group.threads);
        }
    }

    pub fn adopt_after_fork(&mut self) -> Result<()> {
        self.machine.adopt_after_fork()?;
        self.group.forget_id();
        self.life.adopt_after_fork();
        Ok(())
    }
}

impl ProcessState {
    pub fn machine(&self) -> &EngineState {
        &self.machine
    }
}
