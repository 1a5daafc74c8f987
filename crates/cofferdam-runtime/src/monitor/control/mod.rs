//! What can end or interrupt a call from outside: its deadline, a cancellation, the heartbeat.

pub mod alarm;
mod deadline;
mod enclosing;
mod heartbeat;

use std::sync::Arc;
use std::time::Duration;

use self::alarm::{Alarm, NEVER, Time};
pub use self::deadline::Deadline;
pub use self::enclosing::Enclosure;
pub use self::heartbeat::Heartbeat;
use super::Role;
use super::files::take_indexing_time;
use crate::Result;
use crate::engine::Machine;

/// The most time spent translating and indexing that a library's deadline excuses, in each call.
const MAX_EXCUSED: Time = 1_000_000_000;

/// How often a call checks whether an enclosing call has been cancelled.
const POLL: Duration = Duration::from_millis(5);

/// No checkpoint holds this part, so a rollback leaves it alone.
pub struct CallControl {
    deadline: Deadline,
    /// By how much the deadline has been moved in this call.
    excused: Time,
    /// Zero for a program, whose deadline covers its whole run.
    max_excused: Time,
    heartbeat: Heartbeat,
    /// Shared with the watchdog and with cancellers. It is made at the first need, since a guest
    /// that has one is off the fast path.
    alarm: Option<Arc<Alarm>>,
}

/// What other threads have asked of a running guest.
pub(super) struct Requests {
    pub is_cancelled: bool,
    /// A bit for each signal.
    pub signals: u64,
    /// The same, for every process in the terminal's foreground.
    pub terminal_signals: u64,
}

impl CallControl {
    pub(super) fn new(role: Role) -> Self {
        let max_excused = if role == Role::Library { MAX_EXCUSED } else { 0 };
        let (deadline, heartbeat) = (Deadline::NONE, Heartbeat::NONE);
        Self { deadline, excused: 0, max_excused, heartbeat, alarm: None }
    }

    /// The handle through which other threads reach this guest.
    pub fn alarm(&mut self) -> &Arc<Alarm> {
        self.alarm.get_or_insert_with(Alarm::new)
    }

    pub fn adopt_alarm(&mut self, alarm: Arc<Alarm>) {
        self.alarm = Some(alarm);
    }

    #[inline(always)]
    pub(super) fn has_alarm(&self) -> bool {
        self.alarm.is_some()
    }

    /// True if a call may start with [`begin_quietly`](Self::begin_quietly).
    #[inline(always)]
    pub(super) fn is_quiet(&self, has_timeout: bool) -> bool {
        self.alarm.as_ref().map_or(!has_timeout, |alarm| alarm.is_quiet())
            && !enclosing::is_possible()
    }

    /// Starts a call and arms its alarm, if it has one.
    #[inline(always)]
    pub(super) fn begin_quietly(&mut self, timeout: Option<Duration>) {
        if let Some(alarm) = &self.alarm {
            (self.deadline, self.excused) = (Deadline::after(timeout), 0);
            alarm.arm_unattended(self.deadline.at().min(self.heartbeat.due()));
        }
    }

    pub(super) fn adopt_after_fork(&self) {
        if self.has_alarm() {
            alarm::start_watchdog();
        }
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, own: Deadline) {
        let deadline =
            if enclosing::is_possible() { own.or_sooner(enclosing::deadline()) } else { own };
        (self.deadline, self.excused) = (deadline, 0);
        if deadline.is_set() && self.alarm.is_none() {
            self.alarm();
        }
    }

    pub(super) fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// Moves the deadline by the time spent translating code and indexing packages, for which the
    /// guest would not have waited natively.
    pub(super) fn excuse_preparation(&mut self, machine: &mut Machine) {
        let time = (machine.take_preparation_time() + take_indexing_time()).as_nanos() as Time;
        let time = time.min(self.allowance());
        if time > 0 {
            (self.deadline, self.excused) = (self.deadline.later_by(time), self.excused + time);
            if enclosing::is_possible() {
                enclosing::excuse(time);
            }
        }
    }

    /// By how much the deadline may still be moved.
    fn allowance(&self) -> Time {
        self.max_excused.saturating_sub(self.excused)
    }

    /// Has the watchdog interrupt this thread at `due`, or sooner if the call needs that.
    pub(super) fn arm(&self, due: Time) {
        let Some(alarm) = &self.alarm else { return };
        let poll = if enclosing::any_alarm(alarm, |_| true) { alarm::after(POLL) } else { NEVER };
        alarm.arm(due.min(self.deadline.at()).min(poll).min(self.heartbeat.due()));
    }

    #[inline(always)]
    pub(super) fn disarm(&self) {
        if let Some(alarm) = &self.alarm {
            alarm.disarm();
        }
    }

    /// `None` if the alarm has not gone off. Fails if nothing would enforce the deadline.
    pub(super) fn take_requests(&self) -> Result<Option<Requests>> {
        let Some(alarm) = self.alarm.as_ref().filter(|alarm| alarm.wants_attention()) else {
            return Ok(None);
        };
        alarm.check_enforced()?;
        let (is_cancelled, [signals, terminal_signals]) = alarm.take_requests();
        let is_cancelled = is_cancelled || enclosing::any_alarm(alarm, Alarm::is_cancelled);
        Ok(Some(Requests { is_cancelled, signals, terminal_signals }))
    }

    /// True if the call is sure to end before the guest runs again. Long handlers poll this.
    pub(super) fn is_about_to_end(&mut self, machine: &mut Machine) -> bool {
        self.excuse_preparation(machine);
        self.alarm.as_ref().is_some_and(|alarm| {
            alarm.wants_attention()
                && (alarm.is_cancelled()
                    || enclosing::any_alarm(alarm, Alarm::is_cancelled)
                    || alarm::now() >= self.deadline.at())
        })
    }
}
