//! Leaving no trace of a key: in registers, on the stack, or in the frame of a signal.

use cofferdam_os::scrub::{clear_registers, signal_bytes, wipe, wipe_signal_stack, wipe_stack};
use cofferdam_os::thread::without_signals;
use rustix::io::Result;

use super::backing::Backing;
use super::cpu::SignalDetector;
use super::stack;

/// Wipes the traces of one kind of work, whose depth of stack it has measured.
#[derive(Clone, Copy, Hash)]
pub(super) struct Scrubber {
    depth: usize,
    detector: Option<SignalDetector>,
}

impl Scrubber {
    /// Measures `sample`, which must take every path that the work can. The depth depends on the
    /// compiler, its options and the CPU.
    pub fn for_work_like(sample: impl FnOnce()) -> Result<Self> {
        const FOR_CLOSURES_AND_ALIGNMENT: usize = 128;
        let depth = on_spare_stack(sample)? + FOR_CLOSURES_AND_ALIGNMENT;
        Ok(Self { depth, detector: SignalDetector::find() })
    }

    /// Runs `work`, and wipes its traces. `work` must make no system call, and return nothing
    /// secret.
    #[inline(always)]
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        if let Some(detector) = self.detector {
            detector.arm();
        }
        let result = out_of_line(work);
        clear_registers();
        if self.detector.is_some_and(SignalDetector::saw_no_signal) {
            wipe_stack(self.depth);
        } else {
            wipe_stack(self.depth + signal_bytes());
            wipe_signal_stack();
        }
        result
    }
}

/// Runs `work` in a stack frame of its own, so that the callee-saved registers are restored after
/// it.
#[inline(never)]
pub(super) fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Runs `work` on a temporary stack that is then wiped. Returns the bytes of stack that it used.
pub(super) fn on_spare_stack(work: impl FnOnce()) -> Result<usize> {
    const BYTES: usize = 256 << 10;
    const PAINT: u8 = 0xa5;
    let backing = Backing::swappable(BYTES)?;
    // SAFETY: the pages are ours alone, and many times what our own code needs.
    unsafe {
        backing.pointer().write_bytes(PAINT, BYTES);
        without_signals(|| stack::run_at(backing.pointer().add(BYTES), || out_of_line(work)));
        let words = std::slice::from_raw_parts(backing.pointer().cast::<[u8; 64]>(), BYTES / 64);
        let used = BYTES - 64 * words.iter().take_while(|&&line| line == [PAINT; 64]).count();
        wipe(backing.pointer().add(BYTES - used), used);
        clear_registers();
        Ok(used)
    }
}
