//! The part that runs on a lane.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use cofferdam_os::lane::Turn;

use crate::arch::{Cpu, reg};
use crate::engine::{Halt, Runner};
use crate::monitor::alarm::{self, Time};

/// What the monitor tells its lanes.
#[derive(Default)]
pub(super) struct Board {
    /// The calling thread is running the guest, and must be interrupted for a thread that is back.
    pub wants_bell: AtomicBool,
    /// A [bit](futex_bit) for each futex on which a thread may be waiting.
    pub futexes: AtomicU64,
}

pub(super) fn futex_bit(address: u64) -> u64 {
    1 << (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58)
}

/// A thread that has come back.
pub(super) struct Trip {
    pub cpu: Box<Cpu>,
    pub halt: Halt,
    pub length: Time,
    pub cpu_time: Duration,
}

impl Trip {
    pub fn make(mut runner: Runner, mut cpu: Box<Cpu>, board: &Board, turn: &mut Turn<'_>) -> Self {
        let (start, used) = (alarm::now(), runner.cpu_time());
        let halt = loop {
            if turn.is_recalled() {
                break Halt::Paused;
            }
            match runner.run(turn, &mut cpu) {
                Halt::Syscall if wakes_nobody(&cpu, board) => cpu.general[reg::RESULT] = 0,
                halt => break halt,
            }
        };
        let cpu_time = runner.cpu_time().saturating_sub(used);
        Self { cpu, halt, length: alarm::now() - start, cpu_time }
    }
}

/// Threads that meet at a barrier mostly spin, and the last to come makes this call all the same.
fn wakes_nobody(cpu: &Cpu, board: &Board) -> bool {
    let (number, [address, operation, ..]) = cpu.system_call();
    // The monitor sets a futex's bit before it reads the word, which this thread has written by now.
    fence(SeqCst);
    i64::from(number) == libc::SYS_futex
        && operation as i32 == libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG
        && address.is_multiple_of(4)
        && board.futexes.load(SeqCst) & futex_bit(address) == 0
}
