//! The monitor: the kernel that a guest sees. It is safe Rust, and trusts no value from the guest.
//!
//! ```text
//!  Monitor ─┬─ Process ─┬─ Machine      the engine, the mappings, the running thread's registers
//!           │           ├─ Files        descriptors and paths
//!           │           ├─ ThreadGroup  each Thread; signal actions, timers, limits
//!           │           └─ Life         what each copy of a checkpoint must renew
//!           ├─ Family                   the processes that are waiting for their turns
//!           ├─ Scheduler                whose turn it is
//!           ├─ Lanes                    the threads that are running on other CPUs
//!           ├─ CallControl              deadline, cancellation, heartbeat
//!           └─ Record                   refusals and standard error, for reports
//! ```
//!
//! `run` enters the guest and handles each exit. `syscall::table` names the handler of each system
//! call, and lends it only the parts that it needs.
//!
//! # Ownership
//!
//! The host thread that holds `&mut Monitor` owns every field, and no lock guards any. Other
//! host threads only run guest code, and only until that one recalls them. So nothing of the guest
//! runs between calls, and a checkpoint copies plain values. The exceptions say so:
//! [`Alarm`](alarm::Alarm), which any thread may use, and [`LoadRecord`], which all loads of an
//! image share.

mod access;
mod control;
mod core_dump;
mod ending;
mod exec;
mod family;
mod files;
pub mod host_call;
mod lanes;
mod life;
mod mappings;
mod process;
mod record;
mod refusals;
mod run;
mod scheduler;
mod signals;
mod syscall;
mod system;
mod threads;
mod time;

use std::path::Path;
use std::sync::Arc;

pub use self::control::{CallControl, Deadline, Enclosure, Heartbeat, alarm};
use self::family::Family;
use self::files::Files;
pub use self::files::LoadRecord;
use self::lanes::Lanes;
pub use self::life::FORK_MARKER;
use self::process::{Process, ProcessState};
use self::record::Record;
pub use self::refusals::ForGuest;
pub use self::run::Stop;
use self::scheduler::Scheduler;
pub use self::threads::{Role, ThreadId};
use crate::{Engine, Error, ErrorKind, Policy, Refusal, Result, loader};

pub struct Monitor {
    /// Made at the first need, and dropped before the slot in which they run.
    lanes: Option<Box<Lanes>>,
    /// The process whose turn it is. While the host has control, that is the first.
    process: Process,
    family: Option<Box<Family>>,
    /// The first process's.
    role: Role,
    scheduler: Scheduler,
    control: CallControl,
    record: Record,
    policy: Arc<Policy>,
}

/// The whole state of a guest between calls. It is immutable, so threads share it freely.
pub struct MonitorState {
    process: ProcessState,
    /// The missing grants that have not failed a call yet.
    missing_grants: Vec<Refusal>,
}

impl Monitor {
    /// A guest with nothing loaded, whose deadline has started. `program` is the real path of the
    /// file that it will run, if it is a program.
    pub fn new(policy: &Arc<Policy>, role: Role, program: Option<&Path>) -> Result<Self> {
        Self::empty(Files::new(policy, role, program)?, policy, role)
    }

    /// Like [`new`](Self::new), for a guest that will repeat a recorded load of a library.
    pub fn replaying(first: &Arc<LoadRecord>, policy: &Arc<Policy>) -> Result<Self> {
        Self::empty(Files::replaying(first), policy, Role::Library)
    }

    fn empty(files: Files, policy: &Arc<Policy>, role: Role) -> Result<Self> {
        cofferdam_os::signals::check::now();
        let mut monitor = Self::around(Process::new(files, policy, role)?, policy.clone());
        let is_library = role == Role::Library;
        let timeout = if is_library { loader::time_to_load(policy) } else { policy.timeout };
        monitor.begin(Deadline::after(timeout))?;
        Ok(monitor)
    }

    /// A new guest that starts from a checkpoint.
    pub fn thaw(saved: &MonitorState, policy: Arc<Policy>) -> Result<Self> {
        let mut monitor = Self::around(Process::thaw(&saved.process, &policy)?, policy);
        monitor.record.reset(&saved.missing_grants);
        monitor.create_alarm_if_needed();
        Ok(monitor)
    }

