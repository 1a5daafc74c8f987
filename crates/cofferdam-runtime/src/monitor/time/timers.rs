//! Timers that send the guest signals: interval timers, those of `timer_create`, and `RLIMIT_CPU`.
//!
//! All timers run on the monotonic clock. A timer of CPU time is held back by the time that the
//! guest spends not running.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::time::ClockId;

use super::clocks::{clock, time_by, timespec, timeval};
use super::usage::{account_cpu_time, process_cpu_time};
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::monitor::alarm::{self, NEVER, Time};
use crate::monitor::record::Record;
use crate::monitor::signals::{Cause, bit, valid};
use crate::monitor::syscall::{Reply, put, read_timespec};
use crate::monitor::threads::{ThreadGroup, ThreadId};

const MAX_TIMERS: i32 = 256;

/// A timer that every process has: its signal, and its clock. Its id is the signal's negative,
/// which no guest can name.
#[derive(Clone, Copy)]
struct BuiltIn(i32, i32);

/// In the order of `ITIMER_REAL`, `ITIMER_VIRTUAL` and `ITIMER_PROF`.
const INTERVAL_TIMERS: [BuiltIn; 3] = [
    BuiltIn(libc::SIGALRM, libc::CLOCK_MONOTONIC),
    BuiltIn(libc::SIGVTALRM, libc::CLOCK_PROCESS_CPUTIME_ID),
    BuiltIn(libc::SIGPROF, libc::CLOCK_PROCESS_CPUTIME_ID),
];

/// For the soft limit and the hard one.
const CPU_LIMITS: [BuiltIn; 2] = [
    BuiltIn(libc::SIGXCPU, libc::CLOCK_PROCESS_CPUTIME_ID),
    BuiltIn(libc::SIGKILL, libc::CLOCK_PROCESS_CPUTIME_ID),
];

#[derive(Clone, Debug, Default)]
pub(in crate::monitor) struct Timers {
    all: Vec<Timer>,
    /// By how much the guest's CPU time was last seen to lag the monotonic clock.
    lag: Time,
}

#[derive(Clone, Copy, Debug)]
struct Timer {
    id: i32,
    clock: i32,
    event: Event,
    next: Time,
    interval: Duration,
    /// How often the timer has expired since its signal was last taken.
    expirations: u64,
    /// The expirations that the last signal stood for, beyond one.
    overrun: i32,
}

/// The start of a `struct sigevent`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Event {
    value: u64,
    signal: i32,
    how: i32,
    thread: ThreadId,
    padding: u32,
}

impl Timer {
    fn new(id: i32, clock: i32, event: Option<Event>) -> Self {
        let (value, signal, how) = (id as u64, libc::SIGALRM, libc::SIGEV_SIGNAL);
        let event = event.unwrap_or(Event { value, signal, how, ..Event::zeroed() });
        Self { id, clock, event, next: NEVER, interval: Duration::ZERO, expirations: 0, overrun: 0 }
    }

    fn counts_cpu_time(&self) -> bool {
        clock(self.clock) == Ok(ClockId::ProcessCPUTime)
    }

    /// The interval, and the time until the next expiration.
    fn setting(&mut self) -> [Duration; 2] {
        let now = alarm::now();
        self.catch_up(now);
        let left = Duration::from_nanos((self.next - now).max(1000));
        [self.interval, if self.next == NEVER { Duration::ZERO } else { left }]
    }

    /// The timer's signal as a set, if it is pending for `thread`. `None` means the whole process.
    fn pending(&self, thread: Option<ThreadId>) -> u64 {
        let target = (self.event.how == libc::SIGEV_THREAD_ID).then_some(self.event.thread);
        let is_sent =
            self.expirations > 0 && self.event.how != libc::SIGEV_NONE && target == thread;
        if is_sent { bit(self.event.signal) } else { 0 }
    }

    fn catch_up(&mut self, now: Time) {
        let Some(late) = now.checked_sub(self.next) else { return };
        let interval = Time::try_from(self.interval.as_nanos()).unwrap_or(NEVER);
        let times = late.checked_div(interval).map(|missed| missed + 1);
        self.expirations = self.expirations.saturating_add(times.unwrap_or(1));
        self.next =
            times.map_or(NEVER, |times| self.next.saturating_add(times.saturating_mul(interval)));
    }
}

impl Timers {
    pub fn any_is_running(&self) -> bool {
        self.all.iter().any(|timer| timer.next != NEVER)
    }

    /// When the timers of CPU time, or else the others, next send a signal. A timer sends none
    /// while its last signal is pending.
    pub fn next_due(&self, by_cpu_time: bool) -> Time {
        let sends = |timer: &&Timer| timer.expirations == 0 && timer.event.how != libc::SIGEV_NONE;
        let timers = self.all.iter().filter(|timer| timer.counts_cpu_time() == by_cpu_time);
        timers.filter(sends).map(|timer| timer.next).min().unwrap_or(NEVER)
    }

