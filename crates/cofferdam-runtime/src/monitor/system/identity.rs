//! The ids of the process, its group and session, its user and its groups.

use rustix::io::Errno;
use rustix::process::{self, Pid, getegid, geteuid, getgid, getuid};

use crate::arch::linux;
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Syscall};
use crate::monitor::{Monitor, Role};

fn raw(id: Option<Pid>) -> u64 {
    Pid::as_raw(id) as u64
}

impl Monitor {
    pub(super) fn serve_identity(&mut self, call: &Syscall) -> Option<Reply> {
        let [a, b, c, ..] = call.args;
        Some(match call.number {
            linux::SYS_getpid => Ok(self.process.id().into()),
            linux::SYS_gettid => Ok(self.process.id_of_thread(self.process.threads.current).into()),
            linux::SYS_getppid => Ok(raw(process::getppid())),
            linux::SYS_getpgid | linux::SYS_getsid | linux::SYS_setpgid
                if !self.process.is_called(a) =>
            {
                self.unsupported("another process's group or session", Errno::PERM)
            }
            linux::SYS_getpgrp | linux::SYS_getpgid => {
                Ok(cofferdam_os::thread::group_and_session()[0])
            }
            linux::SYS_getsid => Ok(cofferdam_os::thread::group_and_session()[1]),
            linux::SYS_setpgid => self.join_group(b as i32),
            linux::SYS_setsid if self.process.role == Role::Owner => {
                process::setsid().map(|id| raw(Some(id))).map_err(Into::into)
            }
            linux::SYS_setsid => self.unsupported("changing the host's session", Errno::PERM),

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
            linux::SYS_setgroups => self.unsupported("changing the user or group", Errno::PERM),
            _ => return None,
        })
    }

    fn join_group(&mut self, group: i32) -> Reply {
        let group = if group == 0 { self.process.id() as i32 } else { group };
        match self.process.role {
            _ if group < 0 => Err(Errno::INVAL.into()),
            _ if group as u64 == cofferdam_os::thread::group_and_session()[0] => Ok(0),
            Role::Owner => Ok(process::setpgid(None, Pid::from_raw(group)).map(|()| 0)?),
            _ => self.unsupported("changing the host's process group", Errno::PERM),
        }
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
        let groups: Vec<u32> = process::getgroups()?.iter().map(|group| group.as_raw()).collect();
        match usize::try_from(room) {
            Ok(0) => {}
            Ok(room) if room >= groups.len() => {
                self.machine.memory.write(address, bytemuck::cast_slice(&groups))?;
            }
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(groups.len() as u64)
    }
}
