//! File locks.
//!
//! To the kernel, all domains are one process, and clones even share their descriptors. So each
//! owner's locks are open-file-description locks on a *holder*: the same file, opened once more.
//! Domains then exclude each other, and a rollback releases what a domain held.
//!
//! A program that has the process to itself takes the process's own record locks, for which the
//! kernel detects deadlocks. And a lock on a given description stays with that description.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::lock;
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, getpid};

use super::description::{Description, Host, Kind};
use super::table::{DescriptionId, FdTable};
use crate::memory::GuestMemory;
use crate::monitor::Role;
use crate::monitor::files::fs::open::{reopen, reopen_by_link};
use crate::monitor::files::paths::beneath::{identity, magic_link};
use crate::monitor::files::request::{Request, again_soon};
use crate::monitor::syscall::Reply;

/// The kernel walks a file's ranges for each lock that anybody takes on it.
const MAX_RANGES: usize = 1024;
const RANGE_BYTES: u64 = 256;
const UNLOCK: i16 = libc::F_UNLCK as i16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// POSIX record locks belong to a guest process, whichever descriptor of the file took them.
    Guest(u32, (u64, u64)),
    /// The same, for the first process of a guest that has the host's to itself.
    Process((u64, u64)),
    Description(DescriptionId),
    /// `flock` has a lock of its own, apart from the ranges.
    WholeFile(DescriptionId),
}

/// The first byte, the last byte and the type of a lock.
#[derive(Clone, Copy)]
struct Range(i64, i64, i16);

struct Holder {
    owner: Owner,
    /// The guest process that took the locks.
    taken_by: u32,
    path: Arc<Path>,
    /// The guest's own descriptor has to serve where the file has no name to open it by.
    file: Arc<Descriptor>,
    /// The process that must release the locks, so not a forked child. `None` for a given file.
    process: Option<Pid>,
    held: Vec<Range>,
}

#[derive(Default)]
pub struct Locks {
    holders: Vec<Holder>,
    /// The current process: its id, or zero for the first.
    pub owner: u32,
}

/// `struct flock`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct GuestLock {
    pub kind: i16,
    pub whence: i16,
    pub padding: u32,
    pub start: i64,
    pub length: i64,
    pub process: i64,
}

impl Locks {
    pub fn any_held(&self) -> Option<&Path> {
        self.holders.iter().find(|holder| holder.must_release()).map(|holder| &*holder.path)
    }

    /// An estimate of the kernel's memory for these locks.
    pub fn kernel_bytes(&self) -> u64 {
        self.holders.iter().map(|holder| holder.held.len() as u64 * RANGE_BYTES).sum()
    }

    /// The guest process that has a record lock from this byte of a file. The kernel cannot say.
    fn taker(&self, file: (u64, u64), start: i64) -> Option<u32> {
        let is_it = |holder: &&Holder| {
            matches!(holder.owner, Owner::Guest(owner, it) if it == file && owner != self.owner)
                && holder.held.iter().any(|range| range.0 == start)
        };
        self.holders.iter().find(is_it).map(|holder| holder.taken_by)
    }

    pub fn release_on_close(&mut self, closed: &Description, table: &FdTable) {
        let Some(host) = closed.host().filter(|_| !self.holders.is_empty()) else { return };
        let status = rustix::fs::fstat(&host.fd).ok();
        let file = status.filter(|_| !closed.flags.contains(OFlags::PATH)).map(|s| identity(&s));
        self.holders.retain(|holder| match holder.owner {
            Owner::Guest(owner, locked) => (owner, Some(locked)) != (self.owner, file),
            Owner::Process(locked) => (0, Some(locked)) != (self.owner, file),
            Owner::Description(id) | Owner::WholeFile(id) => table.is_open(id),
        });
    }
}

impl Holder {
    fn must_release(&self) -> bool {
        !self.held.is_empty() && self.process == Some(getpid())
    }

