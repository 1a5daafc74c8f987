//! Counting an image's recent faults.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use cofferdam_os::fork::Mutex;
use cofferdam_runtime::policy::FaultBudget;

use crate::{Error, ErrorKind, OverBudget, Result};

pub(crate) struct Budget {
    terms: Option<FaultBudget>,
    /// The times of the latest faults, oldest first.
    faults: Mutex<VecDeque<Instant>>,
    refusing: AtomicBool,
}

impl Budget {
    pub fn new(terms: Option<FaultBudget>) -> Self {
        Self { terms, faults: Mutex::default(), refusing: false.into() }
    }

    /// Counts a fault. If that spends the budget, this calls `reload` or refuses further calls, as
    /// the policy says. A failed reload refuses calls too.
    pub fn charge(&self, image: &OsStr, reload: impl FnOnce() -> Result<()>) {
        let Some(terms) = self.terms else { return };
        let mut faults = self.faults.lock();
        faults.push_back(Instant::now());
        if !is_spent(&mut faults, terms) {
            return;
        }
        if terms.then == OverBudget::Reload {
            let spent = std::mem::take(&mut *faults);
            drop(faults);
            let Err(error) = reload() else { return };
            tracing::error!(?image, %error, "cannot load the image again");
            faults = self.faults.lock();
            *faults = spent;
        }
        self.refusing.store(true, Ordering::Relaxed);
        drop(faults);
        tracing::warn!(?image, "fault budget spent; refusing calls");
    }

    /// Fails while the budget is spent.
    #[inline(always)]
    pub fn admit(&self) -> Result<()> {
        if self.refusing.load(Ordering::Relaxed) { self.admit_if_recovered() } else { Ok(()) }
    }

    #[cold]
    fn admit_if_recovered(&self) -> Result<()> {
        let mut faults = self.faults.lock();
        let Some(terms) = self.terms.filter(|&terms| is_spent(&mut faults, terms)) else {
            self.refusing.store(false, Ordering::Relaxed);
            return Ok(());
        };
        let FaultBudget { faults, period, .. } = terms;
        let message = format!(
            "the image has had {faults} faults within {period:?}, which is its budget: calls are \
             refused until that period has passed"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

fn is_spent(faults: &mut VecDeque<Instant>, terms: FaultBudget) -> bool {
    while faults.len() > terms.faults
        || faults.front().is_some_and(|at| at.elapsed() >= terms.period)
    {
        faults.pop_front();
    }
    faults.len() == terms.faults
}
