//! Which translate domain gets a slot, and the reuse of slots.
//!
//! Linux allows a process some 65,000 mappings, and a slot takes a few dozen. The first few hundred
//! domains get a [`SlotPermit`] and keep their slots. The rest share as many more, and are
//! [parked](super::parking) when they lose theirs.
//!
//! A rollback is far cheaper than mapping a slot. So a slot that a domain has lost or left goes to
//! another that has the same checkpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam_os::fork::{self, LazyLock, Mutex};

use super::TranslateBackend;
use super::parking::{CacheHandle, Evicted, Idle, WeakCacheHandle};
use crate::engine::EngineState;
use crate::engine::backend::{Instance, Origin};
use crate::memory::{Headroom, MAX_MAP_COUNT};
use crate::{Policy, Result};

/// A translate domain that is in a slot.
pub(super) type InSlot = Instance<TranslateBackend>;

/// The number of permits, and also of the shared slots. It leaves each slot 80 mappings, and the
/// host a quarter of the kernel's limit.
static SLOTS: LazyLock<usize> = LazyLock::new(|| (*MAX_MAP_COUNT / 4 * 3 / 80 / 2).clamp(1, 4096));

const MAX_SPARES_PER_CHECKPOINT: usize = 4;
const MAX_SPARES: usize = 32;

pub(in crate::engine) static SLOT_CACHE: SlotCache = SlotCache {
    permits: AtomicUsize::new(0),
    spares: AtomicUsize::new(0),
    resident: Mutex::new(VecDeque::new()),
};

/// The process's account of its translate slots.
pub(in crate::engine) struct SlotCache {
    /// How many [`SlotPermit`]s exist. A spare slot keeps its permit.
    permits: AtomicUsize,
    /// How many slots are in all checkpoints' [`Spares`].
    spares: AtomicUsize,
    /// The domains that hold shared slots, in the order in which they are considered for eviction.
    resident: Mutex<VecDeque<WeakCacheHandle>>,
}

#[expect(clippy::large_enum_variant, reason = "it is unpacked at once")]
pub(in crate::engine) enum Thawed {
    InSlot(InSlot),
    Idle(Idle),
}

/// Who may take a domain's slot.
#[repr(u8)]
pub(super) enum Residency {
    /// Nobody, though the domain has no permit: it is being loaded, or cannot be parked.
    Owned,
    /// Nobody, until the domain is dropped.
    Permitted(SlotPermit),
    /// Another domain, once this one has checked in again.
    Borrowed(CacheHandle),
}

impl Residency {
    /// Makes a borrowed slot owned, and returns its domain's handle.
    pub fn end_loan(&mut self) -> Option<CacheHandle> {
        let Self::Borrowed(handle) = self else { return None };
        let handle = handle.clone();
        *self = Self::Owned;
        Some(handle)
    }
}

/// The right to keep a slot.
pub(super) struct SlotPermit(());

impl Drop for SlotPermit {
    fn drop(&mut self) {
        SLOT_CACHE.permits.fetch_sub(1, Relaxed);
    }
}

/// The slots that dropped domains of one checkpoint have left, rolled back. Each has the fork
/// generation in which it was left.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<(InSlot, u32)>>);

impl Spares {
    fn of(state: &EngineState) -> Option<&Self> {
        Some(&state.shared::<TranslateBackend>()?.spares)
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        SLOT_CACHE.spares.fetch_sub(self.0.lock().len(), Relaxed);
    }
}

impl SlotCache {
    /// Starts a domain from `state`: in a spare slot, in a new one, or else parked.
    pub fn thaw(&self, state: &Arc<EngineState>, policy: &Arc<Policy>) -> Result<Thawed> {
        if let Some(mut spare) = self.take_spare(state) {
            spare.backend.memory.memory_limit = policy.memory;
            return Ok(Thawed::InSlot(spare));
        }
        let residency = match self.permit() {
            // Parking would lose the shadow of return addresses.
            _ if policy.checks_returns => Residency::Owned,
            Some(permit) => Residency::Permitted(permit),
            None => return Ok(Thawed::Idle(Idle::new(state, policy))),
        };
        let mut instance = InSlot::new(policy, Origin::Checkpoint(state))?;
        instance.backend.residency = residency;
        Ok(Thawed::InSlot(instance))
    }

    pub(super) fn permit(&self) -> Option<SlotPermit> {
        let admit =
            |taken| (taken < *SLOTS && Headroom::now() > Headroom::Scarce).then_some(taken + 1);
        self.permits.fetch_update(Relaxed, Relaxed, admit).ok()?;
        Some(SlotPermit(()))
    }

    fn take_spare(&self, state: &EngineState) -> Option<InSlot> {
        let (spare, generation) = Spares::of(state)?.0.lock().pop()?;
        self.spares.fetch_sub(1, Relaxed);
        (generation == fork::generation()).then_some(spare)
    }

    /// Rolls a finished domain back, if its slot is wanted as a spare. Returns what the domain is to
    /// hold in its place, after which [`keep_spare`](Self::keep_spare) takes the slot.
    pub fn prepare_spare(&self, instance: &mut InSlot, state: &EngineState) -> Option<Idle> {
        let is_wanted = self.spares.load(Relaxed) < MAX_SPARES
            && Spares::of(state)?.0.lock().len() < MAX_SPARES_PER_CHECKPOINT
            && matches!(instance.backend.residency, Residency::Permitted(_));
        (is_wanted && reset(instance, state)).then(|| Idle::retired(&instance.backend))
    }

    pub fn keep_spare(&self, instance: InSlot, state: &EngineState) {
        if let Some(spares) = Spares::of(state) {
            self.spares.fetch_add(1, Relaxed);
            spares.0.lock().push((instance, fork::generation()));
        }
    }

    /// A shared slot that holds just `state`.
    pub(super) fn borrow(&self, state: &Arc<EngineState>, policy: &Policy) -> Result<Box<InSlot>> {
        if let Some(Evicted { mut instance, state: Some(held) }) = self.evict()
            && Arc::ptr_eq(&held, state)
            && reset(&mut instance, state)
        {
            return Ok(instance);
        }
        InSlot::new(policy, Origin::Checkpoint(state)).map(Box::new)
    }

    /// Makes a domain that has borrowed a slot a candidate for eviction.
    pub(super) fn add_resident(&self, domain: &CacheHandle) {
        self.resident.lock().push_back(domain.downgrade());
    }

    /// Parks a domain if all shared slots are taken, or mappings are scarce. This is the clock
    /// algorithm: a domain that was used lately gets a second chance.
    fn evict(&self) -> Option<Evicted> {
        let slots = if Headroom::now() > Headroom::Scarce { *SLOTS } else { 0 };
        for _ in 0..2 * *SLOTS + 1 {
            let mut resident = self.resident.lock();
            let oldest = if resident.len() < slots { None } else { resident.pop_front() }?;
            drop(resident);
            let Some(domain) = oldest.upgrade() else { continue };
            match domain.evict() {
                None => self.resident.lock().push_back(oldest),
                evicted => return evicted,
            }
        }
        None
    }
}

/// Wipes a slot for another domain. Returns `false` if that cannot be done: a rollback keeps Regions.
fn reset(instance: &mut InSlot, state: &EngineState) -> bool {
    !instance.backend.memory.has_regions() && instance.roll_back(state).is_ok()
}
