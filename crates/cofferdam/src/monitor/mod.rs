//! The monitor: a domain's only door.
//!
//! It plays the kernel for one guest process, in safe Rust, and trusts no value from it. The
//! guest's threads take turns on the host thread that made the call, so between calls nothing of
//! the guest runs, and its state is a plain value that a checkpoint can copy.

pub(crate) mod alarm;
mod clocks;
mod dispatch;
pub(crate) mod door;
mod enclosing;
mod ending;
mod files;
mod futex;
mod heartbeat;
mod mappings;
mod refusals;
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
use std::sync::atomic::{AtomicU32, Ordering};

use self::alarm::Alarm;
pub(crate) use self::enclosing::Enclosure;
pub(crate) use self::files::Blueprint;
use self::files::{Files, Record};
use self::heartbeat::Heartbeat;
pub(crate) use self::run::{Deadline, Stop};
use self::signals::Signals;
pub(crate) use self::threads::ThreadId;
use self::threads::Threads;
use crate::arch::reg;
use crate::engine::{Frozen, Machine};
use crate::memory::{SealedFile, page_down};
use crate::sys::fork;
use crate::{Error, ErrorKind, Policy, Result};

/// Where the loader has put things.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    pub stack: Range<u64>,
    /// From the start of the `brk` heap to the break.
    pub heap: Range<u64>,
    /// Where the search for free address space starts.
    pub mappings: u64,
}

/// What the kernel would know of the guest, apart from its memory and its files.
#[derive(Clone)]
struct Process {
    layout: Layout,
    threads: Threads,
    signals: Signals,
}

pub(crate) struct Monitor {
    pub machine: Machine,
    files: Files,
    process: Process,
    policy: Arc<Policy>,
    record: Record,
    /// The guest is a whole program, whose own handlers get its faults.
    is_program: bool,
    /// The dynamic loader, while it may open libraries without a grant.
    pub loader: Option<Range<u64>>,
    /// Chosen when first asked for. A new one tells random generators to reseed.
    process_id: Option<u32>,
    /// `files` or `process` may differ from the checkpoint's.
    touched: bool,
    /// The guest has been refused memory in this call.
    starved: bool,
    alarm: Option<Arc<Alarm>>,
    deadline: Deadline,
    /// When the running guest thread has had its turn.
    turn_ends: alarm::Time,
    heartbeat: Heartbeat,
    fork_generation: u32,
}

/// All of a guest, between calls.
pub(crate) struct Saved {
    pub machine: Arc<Frozen>,
    files: Files,
    process: Process,
}

impl Monitor {
    /// A guest with nothing loaded. `program` is the file that it will run, if it is a program.
    pub fn new(policy: Arc<Policy>, program: Option<&Path>) -> Result<Self> {
        Self::empty(Files::new(&policy, program)?, policy, program.is_some())
    }

    /// A guest with nothing loaded, in which a load goes as it did before.
    pub fn following(blueprint: &Arc<Blueprint>, policy: Arc<Policy>) -> Result<Self> {
        Self::empty(Files::following(blueprint), policy, false)
    }

    pub fn start_blueprint(&mut self) -> Arc<Blueprint> {
        self.files.start_blueprint()
    }

    pub fn blueprint(&self) -> Option<Arc<Blueprint>> {
        self.files.blueprint.clone()
    }

    fn empty(files: Files, policy: Arc<Policy>, is_program: bool) -> Result<Self> {
        let process = Process::new(is_program);
        let monitor = Self::assemble(Machine::new(&policy)?, files, process, policy);
        Ok(Self { is_program, ..monitor })
    }

    pub fn thaw(saved: &Saved, policy: Arc<Policy>) -> Result<Self> {
        let machine = Machine::thaw(&saved.machine, &policy)?;
        let mut monitor =
            Self::assemble(machine, saved.files.instantiate(), saved.process.clone(), policy);
        if monitor.process.needs_alarm() {
            monitor.alarm()?;
        }
        Ok(monitor)
    }

