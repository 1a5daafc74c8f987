//! Checkpoints, and rolling back to them.

use std::fmt;
use std::sync::Arc;

use super::callback::Callbacks;
use super::set_up::{Output, Step};
use super::{Domain, Health};
use crate::image::{Library, Loan, Runtime};
use crate::monitor::MonitorState;
use crate::policy::HostState;
use crate::sys::signal_check;
use crate::value::{Epoch, Provenance};
use crate::{Error, ErrorKind, Result};

/// A guest as loading has left it.
pub(crate) struct Start {
    pub saved: MonitorState,
    pub runtime: Runtime,
    pub host: Arc<HostState>,
}

/// A state that domains start from and return to.
pub(crate) struct Base {
    pub(super) saved: MonitorState,
    pub(super) runtime: Runtime,
    pub(super) host: Arc<HostState>,
    /// The epochs that led up to it, in ascending order. The first is the image's.
    pub(super) epochs: Vec<Epoch>,
    /// What to add to a pointer from the image, if this comes from a load in another slot.
    pub(super) shift: u64,
    pub(super) callbacks: Callbacks,
    /// The steps that make it from the image, if they are known.
    pub(super) recipe: Option<Vec<Step>>,
    /// What each set-up returned, oldest first.
    pub(super) outputs: Vec<Output>,
    /// Which load of the image it comes from.
    reloads: u32,
}

impl Base {
    pub fn engine(&self) -> crate::Engine {
        self.saved.engine()
    }

    pub fn loaded(Start { saved, runtime, host }: Start, reloads: u32) -> Self {
        let (epochs, callbacks) = (vec![Epoch::fresh()], Callbacks::default());
        Self {
            saved,
            runtime,
            host,
            epochs,
            shift: 0,
            callbacks,
            recipe: Some(Vec::new()),
            outputs: Vec::new(),
            reloads,
        }
    }

    /// Another load that has gone just as this one did, `shift` bytes further on.
    pub fn shifted(&self, start: Start, shift: u64) -> Self {
        Self { epochs: self.epochs.clone(), shift, ..Self::loaded(start, self.reloads) }
    }

    /// Whether the image has been loaded again since this was made.
    #[inline]
    pub(super) fn is_outdated(&self, library: &Library) -> bool {
        self.reloads < library.reloads()
    }

    #[inline(always)]
    pub(super) fn provenance(&self, current: Epoch) -> Provenance<'_> {
        Provenance { current, inherited: &self.epochs, shift: self.shift }
    }
}

/// A domain's state at one moment, from which any number of independent copies can be spawned.
///
/// The pointers and callbacks that were good at that moment are good in every copy.
#[derive(Clone)]
pub struct Checkpoint {
    library: Arc<Library>,
    base: Arc<Base>,
}

impl Checkpoint {
    /// A new domain in this state, to which it also rolls back. It has the policy's limits, is
    /// persistent, and has no Regions.
    ///
    /// [`Engine::Keys`](crate::Engine::Keys) cannot do this.
    pub fn spawn(&self) -> Result<Domain> {
        if self.base.saved.has_real_addresses() {
            let message = "the keys engine cannot clone a checkpoint, since a guest runs at the \
                           addresses that it was loaded at: spawn each domain from the image and \
                           set it up, or use the translate or process engine";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut domain = Domain::thaw(&self.library, self.base.clone())?.counted();
        if domain.is_outdated() {
            domain.reset()?;
        }
        Ok(domain)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("image", &self.library.name).finish_non_exhaustive()
    }
}

impl Domain {
    /// Makes the present state the one that rollbacks return to. It takes time in proportion to
    /// the guest's writable memory. If it fails, the domain is as it was.
    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        self.freeze(None, None)
    }

    /// Puts the guest's memory, descriptors and threads back as they were at the last checkpoint,
    /// or else after loading.
    pub fn rollback(&mut self) -> Result<()> {
        self.check_idle("roll back")?;
        signal_check::when_due();
        self.reset()
    }

    /// One of its addresses as a pointer for all domains of the image.
    pub(crate) fn in_image(&self, address: u64) -> (u64, Epoch) {
        (address.wrapping_sub(self.base.shift), self.base.epochs[0])
    }

    #[inline]
    pub(crate) fn is_outdated(&self) -> bool {
        self.base.is_outdated(&self.library)
    }

    /// Rolls back. Until that is done in full, the domain counts as broken.
    pub(super) fn reset(&mut self) -> Result<()> {
        let was_broken = std::mem::replace(&mut self.health, Health::Broken) == Health::Broken;
        if self.is_outdated() {
            return self.rebuild();
        } else if was_broken {
            self.monitor.restore(&self.base.saved)?;
        } else {
            self.monitor.roll_back(&self.base.saved)?;
        }
        self.tally.rollbacks.add_one();
        self.start_epoch();
        Ok(())
    }

    pub(super) fn freeze(
        &mut self,
        recipe: Option<Vec<Step>>,
        output: Option<Output>,
    ) -> Result<Checkpoint> {
        self.check_idle("take a checkpoint")?;
        signal_check::when_due();
        if self.vault_grants > 0 {
            let message = "cannot take a checkpoint while a vault is granted: it would keep a copy";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.check_health()?;
        let Base { runtime, reloads, shift, .. } = *self.base;
        let saved = self.monitor.save(runtime.stack)?;
        let epochs = [&self.base.epochs[..], &[self.epoch]].concat();
        self.base = Arc::new(Base {
            saved,
            runtime,
            host: self.host.clone(),
            epochs,
            shift,
            callbacks: self.callbacks.clone(),
            recipe,
            outputs: self.base.outputs.iter().cloned().chain(output).collect(),
            reloads,
        });
        self.loan.take().into_iter().for_each(Loan::write_off);
        self.health = Health::Broken;
        self.monitor.go_on_from(&self.base.saved)?;
        self.start_epoch();
        Ok(Checkpoint { library: self.library.clone(), base: self.base.clone() })
    }

    #[inline]
    fn start_epoch(&mut self) {
        (self.epoch, self.health, self.has_changed) = (Epoch::fresh(), Health::Ready, false);
        if !Arc::ptr_eq(&self.callbacks, &self.base.callbacks) {
            self.callbacks = self.base.callbacks.clone();
        }
        if !Arc::ptr_eq(&self.host.inherited, &self.base.host.inherited) {
            self.host = self.base.host.clone();
        }
        self.tally.memory.set(self.monitor.memory().charged());
        self.rest();
    }

    fn check_idle(&self, action: &str) -> Result<()> {
        if self.depth == 0 {
            return Ok(());
        }
        let message =
            format!("cannot {action} inside a callback: wait until the call has returned");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}
