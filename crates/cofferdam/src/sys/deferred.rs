//! Putting off the closing of a file that is locked.
//!
//! Linux drops all of a process's `fcntl` locks on a file when any descriptor for it is closed. So
//! a guest's descriptor stays open while the host may have such a lock, and serves the next guest
//! that opens the file in the same way.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, OFlags};

use super::descriptor::Descriptor;
use super::fork::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Opening {
    pub flags: OFlags,
    /// A fork's child shares an older description, and its locks, with its parent.
    pub fork_generation: u32,
}

/// A device and an inode.
type Identity = (u64, u64);

static KEPT: Mutex<Vec<(Identity, Opening, Descriptor)>> = Mutex::new(Vec::new());

/// Gives the descriptor back if it can be closed.
pub(super) fn keep_if_locked(fd: OwnedFd, opening: Opening) -> Option<OwnedFd> {
    let status = is_locked(&fd).then(|| rustix::fs::fstat(&fd).ok()).flatten();
    let mut kept = KEPT.lock();
    kept.retain(|(.., other)| is_locked(other));
    match status.filter(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile) {
        Some(status) => kept.push(((status.st_dev, status.st_ino), opening, fd.into())),
        None => return Some(fd),
    }
    None
}

pub(super) fn take(identity: Identity, opening: Opening) -> Option<Descriptor> {
    let mut kept = KEPT.lock();
    let is_alike = |it: &(_, _, _)| (it.0, it.1) == (identity, opening) && is_locked(&it.2);
    kept.iter().position(is_alike).map(|index| kept.swap_remove(index).2)
}

/// The kernel names only one lock, which may hide the host's, so anybody's counts.
pub(super) fn is_locked(file: impl AsFd) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    super::io::lock(file.as_fd(), libc::F_OFD_GETLK, &mut lock).is_ok()
        && lock.l_type != libc::F_UNLCK as i16
}
