//! A fresh stack canary for each life, so that one cannot be guessed a byte at a time.
//!
//! Each thread has a copy, and so has each frame that is suspended in the checkpoint, on a thread
//! or in a coroutine. They change together, so those frames can still return.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::fork;
use memchr::memmem::Finder;
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip::SipHasher13;

use crate::arch::CANARY_OFFSET;
use crate::engine::{Machine, Memory};
use crate::memory::{GuestMemory, Rights};
use crate::monitor::threads::{Thread, ThreadGroup};
use crate::{Error, Result};

/// Each copy adds a page to every rollback. With more, the canary stays as it is.
const MAX_COPIES: usize = 4096;

thread_local! {
    /// A generator, with the fork generation in which it was keyed and the count of its uses.
    static GENERATOR: Cell<Option<(u32, SipHasher13, u64)>> = const { Cell::new(None) };
}

/// Finds the copies of the canary among the pages of a checkpoint.
pub(in crate::monitor) struct CanarySearch {
    canary: Option<Finder<'static>>,
    /// The first thread's stack, which is skipped: frames there that outlast a call never return.
    stack: Range<u64>,
    copies: Vec<u64>,
}

impl CanarySearch {
    pub fn new(machine: &Machine, group: &ThreadGroup) -> Self {
        let address = CANARY_OFFSET.map(|at| machine.cpu().thread_pointer.wrapping_add(at));
        let canary = address.and_then(|at| machine.memory.read_value::<u64>(at).ok());
        // A thread may have been stopped between loading the canary and using it.
        let mut stopped = group.threads.iter().filter_map(Thread::saved_cpu);
        let canary = canary.filter(|it| *it != 0 && !stopped.any(|cpu| cpu.general.contains(it)));
        Self {
            canary: canary.map(|it| Finder::new(&it.to_ne_bytes()).into_owned()),
            stack: group.layout.stack.clone(),
            copies: Vec::new(),
        }
    }

    /// A search that will see only the pages that have changed since the copies were `known`. If
    /// that search gave up, some copies would be missed, so this one gives up too.
    pub fn after(known: &[u64], machine: &Machine, group: &ThreadGroup) -> Self {
        let mut search = Self::new(machine, group);
        search.canary.take_if(|_| known.is_empty());
        if let Some(canary) = &search.canary {
            let read = |at| machine.memory.read_value::<[u8; 8]>(at);
            let is_copy = |&at: &u64| read(at).is_ok_and(|it| it == canary.needle());
            search.copies = known.iter().copied().filter(is_copy).collect();
        }
        search
    }

    pub fn visit(&mut self, page: u64, bytes: &[u8]) {
        if let Some(canary) = self.canary.as_ref().filter(|_| !self.stack.contains(&page)) {
            let aligned = canary.find_iter(bytes).filter(|offset| offset % 8 == 0);
            // Each known copy may be found again.
            let room = (2 * MAX_COPIES + 1).saturating_sub(self.copies.len());
            self.copies.extend(aligned.map(|offset| page + offset as u64).take(room));
        }
    }

    /// The addresses of the copies to renew.
    pub(super) fn finish(mut self, memory: &Memory) -> Arc<[u64]> {
        if self.copies.len() > 2 * MAX_COPIES {
            return [].into();
        }
        self.copies.sort_unstable();
        self.copies.dedup();
        self.copies.retain(|&at| memory.check(at, 8, Rights::WRITE).is_ok());
        if self.copies.len() > MAX_COPIES { [].into() } else { self.copies.into() }
    }
}

pub(super) fn renew(memory: &mut Memory, copies: &[u64]) -> Result<()> {
    let fail = |cause| Error::system("renew the stack canary", cause);
    // The low byte is zero, to stop a string from running over the canary.
    let canary = random().map_err(fail)? << 8;
    let written = copies.iter().try_for_each(|&at| memory.write_value(at, &canary));
    written.map_err(|_| memory.take_lock_failure().unwrap_or(fail(rustix::io::Errno::NOMEM)))
}

/// A number that a guest that has seen many cannot predict. Only the first takes a system call.
fn random() -> rustix::io::Result<u64> {
    let (generator, count) = match GENERATOR.get() {
        Some((generation, generator, count)) if generation == fork::generation() => {
            (generator, count)
        }
        _ => {
            let mut key = [0; 16];
            getrandom(&mut key, GetRandomFlags::empty())?;
            (SipHasher13::new_with_key(&key), 0)
        }
    };
    GENERATOR.set(Some((fork::generation(), generator, count + 1)));
    Ok(generator.hash(&count.to_ne_bytes()))
}
