//! The kernel's half of confinement: opening below a directory, through no link, off procfs.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Stat};
use rustix::io::Errno;

/// What [`open`] answers for anything on procfs, where `self` is the host. No local file system
/// gives this error, so the path walk can tell the two apart.
pub const ON_PROCFS: Errno = Errno::REMOTE;

pub fn open(
    directory: impl AsFd,
    path: &Path,
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd, Errno> {
    let mut flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    if !flags.contains(OFlags::PATH) {
        flags |= OFlags::NOCTTY | OFlags::NONBLOCK;
    }
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let file = match rustix::fs::openat2(&directory, path, flags, mode, confined) {
        // A seccomp filter cannot see this call's flags, so some forbid it whole. If the error was
        // the file's own, the fallback gets it too.
        Err(Errno::NOSYS | Errno::PERM) => open_by_steps(directory.as_fd(), path, flags, mode),
        result => result,
    }?;
    match rustix::fs::fstatfs(&file) {
        Ok(system) if system.f_type == PROC_SUPER_MAGIC => Err(ON_PROCFS),
        // A 9p server opens the file to answer, which it cannot do to a link.
        // procfs always answers.
        Ok(_) | Err(Errno::LOOP) => Ok(file),
        Err(errno) => Err(errno),
    }
}

/// Opens one name at a time, and follows none that is a link or leads upwards.
fn open_by_steps(
    directory: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd, Errno> {
    let mut names = path.components().map(|name| match name {
        Component::Normal(_) | Component::CurDir => Ok(name.as_os_str()),
        _ => Err(Errno::XDEV),
    });
    let last = names.next_back().ok_or(Errno::NOENT)??;
    let passing = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut reached: Option<OwnedFd> = None;
    for name in names {
        let from = reached.as_ref().map_or(directory, AsFd::as_fd);
        reached = Some(rustix::fs::openat(from, name?, passing, Mode::empty())?);
    }
    rustix::fs::openat(reached.as_ref().map_or(directory, AsFd::as_fd), last, flags, mode)
}

/// A handle on a directory, for use as the start of other calls.
pub fn directory(base: impl AsFd, path: &Path) -> Result<OwnedFd, Errno> {
    open(base, path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

/// A handle on a file of any type, a link included. Taking one has no effect on the file.
pub struct PathHandle {
    pub fd: OwnedFd,
    pub mode: u32,
    pub identity: (u64, u64),
}

impl PathHandle {
    pub fn new(directory: impl AsFd, path: &Path) -> Result<Self, Errno> {
        let fd = open(directory, path, OFlags::PATH, Mode::empty())?;
        let status = rustix::fs::fstat(&fd)?;
        Ok(Self { fd, mode: status.st_mode, identity: identity(&status) })
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}

pub fn link_target(link: impl AsFd) -> Result<Vec<u8>, Errno> {
    Ok(rustix::fs::readlinkat(link, c"", Vec::new())?.into_bytes())
}

/// Changes the mode of the very file that a handle is on, which must not be a link.
pub fn change_mode(host_root: impl AsFd, file: impl AsFd, mode: Mode) -> Result<(), Errno> {
    match cofferdam_os::io::change_mode(file.as_fd(), mode) {
        // Older kernels, and container filters that predate the call, leave only this way.
        Err(Errno::NOSYS | Errno::PERM) => {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            match rustix::fs::openat(host_root, c"proc/thread-self/fd", flags, Mode::empty()) {
                Ok(own) if rustix::fs::fstatfs(&own)?.f_type == PROC_SUPER_MAGIC => {
                    let number = file.as_fd().as_raw_fd().to_string();
                    rustix::fs::chmodat(own, number, mode, AtFlags::empty())
                }
                _ => rustix::fs::fchmod(file, mode).map_err(|_| Errno::PERM),
            }
        }
        result => result,
    }
}

/// A canonical path, as it is opened from the root.
pub fn relative(canonical: &Path) -> PathBuf {
    Path::new(".").join(canonical.strip_prefix("/").unwrap_or(canonical))
}

/// True if absolute paths still mean to the host what they mean to the guest.
pub fn is_still_root(host_root: impl AsFd) -> bool {
    let (then, now) = (rustix::fs::fstat(host_root), rustix::fs::stat("/"));
    then.is_ok_and(|then| now.is_ok_and(|now| identity(&then) == identity(&now)))
}

/// A path that leads to the very file that a handle is on, for calls that take no descriptor.
/// Only a real procfs will do: a guest may be able to make a directory of that name.
pub fn magic_link(host_root: impl AsFd, file: impl AsFd) -> Result<PathBuf, Errno> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let top = rustix::fs::open("/proc", flags, Mode::empty()).and_then(rustix::fs::fstatfs);
    match top.is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC) && is_still_root(host_root) {
        true => Ok(format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd()).into()),
        false => Err(Errno::NOTSUP),
    }
}

/// What the kernel now calls the file that a handle is on.
pub fn kernels_name(host_root: impl AsFd, file: impl AsFd) -> Result<PathBuf, Errno> {
    std::fs::read_link(magic_link(host_root, &file)?).map_err(|_| Errno::NOENT)
}

/// Tells files apart, whatever their names.
pub fn identity(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}
