//! The other ends of the pseudo-terminals that a guest has made. Those need no grant of their own.

use std::os::fd::AsFd;
use std::path::Path;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::terminal::open_peer;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::description::{Description, Host, Kind, Name, Object, Origin};
use crate::memory::GuestMemory;
use crate::monitor::files::paths::beneath::identity;
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::paths::walk::Dentry;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::Reply;

const DIRECTORY: &str = "/dev/pts";

/// A device that the guest has opened itself, with the right to set it up.
fn own_device(open: &Description) -> Option<&Host> {
    let is_own = |host: &&Host| host.name().is_some_and(|name| name.reach.allows_writing());
    open.host().filter(|host| host.kind == Kind::Other && open.writable()).filter(is_own)
}

impl<M: GuestMemory> Request<'_, M> {
    /// `TIOCGPTPEER`.
    pub(super) fn open_other_end(&mut self, master: &Description, raw_flags: i32) -> Reply {
        let Some(master) = own_device(master) else {
            return Err(self.unsupported("the other end of a given terminal", Errno::NOTTY).into());
        };
        self.free_number(0)?;
        let flags = OFlags::from_bits_retain(raw_flags as u32);
        let fd = open_peer(master.fd.as_fd(), flags & OFlags::RWMODE)?;
        let number = rustix::fs::minor(rustix::fs::fstat(&fd)?.st_rdev);
        let path = Path::new(DIRECTORY).join(number.to_string()).into();
        let origin = Origin::Named(Name { path, reach: Reach::Write });
        let object = Object::Host(Host { fd: Descriptor::shared(fd), kind: Kind::Other, origin });
        self.install(
            Description::new(object, flags & (OFlags::RWMODE | OFlags::NONBLOCK)),
            raw_flags,
        )
    }

    /// True if the entry is the other end of a pseudo-terminal that some process of the guest's has.
    pub fn is_other_end(&self, dentry: &Dentry) -> bool {
        let found = dentry.found.as_ref().filter(|it| it.file_type() == FileType::CharacterDevice);
        let Some(found) = found.filter(|_| dentry.path.starts_with(DIRECTORY)) else {
            return false;
        };
        let masters = self.table().descriptions().filter_map(|(_, open)| own_device(open));
        let mut ends = masters.flat_map(|master| open_peer(master.fd.as_fd(), OFlags::PATH));
        dentry.reach != Reach::Hidden
            && ends
                .any(|end| rustix::fs::fstat(end).is_ok_and(|it| identity(&it) == found.identity))
    }
}