    fn assemble(machine: Machine, files: Files, process: Process, policy: Arc<Policy>) -> Self {
        Self {
            machine,
            files,
            process,
            policy,
            record: Record::default(),
            is_program: false,
            loader: None,
            process_id: None,
            touched: false,
            starved: false,
            alarm: None,
            deadline: Deadline::NONE,
            turn_ends: alarm::NEVER,
            heartbeat: Heartbeat::NONE,
            fork_generation: fork::generation(),
        }
    }

    pub fn set_layout(&mut self, layout: Layout) {
        self.process.layout = layout;
    }

    /// Takes a checkpoint of a guest that is between calls, with its stack pointer at `sp`.
    pub fn save(&mut self, sp: u64) -> Result<Saved> {
        self.notice_fork()?;
        let files = self.files.checkpoint()?;
        self.machine.wake()?;
        if self.policy.is_private {
            self.machine.cover_tracks(false);
        }
        self.machine.cpu_mut().general[reg::SP] = sp;
        let machine = self.machine.freeze(self.process.layout.stack.start..page_down(sp))?;
        Ok(Saved { machine: Arc::new(machine), files, process: self.process.clone() })
    }

    /// Switches to another checkpoint.
    pub fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.notice_fork()?;
        self.machine.restore(&saved.machine)?;
        self.touched = true;
        self.reset_process(saved);
        if self.process.needs_alarm() {
            self.alarm()?;
        }
        Ok(())
    }

    /// Returns to the checkpoint that was last thawed or restored.
    #[inline]
    pub fn roll_back(&mut self, saved: &Saved) -> Result<()> {
        self.notice_fork()?;
        self.reset_process(saved);
        self.machine.roll_back(&saved.machine)
    }

    #[inline]
    fn reset_process(&mut self, saved: &Saved) {
        if std::mem::take(&mut self.touched) {
            self.files = saved.files.instantiate();
            self.process.clone_from(&saved.process);
            self.process_id = None;
            self.record.clear();
        }
    }

    /// Leaves what can be reused for the next guest that starts from `saved`. This one is over.
    pub fn retire(&mut self, saved: &Saved) {
        if self.fork_generation == fork::generation() {
            self.machine.retire(&saved.machine);
        }
    }

    /// The way to reach this guest from another thread.
    pub fn alarm(&mut self) -> Result<&Arc<Alarm>> {
        let alarm = self.alarm.take().map_or_else(Alarm::new, Ok)?;
        Ok(self.alarm.insert(alarm))
    }

    pub fn adopt_alarm(&mut self, alarm: Arc<Alarm>) {
        self.alarm = Some(alarm);
    }

    /// Gives the dynamic loader `file` when it asks for that file's path.
    pub fn offer_to_loader(&mut self, file: Arc<SealedFile>) {
        self.files.offered = Some(file);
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
            alarm::start_watchdog()?;
        }
        (self.process_id, self.fork_generation) = (None, fork::generation());
        Ok(())
    }

    /// Differs from that of every domain in this process's recent past, and of its relatives'.
    fn process_id(&mut self) -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        *self.process_id.get_or_insert_with(|| {
            let host = std::process::id().wrapping_mul(0x9e37_79b1);
            threads::ID_LIMIT + host.wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed)) % (1 << 30)
        })
    }
}

impl Saved {
    /// Whether it can be thawed only where it was frozen.
    pub fn has_real_addresses(&self) -> bool {
        self.machine.has_real_addresses()
    }
}

impl Process {
    fn new(is_program: bool) -> Self {
        Self {
            layout: Layout::default(),
            threads: Threads::new(),
            signals: Signals::new(is_program),
        }
    }

    /// Whether something may fall due while one thread computes.
    fn needs_alarm(&self) -> bool {
        self.threads.len() > 1 || self.signals.timers.any_is_running()
    }
}
