//! Running a guest thread on a [lane](cofferdam_os::lane), in parallel with the calling thread.
//!
//! A lane only computes. At anything else its thread halts with all its registers, in a state from
//! which the calling thread can go on. So the monitor, the mappings and the translator have one user.

use std::ops::Range;
use std::time::Duration;

use cofferdam_os::lane::Turn;

use super::Fault;
use super::backend::thread_cpu_time;
use crate::arch::Cpu;
use crate::arch::linux::SYSCALL_BYTES;
use crate::memory::MemoryManager;

/// Why a thread on a lane has stopped.
pub enum Halt {
    /// It can go on anywhere.
    Paused,
    /// Its instruction pointer is past the system call.
    Syscall,
    /// It is at an instruction for the calling thread to try again, such as a first write.
    Stuck,
    /// It has met a fault that another try would not repeat. This describes it.
    Faulted(Diagnosis),
    /// Besides that, a host's signal handler has made these pages writable unnoticed.
    Trampled(Range<u64>, Box<Halt>),
}

pub type Diagnosis = Box<dyn FnOnce(&MemoryManager, &Cpu) -> Fault + Send>;

/// What one engine does on a lane.
pub trait Run: Send {
    /// Goes on from `cpu`, and leaves the thread's registers there.
    fn run(&mut self, turn: &mut Turn<'_>, cpu: &mut Cpu) -> Halt;

    /// A clock that runs while the thread does.
    fn cpu_time(&self) -> Duration {
        thread_cpu_time()
    }
}

pub type Runner = Box<dyn Run>;

impl Halt {
    /// Leaves the thread as if it had been paused just before.
    pub fn rewind(&self, cpu: &mut Cpu) {
        if matches!(self, Self::Syscall) {
            cpu.ip = cpu.ip.wrapping_sub(SYSCALL_BYTES);
        }
    }

    /// A breakpoint or a single step, which leaves the instruction pointer past its instruction.
    pub(super) fn trapped(code: i32) -> Self {
        Self::Faulted(Box::new(move |memory, cpu| {
            Fault::of_signal(libc::SIGTRAP, code, None, memory, cpu)
        }))
    }

    /// For a thread that has left through the trampoline at `address`, and is to go there again.
    pub(super) fn at_trampoline(cpu: &mut Cpu, address: u64) -> Self {
        cpu.ip = address;
        #[cfg(target_arch = "x86_64")]
        {
            cpu.flags = 0;
            cpu.spread_floats();
        }
        Self::Stuck
    }
}
