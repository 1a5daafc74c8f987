//! Running a guest until it returns or calls back.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::fork;

use super::alarm::{self, Alarm, NEVER, Time};
use super::files::take_indexing_time;
use super::syscall::Syscall;
use super::threads::{State, ThreadId};
use super::{Monitor, Role, enclosing};
use crate::Result;
use crate::arch::Registers;
use crate::engine::Exit;
use crate::memory::GuestMemory;

/// How long a guest thread computes before another gets a turn.
const TURN: Duration = Duration::from_millis(5);

/// How much translating of files' code a library's deadline does not count, in each call.
const MAX_EXCUSED: Time = 1_000_000_000;

/// Why the guest needs the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Returned,
    Callback(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub(super) at: Time,
    /// The timeout in nanoseconds, for the report.
    length: Time,
}

impl Deadline {
    pub const NONE: Self = Self { at: NEVER, length: 0 };
    pub(super) const DISTANT: Self = Self { at: NEVER - 1, length: 0 };

    #[inline(always)]
    pub fn after(timeout: Option<Duration>) -> Self {
        let start = |timeout: Duration| Self {
            at: alarm::roughly_after(timeout),
            length: timeout.as_nanos() as Time,
        };
        timeout.map_or(Self::NONE, start)
    }

    #[inline(always)]
    pub fn or_sooner(self, other: Self) -> Self {
        if other.at < self.at { other } else { self }
    }

    #[inline(always)]
    pub(super) fn is_set(self) -> bool {
        self.at != NEVER
    }

    pub(super) fn later_by(self, time: Time) -> Self {
        Self { at: self.at.saturating_add(time).min(self.at.max(Self::DISTANT.at)), ..self }
    }

    pub(super) fn timeout(self) -> Duration {
        Duration::from_nanos(self.length)
    }
}

impl Monitor {
    /// Starts the clock for a call that no other call in this domain encloses.
    #[inline(always)]
    pub fn begin(&mut self, deadline: Deadline) -> Result<()> {
        let deadline = if enclosing::is_possible() {
            deadline.or_sooner(enclosing::deadline())
        } else {
            deadline
        };
        (self.deadline, self.starved, self.excused) = (deadline, false, 0);
        if deadline.is_set() && self.alarm.is_none() {
            self.alarm();
        }
        Ok(())
    }

    /// The guest thread that ran last. A call runs on it, and only it can return from that call.
    #[inline(always)]
    pub fn thread(&self) -> ThreadId {
        self.process.threads.current_id()
    }

    #[inline(always)]
    pub fn call(&mut self, function: u64, arguments: &Registers, sp: u64) -> Result<Stop> {
        let caller = self.thread();
        self.attended(
            caller,
            #[inline(always)]
            |monitor| monitor.machine.call(function, arguments, sp),
        )
    }

    /// Whether a call with no deadline of its own needs no attention unless it asks for some.
    #[inline(always)]
    pub fn has_fast_path(&self) -> bool {
        self.alarm.is_none()
            && !self.has_chores
            && !enclosing::is_possible()
            && self.fork_generation == fork::generation()
            && self.machine.has_fast_path()
    }

    /// Takes over a plain call that has left for some other reason than to return.
    pub fn take_over(&mut self) -> Result<Stop> {
        self.begin(Deadline::NONE)?;
        let caller = self.thread();
        self.attended(caller, |monitor| monitor.machine.fast_call_exit())
    }

    /// Returns from a callback, within the call that `caller` made.
    #[inline(always)]
    pub fn answer(&mut self, caller: ThreadId) -> Result<Stop> {
        self.attended(
            caller,
            #[inline(always)]
            |monitor| monitor.machine.answer(),
        )
    }

    /// Runs from the state in the CPU.
    pub fn resume(&mut self) -> Result<Stop> {
        let caller = self.thread();
        self.attended(caller, |monitor| monitor.machine.resume())
    }

    /// Has the watchdog look on for just as long as the guest and the monitor run.
    #[inline(always)]
    fn attended(
        &mut self,
        caller: ThreadId,
        enter: impl FnOnce(&mut Self) -> Exit,
    ) -> Result<Stop> {
        self.notice_fork()?;
        if self.alarm.is_some() {
            self.arm_and_check()?;
        }
        let stop = match enter(self) {
            Exit::Returned if self.thread() == caller => Ok(Stop::Returned),
            Exit::Callback(index) => Ok(Stop::Callback(index)),
            exit => {
                self.serve_until_stop(exit, caller).map_err(|error| self.faults.first_cause(error))
            }
        };
        if let Some(alarm) = &self.alarm {
            alarm.disarm();
        }
        stop
    }

    #[inline(never)]
    fn arm_and_check(&mut self) -> Result<()> {
        self.arm();
        let checked = self.attend();
        if let (Err(_), Some(alarm)) = (&checked, &self.alarm) {
            alarm.disarm();
        }
        checked
    }

