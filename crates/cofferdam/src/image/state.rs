//! The guest's side of a checkpoint.

use std::sync::Arc;

use cofferdam_runtime::monitor::MonitorState;
use cofferdam_runtime::policy::HostState;

use super::Runtime;
use crate::value::{Epoch, Epochs};

/// A frozen guest, which domains start from and roll back to. Loading makes the first.
pub(crate) struct CheckpointState {
    pub monitor: MonitorState,
    pub runtime: Runtime,
    /// The host's time zone and locale, as the guest has them.
    pub host: Arc<HostState>,
    /// The epochs that led up to this state, in ascending order. The first is the image's.
    pub epochs: Vec<Epochs>,
    /// What to add to a pointer from the image. It is zero, unless each domain has its own load.
    pub shift: u64,
    /// How many times the image had been reloaded, at the load that this state comes from.
    pub reloads: u32,
}

impl CheckpointState {
    /// The state of a guest that started from `last`, and is frozen at the end of `epoch`. If nothing
    /// else has `last`, it loses its epochs, and must be dropped.
    pub fn after(
        last: &mut Arc<Self>,
        monitor: MonitorState,
        epoch: Epoch,
        host: Arc<HostState>,
    ) -> Self {
        let Self { runtime, shift, reloads, .. } = **last;
        let taken = Arc::get_mut(last).map(|last| std::mem::take(&mut last.epochs));
        let mut epochs = taken.unwrap_or_else(|| last.epochs.clone());
        // The image's epoch stays apart, since only its pointers are shifted.
        if !epochs[1..].last_mut().is_some_and(|latest| latest.extend_to(epoch)) {
            epochs.push(epoch.into());
        }
        Self { monitor, runtime, host, epochs, shift, reloads }
    }

    /// Turns one of this guest's addresses into a pointer for all domains of the image.
    #[inline(always)]
    pub fn in_image(&self, address: u64) -> (u64, Epoch) {
        (address.wrapping_sub(self.shift), self.epochs[0].first)
    }
}
