//! Socket options and control messages, which `rustix` offers only a few of.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;

use crate::io::checked;

/// The size of a `struct cmsghdr`, and the alignment of what follows it.
const HEADER: usize = 16;
const ALIGN: usize = 8;

/// A control message that carries a descriptor, as `SCM_RIGHTS` does.
const SCM_PIDFD: i32 = 4;

/// A socket option whose value is plain data, and which needs no privilege.
#[derive(Clone, Copy)]
pub struct SocketOption {
    level: i32,
    name: i32,
    /// Setting the option counts as a use of the network, as joining a multicast group does.
    pub reaches_further: bool,
}

impl SocketOption {
    /// `None` for an option that guests may not use.
    pub fn new(level: i32, name: i32) -> Option<Self> {
        use libc::*;
        let allowed: &[i32] = match level {
            SOL_SOCKET => &[
                SO_ACCEPTCONN,
                SO_BROADCAST,
                SO_DOMAIN,
                SO_ERROR,
                SO_DONTROUTE,
                SO_PASSCRED,
                SO_PEERCRED,
                SO_PEEK_OFF,
                SO_SNDLOWAT,
                SO_TIMESTAMP,
                SO_TIMESTAMPNS,
                SO_RXQ_OVFL,
                SO_MAX_PACING_RATE,
                SO_INCOMING_CPU,
                SO_KEEPALIVE,
                SO_OOBINLINE,
                SO_PROTOCOL,
                SO_RCVBUF,
                SO_RCVLOWAT,
                SO_RCVTIMEO,
                SO_REUSEADDR,
                SO_REUSEPORT,
                SO_SNDBUF,
                SO_SNDTIMEO,
                SO_TYPE,
            ],
            IPPROTO_TCP => &[
                TCP_CORK,
                TCP_FASTOPEN,
                TCP_FASTOPEN_CONNECT,
                TCP_INQ,
                TCP_LINGER2,
                TCP_SYNCNT,
                TCP_WINDOW_CLAMP,
                TCP_DEFER_ACCEPT,
                TCP_INFO,
                TCP_KEEPCNT,
                TCP_KEEPIDLE,
                TCP_KEEPINTVL,
                TCP_MAXSEG,
                TCP_NODELAY,
                TCP_NOTSENT_LOWAT,
                TCP_QUICKACK,
                TCP_USER_TIMEOUT,
            ],
            IPPROTO_IP => &[
                IP_BIND_ADDRESS_NO_PORT,
                IP_MULTICAST_LOOP,
                IP_MULTICAST_TTL,
                IP_PKTINFO,
                IP_RECVORIGDSTADDR,
                IP_RECVTOS,
                IP_RECVTTL,
                IP_MTU,
                IP_MTU_DISCOVER,
                IP_RECVERR,
                IP_TOS,
                IP_TTL,
            ],
            IPPROTO_IPV6 => &[
                IPV6_DONTFRAG,
                IPV6_MTU_DISCOVER,
                IPV6_MULTICAST_HOPS,
                IPV6_MULTICAST_LOOP,
                IPV6_RECVHOPLIMIT,
                IPV6_RECVPKTINFO,
                IPV6_RECVTCLASS,
                IPV6_MTU,
                IPV6_RECVERR,
                IPV6_TCLASS,
                IPV6_UNICAST_HOPS,
                IPV6_V6ONLY,
            ],
            IPPROTO_UDP => &[UDP_CORK, UDP_GRO, UDP_SEGMENT],
            _ => &[],
        };
        let reaches_further = match level {
            IPPROTO_IP => [IP_ADD_MEMBERSHIP, IP_DROP_MEMBERSHIP, IP_MULTICAST_IF].contains(&name),
            IPPROTO_IPV6 => {
                [IPV6_ADD_MEMBERSHIP, IPV6_DROP_MEMBERSHIP, IPV6_MULTICAST_IF].contains(&name)
            }
            _ => false,
        };
        (reaches_further || allowed.contains(&name)).then_some(Self {
            level,
            name,
            reaches_further,
        })
    }

    pub fn get(self, socket: BorrowedFd, value: &mut [u8]) -> Result<usize> {
        let mut length = value.len().try_into().map_err(|_| Errno::INVAL)?;
        let (socket, into) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
        // SAFETY: for the options that `new` accepts, the kernel writes at most `length` bytes.
        checked(unsafe { libc::getsockopt(socket, self.level, self.name, into, &mut length) })?;
        Ok(value.len().min(length as usize))
    }

    pub fn set(self, socket: BorrowedFd, value: &[u8]) -> Result<()> {
        let length = value.len().try_into().map_err(|_| Errno::INVAL)?;
        let (socket, from) = (socket.as_raw_fd(), value.as_ptr().cast());
        // SAFETY: the options that `new` accepts hold no pointers, so only `value` is read.
        checked(unsafe { libc::setsockopt(socket, self.level, self.name, from, length) }).map(drop)
    }
}

