//! Sending and receiving on sockets.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use cofferdam_os::io::socket::{self, Received};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, sockopt};

use super::addresses::{Address, AddressOut, Destination};
use super::ancillary::{Controls, MAX_CONTROL};
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Description, Host, Kind};
use crate::monitor::files::io::buffers::Buffers;
use crate::monitor::files::io::transfer::{Progress, check_ready};
use crate::monitor::files::request::Request;
use crate::monitor::syscall::{Reply, Stall, Wait, read_timespec};
use crate::monitor::time::clocks::has_passed;

/// The flags that the kernel gets too. The monitor applies those that decide whether to wait.
const SEND_FLAGS: i32 =
    libc::MSG_OOB | libc::MSG_MORE | libc::MSG_EOR | libc::MSG_CONFIRM | libc::MSG_DONTROUTE;
const RECEIVE_FLAGS: i32 = libc::MSG_OOB | libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_ERRQUEUE;

/// Linux's limit on one call.
const MAX_MESSAGES: u32 = 1024;

/// `struct msghdr`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    name: u64,
    name_length: u32,
    padding: u32,
    parts: u64,
    part_count: u64,
    control: u64,
    control_length: u64,
    flags: u64,
}

/// A `struct mmsghdr` is a header and a length.
const BATCH_STRIDE: u64 = size_of::<Header>() as u64 + 8;

/// What goes with the bytes of a message.
#[derive(Default)]
pub struct Outgoing {
    flags: i32,
    to: Option<Destination>,
    controls: Controls,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn send_to(
        &mut self,
        fd: i32,
        buffers: &Buffers,
        flags: i32,
        to: (u64, u32),
        controls: Controls,
    ) -> Reply {
        let socket = self.socket(fd)?;
        if flags & libc::MSG_FASTOPEN != 0 {
            return Err(self.unsupported("connecting with MSG_FASTOPEN", Errno::OPNOTSUPP).into());
        }
        let to =
            match (to.0 != 0 && to.1 != 0).then(|| self.read_address(to.0, to.1)).transpose()? {
                None | Some(Address::Unspecified) => None,
                Some(Address::Internet(address)) if peer_of(&socket) == Some(address) => None,
                Some(address) => Some(self.destination(address)?),
            };
        match self.send(
            fd,
            &self.for_one_call(fd, flags)?,
            buffers,
            Outgoing { flags, to, controls },
        ) {
            Err(Stall::BrokenPipe) if flags & libc::MSG_NOSIGNAL != 0 => Err(Errno::PIPE.into()),
            reply => reply,
        }
    }

    pub fn send_message(&mut self, fd: i32, address: u64, flags: i32) -> Reply {
        let (socket, header) = (self.socket(fd)?, self.memory.read_value::<Header>(address)?);
        let buffers = Buffers::vectored(self.memory, header.parts, header.part_count)?;
        // Control messages go with the first bytes.
        let length = if self.call.transferred == 0 { header.control_length } else { 0 };
        let controls = self.read_controls(&socket, header.control, length)?;
        self.send_to(fd, &buffers, flags, (header.name, header.name_length), controls)
    }

    pub fn send_messages(&mut self, fd: i32, address: u64, count: u32, flags: i32) -> Reply {
        self.batch(address, count, |request, header| request.send_message(fd, header, flags))
    }

    pub fn send(
        &mut self,
        fd: i32,
        open: &Description,
        buffers: &Buffers,
        mut with: Outgoing,
    ) -> Reply {
        let socket = open.host().ok_or(Errno::NOTSOCK)?;
        if socket.kind == Kind::NameService {
            return self.ask_name_service(fd, buffers);
        }
        let flags = with.flags & SEND_FLAGS | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        self.drain(open, buffers, |request, bytes| {
            request.hold_for(socket, bytes.len() as u64)?;
            let to = with.to.as_ref().map(|to| &to.address);
            let count = socket::send(socket.fd.as_fd(), bytes, to, &with.controls.bytes, flags)
                .map_err(|errno| request.stall(open, PollFlags::OUT, errno))?;
            request.files.in_flight.extend(std::mem::take(&mut with.controls).returning);
            if open.is_stderr {
                request.record.append_stderr(&bytes[..count]);
            }
            Ok(count)
        })
    }

    pub fn receive_from(&mut self, fd: i32, into: &Buffers, flags: i32, out: AddressOut) -> Reply {
        self.socket(fd)?;
        let received = self.receive(&self.for_one_call(fd, flags)?, into, flags, 0)?;
        self.write_address(&received.sender, out)?;
        Ok(received.length as u64)
    }

