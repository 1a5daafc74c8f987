//! Robust mutexes, whose next owner is told that the last one ended while it held them.

use rustix::io::Errno;

use super::futex::{HAS_WAITERS, OWNER, OWNER_DIED, shared_word};
use super::{Thread, Threads};
use crate::engine::Memory;
use crate::memory::{BadAddress, GuestMemory};
use crate::monitor::syscall::{Reply, put};

/// Linux's own bound, which ends a list that has a cycle.
const MAX_MUTEXES: usize = 2048;

const HEAD_BYTES: u64 = 24;

pub fn set_list(threads: &mut Threads, head: u64, size: u64) -> Reply {
    if size != HEAD_BYTES {
        return Err(Errno::INVAL.into());
    }
    threads.running_mut().robust_list = head;
    Ok(0)
}

pub fn get_list(memory: &mut Memory, threads: &Threads, [head, size]: [u64; 2]) -> Reply {
    put(memory, head, &threads.running().robust_list).and(put(memory, size, &HEAD_BYTES))
}

/// Releases every thread's robust mutexes, if other processes could be waiting for any.
pub fn abandon_shared(memory: &mut Memory, threads: &mut Threads) {
    if memory.mappings().iter().any(|mapping| mapping.backing.is_shared()) {
        (0..threads.len()).for_each(|index| abandon(memory, threads, index));
    }
}

/// Releases the robust mutexes that thread number `index` holds.
pub(super) fn abandon(memory: &mut Memory, threads: &mut Threads, index: usize) {
    let Thread { id, robust_list, .. } = threads.all[index];
    // As under Linux, a damaged list is followed as far as it goes.
    let _ = abandon_list(memory, threads, robust_list, id);
}

fn abandon_list(
    memory: &mut Memory,
    threads: &mut Threads,
    head: u64,
    owner: u32,
) -> Result<(), BadAddress> {
    // `pending` is the mutex that the thread was in the midst of locking or unlocking.
    let [mut next, word_offset, pending]: [u64; 3] = memory.read_value(head)?;
    let mut release = |memory: &mut Memory, entry: u64| {
        // The lowest bit of an entry's address marks priority inheritance.
        let address = (entry & !1).wrapping_add(word_offset);
        let word: u32 = memory.read_value(address)?;
        if word & OWNER == owner && address.is_multiple_of(4) {
            // A waiter in another process may set its bit at any moment, so assume that it has.
            memory.write_value(address, &(HAS_WAITERS | OWNER_DIED))?;
            let shared = shared_word(memory, address).unwrap_or(None);
            threads.wake_everywhere(address, shared, 1, u32::MAX);
        }
        Ok(())
    };
    for _ in 0..MAX_MUTEXES {
        let entry = next & !1;
        if entry == head {
            break;
        }
        next = memory.read_value(entry)?;
        release(memory, entry)?;
    }
    if pending == 0 { Ok(()) } else { release(memory, pending) }
}
