//! Images under the keys engine. A guest runs there at the addresses that it was loaded at, so each
//! domain needs a load of its own, and every load has the same layout in a different slot.

use std::sync::Arc;

use super::{Library, load};
use crate::domain::Base;
use crate::error::Module;
use crate::monitor::{Deadline, Enclosure, LoadRecord, Monitor};
use crate::sys::fork::Mutex;
use crate::{Error, ErrorKind, Result, loader};

/// Each holds a descriptor and its slot's addresses, and saves the next domain a load.
const MAX_SPARE: usize = 16;

pub(super) struct Copies {
    load_record: Arc<LoadRecord>,
    /// The image's pointers are those of the first load.
    first: Arc<Base>,
    first_slot: u64,
    first_code: Arc<[Module]>,
    spare: Mutex<Vec<Arc<Base>>>,
}

/// One domain's use of a load. The domain's slot must be gone before this is dropped.
pub(crate) struct Loan {
    copies: Arc<Copies>,
    /// `None` once it is not to be handed on.
    base: Option<Arc<Base>>,
}

impl Copies {
    /// Starts with the load that `monitor` has made, and `first` holds.
    pub fn new(mut monitor: Monitor, load_record: Arc<LoadRecord>, first: Arc<Base>) -> Arc<Self> {
        load_record.complete();
        let (first_slot, first_code) = (slot_of(&monitor), monitor.modules());
        let spare = Mutex::new(vec![first.clone()]);
        Arc::new(Self { load_record, first, first_slot, first_code, spare })
    }

    /// A load that no domain is using.
    pub fn lend(self: Arc<Self>, library: &Arc<Library>) -> Result<(Arc<Base>, Loan)> {
        let spare = self.spare.lock().pop();
        let base = spare.map_or_else(|| self.load_another(library).map(Arc::new), Ok)?;
        Ok((base.clone(), Loan { copies: self, base: Some(base) }))
    }

    fn load_another(&self, library: &Arc<Library>) -> Result<Base> {
        // Under the other engines, no enclosing call's deadline can make spawning fail.
        let _apart = Enclosure::none();
        let mut monitor = Monitor::replaying(&self.load_record, library.policy.clone())?;
        monitor.begin(Deadline::after(loader::time_to_load(&library.policy)))?;
        let start = load::library(library, &mut monitor)?;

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
        Ok(self.first.shifted(start, shift))
    }
}

impl Loan {
    /// Lets go of a load that the domain has moved on from, to save its descriptor.
    pub fn write_off(mut self) {
        self.base = None;
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut spare = self.copies.spare.lock();
        if spare.len() < MAX_SPARE {
            spare.extend(self.base.take());
        }
    }
}

fn slot_of(monitor: &Monitor) -> u64 {
    monitor.memory().usable().start
}
