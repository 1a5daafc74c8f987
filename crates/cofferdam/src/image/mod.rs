//! Loading a library, and what all of its domains share. The user's handle to that, `Image`, is in
//! `domain/image.rs`.

mod budget;
mod counters;
mod executable;
mod host_file;
mod load;
mod loads;
mod meter;
mod runtime;
mod state;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cofferdam_os::fork::{Mutex, OnceLock};
use cofferdam_runtime::monitor::{Enclosure, Monitor, Role};
use cofferdam_runtime::policy::Settings;
use rustc_hash::FxHashMap;

use self::budget::Budget;
pub(crate) use self::counters::DomainStats;
pub use self::counters::{Counters, Failures};
use self::host_file::HostFile;
pub(crate) use self::host_file::{in_guest, in_host};
pub(crate) use self::loads::LoadLease;
use self::loads::Loads;
pub use self::meter::Meter;
pub(crate) use self::runtime::{Argument, Runtime};
pub(crate) use self::state::CheckpointState;
use crate::value::Epoch;
use crate::{Engine, Policy, Refusal, Result};

/// A library that has been loaded, initialised and frozen.
pub(crate) struct Library {
    pub name: OsString,
    /// The library's file, if the host is running it too.
    pub host_file: Option<Arc<HostFile>>,
    pub policy: Arc<Policy>,
    pub meter: Meter,
    pub budget: Budget,
    /// How many times the fault budget has had the library loaded again.
    reloads: AtomicU32,
    /// `None` only during the first load.
    latest: Mutex<Option<Loaded>>,
    first_load: OnceLock<LoadReport>,
    /// The functions that the image has handed out, so that they can be found after a reload.
    names: Mutex<FxHashMap<(Epoch, u64), Name>>,
}

pub(crate) struct LoadReport {
    /// The files of code that were mapped.
    pub files: Vec<PathBuf>,
    pub refusals: Vec<Refusal>,
}

/// The guest in which a library was loaded, rolled back to `state` and fit to become a domain.
pub(crate) struct LoadedGuest {
    pub monitor: Monitor,
    pub state: Arc<CheckpointState>,
}

/// How a function is found again.
#[derive(Clone)]
pub(crate) enum Name {
    Symbol(String),
    HostAddress(usize),
}

#[derive(Clone)]
enum Loaded {
    /// One load serves every domain.
    Shared(Arc<CheckpointState>),
    /// Guests run at real addresses, so each domain needs a load of its own.
    PerDomain(Arc<Loads>),
}

impl Library {
    /// Loads the library that `dlopen` would find by this name.
    pub fn open(name: &OsStr, policy: &Policy) -> Result<(Arc<Self>, Option<LoadedGuest>)> {
        Self::new(load::absolute(name)?, None, policy)
    }

    /// Loads the host's own file that holds `address`.
    pub fn containing(address: usize, policy: &Policy) -> Result<(Arc<Self>, Option<LoadedGuest>)> {
        let file = HostFile::containing(address)?;
        Self::new(file.copy.path.as_os_str().into(), Some(file), policy)
    }

    fn new(
        name: OsString,
        host_file: Option<Arc<HostFile>>,
        policy: &Policy,
    ) -> Result<(Arc<Self>, Option<LoadedGuest>)> {
        let library = Arc::new(Self {
            meter: Meter::new(name.to_string_lossy()),
            name,
            host_file,
            policy: Arc::new(policy.clone()),
            budget: Budget::new(Settings::of(policy).fault_budget),
            reloads: AtomicU32::new(0),
            latest: Mutex::new(None),
            first_load: OnceLock::new(),
            names: Mutex::default(),
        });
        library.load(0).map(|guest| (library, guest))
    }

    /// The state in which the latest load left the library, for one more domain.
    pub fn loaded_state(&self) -> Result<(Arc<CheckpointState>, Option<LoadLease>)> {
        let latest = self.latest.lock().clone();
        match latest.expect("a library is only shared once it is loaded") {
            Loaded::Shared(state) => Ok((state, None)),
            Loaded::PerDomain(loads) => loads.lease(self).map(|(state, it)| (state, Some(it))),
        }
    }

    /// The values of the policy's options.
    pub fn settings(&self) -> Settings {
        Settings::of(&self.policy)
    }

    pub fn engine(&self) -> Engine {
        match &*self.latest.lock() {
            Some(Loaded::Shared(state)) => state.monitor.engine(),
            _ => Engine::Keys,
        }
    }

    pub fn first_load(&self) -> &LoadReport {
        self.first_load.get().expect("a library is only shared once it is loaded")
    }

    #[inline]
    pub fn reloads(&self) -> u32 {
        self.reloads.load(Ordering::Acquire)
    }

    pub fn name_function(&self, epoch: Epoch, address: u64, name: Name) {
        self.names.lock().insert((epoch, address), name);
    }

    pub fn name_of(&self, epoch: Epoch, address: u64) -> Option<Name> {
        self.names.lock().get(&(epoch, address)).cloned()
    }

    /// Counts a fault against the budget, which may reload the library or refuse further calls.
    /// `stats` are those of the domain at fault.
    pub fn charge_fault(&self, stats: &DomainStats) {
        self.budget.charge(&self.name, || self.reload().map(|()| stats.reloads.add(1)));
    }

    /// Loads the library afresh, with a new layout and new canaries.
    fn reload(&self) -> Result<()> {
        tracing::warn!(image = ?self.name, "fault budget spent; loading the image again");
        let _apart = Enclosure::none();
        if let Some(mut guest) = self.load(self.reloads() + 1)? {
            guest.monitor.retire(&guest.state.monitor);
        }
        Ok(())
    }

    /// Returns the guest that did the loading, unless the first domain is going to need its slot.
    fn load(&self, reloads: u32) -> Result<Option<LoadedGuest>> {
        let mut monitor = Monitor::new(&self.policy, Role::Library, None)?;
        let load_record = monitor.has_real_addresses().then(|| monitor.record_load());
        let state = load::library(self, &mut monitor, reloads);
        let state = Arc::new(state.map_err(|error| monitor.dump_core(error, false))?);
        self.first_load.get_or_init(|| {
            let modules = monitor.memory().modules();
            let mut files: Vec<_> = modules.iter().map(|it| it.path.to_path_buf()).collect();
            files.dedup();
            files.retain(|path| path.is_absolute());
            LoadReport { files, refusals: monitor.refusals().to_vec() }
        });
        let (loaded, guest) = match load_record {
            Some(record) => (Loaded::PerDomain(Loads::new(monitor, record, state)), None),
            None => {
                monitor.restore(&state.monitor)?;
                (Loaded::Shared(state.clone()), Some(LoadedGuest { monitor, state }))
            }
        };
        let mut latest = self.latest.lock();
        // Another thread may have finished the same reload first.
        if latest.is_none() || reloads > self.reloads() {
            *latest = Some(loaded);
            self.reloads.store(reloads, Ordering::Release);
        }
        drop(latest);
        tracing::debug!(image = ?self.name, "image loaded");
        Ok(guest)
    }
}
