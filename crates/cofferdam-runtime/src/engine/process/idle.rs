//! The pages of the memory file that an idle domain gives back.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use cofferdam_os::shared::SharedMemory;
use rustix::io::Result;

use super::files::punch;
use crate::memory::{PAGE, Reclaimer, Scope, Spare, WORTH_RECLAIMING, gaps, page_down};

/// Unmapped pages can simply go. Those that a rollback has put back must be filled again before use.
#[derive(Default)]
pub(super) struct Idle {
    reclaimer: RefCell<Reclaimer>,
    restored: Cell<Restored>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Restored {
    #[default]
    InUse,
    OnOffer,
    Taken,
}

impl Idle {
    /// Any earlier offer must have been withdrawn.
    pub fn offer(&mut self, file: &Arc<SharedMemory>, unmapped: Runs, restored: Runs) {
        let bytes: u64 = unmapped.iter().chain(&restored).map(|run| run.end - run.start).sum();
        if bytes >= WORTH_RECLAIMING {
            let (scope, state) = match restored.is_empty() {
                true => (Scope::Unmapped, Restored::InUse),
                false => (Scope::All, Restored::OnOffer),
            };
            self.restored.set(state);
            let pages = Pages { file: file.clone(), unmapped, restored };
            self.reclaimer.get_mut().offer_spare(scope, Box::new(pages));
        }
    }

    /// True if the bytes can be written without [`take_back`](Self::take_back).
    #[inline]
    pub fn spares(&mut self, address: u64, length: usize) -> bool {
        let page = page_down(address);
        self.restored.get() == Restored::OnOffer
            && address + length as u64 <= page + PAGE
            && self.reclaimer.get_mut().keep(page)
    }

    /// Leaves only the unmapped pages on offer. Calls `refill` if the others are gone.
    #[inline]
    pub fn take_back(&self, refill: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.restored.get() == Restored::InUse {
            return Ok(());
        }
        let was_taken = self.reclaimer.borrow_mut().narrow(Some(Scope::Unmapped));
        if was_taken || self.restored.get() == Restored::Taken {
            self.restored.set(Restored::Taken);
            refill()?;
        }
        self.restored.set(Restored::InUse);
        Ok(())
    }

    /// Leaves nothing on offer. It must follow [`take_back`](Self::take_back).
    pub fn withdraw(&mut self) {
        self.reclaimer.get_mut().narrow(None);
    }
}

type Runs = Vec<Range<u64>>;

struct Pages {
    file: Arc<SharedMemory>,
    unmapped: Runs,
    restored: Runs,
}

impl Spare for Pages {
    fn discard(&self, scope: Scope, kept: &[u64]) {
        let restored = self.restored.iter().filter(|_| scope == Scope::All);
        for run in self.unmapped.iter().chain(restored) {
            for part in gaps(kept.iter().map(|&page| page..page + PAGE), run.clone()) {
                let _ = punch(self.file.as_fd(), part);
            }
        }
    }
}
