//! Domains that share slots.
//!
//! Between operations, such a domain leaves its slot in its [`CacheEntry`] and holds an [`Idle`]
//! stand-in. Another domain that needs a slot may then *park* it: take the slot, and leave just the
//! pages that differ from the checkpoint.
//!
//! ```text
//!            check out                       evict
//!   InUse <------------- Resident ----------------------> Parked
//!     |    ------------>                                     |
//!     ^      check in                                        |
//!     '------------------------ check out -------------------'
//! ```

use std::ops::Range;
use std::sync::{Arc, Weak};

use cofferdam_os::fork::{self, Mutex};
use rustix::io::Errno;

use super::TranslateBackend;
use super::slot_cache::{InSlot, Residency, SLOT_CACHE};
use crate::arch::Cpu;
use crate::engine::backend::{Backend, Context, Instance, Origin};
use crate::engine::errors::no_room;
use crate::engine::layout::USABLE;
use crate::engine::{Capabilities, EngineState};
use crate::memory::{
    AddressSpace, GuestMemory, MappedIn, Mapping, MemoryManager, ParkedMemory, Rights,
};
use crate::{Error, ErrorKind, Policy, Result};

/// What a domain holds while its slot may be taken: its mappings and limits, and a way to copy.
pub(in crate::engine) struct Idle {
    pub memory: MemoryManager<IdleSpace>,
}

/// Checks the slot out for each copy. A retired domain has no entry, and its copies fail.
pub(in crate::engine) struct IdleSpace(Option<CacheHandle>);

/// A domain's reference to its [`CacheEntry`].
#[derive(Clone)]
pub(in crate::engine) struct CacheHandle(Arc<Mutex<CacheEntry>>);

/// The cache's reference to an entry, which does not outlive the domain.
pub(super) struct WeakCacheHandle(Weak<Mutex<CacheEntry>>);

struct CacheEntry {
    contents: Contents,
    /// The checkpoint that the contents differ from.
    state: Arc<EngineState>,
    policy: Arc<Policy>,
    /// The domain has been used since it was last passed over for eviction.
    is_recent: bool,
    /// The generation whose fork the contents have last been adapted to.
    fork_generation: u32,
}

enum Contents {
    InUse,
    Resident(Box<InSlot>),
    Parked(Arc<Parked>),
}

struct Parked {
    memory: ParkedMemory,
    /// The registers, if a call could tell them from the checkpoint's.
    cpu: Option<Box<Cpu>>,
}

/// A slot that has been taken from a domain.
pub(super) struct Evicted {
    pub instance: Box<InSlot>,
    /// The checkpoint that it can be rolled back to, unless a fork has come between.
    pub state: Option<Arc<EngineState>>,
}

impl Idle {
    /// A parked domain that holds just `state`.
    pub(super) fn new(state: &Arc<EngineState>, policy: &Arc<Policy>) -> Self {
        let parked = Parked { memory: ParkedMemory::unchanged(&state.snapshot), cpu: None };
        let handle = CacheHandle(Arc::new(Mutex::new(CacheEntry {
            contents: Contents::Parked(Arc::new(parked)),
            state: state.clone(),
            policy: policy.clone(),
            is_recent: false,
            fork_generation: fork::generation(),
        })));
        let space = IdleSpace(Some(handle));
        Self { memory: MemoryManager::of_snapshot(space, &state.snapshot, policy) }
    }

    pub(super) fn retired(backend: &TranslateBackend) -> Self {
        Self { memory: backend.memory.stand_in(IdleSpace(None)) }
    }

    pub fn capabilities(&self) -> Capabilities {
        TranslateBackend::CAPABILITIES
    }

    /// Gets the domain a slot, which it keeps for good if a permit has become free.
    pub fn check_out(&self) -> Result<InSlot> {
        let handle = self.memory.space.0.as_ref().expect("a retired domain does not run");
        let mut instance = *handle.check_out()?;
        self.pass_limits(&mut instance.backend.memory);
        instance.backend.residency = match SLOT_CACHE.permit() {
            Some(permit) => Residency::Permitted(permit),
            None => Residency::Borrowed(handle.clone()),
        };
        Ok(instance)
    }

    /// Rebuilds the domain under engine `B`, if it is parked and its policy `allows` that.
    pub fn unpark_under<B: Backend>(
        &self,
        allows: impl FnOnce(&Policy) -> bool,
    ) -> Option<Result<Instance<B>>> {
        let entry = self.memory.space.0.as_ref()?.0.lock();
        let Contents::Parked(parked) = &entry.contents else { return None };
        let (parked, has_forked) = (parked.clone(), entry.has_forked());
        let (state, policy) = (entry.state.clone(), entry.policy.clone());
        drop(entry);
        allows(&policy).then(|| {
            let mut instance = Instance::<B>::new(&policy, Origin::Checkpoint(&state))?;
            parked.unpark(&mut instance)?;
            if has_forked {
                instance.after_host_fork()?;
            }
            self.pass_limits(instance.backend.memory_mut());
            Ok(instance)
        })
    }

    /// The limits can change while the domain is idle, and a reused slot has another domain's.
    fn pass_limits(&self, to: &mut MemoryManager) {
        (to.memory_limit, to.held) = (self.memory.memory_limit, self.memory.held);
    }
}

