//! Timers that send the guest signals: interval timers, those of `timer_create`, and `RLIMIT_CPU`.
//!
//! All are set by the monotonic clock. One of CPU time is held back by the time that the guest
//! spends not running.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::time::ClockId;

use super::Monitor;
use super::alarm::{self, NEVER, Time};
use super::clocks::{clock, timespec, timeval};
use super::signal_frame::Cause;
use super::signals::{bit, valid};
use super::syscall::{Reply, Stall, Syscall, read_timespec};
use super::threads::ThreadId;
use crate::arch::linux;
use crate::memory::GuestMemory;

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

/// The timers, and by how much the guest's CPU time was last seen to lag the monotonic clock.
#[derive(Clone, Debug, Default)]
pub(super) struct Timers(Vec<Timer>, Time);

#[derive(Clone, Copy, Debug)]
struct Timer {
    id: i32,
    clock: i32,
    event: Event,
    next: Time,
    interval: Duration,
    /// How often it has gone off since its signal was last taken.
    unheard: u64,
    /// The times that the last signal stood for, beyond one.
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
        Self { id, clock, event, next: NEVER, interval: Duration::ZERO, unheard: 0, overrun: 0 }
    }

    fn counts_cpu_time(&self) -> bool {
        clock(self.clock) == Ok(ClockId::ProcessCPUTime)
    }

    /// Its interval, and the time until it next goes off.
    fn setting(&mut self) -> [Duration; 2] {
        let now = alarm::now();
        self.catch_up(now);
        let left = Duration::from_nanos((self.next - now).max(1000));
        [self.interval, if self.next == NEVER { Duration::ZERO } else { left }]
    }

    /// Its signal, if that is waiting for `thread`, or else for whichever thread will have it.
    fn pending(&self, thread: Option<ThreadId>) -> u64 {
        let target = (self.event.how == libc::SIGEV_THREAD_ID).then_some(self.event.thread);
        let is_sent = self.unheard > 0 && self.event.how != libc::SIGEV_NONE && target == thread;
        if is_sent { bit(self.event.signal) } else { 0 }
    }

    fn catch_up(&mut self, now: Time) {
        let Some(late) = now.checked_sub(self.next) else { return };
        let interval = Time::try_from(self.interval.as_nanos()).unwrap_or(NEVER);
        let times = late.checked_div(interval).map(|missed| missed + 1);
        self.unheard = self.unheard.saturating_add(times.unwrap_or(1));
        self.next =
            times.map_or(NEVER, |times| self.next.saturating_add(times.saturating_mul(interval)));
    }
}

impl Timers {
    pub fn any_is_running(&self) -> bool {
        self.0.iter().any(|timer| timer.next != NEVER)
    }

    /// When those of CPU time, or else the others, next send a signal. A timer sends no more until
    /// its last has been taken.
    pub fn next_due(&self, by_cpu_time: bool) -> Time {
        let sends = |timer: &&Timer| timer.unheard == 0 && timer.event.how != libc::SIGEV_NONE;
        let timers = self.0.iter().filter(|timer| timer.counts_cpu_time() == by_cpu_time);
        timers.filter(sends).map(|timer| timer.next).min().unwrap_or(NEVER)
    }

    pub fn rename_thread(&mut self, old: ThreadId, new: ThreadId) {
        let its = self.0.iter_mut().filter(|timer| timer.event.thread == old);
        its.for_each(|timer| timer.event.thread = new);
    }

    pub fn catch_up(&mut self, now: Time) {
        self.0.iter_mut().for_each(|timer| timer.catch_up(now));
    }

    /// The signals that they have sent to `thread`, or else to the whole process.
    pub fn pending(&self, thread: Option<ThreadId>) -> u64 {
        self.0.iter().fold(0, |all, timer| all | timer.pending(thread))
    }

    /// Only the built-in ones outlast `execve`.
    pub fn forget_created(&mut self) {
        self.0.retain(|timer| timer.id < 0);
    }

