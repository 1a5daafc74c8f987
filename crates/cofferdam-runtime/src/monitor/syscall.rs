//! A guest's system call, and the ways to answer it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::descriptor::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::files::Pin;
use crate::memory::{BadAddress, GuestMemory};

/// One request. A call that must wait is made again, with this same value, when the wait is over.
#[derive(Clone, Debug)]
pub(crate) struct Syscall {
    pub number: i64,
    pub args: [u64; 6],
    /// The dynamic loader made this call while it was loading the image.
    pub from_loader: bool,
    /// Bytes that earlier attempts transferred. A signal ends the call with this count, if any.
    pub transferred: u64,
    /// This is not the first attempt.
    pub has_waited: bool,
    /// Messages that earlier attempts of `sendmmsg` or `recvmmsg` transferred.
    pub messages: u32,
    /// What an earlier attempt opened, and must stay open meanwhile.
    pub opened: Option<Arc<Descriptor>>,
    pub(super) pins: Vec<Pin>,
    /// When its relative timeout ends.
    pub deadline: Option<Option<Instant>>,
}

impl Syscall {
    pub fn new(number: i64, args: [u64; 6], from_loader: bool) -> Self {
        Self {
            number,
            args,
            from_loader,
            transferred: 0,
            has_waited: false,
            messages: 0,
            opened: None,
            pins: Vec::new(),
            deadline: None,
        }
    }

    /// When a relative timeout ends, counted from the first attempt. `None` is never.
    pub fn after(&mut self, timeout: Duration) -> Option<Instant> {
        *self.deadline.get_or_insert_with(|| Instant::now().checked_add(timeout))
    }
}

pub(crate) type Reply = Result<u64, Stall>;

/// Why a call has no result.
#[derive(Debug)]
pub(crate) enum Stall {
    Failed(Errno),
    /// `EPIPE`, with a `SIGPIPE` for the guest.
    BrokenPipe,
    Wait(Wait),
}

/// What a blocked thread waits for. Any one part ends the wait, and so may nothing at all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wait {
    pub descriptors: Vec<(Arc<Descriptor>, PollFlags)>,
    pub until: Option<Instant>,
    /// The address of a futex, and the bits that a wake must match.
    pub futex: Option<(u64, u32)>,
    /// The signal mask while waiting, as `ppoll` sets it.
    pub mask: Option<u64>,
    /// `SA_RESTART` applies, as it does to `read` and not to `poll`.
    pub restartable: bool,
    /// The call starts again after any handler, as the locking of a mutex does.
    pub always_restarts: bool,
    /// No handler runs until the call is done, as in a transfer to a regular file.
    pub uninterruptible: bool,
}

impl Wait {
    /// Lets the scheduler look at deadlines and other threads, and then goes on with the call.
    pub fn a_moment() -> Self {
        Self { until: Some(Instant::now()), restartable: true, ..Self::default() }
    }

    /// For what cannot be polled, such as a lock or the other end of a FIFO.
    pub fn a_little() -> Self {
        Self { until: Some(Instant::now() + Duration::from_millis(2)), ..Self::a_moment() }
    }
}

impl From<Errno> for Stall {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl From<BadAddress> for Stall {
    fn from(_: BadAddress) -> Self {
        Self::Failed(Errno::FAULT)
    }
}

impl From<Wait> for Stall {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

/// Reads a `struct timespec`.
pub(crate) fn read_timespec(memory: &impl GuestMemory, address: u64) -> Result<Duration, Stall> {
    match memory.read_value::<[i64; 2]>(address)? {
        [seconds @ (0..), nanos @ 0..1_000_000_000] => {
            Ok(Duration::new(seconds as u64, nanos as u32))
        }
        _ => Err(Errno::INVAL.into()),
    }
}