    #[cold]
    fn serve_until_stop(&mut self, mut exit: Exit, caller: ThreadId) -> Result<Stop> {
        let _no_host_code = cofferdam_os::descriptor::NoHostCode::enter();
        loop {
            match exit {
                Exit::Returned if self.thread() == caller => return Ok(Stop::Returned),
                // Another thread's callback has made a call, which must finish first.
                Exit::Returned => self.thread_mut().state = State::Returned,
                Exit::Callback(index) => return Ok(Stop::Callback(index)),
                Exit::Syscall => self.system_call()?,
                Exit::Paused => self.excuse_preparation(),
                Exit::Fault(fault) => self.fault(*fault)?,
                Exit::Failed(error) => return Err(error),
            }
            self.wipe_if_private();
            let goes_on = self.schedule(caller)?;
            self.wipe_if_private();
            // The guest must not go on from a system call that failed for this reason.
            self.machine.memory.take_lock_failure().map_or(Ok(()), Err)?;
            exit = if goes_on { self.machine.resume() } else { Exit::Returned };
        }
    }

    /// Moves the deadline, since natively the guest would not have waited for this work of ours.
    pub(super) fn excuse_preparation(&mut self) {
        let time = (self.machine.take_preparation_time() + take_indexing_time()).as_nanos() as Time;
        let time = time.min(self.allowance());
        if time > 0 {
            (self.deadline, self.excused) = (self.deadline.later_by(time), self.excused + time);
            if enclosing::is_possible() {
                enclosing::excuse(time);
            }
        }
    }

    /// By how much the deadline may still be moved. A program's covers its whole run.
    pub(super) fn allowance(&self) -> Time {
        if self.process.role == Role::Library {
            MAX_EXCUSED.saturating_sub(self.excused)
        } else {
            0
        }
    }

    /// Registers that are left on the stack could reach the heap, as the padding of some value.
    #[inline(always)]
    fn wipe_if_private(&self) {
        if self.policy.is_private {
            cofferdam_os::scrub::wipe_traces(None);
        }
    }

    fn system_call(&mut self) -> Result<()> {
        let cpu = self.machine.cpu();
        let (number, args) = cpu.system_call();
        let from_loader = self.loader.as_ref().is_some_and(|loader| loader.contains(&cpu.ip));
        self.attempt(Syscall::new(number.into(), args, from_loader))?;
        self.excuse_preparation();
        Ok(())
    }

    /// Tells the watchdog when the guest next needs attention.
    pub(super) fn arm(&mut self) {
        let Some(alarm) = &self.alarm else { return };
        if self.process.threads.len() == 1 && self.files.signalling_descriptors().is_none() {
            self.turn_ends = NEVER;
        } else if self.turn_ends == NEVER {
            self.turn_ends = alarm::after(TURN);
        }
        let by_cpu_time = self.process.signals.timers.next_due(true);
        alarm.arm(self.next_due(alarm).min(self.turn_ends).min(by_cpu_time));
    }

    /// When the guest needs attention, even if none of its threads is running.
    pub(super) fn next_due(&self, alarm: &Arc<Alarm>) -> Time {
        let timer = self.process.signals.timers.next_due(false);
        let poll = if enclosing::any_alarm(alarm, |_| true) { alarm::after(TURN) } else { NEVER };
        self.deadline.at.min(timer).min(poll).min(self.heartbeat.due)
    }

    /// For long work of the monitor's: whether [`attend`](Self::attend) is sure to end the call.
    pub(super) fn is_about_to_end(&mut self) -> bool {
        self.excuse_preparation();
        self.alarm.as_ref().is_some_and(|alarm| {
            alarm.wants_attention()
                && (alarm.is_cancelled()
                    || enclosing::any_alarm(alarm, Alarm::is_cancelled)
                    || alarm::now() >= self.deadline.at)
        })
    }

    /// Acts on whatever has fallen due or has been asked for from outside.
    pub(super) fn attend(&mut self) -> Result<()> {
        let Some(alarm) = self.alarm.as_ref().filter(|alarm| alarm.wants_attention()) else {
            return Ok(());
        };
        alarm.check_enforced()?;
        let ((cancelled, signals), now) = (alarm.take_requests(), alarm::now());
        if cancelled || enclosing::any_alarm(alarm, Alarm::is_cancelled) {
            return Err(self.cancelled());
        }
        self.excuse_preparation();
        if now >= self.deadline.at {
            return Err(self.timed_out());
        }
        if now >= self.heartbeat.due {
            self.beat()?;
        }
        self.touched = true;
        self.hold_back_cpu_timers();
        self.process.signals.timers.catch_up(now);
        self.process.raise_from_outside(signals);
        if now >= self.turn_ends {
            (self.turn_ends, self.process.threads.turn_is_over) = (NEVER, true);
        }
        self.arm();
        Ok(())
    }
}
