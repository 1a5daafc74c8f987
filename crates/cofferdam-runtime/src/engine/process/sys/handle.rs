//! The host's hold on a child: interrupting it, and making sure that it ends.
//!
//! Each child has one end of a socket pair, its lifeline, set to send it `SIGKILL` when the other
//! end is closed or shut down. Unlike the parent-death signal, that follows the host process and
//! not one of its threads, and it is sent with the rights that the host had at the start.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::fork::{self, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Result, retry_on_intr};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};

/// The host's ends, by a serial number. A fork of the host closes them, or it would keep the
/// children alive after this process.
static LIFELINES: Mutex<BTreeMap<u64, Descriptor>> = Mutex::new(BTreeMap::new());

static CLOSE_IN_CHILD: fork::ForkHook =
    fork::ForkHook { before: || {}, after: || {}, in_child: || LIFELINES.lock().clear() };

pub(super) fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// The host's end of a lifeline.
pub(super) struct Lifeline {
    number: u64,
    fork_generation: u32,
}

impl Lifeline {
    /// Returns the host's end, and the child's.
    pub fn new() -> Result<(Self, OwnedFd)> {
        fork::add_hook(&CLOSE_IN_CHILD);
        let mut lifelines = LIFELINES.lock();
        let (ours, theirs) = socket_pair()?;
        let number = lifelines.last_key_value().map_or(0, |(last, _)| last + 1);
        lifelines.insert(number, ours.into());
        Ok((Self { number, fork_generation: fork::generation() }, theirs))
    }

    fn is_ours(&self) -> bool {
        self.fork_generation == fork::generation()
    }

    /// Kills the child, even while some other process has a copy of the descriptor.
    fn cut(&self) {
        if let Some(socket) = LIFELINES.lock().get(&self.number) {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        if self.is_ours() {
            LIFELINES.lock().remove(&self.number);
        }
    }
}

/// A child, which is dead and gone once this has been dropped by the process that started it.
pub(crate) struct Process {
    /// Used only for the child's CPU clock, which a pidfd cannot name.
    pub(super) id: libc::pid_t,
    /// Unlike the id, this names no other process after the host has reaped the child.
    pub(super) pidfd: Descriptor,
    pub(super) lifeline: Lifeline,
}

impl Process {
    /// Asks the guest to stop. The stub ignores that unless the guest's own code is running.
    pub fn interrupt(&self) {
        const _: () = assert!(Signal::CONT.as_raw() == super::INTERRUPT);
        let _ = pidfd_send_signal(&self.pidfd, Signal::CONT);
    }

    /// The signal that ended the child, if it has ended and the host has not reaped it.
    pub fn fatal_signal(&self) -> Option<i32> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::PidFd(self.as_fd()), options).ok()??.terminating_signal()
    }

    /// The CPU time that the child has used, unless it is gone.
    pub fn cpu_time(&self) -> Option<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only the variable that it is given.
        let has_time = unsafe {
            libc::clock_getcpuclockid(self.id, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        has_time.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// Waits until the child has ended, `other` is readable, or `limit` is up. Returns whether each
    /// of the first two has happened.
    pub fn watch(&self, other: BorrowedFd<'_>, limit: Option<&Timespec>) -> Result<(bool, bool)> {
        let mut both = [self.as_fd(), other].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut both, limit)?;
        let [ended, news] = both.map(|fd| fd.revents());
        Ok((!ended.is_empty() || news == PollFlags::HUP, news.contains(PollFlags::IN)))
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.lifeline.is_ours() {
            let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
            self.lifeline.cut();
            // If the host ignores `SIGCHLD` or reaps first, this fails, but only once the child is dead.
            let _ = retry_on_intr(|| waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED));
        }
    }
}
