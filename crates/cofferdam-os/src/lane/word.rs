//! A word that one thread changes and another waits on.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};
use rustix::time::Timespec;

#[derive(Default)]
pub(super) struct Word {
    value: AtomicU32,
    sleepers: AtomicU32,
}

impl Word {
    pub fn get(&self) -> u32 {
        self.value.load(SeqCst)
    }

    pub fn set(&self, value: u32) {
        self.value.store(value, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            let _ = futex::wake(&self.value, Flags::PRIVATE, i32::MAX as u32);
        }
    }

    /// Returns false unless the value was `from`. Wakes nobody.
    pub fn change(&self, from: u32, to: u32) -> bool {
        self.value.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    /// Spins, and then sleeps for at most `sleep`. It may return early.
    pub fn wait_while(&self, value: u32, spin: Duration, sleep: Duration) {
        let start = Instant::now();
        while self.get() == value && start.elapsed() < spin {
            std::hint::spin_loop();
        }
        if self.get() == value && !sleep.is_zero() {
            let limit = Timespec::try_from(sleep).ok();
            self.sleepers.fetch_add(1, SeqCst);
            let _ = futex::wait(&self.value, Flags::PRIVATE, value, limit.as_ref());
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }
}
