//! The errors that every engine gives when the host runs short of something.

use std::io;

use cofferdam_os::locked;

use crate::memory::{Headroom, cannot_lock};
use crate::{Error, ErrorKind, Result};

/// Fails if `action` would eat into the mappings that are left for the host.
pub fn check_headroom(action: &str) -> Result<()> {
    match Headroom::now() {
        Headroom::Gone => Err(no_room(action, io::ErrorKind::OutOfMemory)),
        _ => Ok(()),
    }
}

/// A system error, or the advice for a private domain whose memory could not be locked.
pub fn system_or_lock(action: &str, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let is_lock = cause.raw_os_error() == Some(locked::CANNOT_LOCK.raw_os_error());
    if is_lock { cannot_lock() } else { Error::system(action, cause) }
}

/// Names the limits that a process with many domains, or a tight `ulimit`, runs into.
pub fn no_room(action: &str, cause: impl Into<io::Error>) -> Error {
    let advice = "Each domain reserves 8 GiB and each image 33 GiB, without using them: lift \
                  `ulimit -v`, raise vm.max_map_count, or drop some domains";
    out_of_mappings(action, cause.into(), advice)
}

/// A system error, with `advice` if the cause is a lack of address space or mappings.
pub fn out_of_mappings(action: &str, cause: io::Error, advice: &str) -> Error {
    if cause.kind() != io::ErrorKind::OutOfMemory {
        return Error::system(action, cause);
    }
    let message = format!("cannot {action}: out of address space or mappings. {advice}");
    Error::new(ErrorKind::System, message)
}
