//! Making, connecting and configuring sockets.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::io::socket::{SocketOption, address_bytes};
use cofferdam_os::io::terminal::unsent_bytes;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::addresses::{Address, AddressOut};
use super::nscd;
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Description, Host, Kind, Object};
use crate::monitor::files::descriptors::fcntl::status_flags;
use crate::monitor::files::io::buffers::Buffers;
use crate::monitor::files::io::transfer::check_ready;
use crate::monitor::files::request::{Request, again_soon, only};
use crate::monitor::syscall::{Reply, Stall, Wait};
use crate::monitor::time::clocks::has_passed;

const GUEST_FLAGS: i32 = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
const HOST_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_OPTION: usize = 512;
const LINGER: (i32, i32) = (libc::SOL_SOCKET, libc::SO_LINGER);

impl<M: GuestMemory> Request<'_, M> {
    /// A Unix socket reaches nothing until it is given an address.
    pub fn make_socket(&mut self, family: i32, flags: i32, protocol: i32) -> Reply {
        let (socket_type, kind) = self.type_of_socket(family, flags, protocol)?;
        if family != libc::AF_UNIX {
            self.check_network()?;
        }
        let family = AddressFamily::from_raw(family as u16);
        let socket = rustix::net::socket_with(family, socket_type, HOST_FLAGS, None)?;
        self.install(described(socket, kind, flags), flags)
    }

    pub fn make_socket_pair(&mut self, family: i32, flags: i32, protocol: i32, into: u64) -> Reply {
        let (socket_type, kind) = self.type_of_socket(family, flags, protocol)?;
        let ends = rustix::net::socketpair(
            AddressFamily::from_raw(family as u16),
            socket_type,
            HOST_FLAGS,
            None,
        )?;
        self.install_pair(
            <[OwnedFd; 2]>::from(ends).map(|end| described(end, kind, flags)),
            flags,
            into,
        )
    }

    fn type_of_socket(
        &mut self,
        family: i32,
        flags: i32,
        protocol: i32,
    ) -> Result<(SocketType, Kind), Errno> {
        use libc::{AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM};
        match (family, flags & !GUEST_FLAGS, protocol) {
            (AF_UNIX, SOCK_STREAM, 0)
            | (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                Ok((SocketType::STREAM, Kind::StreamSocket))
            }
            (AF_UNIX, SOCK_DGRAM, 0) | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
                Ok((SocketType::DGRAM, Kind::MessageSocket))
            }
            (AF_UNIX, libc::SOCK_SEQPACKET, 0) => Ok((SocketType::SEQPACKET, Kind::MessageSocket)),
            _ => Err(self.unsupported("a socket other than TCP, UDP or Unix", Errno::ACCESS)),
        }
    }

    pub fn bind(&mut self, fd: i32, address: u64, length: u32) -> Reply {
        let (socket, address) = (self.socket(fd)?, self.read_address(address, length)?);
        self.bind_to(&socket, address)
    }

    pub fn listen(&mut self, fd: i32, backlog: i32) -> Reply {
        let socket = self.socket(fd)?;
        // Listening binds a socket that has no address yet.
        if !sockopt::socket_acceptconn(&socket.fd)? && !self.files.own_paths.has_socket(&socket) {
            self.check_network()?;
        }
        rustix::net::listen(&socket.fd, backlog)?;
        Ok(0)
    }

    /// Connecting again is how a waiting call learns the outcome.
    pub fn connect(&mut self, fd: i32, address: u64, length: u32) -> Reply {
        let (socket, open) = (self.socket(fd)?, self.table().get(fd)?.clone());
        let destination = match self.read_address(address, length)? {
            Address::Unspecified => {
                self.check_network()?;
                return Ok(rustix::net::connect_unspec(&socket.fd).map(|()| 0)?);
            }
            Address::Path(path) if path == nscd::SOCKET.as_bytes() && socket.is_made() => {
                if self.files.grants.hides(Path::new("/etc/passwd")) {
                    return Err(Errno::NOENT.into());
                }
                self.table_mut().get_mut(fd)?.object =
                    Object::Host(Host { kind: Kind::NameService, ..socket });
                return Ok(0);
            }
            address => self.destination(address)?,
        };
        let is_datagram = sockopt::socket_type(&socket.fd)? == SocketType::DGRAM;
        if !is_datagram && !rustix::fs::fcntl_getfl(&socket.fd)?.contains(OFlags::NONBLOCK) {
            Err(self.unsupported("connecting a given socket that blocks", Errno::ACCESS))?;
        }
        match rustix::net::connect(&socket.fd, &destination.address) {
            Ok(()) => Ok(0),
            Err(errno @ (Errno::INPROGRESS | Errno::ALREADY)) => {
                Err(self.stall(&open, PollFlags::OUT, errno))
            }
            // A Unix listener's queue is full.
            Err(Errno::AGAIN) if open.blocks() => Err(again_soon()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Takes a whole request, and leaves the guest a socket with the answer in it.
    pub fn ask_name_service(&mut self, fd: i32, buffers: &Buffers) -> Reply {
        let mut request = vec![0; nscd::MAX_REQUEST.min(buffers.len() as usize)];
        buffers.gather(self.memory, 0, &mut request)?;
        let (daemon, client) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, HOST_FLAGS, None)?;
        rustix::io::write(daemon, &nscd::answer(&request))?;
        self.table_mut().get_mut(fd)?.object = described(client, Kind::StreamSocket, 0).object;
        Ok(buffers.len())
    }

    pub fn accept(&mut self, fd: i32, peer: AddressOut, flags: i32) -> Reply {
        only(flags, GUEST_FLAGS)?;
        let (listener, open) = (self.socket(fd)?, self.table().get(fd)?.clone());
        if !sockopt::socket_acceptconn(&listener.fd)? {
            return Err(Errno::INVAL.into());
        }
        self.free_number(0)?;
        let (socket, address) = check_ready(&listener, PollFlags::IN)
            .and_then(|()| rustix::net::acceptfrom_with(&listener.fd, HOST_FLAGS))
            .map_err(|errno| self.stall(&open, PollFlags::IN, errno))?;
        self.write_address(address.as_ref().map_or(&[], address_bytes), peer)?;
        self.install(
            Description {
                linger: open.linger,
                low_water: open.low_water,
                ..described(socket, listener.kind, flags)
            },
            flags,
        )
    }

    pub fn shut_down(&mut self, fd: i32, how: i32) -> Reply {
        let socket = self.socket(fd)?;
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Errno::INVAL.into()),
        };
        rustix::net::shutdown(&socket.fd, how)?;
        Ok(0)
    }

    pub fn own_address(&mut self, fd: i32, out: AddressOut) -> Reply {
        self.write_address(address_bytes(&rustix::net::getsockname(&self.socket(fd)?.fd)?), out)
    }

    pub fn peer_address(&mut self, fd: i32, out: AddressOut) -> Reply {
        let address = rustix::net::getpeername(&self.socket(fd)?.fd)?;
        self.write_address(address.as_ref().map_or(&[], address_bytes), out)
    }

    pub fn get_option(&mut self, fd: i32, name: (i32, i32), into: u64, length_at: u64) -> Reply {
        let (socket, mut value) = (self.socket(fd)?, [0; MAX_OPTION]);
        let space = usize::try_from(self.memory.read_value::<i32>(length_at)?);
        let space = space.map_err(|_| Errno::INVAL)?.min(MAX_OPTION);
        let length = if name == LINGER {
            let seconds = self.table().get(fd)?.linger;
            let is_on = seconds > 0 || sockopt::socket_linger(&socket.fd)?.is_some();
            value[..8].copy_from_slice(bytemuck::bytes_of(&[is_on.into(), seconds]));
            space.min(8)
        } else {
            self.option(name)?.get(socket.fd.as_fd(), &mut value[..space])?
        };
        self.memory.write(into, &value[..length])?;
        self.memory.write_value(length_at, &(length as u32))?;
        Ok(0)
    }

    pub fn set_option(&mut self, fd: i32, name: (i32, i32), from: u64, length: u32) -> Reply {
        let (socket, mut space) = (self.socket(fd)?, [0; MAX_OPTION]);
        let value = space.get_mut(..length as usize).ok_or(Errno::INVAL)?;
        self.memory.read(from, value)?;
        if name == LINGER {
            // The monitor does the waiting, since the kernel's would hold the host up.
            let [is_on, seconds]: [u32; 2] =
                bytemuck::cast(*value.first_chunk::<8>().ok_or(Errno::INVAL)?);
            sockopt::set_socket_linger(
                &socket.fd,
                (is_on != 0 && seconds == 0).then_some(Duration::ZERO),
            )?;
            self.table_mut().get_mut(fd)?.linger = if is_on == 0 { 0 } else { seconds };
            return Ok(0);
        }
        let option = self.option(name)?;
        if option.reaches_further {
            self.check_network()?;
        }
        option.set(socket.fd.as_fd(), value)?;
        if name == (libc::SOL_SOCKET, libc::SO_RCVLOWAT) {
            let bytes = value.first_chunk().copied().map_or(0, u32::from_ne_bytes);
            self.table_mut().get_mut(fd)?.low_water = bytes;
        }
        Ok(0)
    }

    /// Holds up the closing of a socket with `SO_LINGER` while it has data to send.
    pub fn linger(&mut self, fd: i32) -> Result<(), Stall> {
        let open = self.table().get(fd)?;
        let Some(socket) = open.host().filter(|_| open.linger > 0).map(|host| Arc::clone(&host.fd))
        else {
            return Ok(());
        };
        let until = self.call.after(Duration::from_secs(self.table().get(fd)?.linger.into()));
        let is_done = has_passed(until)
            || sockopt::socket_domain(&socket)? == AddressFamily::UNIX
            || unsent_bytes(socket.as_fd()).unwrap_or(0) == 0
            || self.group.interrupting_signal(self.group.threads.running(), None).is_some();
        if is_done { Ok(()) } else { Err(Wait::a_little().into()) }
    }

    fn option(&mut self, (level, name): (i32, i32)) -> Result<SocketOption, Errno> {
        SocketOption::new(level, name).ok_or_else(|| {
            self.unsupported(format!("socket option {name} of level {level}"), Errno::NOPROTOOPT)
        })
    }

    pub fn socket(&self, fd: i32) -> Result<Host, Errno> {
        let host = self.table().usable(fd)?.host();
        host.filter(|host| host.is_socket()).cloned().ok_or(Errno::NOTSOCK)
    }
}

fn described(socket: OwnedFd, kind: Kind, flags: i32) -> Description {
    Description::made(socket, kind, status_flags(OFlags::RDWR, flags))
}
