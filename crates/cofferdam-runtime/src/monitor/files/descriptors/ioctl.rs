//! `ioctl`: the requests that any descriptor takes, and those of terminals.

use std::os::fd::AsFd;

use cofferdam_os::io::terminal::{Passing, TerminalRequest, unsent_bytes};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::description::{Description, Kind};
use crate::memory::GuestMemory;
use crate::monitor::Role;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::Reply;
use crate::monitor::threads::MADE_UP_IDS;

impl<M: GuestMemory> Request<'_, M> {
    pub fn control_device(&mut self, fd: i32, request: u32, argument: u64) -> Reply {
        let open = self.table().usable(fd)?.clone();
        let is_on = |request: &Self| request.memory.read_value::<i32>(argument).map(|on| on != 0);
        let count = match (request as libc::Ioctl, open.host()) {
            (libc::FIOCLEX, _) => return self.set_close_on_exec(fd, true),
            (libc::FIONCLEX, _) => return self.set_close_on_exec(fd, false),
            (libc::FIONBIO, _) => return self.set_flag(fd, OFlags::NONBLOCK, is_on(self)?),
            (libc::FIOASYNC, _) => {
                return Ok(self.set_asynchronous(fd, is_on(self)?).map(|()| 0)?);
            }
            (libc::FIONREAD, Some(host))
                if host.kind == Kind::File && host.has_private_offset() =>
            {
                (rustix::fs::fstat(&host.fd)?.st_size as u64).saturating_sub(open.offset)
            }
            (libc::FIONREAD, Some(host)) => rustix::io::ioctl_fionread(&host.fd)?,
            (libc::FIONREAD, None) => return Err(Errno::NOTTY.into()),
            (libc::TIOCOUTQ, Some(host)) if host.is_socket() => unsent_bytes(host.fd.as_fd())?,
            (libc::TIOCGPTPEER, _) => return self.open_other_end(&open, argument as i32),
            _ => return self.control_terminal(&open, request, argument),
        };
        self.memory.write_value(argument, &i32::try_from(count).unwrap_or(i32::MAX))?;
        Ok(0)
    }

    fn control_terminal(&mut self, open: &Description, number: u32, argument: u64) -> Reply {
        let Some(request) = TerminalRequest::new(number) else {
            return Err(self.unsupported("that request of ioctl", Errno::NOTTY).into());
        };
        let terminal =
            open.behind()?.filter(|host| rustix::termios::isatty(&host.fd)).ok_or(Errno::NOTTY)?;
        let may_set = match open.host() {
            _ if number as libc::Ioctl == libc::TIOCSPGRP => self.files.grants.role == Role::Owner,
            Some(host) => host.name().is_none_or(|name| name.reach.allows_writing()),
            None => false,
        };
        if !may_set && !matches!(request.passing(), Passing::Out(_)) {
            return Err(self
                .unsupported("setting up a terminal that is not the guest's", Errno::PERM)
                .into());
        }
        let mut state = [0; TerminalRequest::MAX_SIZE];
        if let Passing::In(size) = request.passing() {
            self.memory.read(argument, &mut state[..size])?;
        }
        // The kernel knows nothing of the process groups that children make.
        let group: u32 = bytemuck::pod_read_unaligned(&state[..4]);
        if number as libc::Ioctl == libc::TIOCSPGRP {
            rustix::termios::tcgetpgrp(&terminal.fd)?;
            self.files.foreground = MADE_UP_IDS.contains(&group).then_some(group);
            if self.files.foreground.is_some() {
                return Ok(0);
            }
        }
        request.make(terminal.fd.as_fd(), &mut state, argument as u32)?;
        if let (libc::TIOCGPGRP, Some(group)) = (number as libc::Ioctl, self.files.foreground)
            && terminal.is_given()
        {
            state[..4].copy_from_slice(&group.to_ne_bytes());
        }
        if let Passing::Out(size) = request.passing() {
            self.memory.write(argument, &state[..size])?;
        }
        Ok(0)
    }
}
