//! Chooses the process and the thread to run, and sleeps when none can.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::time::Timespec;

use super::alarm::{self, NEVER, Time};
use super::ending::Ending;
use super::process::{Parts, Suspended};
use super::syscall::Wait;
use super::threads::{RunState, Thread, ThreadGroup, ThreadId};
use super::time::usage;
use super::{Monitor, Role, signals};
use crate::engine::Fault;
use crate::memory::GuestMemory;
use crate::{Error, Result};

/// How long a guest thread computes before another gets a turn.
const TURN: Duration = Duration::from_millis(5);

/// The turn of the running thread. The threads themselves belong to their process.
pub(super) struct Scheduler {
    turn_ends: Time,
    due: Due,
    /// The turn has ended with a CPU for each ready thread, so those need not change places.
    is_spacious: bool,
}

/// Who gets a turn before the running thread goes on.
#[derive(Clone, Copy, Default, PartialEq)]
enum Due {
    #[default]
    Nobody,
    /// The next thread of the current process.
    Thread,
    /// The next process, or failing that the next thread.
    Process,
}

enum Choice {
    /// The running thread is one that can run.
    Thread,
    /// Another process has become the current one, or a thread is back from a lane.
    Again,
    None,
}

impl Scheduler {
    pub fn new() -> Self {
        Self { turn_ends: NEVER, due: Due::Nobody, is_spacious: false }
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

    /// Returns true if that has shortened the turn.
    pub fn end_turn_by(&mut self, time: Time) -> bool {
        let before = self.turn_ends;
        self.turn_ends = before.min(time);
        self.turn_ends < before
    }

    /// `is_crowded` says that some ready thread had no CPU.
    pub fn note_time(&mut self, now: Time, is_crowded: bool) {
        if now >= self.turn_ends {
            (self.turn_ends, self.due, self.is_spacious) = (NEVER, Due::Process, !is_crowded);
        }
    }

    /// Lets the other threads run before the running one goes on.
    pub fn yield_now(&mut self) {
        self.due = Due::Process;
    }
}

impl Monitor {
    /// Puts a thread that can run in the machine. Returns false if that thread is `caller`, and it
    /// has already returned from its call.
    pub(super) fn schedule(&mut self, caller: ThreadId) -> Result<bool> {
        loop {
            self.serve_lanes()?;
            self.rearm_if_asked();
            self.check_alarm()?;
            self.check_unreserved_memory()?;
            if self.process.files().has_signal_descriptors() {
                self.control.alarm();
                let Parts { files, group, .. } = self.process.parts();
                files.exchange_signals(group);
                self.arm();
            }
            if self.is_aftermath_over() {
                return Err(self.end_aftermath());
            }
            match self.choose_thread(caller)? {
                Choice::Thread => {}
                Choice::Again => continue,
                Choice::None => {
                    self.sleep()?;
                    continue;
                }
            }
            match self.process.parts().group.threads.take_state() {
                RunState::Returned => return Ok(false),
                RunState::Blocked(blocked) => self.retry(blocked.call, &blocked.wait)?,
                RunState::Ready | RunState::Gone => {}
            }
            if let Some(fault) = self.process.parts().group.threads.running_mut().fault.take() {
                self.fault(*fault)?;
                continue;
            }
            let Parts { machine, group, .. } = self.process.parts();
            if group.threads.running().is_ready() {
                if let Err(ending) = signals::deliver_all(machine, group) {
                    self.end_process(ending)?;
                } else if !group.signals.is_stopped() {
                    self.rearm_if_asked();
                    match self.send_threads() {
                        Some(urgent) => self.switch_to(urgent)?,
                        None if self.listen_to_lanes() => return Ok(true),
                        None => {}
                    }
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

    /// Switches threads, and then processes, unless the running thread may go on.
    fn choose_thread(&mut self, caller: ThreadId) -> Result<Choice> {
        let due = std::mem::take(&mut self.scheduler.due);
        let group = self.process.group();
        if due == Due::Nobody && group.threads.running().is_ready() && !group.signals.is_stopped() {
            return Ok(Choice::Thread);
        }
        if group.role() == Role::Library && group.threads.iter().all(|it| !it.is(caller)) {
            return Err(self.report(Ending::Exited(0)));
        }
        let has_company = group.kin.has_company;
        if (due != Due::Process || !has_company) && self.switch_thread(caller)? {
            return Ok(Choice::Thread);
        }
        if self.has_threads_away() {
            self.recall_thread();
            self.scheduler.due = due;
            return Ok(Choice::Again);
        }
        if !has_company {
            return Ok(Choice::None);
        }
        let now = Instant::now();
        let has_work = |process: &Suspended| {
            let signalling = process.files.signalling_descriptors();
            !process.group.kin.has_ended()
                && (process.has_news()
                    || next_thread(&process.group, caller, now, false).is_some()
                    || signalling.is_some_and(|wait| wait_for([&wait], Some(now)) != Ok(0)))
        };
        if self.switch_process(has_work)? {
            // The change itself must not use up the new process's turn.
            self.scheduler = Scheduler { due: Due::Thread, ..Scheduler::new() };
            self.arm();
            return Ok(Choice::Again);
        }
        Ok(if due == Due::Process && self.switch_thread(caller)? {
            Choice::Thread
        } else {
            Choice::None
        })
    }

    /// Switches to the next thread of the current process that can run, if there is one.
    fn switch_thread(&mut self, caller: ThreadId) -> Result<bool> {
        let group = self.process.group();
        let stays =
            std::mem::take(&mut self.scheduler.is_spacious) && group.threads.running().is_ready();
        let Some(next) = next_thread(group, caller, Instant::now(), stays) else {
            return Ok(false);
        };
        self.process.parts().group.threads.turn = next;
        self.switch_to(next).and(Ok(true))
    }

    pub(super) fn switch_to(&mut self, thread: ThreadId) -> Result<()> {
        let Parts { machine, group, .. } = self.process.parts();
        if thread == group.threads.running_id() {
            return Ok(());
        }
        usage::account_cpu_time(machine, group);
        let Err(bad) = group.threads.switch_to(thread, machine) else { return Ok(()) };
        let could_not_lock = machine.memory.take_lock_failure();
        Err(could_not_lock.unwrap_or_else(|| self.report(Ending::Fault(Fault::write(bad.0)))))
    }

    fn sleep(&mut self) -> Result<()> {
        let others = self.family.iter().flat_map(|family| family.others());
        let signalling = others.clone().map(|process| process.files.signalling_descriptors());
        let signalling = signalling.chain([self.process.files().signalling_descriptors()]);
        let signalling = Vec::from_iter(signalling.flatten());
        let groups = others.map(|process| &process.group).chain([self.process.group()]);
        let awake = groups.clone().filter(|group| !group.signals.is_stopped());
        let waits = awake.flat_map(|group| group.threads.iter().filter_map(Thread::wait));
        let waits = Vec::from_iter(waits.chain(&signalling));
        let until = waits.iter().filter_map(|wait| wait.until).min();
        // Neither turns nor CPU time pass during the sleep.
        let timer = groups.map(|group| group.timers.next_due(false)).min().unwrap_or(NEVER);
        // A program may be waiting for a signal from outside.
        let can_be_woken = self.role != Role::Library || until.is_some() || timer != NEVER;
        if !can_be_woken && waits.iter().all(|wait| wait.futex.is_some() || wait.is_for_child) {
            return Err(self.report(Ending::Deadlock(None)));
        }
        let end = self.aftermath().unwrap_or(NEVER);
        if end != NEVER && !will_end_by(&waits, until, end) {
            return Err(self.end_aftermath());
        }
        self.control.arm(timer.min(end));
        let woken = wait_for(waits, until);
        self.scheduler.turn_ends = NEVER;
        self.arm();
        match woken {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for the guest's descriptors", errno)),
        }
    }
}

/// True if one of the waits, the first of which lasts `until` then, is likely to be over by `end`.
/// Output mostly drains, while input may never come.
fn will_end_by(waits: &[&Wait], until: Option<Instant>, end: Time) -> bool {
    let mut descriptors = waits.iter().flat_map(|wait| &wait.descriptors);
    until.is_some_and(|until| alarm::after(until.saturating_duration_since(Instant::now())) < end)
        || descriptors.any(|(_, events)| events.contains(PollFlags::OUT))
}

/// If the running thread `stays`, it gives way only to one whose wait is over.
fn next_thread(
    group: &ThreadGroup,
    caller: ThreadId,
    now: Instant,
    stays: bool,
) -> Option<ThreadId> {
    let threads = &group.threads;
    let is_rival = |it: &&Thread| {
        it.id() != threads.running_id() && !(stays && threads.is_waiting_for_cpu(it))
    };
    let mut candidates = threads.in_turn(true).filter(is_rival).chain([threads.running()]);
    let next = candidates.find(|thread| can_run(group, thread, caller, now));
    next.filter(|_| !group.signals.is_stopped()).map(Thread::id)
}

fn can_run(group: &ThreadGroup, thread: &Thread, caller: ThreadId, now: Instant) -> bool {
    match thread.state() {
        RunState::Ready => !thread.is_away(),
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