    /// Locks or unlocks a range. `waits` applies only to the locks of `Owner::Process`.
    fn set(&mut self, range: Range, waits: bool) -> Result<(), Errno> {
        let Range(first, last, kind) = range;
        let mut held = Vec::new();
        for &Range(start, end, kind) in &self.held {
            held.extend((start < first).then(|| Range(start, end.min(first - 1), kind)));
            held.extend((end > last).then(|| Range(start.max(last + 1), end, kind)));
        }
        held.extend((kind != UNLOCK).then_some(range));
        if held.len() > MAX_RANGES {
            return Err(Errno::NOLCK);
        }
        match (self.owner, kind.into()) {
            (Owner::WholeFile(_), libc::F_RDLCK) => {
                self.flock(FlockOperation::NonBlockingLockShared)
            }
            (Owner::WholeFile(_), libc::F_WRLCK) => {
                self.flock(FlockOperation::NonBlockingLockExclusive)
            }
            (Owner::WholeFile(_), _) => self.flock(FlockOperation::Unlock),
            (Owner::Process(_), _) if waits => {
                lock(self.file.as_fd(), libc::F_SETLKW, &mut range.into())
            }
            (Owner::Process(_), _) => lock(self.file.as_fd(), libc::F_SETLK, &mut range.into()),
            _ => lock(self.file.as_fd(), libc::F_OFD_SETLK, &mut range.into()),
        }?;
        self.held = held;
        Ok(())
    }

    fn flock(&self, operation: FlockOperation) -> Result<(), Errno> {
        rustix::fs::flock(&self.file, operation)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // Closing would not be enough while a child or a mapping has the descriptor too.
        if self.must_release() {
            let _ = self.set(Range(0, i64::MAX, UNLOCK), false);
        }
    }
}

impl From<Range> for libc::flock {
    fn from(Range(first, last, l_type): Range) -> Self {
        let l_len = if last == i64::MAX { 0 } else { last - first + 1 };
        Self { l_type, l_whence: libc::SEEK_SET as i16, l_start: first, l_len, l_pid: 0 }
    }
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn lock_file(&mut self, fd: i32, operation: i32) -> Reply {
        let kind = match operation & !libc::LOCK_NB {
            libc::LOCK_SH => libc::F_RDLCK,
            libc::LOCK_EX => libc::F_WRLCK,
            libc::LOCK_UN => libc::F_UNLCK,
            _ => return Err(Errno::INVAL.into()),
        };
        let open = self.table().usable(fd)?.clone();
        let host = self.lockable(&open)?;
        let owner = Owner::WholeFile(self.table().entry(fd)?.id);
        match self.holder(owner, fd, host).set(Range(0, i64::MAX, kind as i16), false) {
            Err(Errno::AGAIN) if operation & libc::LOCK_NB == 0 => Err(again_soon()),
            result => Ok(result.map(|()| 0)?),
        }
    }

