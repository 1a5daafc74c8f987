//! Open files: what a descriptor leads to, and what `dup` shares.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, FdFlags};

use crate::monitor::files::events::signals::Notice;
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::paths::walk::Dentry;
use crate::monitor::files::procfs::Generated;

#[derive(Clone)]
pub struct Description {
    pub object: Object,
    /// The access mode and status flags that the guest sees. Those of a shared host descriptor never change.
    pub flags: OFlags,
    /// The position, where [`Host::has_private_offset`].
    pub offset: u64,
    /// The count of forks when the position came to the end of the file, if it has stayed there.
    pub at_end_since: Option<u32>,
    /// What is written here is also kept for reports.
    pub is_stderr: bool,
    /// The guest opened the file for writing with only a grant to read. A write is then refused.
    pub awaits_grant: bool,
    /// Who is sent a signal when the file becomes ready, with `O_ASYNC`.
    pub notice: Notice,
    /// The seconds for which closing a socket waits for its data to leave.
    pub linger: u32,
    /// The bytes that a read from a stream socket waits for, if that is more than one.
    pub low_water: u32,
    /// The guest's numbers that `epoll` has been given for it, each with a host descriptor.
    pub watched_as: Vec<(i32, Arc<Descriptor>)>,
}

#[derive(Clone)]
pub enum Object {
    Device(Device),
    Host(Host),
    Standard(Stream),
    Generated(Arc<Generated>),
}

/// The host's standard output or error, whichever file that is at the moment. It only takes writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Error,
}

/// A device that the monitor emulates. The values are Linux's minor numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// `/dev/tty`, which stands for a terminal that was given.
    Terminal = 0,
    Null = 3,
    Zero = 5,
    Full = 7,
    Random = 8,
    Urandom = 9,
}

/// A real file, on a descriptor of the host's.
#[derive(Clone)]
pub struct Host {
    pub fd: Arc<Descriptor>,
    pub kind: Kind,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Link,
    Pipe,
    StreamSocket,
    MessageSocket,
    /// A Unix socket that the guest has connected to the monitor's own `nscd`.
    NameService,
    Event,
    Timer,
    Inotify,
    /// A `signalfd` for these signals. The host's descriptor is an eventfd that shows readiness.
    Signals(u64),
    /// A pidfd for the guest's process with this id. The host's descriptor is an eventfd too.
    Process(u32),
    Epoll,
    /// A terminal or some other real device.
    Other,
}

#[derive(Clone)]
pub enum Origin {
    /// The policy gave the file. Others may be using it, and it may be in blocking mode.
    Given,
    /// The guest reached the file by a path.
    Named(Name),
    /// The guest made the file from nothing, as `pipe` does.
    Made,
}

/// A canonical path in the guest's view, and what the policy allows there.
#[derive(Clone)]
pub struct Name {
    pub path: Arc<Path>,
    pub reach: Reach,
}

impl Description {
    pub fn new(object: Object, flags: OFlags) -> Self {
        let (offset, is_stderr, awaits_grant, notice, linger, watched_as) = Default::default();
        Self {
            object,
            flags,
            offset,
            at_end_since: None,
            low_water: 0,
            is_stderr,
            awaits_grant,
            notice,
            linger,
            watched_as,
        }
    }

    pub fn made(fd: OwnedFd, kind: Kind, flags: OFlags) -> Self {
        Self::new(
            Object::Host(Host { fd: Descriptor::shared(fd), kind, origin: Origin::Made }),
            flags,
        )
    }

    /// A standard stream that the policy did not give.
    pub fn standard(number: usize, reaches_host: bool) -> Self {
        let (object, flags) = match number {
            0 => (Object::Device(Device::Null), OFlags::RDONLY),
            1 if reaches_host => (Object::Standard(Stream::Output), OFlags::WRONLY),
            _ if reaches_host => (Object::Standard(Stream::Error), OFlags::WRONLY),
            _ => (Object::Device(Device::Null), OFlags::WRONLY),
        };
        Self { is_stderr: number == 2, ..Self::new(object, flags) }
    }