    /// Takes one of the [`pending`](Self::pending) signals.
    pub fn take(&mut self, signal: i32, thread: Option<ThreadId>) -> Option<Cause> {
        let timer = self.0.iter_mut().find(|timer| timer.pending(thread) == bit(signal))?;
        if !timer.counts_cpu_time() {
            timer.catch_up(alarm::now());
        }
        timer.overrun = (std::mem::take(&mut timer.unheard) - 1).try_into().unwrap_or(i32::MAX);
        let (code, detail, value) = match timer.id {
            ..0 => (libc::SI_KERNEL, 0, 0),
            id => (libc::SI_TIMER, id as u64 | (timer.overrun as u64) << 32, timer.event.value),
        };
        Some(Cause { signal, code, detail, value, access: None })
    }

    /// Forgets that any has sent `signal`.
    pub fn discard(&mut self, signal: i32) {
        let senders = self.0.iter_mut().filter(|timer| timer.event.signal == signal);
        senders.for_each(|timer| timer.unheard = 0);
    }

    fn created(&self, id: u64) -> Result<usize, Errno> {
        self.index_of(id as i32).filter(|_| id as i32 >= 0).ok_or(Errno::INVAL)
    }

    fn built_in(&mut self, BuiltIn(signal, clock): BuiltIn) -> usize {
        self.index_of(-signal).unwrap_or_else(|| {
            let event = Event { signal, how: libc::SIGEV_SIGNAL, ..Event::zeroed() };
            self.0.push(Timer::new(-signal, clock, Some(event)));
            self.0.len() - 1
        })
    }

    fn index_of(&self, id: i32) -> Option<usize> {
        self.0.iter().position(|timer| timer.id == id)
    }
}

impl Monitor {
    pub(super) fn serve_timers(&mut self, call: &Syscall) -> Option<Reply> {
        let ([a, b, c, d, ..], timers) = (call.args, &mut self.process.signals.timers);
        Some(match call.number {
            linux::SYS_alarm => {
                let (index, seconds) =
                    (timers.built_in(INTERVAL_TIMERS[0]), Duration::from_secs((a as u32).into()));
                let before = self.set_timer(index, [Duration::ZERO, seconds], Duration::ZERO);
                before.map(|[_, left]| left.as_secs() + u64::from(left.subsec_nanos() > 0))
            }
            linux::SYS_setitimer | linux::SYS_getitimer => {
                match INTERVAL_TIMERS.get(a as u32 as usize).map(|&which| timers.built_in(which)) {
                    None => Err(Errno::INVAL.into()),
                    Some(index) if call.number == linux::SYS_setitimer => {
                        self.setitimer(index, b, c)
                    }
                    Some(index) => {
                        let setting = self.timer(index).setting();
                        self.put(b, &setting.map(timeval))
                    }
                }
            }
            linux::SYS_timer_create => self.timer_create(a as i32, b, c),
            linux::SYS_timer_settime
            | linux::SYS_timer_gettime
            | linux::SYS_timer_getoverrun
            | linux::SYS_timer_delete => match (timers.created(a), call.number) {
                (Err(errno), _) => Err(errno.into()),
                (Ok(index), linux::SYS_timer_settime) => self.timer_settime(index, b as i32, c, d),
                (Ok(index), linux::SYS_timer_gettime) => {
                    let setting = self.timer(index).setting();
                    self.put(b, &setting.map(timespec))
                }
                (Ok(index), linux::SYS_timer_getoverrun) => Ok(self.timer(index).overrun as u64),
                (Ok(index), _) => {
                    timers.0.remove(index);
                    Ok(0)
                }
            },
            _ => return None,
        })
    }

    /// Comes before any look at the timers.
    pub(super) fn hold_back_cpu_timers(&mut self) {
        if !self.process.signals.timers.0.iter().any(Timer::counts_cpu_time) {
            return;
        }
        let used = self.account_cpu_time().as_nanos() as Time;
        let Timers(timers, lag) = &mut self.process.signals.timers;
        let idle = alarm::now().saturating_sub(used).saturating_sub(*lag);
        *lag += idle;
        let running = timers.iter_mut().filter(|it| it.counts_cpu_time() && it.next != NEVER);
        running.for_each(|timer| timer.next = timer.next.saturating_add(idle).min(NEVER - 1));
    }

