//! Changing a file's mode, owner and times.

use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::Subject;
use crate::monitor::files::descriptors::description::{Host, Kind, Object, Origin};
use crate::monitor::files::paths::beneath;
use crate::monitor::files::paths::grants::{Reach, SCRATCH};
use crate::monitor::files::request::{Intent, Request};
use crate::monitor::syscall::{Reply, Stall};

/// How a call lays out its pair of times.
#[derive(Clone, Copy)]
pub enum TimeFormat {
    Seconds,
    Microseconds,
    Nanoseconds,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn change_mode(&mut self, subject: Subject, mode: u32) -> Reply {
        let host = self.alterable(subject)?;
        match host.kind {
            Kind::Link => return Err(Errno::OPNOTSUPP.into()),
            Kind::Directory => {}
            _ => self.check_not_set_id(mode)?,
        }
        let mode = Mode::from_raw_mode(mode & 0o7777);
        beneath::change_mode(&self.files.grants.host_root, &host.fd, mode)?;
        Ok(0)
    }

    pub fn change_owner(&mut self, subject: Subject, user: u32, group: u32) -> Reply {
        let host = self.alterable(subject)?;
        let status = rustix::fs::fstat(&host.fd)?;
        let is_own_group = |group| {
            group == rustix::process::getegid()
                || rustix::process::getgroups().is_ok_and(|groups| groups.contains(&group))
        };
        let change =
            |wanted: u32, now: u32| (wanted != u32::MAX && wanted != now).then_some(wanted);
        let user = change(user, status.st_uid).map(Uid::from_raw);
        let group = change(group, status.st_gid).map(Gid::from_raw);
        if user.is_some_and(|user| user != rustix::process::geteuid())
            || group.is_some_and(|group| !is_own_group(group))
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

    /// True for the file of a Unix socket that the guest has made, or could connect to in any case.
    fn is_usable_socket(&self, host: &Host) -> bool {
        rustix::fs::fstat(&host.fd).is_ok_and(|status| {
            FileType::from_raw_mode(status.st_mode) == FileType::Socket
                && (self.files.grants.network
                    || self.files.own_paths.has_file(beneath::identity(&status)))
        })
    }

    /// Finds a file whose attributes the guest may change. That takes a grant: being open for
    /// writing is not enough.
    pub fn alterable(&mut self, subject: Subject) -> Result<Host, Stall> {
        let Object::Host(host) = self.find(subject, Intent::Write)? else {
            return Err(self.unsupported("changing a device's attributes", Errno::PERM).into());
        };
        match &host.origin {
            Origin::Named(name) if !name.reach.allows_writing() => {
                self.report(Refusal::Write, &name.path);
                Err(Errno::ACCESS.into())
            }
            // Other users must stay out of the scratch directory.
            Origin::Named(name)
                if name.reach == Reach::Scratch
                    && *name.path == *Path::new(SCRATCH)
                    && host.kind == Kind::Directory =>
            {
                Err(Errno::PERM.into())
            }
            Origin::Named(_) if host.kind != Kind::Other || self.is_usable_socket(&host) => {
                Ok(host)
            }
            Origin::Made if matches!(host.kind, Kind::File | Kind::Pipe) => Ok(host),
            Origin::Given => {
                Err(self.unsupported("changing a given descriptor's attributes", Errno::PERM))?
            }
            _ => Err(self.unsupported("changing a device's attributes", Errno::PERM).into()),
        }
    }
}
