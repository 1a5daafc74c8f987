//! Checkpoints, and rolling back to them.

use std::fmt;
use std::sync::Arc;

use cofferdam_os::signals;
use cofferdam_runtime::monitor::MonitorState;

use super::Domain;
use super::parts::callbacks::CallbackTable;
use super::set_up::SetUps;
use crate::image::{CheckpointState, Library};
use crate::{Error, ErrorKind, Result};

/// A domain's state at one moment, from which any number of independent copies can be spawned.
///
/// The pointers and callbacks that were good at that moment are good in every copy.
#[derive(Clone)]
pub struct Checkpoint {
    pub(super) library: Arc<Library>,
    pub(super) state: Arc<CheckpointState>,
    pub(super) callbacks: CallbackTable,
    pub(super) set_ups: SetUps,
}

impl Checkpoint {
    /// The checkpoint of a library that has only been loaded.
    pub(super) fn of_load(library: &Arc<Library>, state: Arc<CheckpointState>) -> Self {
        let (callbacks, set_ups) = (CallbackTable::default(), SetUps::none());
        Self { library: library.clone(), state, callbacks, set_ups }
    }

    /// A new domain in this state, to which it also rolls back. The domain has the policy's
    /// limits, is persistent, and has no Regions.
    ///
    /// [`Engine::Keys`](crate::Engine::Keys) cannot do this.
    pub fn spawn(&self) -> Result<Domain> {
        if self.state.monitor.has_real_addresses() {
            let message = "the keys engine cannot clone a checkpoint, since a guest runs at the \
                           addresses that it was loaded at: spawn each domain from the image and \
                           set it up, or use the translate or process engine";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut domain = Domain::thaw(self.clone(), None)?.counted();
        if domain.is_outdated() {
            domain.reset()?;
        }
        Ok(domain)
    }

    /// True if the fault budget has had the image loaded again since this was taken.
    #[inline]
    pub(super) fn is_outdated(&self) -> bool {
        self.state.reloads < self.library.reloads()
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("image", &self.library.name).finish_non_exhaustive()
    }
}

impl Domain {
    /// Makes the present state the one that rollbacks return to. This takes time in proportion to
    /// the guest's writable memory. If it fails, the domain is as it was.
    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        self.freeze(self.lifecycle.checkpoint().set_ups.unrepeatable())
    }

    /// Puts the guest's memory, descriptors and threads back as they were at the last checkpoint,
    /// or else after loading.
    pub fn rollback(&mut self) -> Result<()> {
        self.check_idle("roll back")?;
        signals::check::when_due();
        self.reset()
    }

    #[inline]
    pub(crate) fn is_outdated(&self) -> bool {
        self.lifecycle.checkpoint().is_outdated()
    }

    /// Rolls back. If that fails, the domain refuses calls.
    pub(super) fn reset(&mut self) -> Result<()> {
        let was_broken = self.lifecycle.begin_rollback();
        if self.is_outdated() {
            return self.rebuild();
        } else if was_broken {
            self.monitor.restore(&self.lifecycle.state().monitor)?;
        } else {
            self.monitor.roll_back(&self.lifecycle.state().monitor)?;
        }
        self.lifecycle.stats().rollbacks.add(1);
        self.start_epoch();
        Ok(())
    }

    /// Takes a checkpoint, which `set_ups` have led to.
    pub(super) fn freeze(&mut self, set_ups: SetUps) -> Result<Checkpoint> {
        self.check_may_save("take a checkpoint")?;
        let saved = self.monitor.save(self.lifecycle.runtime().stack)?;
        self.go_on_from(saved, set_ups)
    }

    /// Fails unless the present state may become the one that rollbacks return to.
    pub(super) fn check_may_save(&self, action: &str) -> Result<()> {
        self.check_idle(action)?;
        signals::check::when_due();
        let obstacle = if self.grants.has_vault_copy() {
            "while a vault is granted: it would keep a copy"
        } else if self.lifecycle.is_in_transaction() {
            "inside a transaction, which could then not be undone: wait until it has ended"
        } else {
            return self.lifecycle.check_health();
        };
        Err(Error::new(ErrorKind::InvalidInput, format!("cannot {action} {obstacle}")))
    }

    /// Adopts a state that has just been saved whole.
    pub(super) fn go_on_from(
        &mut self,
        saved: MonitorState,
        set_ups: SetUps,
    ) -> Result<Checkpoint> {
        let lifecycle = &mut self.lifecycle;
        let state = lifecycle.successor(saved);
        let checkpoint = Checkpoint {
            library: lifecycle.library().clone(),
            state: Arc::new(state),
            callbacks: self.callbacks.table().clone(),
            set_ups,
        };
        lifecycle.advance_to(checkpoint.clone());
        self.monitor.go_on_from(&checkpoint.state.monitor)?;
        self.start_epoch_after_saving();
        Ok(checkpoint)
    }

    pub(super) fn start_epoch_after_saving(&mut self) {
        self.lifecycle.start_next_epoch();
        self.publish_figures();
        self.rest();
    }

    #[inline]
    fn start_epoch(&mut self) {
        self.lifecycle.start_epoch();
        self.callbacks.roll_back(&self.lifecycle.checkpoint().callbacks);
        self.publish_figures();
        self.rest();
    }

    fn check_idle(&self, action: &str) -> Result<()> {
        if !self.callbacks.is_running() {
            return Ok(());
        }
        let message =
            format!("cannot {action} inside a callback: wait until the call has returned");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}