    pub fn rename_thread(&mut self, old: ThreadId, new: ThreadId) {
        let its = self.all.iter_mut().filter(|timer| timer.event.thread == old);
        its.for_each(|timer| timer.event.thread = new);
    }

    /// The signals that timers have sent to `thread`. `None` means the whole process.
    pub fn pending(&self, thread: Option<ThreadId>) -> u64 {
        self.all.iter().fold(0, |all, timer| all | timer.pending(thread))
    }

    /// Only the built-in timers outlast `execve`.
    pub fn forget_created(&mut self) {
        self.all.retain(|timer| timer.id < 0);
    }

    /// Takes one of the [`pending`](Self::pending) signals.
    pub fn take(&mut self, signal: i32, thread: Option<ThreadId>) -> Option<Cause> {
        let timer = self.all.iter_mut().find(|timer| timer.pending(thread) == bit(signal))?;
        if !timer.counts_cpu_time() {
            timer.catch_up(alarm::now());
        }
        timer.overrun = (std::mem::take(&mut timer.expirations) - 1).try_into().unwrap_or(i32::MAX);
        let (code, detail, value) = match timer.id {
            ..0 => (libc::SI_KERNEL, 0, 0),
            id => (libc::SI_TIMER, id as u64 | (timer.overrun as u64) << 32, timer.event.value),
        };
        Some(Cause { signal, code, detail, value, access: None })
    }

    /// Forgets that any timer has sent `signal`.
    pub fn discard(&mut self, signal: i32) {
        let senders = self.all.iter_mut().filter(|timer| timer.event.signal == signal);
        senders.for_each(|timer| timer.expirations = 0);
    }

    fn created(&self, id: u64) -> Result<usize, Errno> {
        self.index_of(id as i32).filter(|_| id as i32 >= 0).ok_or(Errno::INVAL)
    }

    fn interval(&mut self, which: u64) -> Result<usize, Errno> {
        Ok(self.built_in(*INTERVAL_TIMERS.get(which as u32 as usize).ok_or(Errno::INVAL)?))
    }

    fn built_in(&mut self, BuiltIn(signal, clock): BuiltIn) -> usize {
        self.index_of(-signal).unwrap_or_else(|| {
            let event = Event { signal, how: libc::SIGEV_SIGNAL, ..Event::zeroed() };
            self.all.push(Timer::new(-signal, clock, Some(event)));
            self.all.len() - 1
        })
    }

    fn index_of(&self, id: i32) -> Option<usize> {
        self.all.iter().position(|timer| timer.id == id)
    }
}

/// Counts the expirations up to `now`.
pub fn catch_up(machine: &mut Machine, group: &mut ThreadGroup, now: Time) {
    hold_back_cpu_timers(machine, group);
    group.timers.all.iter_mut().for_each(|timer| timer.catch_up(now));
}

pub fn alarm(machine: &mut Machine, group: &mut ThreadGroup, seconds: u32) -> Reply {
    let index = group.timers.built_in(INTERVAL_TIMERS[0]);
    let setting = [Duration::ZERO, Duration::from_secs(seconds.into())];
    let [_, left] = set_timer(machine, group, index, setting, Duration::ZERO);
    Ok(left.as_secs() + u64::from(left.subsec_nanos() > 0))
}

pub fn getitimer(machine: &mut Machine, group: &mut ThreadGroup, which: u64, into: u64) -> Reply {
    let index = group.timers.interval(which)?;
    let setting = timer(machine, group, index).setting();
    put(&mut machine.memory, into, &setting.map(timeval))
}

pub fn timer_gettime(machine: &mut Machine, group: &mut ThreadGroup, id: u64, into: u64) -> Reply {
    let index = group.timers.created(id)?;
    let setting = timer(machine, group, index).setting();
    put(&mut machine.memory, into, &setting.map(timespec))
}

pub fn timer_getoverrun(timers: &Timers, id: u64) -> Reply {
    Ok(timers.all[timers.created(id)?].overrun as u64)
}

pub fn timer_delete(timers: &mut Timers, id: u64) -> Reply {
    timers.all.remove(timers.created(id)?);
    Ok(0)
}

/// Delays the timers of CPU time by the time spent idle. Must come before any timer is read.
fn hold_back_cpu_timers(machine: &mut Machine, group: &mut ThreadGroup) {
    if !group.timers.all.iter().any(Timer::counts_cpu_time) {
        return;
    }
    let used = account_cpu_time(machine, group).as_nanos() as Time;
    let Timers { all: timers, lag } = &mut group.timers;
    let idle = alarm::now().saturating_sub(used).saturating_sub(*lag);
    *lag += idle;
    let running = timers.iter_mut().filter(|it| it.counts_cpu_time() && it.next != NEVER);
    running.for_each(|timer| timer.next = timer.next.saturating_add(idle).min(NEVER - 1));
}

