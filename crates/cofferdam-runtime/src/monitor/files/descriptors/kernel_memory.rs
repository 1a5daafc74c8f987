//! What the kernel holds for a guest outside its mappings, which counts toward its memory limit.
//!
//! Measuring takes system calls for each descriptor. So writes add to an estimate, which is never
//! too low, and the monitor measures only when that reaches the limit.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Weak;

use cofferdam_os::io::socket::memory_in_use;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};

use super::description::{Description, Host, Kind};
use crate::Refusal;
use crate::memory::{GuestMemory, PAGE};
use crate::monitor::files::Files;
use crate::monitor::files::io::transfer::check_ready;
use crate::monitor::files::request::Request;

impl Files {
    /// An upper bound on the bytes that the kernel holds.
    pub fn held(&self) -> u64 {
        self.held
    }

    /// Makes [`held`](Self::held) exact.
    pub fn measure(&mut self) -> u64 {
        let open = self.state.table.descriptions().map(|(_, open)| open).chain(&self.in_flight);
        let mut seen = BTreeSet::new();
        let buffers = open.filter_map(Description::host).filter(|host| has_buffer(host));
        let buffers =
            buffers.filter(|it| rustix::fs::fstat(&it.fd).is_ok_and(|it| seen.insert(it.st_ino)));
        let files = self.memory_files.iter().filter_map(Weak::upgrade);
        let files = files.flat_map(rustix::fs::fstat).map(|status| status.st_size as u64);
        self.held =
            buffers.map(|host| buffered(host, self.most_left_behind)).chain(files).sum::<u64>()
                + self.locks.kernel_bytes();
        self.held
    }

    /// Remembers a closing socket's unread data, which the kernel keeps but no longer reports.
    pub(in crate::monitor::files) fn note_closing(&mut self, host: &Host) {
        if host.is_made() && host.is_socket() {
            self.most_left_behind = self.most_left_behind.max(memory_in_use(host.fd.as_fd()));
        }
    }
}

fn has_buffer(host: &Host) -> bool {
    !host.is_given() && (host.kind == Kind::Pipe || host.is_socket())
}

fn buffered(host: &Host, most_left_behind: u64) -> u64 {
    let unread = ioctl_fionread(&host.fd).unwrap_or(0);
    match host.kind {
        // Each byte in a pipe can have a page to itself.
        Kind::Pipe => {
            (rustix::pipe::fcntl_getpipe_size(&host.fd).unwrap_or(0) as u64).min(unread * PAGE)
        }
        _ if check_ready(host, PollFlags::IN).is_ok() => {
            memory_in_use(host.fd.as_fd()).max(unread).max(most_left_behind)
        }
        _ => memory_in_use(host.fd.as_fd()),
    }
}

impl<M: GuestMemory> Request<'_, M> {
    /// Charges for `bytes` that are about to be written to `to`.
    pub fn hold_for(&mut self, to: &Host, bytes: u64) -> Result<(), Errno> {
        // A write that has no room in the buffer waits, however long it is.
        if has_buffer(to) { self.hold(bytes.min(8 << 20) + PAGE) } else { Ok(()) }
    }

    /// Charges for up to `bytes` more of the kernel's memory. Fails once the limit has been passed.
    pub fn hold(&mut self, bytes: u64) -> Result<(), Errno> {
        let room = self.memory.room();
        if self.files.held > room && self.files.measure() > room {
            self.record.refuse(Refusal::Limit("memory"));
            return Err(Errno::NOMEM);
        }
        self.files.held += bytes;
        Ok(())
    }
}
