//! Descriptors that become readable when a process ends. Each is an eventfd of the host's.

use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::Files;
use crate::monitor::files::descriptors::description::{Description, Kind};
use crate::monitor::files::descriptors::fcntl::status_flags;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::Reply;

impl<M: GuestMemory> Request<'_, M> {
    /// Does all that could fail, so that it can come before the process is started.
    pub fn prepare_process_handle(&mut self, has_ended: bool) -> Result<OwnedFd, Errno> {
        self.free_number(0)?;
        eventfd(has_ended.into(), EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
    }

    pub fn install_process_handle(&mut self, event: OwnedFd, id: u32, flags: i32) -> Reply {
        let open = Description::made(event, Kind::Process(id), status_flags(OFlags::RDWR, flags));
        self.install(open, libc::O_CLOEXEC)
    }
}

impl Files {
    /// The id of the process that a descriptor stands for, and whether waiting on it blocks.
    pub fn process_behind(&self, fd: i32) -> Result<(u32, bool), Errno> {
        let open = self.state.table.get(fd)?;
        match open.host().map(|host| host.kind) {
            Some(Kind::Process(id)) => Ok((id, open.blocks())),
            _ => Err(Errno::BADF),
        }
    }

    pub fn announce_end_of(&self, process: u32) {
        let open = self.state.table.descriptions().map(|(_, open)| open);
        for host in
            open.filter_map(Description::host).filter(|it| it.kind == Kind::Process(process))
        {
            // An eventfd refuses only when it is readable already.
            let _ = rustix::io::write(&host.fd, &1u64.to_ne_bytes());
        }
    }
}
