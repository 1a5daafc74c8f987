//! Leaving no trace of a key: in registers, on the stack, or in the frame of a signal.

use cofferdam_os::scrub::{clear_registers, signal_bytes, wipe, wipe_signal_stack, wipe_stack};
use cofferdam_os::thread::without_signals;
use rustix::io::Result;

use super::cpu::Tripwire;
use super::frame::Frame;
use super::stack;

/// Cleans up after one kind of work, whose use of the stack it has measured.
#[derive(Clone, Copy)]
pub(super) struct Scrubber {
    depth: usize,
    tripwire: Option<Tripwire>,
}

impl Scrubber {
    /// `sample` takes every path that the work can. It is measured because the depth depends on
    /// the compiler, its options and the CPU.
    pub fn for_work_like(sample: impl FnOnce()) -> Result<Self> {
        const FOR_CLOSURES_AND_ALIGNMENT: usize = 128;
        let depth = on_spare_stack(sample)? + FOR_CLOSURES_AND_ALIGNMENT;
        Ok(Self { depth, tripwire: Tripwire::find() })
    }

    /// `work` makes no system call, and returns nothing secret.
    #[inline(always)]
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        if let Some(tripwire) = self.tripwire {
            tripwire.set();
        }
        let result = apart(work);
        clear_registers();
        if self.tripwire.is_some_and(Tripwire::is_intact) {
            wipe_stack(self.depth);
        } else {
            wipe_stack(self.depth + signal_bytes());
            wipe_signal_stack();
        }
        result
    }
}

/// Runs `work` in a frame of its own, which gives back the registers that a function preserves.
#[inline(never)]
pub(super) fn apart<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Runs `work` where it leaves no trace, and says how much stack it used.
pub(super) fn on_spare_stack(work: impl FnOnce()) -> Result<usize> {
    const BYTES: usize = 256 << 10;
    const PAINT: u8 = 0xa5;
    let frame = Frame::swappable(BYTES)?;
    // SAFETY: the frame is ours alone, and many times what our own code needs.
    unsafe {
        frame.pointer().write_bytes(PAINT, BYTES);
        without_signals(|| stack::run_at(frame.pointer().add(BYTES), || apart(work)));
        let words = std::slice::from_raw_parts(frame.pointer().cast::<[u8; 64]>(), BYTES / 64);
        let used = BYTES - 64 * words.iter().take_while(|&&line| line == [PAINT; 64]).count();
        wipe(frame.pointer().add(BYTES - used), used);
        clear_registers();
        Ok(used)
    }
}
