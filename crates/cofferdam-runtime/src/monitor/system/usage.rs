//! The CPU time and the memory that the guest has used.
//!
//! A library is part of its host's process, and is told that process's figures, as it is natively.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use rustix::io::Errno;
use rustix::time::ClockId;

use crate::Engine;
use crate::arch::linux;
use crate::memory::GuestMemory;
use crate::monitor::clocks::{read_clock, timeval};
use crate::monitor::syscall::{Reply, Syscall};
use crate::monitor::{Monitor, Role};

const TICKS_PER_SECOND: u128 = 100;

#[derive(Clone, Debug, Default)]
pub(in crate::monitor) struct Usage {
    /// The host thread whose clock was last read, and what it showed.
    last_reading: Option<(i32, Duration)>,
    /// What the guest's threads have used, those that have ended included.
    of_threads: Duration,
    // As `measure_usage` last found them.
    pub cpu_time: Duration,
    pub in_other_process: u64,
    pub peak_memory: u64,
}

pub(in crate::monitor) fn ticks(time: Duration) -> u64 {
    (time.as_millis() * TICKS_PER_SECOND / 1000) as u64
}

/// The bytes of memory that the guest could have, and how many of those are free.
pub(in crate::monitor) fn memory_figures(memory: &impl GuestMemory) -> [u64; 2] {
    let machine = rustix::system::sysinfo();
    let total = memory.limit().min(4 << 30).min(machine.totalram * u64::from(machine.mem_unit));
    [total, total.saturating_sub(memory.mappings().iter().map(|it| it.charge()).sum())]
}

impl Monitor {
    pub(super) fn serve_usage(&mut self, call: &Syscall) -> Option<Reply> {
        let [a, b, ..] = call.args;
        Some(match call.number {
            linux::SYS_getrusage => self.getrusage(a as i32, b),
            linux::SYS_times => {
                let used = ticks(self.process_cpu_time());
                self.put(a, &[used, 0, 0, 0]).and(Ok(ticks(read_clock(ClockId::Monotonic))))
            }
            linux::SYS_sysinfo => self.sysinfo(a),
            _ => return None,
        })
    }

    /// Charges the running thread for the time since the last reading. Gives all threads' total.
    pub(in crate::monitor) fn account_cpu_time(&mut self) -> Duration {
        // The process engine's clock is the same from any thread.
        let clock = if self.has_own_process() { 0 } else { cofferdam_os::thread::id() };
        let (now, process) = (self.machine.cpu_time(), &mut self.process);
        let spent = match process.usage.last_reading.replace((clock, now)) {
            Some((last, then)) if last == clock => now.saturating_sub(then),
            None if process.role == Role::Library => now,
            _ => Duration::ZERO,
        };
        self.thread_mut().cpu_time += spent;
        self.process.usage.of_threads += spent;
        self.process.usage.of_threads
    }

    pub(in crate::monitor) fn process_cpu_time(&mut self) -> Duration {
        match self.process.role {
            Role::Library if self.has_own_process() => {
                read_clock(ClockId::ProcessCPUTime) + self.machine.cpu_time()
            }
            Role::Library => read_clock(ClockId::ProcessCPUTime),
            Role::Program | Role::Owner => self.account_cpu_time(),
        }
    }

    pub(in crate::monitor) fn measure_usage(&mut self) {
        self.account_cpu_time();
        let (cpu_time, elsewhere) = (self.process_cpu_time(), self.machine.memory_elsewhere());
        let hosts = getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.max_rss() as u64);
        let usage = &mut self.process.usage;
        (usage.cpu_time, usage.in_other_process) = (cpu_time, elsewhere);
        usage.peak_memory = usage.peak_memory.max(hosts * 1024 + elsewhere);
    }

    fn has_own_process(&self) -> bool {
        self.machine.engine() == Engine::Process
    }

    fn getrusage(&mut self, who: i32, address: u64) -> Reply {
        self.measure_usage();
        let (time, hosts) = match who {
            libc::RUSAGE_SELF => (self.process.usage.cpu_time, UsageWho::RUSAGE_SELF),
            libc::RUSAGE_THREAD => (self.thread_mut().cpu_time, UsageWho::RUSAGE_THREAD),
            libc::RUSAGE_CHILDREN => return self.put(address, &[0u64; 18]),
            _ => return Err(Errno::INVAL.into()),
        };
        let hosts = getrusage(hosts).map_err(|_| Errno::IO)?;
        let mut words = [0; 18];
        words[..2].copy_from_slice(&timeval(time));
        words[4] = self.process.usage.peak_memory / 1024;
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
        self.put(address, &words)
    }

    fn sysinfo(&mut self, address: u64) -> Reply {
        let (machine, mut info) = (rustix::system::sysinfo(), [0; 14]);
        info[0] = machine.uptime as u64;
        info[1..4].copy_from_slice(&machine.loads);
        info[4..6].copy_from_slice(&memory_figures(&self.machine.memory));
        // Sizes are in bytes.
        (info[10], info[13]) = (machine.procs.into(), 1);
        self.put(address, &info)
    }
}
