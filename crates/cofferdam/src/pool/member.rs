//! One of a pool's domains, and what is done to it between two users.

use std::thread;

use crate::domain::Baseline;
use crate::{Domain, Result};

pub(super) struct Member {
    pub domain: Domain,
    after_use: AfterUse,
}

enum AfterUse {
    KeepState,
    ReturnTo(Baseline),
    /// No checkpoint can hold what its maker returned, so each user gets a new domain.
    Discard,
}

impl Member {
    pub fn new(mut domain: Domain, keeps_state: bool) -> Result<Self> {
        let after_use = match keeps_state {
            true => AfterUse::KeepState,
            false => domain.baseline()?.map_or(AfterUse::Discard, AfterUse::ReturnTo),
        };
        Ok(Self { domain, after_use })
    }

    /// Whether a reload has left it with no state to return to.
    pub fn is_outdated(&self) -> bool {
        matches!(self.after_use, AfterUse::ReturnTo(_)) && self.domain.is_outdated()
    }

    /// Readies it for its next user. Returns whether it can have one.
    pub fn hand_over(&mut self) -> bool {
        let domain = &mut self.domain;
        domain.disown_cancellers();
        match &self.after_use {
            AfterUse::KeepState if thread::panicking() => domain.rollback().is_ok(),
            AfterUse::KeepState => domain.recover().is_ok(),
            AfterUse::ReturnTo(baseline) => domain.return_to(baseline),
            AfterUse::Discard => false,
        }
    }
}
