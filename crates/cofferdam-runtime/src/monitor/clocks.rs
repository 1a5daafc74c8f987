//! Telling the time, and sleeping.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::time::{ClockId, DynamicClockId, clock_getres, clock_gettime, clock_gettime_dynamic};

use super::Monitor;
use super::syscall::{Reply, Syscall, Wait, read_timespec};
use crate::arch::linux;
use crate::memory::GuestMemory;

/// In the negative number of a CPU clock, below the inverted id of its process or thread.
const OF_A_THREAD: i32 = 4;

pub(super) fn clock(id: i32) -> Result<ClockId, Errno> {
    Ok(match id {
        libc::CLOCK_REALTIME | libc::CLOCK_TAI => ClockId::Realtime,
        libc::CLOCK_REALTIME_COARSE => ClockId::RealtimeCoarse,
        libc::CLOCK_MONOTONIC => ClockId::Monotonic,
        libc::CLOCK_MONOTONIC_COARSE => ClockId::MonotonicCoarse,
        libc::CLOCK_MONOTONIC_RAW => ClockId::MonotonicRaw,
        libc::CLOCK_BOOTTIME => ClockId::Boottime,
        libc::CLOCK_THREAD_CPUTIME_ID => ClockId::ThreadCPUTime,
        ..0 if id & OF_A_THREAD != 0 => ClockId::ThreadCPUTime,
        libc::CLOCK_PROCESS_CPUTIME_ID | ..0 => ClockId::ProcessCPUTime,
        _ => return Err(Errno::INVAL),
    })
}

pub(super) fn read_clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().unwrap_or_default()
}

pub(super) fn has_passed(until: Option<Instant>) -> bool {
    until.is_some_and(|until| until <= Instant::now())
}

pub(super) fn timespec(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_nanos().into()]
}

pub(super) fn timeval(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_micros().into()]
}

impl Monitor {
    pub(super) fn serve_clocks(&mut self, call: &mut Syscall) -> Option<Reply> {
        let [a, b, c, ..] = call.args;
        let now = || read_clock(ClockId::Realtime);
        Some(match call.number {
            linux::SYS_clock_gettime => self.clock_gettime(a as i32, b),
            linux::SYS_clock_getres => self.clock_getres(a as i32, b),
            linux::SYS_gettimeofday => self.put(b, &0u64).and(self.put(a, &timeval(now()))),
            linux::SYS_time => {
                let seconds = now().as_secs();
                self.put(a, &seconds).and(Ok(seconds))
            }
            linux::SYS_nanosleep => self.nanosleep(call, libc::CLOCK_MONOTONIC, 0, a),
            linux::SYS_clock_nanosleep => self.nanosleep(call, a as i32, b as i32, c),
            _ => return None,
        })
    }

    /// Tells a sleeper that a signal has woken how long it had left.
    pub(super) fn report_time_left(&mut self, call: &Syscall, wait: &Wait) {
        let address = match call.number {
            linux::SYS_nanosleep => call.args[1],
            linux::SYS_clock_nanosleep if call.args[1] as i32 & libc::TIMER_ABSTIME == 0 => {
                call.args[3]
            }
            _ => return,
        };
        let left = wait.until.map(|until| until.saturating_duration_since(Instant::now()));
        let _ = self.put(address, &timespec(left.unwrap_or(Duration::from_secs(i64::MAX as u64))));
    }

    /// When clock `id` will show `time`. `None` is never.
    pub(super) fn instant_of(&mut self, id: i32, time: Duration) -> Result<Option<Instant>, Errno> {
        let (now, left) = (Instant::now(), time.saturating_sub(self.time_by(id)?));
        Ok(now.checked_add(left))
    }

    pub(super) fn time_by(&mut self, id: i32) -> Result<Duration, Errno> {
        let owner = if id < 0 { !id as u32 >> 3 } else { 0 };
        Ok(match clock(id)? {
            ClockId::ThreadCPUTime => {
                self.account_cpu_time();
                let owner = if owner == 0 { self.thread() } else { owner };
                self.process.thread_called(owner).ok_or(Errno::INVAL)?.cpu_time
            }
            ClockId::ProcessCPUTime if !self.process.is_called(owner.into()) => Err(Errno::INVAL)?,
            ClockId::ProcessCPUTime => self.process_cpu_time(),
            _ if id == libc::CLOCK_TAI => {
                clock_gettime_dynamic(DynamicClockId::Tai)?.try_into().unwrap_or_default()
            }
            other => read_clock(other),
        })
    }

    fn clock_gettime(&mut self, id: i32, address: u64) -> Reply {
        let time = self.time_by(id)?;
        self.machine.memory.write_value(address, &timespec(time))?;
        Ok(0)
    }

    fn clock_getres(&mut self, id: i32, address: u64) -> Reply {
        self.put(address, &timespec(clock_getres(clock(id)?).try_into().unwrap_or_default()))
    }

    fn nanosleep(&mut self, call: &mut Syscall, id: i32, flags: i32, time: u64) -> Reply {
        if matches!(clock(id)?, ClockId::ProcessCPUTime | ClockId::ThreadCPUTime) {
            return self.unsupported("sleeping by CPU time", Errno::NOTSUP);
        }
        let time = read_timespec(&self.machine.memory, time)?;
        let until = if flags & libc::TIMER_ABSTIME == 0 {
            call.after(time)
        } else {
            self.instant_of(id, time)?
        };
        if has_passed(until) {
            self.process.threads.turn_is_over = true;
            return Ok(0);
        }
        Err(Wait { until, ..Wait::default() }.into())
    }
}
