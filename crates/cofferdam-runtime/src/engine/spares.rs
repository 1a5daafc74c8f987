//! Machines that dropped domains have left behind. Wiping a slot is far cheaper than mapping one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam_os::fork::{self, Mutex};

use super::parking::Lodging;
use super::{EngineState, Kept, Machine};
use crate::Policy;

/// For each checkpoint, and for the whole process. A spare keeps its seat.
const MAX_EACH: usize = 4;
const MAX_IN_ALL: usize = 32;

static IN_ALL: AtomicUsize = AtomicUsize::new(0);

/// Machines that hold just one checkpoint, each with the fork generation in which it was left.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<(Machine, u32)>>);

impl Spares {
    pub fn take(&self, policy: &Policy) -> Option<Machine> {
        let (mut machine, generation) = self.0.lock().pop()?;
        IN_ALL.fetch_sub(1, Relaxed);
        machine.memory.memory_limit = policy.memory;
        (generation == fork::generation()).then_some(machine)
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        IN_ALL.fetch_sub(self.0.lock().len(), Relaxed);
    }
}

impl Machine {
    /// Rolls back to `frozen`, and leaves the slot for the next domain that starts from it.
    /// The machine must not be used again.
    pub fn retire(&mut self, frozen: &EngineState) {
        let is_wanted =
            IN_ALL.load(Relaxed) < MAX_IN_ALL && frozen.spares.0.lock().len() < MAX_EACH;
        let is_plain =
            matches!((&self.lodging, &frozen.kept), (Lodging::Seated(_), Kept::Translate(_)))
                && !self.memory.slot.runs_natively()
                && !self.memory.has_regions();
        if is_wanted
            && is_plain
            && self.roll_back(frozen).is_ok()
            && let Some(husk) = self.husk(frozen)
        {
            IN_ALL.fetch_add(1, Relaxed);
            let spare = (std::mem::replace(self, husk), fork::generation());
            frozen.spares.0.lock().push(spare);
        }
    }
}
