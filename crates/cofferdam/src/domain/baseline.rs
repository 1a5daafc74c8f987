//! The state that a pool's domain returns to between two users.

use cofferdam_runtime::monitor::Heartbeat;

use super::parts::{callbacks, grants, lifecycle};
use super::{Domain, Health};
use crate::Result;

/// A checkpoint, and all that a rollback leaves alone.
pub(crate) struct Baseline {
    lifecycle: lifecycle::Saved,
    callbacks: callbacks::Saved,
    grants: grants::Saved,
    memory_limit: u64,
    heartbeat: Heartbeat,
}

impl Domain {
    /// Saves the present state. Returns `None` if no checkpoint can hold it.
    pub(crate) fn baseline(&mut self) -> Result<Option<Baseline>> {
        self.recover()?;
        if self.lifecycle.is_single_use() {
            return Ok(None);
        }
        if self.lifecycle.has_changed()
            && let Err(error) = self.checkpoint()
        {
            let image = &self.lifecycle.library().name;
            tracing::debug!(?image, %error, "the pool will use a domain once");
            return self.lifecycle.check_health().and(Ok(None));
        }
        Ok(Some(Baseline {
            lifecycle: self.lifecycle.save(),
            callbacks: self.callbacks.save(),
            grants: self.grants.save(),
            memory_limit: self.memory_limit(),
            heartbeat: self.monitor.control().heartbeat(),
        }))
    }

    /// Undoes all that has happened since `baseline` was saved. If this returns false, the domain
    /// must be dropped.
    pub(crate) fn return_to(&mut self, baseline: &Baseline) -> bool {
        self.lifecycle.can_restore(&baseline.lifecycle) && self.restore(baseline).is_ok()
    }

    fn restore(&mut self, baseline: &Baseline) -> Result<()> {
        let was_pinned = self.lifecycle.settings().is_pinned;
        self.lifecycle.restore(&baseline.lifecycle);
        self.callbacks.restore(&baseline.callbacks);
        self.monitor.control_mut().set_heartbeat(baseline.heartbeat);
        self.set_memory_limit(baseline.memory_limit);
        if self.lifecycle.settings().is_pinned != was_pinned {
            self.monitor.set_pinned(!was_pinned)?;
        }
        if self.lifecycle.has_changed() || self.lifecycle.health() != Health::Ready {
            self.rollback()?;
        }
        let changes = self.grants.changes_to(&baseline.grants);
        changes.iter().try_for_each(|(region, access)| self.grant(region, *access))
    }
}
