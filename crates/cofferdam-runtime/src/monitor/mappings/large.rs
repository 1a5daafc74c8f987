//! Mappings that a slot of 4 GiB, or the default memory limit, has no room for.
//!
//! Only the process engine has more addresses. If the policy leaves the choice of engine open, the
//! process moves there in the middle of its system call.
//!
//! Runtimes also map far more writable memory than they will use. Such a mapping is *unreserved*:
//! only the pages that have been used count. They are counted after the event, so a policy that
//! has lowered the limit gets no such mapping.

use rustix::io::Errno;

use super::MemoryCall;
use crate::engine::{LOW_ADDRESSES, Machine};
use crate::memory::{DEFAULT_LIMIT, Denied, GuestMemory, limit_in_force};
use crate::monitor::ending::Ending;
use crate::monitor::process::Parts;
use crate::monitor::time::usage::{account_cpu_time, restart_clock};
use crate::monitor::{Monitor, Record};
use crate::{Refusal, Result};

/// The smallest mapping that is unreserved because the default limit has no room for it.
const LARGE: u64 = 1 << 30;

/// What a call is about to map.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub length: u64,
    /// How many more bytes would count toward the memory limit.
    pub charge: u64,
    pub is_private_and_anonymous: bool,
    /// `MAP_NORESERVE`.
    pub may_overcommit: bool,
}

impl MemoryCall<'_> {
    /// Finds the mapping a place with `find`, on another engine if need be. Also says whether it is
    /// to be unreserved.
    pub(super) fn make_room<T>(
        &mut self,
        wanted: Wanted,
        find: impl Fn(&Self) -> Result<T, Denied>,
    ) -> Result<(T, bool), Denied> {
        let (found, memory) = (find(self), &self.machine.memory);
        if wanted.length < LARGE && !matches!(found, Err(Denied::Full)) {
            return Ok((found?, false));
        }
        let is_over = wanted.charge > memory.room().saturating_sub(memory.held);
        let has_default_limit = memory.memory_limit == u64::MAX;
        // Raising the limit must not stop a runtime that the default let start.
        let is_raised = memory.memory_limit > DEFAULT_LIMIT && wanted.may_overcommit;
        let is_unreserved = (has_default_limit || is_raised)
            && wanted.is_private_and_anonymous
            && wanted.length >= LARGE
            && (is_over || (wanted.may_overcommit && wanted.length >= DEFAULT_LIMIT));
        if !is_unreserved {
            // A slot that is full of data is near the default limit too, so moving would gain little.
            let is_nearly_over =
                has_default_limit && wanted.charge > 0 && memory.room() < wanted.charge + LARGE;
            match found {
                Err(Denied::Full) if is_over || is_nearly_over => return Err(Denied::MemoryLimit),
                Err(Denied::Full) => {}
                found => return Ok((found?, false)),
            }
        }
        if wanted.length > Machine::MOST_ADDRESSES {
            return Err(Denied::Full);
        }
        if !wanted.may_overcommit && wanted.charge > memory_and_swap() {
            // Linux would refuse it too.
            return Err(starve(self.record, None));
        }
        if self.machine.memory.usable().end - self.machine.memory.usable().start > LOW_ADDRESSES {
            // It is on the process engine already.
        } else if !self.move_to_larger_engine()? {
            return match found {
                Err(Denied::Full) => Err(starve(self.record, Some(Refusal::AddressSpace))),
                found => Ok((found?, false)),
            };
        }
        if is_unreserved {
            self.group.layout.has_unreserved_memory = true;
            self.group.request_rearm();
        }
        Ok((find(self)?, is_unreserved))
    }

    fn move_to_larger_engine(&mut self) -> Result<bool, Denied> {
        account_cpu_time(self.machine, self.group);
        let control = &mut *self.control;
        let has_moved = self.machine.enlarge(self.policy, |it| control.is_about_to_end(it))?;
        restart_clock(self.machine, self.group);
        Ok(has_moved)
    }
}

fn starve(record: &mut Record, refusal: Option<Refusal>) -> Denied {
    refusal.into_iter().for_each(|refusal| record.refuse(refusal));
    record.set_starved(true);
    Errno::NOMEM.into()
}

fn memory_and_swap() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram + machine.totalswap) * u64::from(machine.mem_unit)
}

impl Monitor {
    /// Ends the current process if it has written more than the limit allows: to unreserved
    /// mappings, or to those that did not count while it waited for its turn. This comes at every
    /// system call and every turn.
    #[inline]
    pub(in crate::monitor) fn check_unreserved_memory(&mut self) -> Result<()> {
        let group = self.process.group();
        let is_unreserved = group.layout.has_unreserved_memory;
        if !(is_unreserved || group.kin.has_company) || group.kin.has_ended() {
            return Ok(());
        }
        let Parts { machine, files, .. } = self.process.parts();
        let (limit, charged) = (machine.memory.limit(), machine.memory.charged());
        let share = limit_in_force(limit).saturating_sub(machine.memory.elsewhere);
        let is_over = if is_unreserved {
            let (used, least) =
                (machine.memory_elsewhere(), if limit == u64::MAX { 0 } else { charged });
            let exceeds = |in_files: u64| used > share.saturating_sub(in_files).max(least);
            exceeds(files.held()) && exceeds(files.measure())
        } else {
            limit == u64::MAX
                && charged > share
                && machine.memory.written_bytes().unwrap_or(charged) > share
        };
        if !is_over {
            return Ok(());
        }
        self.record.refuse(Refusal::Limit("memory"));
        self.end_process(Ending::OutOfMemory)
    }
}
