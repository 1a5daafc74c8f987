//! Deferring the close of a file that the host has locked.
//!
//! Linux drops all of a process's `fcntl` locks on a file when any descriptor for it is closed. So
//! a guest's descriptor stays open if the host has such a lock, and serves the next guest that
//! opens the file in the same way. The descriptor outlasts the lock too, since the host could lock
//! the file again between our check and our close.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use crate::descriptor::Descriptor;
use crate::fork::Mutex;

/// With more kept descriptors than this, those of unlocked files are closed.
const TRIM_ABOVE: usize = 16;

/// With this many kept descriptors, a guest cannot open a kept file in yet another way.
const MAX_KEPT: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct OpenMode {
    pub flags: OFlags,
    /// A forked child must not reuse an older description, whose locks it shares with its parent.
    pub fork_generation: u32,
}

/// A device and an inode.
type Identity = (u64, u64);

static KEPT: Mutex<Vec<(Identity, OpenMode, Descriptor)>> = Mutex::new(Vec::new());

/// Keeps `fd` open if closing it could drop a lock of the host's. Otherwise returns it.
pub(super) fn keep_if_locked(fd: OwnedFd, identity: Identity, mode: OpenMode) -> Option<OwnedFd> {
    let is_held = is_locked_by_host(&fd);
    let mut kept = KEPT.lock();
    if !is_held && kept.iter().all(|other| other.0 != identity) {
        kept.retain(|(.., other)| !is_removed(other) || is_locked_by_host(other));
        return Some(fd);
    }
    kept.push((identity, mode, fd.into()));
    if kept.len() > TRIM_ABOVE {
        kept.retain(|(.., other)| is_locked_by_host(other));
    }
    None
}

/// A kept descriptor for this file that was opened in the same way, if there is one.
pub(super) fn take(identity: Identity, mode: OpenMode) -> Result<Option<Descriptor>> {
    let mut kept = KEPT.lock();
    kept.retain(|(other, _, descriptor)| *other != identity || descriptor.is_open());
    match kept.iter().position(|it| (it.0, it.1) == (identity, mode)) {
        Some(index) => Ok(Some(kept.swap_remove(index).2)),
        None if kept.len() >= MAX_KEPT && kept.iter().any(|it| it.0 == identity) => {
            Err(Errno::MFILE)
        }
        None => Ok(None),
    }
}

pub(super) fn may_be_locked(file: impl AsFd, identity: Identity) -> bool {
    KEPT.lock().iter().any(|other| other.0 == identity) || is_locked_by_host(file)
}

fn is_removed(file: impl AsFd) -> bool {
    rustix::fs::fstat(file).ok().is_none_or(|status| status.st_nlink == 0)
}

fn is_locked_by_host(file: impl AsFd) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    let is_locked = crate::io::lock(file.as_fd(), libc::F_OFD_GETLK, &mut lock).is_ok()
        && lock.l_type != libc::F_UNLCK as i16;
    let status = is_locked.then(|| rustix::fs::fstat(&file).ok()).flatten();
    let Some(status) = status.filter(|it| FileType::from_raw_mode(it.st_mode).is_file()) else {
        return false;
    };
    // The kernel names only one lock, which may hide the host's.
    let (process, inode) = (std::process::id(), status.st_ino);
    let is_hosts = |line: &str| {
        line.contains(" POSIX ")
            && line.contains(&format!(" {process} "))
            && line.contains(&format!(":{inode} "))
    };
    lock.l_pid as u32 == process
        || std::fs::read_to_string("/proc/locks").ok().is_none_or(|all| all.lines().any(is_hosts))
}
