//! Talking to a child, which may be lying, silent or dead.
//!
//! Between commands a child spins and then sleeps, or else it *parks*: it waits in a system call
//! that the kernel reports to the host. Only then is it known to be stopped, and where it will go
//! on. A rollback needs that, so a child that has just been reset parks after each command.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use cofferdam_os::signals;
use cofferdam_os::thread::{self, Scheduling};
use rustix::io::Errno;
use rustix::time::Timespec;

use super::mirror::Change;
use super::spin::Spinner;
use super::sys::cpu::Modes;
use super::sys::mailbox::{Command, Mailbox, PARK, Report};
use super::sys::{Launch, Listener, Process, Request, Step, can_reset, leftovers};
use crate::memory::Mapping;
use crate::{Error, ErrorKind, Result};

/// How often a waiting host makes sure that the child is still there.
const TICK: Duration = Duration::from_millis(20);

/// How long a child may take over an interrupt or a step. Only a hostile one takes this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long a rollback waits for a child at each stage, before it does without that child.
const RESET_PATIENCE: Duration = Duration::from_millis(250);

/// After this many commands with no reset and no step, spinning is the faster way to take turns.
const PARKED_TURNS: u32 = 32;

/// Why a child is of no more use.
pub(super) enum Lost {
    /// The child has ended, by this signal if that is known.
    Died(Option<i32>),
    /// The child did what the stub never does.
    Tampered,
    /// The child did not answer in time.
    Deaf,
    System(Errno),
}

impl From<Lost> for Error {
    fn from(lost: Lost) -> Self {
        let why = match lost {
            Lost::Died(Some(libc::SIGKILL)) => {
                "was killed from outside, perhaps for lack of memory".into()
            }
            Lost::Died(Some(signal)) => format!("was ended by signal {signal}"),
            Lost::Died(None) => "has ended".into(),
            Lost::Tampered => "interfered with the code that runs it, and was killed".into(),
            Lost::Deaf => format!("did not answer for {PATIENCE:?}, and was killed"),
            Lost::System(errno) => return Self::system("prepare the guest's process", errno),
        };
        Self::new(ErrorKind::Killed, format!("the guest's process {why}"))
    }
}

pub(super) struct Child {
    process: Process,
    listener: Listener,
    pub mailbox: Mailbox,
    /// The descriptor number under which the child is lent a file to map.
    spare: RawFd,
    /// The child's floating-point modes, if it can take a call or an answer without a frame.
    pub modes: Option<Modes>,
    /// The step at which the child is being held.
    held: Option<Request>,
    parked: Option<Request>,
    /// How many more of the guest's turns end with the child parked.
    parked_turns: u32,
    /// The kernel hands the CPU straight from one side to the other.
    shares_cpu: bool,
    state: State,
    has_leftovers: bool,
    scheduling: Scheduling,
    spinner: Spinner,
    is_private: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has been reset, and no guest code has run since.
    Clean,
    /// It says that the last call has returned.
    Returned,
    /// It has stopped inside a call, as after a fault or a timeout.
    InCall,
}

impl Child {
    /// Starts a child with these mappings. `mailbox` must hold zeros.
    pub fn start(mailbox: &Mailbox, mappings: &[Mapping], is_private: bool) -> Result<Self> {
        signals::install().map_err(|cause| Error::system("handle signals", cause))?;
        let mut launch = Launch::new(mailbox);
        mappings.iter().for_each(|each| launch.map(each.range.clone(), each.rights, each.source()));
        if is_private {
            launch.keep_out_of_core_dumps();
            mailbox.ask_for_wiped_registers();
        }
        mailbox.post(Command::TakeSteps, 0);
        let (process, listener, spare) = launch.start().map_err(explain)?;
        let (mailbox, spinner) = (mailbox.clone(), Spinner::new());
        let mut child = Self {
            process,
            listener,
            mailbox,
            spare,
            modes: None,
            held: None,
            parked: None,
            parked_turns: 0,
            shares_cpu: false,
            state: State::InCall,
            has_leftovers: true,
            scheduling: Scheduling::of_this_thread(),
            spinner,
            is_private,
        };
        child.finish_steps()?;
        Ok(child)
    }

