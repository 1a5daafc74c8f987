//! Domains: instances of an image.
//!
//! A [`Domain`] is a monitor and the three [`parts`]. Each other file here holds one group of its
//! methods.

mod baseline;
mod call;
mod callback;
mod cancel;
mod checkpoint;
mod data;
mod dynamic;
mod ext;
mod for_sandbox;
mod image;
mod parts;
mod region_allocator;
mod regions;
mod runtime;
mod set_up;
mod symbols;
mod transaction;
#[cfg(feature = "vault")]
mod vaults;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::signals;
use cofferdam_runtime::monitor::Monitor;

pub(crate) use self::baseline::Baseline;
pub use self::callback::panic_message;
pub use self::cancel::Canceller;
pub use self::checkpoint::Checkpoint;
pub use self::ext::DomainExt;
pub use self::image::Image;
use self::parts::callbacks::Callbacks;
use self::parts::grants::Grants;
use self::parts::lifecycle::{Health, Lifecycle};
pub use self::region_allocator::RegionAllocator;
use crate::image::LoadLease;
use crate::{Engine, Refusal, Result};

/// One instance of an [`Image`], with its own heap, stack and globals.
///
/// A domain runs one call at a time, on whichever thread makes it. A call that fails rolls the
/// domain back to its checkpoint, so the next call finds it as good as new. For parallel work,
/// spawn more.
pub struct Domain {
    /// Dropped first, because the slot must be gone before `lifecycle` returns its [`LoadLease`].
    monitor: Monitor,
    lifecycle: Lifecycle,
    callbacks: Callbacks,
    grants: Grants,
}

impl Domain {
    /// A domain in the state of `checkpoint`. The image's counters leave it out, unless it is then
    /// [`counted`](Self::counted).
    fn thaw(checkpoint: Checkpoint, load_lease: Option<LoadLease>) -> Result<Self> {
        signals::check::when_due();
        let monitor = Monitor::thaw(&checkpoint.state.monitor, checkpoint.library.policy.clone())?;
        Ok(Self::new(monitor, checkpoint, load_lease))
    }

    /// A domain around a monitor that is in the state of `checkpoint` already.
    fn new(monitor: Monitor, checkpoint: Checkpoint, load_lease: Option<LoadLease>) -> Self {
        let domain = Self {
            monitor,
            callbacks: Callbacks::new(checkpoint.callbacks.clone()),
            grants: Grants::new(checkpoint.library.settings().is_private),
            lifecycle: Lifecycle::new(checkpoint, load_lease),
        };
        domain.publish_figures();
        domain
    }

    fn counted(mut self) -> Self {
        self.lifecycle.count_in(self.lifecycle.library().meter.clone());
        self
    }

    /// Makes the domain *transient*, so that no call sees another's data, or *persistent*, which
    /// is the default: rolled back only when a call fails.
    ///
    /// A transient domain's results can be read after its call. The domain is rolled back before
    /// whatever next allocates, writes or calls.
    pub fn set_transient(&mut self, transient: bool) {
        self.lifecycle.settings_mut().is_transient = transient;
    }

    /// Sets the deadline of each call, in place of the policy's. Time in callbacks counts, and so
    /// do the calls that they make, in any domain.
    #[inline]
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.lifecycle.settings_mut().timeout = timeout;
    }

    /// The deadline of each call: the policy's, unless [`set_timeout`](Self::set_timeout) has replaced it.
    pub fn timeout(&self) -> Option<Duration> {
        self.lifecycle.settings().timeout
    }

    /// Sets the limit on memory, in place of the policy's.
    pub fn set_memory_limit(&mut self, bytes: u64) {
        self.monitor.memory_mut().memory_limit = bytes;
    }

    pub(crate) fn memory_limit(&self) -> u64 {
        self.monitor.memory().memory_limit
    }

    /// Under [`Engine::Keys`], keeps the domain's protection key from being taken, so that its
    /// calls neither wait for a key nor pay for moving its pages to another.
    ///
    /// Only a few domains can be pinned at once. The other engines need no keys, and ignore this.
    pub fn set_pinned(&mut self, pinned: bool) -> Result<()> {
        self.monitor.set_pinned(pinned).map(|()| self.lifecycle.settings_mut().is_pinned = pinned)
    }

    /// The engine that runs the domain. Under [`Engine::Auto`], that is the process engine if
    /// there was no address space left for the image's own, or once the guest has mapped over 4 GiB.
    pub fn engine(&self) -> Engine {
        self.monitor.engine()
    }

    /// What the guest has been refused since the last rollback, and could do without. Any other
    /// refusal fails its call with [`ErrorKind::Refused`](crate::ErrorKind::Refused).
    pub fn refusals(&self) -> &[Refusal] {
        self.monitor.refusals()
    }

    /// The reports of the guest's child processes that have crashed since the last rollback: the
    /// first 16. Such a crash is for the guest to deal with, and fails no call.
    pub fn child_reports(&self) -> &[std::sync::Arc<crate::Error>] {
        self.monitor.child_reports()
    }

    /// Must precede anything that changes the guest. It starts a transient domain's next request.
    #[inline(always)]
    pub(crate) fn make_ready(&mut self) -> Result<()> {
        signals::check::when_due();
        self.recover().map(|()| self.lifecycle.note_change())
    }

    /// Makes the rollback that a transient domain has put off. Fails if the domain refuses calls.
    #[inline(always)]
    pub(crate) fn recover(&mut self) -> Result<()> {
        match self.lifecycle.health() {
            Health::Ready => Ok(()),
            Health::Spent => self.reset(),
            _ => self.lifecycle.check_health(),
        }
    }

    /// Must precede a change to the guest's mappings, and [`rest`](Self::rest) must follow it.
    fn wake_for_mapping(&mut self) -> Result<()> {
        self.monitor.notice_fork()?;
        self.monitor.wake()
    }

    /// Lets the guest be parked, unless a call is in progress or it has a copy of a vault.
    #[inline(always)]
    fn rest(&mut self) {
        if !(self.callbacks.is_running() | self.grants.has_vault_copy()) {
            self.monitor.rest();
        }
    }

    /// Updates the figures that only a system call can change.
    #[inline(always)]
    fn publish_figures(&self) {
        let stats = self.lifecycle.stats();
        stats.memory.set(self.monitor.memory().charged());
        if stats.refusals.get() != self.monitor.recorded_refusals().1 {
            self.publish_refusals();
        }
    }

    #[cold]
    fn publish_refusals(&self) {
        let (latest, count) = self.monitor.recorded_refusals();
        self.lifecycle.stats().refusals.set(count);
        self.lifecycle.meter().inspect(|meter| meter.note_refusals(latest));
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.run_exit_handlers();
        self.lifecycle.meter().inspect(|meter| meter.retire(self.lifecycle.stats()));
        let state = &self.lifecycle.checkpoint().state;
        let is_intact = self.lifecycle.health() != Health::Broken && !self.callbacks.is_running();
        // The slot is kept for the checkpoint's next domain, unless the checkpoint ends here too.
        if is_intact && Arc::strong_count(state) > 1 {
            self.monitor.retire(&state.monitor);
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain")
            .field("image", &self.lifecycle.library().name)
            .field("health", &self.lifecycle.health())
            .finish_non_exhaustive()
    }
}
