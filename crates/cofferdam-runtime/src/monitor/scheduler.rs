//! Chooses the guest thread to run, and sleeps when none can.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, poll};
use rustix::io::Errno;
use rustix::time::Timespec;

use super::alarm::{self, NEVER, Time};
use super::ending::Ending;
use super::process::Parts;
use super::syscall::Wait;
use super::threads::{RunState, Thread, ThreadGroup, ThreadId};
use super::time::usage;
use super::{Monitor, Role, signals};
use crate::{Error, Result};

/// How long a guest thread computes before another gets a turn.
const TURN: Duration = Duration::from_millis(5);

/// The turn of the running thread. The threads themselves belong to their process.
pub(super) struct Scheduler {
    turn_ends: Time,
    must_yield: bool,
}

impl Scheduler {
    pub fn new() -> Self {
        Self { turn_ends: NEVER, must_yield: false }
    }

    /// Returns when the turn ends, and starts one if needed. An unlimited turn never ends.
    pub fn plan_turn(&mut self, is_limited: bool) -> Time {
        if !is_limited {
            self.turn_ends = NEVER;
        } else if self.turn_ends == NEVER {
            self.turn_ends = alarm::after(TURN);
        }
        self.turn_ends
    }

    pub fn note_time(&mut self, now: Time) {
        if now >= self.turn_ends {
            (self.turn_ends, self.must_yield) = (NEVER, true);
        }
    }

    /// Lets the other threads run before the running one goes on.
    pub fn yield_now(&mut self) {
        self.must_yield = true;
    }
}

impl Monitor {
    /// Puts a thread that can run in the machine. Returns false if that thread is `caller`, and it
    /// has already returned from its call.
    pub(super) fn schedule(&mut self, caller: ThreadId) -> Result<bool> {
        loop {
            self.rearm_if_asked();
            self.check_alarm()?;
            if self.process.files().has_signal_descriptors() {
                self.control.alarm();
                let Parts { files, group, .. } = self.process.parts();
                files.exchange_signals(group);
                self.arm();
            }
            if self.process.group().signals.is_stopped() || !self.choose_thread(caller)? {
                self.sleep()?;
                continue;
            }
            match self.process.parts().group.threads.take_state() {
                RunState::Returned => return Ok(false),
                RunState::Blocked(blocked) => self.retry(blocked.call, &blocked.wait)?,
                RunState::Ready | RunState::Gone => {}
            }
            let Parts { machine, group, .. } = self.process.parts();
            if group.threads.running().is_ready() {
                signals::deliver_all(machine, group).map_err(|ending| self.report(ending))?;
                if !self.process.group().signals.is_stopped() {
                    self.rearm_if_asked();
                    return Ok(true);
                }
            }
        }
    }

    /// Tells the watchdog of a new thread or a changed timer, so that no handler has to.
    fn rearm_if_asked(&mut self) {
        if self.process.parts().group.take_rearm_request() {
            self.create_alarm_if_needed();
            self.arm();
        }
    }

    /// Switches threads unless the running one may go on. Returns false if none can run.
    fn choose_thread(&mut self, caller: ThreadId) -> Result<bool> {
        let Parts { machine, group, .. } = self.process.parts();
        if !std::mem::take(&mut self.scheduler.must_yield) && group.threads.running().is_ready() {
            return Ok(true);
        }
        if group.role() == Role::Library && group.threads.find(caller).is_none() {
            return Err(self.report(Ending::Exited(0)));
        }
        let now = Instant::now();
        let next = group.threads.next_where(|thread| can_run(group, thread, caller, now));
        if let Some(next) = next.filter(|&next| next != group.threads.running_id()) {
            usage::account_cpu_time(machine, group);
            group.threads.switch_to(next, machine);
        }
        Ok(next.is_some())
    }

    fn sleep(&mut self) -> Result<()> {
        let group = self.process.group();
        let waits = group.threads.iter().filter_map(Thread::wait);
        let for_signals = self.process.files().signalling_descriptors();
        let waits = waits.filter(|_| !group.signals.is_stopped()).chain(&for_signals);
        let until = waits.clone().filter_map(|wait| wait.until).min();
        // Neither turns nor CPU time pass during the sleep.
        let timer = group.timers.next_due(false);
        // A program may be waiting for a signal from outside.
        let can_be_woken = group.role() != Role::Library || until.is_some() || timer != NEVER;
        if !can_be_woken && waits.clone().all(|wait| wait.futex.is_some()) {
            drop(waits);
            return Err(self.report(Ending::Deadlock(None)));
        }
        self.control.arm(timer);
        let woken = wait_for(waits, until);
        self.scheduler.turn_ends = NEVER;
        self.arm();
        match woken {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for the guest's descriptors", errno)),
        }
    }
}

fn can_run(group: &ThreadGroup, thread: &Thread, caller: ThreadId, now: Instant) -> bool {
    match thread.state() {
        RunState::Ready => true,
        RunState::Returned => thread.id() == caller,
        RunState::Gone => false,
        RunState::Blocked(blocked) => {
            let wait = &blocked.wait;
            wait.until.is_some_and(|until| until <= now)
                || group.interrupting_signal(thread, wait.mask).is_some()
                || (!wait.descriptors.is_empty() && wait_for([wait], Some(now)) != Ok(0))
        }
    }
}

/// Polls the descriptors of `waits`, and returns how many are ready.
fn wait_for<'a>(
    waits: impl IntoIterator<Item = &'a Wait>,
    until: Option<Instant>,
) -> Result<usize, Errno> {
    let descriptors = waits.into_iter().flat_map(|wait| &wait.descriptors);
    let mut descriptors: Vec<_> =
        descriptors.map(|(file, events)| PollFd::new(file, *events)).collect();
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
    poll(&mut descriptors, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref())
}
