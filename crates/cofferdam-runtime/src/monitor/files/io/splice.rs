//! Copying from one descriptor to another: `sendfile`, `copy_file_range`, `splice` and their kin.

use cofferdam_os::io::without_signals;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::SpliceFlags;

use super::buffers::{Buffers, MAX_TRANSFER};
use super::transfer::{Progress, check_ready};
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Description, Host, Kind};
use crate::monitor::files::request::{Request, non_negative, only};
use crate::monitor::syscall::{Reply, Stall};

/// The most that the kernel is asked to move at once, so that no deadline has long to wait.
const MAX_STEP: u64 = 16 << 20;

const SPLICE_FLAGS: u32 =
    libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK | libc::SPLICE_F_MORE | libc::SPLICE_F_GIFT;

/// One side of a copy.
struct End {
    fd: i32,
    open: Description,
    host: Host,
    /// Where the guest keeps the position, or zero for the descriptor's own.
    address: u64,
    /// The position, or `None` if the kernel keeps it.
    offset: Option<u64>,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn send_file(&mut self, to: i32, from: i32, address: u64, count: u64) -> Reply {
        let from = self.end(from, address, Description::readable)?;
        let open = self.opened_for(to, Description::writable, None)?;
        if from.host.kind != Kind::File || open.flags.contains(OFlags::APPEND) {
            return Err(Errno::INVAL.into());
        }
        let mut offset = from.offset.map_or_else(|| rustix::fs::tell(&from.host.fd), Ok)?;
        let length = Buffers::One([0, non_negative(count)?.min(MAX_TRANSFER)]);
        self.pump(&open, &length, |request, _, chunk| {
            let read = rustix::io::pread(&from.host.fd, &mut *chunk, offset)?;
            let written =
                if read == 0 { 0 } else { request.put(to, &open, &chunk[..read], None)? };
            offset += written as u64;
            match address {
                0 => request.seek(from.fd, offset as i64, libc::SEEK_SET).map(drop)?,
                _ => request.memory.write_value(address, &offset)?,
            }
            Ok(if written == 0 { Progress::Last(0) } else { Progress::More(written) })
        })
    }

    pub fn copy_file_range(
        &mut self,
        [from, from_at, to, to_at, length, flags]: [u64; 6],
    ) -> Reply {
        only(flags as i32, 0)?;
        let mut from = self.end(from as i32, from_at, Description::readable)?;
        let mut to = self.end(to as i32, to_at, Description::writable)?;
        if to.open.flags.contains(OFlags::APPEND) {
            return Err(Errno::BADF.into());
        }
        let left = (rustix::fs::fstat(&from.host.fd)?.st_size as u64)
            .checked_sub(from.offset.unwrap_or(0));
        let length = if left == Some(0) { 0 } else { self.room_in(&to, length)? };
        let count = without_signals(|| {
            rustix::fs::copy_file_range(
                &from.host.fd,
                from.offset.as_mut(),
                &to.host.fd,
                to.offset.as_mut(),
                length,
            )
        })?;
        self.advance([from, to]).and(Ok(count as u64))
    }

    pub fn splice(&mut self, [from, from_at, to, to_at, length, flags]: [u64; 6]) -> Reply {
        let mut from = self.end(from as i32, from_at, Description::readable)?;
        let mut to = self.end(to as i32, to_at, Description::writable)?;
        if to.host.kind == Kind::File && to.open.flags.contains(OFlags::APPEND) {
            return Err(Errno::INVAL.into());
        }
        let length = self.room_in(&to, length)?;
        let count = self.when_ready(&mut from, &mut to, flags, |from, to, flags| {
            rustix::pipe::splice(
                &from.host.fd,
                from.offset.as_mut(),
                &to.host.fd,
                to.offset.as_mut(),
                length,
                flags,
            )
        })?;
        self.advance([from, to]).and(Ok(count))
    }

