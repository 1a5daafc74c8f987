//! Deciding whether to spin. Spinning pays while both sides have a CPU to themselves, and otherwise
//! only keeps the other side waiting.

use super::sys::cpu::SPINS;

/// The spins that must fail before a rest. The first may do no more than wake the other side.
const TRIES: u32 = 2;
const LONGEST_REST: u32 = 128;

pub(super) struct Spinner {
    has_two_cpus: bool,
    /// Spins in a row that came to nothing.
    misses: u32,
    /// Turns to go without spinning.
    rest: u32,
}

impl Spinner {
    /// A spinner for a child of this thread, which has the same CPUs to choose from.
    pub fn new() -> Self {
        let cpus = rustix::thread::sched_getaffinity(None).map_or(2, |cpus| cpus.count());
        Self { has_two_cpus: cpus > 1, misses: 0, rest: 0 }
    }

    /// How often each side looks for the other's next message before it sleeps.
    #[inline]
    pub fn spins(&self) -> u32 {
        if self.has_two_cpus && self.rest == 0 { SPINS } else { 0 }
    }

    #[inline]
    pub fn spin<T>(&mut self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let spins = self.spins();
        for _ in 0..spins {
            if let Some(found) = look() {
                self.misses = 0;
                return Some(found);
            }
            std::hint::spin_loop();
        }
        if spins == 0 {
            self.rest = self.rest.saturating_sub(1);
        } else {
            self.misses = self.misses.wrapping_add(1);
            if self.misses.is_multiple_of(TRIES) {
                self.rest = 2u32.saturating_pow(self.misses / TRIES).min(LONGEST_REST);
            }
        }
        None
    }
}
