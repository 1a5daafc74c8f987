//! The monitor: a domain's only door.
//!
//! It plays the kernel for one guest process, in safe Rust, and trusts no value from it. The
//! guest's threads take turns on the host thread that made the call, so between calls nothing of
//! the guest runs, and its state is a plain value that a checkpoint can copy.

mod access;
mod advice;
pub mod alarm;
mod canary;
mod chores;
mod clocks;
mod dispatch;
mod enclosing;
mod ending;
mod faults;
mod files;
mod fork_handlers;
mod futex;
mod heartbeat;
pub mod host_call;
mod mappings;
mod process;
mod refusals;
mod robust;
mod run;
mod scheduler;
mod signal_frame;
mod signals;
mod syscall;
mod system;
mod threads;
mod timers;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::fork;

use self::alarm::Alarm;
pub use self::enclosing::Enclosure;
use self::faults::Faults;
pub use self::files::LoadRecord;
use self::files::{Files, Record};
pub use self::fork_handlers::MARKER as FORK_MARKER;
pub use self::heartbeat::Heartbeat;
use self::process::Process;
pub use self::process::{Layout, Role};
pub use self::refusals::ForGuest;
pub use self::run::{Deadline, Stop};
pub(crate) use self::system::STACK_RESERVE;
pub use self::threads::ThreadId;
use crate::arch::reg;
use crate::engine::{EngineState, Machine};
use crate::memory::{SealedFile, page_down};
use crate::{Error, ErrorKind, Policy, Refusal, Result};

pub struct Monitor {
    pub machine: Machine,
    files: Files,
    process: Process,
    policy: Arc<Policy>,
    record: Record,
    /// The dynamic loader, while it may open libraries without a grant.
    pub loader: Option<Range<u64>>,
    /// The next call needs the work in `chores`, before or after it.
    has_chores: bool,
    /// The guest can map memory that others can too.
    shares_memory: bool,
    /// The id that the C library is given for the calling thread, once the guest shares memory.
    own_thread_id: Option<ThreadId>,
    /// The checkpoint has locked pages, which a rollback may have mapped afresh.
    must_lock_memory: bool,
    /// Where the stack canary is, if it has yet to be renewed for this life.
    stale_canary: Option<Arc<[u64]>>,
    fork_handlers: Option<fork_handlers::List>,
    /// The guest is a copy, and its fork handlers have yet to run.
    is_fresh_copy: bool,
    faults: Faults,
    /// `files` or `process` may differ from the checkpoint's.
    touched: bool,
    /// The guest has been refused memory in this call.
    starved: bool,
    alarm: Option<Arc<Alarm>>,
    deadline: Deadline,
    /// By how much the deadline has been moved.
    excused: alarm::Time,
    /// When the running guest thread has had its turn.
    turn_ends: alarm::Time,
    pub heartbeat: Heartbeat,
    fork_generation: u32,
}

/// All of a guest, between calls.
pub struct MonitorState {
    machine: Arc<EngineState>,
    files: Files,
    process: Process,
    has_chores: bool,
    canary: Arc<[u64]>,
    fork_handlers: Option<fork_handlers::List>,
    has_fork_handlers: bool,
    /// Those that a guest's request has led to, and that have not failed a call yet.
    missing_grants: Vec<Refusal>,
}

impl Monitor {
    /// A guest with nothing loaded. `program` is the file that it will run, if it is a program.
    pub fn new(policy: Arc<Policy>, role: Role, program: Option<&Path>) -> Result<Self> {
        Self::empty(Files::new(&policy, role, program)?, policy, role)
    }

    /// A guest with nothing loaded, in which a load goes as it did before.
    pub fn replaying(load_record: &Arc<LoadRecord>, policy: Arc<Policy>) -> Result<Self> {
        Self::empty(Files::replaying(load_record), policy, Role::Library)
    }

    pub fn record_load(&mut self) -> Arc<LoadRecord> {
        self.files.record_load()
    }

    pub fn load_record(&self) -> Option<Arc<LoadRecord>> {
        self.files.load_record.clone()
    }

    fn empty(files: Files, policy: Arc<Policy>, role: Role) -> Result<Self> {
        cofferdam_os::signals::check::now();
        let process = Process::new(role, &policy);
        Ok(Self::assemble(Machine::new(&policy)?, files, process, policy))
    }

    pub fn thaw(saved: &MonitorState, policy: Arc<Policy>) -> Result<Self> {
        let machine = Machine::thaw(&saved.machine, &policy)?;
        let mut monitor =
            Self::assemble(machine, saved.files.instantiate(), saved.process.clone(), policy);
        monitor.start_life(saved);
        // That would take a slot, which a domain may never need.
        (monitor.stale_canary, monitor.has_chores) = (Some(saved.canary.clone()), true);
        if monitor.process.needs_alarm() {
            monitor.alarm();
        }
        Ok(monitor)
    }

    fn assemble(machine: Machine, files: Files, process: Process, policy: Arc<Policy>) -> Self {
        Self {
            machine,
            files,
            process,
            record: Record::default(),
            loader: None,
            has_chores: false,
            shares_memory: !policy.write.is_empty() || !policy.descriptors.is_empty(),
            policy,
            own_thread_id: None,
            must_lock_memory: false,
            stale_canary: None,
            fork_handlers: None,
            is_fresh_copy: false,
            faults: Faults::default(),
            touched: false,
            starved: false,
            alarm: None,
            deadline: Deadline::NONE,
            excused: 0,
            turn_ends: alarm::NEVER,
            heartbeat: Heartbeat::NONE,
            fork_generation: fork::generation(),
        }
    }

    pub fn set_layout(&mut self, layout: Layout) {
        self.process.layout = layout;
    }

