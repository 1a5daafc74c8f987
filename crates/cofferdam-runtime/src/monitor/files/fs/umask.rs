//! The modes of new files.
//!
//! The kernel applies the host's umask, or else the directory's default ACL. So there is work to do
//! only once the guest has set a mask of its own.

use std::os::fd::OwnedFd;

use rustix::fs::Mode;
use rustix::io::Errno;

use crate::monitor::files::Files;
use crate::monitor::files::paths::beneath;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::Reply;

pub const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
pub const PERMISSIONS: u32 = 0o1777;

/// A mask that the guest has set, and what its host's was at the time.
#[derive(Clone, Copy)]
pub struct OwnMask {
    mask: u32,
    instead_of: u32,
}

/// The mode to make a file with.
#[derive(Clone, Copy)]
pub struct NewMode {
    pub mode: Mode,
    /// The host's umask must not take anything more away.
    is_exact: bool,
}

impl Files {
    /// The mask that the guest or its host set last, as if they were one process.
    pub(in crate::monitor::files) fn umask(&self) -> u32 {
        self.own_umask().unwrap_or_else(hosts_umask)
    }

    fn own_umask(&self) -> Option<u32> {
        self.state.umask.filter(|own| own.instead_of == hosts_umask()).map(|own| own.mask)
    }
}

impl<M> Request<'_, M> {
    pub fn set_umask(&mut self, mask: u32) -> Reply {
        let (before, mask, instead_of) = (self.files.umask(), mask & 0o777, hosts_umask());
        self.files.state_mut().umask = (mask != instead_of).then_some(OwnMask { mask, instead_of });
        Ok(before.into())
    }

    pub fn new_mode(&self, directory: &OwnedFd, requested: u32) -> NewMode {
        let has_default_acl = || {
            let path = beneath::magic_link(&self.files.grants.host_root, directory);
            path.and_then(|path| {
                rustix::fs::getxattr(path, c"system.posix_acl_default", &mut [0; 0])
            })
            .is_ok()
        };
        let own = self.files.own_umask().filter(|_| !has_default_acl());
        let mode = Mode::from_raw_mode(requested & PERMISSIONS & !own.unwrap_or(0));
        NewMode { mode, is_exact: own.is_some() }
    }

    /// Gives a new file back what the host's umask took from its mode, which is now `actual`.
    pub fn settle_mode(&self, file: &OwnedFd, actual: u32, wanted: NewMode) {
        if wanted.is_exact && actual & PERMISSIONS != wanted.mode.bits() {
            let mode = wanted.mode | Mode::from_raw_mode(actual & libc::S_ISGID);
            // Some file systems have no modes, and the file is there all the same.
            let _ = beneath::change_mode(&self.files.grants.host_root, file, mode);
        }
    }

    /// Refuses set-id bits: such a file would run with the host's privileges.
    pub fn check_not_set_id(&mut self, mode: u32) -> Result<(), Errno> {
        match mode & SET_ID {
            0 => Ok(()),
            _ => Err(self.unsupported("making a file set-user-id or set-group-id", Errno::PERM)),
        }
    }
}

/// The `umask` call cannot read the mask without changing it under the host's other threads.
fn hosts_umask() -> u32 {
    let listed = || {
        let status = std::fs::read("/proc/thread-self/status").ok()?;
        let status = String::from_utf8_lossy(&status);
        let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"))?;
        u32::from_str_radix(digits.trim(), 8).ok()
    };
    // If neither way is open, the strictest of the usual masks does the least harm.
    listed().or_else(cofferdam_os::io::umask_of_a_copy).unwrap_or(0o077)
}