    pub fn tee(&mut self, from: i32, to: i32, length: u64, flags: u64) -> Reply {
        let (mut from, mut to) =
            (self.end(from, 0, Description::readable)?, self.end(to, 0, Description::writable)?);
        self.when_ready(&mut from, &mut to, flags, |from, to, flags| {
            rustix::pipe::tee(&from.host.fd, &to.host.fd, length as usize, flags)
        })
    }

    /// `vmsplice`. The pages are copied and not lent, which shows only to a caller that edits them.
    pub fn splice_memory(&mut self, fd: i32, buffers: &Buffers, flags: u64) -> Reply {
        let open = self.table().usable(fd)?.clone();
        open.behind()?.filter(|host| host.kind == Kind::Pipe).ok_or(Errno::BADF)?;
        let waits = only(flags as i32, SPLICE_FLAGS as i32)? as u32 & libc::SPLICE_F_NONBLOCK == 0;
        match if open.writable() {
            self.write(fd, buffers, None)
        } else {
            self.read(fd, buffers, None)
        } {
            Err(Stall::Wait(_)) if self.call.transferred > 0 => Ok(self.call.transferred),
            Err(Stall::Wait(_)) if !waits => Err(Errno::AGAIN.into()),
            reply => reply,
        }
    }

    fn end(
        &mut self,
        fd: i32,
        address: u64,
        is_allowed: fn(&Description) -> bool,
    ) -> Result<End, Stall> {
        let given = (address != 0).then(|| self.memory.read_value(address)).transpose()?;
        let open = self.opened_for(fd, is_allowed, given)?;
        // Callers all know how to fall back on `read` and `write`.
        let is_plain = |host: &&Host| !matches!(host.kind, Kind::NameService | Kind::Signals(_));
        let host =
            open.host().filter(is_plain).filter(|_| !open.is_stderr).ok_or(Errno::INVAL)?.clone();
        let offset = given.or(host.has_private_offset().then_some(open.offset));
        Ok(End { fd, open, host, address, offset })
    }

    fn room_in(&mut self, to: &End, length: u64) -> Result<usize, Errno> {
        let position = || to.offset.map_or_else(|| rustix::fs::tell(&to.host.fd), Ok);
        let room = match self.size_limit(&to.host, || Ok(position()? + 1))? {
            u64::MAX => u64::MAX,
            limit => limit.saturating_sub(position()?),
        };
        Ok(length.min(room).min(MAX_STEP) as usize)
    }

    fn when_ready(
        &mut self,
        from: &mut End,
        to: &mut End,
        flags: u64,
        copy: impl FnOnce(&mut End, &mut End, SpliceFlags) -> Result<usize, Errno>,
    ) -> Reply {
        let flags = SpliceFlags::from_bits_retain(only(flags as i32, SPLICE_FLAGS as i32)? as u32);
        for (end, events) in [(&*from, PollFlags::IN), (&*to, PollFlags::OUT)] {
            match check_ready(&end.host, events) {
                Err(errno) if flags.contains(SpliceFlags::NONBLOCK) => return Err(errno.into()),
                ready => ready.map_err(|errno| self.stall(&end.open, events, errno))?,
            }
        }
        self.hold_for(&to.host, MAX_STEP)?;
        let count = without_signals(|| copy(from, to, flags | SpliceFlags::NONBLOCK));
        Ok(count.map_err(|errno| self.stall(&to.open, PollFlags::OUT, errno))? as u64)
    }

    fn advance(&mut self, ends: [End; 2]) -> Result<(), Stall> {
        for (End { fd, address, offset, .. }, is_written) in ends.into_iter().zip([false, true]) {
            match (offset, address) {
                (None, _) => {}
                (Some(offset), 0) if is_written => self.files.advance_past_write(fd, offset)?,
                (Some(offset), 0) => self.table_mut().get_mut(fd)?.offset = offset,
                (Some(offset), _) => self.memory.write_value(address, &offset)?,
            }
        }
        Ok(())
    }
}
