//! What each *life* of a guest must renew. A life starts with each copy of a checkpoint and each
//! rollback, and looks to the guest like the child of a `fork`.
//!
//! Work that is pending here keeps calls off the fast path.

mod canary;
mod fork_handlers;

use std::sync::Arc;

use cofferdam_os::fork;

pub(super) use self::canary::CanarySearch;
use self::fork_handlers::ForkHandlers;
pub use self::fork_handlers::MARKER as FORK_MARKER;
use super::threads::{ThreadId, fresh_id};
use crate::engine::Memory;
use crate::{Error, Policy, Result};

pub(super) struct Life {
    /// The next call has work before or after it. Any system call sets this, and the end of the
    /// call clears it, unless streams are left to flush or a refusal has yet to fail a call.
    needs_slow_path: bool,
    /// The guest can map memory that other domains or processes can map too.
    shares_memory: bool,
    own_thread_id: Option<ThreadId>,
    /// The checkpoint has locked pages, which a rollback may have mapped afresh.
    must_lock_memory: bool,
    /// The addresses of the stack canary's copies, if it has yet to be renewed.
    stale_canary: Option<Arc<[u64]>>,
    fork_handlers: Option<ForkHandlers>,
    /// The guest's fork handlers have yet to run for this life.
    is_fresh_copy: bool,
    fork_generation: u32,
}

/// What a checkpoint keeps for the lives that start from it.
pub(super) struct LifeState {
    needs_slow_path: bool,
    has_locked_memory: bool,
    /// The addresses of the stack canary's copies.
    canary: Arc<[u64]>,
    fork_handlers: Option<ForkHandlers>,
    has_fork_handlers: bool,
}

impl Life {
    pub fn new(policy: &Policy) -> Self {
        Self {
            needs_slow_path: false,
            shares_memory: !policy.write.is_empty() || !policy.descriptors.is_empty(),
            own_thread_id: None,
            must_lock_memory: false,
            stale_canary: None,
            fork_handlers: None,
            is_fresh_copy: false,
            fork_generation: fork::generation(),
        }
    }

    /// The canary is renewed at the first call, since writing it takes a slot, which the domain may
    /// never need.
    pub fn thaw(saved: &LifeState, policy: &Policy) -> Self {
        let mut life = Self { stale_canary: Some(saved.canary.clone()), ..Self::new(policy) };
        life.start(saved);
        life
    }

    pub fn save(
        &self,
        memory: &Memory,
        search: CanarySearch,
        has_locked_memory: bool,
    ) -> LifeState {
        LifeState {
            needs_slow_path: self.needs_slow_path,
            has_locked_memory,
            canary: search.finish(memory),
            fork_handlers: self.fork_handlers,
            has_fork_handlers: !self.fork_handlers(memory).is_empty(),
        }
    }

    pub fn start(&mut self, saved: &LifeState) {
        self.must_lock_memory = saved.has_locked_memory;
        (self.fork_handlers, self.is_fresh_copy) = (saved.fork_handlers, saved.has_fork_handlers);
        self.needs_slow_path = saved.needs_slow_path
            || self.shares_memory
            || self.must_lock_memory
            || self.is_fresh_copy
            || self.stale_canary.is_some();
    }

    #[inline(always)]
    pub fn has_host_forked(&self) -> bool {
        self.fork_generation != fork::generation()
    }

    /// A child inherits neither its parent's mutexes nor the locks on its memory.
    pub fn adopt_after_fork(&mut self) {
        (self.fork_generation, self.own_thread_id) = (fork::generation(), None);
        (self.must_lock_memory, self.is_fresh_copy, self.needs_slow_path) = (true, true, true);
    }

    #[inline(always)]
    pub fn needs_slow_path(&self) -> bool {
        self.needs_slow_path
    }

    #[inline(always)]
    pub fn set_needs_slow_path(&mut self, needs: bool) {
        self.needs_slow_path = needs;
    }

    #[inline(always)]
    pub fn shares_memory(&self) -> bool {
        self.shares_memory
    }

    pub fn share_memory(&mut self) {
        self.needs_slow_path |= !std::mem::replace(&mut self.shares_memory, true);
    }

    /// The id that the calling thread must take, if the guest shares memory. A mutex knows its
    /// owner by thread id, so all copies of one checkpoint would otherwise pass for the owner.
    pub fn own_thread_id(&mut self) -> Option<ThreadId> {
        self.shares_memory.then(|| *self.own_thread_id.get_or_insert_with(fresh_id))
    }

    pub fn lock_memory_again(&mut self, memory: &mut Memory) -> Result<()> {
        let action = "lock the guest's memory again (raise `ulimit -l`)";
        match std::mem::take(&mut self.must_lock_memory) {
            true => memory.lock_again().map_err(|cause| Error::system(action, cause)),
            false => Ok(()),
        }
    }

    pub fn renew_stale_canary(&mut self, memory: &mut Memory) -> Result<()> {
        self.stale_canary.take().map_or(Ok(()), |copies| canary::renew(memory, &copies))
    }

    pub fn forget_stale_canary(&mut self) {
        self.stale_canary = None;
    }

    #[inline(always)]
    pub fn is_fresh_copy(&self) -> bool {
        self.is_fresh_copy
    }

    pub fn set_fresh_copy(&mut self, is_fresh_copy: bool) {
        self.is_fresh_copy = is_fresh_copy;
    }

    pub fn find_fork_handlers(&mut self, memory: &Memory, near: u64) -> bool {
        self.fork_handlers = ForkHandlers::find(memory, near);
        self.fork_handlers.is_some()
    }

    pub fn fork_handlers(&self, memory: &Memory) -> Vec<u64> {
        self.fork_handlers.map(|list| list.for_child(memory)).unwrap_or_default()
    }
}

impl LifeState {
    #[inline(always)]
    pub fn has_fork_handlers(&self) -> bool {
        self.has_fork_handlers
    }

    pub fn canary(&self) -> &[u64] {
        &self.canary
    }

    /// Must come before the guest runs from this checkpoint.
    #[inline]
    pub fn renew_canary(&self, memory: &mut Memory) -> Result<()> {
        canary::renew(memory, &self.canary)
    }
}
