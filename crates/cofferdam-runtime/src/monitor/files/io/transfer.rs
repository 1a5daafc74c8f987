//! Reading, writing and seeking.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use cofferdam_os::io::{flush_hosts_output, without_signals};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::net::sockopt::{Timeout, socket_timeout};

use super::buffers::{Buffers, CHUNK};
use crate::memory::{Bounce, GuestMemory, PAGE};
use crate::monitor::files::descriptors::description::{
    Description, Device, Host, Kind, Object, Stream,
};
use crate::monitor::files::net::messages::Outgoing;
use crate::monitor::files::procfs::Generated;
use crate::monitor::files::request::{Request, non_negative};
use crate::monitor::syscall::{Reply, Stall, Wait};

/// A long transfer lets the scheduler run after this many bytes.
const TURN: u64 = 16 << 20;
/// An append or a datagram must reach the kernel in one piece, and does up to this size.
const MAX_STEP: usize = 64 << 20;
/// Tells `preadv2` and `pwritev2` to use the kernel's position.
const KERNEL_OFFSET: u64 = u64::MAX;

/// How one piece of a transfer went.
pub enum Progress {
    More(usize),
    Last(usize),
}

impl<M: GuestMemory> Request<'_, M> {
    /// Reads at `position`, or else at the descriptor's own.
    pub fn read(&mut self, fd: i32, buffers: &Buffers, position: Option<u64>) -> Reply {
        let open = self.opened_for(fd, Description::readable, position)?;
        let host = match &open.object {
            Object::Host(host) if host.is_socket() && buffers.len() > 0 => {
                return self.receive(&open, buffers, 0, 0).map(|received| received.length as u64);
            }
            &Object::Host(Host { kind: Kind::Signals(wanted), .. }) => {
                return self.read_signals(&open, wanted, buffers);
            }
            Object::Host(host) => host,
            &Object::Device(device) => return self.read_device(&open, device, buffers),
            Object::Generated(file) => return self.read_generated(fd, file, buffers, position),
            Object::Standard(_) => return Err(Errno::BADF.into()),
        };
        let start = position.map(|position| position + self.call.transferred);
        let mut offset = start.or(host.has_private_offset().then_some(open.offset));
        self.pump(&open, buffers, |request, done, chunk| {
            if offset.is_none() {
                buffers.check_writable(request.memory, done, chunk.len())?;
            }
            let count = match offset {
                Some(offset) => rustix::io::pread(&host.fd, &mut *chunk, offset),
                None => read_now(host, open.blocks(), chunk),
            };
            let count = match count {
                Err(Errno::AGAIN) if done > 0 => 0,
                count => count.map_err(|errno| request.stall(&open, PollFlags::IN, errno))?,
            };
            buffers.scatter(request.memory, done, &chunk[..count])?;
            offset = offset.map(|offset| offset + count as u64);
            if let (None, Some(offset)) = (position, offset) {
                request.table_mut().get_mut(fd)?.offset = offset;
            }
            let is_full = count == chunk.len() && !matches!(host.kind, Kind::Inotify);
            Ok(if is_full { Progress::More(count) } else { Progress::Last(count) })
        })
    }

    /// `preadv2` or `pwritev2`, for which a position of -1 means the descriptor's own.
    pub fn transfer_v2(
        &mut self,
        transfer: fn(&mut Self, i32, &Buffers, Option<u64>) -> Reply,
        fd: i32,
        [parts, count, position, flags]: [u64; 4],
    ) -> Reply {
        if flags as i32 != 0 {
            return self.record.unsupported("flags of preadv2 or pwritev2", Errno::OPNOTSUPP);
        }
        let buffers = Buffers::vectored(self.memory, parts, count)?;
        transfer(self, fd, &buffers, (position != KERNEL_OFFSET).then_some(position))
    }

    fn read_device(&mut self, open: &Description, device: Device, buffers: &Buffers) -> Reply {
        if device == Device::Null {
            return Ok(0);
        }
        self.pump(open, buffers, |request, done, chunk| {
            let count = match device {
                Device::Random | Device::Urandom => {
                    rustix::rand::getrandom(&mut *chunk, rustix::rand::GetRandomFlags::empty())?
                }
                _ => chunk.len(),
            };
            buffers.scatter(request.memory, done, &chunk[..count])?;
            Ok(Progress::More(count))
        })
    }

    /// Reads a file of `/proc`. Each pass over it sees the text as it was when that pass began.
    fn read_generated(
        &mut self,
        fd: i32,
        file: &Arc<Generated>,
        buffers: &Buffers,
        position: Option<u64>,
    ) -> Reply {
        let offset = position.unwrap_or(self.table().get(fd)?.offset);
        let text = match self.files.last_generated.take() {
            Some((last, text)) if offset > 0 && Arc::ptr_eq(&last, file) => text,
            _ => self.generate(file)?,
        };
        let rest = text.get(offset as usize..).unwrap_or_default();
        let count = buffers.len().min(rest.len() as u64);
        buffers.scatter(self.memory, 0, &rest[..count as usize])?;
        self.files.last_generated = Some((file.clone(), text));
        if position.is_none() {
            self.table_mut().get_mut(fd)?.offset += count;
        }
        Ok(count)
    }

    /// Writes at `position`, or else at the descriptor's own.
    pub fn write(&mut self, fd: i32, buffers: &Buffers, position: Option<u64>) -> Reply {
        let open = self.opened_for(fd, Description::writable, position)?;
        match &open.object {
            Object::Host(host) if host.is_socket() => {
                self.send(fd, &open, buffers, Outgoing::default())
            }
            Object::Device(device) if *device != Device::Full && !open.is_stderr => {
                Ok(buffers.len())
            }
            _ => self.drain(&open, buffers, |request, bytes| {
                request.put(
                    fd,
                    &open,
                    bytes,
                    position.map(|start| start + request.call.transferred),
                )
            }),
        }
    }

    /// Writes some of the bytes, and says how many. `open` is what `opened_for` gave for `fd`.
    pub fn put(
        &mut self,
        fd: i32,
        open: &Description,
        bytes: &[u8],
        position: Option<u64>,
    ) -> Result<usize, Stall> {
        open.host().map_or(Ok(()), |host| self.hold_for(host, bytes.len() as u64))?;
        let count = match &open.object {
            Object::Host(host) if host.kind == Kind::File => {
                self.put_in_file(fd, host, bytes, position)?
            }
            Object::Host(host) => without_signals(|| match position {
                Some(offset) => rustix::io::pwrite(&host.fd, bytes, offset),
                None => write_now(host, bytes),
            })
            .map_err(|errno| self.stall(open, PollFlags::OUT, errno))?,
            Object::Generated(file) => self.write_generated(file, bytes).and(Ok(bytes.len()))?,
            Object::Device(Device::Full) => return Err(Errno::NOSPC.into()),
            Object::Device(_) | Object::Standard(_) => bytes.len(),
        };
        if open.is_stderr {
            self.record.append_stderr(&bytes[..count]);
        }
        Ok(count)
    }

    fn put_in_file(
        &mut self,
        fd: i32,
        host: &Host,
        bytes: &[u8],
        position: Option<u64>,
    ) -> Result<usize, Errno> {
        let own = host.has_private_offset().then_some(self.table().get(fd)?.offset);
        if position.is_some() {
            self.leave_end(fd)?;
        }
        let (offset, appends) = (position.or(own), self.table().get(fd)?.appends());
        let end = || Ok(rustix::fs::fstat(&host.fd)?.st_size as u64);
        let start =
            || if appends { end() } else { offset.map_or_else(|| rustix::fs::tell(&host.fd), Ok) };
        let bytes =
            match self.size_limit(host, || Ok(if bytes.is_empty() { 0 } else { start()? + 1 }))? {
                u64::MAX => bytes,
                limit => &bytes[..bytes.len().min(limit.saturating_sub(start()?) as usize)],
            };
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        // Before Linux 6.7, overlayfs ignores that flag and writes at the offset.
        let offset = if appends && offset.is_some() { Some(end()?) } else { offset };
        let count = without_signals(|| {
            rustix::io::pwritev2(
                &host.fd,
                &[IoSlice::new(bytes)],
                offset.unwrap_or(KERNEL_OFFSET),
                flags,
            )
        })?;
        if let (None, Some(own)) = (position, own) {
            self.files.advance_past_write(fd, if appends { end()? } else { own + count as u64 })?;
        }
        Ok(count)
    }

    /// The description, with a standard stream made into the file that it is at the moment.
    pub fn opened_for(
        &mut self,
        fd: i32,
        is_allowed: fn(&Description) -> bool,
        position: Option<u64>,
    ) -> Result<Description, Stall> {
        position.map(non_negative).transpose()?;
        let mut open = self.table().usable(fd)?.clone();
        let is_stream = open.host().is_some_and(|host| host.is_socket() || host.kind == Kind::Pipe);
        if position.is_some() && (is_stream || matches!(open.object, Object::Standard(_))) {
            return Err(Errno::SPIPE.into());
        }
        if open.host().is_some_and(|host| matches!(host.kind, Kind::Process(_))) {
            return Err(Errno::INVAL.into());
        }
        if !is_allowed(&open) {
            return Err(self
                .files
                .refuse_late(fd as u64, self.record)
                .unwrap_or(Errno::BADF)
                .into());
        }
        if let Object::Standard(stream) = open.object {
            // Reports want the guest's last words, even from a host that has nowhere to show them.
            let Ok(Some(host)) = open.behind() else {
                return if open.is_stderr { Ok(open) } else { Err(Errno::BADF.into()) };
            };
            open.object = Object::Host(host.clone());
            if stream == Stream::Output {
                check_ready(&host, PollFlags::OUT)
                    .map_err(|errno| self.stall(&open, PollFlags::OUT, errno))?;
                flush_hosts_output();
            }
        }
        Ok(open)
    }

    /// Hands all of the guest's bytes to `sink`, which says how many it took each time.
    pub fn drain(
        &mut self,
        open: &Description,
        buffers: &Buffers,
        mut sink: impl FnMut(&mut Self, &[u8]) -> Result<usize, Stall>,
    ) -> Reply {
        self.pump(open, buffers, |request, done, chunk| {
            buffers.gather(request.memory, done, chunk)?;
            let count = sink(request, chunk)?;
            Ok(if count == 0 { Progress::Last(0) } else { Progress::More(count) })
        })
    }

    /// Runs a transfer in pieces, from where the last attempt at this call stopped. `piece` gets
    /// the number of bytes done, and space for the next ones.
    pub fn pump(
        &mut self,
        open: &Description,
        buffers: &Buffers,
        mut piece: impl FnMut(&mut Self, u64, &mut [u8]) -> Result<Progress, Stall>,
    ) -> Reply {
        let is_file = open.host().is_some_and(|host| host.kind == Kind::File);
        let is_one_step = (is_file && open.flags.contains(OFlags::APPEND))
            || open.host().is_some_and(|host| host.kind == Kind::MessageSocket);
        let largest = if is_one_step { MAX_STEP } else { CHUNK };
        let (total, start) = (buffers.len(), self.call.transferred);
        let next_size = |done: u64| largest.min(total.saturating_sub(done) as usize);
        let align = if open.flags.contains(OFlags::DIRECT) { PAGE as usize } else { 1 };
        let mut bounce = Bounce::new(next_size(start) + align - 1);
        let skipped = bounce.as_ptr().addr().wrapping_neg() % align;
        loop {
            let done = self.call.transferred;
            match piece(self, done, &mut bounce[skipped..][..next_size(done)]) {
                Ok(Progress::More(count)) if done + (count as u64) < total => {
                    self.call.transferred += count as u64;
                }
                Ok(Progress::More(count) | Progress::Last(count)) => return Ok(done + count as u64),
                Err(Stall::Failed(errno)) if done > 0 && errno != Errno::INTR => return Ok(done),
                Err(Stall::BrokenPipe) if done > 0 => return Ok(done),
                Err(stall) => return Err(stall),
            }
            if self.call.transferred - start >= TURN {
                return Err(Wait { uninterruptible: is_file, ..Wait::a_moment() }.into());
            }
        }
    }

    /// What the guest gets when a host call that needed these `events` fails.
    pub fn stall(&mut self, open: &Description, events: PollFlags, errno: Errno) -> Stall {
        let host = match (errno, open.host()) {
            (Errno::PIPE, _) => return Stall::BrokenPipe,
            (Errno::AGAIN | Errno::INPROGRESS | Errno::ALREADY, Some(host)) if open.blocks() => {
                host
            }
            _ => return errno.into(),
        };
        let direction = if events == PollFlags::OUT { Timeout::Send } else { Timeout::Recv };
        let timeout = host.is_socket().then(|| socket_timeout(&host.fd, direction).ok()?).flatten();
        let until = timeout.and_then(|timeout| self.call.after(timeout));
        if until.is_some_and(|until| until <= std::time::Instant::now()) {
            return if errno == Errno::ALREADY { Errno::INPROGRESS } else { errno }.into();
        }
        let descriptors = vec![(Arc::clone(&host.fd), events)];
        Wait { descriptors, until, restartable: timeout.is_none(), ..Wait::default() }.into()
    }

    pub fn seek(&mut self, fd: i32, distance: i64, whence: i32) -> Reply {
        let open = self.table().usable(fd)?;
        let host = match (&open.object, whence) {
            (Object::Host(host), _) => host,
            (Object::Device(_), _) => return Ok(0),
            (Object::Standard(stream), libc::SEEK_CUR) if distance == 0 => {
                return Ok(rustix::fs::tell(stream.fd()?)?);
            }
            (Object::Standard(_), _) => return Err(Errno::SPIPE.into()),
            (Object::Generated(_), libc::SEEK_SET | libc::SEEK_CUR) => {
                let base = if whence == libc::SEEK_SET { 0 } else { open.offset };
                let offset = non_negative(base.wrapping_add_signed(distance))?;
                self.table_mut().get_mut(fd)?.offset = offset;
                return Ok(offset);
            }
            (Object::Generated(_), _) => return Err(Errno::INVAL.into()),
        };
        let from = match whence {
            libc::SEEK_SET => SeekFrom::Start(distance as u64),
            libc::SEEK_CUR if host.has_private_offset() => {
                SeekFrom::Start(open.offset.checked_add_signed(distance).ok_or(Errno::INVAL)?)
            }
            libc::SEEK_CUR => SeekFrom::Current(distance),
            libc::SEEK_END => SeekFrom::End(distance),
            libc::SEEK_DATA => SeekFrom::Data(distance as u64),
            libc::SEEK_HOLE => SeekFrom::Hole(distance as u64),
            _ => return Err(Errno::INVAL.into()),
        };
        // Where the monitor keeps the position, nothing depends on the kernel's, which this moves.
        let offset = match from {
            SeekFrom::Start(offset) if host.has_private_offset() => non_negative(offset)?,
            _ => rustix::fs::seek(&host.fd, from)?,
        };
        if host.has_private_offset() && offset != open.offset {
            let open = self.table_mut().get_mut(fd)?;
            open.offset = offset;
            open.at_end_since = (from == SeekFrom::End(0)).then(cofferdam_os::fork::count);
        }
        Ok(offset)
    }

    /// Notes that the file's end may move away from the descriptor's position.
    pub fn leave_end(&mut self, fd: i32) -> Result<(), Errno> {
        if self.table().get(fd)?.at_end_since.is_some() {
            self.table_mut().get_mut(fd)?.at_end_since = None;
        }
        Ok(())
    }
}

