//! Descriptors that report events: `eventfd`, `timerfd` and `inotify`.

use rustix::event::EventfdFlags;
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::{At, Subject};
use crate::monitor::files::descriptors::description::{Description, Host, Kind, Object};
use crate::monitor::files::descriptors::fcntl::status_flags;
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::request::{Intent, Request, only};
use crate::monitor::syscall::Reply;

const USUAL_FLAGS: i32 = libc::O_CLOEXEC | libc::O_NONBLOCK;

// The kernel limits instances and watches for each user, and the host must be left some.
const MAX_INOTIFY_INSTANCES: usize = 8;
const MAX_WATCHES: u32 = 4096;

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_event(&mut self, count: u32, flags: i32) -> Reply {
        only(flags, USUAL_FLAGS | libc::EFD_SEMAPHORE)?;
        let event = rustix::event::eventfd(
            count,
            EventfdFlags::from_bits_retain((flags | USUAL_FLAGS) as u32),
        )?;
        self.install(
            Description::made(event, Kind::Event, status_flags(OFlags::RDWR, flags)),
            flags,
        )
    }

    pub fn make_timer(&mut self, clock: i32, flags: i32) -> Reply {
        only(flags, USUAL_FLAGS)?;
        let clock = match clock {
            libc::CLOCK_REALTIME => TimerfdClockId::Realtime,
            libc::CLOCK_MONOTONIC => TimerfdClockId::Monotonic,
            libc::CLOCK_BOOTTIME => TimerfdClockId::Boottime,
            libc::CLOCK_REALTIME_ALARM | libc::CLOCK_BOOTTIME_ALARM => {
                Err(self.unsupported("a timer that wakes the machine", Errno::PERM))?
            }
            _ => return Err(Errno::INVAL.into()),
        };
        let timer =
            rustix::time::timerfd_create(clock, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        self.install(
            Description::made(timer, Kind::Timer, status_flags(OFlags::RDWR, flags)),
            flags,
        )
    }

    /// Sets a timer, if there is a `new` setting with its flags, and stores the one that it had.
    pub fn exchange_timer(&mut self, fd: i32, new: Option<(u64, u32)>, old: u64) -> Reply {
        let timer = self.of_kind(fd, Kind::Timer)?;
        let before = match new {
            None => rustix::time::timerfd_gettime(&timer.fd)?,
            Some((address, flags)) => {
                let times: [[i64; 2]; 2] = self.memory.read_value(address)?;
                let [it_interval, it_value] =
                    times.map(|[tv_sec, tv_nsec]| Timespec { tv_sec, tv_nsec });
                let flags = TimerfdTimerFlags::from_bits_retain(flags);
                rustix::time::timerfd_settime(
                    &timer.fd,
                    flags,
                    &Itimerspec { it_interval, it_value },
                )?
            }
        };
        if old != 0 || new.is_none() {
            let times =
                [before.it_interval, before.it_value].map(|time| [time.tv_sec, time.tv_nsec]);
            self.memory.write_value(old, &times)?;
        }
        Ok(0)
    }

    pub fn make_inotify(&mut self, flags: i32) -> Reply {
        only(flags, USUAL_FLAGS)?;
        let hosts = self.table().descriptions().filter_map(|(_, open)| open.host());
        if hosts.filter(|host| host.kind == Kind::Inotify).count() >= MAX_INOTIFY_INSTANCES {
            return Err(self.unsupported("over 8 inotify instances", Errno::MFILE).into());
        }
        let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        self.install(
            Description::made(instance, Kind::Inotify, status_flags(OFlags::RDONLY, flags)),
            flags,
        )
    }

    /// A directory's events name its entries, so the guest must be allowed to see them all.
    pub fn add_watch(&mut self, fd: i32, path: u64, mask: u32) -> Reply {
        let (instance, mask) =
            (self.of_kind(fd, Kind::Inotify)?, WatchFlags::from_bits_retain(mask));
        let flags =
            if mask.contains(WatchFlags::DONT_FOLLOW) { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
        let found = self.find(Subject::Path(At(libc::AT_FDCWD, path), flags), Intent::Read)?;
        let Some((file, name)) = (match &found {
            Object::Host(file) => file.name().map(|name| (file, name)),
            _ => None,
        }) else {
            return Err(self
                .unsupported("watching a file that has no grant", Errno::ACCESS)
                .into());
        };
        if file.kind == Kind::Directory && name.reach < Reach::Read {
            self.report(Refusal::Read, &name.path);
            return Err(Errno::ACCESS.into());
        }
        if self.files.grants.hidden_within(&name.path).any(|it| it.parent() == Some(&*name.path)) {
            return Err(self
                .unsupported("watching a directory with a hidden entry", Errno::ACCESS)
                .into());
        }
        if self.files.watches >= MAX_WATCHES {
            return Err(self.unsupported("over 4,096 inotify watches", Errno::NOSPC).into());
        }
        self.note(crate::policy::Use::Read, &name.path);
        let watch = inotify::add_watch(
            &instance.fd,
            self.path_for_kernel(file)?,
            mask - WatchFlags::DONT_FOLLOW,
        )?;
        self.files.watches += 1;
        Ok(watch as u64)
    }

    pub fn remove_watch(&mut self, fd: i32, watch: i32) -> Reply {
        inotify::remove_watch(&self.of_kind(fd, Kind::Inotify)?.fd, watch)?;
        self.files.watches = self.files.watches.saturating_sub(1);
        Ok(0)
    }

    /// The file behind `fd`, if the guest made it as this kind. A given file never matches.
    pub fn of_kind(&self, fd: i32, kind: Kind) -> Result<Host, Errno> {
        self.table()
            .usable(fd)?
            .host()
            .filter(|host| host.kind == kind)
            .cloned()
            .ok_or(Errno::INVAL)
    }
}
