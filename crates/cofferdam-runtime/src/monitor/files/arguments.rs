//! The types in which the table of system calls passes a file call's arguments to its handler.

use rustix::io::Errno;

pub use super::events::poll::{Mask, Timeout};
pub use super::fs::attributes::TimeFormat;
pub use super::io::buffers::Buffers;
pub use super::net::addresses::AddressOut;
pub use super::net::ancillary::Controls;
use super::request::only;

/// The flags of `statx` that change nothing here.
pub const STAT_HINTS: i32 = libc::AT_NO_AUTOMOUNT | libc::AT_STATX_SYNC_TYPE;

/// A path argument: the directory that it is relative to, and the address of its text.
#[derive(Clone, Copy)]
pub struct At(pub i32, pub u64);

/// The file that a call is about.
#[derive(Clone, Copy)]
pub enum Subject {
    Descriptor(i32),
    /// With the call's `AT_` flags.
    Path(At, i32),
}

/// A path that is relative to the working directory.
pub fn here(path: u64) -> At {
    At(libc::AT_FDCWD, path)
}

pub fn at(directory: u64, path: u64) -> At {
    At(directory as i32, path)
}

pub fn followed(path: u64) -> Subject {
    Subject::Path(here(path), 0)
}

pub fn unfollowed(path: u64) -> Subject {
    Subject::Path(here(path), libc::AT_SYMLINK_NOFOLLOW)
}

/// The subject of a call that takes the usual `AT_` flags, and `others` that change nothing here.
pub fn flagged(directory: u64, path: u64, flags: u64, others: i32) -> Result<Subject, Errno> {
    let flags = only(flags as i32, libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH | others)?;
    Ok(Subject::Path(at(directory, path), flags))
}

/// The subject of a call for which a null path means the descriptor itself.
pub fn path_or_descriptor(fd: u64, path: u64, flags: u64) -> Result<Subject, Errno> {
    if path == 0 { Ok(Subject::Descriptor(fd as i32)) } else { flagged(fd, path, flags, 0) }
}
