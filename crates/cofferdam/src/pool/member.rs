//! The domains of a [`Pool`](super::Pool), and what is done to each between two users.

use std::sync::Arc;
use std::thread;

use super::raw::{Owner, RawPool};
use crate::domain::Baseline;
use crate::{Canceller, Domain, Result};

/// What the handles, leases and jobs of one pool share.
pub(super) struct Members {
    pub pool: RawPool<Arc<Self>>,
    pub spawn: Box<dyn Fn() -> Result<Domain> + Send + Sync>,
    pub keeps_state: bool,
}

pub(super) struct Member {
    pub domain: Domain,
    after_use: AfterUse,
}

enum AfterUse {
    KeepState,
    ReturnTo(Baseline),
    /// No checkpoint can hold what the maker returned, so each user gets a new domain.
    Discard,
}

impl Owner for Arc<Members> {
    type Item = Member;

    fn pool(&self) -> &RawPool<Self> {
        &self.pool
    }

    fn make(&self) -> Result<Member> {
        let mut domain = (self.spawn)()?;
        let after_use = match self.keeps_state {
            true => AfterUse::KeepState,
            false => domain.baseline()?.map_or(AfterUse::Discard, AfterUse::ReturnTo),
        };
        Ok(Member { domain, after_use })
    }

    /// After a reload of the image, only the maker can reach the baseline again.
    fn is_current(&self, member: &Member) -> bool {
        !(matches!(member.after_use, AfterUse::ReturnTo(_)) && member.domain.is_outdated())
    }

    fn recycle(&self, Member { domain, after_use }: &mut Member) -> bool {
        domain.disown_cancellers();
        match after_use {
            AfterUse::KeepState if thread::panicking() => domain.rollback().is_ok(),
            AfterUse::KeepState => domain.recover().is_ok(),
            AfterUse::ReturnTo(baseline) => domain.return_to(baseline),
            AfterUse::Discard => false,
        }
    }

    fn canceller(&self, member: &mut Member) -> Result<Option<Canceller>> {
        member.domain.canceller().map(Some)
    }
}
