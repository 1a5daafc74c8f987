//! Work before and after a call, which most calls do without.
//!
//! Any system call asks for a look afterwards. A guest then goes back to the fast path unless it
//! still has streams to flush, or a refusal that it has yet to fail for.

use super::Monitor;
use super::process::fresh_id;
use crate::memory::GuestMemory;
use crate::{Error, Result};

impl Monitor {
    #[inline(always)]
    pub fn needs_slow_path(&self) -> bool {
        self.has_chores
    }

    /// Whether [`take_fork_handlers`](Self::take_fork_handlers) may have any.
    #[inline(always)]
    pub fn is_fresh_copy(&mut self) -> Result<bool> {
        self.notice_fork().and(Ok(self.is_fresh_copy))
    }

    /// The functions that must run before any other.
    #[cold]
    pub fn take_fork_handlers(&mut self) -> Vec<u64> {
        if std::mem::take(&mut self.is_fresh_copy) { self.fork_handlers() } else { Vec::new() }
    }

    /// Puts back what a snapshot cannot hold.
    #[cold]
    pub fn prepare_call(&mut self) -> Result<()> {
        if let Some(copies) = self.stale_canary.take() {
            self.renew_canary(&copies)?;
        }
        if self.shares_memory {
            self.claim_thread_id();
        }
        if std::mem::take(&mut self.must_lock_memory) {
            self.machine.memory.lock_again().map_err(|cause| {
                Error::system("lock the guest's memory again (raise `ulimit -l`)", cause)
            })?;
        }
        Ok(())
    }

    pub fn finish_call(&mut self, has_streams: bool) -> Result<()> {
        self.has_chores = has_streams || !self.record.missing_grants().is_empty();
        self.check_grants()
    }

    /// Hears that the guest has memory that other domains or processes can reach.
    pub fn share_memory(&mut self) {
        self.has_chores |= !std::mem::replace(&mut self.shares_memory, true);
    }

    /// A mutex knows its owner by the id that the C library keeps for each thread. In shared
    /// memory, copies of one checkpoint would all pass for the owner, so each takes another id, as
    /// the child of a `fork` does.
    fn claim_thread_id(&mut self) {
        let own = *self.own_thread_id.get_or_insert_with(fresh_id);
        let threads = &self.process.threads;
        let (old, address) = (threads.current_id(), threads.all[threads.current].clear_on_exit);
        let memory = &mut self.machine.memory;
        if old != own
            && memory.read_value(address) == Ok(old)
            && memory.write_value(address, &own).is_ok()
        {
            self.process.threads.rename_current(own);
            self.process.signals.timers.rename_thread(old, own);
            self.touched = true;
        }
    }
}