    fn around(process: Process, policy: Arc<Policy>) -> Self {
        let (role, scheduler, record) =
            (process.group().role(), Scheduler::new(), Record::default());
        Self {
            lanes: None,
            process,
            family: None,
            role,
            scheduler,
            control: CallControl::new(role),
            record,
            policy,
        }
    }

    /// Takes a checkpoint of a guest that is between calls, with its stack pointer at `sp`.
    pub fn save(&mut self, sp: u64) -> Result<MonitorState> {
        self.prepare_to_save()?;
        let process = self.process.save(sp, self.policy.is_private)?;
        Ok(self.state_around(process))
    }

    /// Like [`save`](Self::save), at the cost of what has changed since `last`, which is the present
    /// checkpoint. This spoils `last`, unless it `is_shared`. `None` means that only `save` can do it.
    pub fn save_changes(
        &mut self,
        last: &MonitorState,
        sp: u64,
        is_shared: bool,
    ) -> Result<Option<MonitorState>> {
        self.prepare_to_save()?;
        let process = self.process.save_changes(&last.process, sp, is_shared)?;
        Ok(process.map(|process| self.state_around(process)))
    }

    /// Adopts the state that [`save_changes`](Self::save_changes) has just returned.
    pub fn go_on_from_changes(&mut self, saved: &MonitorState) -> Result<()> {
        self.process.go_on_from_changes(&saved.process)
    }

    fn state_around(&self, process: ProcessState) -> MonitorState {
        MonitorState { process, missing_grants: self.record.missing_grants().to_vec() }
    }

    fn prepare_to_save(&mut self) -> Result<()> {
        self.notice_fork()?;
        if let Some(id) = self.family.as_mut().and_then(|family| family.any_child()) {
            let message =
                format!("cannot checkpoint while the guest has a child, {id}: wait for it first");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.drop_family();
        Ok(())
    }

    /// Switches to another checkpoint.
    pub fn restore(&mut self, saved: &MonitorState) -> Result<()> {
        self.notice_fork()?;
        self.drop_family();
        self.process.match_engine(&saved.process, &self.policy)?;
        self.process.restore(&saved.process)?;
        self.record.reset(&saved.missing_grants);
        self.create_alarm_if_needed();
        Ok(())
    }

    /// Switches to the checkpoint that was just saved. The guest's fork handlers do not run for it.
    pub fn go_on_from(&mut self, saved: &MonitorState) -> Result<()> {
        let is_fresh_copy = self.process.life().is_fresh_copy();
        self.restore(saved)?;
        self.process.life_mut().set_fresh_copy(is_fresh_copy);
        Ok(())
    }

    /// Returns to the checkpoint that was last thawed or restored.
    #[inline]
    pub fn roll_back(&mut self, saved: &MonitorState) -> Result<()> {
        self.notice_fork()?;
        if self.process.needs_reset(&saved.process) {
            self.drop_family();
            self.process.match_engine(&saved.process, &self.policy)?;
            self.record.reset(&saved.missing_grants);
        }
        self.process.roll_back(&saved.process)
    }

    /// Ends this guest, and leaves its slot for the next one that starts from `saved`.
    pub fn retire(&mut self, saved: &MonitorState) {
        if !self.process.life().has_host_forked() {
            self.drop_family();
        }
        self.process.retire(&saved.process);
    }

    /// Separates the guest from its twin in the parent, if the host has forked since the last use.
    #[inline(always)]
    pub fn notice_fork(&mut self) -> Result<()> {
        if self.process.life().has_host_forked() { self.adopt_after_fork() } else { Ok(()) }
    }

    #[cold]
    fn adopt_after_fork(&mut self) -> Result<()> {
        self.lanes = None;
        self.disown_family()?;
        self.process.adopt_after_fork()?;
        self.control.adopt_after_fork();
        Ok(())
    }
}

impl MonitorState {
    pub fn engine(&self) -> Engine {
        self.process.machine().capabilities().engine
    }

    /// True if the state can be thawed only in the slot where it was saved.
    pub fn has_real_addresses(&self) -> bool {
        self.process.machine().capabilities().has_real_addresses
    }
}
