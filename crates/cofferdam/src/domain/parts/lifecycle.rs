//! Where a domain stands between its checkpoint and its next rollback.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::monitor::MonitorState;
use cofferdam_runtime::policy::HostState;

use super::stopwatch::Stopwatch;
use crate::domain::Checkpoint;
use crate::domain::set_up::unrepeatable;
use crate::image::{CheckpointState, DomainStats, Library, LoadLease, Meter, Runtime};
use crate::value::{Epoch, Epochs, Provenance};
use crate::{Error, ErrorKind, Result};

pub struct Lifecycle {
    /// What a rollback returns to.
    checkpoint: Checkpoint,
    epoch: Epoch,
    /// The epochs that follow checkpoints and commits. Consecutive ones take no room in a state.
    reserved: Option<Epochs>,
    /// The epoch in which the transaction in progress was begun. A rollback ends that epoch.
    transaction: Option<Epoch>,
    health: Health,
    /// True if the guest may differ from the checkpoint.
    has_changed: bool,
    /// The host's time zone and locale, as the guest last got them.
    host: Arc<HostState>,
    settings: DomainSettings,
    is_single_use: bool,
    has_given_canceller: bool,
    /// Functions from other loads of the image, and their addresses in this load.
    moved_functions: Vec<((Epoch, u64), u64)>,
    stats: Arc<DomainStats>,
    stopwatch: Stopwatch,
    /// Where `stats` are added up. Cofferdam's own domains are counted nowhere.
    meter: Option<Meter>,
    load_lease: Option<LoadLease>,
}

/// What the user has set. No rollback changes it.
#[derive(Clone, Copy, Default)]
pub struct DomainSettings {
    pub timeout: Option<Duration>,
    pub is_transient: bool,
    pub is_pinned: bool,
    /// A failed call leaves the guest's memory to be read, until the next use rolls it back.
    pub defers_rollback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Health {
    Ready,
    /// A transient domain has made its call. Its results can be read until the next rollback.
    Spent,
    /// A nested call has failed in this way, and the calls around it have yet to end.
    Doomed(ErrorKind),
    /// A rollback has failed or is under way, so the next one must restore everything.
    Broken,
}

/// A domain's checkpoint and settings at one moment.
pub struct Saved {
    /// Identifies the domain, which a user can swap for another through `&mut`.
    stats: Arc<DomainStats>,
    checkpoint: Checkpoint,
    settings: DomainSettings,
}

impl Lifecycle {
    pub fn new(checkpoint: Checkpoint, load_lease: Option<LoadLease>) -> Self {
        let timeout = checkpoint.library.settings().timeout;
        Self {
            epoch: Epoch::fresh(),
            reserved: None,
            transaction: None,
            health: Health::Ready,
            has_changed: false,
            host: checkpoint.state.host.clone(),
            settings: DomainSettings { timeout, ..DomainSettings::default() },
            is_single_use: false,
            has_given_canceller: false,
            moved_functions: Vec::new(),
            stats: Arc::new(DomainStats::new()),
            stopwatch: Stopwatch::new(),
            meter: None,
            load_lease,
            checkpoint,
        }
    }

    #[inline(always)]
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    #[inline(always)]
    pub fn library(&self) -> &Arc<Library> {
        &self.checkpoint.library
    }

    #[inline(always)]
    pub fn state(&self) -> &CheckpointState {
        &self.checkpoint.state
    }

    #[inline(always)]
    pub fn runtime(&self) -> &Runtime {
        &self.state().runtime
    }

    #[inline(always)]
    pub fn stats(&self) -> &Arc<DomainStats> {
        &self.stats
    }

    #[inline(always)]
    pub fn stopwatch(&mut self) -> &mut Stopwatch {
        &mut self.stopwatch
    }

    pub fn meter(&self) -> Option<&Meter> {
        self.meter.as_ref()
    }

    /// Moves the domain's figures to `meter`.
    pub fn count_in(&mut self, meter: Meter) {
        self.meter.take().inspect(|old| old.remove(&self.stats));
        self.meter.insert(meter).add(&self.stats);
    }

    #[inline(always)]
    pub fn settings(&self) -> &DomainSettings {
        &self.settings
    }

    #[inline(always)]
    pub fn settings_mut(&mut self) -> &mut DomainSettings {
        &mut self.settings
    }

    #[inline(always)]
    pub fn host(&self) -> &Arc<HostState> {
        &self.host
    }

    pub fn set_host(&mut self, host: HostState) {
        self.host = Arc::new(host);
    }

    #[inline(always)]
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    #[inline(always)]
    pub fn provenance(&self) -> Provenance<'_> {
        let state = self.state();
        Provenance { current: self.epoch, inherited: &state.epochs, shift: state.shift }
    }

    /// Where this load has a function that the image handed out before a reload.
    pub fn moved_function(&self, function: (Epoch, u64)) -> Option<u64> {
        self.moved_functions.iter().find(|(other, _)| *other == function).map(|it| it.1)
    }

    pub fn note_moved_function(&mut self, function: (Epoch, u64), address: u64) {
        self.moved_functions.push((function, address));
    }

    #[inline(always)]
    pub fn health(&self) -> Health {
        self.health
    }

