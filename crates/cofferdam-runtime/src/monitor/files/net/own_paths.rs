//! Unix sockets in the scratch directory, by which a domain's processes find each other.
//!
//! Nobody else can reach that directory, so these need no grant. The kernel is given a name that
//! starts at a handle and cannot lead elsewhere, and the guest is shown the one that it chose.

use std::sync::{Arc, Weak};

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::socket::address_bytes;
use rustix::fs::{AtFlags, FileType};
use rustix::io::Errno;
use rustix::net::{SocketAddrAny, SocketAddrUnix};

use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::Host;
use crate::monitor::files::paths::beneath::{identity, magic_link};
use crate::monitor::files::paths::scratch::fresh_name;
use crate::monitor::files::paths::walk::Dentry;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::Reply;

/// How many closed sockets' names are remembered, for the connections that outlive them.
const MAX_CLOSED: usize = 1024;

#[derive(Default)]
pub struct OwnPaths(Vec<Bound>);

struct Bound {
    socket: Weak<Descriptor>,
    /// No other file can have this while the socket is open.
    file: (u64, u64),
    kernels_address: SocketAddrAny,
    guests_address: SocketAddrAny,
}

impl OwnPaths {
    pub fn has_socket(&self, socket: &Host) -> bool {
        self.0.iter().any(|it| it.socket.as_ptr() == Arc::as_ptr(&socket.fd))
    }

    /// The place alone would not show this, since a daemon's socket can be moved there.
    pub fn has_file(&self, file: (u64, u64)) -> bool {
        self.0.iter().any(|it| it.file == file && it.socket.strong_count() > 0)
    }

    /// A `struct sockaddr` from the kernel, as the guest knows it.
    pub fn shown<'a>(&'a self, address: &'a [u8]) -> &'a [u8] {
        let bound = self.0.iter().find(|it| address_bytes(&it.kernels_address) == address);
        bound.map_or(address, |it| address_bytes(&it.guests_address))
    }

    fn add(&mut self, bound: Bound) {
        let closed = (0..self.0.len()).filter(|&index| self.0[index].socket.strong_count() == 0);
        if let Some(oldest) = closed.rev().nth(MAX_CLOSED) {
            self.0.remove(oldest);
        }
        self.0.push(bound);
    }
}

impl<M: GuestMemory> Request<'_, M> {
    /// `text` is the path by which the guest has reached `dentry`.
    pub(super) fn bind_in_scratch(&mut self, socket: &Host, dentry: &Dentry, text: &[u8]) -> Reply {
        if dentry.found.is_some() {
            return Err(Errno::ADDRINUSE.into());
        }
        if dentry.trailing_slash {
            return Err(Errno::NOENT.into());
        }
        let (parent, guests_address) = (&dentry.parent, SocketAddrUnix::new(text)?.into());
        let link = magic_link(&self.files.grants.host_root, parent)
            .map_err(|errno| self.unsupported("a call that needs the host to have /proc", errno))?;
        // The guest's own name may be too long after the handle's, and would not be unique.
        let name = fresh_name()?;
        let kernels_address = SocketAddrUnix::new(link.join(&name))?.into();
        rustix::net::bind(&socket.fd, &kernels_address)?;
        let file = identity(&rustix::fs::statat(parent, &name, AtFlags::SYMLINK_NOFOLLOW)?);
        rustix::fs::renameat(parent, &name, parent, &dentry.name).inspect_err(|_| {
            let _ = rustix::fs::unlinkat(parent, &name, AtFlags::empty());
        })?;
        let socket = Arc::downgrade(&socket.fd);
        self.files.own_paths.add(Bound { socket, file, kernels_address, guests_address });
        self.settle_entry(dentry, FileType::Socket, self.new_mode(parent, 0o777))
    }
}
