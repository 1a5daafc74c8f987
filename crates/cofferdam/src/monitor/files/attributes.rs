//! Changing a file's mode, owner, times and size.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FallocateFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::beneath;
use super::description::{Host, Kind, Object, Origin};
use super::grants::{Reach, SCRATCH};
use super::request::{At, Intent, Request, Subject, non_negative};
use super::walk::{Last, Target};
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Stall};
use crate::sys::io::without_signals;

pub(super) const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
const PERMISSIONS: u32 = 0o1777;

/// How a call lays out its pair of times.
#[derive(Clone, Copy)]
pub(super) enum TimeFormat {
    Seconds,
    Microseconds,
    Nanoseconds,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn set_umask(&mut self, mask: u32) -> Reply {
        Ok(std::mem::replace(&mut self.files.state_mut().umask, mask & 0o777).into())
    }

    pub fn creation_mode(&self, requested: u32) -> Mode {
        Mode::from_raw_mode(requested & PERMISSIONS & !self.files.state.umask)
    }

    /// The kernel applied the host's umask to a new file, on top of the guest's.
    pub fn undo_host_umask(&self, file: &OwnedFd, actual: u32, wanted: Mode) {
        if actual & PERMISSIONS != wanted.bits() {
            let mode = wanted | Mode::from_raw_mode(actual & libc::S_ISGID);
            // Some file systems have no modes, and the file is there all the same.
            let _ = beneath::change_mode(&self.files.grants.host_root, file, mode);
        }
    }

    pub fn change_mode(&mut self, subject: Subject, mode: u32) -> Reply {
        let host = self.alterable(subject)?;
        let is_top_of_scratch = host
            .name()
            .is_some_and(|name| name.reach == Reach::Scratch && *name.path == *Path::new(SCRATCH));
        // Set-id bits are dropped, as Linux drops those that a user may not set. A directory may
        // keep the one that it has.
        let kept = match host.kind {
            Kind::Link => return Err(Errno::OPNOTSUPP.into()),
            Kind::Directory if is_top_of_scratch => return Err(Errno::PERM.into()),
            Kind::Directory => rustix::fs::fstat(&host.fd)?.st_mode & libc::S_ISGID,
            _ => 0,
        };
        let mode = Mode::from_raw_mode(mode & (PERMISSIONS | kept));
        beneath::change_mode(&self.files.grants.host_root, &host.fd, mode)?;
        Ok(0)
    }

    pub fn change_owner(&mut self, subject: Subject, user: u32, group: u32) -> Reply {
        let host = self.alterable(subject)?;
        let status = rustix::fs::fstat(&host.fd)?;
        let change =
            |wanted: u32, now: u32| (wanted != u32::MAX && wanted != now).then_some(wanted);
        let user = change(user, status.st_uid).map(Uid::from_raw);
        let group = change(group, status.st_gid).map(Gid::from_raw);
        if user.is_some_and(|user| user != rustix::process::geteuid())
            || group.is_some_and(|group| group != rustix::process::getegid())
        {
            return Err(self.unsupported("giving a file to another owner", Errno::PERM).into());
        }
        rustix::fs::chownat(&host.fd, c"", user, group, AtFlags::EMPTY_PATH)?;
        Ok(0)
    }

    pub fn change_times(&mut self, subject: Subject, address: u64, format: TimeFormat) -> Reply {
        let [last_access, last_modification] = match format {
            _ if address == 0 => [[0, rustix::fs::UTIME_NOW]; 2],
            TimeFormat::Seconds => self.memory.read_value::<[i64; 2]>(address)?.map(|s| [s, 0]),
            TimeFormat::Microseconds => match self.memory.read_value::<[[i64; 2]; 2]>(address)? {
                times @ [[_, 0..1_000_000], [_, 0..1_000_000]] => times.map(|[s, u]| [s, u * 1000]),
                _ => return Err(Errno::INVAL.into()),
            },
            TimeFormat::Nanoseconds => self.memory.read_value(address)?,
        }
        .map(|[tv_sec, tv_nsec]| Timespec { tv_sec, tv_nsec });
        let host = self.alterable(subject)?;
        let times = Timestamps { last_access, last_modification };
        rustix::fs::utimensat(&host.fd, c"", &times, AtFlags::EMPTY_PATH)?;
        Ok(0)
    }

    /// Being open for writing is not enough to change a file's attributes: it takes a grant.
    fn alterable(&mut self, subject: Subject) -> Result<Host, Stall> {
        let Object::Host(host) = self.find(subject, Intent::Write)? else {
            return Err(Errno::PERM.into());
        };
        match &host.origin {
            Origin::Named(name) if !name.reach.allows_writing() => {
                Err(self.deny(&*name.path, Intent::Write).into())
            }
            Origin::Named(_) if host.kind != Kind::Other => Ok(host),
            Origin::Given => {
                Err(self.unsupported("changing a given descriptor's attributes", Errno::PERM))?
            }
            _ => Err(Errno::PERM.into()),
        }
    }

    pub fn truncate_path(&mut self, at: At, length: u64) -> Reply {
        let length = non_negative(length)?;
        match self.resolve(at, Last::Follow, Intent::Write)? {
            Target::Device(_) => Err(Errno::INVAL.into()),
            Target::Generated(_) => Err(Errno::ACCESS.into()),
            Target::Descriptor(fd) => self.truncate(fd, length),
            Target::Place(place) => {
                if matches!(place.file_type().map(Kind::from), Some(Kind::Pipe | Kind::Other)) {
                    return Err(Errno::INVAL.into());
                }
                let (file, _) = self.open_existing(&place, OFlags::WRONLY, 0)?;
                without_signals(|| rustix::fs::ftruncate(&file, length))?;
                Ok(0)
            }
        }
    }

    // The kernel allows these two only on a descriptor that is open for writing.

    pub fn truncate(&mut self, fd: i32, length: u64) -> Reply {
        let host = self.table().usable(fd)?.host().ok_or(Errno::INVAL)?;
        without_signals(|| rustix::fs::ftruncate(&host.fd, non_negative(length)?))?;
        Ok(0)
    }

    pub fn allocate(&mut self, fd: i32, mode: u32, offset: u64, length: u64) -> Reply {
        let host = self.table().usable(fd)?.host().ok_or(Errno::NODEV)?;
        let mode = FallocateFlags::from_bits_retain(mode);
        without_signals(|| rustix::fs::fallocate(&host.fd, mode, offset, length))?;
        Ok(0)
    }

    pub fn synchronise(&mut self, fd: i32, data_only: bool) -> Reply {
        let host = self.table().usable(fd)?.host().ok_or(Errno::INVAL)?;
        if data_only { rustix::fs::fdatasync(&host.fd) } else { rustix::fs::fsync(&host.fd) }?;
        Ok(0)
    }
}