    /// Fails if the domain refuses calls.
    #[inline(always)]
    pub fn check_health(&self) -> Result<()> {
        match self.health {
            Health::Ready | Health::Spent => Ok(()),
            _ => Err(self.unhealthy()),
        }
    }

    #[cold]
    fn unhealthy(&self) -> Error {
        match self.health {
            Health::Doomed(kind) => {
                Error::new(kind, format!("a call within this one has failed ({kind})"))
            }
            _ if self.checkpoint.is_outdated() && self.checkpoint.set_ups.steps().is_none() => {
                unrepeatable()
            }
            _ => Error::new(
                ErrorKind::Unavailable,
                "the domain could not be rolled back: call `rollback` to try again and see why, or spawn another",
            ),
        }
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    #[inline(always)]
    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    /// Has the next use of the domain roll it back first.
    #[inline(always)]
    pub fn spend(&mut self) {
        self.health = Health::Spent;
    }

    /// Makes the calls around a failed nested call fail too.
    pub fn doom(&mut self, cause: ErrorKind) {
        self.health = Health::Doomed(cause);
    }

    /// Refuses calls until [`start_epoch`](Self::start_epoch). Returns true if the rollback must
    /// restore everything, and not only what the guest has changed.
    #[inline]
    pub fn begin_rollback(&mut self) -> bool {
        mem::replace(&mut self.health, Health::Broken) == Health::Broken
    }

    /// Records that the guest now equals its checkpoint. Pointers from since then go stale.
    #[inline]
    pub fn start_epoch(&mut self) {
        (self.epoch, self.health, self.has_changed) = (Epoch::fresh(), Health::Ready, false);
        if !Arc::ptr_eq(&self.host.inherited, &self.state().host.inherited) {
            self.host = self.state().host.clone();
        }
    }

    /// Like [`start_epoch`](Self::start_epoch), after [`advance_to`](Self::advance_to).
    pub fn start_next_epoch(&mut self) {
        self.epoch = self
            .reserved
            .and_then(|it| it.after(self.epoch))
            .unwrap_or_else(|| self.reserved.insert(Epochs::reserve()).first);
        (self.health, self.has_changed) = (Health::Ready, false);
    }

    /// The state of the guest at the end of this epoch. [`advance_to`](Self::advance_to) must follow.
    pub fn successor(&mut self, monitor: MonitorState) -> CheckpointState {
        CheckpointState::after(&mut self.checkpoint.state, monitor, self.epoch, self.host.clone())
    }

    /// True if something else may yet return to the domain's checkpoint.
    pub fn is_state_shared(&self) -> bool {
        Arc::strong_count(&self.checkpoint.state) > 1
    }

    pub fn begin_transaction(&mut self) {
        self.transaction = Some(self.epoch);
    }

    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// For making the checkpoint again, which a rollback may do in the midst of a transaction.
    pub fn swap_transaction(&mut self, transaction: Option<Epoch>) -> Option<Epoch> {
        std::mem::replace(&mut self.transaction, transaction)
    }

    /// Returns false if the domain has been rolled back meanwhile, or is about to be.
    pub fn end_transaction(&mut self) -> bool {
        self.transaction.take() == Some(self.epoch) && self.health != Health::Spent
    }

    /// Adopts a checkpoint that has just been taken of this domain, and refuses calls until
    /// [`start_next_epoch`](Self::start_next_epoch).
    pub fn advance_to(&mut self, checkpoint: Checkpoint) {
        self.checkpoint = checkpoint;
        self.discard_load();
        self.health = Health::Broken;
    }

    /// Adopts any other checkpoint, and refuses calls until a rollback. Returns the old one.
    pub fn switch_to(&mut self, checkpoint: Checkpoint) -> Checkpoint {
        self.health = Health::Broken;
        self.moved_functions.clear();
        mem::replace(&mut self.checkpoint, checkpoint)
    }

    /// Keeps this domain's load of the image, if it has its own, from going to another domain.
    pub fn discard_load(&mut self) {
        self.load_lease.take().into_iter().for_each(LoadLease::discard);
    }

    pub fn note_canceller(&mut self) {
        self.has_given_canceller = true;
    }

    /// True if the domain has given out a canceller since this was last asked.
    pub fn take_has_given_canceller(&mut self) -> bool {
        mem::take(&mut self.has_given_canceller)
    }

    pub fn is_single_use(&self) -> bool {
        self.is_single_use
    }

    pub fn use_only_once(&mut self) {
        self.is_single_use = true;
    }

    pub fn save(&self) -> Saved {
        let (stats, checkpoint) = (self.stats.clone(), self.checkpoint.clone());
        Saved { stats, checkpoint, settings: self.settings }
    }

    /// False if `saved` is another domain's, or from before a reload of the image.
    pub fn can_restore(&self, saved: &Saved) -> bool {
        Arc::ptr_eq(&self.stats, &saved.stats) && !saved.checkpoint.is_outdated()
    }

    /// Puts back the settings and the checkpoint. The caller then pins and rolls back as needed.
    pub fn restore(&mut self, saved: &Saved) {
        self.settings = saved.settings;
        if !Arc::ptr_eq(&self.checkpoint.state, &saved.checkpoint.state) {
            self.switch_to(saved.checkpoint.clone());
        }
    }
}