    /// Past the soft limit the guest is warned each second, and at the hard one it is killed.
    pub(super) fn limit_cpu_time(&mut self, seconds: [u64; 2]) -> Reply {
        let used = self.process_cpu_time();
        for (timer, seconds) in CPU_LIMITS.into_iter().zip(seconds) {
            let first = if seconds == libc::RLIM_INFINITY { 0 } else { seconds.max(1) };
            let index = self.process.signals.timers.built_in(timer);
            self.set_timer(index, [1, first].map(Duration::from_secs), used)?;
        }
        Ok(0)
    }

    fn timer(&mut self, index: usize) -> &mut Timer {
        self.hold_back_cpu_timers();
        &mut self.process.signals.timers.0[index]
    }

    fn timer_create(&mut self, clock_id: i32, event: u64, id_address: u64) -> Reply {
        if clock(clock_id)? == ClockId::ThreadCPUTime {
            return self.unsupported("a timer of one thread's CPU time", Errno::NOTSUP);
        }
        let mut event =
            (event != 0).then(|| self.machine.memory.read_value::<Event>(event)).transpose()?;
        if let Some(event) = event.as_mut().filter(|event| event.how != libc::SIGEV_NONE) {
            valid(event.signal as u64)?;
            match event.how {
                libc::SIGEV_SIGNAL | libc::SIGEV_THREAD => {}
                libc::SIGEV_THREAD_ID => {
                    event.thread = self.process.thread_called(event.thread).ok_or(Errno::INVAL)?.id;
                }
                _ => return Err(Errno::INVAL.into()),
            }
        }
        let timers = &mut self.process.signals.timers;
        let id = (0..MAX_TIMERS).find(|&id| timers.index_of(id).is_none()).ok_or(Errno::AGAIN)?;
        self.machine.memory.write_value(id_address, &id)?;
        timers.0.push(Timer::new(id, clock_id, event));
        Ok(0)
    }

    fn timer_settime(&mut self, index: usize, flags: i32, new: u64, old: u64) -> Reply {
        let interval = read_timespec(&self.machine.memory, new)?;
        let first = read_timespec(&self.machine.memory, new + 16)?;
        let Timer { clock, .. } = *self.timer(index);
        let since =
            if flags & libc::TIMER_ABSTIME == 0 { Duration::ZERO } else { self.time_by(clock)? };
        let before = self.set_timer(index, [interval, first], since)?;
        self.put(old, &before.map(timespec))
    }

    fn setitimer(&mut self, index: usize, new: u64, old: u64) -> Reply {
        let new: [[i64; 2]; 2] =
            if new == 0 { [[0; 2]; 2] } else { self.machine.memory.read_value(new)? };
        let duration = |time: [i64; 2]| match time {
            [seconds @ (0..), micros @ 0..1_000_000] => {
                Ok(Duration::new(seconds as u64, micros as u32 * 1000))
            }
            _ => Err(Errno::INVAL),
        };
        let before =
            self.set_timer(index, [duration(new[0])?, duration(new[1])?], Duration::ZERO)?;
        self.put(old, &before.map(timeval))
    }

    /// Returns its setting before. `first` counts from `since` ago, and zero stops it.
    fn set_timer(
        &mut self,
        index: usize,
        [interval, first]: [Duration; 2],
        since: Duration,
    ) -> Result<[Duration; 2], Stall> {
        if !first.is_zero() {
            self.alarm();
        }
        let timer = self.timer(index);
        let before = timer.setting();
        let next = (u128::from(alarm::now()) + first.as_nanos()).saturating_sub(since.as_nanos());
        (timer.next, timer.interval) = match first {
            Duration::ZERO => (NEVER, Duration::ZERO),
            _ => (next.min((NEVER - 1).into()) as Time, interval),
        };
        if timer.id >= 0 {
            (timer.unheard, timer.overrun) = (0, 0);
        }
        self.arm();
        Ok(before)
    }
}
