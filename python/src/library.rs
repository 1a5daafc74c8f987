//! A loaded library: its domain, and what the host knows about it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use cofferdam::dynamic::Prototype;
use cofferdam::{Access, Checkpoint, Domain, Image};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::block::Block;
use crate::cookies::Cookies;
use crate::copies::Copies;
use crate::handle::Handles;
use crate::sync::SyncedView;
use crate::sys::domain_lock::DomainLock;
use crate::transfer::{Original, Work};
use crate::{error, lock, sys};

/// How often a long call looks for Ctrl-C.
const HEARTBEAT: Duration = Duration::from_millis(50);

/// The only thread on which Python runs signal handlers.
pub static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);

static ALL: Mutex<Vec<Weak<Library>>> = Mutex::new(Vec::new());

pub struct Library {
    pub this: Weak<Self>,
    pub image: Image,
    pub uses_errno: bool,
    pub domain_lock: DomainLock<State>,
    pub saved: Mutex<CheckpointState>,
    /// The rights that the host has chosen for Regions, by block.
    pub rights: Mutex<FxHashMap<u64, Access>>,
    /// The kept blocks that hold pointers.
    pub holders: Mutex<Vec<Arc<Block>>>,
    pub has_holders: AtomicBool,
    /// Runs the `CDLL`'s `init` and takes a checkpoint, which a fault budget's reload calls for.
    pub set_up: OnceLock<Py<PyAny>>,
    pub needs_set_up: AtomicBool,
    /// The thread that is running `set_up`, or zero.
    setting_up: AtomicUsize,
    /// Blocks that have died, and whose copies the next session frees.
    released: Mutex<Vec<u64>>,
    has_released: AtomicBool,
}

/// What a rollback returns to.
#[derive(Default)]
pub struct CheckpointState {
    pub checkpoint: Option<Checkpoint>,
    /// True if the checkpoint holds more than `init` has set up.
    pub has_changes: bool,
    pub copies: Copies,
    pub cookies: Cookies,
    pub handles: Handles,
}

#[derive(Default)]
pub struct State {
    pub copies: Copies,
    pub cookies: Cookies,
    /// Handles for the image's symbols, from before the checkpoint, and from since.
    pub symbols: Handles,
    pub saved_handles: Handles,
    pub handles: Handles,
    /// The blocks of the calls in progress, of which the first `sent` have been sent.
    pub working: Vec<Work>,
    pub sent: usize,
    /// Blocks that are kept in step around every call and callback.
    pub shared: Vec<Arc<Block>>,
    /// True if [`Library::holders`] is out of date.
    pub holders_are_stale: bool,
    /// The number of the latest outermost call, and what its callbacks have cost and been shown.
    pub calls: u64,
    pub callback_bytes: u64,
    pub originals: FxHashMap<u64, Original>,
    /// True if a rollback would undo a call, or a write of the host's.
    pub has_changes: bool,
    pub views: Vec<SyncedView>,
    pub grants: Vec<Grant>,
    pub prototypes: FxHashMap<u64, Prototype>,
    /// These change when the domain is rolled back, and when a fault budget reloads the image.
    pub epoch: u64,
    pub reloads: u64,
}

pub struct Grant {
    pub block: Arc<Block>,
    pub address: u64,
}

pub fn epoch_of(domain: &Domain) -> u64 {
    domain.pointer::<u8>(1).to_raw()[1]
}

