//! Harmless questions about the process and the machine, and their harmless answers.

mod exec;

use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgid, getuid};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::ClockId;

use super::Monitor;
use super::clocks::{read_clock, timeval};
use super::syscall::{Reply, Syscall};
use crate::arch::linux;
use crate::memory::{Bounce, GuestMemory};

const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;

/// `getrandom` may return less than was asked for, past 256 bytes.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

const TICKS_PER_SECOND: u128 = 100;

impl Monitor {
    pub(super) fn serve_system(&mut self, call: &Syscall) -> Option<Reply> {
        let [a, b, c, d, ..] = call.args;
        let ticks = |time: std::time::Duration| (time.as_millis() * TICKS_PER_SECOND / 1000) as u64;
        Some(match call.number {
            linux::SYS_getpid | linux::SYS_getpgrp | linux::SYS_getpgid | linux::SYS_getsid => {
                Ok(self.process_id().into())
            }
            // It leads its own group already.
            linux::SYS_setpgid => Ok(0),
            linux::SYS_setsid => Err(Errno::PERM.into()),
            linux::SYS_getppid => Ok(1),
            linux::SYS_gettid => Ok(self.thread().into()),
            linux::SYS_set_tid_address => {
                self.thread_mut().clear_on_exit = a;
                Ok(self.thread().into())
            }
            linux::SYS_set_robust_list => {
                self.thread_mut().robust_list = a;
                Ok(0)
            }
            linux::SYS_arch_prctl if a == ARCH_SET_FS => {
                self.machine.cpu_mut().thread_pointer = b;
                Ok(0)
            }
            linux::SYS_arch_prctl if a == ARCH_GET_FS => {
                self.put(b, &{ self.machine.cpu().thread_pointer })
            }
            linux::SYS_sched_yield => {
                self.process.threads.turn_is_over = true;
                Ok(0)
            }

            linux::SYS_getuid => Ok(getuid().as_raw().into()),
            linux::SYS_geteuid => Ok(geteuid().as_raw().into()),
            linux::SYS_getgid => Ok(getgid().as_raw().into()),
            linux::SYS_getegid => Ok(getegid().as_raw().into()),
            linux::SYS_getresuid => self.put_ids([a, b, c], getuid().as_raw(), geteuid().as_raw()),
            linux::SYS_getresgid => self.put_ids([a, b, c], getgid().as_raw(), getegid().as_raw()),
            linux::SYS_setuid => self.keep_ids(&[a], geteuid().as_raw()),
            linux::SYS_setreuid => self.keep_ids(&[a, b], geteuid().as_raw()),
            linux::SYS_setresuid => self.keep_ids(&[a, b, c], geteuid().as_raw()),
            linux::SYS_setgid => self.keep_ids(&[a], getegid().as_raw()),
            linux::SYS_setregid => self.keep_ids(&[a, b], getegid().as_raw()),
            linux::SYS_setresgid => self.keep_ids(&[a, b, c], getegid().as_raw()),
            linux::SYS_getgroups => self.getgroups(a as i32, b),

            linux::SYS_getrandom => self.getrandom(a, b),
            linux::SYS_uname => self.put(a, &uname()),
            linux::SYS_sysinfo => self.sysinfo(a),
            linux::SYS_getrlimit => self.getrlimit(a as u32, b),
            linux::SYS_prlimit64 if ![0, self.process_id()].contains(&(a as u32)) => {
                Err(Errno::SRCH.into())
            }
            // Programs set limits to protect others from themselves, which a domain does already.
            linux::SYS_prlimit64 => self.getrlimit(b as u32, d),
            linux::SYS_setrlimit => Ok(0),
            linux::SYS_getrusage => {
                let mut usage = [[0; 2]; 9];
                if a as i32 != libc::RUSAGE_CHILDREN {
                    usage[0] = timeval(self.machine.cpu_time());
                }
                self.put(b, &usage)
            }
            linux::SYS_times => {
                let used = ticks(self.machine.cpu_time());
                self.put(a, &[used, 0, 0, 0]).and(Ok(ticks(read_clock(ClockId::Monotonic))))
            }

            // The guest has one CPU, at the ordinary priority.
            linux::SYS_sched_getaffinity if b >= 8 => self.put(c, &1u64).and(Ok(8)),
            linux::SYS_getcpu => self.put(a, &0u32).and(self.put(b, &0u32)),
            linux::SYS_sched_getparam => self.put(b, &0u32),
            linux::SYS_getpriority => Ok(20),
            linux::SYS_sched_setaffinity
            | linux::SYS_sched_getscheduler
            | linux::SYS_sched_get_priority_min
            | linux::SYS_sched_get_priority_max
            | linux::SYS_setpriority => Ok(0),
            linux::SYS_prctl if a as i32 == libc::PR_SET_NAME => Ok(0),
            linux::SYS_prctl if a as i32 == libc::PR_GET_NAME => self.put(b, b"guest\0"),

            // The C library tries these, and does without.
            linux::SYS_rseq | linux::SYS_clone3 | linux::SYS_membarrier => Err(Errno::NOSYS.into()),
            linux::SYS_prctl | linux::SYS_arch_prctl | linux::SYS_sched_getaffinity => {
                Err(Errno::INVAL.into())
            }
            linux::SYS_wait4 | linux::SYS_waitid => Err(Errno::CHILD.into()),
            linux::SYS_fork | linux::SYS_vfork => self.refuse_process(),
            _ => return None,
        })
    }

