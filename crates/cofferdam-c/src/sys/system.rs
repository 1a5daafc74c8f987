//! What we need of the host's C library.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, mem, ptr};

use crate::status::{Result, invalid};

pub fn duplicate(fd: c_int) -> Result<OwnedFd> {
    // SAFETY: `fcntl` takes any number. The copy is at least 3, so it is no standard stream.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(invalid(format!("cannot use descriptor {fd}: {}", io::Error::last_os_error()))),
        // SAFETY: the new descriptor is ours alone.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Keeps `dlclose` from unloading the shared object at `address`, and another taking its place.
pub fn keep_loaded(address: usize) {
    // SAFETY: `dladdr` takes any address, and gives a name that lasts while the object does.
    // Nothing new is loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(ptr::without_provenance(address), &mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            // The executable is not found by its name, and that is no error of the host's.
            libc::dlerror();
        }
    }
}
