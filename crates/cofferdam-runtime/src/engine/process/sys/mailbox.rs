//! The memory through which the host and the stub take turns.
//!
//! The child can write any of it at any time. So it is reached only as atomic words, and nothing
//! that is read from it is believed. The host maps only the first page. Signal frames, which hold
//! all of a guest's registers, lie beyond it, out of reach of the host's own stray reads.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use bytemuck::Pod;
use cofferdam_os::shared::SharedMemory;
use rustix::io::{Errno, retry_on_intr};
use rustix::thread::futex;
use rustix::time::Timespec;

use super::cpu::SIGNAL_STACK_BYTES;
use super::{MAILBOX_ADDRESS, Step};

/// What the host posts. Each has the bit [`COMMAND`].
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Command {
    /// Call a function, with the registers.
    Call = COMMAND,
    /// Return from a callback, with the registers.
    Answer,
    /// Take on the whole state in the frame.
    Restore,
    TakeSteps,
    /// Clear the registers, the mailbox and the signal state, and report a signal. Only for a
    /// parked child.
    Reset,
}

pub(super) const COMMAND: u32 = 1 << 8;

/// What the stub posts.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Report {
    Returned = 1,
    Callback,
    Signal,
    StepsTaken,
    /// Anything else: the guest has written the mailbox.
    Nonsense,
}

/// The bit that a sender adds to its message before it sleeps, so that the reply wakes it.
pub(super) const SLEEPING: u32 = 1 << 16;

/// In place of a number of spins: the stub parks after its report, which is what wakes the host.
pub(crate) const PARK: u32 = u32::MAX;

#[repr(C)]
pub(super) struct Layout {
    /// The last command or report. With the first registers it fills one cache line, which is all
    /// that a simple call moves between the CPUs.
    pub turn: AtomicU32,
    /// How often the stub looks for a command before it sleeps.
    pub spins: AtomicU32,
    /// The registers that are passed, in an order that each CPU's module chooses.
    pub registers: [AtomicU64; 63],
    /// The result of the step that failed.
    pub failure: [AtomicU64; 7],
    /// Which registers the stub clears before it reports, in terms that each CPU chooses.
    pub wipes: AtomicU64,
    pub steps: [AtomicU64; (Mailbox::MAX_STEPS + 1) * size_of::<Step>() / 8],
}

/// Where the frame for [`Command::Restore`] goes.
pub(super) const FRAME_OFFSET: u64 = 4096;

const _: () = assert!(size_of::<Layout>() as u64 <= FRAME_OFFSET);

/// The child's signal stack, which follows the layout, as a `stack_t`.
pub(super) const SIGNAL_STACK: [u64; 3] =
    [MAILBOX_ADDRESS + SIGNAL_STACK_BYTES, 0, SIGNAL_STACK_BYTES];

/// The first bytes of a domain's memory file, below any guest address.
#[derive(Clone)]
pub(crate) struct Mailbox(Arc<SharedMemory>);

impl Mailbox {
    pub const BYTES: u64 = 2 * SIGNAL_STACK_BYTES;
    pub const MAX_STEPS: usize = 31;

    /// The parts that registers pass through: the layout and a frame, and the signal stack's top.
    pub const USED: [Range<u64>; 2] = [0..16 << 10, Self::BYTES - (16 << 10)..Self::BYTES];

    /// A file in which each guest address below `end` is an offset, and its mailbox.
    pub fn with_memory_file(end: u64, is_secret: bool) -> std::io::Result<Self> {
        SharedMemory::partly_mapped(end, FRAME_OFFSET as usize, is_secret).map(Self)
    }

    pub fn file(&self) -> &Arc<SharedMemory> {
        &self.0
    }

    #[inline]
    pub fn post(&self, command: Command, spins: u32) {
        let layout = self.layout();
        layout.spins.store(spins, Relaxed);
        if layout.turn.swap(command as u32, AcqRel) & SLEEPING != 0 {
            let _ = futex::wake(&layout.turn, futex::Flags::empty(), 1);
        }
    }

    /// The answer to `command`, if it has come.
    #[inline]
    pub fn report(&self, command: Command) -> Option<Report> {
        let turn = self.layout().turn.load(Acquire) & !SLEEPING;
        let known = [Report::Returned, Report::Callback, Report::Signal, Report::StepsTaken];
        let report = known.into_iter().find(|&report| report as u32 == turn);
        (turn != command as u32).then(|| report.unwrap_or(Report::Nonsense))
    }

    /// Sleeps until `command` is answered. Returns `false` only if the time ran out.
    pub fn sleep(&self, command: Command, limit: Duration) -> bool {
        let (turn, asleep) = (&self.layout().turn, command as u32 | SLEEPING);
        let _ = turn.compare_exchange(command as u32, asleep, AcqRel, Acquire);
        let limit = Timespec::try_from(limit).ok();
        futex::wait(turn, futex::Flags::empty(), asleep, limit.as_ref()) != Err(Errno::TIMEDOUT)
    }

    pub fn put_steps(&self, steps: &[Step]) {
        let words = steps.iter().chain([&Step::END]).flat_map(bytemuck::cast_ref::<_, [u64; 8]>);
        self.layout().steps.iter().zip(words).for_each(|(cell, &word)| cell.store(word, Relaxed));
    }

    /// Zeroes the registers. Call it between a report and the next command, when the stub reads none.
    pub fn forget_registers(&self) {
        (0..self.layout().registers.len()).for_each(|register| self.set(register, 0));
    }

    /// Has the stub keep nothing of the guest's in its registers, where a core dump would find it.
    pub fn ask_for_wiped_registers(&self) {
        self.layout().wipes.store(super::cpu::registers_to_wipe(), Relaxed);
    }

    /// Why the stub gave up, if it did.
    pub fn failure(&self) -> Option<Errno> {
        let errno = self.layout().failure[0].load(Relaxed).wrapping_neg();
        (1..4096).contains(&errno).then(|| Errno::from_raw_os_error(errno as i32))
    }

    #[inline]
    pub(super) fn get(&self, register: usize) -> u64 {
        self.layout().registers[register].load(Relaxed)
    }

    /// Sets a register, but leaves its cache line clean if it has that value already.
    #[inline]
    pub(super) fn set(&self, register: usize, value: u64) {
        if self.get(register) != value {
            self.layout().registers[register].store(value, Relaxed);
        }
    }

    /// Copies from an address in the child. `None` unless it is in the mailbox.
    pub(super) fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read_into(address, bytemuck::bytes_of_mut(&mut value)).and(Some(value))
    }

    pub(super) fn read_into(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let last = Self::BYTES - into.len() as u64;
        let offset = address.checked_sub(MAILBOX_ADDRESS).filter(|&offset| offset <= last)?;
        let read = retry_on_intr(|| rustix::io::pread(self.0.as_fd(), &mut *into, offset));
        (read == Ok(into.len())).then_some(())
    }

    pub(super) fn put_frame<T: Pod>(&self, frame: &T) -> Result<(), Errno> {
        let write = || rustix::io::pwrite(self.0.as_fd(), bytemuck::bytes_of(frame), FRAME_OFFSET);
        if retry_on_intr(write)? == size_of::<T>() { Ok(()) } else { Err(Errno::NOSPC) }
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the pages are mapped while `self` lives, and any bytes are valid atomics.
        unsafe { &*self.0.pointer().cast() }
    }
}
