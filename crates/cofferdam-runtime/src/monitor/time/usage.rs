//! The CPU time and the memory that the guest has used.
//!
//! A library is part of its host's process, and is told that process's figures, as it is natively.

use std::time::Duration;

use nix::sys::resource::{self, UsageWho};
use rustix::io::Errno;
use rustix::time::ClockId;

use super::clocks::{read_clock, timeval};
use crate::engine::Machine;
use crate::memory::{GuestMemory, limit_in_force};
use crate::monitor::Role;
use crate::monitor::syscall::{Reply, put};
use crate::monitor::threads::{ThreadGroup, ThreadId};

const TICKS_PER_SECOND: u128 = 100;

#[derive(Clone, Debug, Default)]
pub(in crate::monitor) struct Usage {
    /// The host thread whose clock was last read, and what it showed.
    last_reading: Option<(i32, Duration)>,
    /// What the guest's threads have used, those that have ended included.
    of_threads: Duration,
    /// The part of that which was used on lanes.
    on_lanes: Duration,
    /// What the children that the process has waited for have used.
    pub of_children: Duration,
    measured: Measured,
}

/// The figures as [`measure`] last found them.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::monitor) struct Measured {
    pub cpu_time: Duration,
    /// The resident bytes of the process engine's child.
    pub in_other_process: u64,
    pub peak_memory: u64,
}

impl Usage {
    pub fn measured(&self) -> Measured {
        self.measured
    }
}

pub fn ticks(time: Duration) -> u64 {
    (time.as_millis() * TICKS_PER_SECOND / 1000) as u64
}

/// The bytes of memory that the guest could have, and how many of those are free.
pub fn memory_figures(memory: &impl GuestMemory) -> [u64; 2] {
    let machine = rustix::system::sysinfo();
    let total = limit_in_force(memory.limit()).min(machine.totalram * u64::from(machine.mem_unit));
    [total, total.saturating_sub(memory.mappings().iter().map(|it| it.charge()).sum())]
}

pub fn times(machine: &mut Machine, group: &mut ThreadGroup, address: u64) -> Reply {
    let used = ticks(process_cpu_time(machine, group));
    put(&mut machine.memory, address, &[used, 0, ticks(group.usage.of_children), 0])?;
    Ok(ticks(read_clock(ClockId::Monotonic)))
}

/// Charges the running thread for the time since the last reading. Returns all threads' total.
pub fn account_cpu_time(machine: &mut Machine, group: &mut ThreadGroup) -> Duration {
    let (clock, now) = read_cpu_clock(machine);
    let spent = match group.usage.last_reading.replace((clock, now)) {
        Some((last, then)) if last == clock => now.saturating_sub(then),
        None if group.role() == Role::Library => now,
        _ => Duration::ZERO,
    };
    group.threads.running_mut().charge(spent);
    group.usage.of_threads += spent;
    group.usage.of_threads
}

pub fn charge_lane(group: &mut ThreadGroup, id: ThreadId, spent: Duration) {
    group.threads.find(id).into_iter().for_each(|thread| thread.charge(spent));
    group.usage.of_threads += spent;
    group.usage.on_lanes += spent;
}

/// Has the process's time count from now, since the last reading was of another machine or turn.
pub fn restart_clock(machine: &Machine, group: &mut ThreadGroup) {
    group.usage.last_reading = Some(read_cpu_clock(machine));
}

fn read_cpu_clock(machine: &Machine) -> (i32, Duration) {
    // The process engine's clock is the same from any thread.
    (if has_own_process(machine) { 0 } else { cofferdam_os::thread::id() }, machine.cpu_time())
}

/// A `struct rusage` for children. Only their time is known.
pub fn usage_of_children(cpu_time: Duration) -> [u64; 18] {
    let mut words = [0; 18];
    words[..2].copy_from_slice(&timeval(cpu_time));
    words
}

pub fn process_cpu_time(machine: &mut Machine, group: &mut ThreadGroup) -> Duration {
    match group.role() {
        Role::Library if has_own_process(machine) => {
            read_clock(ClockId::ProcessCPUTime) + machine.cpu_time() + group.usage.on_lanes
        }
        Role::Library => read_clock(ClockId::ProcessCPUTime),
        Role::Program | Role::Owner => account_cpu_time(machine, group),
    }
}

pub fn measure(machine: &mut Machine, group: &mut ThreadGroup) {
    account_cpu_time(machine, group);
    let (cpu_time, elsewhere) = (process_cpu_time(machine, group), machine.memory_elsewhere());
    let hosts =
        resource::getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.max_rss() as u64);
    let usage = &mut group.usage.measured;
    (usage.cpu_time, usage.in_other_process) = (cpu_time, elsewhere);
    usage.peak_memory = usage.peak_memory.max(hosts * 1024 + elsewhere);
}

fn has_own_process(machine: &Machine) -> bool {
    machine.capabilities().has_own_process
}

pub fn getrusage(machine: &mut Machine, group: &mut ThreadGroup, who: i32, address: u64) -> Reply {
    measure(machine, group);
    let (time, hosts) = match who {
        libc::RUSAGE_SELF => (group.usage.measured.cpu_time, UsageWho::RUSAGE_SELF),
        libc::RUSAGE_THREAD => (group.threads.running().cpu_time(), UsageWho::RUSAGE_THREAD),
        libc::RUSAGE_CHILDREN => {
            return put(&mut machine.memory, address, &usage_of_children(group.usage.of_children));
        }
        _ => return Err(Errno::INVAL.into()),
    };
    let hosts = resource::getrusage(hosts).map_err(|_| Errno::IO)?;
    let mut words = [0; 18];
    words[..2].copy_from_slice(&timeval(time));
    words[4] = group.usage.measured.peak_memory / 1024;
    for (index, count) in [
        (8, hosts.minor_page_faults()),
        (9, hosts.major_page_faults()),
        (11, hosts.block_reads()),
        (12, hosts.block_writes()),
        (16, hosts.voluntary_context_switches()),
        (17, hosts.involuntary_context_switches()),
    ] {
        words[index] = count as u64;
    }
    put(&mut machine.memory, address, &words)
}

pub fn sysinfo(memory: &mut impl GuestMemory, address: u64) -> Reply {
    let (machine, mut info) = (rustix::system::sysinfo(), [0; 14]);
    info[0] = machine.uptime as u64;
    info[1..4].copy_from_slice(&machine.loads);
    info[4..6].copy_from_slice(&memory_figures(memory));
    // Sizes are in bytes.
    (info[10], info[13]) = (machine.procs.into(), 1);
    put(memory, address, &info)
}
