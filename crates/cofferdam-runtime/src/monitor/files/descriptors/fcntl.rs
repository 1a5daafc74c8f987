//! Making, copying, closing and configuring descriptors.

use std::sync::Arc;

use rustix::fs::{OFlags, SealFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;

use super::description::{Description, Host, Kind};
use super::table::FdEntry;
use crate::memory::GuestMemory;
use crate::monitor::files::events::signals;
use crate::monitor::files::request::{Request, only};
use crate::monitor::syscall::Reply;

/// What Linux allows an ordinary user by default. A privileged host would be allowed any size.
const MAX_PIPE_SIZE: u32 = 1 << 20;

/// The guest's view of a new descriptor that a call made with these `flags`.
pub fn status_flags(access: OFlags, flags: i32) -> OFlags {
    access | OFlags::from_bits_retain((flags & libc::O_NONBLOCK) as u32)
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_pipe(&mut self, into: u64, flags: i32) -> Reply {
        only(flags, libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_DIRECT)?;
        let hosts =
            PipeFlags::from_bits_retain(flags as u32) | PipeFlags::CLOEXEC | PipeFlags::NONBLOCK;
        let (reader, writer) = rustix::pipe::pipe_with(hosts)?;
        let pair = [(reader, OFlags::RDONLY), (writer, OFlags::WRONLY)]
            .map(|(end, access)| Description::made(end, Kind::Pipe, status_flags(access, flags)));
        self.install_pair(pair, flags, into)
    }

    pub fn close(&mut self, fd: i32) -> Reply {
        self.linger(fd)?;
        self.files.close(fd)?;
        Ok(0)
    }

    pub fn close_range(&mut self, first: u32, last: u32, flags: u32) -> Reply {
        if first > last || flags & !(libc::CLOSE_RANGE_CLOEXEC | libc::CLOSE_RANGE_UNSHARE) != 0 {
            return Err(Errno::INVAL.into());
        }
        if flags & libc::CLOSE_RANGE_UNSHARE != 0 && self.group.threads.len() > 1 {
            return Err(self.unsupported("descriptors of one thread's own", Errno::INVAL).into());
        }
        for fd in first as usize..self.table().end().min(last as usize + 1) {
            // Gaps in the range are no error.
            let _ = match flags & libc::CLOSE_RANGE_CLOEXEC {
                0 => self.files.close(fd as i32),
                _ => self.table_mut().entry_mut(fd as i32).map(|entry| entry.close_on_exec = true),
            };
        }
        Ok(0)
    }

    pub fn duplicate(&mut self, fd: i32, lowest: usize, close_on_exec: bool) -> Reply {
        let id = self.table().entry(fd)?.id;
        let number = self.free_number(lowest)?;
        self.table_mut().alias(number, FdEntry { id, close_on_exec });
        Ok(number as u64)
    }

    pub fn duplicate_onto(&mut self, fd: i32, onto: i32, flags: i32) -> Reply {
        if only(flags, libc::O_CLOEXEC).is_err() || fd == onto {
            return Err(Errno::INVAL.into());
        }
        let id = self.table().entry(fd)?.id;
        if self.files.close(onto) == Err(Errno::BADF) {
            let number = usize::try_from(onto).map_err(|_| Errno::BADF)?;
            self.free_number(number).map_err(|_| Errno::BADF)?;
        }
        self.table_mut().alias(onto as usize, FdEntry { id, close_on_exec: flags != 0 });
        Ok(onto as u64)
    }

    pub fn control(&mut self, fd: i32, command: i32, argument: u64) -> Reply {
        let entry = self.table().entry(fd)?;
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => match argument as u32 as usize {
                lowest if lowest > 0 && lowest >= self.descriptor_limit() => {
                    Err(Errno::INVAL.into())
                }
                lowest => self.duplicate(fd, lowest, command == libc::F_DUPFD_CLOEXEC),
            },
            libc::F_GETFD => Ok(entry.close_on_exec.into()),
            libc::F_SETFD => self.set_close_on_exec(fd, argument as i32 & libc::FD_CLOEXEC != 0),
            libc::F_GETFL => {
                let open = self.table().get(fd)?;
                Ok((open.flags.bits() | if open.awaits_grant { libc::O_RDWR as u32 } else { 0 })
                    .into())
            }
            libc::F_SETFL => self.set_status_flags(fd, OFlags::from_bits_retain(argument as u32)),
            libc::F_GET_SEALS => {
                let file = self.table().usable(fd)?.host().ok_or(Errno::INVAL)?;
                Ok(rustix::fs::fcntl_get_seals(&file.fd)?.bits().into())
            }
            libc::F_ADD_SEALS => {
                let file = self.table().usable(fd)?.host().ok_or(Errno::INVAL)?;
                rustix::fs::fcntl_add_seals(
                    &file.fd,
                    SealFlags::from_bits_retain(argument as u32),
                )?;
                Ok(0)
            }
            _ if signals::COMMANDS.contains(&command) => self.control_notice(fd, command, argument),
            libc::F_GETLK
            | libc::F_SETLK
            | libc::F_SETLKW
            | libc::F_OFD_GETLK
            | libc::F_OFD_SETLK
            | libc::F_OFD_SETLKW => self.lock_range(fd, command, argument),
            libc::F_GETPIPE_SZ | libc::F_SETPIPE_SZ => {
                let pipe = self.table().usable(fd)?.host().ok_or(Errno::BADF)?;
                if command == libc::F_SETPIPE_SZ {
                    if pipe.is_given() || argument as u32 > MAX_PIPE_SIZE {
                        return Err(self.unsupported("that size of pipe", Errno::PERM).into());
                    }
                    rustix::pipe::fcntl_setpipe_size(&pipe.fd, argument as u32 as usize)?;
                }
                Ok(rustix::pipe::fcntl_getpipe_size(&pipe.fd)? as u64)
            }
            // Leases and notifications would send signals to the host.
            _ => Err(self.unsupported("that command of fcntl", Errno::INVAL).into()),
        }
    }

    fn set_status_flags(&mut self, fd: i32, wanted: OFlags) -> Reply {
        const HOST_FLAGS: OFlags = OFlags::DIRECT.union(OFlags::NOATIME);
        let open = self.table().usable(fd)?;
        // The monitor can append by itself, but cannot keep the kernel from appending.
        let ends_appending = |host: &&Host| {
            host.has_private_offset()
                && (open.flags - wanted).contains(OFlags::APPEND)
                && rustix::fs::fcntl_getfl(&host.fd).is_ok_and(|it| it.contains(OFlags::APPEND))
        };
        let changed = match open.host().filter(ends_appending) {
            Some(_) => HOST_FLAGS | OFlags::APPEND,
            None => HOST_FLAGS,
        };
        if (open.flags ^ wanted).intersects(changed) {
            let Some(host) =
                open.host().filter(|it| !it.is_given() && Arc::strong_count(&it.fd) == 1)
            else {
                return Err(self
                    .unsupported(
                        "changing O_APPEND, O_DIRECT or O_NOATIME on a shared descriptor",
                        Errno::INVAL,
                    )
                    .into());
            };
            rustix::fs::fcntl_setfl(
                &host.fd,
                (rustix::fs::fcntl_getfl(&host.fd)? - changed) | (wanted & changed),
            )?;
        }
        self.set_asynchronous(fd, wanted.contains(OFlags::ASYNC))?;
        let flags = [OFlags::APPEND, OFlags::NONBLOCK, OFlags::DIRECT, OFlags::NOATIME];
        flags.into_iter().try_fold(0, |_, flag| self.set_flag(fd, flag, wanted.contains(flag)))
    }

    pub fn set_close_on_exec(&mut self, fd: i32, on: bool) -> Reply {
        self.table_mut().entry_mut(fd)?.close_on_exec = on;
        Ok(0)
    }

    pub fn set_flag(&mut self, fd: i32, flag: OFlags, on: bool) -> Reply {
        self.table().usable(fd)?;
        self.table_mut().get_mut(fd)?.flags.set(flag, on);
        Ok(0)
    }
}