    pub fn lock_range(&mut self, fd: i32, command: i32, address: u64) -> Reply {
        let open = self.table().usable(fd)?.clone();
        let host = self.lockable(&open)?;
        let mut lock: GuestLock = self.memory.read_value(address)?;
        let status = rustix::fs::fstat(&host.fd)?;
        let base = match lock.whence.into() {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => self.seek(fd, 0, libc::SEEK_CUR)? as i64,
            libc::SEEK_END => status.st_size,
            _ => return Err(Errno::INVAL.into()),
        };
        let range = lock.range(base).ok_or(Errno::INVAL)?;
        let owner = match command {
            libc::F_GETLK | libc::F_SETLK | libc::F_SETLKW => match self.group.role() {
                Role::Owner => Owner::Process(identity(&status)),
                Role::Library | Role::Program => {
                    Owner::Guest(self.files.locks.owner, identity(&status))
                }
            },
            _ => Owner::Description(self.table().entry(fd)?.id),
        };

        if matches!(command, libc::F_GETLK | libc::F_OFD_GETLK) {
            let mut other = range.into();
            let test =
                if matches!(owner, Owner::Process(_)) { libc::F_GETLK } else { libc::F_OFD_GETLK };
            cofferdam_os::io::lock(self.holder(owner, fd, host).file.as_fd(), test, &mut other)?;
            lock.kind = other.l_type;
            if lock.kind != UNLOCK {
                (lock.whence, lock.start, lock.length) = (0, other.l_start, other.l_len);
                let taker = self.files.locks.taker(identity(&status), other.l_start);
                lock.process = taker.map_or(other.l_pid.into(), i64::from);
            }
            self.memory.write_value(address, &lock)?;
            return Ok(0);
        }
        match lock.kind.into() {
            libc::F_RDLCK if !open.readable() => return Err(Errno::BADF.into()),
            libc::F_WRLCK if !open.writable() => {
                Err(self.files.refuse_late(fd as u64, self.record).unwrap_or(Errno::BADF))?
            }
            _ => {}
        }
        if lock.kind != UNLOCK {
            self.hold(2 * RANGE_BYTES).map_err(|_| Errno::NOLCK)?;
        }
        let waits = command == libc::F_SETLKW && self.group.may_wait_in_kernel();
        match self.holder(owner, fd, host).set(range, waits) {
            Err(Errno::AGAIN) if matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW) => {
                Err(again_soon())
            }
            result => Ok(result.map(|()| 0)?),
        }
    }

    fn lockable<'a>(&mut self, open: &'a Description) -> Result<&'a Host, Errno> {
        open.host()
            .ok_or_else(|| self.unsupported("locking a device or a standard stream", Errno::NOLCK))
    }

    fn holder(&mut self, owner: Owner, fd: i32, host: &Host) -> &mut Holder {
        let is_shared =
            host.is_given() && matches!(owner, Owner::Description(_) | Owner::WholeFile(_));
        // Closing a second descriptor would drop the process's locks.
        let is_direct = is_shared || matches!(owner, Owner::Process(_));
        let index = self.files.locks.holders.iter().position(|holder| holder.owner == owner);
        let index = index.unwrap_or_else(|| {
            let own = (!is_direct)
                .then(|| self.open_again(host, matches!(owner, Owner::WholeFile(_))))
                .flatten();
            self.files.locks.holders.push(Holder {
                owner,
                taken_by: self.group.id(),
                path: match host.name() {
                    Some(name) => Arc::clone(&name.path),
                    None => Path::new(&format!("/dev/fd/{fd}")).into(),
                },
                process: (!is_shared).then(getpid),
                file: own.map_or_else(|| Arc::clone(&host.fd), Arc::new),
                held: Vec::new(),
            });
            self.files.locks.holders.len() - 1
        });
        let holder = &mut self.files.locks.holders[index];
        if is_direct {
            holder.file = Arc::clone(&host.fd);
        }
        holder
    }

    /// Opens with all the access that is allowed, since a later lock may be of either type.
    fn open_again(&mut self, host: &Host, read_only: bool) -> Option<Descriptor> {
        Some(host.kind).filter(|kind| matches!(kind, Kind::File | Kind::Directory))?;
        let wanted = identity(&rustix::fs::fstat(&host.fd).ok()?);
        let dentry = host.name().and_then(|name| self.files.locate(&name.path).ok());
        let dentry =
            dentry.filter(|dentry| dentry.found.as_ref().is_some_and(|it| it.identity == wanted));
        let attempt = |access| match &dentry {
            Some(dentry) => Some(reopen(dentry, access).ok()??.0),
            None => {
                let link = magic_link(&self.files.grants.host_root, &host.fd).ok()?;
                reopen_by_link(host, &link, access).ok()
            }
        };
        let may_write = host.name().is_some_and(|name| name.reach.allows_writing());
        let both = (!read_only && may_write).then(|| attempt(OFlags::RDWR));
        both.flatten().or_else(|| attempt(rustix::fs::fcntl_getfl(&host.fd).ok()? & OFlags::RWMODE))
    }
}

impl GuestLock {
    fn range(&self, base: i64) -> Option<Range> {
        let start = base.checked_add(self.start)?;
        let (first, last) = match self.length {
            0 => (start, i64::MAX),
            1.. => (start, start.checked_add(self.length - 1)?),
            _ => (start.checked_add(self.length)?, start.checked_sub(1)?),
        };
        (first >= 0).then_some(Range(first, last, self.kind))
    }
}