impl Library {
    pub fn new(image: Image, uses_errno: bool) -> cofferdam::Result<Arc<Self>> {
        let (domain, state) = start(&image, &CheckpointState::default())?;
        let (saved, rights, released, has_released) = Default::default();
        let domain_lock = DomainLock::new(domain, state);
        let (holders, has_holders, set_up, needs_set_up, setting_up) = Default::default();
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            image,
            uses_errno,
            domain_lock,
            saved,
            rights,
            holders,
            has_holders,
            set_up,
            needs_set_up,
            setting_up,
            released,
            has_released,
        }))
    }

    /// Adds the library to [`all`](Self::all).
    pub fn register(&self, _: Python<'_>) {
        let mut all = lock(&ALL);
        all.retain(|other| other.strong_count() > 0);
        all.push(self.this.clone());
    }

    pub fn all() -> Vec<Arc<Self>> {
        lock(&ALL).iter().filter_map(Weak::upgrade).collect()
    }

    /// Runs `init` if that is needed. No call may run before it: other threads wait, and if it fails,
    /// the next call tries again.
    #[cold]
    pub fn set_up_again(&self, py: Python<'_>) -> PyResult<()> {
        let me = sys::thread_id();
        while ![0, me].contains(&self.setting_up.load(Relaxed)) {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
            py.check_signals()?;
        }
        if !self.needs_set_up.load(Relaxed) || self.setting_up.swap(me, Relaxed) == me {
            return Ok(());
        }
        let outcome = self.set_up.get().map(|set_up| set_up.call0(py)).transpose();
        self.needs_set_up.store(outcome.is_err(), Relaxed);
        self.setting_up.store(0, Relaxed);
        outcome.map(drop)
    }

    /// Drops the claims of the threads that a fork has left behind.
    pub fn forget_other_threads(&self) {
        self.domain_lock.forget_other_threads();
        if self.setting_up.load(Relaxed) != sys::thread_id() {
            self.setting_up.store(0, Relaxed);
        }
    }

    pub fn restart(&self) -> cofferdam::Result<(Domain, State)> {
        start(&self.image, &lock(&self.saved))
    }

    pub fn release(&self, block: u64) {
        lock(&self.released).push(block);
        self.has_released.store(true, Relaxed);
    }

    #[inline]
    pub fn next_released(&self) -> Option<u64> {
        if !self.has_released.load(Relaxed) {
            return None;
        }
        let mut released = lock(&self.released);
        self.has_released.store(released.len() > 1, Relaxed);
        released.pop()
    }
}

pub fn spawn(image: &Image, checkpoint: Option<&Checkpoint>) -> cofferdam::Result<Domain> {
    let mut domain = checkpoint.map_or_else(|| image.spawn(), Checkpoint::spawn)?;
    let_signals_interrupt(&mut domain)?;
    Ok(domain)
}

/// Has the domain's calls run Python's signal handlers, and end with what those raise.
pub fn let_signals_interrupt(domain: &mut Domain) -> cofferdam::Result<()> {
    domain.set_heartbeat(HEARTBEAT, run_signal_handlers)
}

fn start(image: &Image, saved: &CheckpointState) -> cofferdam::Result<(Domain, State)> {
    let domain = spawn(image, saved.checkpoint.as_ref())?;
    let mut state = State { reloads: image.counters().reloads, ..State::default() };
    state.return_to(saved, &domain);
    Ok((domain, state))
}

fn run_signal_handlers() -> bool {
    let check = |py: Python<'_>| py.check_signals().map_err(error::carry_through_guest).is_ok();
    sys::thread_id() != MAIN_THREAD.load(Relaxed) || Python::try_attach(check).unwrap_or(true)
}

impl State {
    pub fn return_to(&mut self, saved: &CheckpointState, domain: &Domain) {
        self.copies.clone_from(&saved.copies);
        self.cookies.clone_from(&saved.cookies);
        (self.saved_handles, self.handles) = (saved.handles.clone(), Handles::default());
        (self.epoch, self.has_changes, self.holders_are_stale) = (epoch_of(domain), false, true);
    }

    #[inline]
    pub fn address_of(&self, handle: u64) -> Option<u64> {
        let older = || self.handles.address(handle).or_else(|| self.saved_handles.address(handle));
        self.symbols.address(handle).or_else(older)
    }

    #[inline]
    pub fn handle_of(&mut self, address: u64, library: &Library) -> u64 {
        let known = self.handles.known(address).or_else(|| self.saved_handles.known(address));
        let known = known.or_else(|| self.symbols.known(address));
        known.unwrap_or_else(|| self.handles.add(address, &library.this))
    }
}
