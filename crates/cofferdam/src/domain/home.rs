//! The state that a pool's domain returns to between two users.

use std::sync::Arc;
use std::time::Duration;

use super::callback::Callback;
use super::ext::Attachment;
use super::{Base, Domain, Health};
use crate::image::Tally;
use crate::monitor::Heartbeat;
use crate::{Access, Region, Result};

/// A checkpoint, and all the settings that a rollback leaves alone.
pub(crate) struct Home {
    /// Names the domain, which a user can swap for another through `&mut`.
    tally: Arc<Tally>,
    base: Arc<Base>,
    is_transient: bool,
    is_pinned: bool,
    timeout: Option<Duration>,
    memory_limit: u64,
    heartbeat: Heartbeat,
    host_calls: Option<Callback>,
    attachment: Option<Attachment>,
    regions: Vec<(Region, Access)>,
}

impl Domain {
    /// Notes the present state. `None` if there is no way back to it.
    pub(crate) fn make_home(&mut self) -> Result<Option<Home>> {
        self.recover()?;
        if self.is_single_use {
            return Ok(None);
        }
        if self.has_changed
            && let Err(error) = self.checkpoint()
        {
            tracing::debug!(image = ?self.library.name, %error, "the pool will use a domain once");
            return self.check_health().and(Ok(None));
        }
        Ok(Some(Home {
            tally: self.tally.clone(),
            base: self.base.clone(),
            is_transient: self.is_transient,
            is_pinned: self.is_pinned,
            timeout: self.timeout,
            memory_limit: self.memory_limit(),
            heartbeat: self.monitor.heartbeat,
            host_calls: self.host_calls.clone(),
            attachment: self.attachment.clone(),
            regions: self.grants().map(|(region, access)| (region.clone(), access)).collect(),
        }))
    }

    /// Undoes all that has happened since `home` was made. Returns whether that could be done.
    pub(crate) fn go_home(&mut self, home: &Home) -> bool {
        // After a reload, only the pool's maker knows how to reach that state again.
        Arc::ptr_eq(&self.tally, &home.tally)
            && !home.base.is_outdated(&self.library)
            && self.restore_settings(home).and_then(|()| self.restore_guest(home)).is_ok()
    }

    fn restore_settings(&mut self, home: &Home) -> Result<()> {
        (self.is_transient, self.timeout) = (home.is_transient, home.timeout);
        (self.host_calls, self.attachment) = (home.host_calls.clone(), home.attachment.clone());
        self.monitor.heartbeat = home.heartbeat;
        self.set_memory_limit(home.memory_limit);
        if self.is_pinned == home.is_pinned { Ok(()) } else { self.set_pinned(home.is_pinned) }
    }

    fn restore_guest(&mut self, home: &Home) -> Result<()> {
        if !Arc::ptr_eq(&self.base, &home.base) {
            (self.base, self.health) = (home.base.clone(), Health::Broken);
            self.moved_functions.clear();
        }
        if self.has_changed || self.health != Health::Ready {
            self.rollback()?;
        }
        let is_extra = |region: &Region| !home.regions.iter().any(|(it, _)| it.is(region));
        let extra = self.grants().map(|(region, _)| region).filter(|region| is_extra(region));
        for region in extra.cloned().collect::<Vec<_>>() {
            self.grant(&region, Access::None)?;
        }
        for (region, access) in &home.regions {
            if !self.grants().any(|(it, held)| it.is(region) && held == *access) {
                self.grant(region, *access)?;
            }
        }
        Ok(())
    }

    fn grants(&self) -> impl Iterator<Item = (&Region, Access)> {
        let access = |writes| if writes { Access::ReadWrite } else { Access::Read };
        self.regions.iter().map(move |(region, claim)| (region, access(claim.is_some())))
    }
}