    pub fn given(number: u16, fd: &Arc<Descriptor>) -> Result<Self, Errno> {
        let flags = rustix::fs::fcntl_getfl(fd)?;
        let kind = match FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) {
            FileType::Socket => match rustix::net::sockopt::socket_type(fd)? {
                rustix::net::SocketType::STREAM => Kind::StreamSocket,
                _ => Kind::MessageSocket,
            },
            file_type => file_type.into(),
        };
        let host = Host { fd: Arc::clone(fd), kind, origin: Origin::Given };
        Ok(Self { is_stderr: number == 2, ..Self::new(Object::Host(host), flags) })
    }

    pub fn host(&self) -> Option<&Host> {
        match &self.object {
            Object::Host(host) => Some(host),
            _ => None,
        }
    }

    /// Like [`host`](Self::host), for the few calls that may also reach a standard stream.
    pub fn behind(&self) -> Result<Option<Host>, Errno> {
        let Object::Standard(stream) = self.object else { return Ok(self.host().cloned()) };
        let fd = rustix::io::fcntl_dupfd_cloexec(stream.fd()?, 3)?;
        Ok(Self::given(0, &Descriptor::shared(fd))?.host().cloned())
    }

    pub fn readable(&self) -> bool {
        !self.flags.intersects(OFlags::WRONLY | OFlags::PATH)
    }

    pub fn writable(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR)
    }

    pub fn blocks(&self) -> bool {
        !self.flags.contains(OFlags::NONBLOCK)
    }

    /// A name for this kind of file, if copies of the table could not use it independently.
    pub fn obstacle_to_checkpoint(&self) -> Option<&'static str> {
        let host = self.host()?;
        match (&host.origin, host.kind) {
            _ if self.flags.contains(OFlags::ASYNC) => Some("set to send signals"),
            (Origin::Given, _) => None,
            (Origin::Named(Name { reach: Reach::Scratch, .. }), _) => {
                Some("a file in the scratch directory")
            }
            (_, Kind::Pipe) => Some("a pipe"),
            (_, Kind::StreamSocket | Kind::MessageSocket | Kind::NameService) => Some("a socket"),
            (_, Kind::Timer) => Some("a timerfd"),
            (_, Kind::Inotify) => Some("an inotify instance"),
            (_, Kind::Signals(_)) => Some("a signalfd"),
            (_, Kind::Process(_)) => Some("a pidfd"),
            (_, Kind::Event) => Some("an eventfd"),
            (_, Kind::Epoll) => Some("an epoll instance"),
            (_, Kind::File | Kind::Directory | Kind::Link | Kind::Other) => None,
        }
    }
}

impl Stream {
    /// Fails if the host has closed the stream, and its number has gone to one of the host's own
    /// files. Unlike a standard stream, those have `FD_CLOEXEC`.
    pub fn fd(self) -> Result<BorrowedFd<'static>, Errno> {
        let fd =
            if self == Self::Output { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
        if rustix::io::fcntl_getfd(fd)?.contains(FdFlags::CLOEXEC) {
            Err(Errno::BADF)
        } else {
            Ok(fd)
        }
    }
}

impl Device {
    pub fn name(self) -> &'static str {
        match self {
            Self::Terminal => "tty",
            Self::Null => "null",
            Self::Zero => "zero",
            Self::Full => "full",
            Self::Random => "random",
            Self::Urandom => "urandom",
        }
    }

    pub fn number(self) -> u64 {
        rustix::fs::makedev(if self == Self::Terminal { 5 } else { 1 }, self as u32)
    }
}

impl Host {
    pub fn named(fd: Arc<Descriptor>, kind: Kind, dentry: &Dentry) -> Self {
        Self {
            fd,
            kind,
            origin: Origin::Named(Name { path: dentry.path.as_path().into(), reach: dentry.reach }),
        }
    }

    pub fn is_made(&self) -> bool {
        matches!(self.origin, Origin::Made)
    }

    /// True if the monitor keeps the position, so that it rolls back and clones do not share it.
    pub fn has_private_offset(&self) -> bool {
        matches!(self.kind, Kind::File | Kind::Directory) && !self.is_given()
    }

    pub fn is_given(&self) -> bool {
        matches!(self.origin, Origin::Given)
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.kind, Kind::StreamSocket | Kind::MessageSocket | Kind::NameService)
    }

    pub fn name(&self) -> Option<&Name> {
        match &self.origin {
            Origin::Named(name) => Some(name),
            Origin::Given | Origin::Made => None,
        }
    }
}

impl From<FileType> for Kind {
    fn from(file_type: FileType) -> Self {
        match file_type {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Link,
            FileType::Fifo => Self::Pipe,
            _ => Self::Other,
        }
    }
}
