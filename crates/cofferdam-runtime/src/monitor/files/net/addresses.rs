//! Sockets' addresses, and which of them the guest may reach.

use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::{SocketAddrAny, SocketAddrUnix};

use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::Host;
use crate::monitor::files::paths::beneath::is_still_root;
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::paths::walk::{Last, Target};
use crate::monitor::files::request::{Intent, Request};
use crate::monitor::syscall::{Reply, Stall};

/// An output argument: the address of a buffer for a socket address, and that of its length.
#[derive(Clone, Copy)]
pub struct AddressOut(pub u64, pub u64);

pub enum Address {
    Unspecified,
    Internet(SocketAddr),
    Path(Vec<u8>),
    /// A name in the abstract namespace, which has no files, and so no permissions.
    Abstract(Vec<u8>),
}

/// An address for the kernel, with the handle that must stay open while the address is used.
pub struct Destination {
    pub address: SocketAddrAny,
    _socket_file: Option<Host>,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn check_network(&mut self) -> Result<(), Errno> {
        if !self.files.grants.network {
            self.record.miss_grant(Refusal::Network);
            return Err(Errno::ACCESS);
        }
        self.files.grants.recorder.iter().for_each(crate::Recorder::note_network);
        Ok(())
    }

    pub fn read_address(&self, address: u64, length: u32) -> Result<Address, Stall> {
        let mut space = [0; size_of::<libc::sockaddr_storage>()];
        let bytes = space.get_mut(..length as usize).ok_or(Errno::INVAL)?;
        self.memory.read(address, bytes)?;
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        Ok(match (u16::from_ne_bytes(*family).into(), rest) {
            (libc::AF_UNSPEC, _) => Address::Unspecified,
            (libc::AF_UNIX, [0, name @ ..]) => Address::Abstract(name.into()),
            (libc::AF_UNIX, path) => {
                Address::Path(path.split(|&byte| byte == 0).next().unwrap_or_default().into())
            }
            (libc::AF_INET, &[high, low, a, b, c, d, ..]) if length >= 16 => Address::Internet(
                SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([high, low])).into(),
            ),
            (libc::AF_INET6, &[high, low, ref rest @ ..]) if length >= 28 => {
                let [flow, ip @ .., scope]: [u32; 6] = bytemuck::pod_read_unaligned(&rest[..24]);
                let (ip, port) =
                    (bytemuck::cast::<_, [u8; 16]>(ip), u16::from_be_bytes([high, low]));
                Address::Internet(
                    SocketAddrV6::new(ip.into(), port, u32::from_be(flow), scope).into(),
                )
            }
            (libc::AF_INET | libc::AF_INET6, _) => return Err(Errno::INVAL.into()),
            _ => return Err(Errno::AFNOSUPPORT.into()),
        })
    }

    /// Checks an address that the guest would connect or send to.
    pub fn destination(&mut self, address: Address) -> Result<Destination, Errno> {
        let Address::Path(text) = address else {
            return Ok(Destination { address: self.on_the_network(address)?, _socket_file: None });
        };
        let Target::Dentry(dentry) =
            self.resolve_text(libc::AT_FDCWD, &text, Last::Follow, Intent::Write)?
        else {
            return Err(Errno::CONNREFUSED);
        };
        if dentry.file_type().ok_or(Errno::NOENT)? != FileType::Socket {
            return Err(Errno::CONNREFUSED);
        }
        // A daemon is far more than a grant of its directory meant to give.
        let grants = &self.files.grants;
        let is_allowed = grants.names_file(&dentry.path, Reach::Write)
            || (grants.network && dentry.reach.allows_writing())
            || dentry.found.as_ref().is_some_and(|it| self.files.own_paths.has_file(it.identity));
        if !is_allowed && dentry.reach == Reach::Scratch {
            // The guest's own socket has been closed, and no grant could name this path.
            return Err(Errno::CONNREFUSED);
        }
        if !is_allowed {
            self.report(Refusal::Write, &dentry.path);
            return Err(Errno::ACCESS);
        }
        let file = dentry.into_handle()?;
        let address = SocketAddrUnix::new(self.path_for_kernel(&file)?)?.into();
        Ok(Destination { address, _socket_file: Some(file) })
    }

    /// Gives a socket its own address, if the guest may have that one.
    pub fn bind_to(&mut self, socket: &Host, address: Address) -> Reply {
        let address = match address {
            Address::Path(text) if text.is_empty() => {
                self.check_network().and(Ok(SocketAddrUnix::new_unnamed().into()))
            }
            Address::Path(text) => {
                match self.resolve_text(libc::AT_FDCWD, &text, Last::Entry, Intent::MakeEntry)? {
                    Target::Dentry(dentry) if dentry.reach == Reach::Scratch => {
                        return self.bind_in_scratch(socket, &dentry, &text);
                    }
                    target => self.public_path(target),
                }
            }
            address => self.on_the_network(address),
        };
        Ok(rustix::net::bind(&socket.fd, &address?).map(|()| 0)?)
    }

    fn public_path(&mut self, target: Target) -> Result<SocketAddrAny, Errno> {
        // The kernel follows this path by itself, which is safe only where every file is granted.
        self.check_network()?;
        match target {
            Target::Dentry(dentry)
                if dentry.reach == Reach::Write && is_still_root(&self.files.grants.host_root) =>
            {
                self.note_change_of_entry(&dentry);
                Ok(SocketAddrUnix::new(dentry.path.as_os_str().as_bytes())?.into())
            }
            _ => Err(self.unsupported("a Unix socket at that path", Errno::ACCESS)),
        }
    }

    fn on_the_network(&mut self, address: Address) -> Result<SocketAddrAny, Errno> {
        self.check_network()?;
        match address {
            Address::Internet(address) => Ok(address.into()),
            Address::Abstract(name) => Ok(SocketAddrUnix::new_abstract_name(&name)?.into()),
            Address::Unspecified | Address::Path(_) => Err(Errno::AFNOSUPPORT),
        }
    }

    /// `bytes` is a `struct sockaddr`.
    pub fn write_address(
        &mut self,
        bytes: &[u8],
        AddressOut(into, length_at): AddressOut,
    ) -> Reply {
        if into == 0 {
            return Ok(0);
        }
        let bytes = self.files.own_paths.shown(bytes);
        let space = usize::try_from(self.memory.read_value::<i32>(length_at)?);
        self.memory.write(into, &bytes[..space.map_err(|_| Errno::INVAL)?.min(bytes.len())])?;
        self.memory.write_value(length_at, &(bytes.len() as u32))?;
        Ok(0)
    }
}