/// Fails with `EAGAIN` unless one of `events`, an error or a hang-up is there already.
pub fn check_ready(host: &Host, events: PollFlags) -> Result<(), Errno> {
    match rustix::event::poll(&mut [PollFd::new(&host.fd, events)], Some(&Timespec::default()))? {
        0 => Err(Errno::AGAIN),
        _ => Ok(()),
    }
}

// A given descriptor may be in blocking mode, and its mode is not ours to change. `RWF_NOWAIT`
// serves where the kernel has it. Elsewhere, polling first leaves only a race with other users.

fn read_now(host: &Host, guest_blocks: bool, into: &mut [u8]) -> Result<usize, Errno> {
    if host.kind == Kind::File || into.is_empty() {
        return rustix::io::read(&host.fd, into);
    }
    // A FIFO that has yet to see a writer reads as ended, but does not poll as ready.
    if host.is_given() || (guest_blocks && host.name().is_some()) {
        check_ready(host, PollFlags::IN)?;
    }
    if host.is_given() && host.kind == Kind::Pipe {
        let parts = &mut [IoSliceMut::new(into)];
        match rustix::io::preadv2(&host.fd, parts, KERNEL_OFFSET, ReadWriteFlags::NOWAIT) {
            Err(Errno::OPNOTSUPP) => {}
            result => return result,
        }
    }
    rustix::io::read(&host.fd, into)
}

fn write_now(host: &Host, bytes: &[u8]) -> Result<usize, Errno> {
    if !host.is_given() {
        return rustix::io::write(&host.fd, bytes);
    }
    let parts = [IoSlice::new(bytes)];
    match rustix::io::pwritev2(&host.fd, &parts, KERNEL_OFFSET, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => {}
        result => return result,
    }
    // A pipe that polls as writable has room for this much.
    let mut written = 0;
    for piece in bytes.chunks(libc::PIPE_BUF) {
        match check_ready(host, PollFlags::OUT).and_then(|()| rustix::io::write(&host.fd, piece)) {
            Ok(count) if count == piece.len() => written += count,
            Ok(count) => return Ok(written + count),
            // `without_signals` must see an `EPIPE`, to take back its signal.
            Err(errno) if written == 0 || errno == Errno::PIPE => return Err(errno),
            Err(_) => break,
        }
    }
    Ok(written)
}