    fn put_ids(&mut self, addresses: [u64; 3], real: u32, effective: u32) -> Reply {
        let mut ids = addresses.into_iter().zip([real, effective, effective]);
        ids.try_fold(0, |_, (address, id)| self.put(address, &id))
    }

    /// Many programs set their ids to what they are, and give up if that fails.
    fn keep_ids(&mut self, wanted: &[u64], present: u32) -> Reply {
        const UNCHANGED: u32 = u32::MAX;
        match wanted.iter().all(|&id| [present, UNCHANGED].contains(&(id as u32))) {
            true => Ok(0),
            false => self.unsupported("changing the user or group", Errno::PERM),
        }
    }

    fn getgroups(&mut self, room: i32, address: u64) -> Reply {
        let groups: Vec<u32> =
            rustix::process::getgroups()?.iter().map(|group| group.as_raw()).collect();
        match usize::try_from(room) {
            Ok(0) => {}
            Ok(room) if room >= groups.len() => {
                self.machine.memory.write(address, bytemuck::cast_slice(&groups))?;
            }
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(groups.len() as u64)
    }

    fn getrandom(&mut self, address: u64, length: u64) -> Reply {
        let mut bytes = Bounce::new(length.min(MAX_RANDOM_BYTES) as usize);
        let filled =
            rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))?;
        self.machine.memory.write(address, &bytes[..filled])?;
        Ok(filled as u64)
    }

    fn sysinfo(&mut self, address: u64) -> Reply {
        let total = self.machine.memory.memory_limit.min(4 << 30);
        let mut info = [0; 14];
        info[0] = read_clock(ClockId::Boottime).as_secs();
        (info[4], info[5]) = (total, total.saturating_sub(self.machine.memory.charged()));
        // One process, and sizes in bytes.
        (info[10], info[13]) = (1, 1);
        self.put(address, &info)
    }

    fn getrlimit(&mut self, resource: u32, address: u64) -> Reply {
        let limit = match resource {
            libc::RLIMIT_STACK => self.process.layout.stack.end - self.process.layout.stack.start,
            libc::RLIMIT_NOFILE => self.files.descriptor_limit(),
            libc::RLIMIT_CORE => 0,
            ..=libc::RLIMIT_RTTIME => libc::RLIM_INFINITY,
            _ => return Err(Errno::INVAL.into()),
        };
        self.put(address, &[limit; 2])
    }
}

/// The host's kernel, under another name.
fn uname() -> [[u8; 65]; 6] {
    let host = rustix::system::uname();
    [host.sysname(), c"cofferdam", host.release(), host.version(), host.machine(), c"(none)"].map(
        |text| {
            let mut field = [0; 65];
            field.iter_mut().zip(text.to_bytes()).take(64).for_each(|(to, from)| *to = *from);
            field
        },
    )
}