    pub fn receive_message(&mut self, fd: i32, address: u64, flags: i32) -> Reply {
        self.socket(fd)?;
        let header: Header = self.memory.read_value(address)?;
        let buffers = Buffers::vectored(self.memory, header.parts, header.part_count)?;
        let room = if header.control == 0 { 0 } else { header.control_length.min(MAX_CONTROL) };
        self.memory.check_writable(header.control, room)?;
        let mut received =
            self.receive(&self.for_one_call(fd, flags)?, &buffers, flags, room as usize)?;

        let field = |offset: usize| address.wrapping_add(offset as u64);
        let used = self.write_controls(&mut received, header.control, room, flags)?;
        self.write_address(
            &received.sender,
            AddressOut(header.name, field(offset_of!(Header, name_length))),
        )?;
        self.memory.write_value(field(offset_of!(Header, control_length)), &used)?;
        self.memory.write_value(field(offset_of!(Header, flags)), &received.flags)?;
        Ok(received.length as u64)
    }

    /// As under Linux, the timeout is looked at only between messages.
    pub fn receive_messages(
        &mut self,
        fd: i32,
        address: u64,
        count: u32,
        flags: i32,
        timeout: u64,
    ) -> Reply {
        let timeout = (timeout != 0).then(|| read_timespec(self.memory, timeout)).transpose()?;
        let until = timeout.and_then(|timeout| self.call.after(timeout));
        self.batch(address, count, |request, header| {
            let has_enough = flags & libc::MSG_WAITFORONE != 0 || has_passed(until);
            let waiting =
                if request.call.messages > 0 && has_enough { libc::MSG_DONTWAIT } else { 0 };
            request.receive_message(fd, header, flags | waiting)
        })
    }

    fn batch(
        &mut self,
        address: u64,
        count: u32,
        mut one: impl FnMut(&mut Self, u64) -> Reply,
    ) -> Reply {
        while self.call.messages < count.min(MAX_MESSAGES) {
            let header = address.wrapping_add(u64::from(self.call.messages) * BATCH_STRIDE);
            match one(self, header) {
                Ok(length) => self
                    .memory
                    .write_value(header + size_of::<Header>() as u64, &(length as u32))?,
                Err(Stall::Failed(_) | Stall::BrokenPipe) if self.call.messages > 0 => break,
                Err(stall) => return Err(stall),
            }
            (self.call.messages, self.call.transferred) = (self.call.messages + 1, 0);
        }
        Ok(self.call.messages.into())
    }

    /// `room` is the space for control messages, in bytes.
    pub fn receive(
        &mut self,
        open: &Description,
        buffers: &Buffers,
        flags: i32,
        room: usize,
    ) -> Result<Received, Stall> {
        let socket = open.host().ok_or(Errno::NOTSOCK)?;
        let has = |flag| flags & flag != 0;
        let wants_all =
            socket.kind == Kind::StreamSocket && has(libc::MSG_WAITALL) && !has(libc::MSG_OOB);
        let mut last = Received::default();
        let length = self.pump(open, buffers, |request, done, chunk| {
            buffers.check_writable(request.memory, done, chunk.len())?;
            last = socket::receive(
                socket.fd.as_fd(),
                chunk,
                room,
                flags & RECEIVE_FLAGS | libc::MSG_DONTWAIT,
            )
            .map_err(|errno| match has(libc::MSG_ERRQUEUE | libc::MSG_OOB) {
                true => errno.into(),
                false => request.stall(open, PollFlags::IN, errno),
            })?;
            let count = last.length;
            if wants_all && has(libc::MSG_PEEK) && count < chunk.len() && open.blocks() {
                request.await_more(open, socket)?;
            }
            // On TCP, `MSG_TRUNC` throws the bytes away.
            if !(has(libc::MSG_TRUNC) && socket.kind == Kind::StreamSocket) {
                buffers.scatter(request.memory, done, &chunk[..count.min(chunk.len())])?;
            }
            let is_low = socket.kind == Kind::StreamSocket
                && open.blocks()
                && done + (count as u64) < open.low_water.into();
            let goes_on = (wants_all || is_low)
                && !has(libc::MSG_PEEK)
                && count > 0
                && last.descriptors.is_empty();
            Ok(if goes_on { Progress::More(count) } else { Progress::Last(count) })
        })?;
        Ok(Received { length: length as usize, ..last })
    }

    /// Sleeps in a peek with `MSG_WAITALL`. The peeked bytes keep the socket ready, so polling
    /// would not wait.
    fn await_more(&mut self, open: &Description, socket: &Host) -> Result<(), Stall> {
        let is_over = sockopt::socket_domain(&socket.fd)? == AddressFamily::UNIX
            || check_ready(socket, PollFlags::RDHUP).is_ok()
            || self.group.interrupting_signal(self.group.threads.running(), None).is_some();
        match self.stall(open, PollFlags::IN, Errno::AGAIN) {
            Stall::Wait(_) if !is_over => Err(Wait::a_little().into()),
            _ => Ok(()),
        }
    }

    /// The descriptor as this one call sees it, given `MSG_DONTWAIT`.
    fn for_one_call(&self, fd: i32, flags: i32) -> Result<Description, Errno> {
        let mut open = self.table().get(fd)?.clone();
        if flags & libc::MSG_DONTWAIT != 0 {
            open.flags |= OFlags::NONBLOCK;
        }
        Ok(open)
    }
}

fn peer_of(socket: &Host) -> Option<SocketAddr> {
    rustix::net::getpeername(&socket.fd).ok()??.try_into().ok()
}