/// The bytes that the kernel holds for a socket, with its overhead.
pub fn memory_in_use(socket: BorrowedFd) -> u64 {
    let mut figures = [0u32; 8];
    let (socket, into, mut length) = (socket.as_raw_fd(), figures.as_mut_ptr().cast(), 32);
    // SAFETY: the kernel writes at most `length` bytes. A failure leaves zeros.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, into, &mut length) };
    let [received, _, sent, _, _, queued, options, _] = figures.map(u64::from);
    received + sent.max(queued) + options
}

/// The bytes of the `struct sockaddr`.
pub fn address_bytes(address: &SocketAddrAny) -> &[u8] {
    // SAFETY: that many bytes of an address are initialised.
    unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }
}

/// One control message.
pub struct Control {
    pub level: i32,
    pub kind: i32,
    pub data: Vec<u8>,
}

impl Control {
    pub fn parse_all(mut bytes: &[u8]) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        while let Some(header) = bytes.first_chunk::<HEADER>() {
            let [length, names]: [u64; 2] = bytemuck::cast(*header);
            let (data, [level, kind]) = (bytes.get(HEADER..length as usize), bytemuck::cast(names));
            all.push(Self { level, kind, data: data.ok_or(Errno::INVAL)?.into() });
            bytes = bytes.get((length as usize).next_multiple_of(ALIGN)..).unwrap_or_default();
        }
        Ok(all)
    }

    /// The message's bytes, with their trailing padding.
    pub fn encode(&self) -> Vec<u8> {
        let header = [(HEADER + self.data.len()) as u64, bytemuck::cast([self.level, self.kind])];
        let mut bytes = [bytemuck::bytes_of(&header), &self.data].concat();
        bytes.resize(bytes.len().next_multiple_of(ALIGN), 0);
        bytes
    }

    pub fn carries_descriptors(&self) -> bool {
        (self.level, self.kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = i32> {
        self.data.as_chunks().0.iter().copied().map(i32::from_ne_bytes)
    }

    pub fn of_descriptors(numbers: &[i32]) -> Self {
        Self {
            level: libc::SOL_SOCKET,
            kind: libc::SCM_RIGHTS,
            data: bytemuck::cast_slice(numbers).into(),
        }
    }
}

#[derive(Default)]
pub struct Received {
    /// The bytes received or, with `MSG_TRUNC`, the length of the whole datagram.
    pub length: usize,
    /// A `struct sockaddr`.
    pub sender: Vec<u8>,
    pub flags: i32,
    /// The control messages, except those that carried `descriptors`.
    pub controls: Vec<Control>,
    pub descriptors: Vec<OwnedFd>,
}

/// `sendmsg`. `controls` holds messages from [`Control::encode`].
pub fn send(
    socket: BorrowedFd,
    bytes: &[u8],
    to: Option<&SocketAddrAny>,
    controls: &[u8],
    flags: i32,
) -> Result<usize> {
    let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let header = libc::msghdr {
        msg_name: to.map_or(std::ptr::null_mut(), |to| to.as_ptr().cast_mut().cast()),
        msg_namelen: to.map_or(0, SocketAddrAny::addr_len),
        msg_iov: &raw mut part,
        msg_iovlen: 1,
        msg_control: controls.as_ptr().cast_mut().cast(),
        msg_controllen: controls.len(),
        msg_flags: 0,
    };
    // SAFETY: each pointer comes with its own length, and the kernel only reads through them.
    checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &header, flags) } as i64)
}

/// `recvmsg`, with a buffer of `room` bytes for control messages.
pub fn receive(socket: BorrowedFd, into: &mut [u8], room: usize, flags: i32) -> Result<Received> {
    let (mut sender, mut controls) = (vec![0; size_of::<libc::sockaddr_storage>()], vec![0; room]);
    let mut part = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let mut header = libc::msghdr {
        msg_name: sender.as_mut_ptr().cast(),
        msg_namelen: sender.len() as u32,
        msg_iov: &raw mut part,
        msg_iovlen: 1,
        msg_control: controls.as_mut_ptr().cast(),
        msg_controllen: room,
        msg_flags: 0,
    };
    // SAFETY: each pointer comes with its own length, past which the kernel does not write.
    let length = checked(unsafe {
        libc::recvmsg(socket.as_raw_fd(), &mut header, flags | libc::MSG_CMSG_CLOEXEC)
    } as i64)?;
    sender.truncate(header.msg_namelen as usize);
    let (owning, controls): (Vec<_>, _) =
        Control::parse_all(&controls[..header.msg_controllen])?.into_iter().partition(|it| {
            it.level == libc::SOL_SOCKET && matches!(it.kind, libc::SCM_RIGHTS | SCM_PIDFD)
        });
    let mut descriptors = Vec::new();
    for control in owning {
        // SAFETY: the kernel has just opened these for us. A negative one stands for an error.
        let own = control
            .descriptors()
            .filter(|&fd| fd >= 0)
            .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        descriptors.extend(own.filter(|_| control.carries_descriptors()));
    }
    Ok(Received {
        length,
        sender,
        flags: header.msg_flags & !libc::MSG_CMSG_CLOEXEC,
        controls,
        descriptors,
    })
}
