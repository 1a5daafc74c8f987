//! Telling the time, and sleeping.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::time::{ClockId, DynamicClockId, clock_gettime_dynamic};

use super::usage::{account_cpu_time, process_cpu_time};
use crate::arch::linux;
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::monitor::record::Record;
use crate::monitor::scheduler::Scheduler;
use crate::monitor::syscall::{Reply, Syscall, Wait, put, read_timespec};
use crate::monitor::threads::ThreadGroup;

/// Marks a thread's CPU clock. The number of a CPU clock is its owner's inverted id, shifted by 3.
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

pub fn counts_cpu_time(id: i32) -> bool {
    matches!(clock(id), Ok(ClockId::ThreadCPUTime | ClockId::ProcessCPUTime))
}

pub(super) fn read_clock(id: ClockId) -> Duration {
    rustix::time::clock_gettime(id).try_into().unwrap_or_default()
}

pub fn has_passed(until: Option<Instant>) -> bool {
    until.is_some_and(|until| until <= Instant::now())
}

pub(super) fn timespec(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_nanos().into()]
}

pub(super) fn timeval(time: Duration) -> [u64; 2] {
    [time.as_secs(), time.subsec_micros().into()]
}

pub fn gettimeofday(memory: &mut impl GuestMemory, time: u64, zone: u64) -> Reply {
    put(memory, zone, &0u64).and(put(memory, time, &timeval(read_clock(ClockId::Realtime))))
}

pub fn time(memory: &mut impl GuestMemory, address: u64) -> Reply {
    let seconds = read_clock(ClockId::Realtime).as_secs();
    put(memory, address, &seconds).and(Ok(seconds))
}

/// Stores the remaining time of a sleep that a signal has interrupted.
pub fn report_time_left(memory: &mut impl GuestMemory, call: &Syscall, wait: &Wait) {
    let address = match call.number {
        linux::SYS_nanosleep => call.args[1],
        linux::SYS_clock_nanosleep if call.args[1] as i32 & libc::TIMER_ABSTIME == 0 => {
            call.args[3]
        }
        _ => return,
    };
    let left = wait.until.map(|until| until.saturating_duration_since(Instant::now()));
    let _ = put(memory, address, &timespec(left.unwrap_or(Duration::from_secs(i64::MAX as u64))));
}

/// When clock `id` will show `time`. `None` is never.
pub fn instant_of(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    id: i32,
    time: Duration,
) -> Result<Option<Instant>, Errno> {
    let (now, left) = (Instant::now(), time.saturating_sub(time_by(machine, group, id)?));
    Ok(now.checked_add(left))
}

/// Reads clock `id`.
pub(super) fn time_by(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    id: i32,
) -> Result<Duration, Errno> {
    let owner = if id < 0 { !id as u32 >> 3 } else { 0 };
    Ok(match clock(id)? {
        ClockId::ThreadCPUTime => {
            account_cpu_time(machine, group);
            let owner = if owner == 0 { group.threads.running_id() } else { owner };
            group.thread_called(owner).ok_or(Errno::INVAL)?.cpu_time()
        }
        ClockId::ProcessCPUTime if !group.is_called(owner.into()) => Err(Errno::INVAL)?,
        ClockId::ProcessCPUTime => process_cpu_time(machine, group),
        _ if id == libc::CLOCK_TAI => {
            clock_gettime_dynamic(DynamicClockId::Tai)?.try_into().unwrap_or_default()
        }
        other => read_clock(other),
    })
}

pub fn clock_gettime(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    id: i32,
    address: u64,
) -> Reply {
    let time = time_by(machine, group, id)?;
    machine.memory.write_value(address, &timespec(time))?;
    Ok(0)
}

pub fn clock_getres(memory: &mut impl GuestMemory, id: i32, address: u64) -> Reply {
    put(
        memory,
        address,
        &timespec(rustix::time::clock_getres(clock(id)?).try_into().unwrap_or_default()),
    )
}

pub fn nanosleep(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    scheduler: &mut Scheduler,
    call: &mut Syscall,
    (id, flags): (i32, i32),
    time: u64,
) -> Reply {
    if matches!(clock(id)?, ClockId::ProcessCPUTime | ClockId::ThreadCPUTime) {
        return record.unsupported("sleeping by CPU time", Errno::NOTSUP);
    }
    let time = read_timespec(&machine.memory, time)?;
    let until = if flags & libc::TIMER_ABSTIME == 0 {
        call.after(time)
    } else {
        instant_of(machine, group, id, time)?
    };
    if has_passed(until) {
        scheduler.yield_now();
        return Ok(0);
    }
    Err(Wait { until, ..Wait::default() }.into())
}
