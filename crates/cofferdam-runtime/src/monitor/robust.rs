//! Robust mutexes, whose next owner is told that the last one ended while it held them.

use super::Monitor;
use super::futex::{HAS_WAITERS, OWNER, OWNER_DIED};
use super::threads::Thread;
use crate::memory::{BadAddress, GuestMemory};

/// Linux's own bound, which a list with a cycle runs into.
const MAX_MUTEXES: usize = 2048;

impl Monitor {
    /// For a guest that is over, or is about to be rolled back. Other processes may be waiting.
    pub fn abandon_shared_mutexes(&mut self) {
        let mappings = self.machine.memory.table().all();
        if self.shares_memory && mappings.iter().any(|mapping| mapping.backing.is_shared()) {
            (0..self.process.threads.len()).for_each(|index| self.abandon_robust_mutexes(index));
        }
    }

    /// Gives up those of thread number `index`.
    pub(super) fn abandon_robust_mutexes(&mut self, index: usize) {
        let Thread { id, robust_list, .. } = self.process.threads.all[index];
        // As under Linux, a damaged list is followed as far as it goes.
        let _ = self.abandon_list(robust_list, id);
    }

    fn abandon_list(&mut self, head: u64, owner: u32) -> Result<(), BadAddress> {
        // The last is the mutex that the thread was in the midst of locking or unlocking.
        let [mut next, word_offset, pending]: [u64; 3] = self.machine.memory.read_value(head)?;
        // The lowest bit marks priority inheritance.
        let word_of = |entry: u64| (entry & !1).wrapping_add(word_offset);
        for _ in 0..MAX_MUTEXES {
            let entry = next & !1;
            if entry == head {
                break;
            }
            next = self.machine.memory.read_value(entry)?;
            self.abandon(word_of(entry), owner)?;
        }
        if pending == 0 { Ok(()) } else { self.abandon(word_of(pending), owner) }
    }

    fn abandon(&mut self, address: u64, owner: u32) -> Result<(), BadAddress> {
        let word: u32 = self.machine.memory.read_value(address)?;
        if word & OWNER == owner && address.is_multiple_of(4) {
            // A waiter in another process may set its bit at any moment.
            self.machine.memory.write_value(address, &(HAS_WAITERS | OWNER_DIED))?;
            let shared = self.shared_word(address).unwrap_or(None);
            self.wake_everywhere(address, shared, 1, u32::MAX);
        }
        Ok(())
    }
}