    /// Takes a checkpoint of a guest that is between calls, with its stack pointer at `sp`.
    pub fn save(&mut self, sp: u64) -> Result<MonitorState> {
        self.notice_fork()?;
        let files = self.files.checkpoint()?;
        self.machine.wake()?;
        if self.policy.is_private {
            self.machine.cover_tracks(false);
        }
        self.machine.cpu_mut().general[reg::SP] = sp;
        let (dead, mut search) =
            (self.process.layout.stack.start..page_down(sp), self.search_for_canary());
        let machine = self.machine.freeze(dead, |page, bytes| search.visit(page, bytes))?;
        Ok(MonitorState {
            machine: Arc::new(machine),
            files,
            process: self.process.clone(),
            has_chores: self.has_chores,
            canary: self.copies_of_canary(search),
            fork_handlers: self.fork_handlers,
            has_fork_handlers: !self.fork_handlers().is_empty(),
            missing_grants: self.record.missing_grants().to_vec(),
        })
    }

    /// Switches to another checkpoint.
    pub fn restore(&mut self, saved: &MonitorState) -> Result<()> {
        self.notice_fork()?;
        self.machine.restore(&saved.machine)?;
        self.touched = true;
        self.reset_process(saved);
        if self.process.needs_alarm() {
            self.alarm();
        }
        self.stale_canary = None;
        self.renew_canary(&saved.canary)
    }

    /// Switches to the checkpoint that it has just saved. To the guest, that is no new life.
    pub fn go_on_from(&mut self, saved: &MonitorState) -> Result<()> {
        let is_fresh_copy = self.is_fresh_copy;
        self.restore(saved)?;
        self.is_fresh_copy = is_fresh_copy;
        Ok(())
    }

    /// Returns to the checkpoint that was last thawed or restored.
    #[inline]
    pub fn roll_back(&mut self, saved: &MonitorState) -> Result<()> {
        self.notice_fork()?;
        if self.shares_memory {
            self.abandon_shared_mutexes();
            self.has_chores = true;
        }
        self.reset_process(saved);
        self.machine.roll_back(&saved.machine)?;
        self.renew_canary(&saved.canary)
    }

    #[inline]
    fn reset_process(&mut self, saved: &MonitorState) {
        if std::mem::take(&mut self.touched) || saved.has_fork_handlers {
            self.files.roll_back(&saved.files);
            self.machine.memory.held = 0;
            self.process.clone_from(&saved.process);
            self.record.clear();
            self.start_life(saved);
        }
    }

    fn start_life(&mut self, saved: &MonitorState) {
        saved.missing_grants.iter().for_each(|refusal| self.record.miss_grant(refusal.clone()));
        (self.process.chosen_id, self.faults) = (None, Faults::default());
        self.must_lock_memory = saved.machine.has_locked_memory();
        (self.fork_handlers, self.is_fresh_copy) = (saved.fork_handlers, saved.has_fork_handlers);
        self.has_chores = saved.has_chores
            || self.shares_memory
            || self.must_lock_memory
            || self.is_fresh_copy
            || self.stale_canary.is_some();
    }

    /// Leaves what can be reused for the next guest that starts from `saved`. This one is over.
    pub fn retire(&mut self, saved: &MonitorState) {
        if self.fork_generation == fork::generation() {
            self.abandon_shared_mutexes();
            self.machine.retire(&saved.machine);
        }
    }

    /// The way to reach this guest from another thread.
    pub fn alarm(&mut self) -> &Arc<Alarm> {
        self.alarm.get_or_insert_with(Alarm::new)
    }

    pub fn adopt_alarm(&mut self, alarm: Arc<Alarm>) {
        self.alarm = Some(alarm);
    }

    /// Gives the dynamic loader `file` when it asks for that file's path.
    pub fn offer_to_loader(&mut self, file: Arc<SealedFile>) {
        self.files.offered = Some(file);
    }

    /// Whether what is written to this descriptor can be passed on at once, and is worth it.
    pub fn is_output(&self, fd: i32) -> bool {
        self.files.is_output(fd)
    }

    /// Whether the guest has a file of its own open for writing.
    pub fn is_writing_a_file(&self) -> bool {
        self.files.is_writing_a_file()
    }

    /// Why the dynamic loader could not use a file that it found: one called `name`, or the last.
    pub fn rejected_library(&self, name: Option<&str>) -> Option<Error> {
        let is_named =
            |path: &Path| name.is_none_or(|name| path.file_name() == Path::new(name).file_name());
        let (path, why) = self.record.rejected().iter().rfind(|(path, _)| is_named(path))?;
        Some(Error::new(ErrorKind::BadFile, format!("cannot load {}: {why}", path.display())))
    }

    #[inline(always)]
    pub fn notice_fork(&mut self) -> Result<()> {
        if self.fork_generation == fork::generation() { Ok(()) } else { self.adopt_after_fork() }
    }

    #[cold]
    fn adopt_after_fork(&mut self) -> Result<()> {
        self.machine.adopt_after_fork()?;

        if self.alarm.is_some() {
            alarm::start_watchdog();
        }
        (self.process.chosen_id, self.fork_generation) = (None, fork::generation());
        // The parent's locks are not the child's: neither its mutexes nor those on its memory.
        (self.own_thread_id, self.must_lock_memory, self.has_chores) = (None, true, true);
        self.is_fresh_copy = true;
        Ok(())
    }
}

impl MonitorState {
    pub fn engine(&self) -> crate::Engine {
        self.machine.engine()
    }

    /// Whether it can be thawed only where it was frozen.
    pub fn has_real_addresses(&self) -> bool {
        self.machine.has_real_addresses()
    }
}