    /// Lets the guest run until it has something to report. A signal to this thread, as from the
    /// watchdog, is passed on as an interrupt.
    #[inline]
    pub fn run(&mut self, command: Command) -> Result<Report, Lost> {
        if self.parked_turns > 0 {
            self.set_parked_turns(self.parked_turns - 1);
        }
        self.post(command)?;
        let report = self.wait(command, None)?;
        self.state = if report == Report::Returned { State::Returned } else { State::InCall };
        Ok(report)
    }

    /// Stops the child, and clears all that a guest can leave in it outside the guest's memory.
    /// Returns `false` if the child must be replaced. Until then it may write that memory.
    pub fn reset(&mut self) -> bool {
        match self.state {
            State::Clean => true,
            State::Returned => !self.is_private && can_reset() && self.park_and_reset().is_ok(),
            State::InCall => false,
        }
    }

    fn park_and_reset(&mut self) -> Result<(), Lost> {
        let patience = || Some(Patience::of(RESET_PATIENCE));
        self.release()?;
        self.set_parked_turns(PARKED_TURNS);
        if self.parked.is_none() {
            self.start_steps(&[])?;
            self.wait(Command::TakeSteps, patience())?;
        }
        // From where it is parked, only the stub runs. If that fails, the child exits.
        self.post(Command::Reset)?;
        if self.wait(Command::Reset, patience())? != Report::Signal {
            return Err(Lost::Tampered);
        }
        if std::mem::take(&mut self.has_leftovers) {
            self.take_steps(&Vec::from_iter(leftovers().into_iter().map(|step| (step, None))))?;
        }
        if !self.shares_cpu {
            self.set_parked_turns(0);
        }
        (self.state, self.modes) = (State::Clean, None);
        Ok(())
    }

    fn set_parked_turns(&mut self, turns: u32) {
        if (turns > 0) != (self.parked_turns > 0) {
            self.shares_cpu = self.listener.set_same_cpu(turns > 0).is_ok() && turns > 0;
        }
        self.parked_turns = turns;
    }

    /// True from a reset until the guest next runs. The child writes no memory meanwhile.
    #[inline]
    pub fn is_clean(&self) -> bool {
        self.state == State::Clean
    }

    /// True if a clean child is alive, and is scheduled as one that this thread started would be.
    pub fn is_as_good_as_new(&self) -> bool {
        self.parked.as_ref().is_some_and(|request| self.listener.is_waiting(request))
            && self.scheduling == Scheduling::of_this_thread()
    }

    pub fn change(&mut self, changes: &[Change]) -> Result<(), Lost> {
        if changes.is_empty() {
            return Ok(());
        }
        let own = self.mailbox.file().as_fd().as_raw_fd();
        let mut all = Vec::new();
        for change in changes {
            let (step, file) = match change {
                Change::Map(mapping) => step_for(mapping, own, self.spare),
                Change::Protect(range, rights) => (Step::protect(range.clone(), *rights), None),
            };
            all.push((step, file));
            all.extend(
                step.keep_out_of_core_dumps().filter(|_| self.is_private).map(|it| (it, None)),
            );
        }
        self.take_steps(&all)
    }