/// Past the soft limit the guest is warned each second, and at the hard one it is killed.
pub fn limit_cpu_time(machine: &mut Machine, group: &mut ThreadGroup, seconds: [u64; 2]) -> Reply {
    let used = process_cpu_time(machine, group);
    for (timer, seconds) in CPU_LIMITS.into_iter().zip(seconds) {
        let first = if seconds == libc::RLIM_INFINITY { 0 } else { seconds.max(1) };
        let index = group.timers.built_in(timer);
        set_timer(machine, group, index, [1, first].map(Duration::from_secs), used);
    }
    Ok(0)
}

/// Starts the clock on the limit that a child has inherited.
pub fn inherit_cpu_limit(machine: &mut Machine, group: &mut ThreadGroup) {
    let seconds = group.limits.all()[libc::RLIMIT_CPU as usize];
    if seconds[0] != libc::RLIM_INFINITY {
        _ = limit_cpu_time(machine, group, seconds);
    }
}

fn timer<'a>(machine: &mut Machine, group: &'a mut ThreadGroup, index: usize) -> &'a mut Timer {
    hold_back_cpu_timers(machine, group);
    &mut group.timers.all[index]
}

pub fn timer_create(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    clock_id: i32,
    event: u64,
    id_address: u64,
) -> Reply {
    if clock(clock_id)? == ClockId::ThreadCPUTime {
        return record.unsupported("a timer of one thread's CPU time", Errno::NOTSUP);
    }
    let mut event = (event != 0).then(|| machine.memory.read_value::<Event>(event)).transpose()?;
    if let Some(event) = event.as_mut().filter(|event| event.how != libc::SIGEV_NONE) {
        valid(event.signal as u64)?;
        match event.how {
            libc::SIGEV_SIGNAL | libc::SIGEV_THREAD => {}
            libc::SIGEV_THREAD_ID => {
                event.thread = group.thread_called(event.thread).ok_or(Errno::INVAL)?.id();
            }
            _ => return Err(Errno::INVAL.into()),
        }
    }
    let timers = &mut group.timers;
    let id = (0..MAX_TIMERS).find(|&id| timers.index_of(id).is_none()).ok_or(Errno::AGAIN)?;
    machine.memory.write_value(id_address, &id)?;
    timers.all.push(Timer::new(id, clock_id, event));
    Ok(0)
}

pub fn timer_settime(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    id: u64,
    flags: i32,
    new: u64,
    old: u64,
) -> Reply {
    let index = group.timers.created(id)?;
    let interval = read_timespec(&machine.memory, new)?;
    let first = read_timespec(&machine.memory, new + 16)?;
    let Timer { clock, .. } = *timer(machine, group, index);
    let since = if flags & libc::TIMER_ABSTIME == 0 {
        Duration::ZERO
    } else {
        time_by(machine, group, clock)?
    };
    let before = set_timer(machine, group, index, [interval, first], since);
    put(&mut machine.memory, old, &before.map(timespec))
}

pub fn setitimer(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    which: u64,
    new: u64,
    old: u64,
) -> Reply {
    let index = group.timers.interval(which)?;
    let new: [[i64; 2]; 2] = if new == 0 { [[0; 2]; 2] } else { machine.memory.read_value(new)? };
    let duration = |time: [i64; 2]| match time {
        [seconds @ (0..), micros @ 0..1_000_000] => {
            Ok(Duration::new(seconds as u64, micros as u32 * 1000))
        }
        _ => Err(Errno::INVAL),
    };
    let before =
        set_timer(machine, group, index, [duration(new[0])?, duration(new[1])?], Duration::ZERO);
    put(&mut machine.memory, old, &before.map(timeval))
}

/// Returns the old setting. `first` counts from `since` ago, and zero stops the timer.
fn set_timer(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    index: usize,
    [interval, first]: [Duration; 2],
    since: Duration,
) -> [Duration; 2] {
    let timer = timer(machine, group, index);
    let before = timer.setting();
    let next = (u128::from(alarm::now()) + first.as_nanos()).saturating_sub(since.as_nanos());
    (timer.next, timer.interval) = match first {
        Duration::ZERO => (NEVER, Duration::ZERO),
        _ => (next.min((NEVER - 1).into()) as Time, interval),
    };
    if timer.id >= 0 {
        (timer.expirations, timer.overrun) = (0, 0);
    }
    group.request_rearm();
    before
}