impl TranslateBackend {
    #[inline(always)]
    pub fn has_borrowed_slot(&self) -> bool {
        matches!(self.residency, Residency::Borrowed(_))
    }

    /// Ends the loan of the slot. Returns where to check it in, and what to hold meanwhile.
    ///
    /// A domain with locked or undumped pages keeps the slot, since parking copies to the heap.
    pub fn stand_in(&mut self) -> Option<(CacheHandle, Idle)> {
        let handle = self.residency.end_loan().filter(|_| !self.memory.table().has_secrets())?;
        let memory = self.memory.stand_in(IdleSpace(Some(handle.clone())));
        Some((handle, Idle { memory }))
    }
}

impl CacheHandle {
    pub fn check_in(&self, instance: Box<InSlot>) {
        let mut entry = self.0.lock();
        (entry.contents, entry.is_recent) = (Contents::Resident(instance), true);
    }

    /// Only the entry's own domain calls this, so two calls never overlap.
    fn check_out(&self) -> Result<Box<InSlot>> {
        let mut entry = self.0.lock();
        let contents = std::mem::replace(&mut entry.contents, Contents::InUse);
        let has_forked = entry.has_forked();
        drop(entry);
        let mut instance = match contents {
            Contents::Resident(instance) => instance,
            Contents::InUse => {
                return Err(Error::new(ErrorKind::Unavailable, "the domain was in use at a fork"));
            }
            Contents::Parked(parked) => {
                self.unpark(&parked).inspect_err(|_| self.set(Contents::Parked(parked)))?
            }
        };
        if has_forked {
            if let Err(error) = instance.after_host_fork() {
                self.set(Contents::Resident(instance));
                return Err(error);
            }
            self.0.lock().fork_generation = fork::generation();
        }
        Ok(instance)
    }

    fn unpark(&self, parked: &Parked) -> Result<Box<InSlot>> {
        let entry = self.0.lock();
        let (state, policy) = (entry.state.clone(), entry.policy.clone());
        drop(entry);
        let mut instance = SLOT_CACHE.borrow(&state, &policy)?;
        parked.unpark(&mut instance)?;
        SLOT_CACHE.add_resident(self);
        Ok(instance)
    }

    /// Parks the domain, unless it is in use or has been used lately.
    pub(super) fn evict(&self) -> Option<Evicted> {
        let entry = &mut *self.0.lock();
        let was_recent = std::mem::take(&mut entry.is_recent);
        let Contents::Resident(instance) = &mut entry.contents else { return None };
        let memory = if was_recent { None } else { instance.backend.memory.park().ok() }?;
        let cpu = instance.thread.cpu();
        let cpu = (!cpu.keeps_the_same_as(&entry.state.cpu)).then(|| Box::new(cpu.clone()));
        let parked = Contents::Parked(Arc::new(Parked { memory, cpu }));
        let Contents::Resident(instance) = std::mem::replace(&mut entry.contents, parked) else {
            return None;
        };
        Some(Evicted { instance, state: (!entry.has_forked()).then(|| entry.state.clone()) })
    }

    pub(super) fn set_checkpoint(&self, state: &Arc<EngineState>) {
        self.0.lock().state = state.clone();
    }

    pub(super) fn downgrade(&self) -> WeakCacheHandle {
        WeakCacheHandle(Arc::downgrade(&self.0))
    }

    fn set(&self, contents: Contents) {
        self.0.lock().contents = contents;
    }
}

impl WeakCacheHandle {
    pub fn upgrade(&self) -> Option<CacheHandle> {
        self.0.upgrade().map(CacheHandle)
    }
}

impl CacheEntry {
    fn has_forked(&self) -> bool {
        self.fork_generation != fork::generation()
    }
}

impl Parked {
    /// `instance` must hold just the checkpoint that this differs from.
    fn unpark<B: Backend>(&self, instance: &mut Instance<B>) -> Result<()> {
        let memory: &mut MemoryManager = instance.backend.memory_mut();
        memory.unpark(&self.memory).map_err(|cause| no_room("wake a domain", cause))?;
        if let Some(cpu) = &self.cpu {
            instance.thread.cpu_mut().clone_from(cpu);
        }
        Ok(())
    }
}

impl IdleSpace {
    fn visit(&self, copy: impl FnOnce(&mut MemoryManager) -> bool) -> bool {
        let Some(handle) = &self.0 else { return false };
        handle.check_out().is_ok_and(|mut instance| {
            let is_copied = copy(&mut instance.backend.memory);
            handle.check_in(instance);
            is_copied
        })
    }
}

impl AddressSpace for IdleSpace {
    fn usable(&self) -> Range<u64> {
        USABLE
    }

    fn mapped_in(&self) -> MappedIn {
        MappedIn::Nowhere
    }

    fn runs_natively(&self) -> bool {
        false
    }

    fn map(&mut self, _: &Mapping) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    fn protect(&mut self, _: Range<u64>, _: Rights) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    fn set_locked(&mut self, _: Range<u64>, _: bool) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    #[cold]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.visit(|memory| memory.read(address, into).is_ok())
    }

    #[cold]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.visit(|memory| memory.write(address, bytes).is_ok())
    }
}
