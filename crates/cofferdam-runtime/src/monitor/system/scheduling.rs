//! Priorities and CPUs. The guest has one CPU, and all of its threads have the host's priority.

use rustix::io::Errno;
use rustix::process::{getpriority_process, setpriority_process};

use crate::arch::linux;
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Syscall};
use crate::monitor::{Monitor, Role};

/// `getpriority` gives this less the niceness, so as never to be negative.
const NICENESS_BIAS: i32 = 20;

impl Monitor {
    pub(super) fn serve_scheduling(&mut self, call: &Syscall) -> Option<Reply> {
        let [a, b, c, ..] = call.args;
        Some(match call.number {
            linux::SYS_sched_yield => {
                self.process.threads.turn_is_over = true;
                Ok(0)
            }
            linux::SYS_getcpu => self.put(a, &0u32).and(self.put(b, &0u32)),
            linux::SYS_sched_get_priority_min => priorities(a as i32).map(|[lowest, _]| lowest),
            linux::SYS_sched_get_priority_max => priorities(a as i32).map(|[_, highest]| highest),

            linux::SYS_getpriority | linux::SYS_setpriority
                if a as u32 != libc::PRIO_PROCESS || !self.process.is_called(b) =>
            {
                self.unsupported("other processes' priorities", Errno::PERM)
            }
            linux::SYS_getpriority => getpriority_process(None)
                .map(|nice| (NICENESS_BIAS - nice) as u64)
                .map_err(Into::into),
            linux::SYS_setpriority => self.set_niceness((c as i32).clamp(-20, 19)),

            linux::SYS_sched_getaffinity
            | linux::SYS_sched_setaffinity
            | linux::SYS_sched_getparam
            | linux::SYS_sched_setparam
            | linux::SYS_sched_getscheduler
            | linux::SYS_sched_setscheduler
                if !self.process.is_called(a) =>
            {
                self.unsupported("other processes' priorities", Errno::PERM)
            }
            linux::SYS_sched_getaffinity if b < 8 || b % 8 != 0 => Err(Errno::INVAL.into()),
            linux::SYS_sched_getaffinity => self.put(c, &1u64).and(Ok(8)),
            linux::SYS_sched_setaffinity => self.set_affinity(b, c),
            linux::SYS_sched_getparam => self.put(b, &0u32),
            linux::SYS_sched_getscheduler => Ok(libc::SCHED_OTHER as u64),
            linux::SYS_sched_setparam => self.set_scheduler(libc::SCHED_OTHER, b),
            linux::SYS_sched_setscheduler => self.set_scheduler(b as i32, c),
            _ => return None,
        })
    }

    fn set_niceness(&mut self, wanted: i32) -> Reply {
        let present = getpriority_process(None)?;
        if wanted < present {
            return self.unsupported("raising the priority", Errno::ACCESS);
        }
        if wanted > present {
            if self.process.role != Role::Owner {
                return self.unsupported("changing the host's priority", Errno::PERM);
            }
            if self.process.threads.len() > 1 {
                return self
                    .unsupported("changing the priority of one thread of several", Errno::PERM);
            }
            setpriority_process(None, wanted)?;
            self.machine.inherit_priority();
        }
        Ok(0)
    }

    fn set_affinity(&mut self, size: u64, mask: u64) -> Reply {
        match size > 0 && self.machine.memory.read_value::<u8>(mask)? & 1 != 0 {
            true => Ok(0),
            false => self.unsupported("running on a second CPU", Errno::INVAL),
        }
    }

    fn set_scheduler(&mut self, policy: i32, parameters: u64) -> Reply {
        let policy = policy & !libc::SCHED_RESET_ON_FORK;
        let [lowest, highest] = priorities(policy)?;
        let priority: u32 = self.machine.memory.read_value(parameters)?;
        match policy {
            _ if !(lowest..=highest).contains(&priority.into()) => Err(Errno::INVAL.into()),
            libc::SCHED_OTHER => Ok(0),
            _ => self.unsupported("another policy of scheduling", Errno::PERM),
        }
    }
}

fn priorities(policy: i32) -> Result<[u64; 2], crate::monitor::syscall::Stall> {
    match policy {
        libc::SCHED_FIFO | libc::SCHED_RR => Ok([1, 99]),
        libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE | libc::SCHED_DEADLINE => {
            Ok([0, 0])
        }
        _ => Err(Errno::INVAL.into()),
    }
}