    fn take_steps(&mut self, all: &[(Step, Option<BorrowedFd<'_>>)]) -> Result<(), Lost> {
        for batch in all.chunks(Mailbox::MAX_STEPS) {
            if self.parked_turns > 0 {
                // Each step puts both sides to sleep anyway.
                self.set_parked_turns(PARKED_TURNS);
            }
            let (steps, files): (Vec<_>, Vec<_>) = batch.iter().copied().unzip();
            self.start_steps(&steps)?;
            steps.iter().zip(files).try_for_each(|(step, file)| self.approve(step, file))?;
            self.finish_steps()?;
        }
        Ok(())
    }

    /// Makes sure that the child runs no instruction until it is [released](Self::release).
    pub fn hold(&mut self) -> Result<(), Lost> {
        if self.held.is_none() && self.parked.is_none() {
            self.start_steps(&[Step::PAUSE])?;
            self.held = Some(self.expect(&Step::PAUSE, &mut Patience::new())?);
        }
        Ok(())
    }

    pub fn cpu_time(&self) -> Duration {
        self.process.cpu_time().unwrap_or_default()
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    pub fn release(&mut self) -> Result<(), Lost> {
        let Some(request) = self.held.take() else { return Ok(()) };
        if self.listener.approve(request).is_err() {
            self.approve(&Step::PAUSE, None)?;
        }
        self.finish_steps()
    }

    #[inline]
    fn spins(&self) -> u32 {
        if self.parked_turns > 0 { PARK } else { self.spinner.spins() }
    }

    #[inline]
    fn post(&mut self, command: Command) -> Result<(), Lost> {
        self.mailbox.post(command, self.spins());
        match self.parked.take().map(|request| self.listener.dismiss(request)) {
            None | Some(Ok(())) => Ok(()),
            Some(Err(Errno::NOENT)) => Err(Lost::Died(self.process.fatal_signal())),
            Some(Err(errno)) => Err(Lost::System(errno)),
        }
    }

    fn start_steps(&mut self, steps: &[Step]) -> Result<(), Lost> {
        self.mailbox.put_steps(steps);
        self.post(Command::TakeSteps)
    }

    fn finish_steps(&mut self) -> Result<(), Lost> {
        match self.wait(Command::TakeSteps, Some(Patience::new()))? {
            Report::StepsTaken => Ok(()),
            _ => Err(Lost::Tampered),
        }
    }

    fn approve(&self, step: &Step, file: Option<BorrowedFd<'_>>) -> Result<(), Lost> {
        let mut patience = Patience::new();
        loop {
            let request = self.expect(step, &mut patience)?;
            // A report that was posted ahead of the step must not pass for its outcome.
            self.mailbox.post(Command::TakeSteps, self.spins());
            let lent = file.map_or(Ok(()), |file| self.listener.lend(&request, file, self.spare));
            match lent.and_then(|()| self.listener.approve(request)) {
                // A signal has made the child start the call again, or it is dying.
                Err(Errno::NOENT | Errno::SRCH) => {}
                done => return done.map_err(Lost::System),
            }
        }
    }

    /// Waits until the child asks to take `step`.
    fn expect(&self, step: &Step, patience: &mut Patience) -> Result<Request, Lost> {
        loop {
            match self.next_request(TICK)? {
                Some(request) if request.is_for(step) => return Ok(request),
                Some(_) => return Err(Lost::Tampered),
                None => patience.spend()?,
            }
        }
    }

    fn next_request(&self, limit: Duration) -> Result<Option<Request>, Lost> {
        match self.watch(limit) {
            Err(Lost::System(Errno::INTR)) => Ok(None),
            outcome => outcome,
        }
    }

    /// Like [`next_request`](Self::next_request), and fails with `EINTR` if a signal comes first.
    fn watch(&self, limit: Duration) -> Result<Option<Request>, Lost> {
        let limit = Timespec::try_from(limit).ok();
        match self.process.watch(self.listener.as_fd(), limit.as_ref()) {
            Ok((true, _)) => Err(match self.mailbox.failure().filter(|&it| it != Errno::INTR) {
                Some(errno) => Lost::System(errno),
                None => Lost::Died(self.process.fatal_signal()),
            }),
            Ok((_, true)) => Ok(self.listener.receive().ok()),
            Ok(_) => Ok(None),
            Err(errno) => Err(Lost::System(errno)),
        }
    }

    #[inline]
    fn wait(&mut self, command: Command, patience: Option<Patience>) -> Result<Report, Lost> {
        if self.parked_turns > 0 {
            return self.wait_until_parked(command, patience);
        }
        let report = self.spinner.spin(|| self.mailbox.report(command));
        report.map_or_else(|| self.sleep(command, patience), Ok)
    }

    /// Without `patience`, the child may take as long as it likes until it is interrupted.
    #[inline(never)]
    fn wait_until_parked(
        &mut self,
        command: Command,
        mut patience: Option<Patience>,
    ) -> Result<Report, Lost> {
        thread::prepare();
        loop {
            let outcome = self.watch(TICK);
            if let Ok(Some(request)) = outcome {
                self.parked = Some(request).filter(Request::is_to_park);
                return self
                    .parked
                    .as_ref()
                    .and(self.mailbox.report(command))
                    .ok_or(Lost::Tampered);
            }
            match outcome {
                Err(Lost::System(Errno::INTR)) => _ = patience.get_or_insert_with(Patience::new),
                other => _ = other?,
            }
            if let Some(patience) = &mut patience {
                // A reset would not survive the signal.
                if command != Command::Reset {
                    self.process.interrupt();
                }
                patience.spend()?;
            }
        }
    }

    /// Without `patience`, the child may take as long as it likes until it is interrupted.
    #[inline(never)]
    fn sleep(&self, command: Command, mut patience: Option<Patience>) -> Result<Report, Lost> {
        thread::prepare();
        loop {
            let was_woken = self.mailbox.sleep(command, TICK);
            if let Some(report) = self.mailbox.report(command) {
                return Ok(report);
            }
            if self.next_request(Duration::ZERO)?.is_some() {
                return Err(Lost::Tampered);
            }
            if was_woken || patience.is_some() {
                self.process.interrupt();
                patience.get_or_insert_with(Patience::new).spend()?;
            }
        }
    }
}

/// The step that makes a mapping, and the file that the child must be lent for it.
fn step_for(mapping: &Mapping, own: RawFd, spare: RawFd) -> (Step, Option<BorrowedFd<'_>>) {
    if mapping.rights.is_empty() {
        return (Step::unmap(mapping.range.clone()), None);
    }
    let lent = mapping.source().file().filter(|file| file.as_raw_fd() != own);
    let number = lent.map_or(own, |_| spare);
    (Step::map(mapping.range.clone(), mapping.rights, mapping.source(), number), lent)
}

/// A time-out that counts at most one tick for each look, so a stopped host does not use it up.
struct Patience {
    left: Duration,
    since: Instant,
}

impl Patience {
    fn new() -> Self {
        Self::of(PATIENCE)
    }

    fn of(left: Duration) -> Self {
        Self { left, since: Instant::now() }
    }

    fn spend(&mut self) -> Result<(), Lost> {
        let waited = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.left = self.left.checked_sub(waited.min(TICK)).ok_or(Lost::Deaf)?;
        Ok(())
    }
}

fn explain(cause: io::Error) -> Error {
    const ACTION: &str = "start a process for the guest";
    let (kind, fix) = match Errno::from_io_error(&cause) {
        Some(Errno::MFILE) => {
            (ErrorKind::System, "each running domain takes four descriptors: raise `ulimit -n`")
        }
        Some(Errno::AGAIN) => {
            (ErrorKind::System, "raise `ulimit -u` or the cgroup's pids.max, or drop some domains")
        }
        Some(Errno::ACCESS | Errno::PERM) => (
            ErrorKind::Unsupported,
            "let this process run programs from memory (vm.memfd_noexec), or use another engine",
        ),
        Some(Errno::BUSY) => (
            ErrorKind::Unsupported,
            "the container has taken the one seccomp listener that Linux allows: use another engine",
        ),
        Some(Errno::NOSYS | Errno::INVAL) => {
            (ErrorKind::Unsupported, "the process engine needs Linux 5.9 or later, with seccomp")
        }
        _ => return Error::system(ACTION, cause),
    };
    Error::new(kind, format!("cannot {ACTION}: {cause}: {fix}"))
}
