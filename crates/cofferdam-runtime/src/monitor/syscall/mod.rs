//! A guest's system call, and the ways to answer it.

mod dispatch;
#[cfg(test)]
mod manual;
mod table;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use cofferdam_os::descriptor::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::ending::Ending;
use super::exec::Successor;
use super::family::Fork;
use super::files::HeldFile;
use super::threads::futex;
use crate::arch::Cpu;
use crate::memory::{BadAddress, GuestMemory};

/// One request. A call that must wait is made again, with this same value, when the wait is over.
#[derive(Clone, Debug)]
pub(super) struct Syscall {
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
    /// The files that the descriptor arguments led to, when the call began to wait.
    pub held: Vec<HeldFile>,
    /// The process that an earlier attempt of `vfork` started.
    pub child: Option<u32>,
    /// When the call's relative timeout ends.
    deadline: Option<Option<Instant>>,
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
            held: Vec::new(),
            child: None,
            deadline: None,
        }
    }

    /// The registers that a call does not use may hold a secret. Other threads need only a futex's
    /// address and operation.
    fn forget_arguments(&mut self) {
        let kept = self.shared_arguments();
        self.args[kept..].fill(0);
    }

    /// Takes the arguments from the waiting thread's registers again.
    fn recall_arguments(&mut self, cpu: &Cpu) {
        let kept = self.shared_arguments();
        self.args[kept..].copy_from_slice(&cpu.system_call().1[kept..]);
    }

    fn shared_arguments(&self) -> usize {
        if self.number == libc::SYS_futex { 2 } else { 0 }
    }

    /// True if other threads may run during the call: it changes no mapping, makes no atomic change
    /// to memory, and needs nothing of theirs.
    pub fn can_overlap(&self) -> bool {
        use libc::*;
        #[allow(non_upper_case_globals, reason = "it is the kernel's spelling")]
        match self.number {
            SYS_futex => super::threads::futex::only_reads(self),
            SYS_clock_gettime => !super::time::clocks::counts_cpu_time(self.args[0] as i32),
            SYS_gettimeofday | SYS_nanosleep | SYS_clock_nanosleep | SYS_sched_yield => true,
            crate::arch::linux::SYS_time | SYS_getpid | SYS_gettid | SYS_getcpu | SYS_getrandom => {
                true
            }
            SYS_rt_sigprocmask | SYS_rt_sigreturn | SYS_set_robust_list => true,
            _ => self.is_about_files(),
        }
    }

    /// When a relative timeout ends, counted from the first attempt. `None` is never.
    pub fn after(&mut self, timeout: Duration) -> Option<Instant> {
        *self.deadline.get_or_insert_with(|| Instant::now().checked_add(timeout))
    }
}

pub(super) type Reply = Result<u64, Stall>;

/// Why a call has no result.
#[derive(Debug)]
pub(super) enum Stall {
    Failed(Errno),
    /// `EPIPE`, with a `SIGPIPE` for the guest.
    BrokenPipe,
    Wait(Wait),
    /// The handler has ended the thread, or has set all of its registers.
    NoResult,
    Fork(Fork),
    Exec(Box<Successor>),
    End(Ending),
}

/// What a blocked thread waits for. Any one part ends the wait, and a wake-up may be spurious.
#[derive(Clone, Debug, Default)]
pub(super) struct Wait {
    pub descriptors: Vec<(Arc<Descriptor>, PollFlags)>,
    pub until: Option<Instant>,
    /// The address of a futex, and the bits that a wake must match.
    pub futex: Option<(u64, u32)>,
    /// Where that futex is, if other processes can reach it.
    pub futex_place: Option<futex::Place>,
    /// The wait ends when a child ends, stops, continues or runs another program.
    pub is_for_child: bool,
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
    pub fn for_child() -> Self {
        Self { is_for_child: true, restartable: true, ..Self::default() }
    }

    /// Lets the scheduler look at deadlines and other threads, and then goes on with the call.
    pub fn a_moment() -> Self {
        Self { until: Some(Instant::now()), restartable: true, ..Self::default() }
    }

    /// A short sleep, for what cannot be polled, such as a lock or the other end of a FIFO.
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

impl From<Ending> for Stall {
    fn from(ending: Ending) -> Self {
        Self::End(ending)
    }
}

/// Writes a result that the guest may have declined with a null pointer.
pub(super) fn put<T: Pod>(memory: &mut impl GuestMemory, address: u64, value: &T) -> Reply {
    if address != 0 {
        memory.write_value(address, value)?;
    }
    Ok(0)
}

/// Reads a `struct timespec`.
pub(super) fn read_timespec(memory: &impl GuestMemory, address: u64) -> Result<Duration, Stall> {
    match memory.read_value::<[i64; 2]>(address)? {
        [seconds @ (0..), nanos @ 0..1_000_000_000] => {
            Ok(Duration::new(seconds as u64, nanos as u32))
        }
        _ => Err(Errno::INVAL.into()),
    }
}
