//! Images under the keys engine. A guest runs there at the addresses that it was loaded at, so each
//! domain needs a load of its own, and every load has the same layout in a different slot.

use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_runtime::monitor::{Enclosure, LoadRecord, Monitor};
use cofferdam_runtime::report::Module;

use super::{CheckpointState, Library, load};
use crate::{Error, ErrorKind, Result};

/// The most unused loads to keep. Each saves a spawn its loading, but holds a descriptor and a slot.
const MAX_SPARE: usize = 16;

pub(super) struct Loads {
    load_record: Arc<LoadRecord>,
    /// The image's pointers are those of the first load.
    first: Arc<CheckpointState>,
    first_slot: u64,
    first_code: Arc<[Module]>,
    spare: Mutex<Vec<Arc<CheckpointState>>>,
}

/// One domain's use of a load. The domain's slot must be gone before this is dropped.
pub(crate) struct LoadLease {
    loads: Arc<Loads>,
    /// `None` once the load is not to be reused.
    state: Option<Arc<CheckpointState>>,
}

impl Loads {
    /// Starts with the load that `monitor` has made, and `first` holds.
    pub fn new(
        mut monitor: Monitor,
        load_record: Arc<LoadRecord>,
        first: Arc<CheckpointState>,
    ) -> Arc<Self> {
        load_record.complete();
        let (first_slot, first_code) = (slot_of(&monitor), monitor.modules());
        let spare = Mutex::new(vec![first.clone()]);
        Arc::new(Self { load_record, first, first_slot, first_code, spare })
    }

    /// Takes a load that no domain is using, or makes one.
    pub fn lease(self: Arc<Self>, library: &Library) -> Result<(Arc<CheckpointState>, LoadLease)> {
        let spare = self.spare.lock().pop();
        let state = spare.map_or_else(|| self.load_another(library).map(Arc::new), Ok)?;
        Ok((state.clone(), LoadLease { loads: self, state: Some(state) }))
    }

    fn load_another(&self, library: &Library) -> Result<CheckpointState> {
        // An enclosing call's deadline must not fail a spawn, as it cannot under other engines.
        let _apart = Enclosure::none();
        let mut monitor = Monitor::replaying(&self.load_record, &library.policy)?;
        let loaded = load::library(library, &mut monitor, self.first.reloads)?;

        let shift = slot_of(&monitor).wrapping_sub(self.first_slot);
        let code = monitor.modules();
        let is_in_place = |first: &Module| {
            let start = first.range.start.wrapping_add(shift);
            code.iter().any(|other| other.range.start == start && other.path == first.path)
        };
        if !self.first_code.iter().all(is_in_place) {
            let message = format!(
                "under the keys engine each domain loads {} again, and this time its constructors \
                 put libraries in other places: use the translate or process engine",
                library.name.display()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(CheckpointState { epochs: self.first.epochs.clone(), shift, ..loaded })
    }
}

impl LoadLease {
    /// Ends the lease without offering the load to another domain, which frees its descriptor.
    pub fn discard(mut self) {
        self.state = None;
    }
}

impl Drop for LoadLease {
    fn drop(&mut self) {
        let mut spare = self.loads.spare.lock();
        if spare.len() < MAX_SPARE {
            spare.extend(self.state.take());
        }
    }
}

fn slot_of(monitor: &Monitor) -> u64 {
    monitor.memory().usable().start
}
