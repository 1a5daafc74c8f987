//! Libraries that are loaded, initialised and frozen.

mod budget;
mod copies;
mod counters;
mod executable;
mod host_file;
mod load;
mod runtime;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustc_hash::FxHashMap;

use self::budget::Budget;
use self::copies::Copies;
pub(crate) use self::copies::Loan;
pub use self::counters::Counters;
pub(crate) use self::counters::{Ledger, Tally};
use self::host_file::HostFile;
pub(crate) use self::host_file::{in_guest, in_host};
pub(crate) use self::runtime::{Argument, Runtime};
use crate::domain::Base;
use crate::monitor::{Enclosure, Role};
use crate::sys::fork::Mutex;
use crate::value::Epoch;
use crate::{Domain, Function, Policy, Ptr, Refusal, Result, Signature, loader};

/// A library that has been loaded and initialised, inside a domain, and then frozen.
///
/// Any number of [`Domain`]s can be spawned from it. Clones are handles to the same image, and
/// can be used from any thread.
#[derive(Clone)]
pub struct Image {
    library: Arc<Library>,
    /// A domain for looking symbols up, when no thread is using it.
    finder: Arc<Mutex<Option<Domain>>>,
}

/// What an image's domains share.
pub(crate) struct Library {
    pub name: OsString,
    /// The file, if it is one that the host is running.
    pub host_file: Option<Arc<HostFile>>,
    pub policy: Arc<Policy>,
    pub ledger: Ledger,
    pub budget: Budget,
    /// How many times the fault budget has had it loaded again.
    reloads: AtomicU32,
    latest: Mutex<Option<Loaded>>,
    /// The files of code that the first load mapped, and what it was refused.
    first_load: Mutex<(Vec<PathBuf>, Vec<Refusal>)>,
    /// The functions that the image has handed out, so that they outlive a reload.
    names: Mutex<FxHashMap<(Epoch, u64), Name>>,
}

/// How a function is found again.
#[derive(Clone)]
pub(crate) enum Name {
    Symbol(String),
    HostAddress(usize),
}

#[derive(Clone)]
enum Loaded {
    Shared(Arc<Base>),
    Copied(Arc<Copies>),
}

impl Image {
    /// Loads a library under the default [`Policy`].
    ///
    /// It is found as `dlopen` would find it: by its path if the name has a slash, and otherwise
    /// through the executable's `RPATH`, `LD_LIBRARY_PATH`, the executable's `RUNPATH` and the
    /// system's directories. So are its dependencies, with its own run path for the executable's.
    pub fn open(library: impl AsRef<OsStr>) -> Result<Self> {
        Self::open_with(library, &Policy::new())
    }

    /// Loads a library under `policy`, which covers its constructors and all of its domains.
    pub fn open_with(library: impl AsRef<OsStr>, policy: &Policy) -> Result<Self> {
        Self::load(load::absolute(library.as_ref())?, None, policy)
    }

    /// Loads the host's own executable or shared object: the one that holds `address`.
    ///
    /// An executable starts as a program does, runs its constructors, and stops before `main`. In
    /// a shared object, using a symbol that only the executable defines is a crash that names it.
    /// Either way, **globals are fresh copies**, which know nothing of what the host has done.
    ///
    /// ```
    /// use cofferdam::{Image, Policy};
    ///
    /// extern "C" fn double(number: i32) -> i32 {
    ///     2 * number
    /// }
    /// let address = double as *const () as usize;
    /// let image = Image::containing(address, &Policy::new())?;
    /// let double = image.own_function::<fn(i32) -> i32>(address)?;
    /// assert_eq!(image.spawn()?.call(&double, (21,))?, 42);
    /// # Ok::<(), cofferdam::Error>(())
    /// ```
    pub fn containing(address: usize, policy: &Policy) -> Result<Self> {
        let file = HostFile::containing(address)?;
        Self::load(file.copy.path.as_os_str().into(), Some(file), policy)
    }

    fn load(name: OsString, host_file: Option<Arc<HostFile>>, policy: &Policy) -> Result<Self> {
        let library = Arc::new(Library {
            name,
            host_file,
            policy: Arc::new(policy.clone()),
            ledger: Ledger::default(),
            budget: Budget::new(policy.fault_budget),
            reloads: AtomicU32::new(0),
            latest: Mutex::new(None),
            first_load: Mutex::default(),
            names: Mutex::default(),
        });
        let finder = library.load(0)?;
        Ok(Self { library, finder: Arc::new(Mutex::new(finder)) })
    }

    /// A new domain, in the state in which loading left the library.
    pub fn spawn(&self) -> Result<Domain> {
        Domain::of_image(&self.library).map(Domain::counted)
    }

    /// Finds a function in the library or in one that it links, for use in any of its domains.
    ///
    /// `name@VERSION` chooses a version. A wrong signature can crash the guest, but not the host.
    pub fn function<S: Signature>(&self, name: &str) -> Result<Function<S>> {
        let (address, epoch) = self.find(|finder| finder.function_address(name))?;
        self.library.names.lock().insert((epoch, address), Name::Symbol(name.into()));
        Ok(Function::new(address, epoch))
    }

    /// Finds the guest's copy of the function that the host has at `address`, for use in any of the
    /// image's domains. It can be in any file that both have loaded.
    pub fn own_function<S: Signature>(&self, address: usize) -> Result<Function<S>> {
        let (found, epoch) = self.find(|finder| finder.own_function_address(address))?;
        self.library.names.lock().insert((epoch, found), Name::HostAddress(address));
        Ok(Function::new(found, epoch))
    }

    /// Whether this is an image of the file that [`containing`](Self::containing) would choose.
    pub fn holds(&self, address: usize) -> bool {
        self.library.host_file.as_ref().is_some_and(|file| file.span.contains(&address))
    }

    /// Finds a global variable, for use in any of the library's domains. Each has its own copy.
    ///
    /// The pointer goes stale if a fault budget reloads the image. [`Domain::variable`] finds it
    /// again, and finds thread-local variables too.
    pub fn variable<T>(&self, name: &str) -> Result<Ptr<T>> {
        let (address, epoch) = self.find(|finder| finder.global_address(name))?;
        Ok(Ptr::new(address, epoch))
    }

    /// The engine that loaded it, which is never [`Auto`](crate::Engine::Auto).
    pub fn engine(&self) -> crate::Engine {
        match &*self.library.latest.lock() {
            Some(Loaded::Shared(base)) => base.engine(),
            _ => crate::Engine::Keys,
        }
    }

    /// The real paths of the library and of all that was loaded with it, the dynamic loader included.
    pub fn files(&self) -> Vec<PathBuf> {
        self.library.first_load.lock().0.clone()
    }

    /// What its constructors were refused and could do without: the last 16 things, oldest first.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.library.first_load.lock().1.clone()
    }

    /// Figures for monitoring, over all of the image's domains.
    pub fn counters(&self) -> Counters {
        self.library.ledger.read(self.library.reloads())
    }

    fn find(&self, look_up: impl FnOnce(&mut Domain) -> Result<u64>) -> Result<(u64, Epoch)> {
        // A look-up from a callback is the host's own work, which no deadline interrupts.
        let _apart = Enclosure::none();
        let idle = self.finder.lock().take().filter(|finder| !finder.is_outdated());
        // This mends one whose descriptors the host has closed meanwhile.
        let idle = idle.and_then(|mut finder| finder.rollback().ok().and(Some(finder)));
        let mut finder = idle.map_or_else(|| Domain::of_image(&self.library), Ok)?;
        finder.set_timeout(loader::time_to_load(&self.library.policy));
        let found = look_up(&mut finder).map(|address| finder.in_image(address));
        // A load that serves one domain at a time is better left for the next.
        if !finder.has_own_load() && finder.rollback().is_ok() {
            // Another thread may have put one back. It is dropped once the lock is released.
            let _other = self.finder.lock().replace(finder);
        }
        found
    }
}

impl Library {
    /// The state in which the latest load left the library, for one more domain.
    pub fn base(self: &Arc<Self>) -> Result<(Arc<Base>, Option<Loan>)> {
        let latest = self.latest.lock().clone();
        match latest.expect("a library is only shared once it is loaded") {
            Loaded::Shared(base) => Ok((base, None)),
            Loaded::Copied(copies) => copies.lend(self).map(|(base, loan)| (base, Some(loan))),
        }
    }

    #[inline]
    pub fn reloads(&self) -> u32 {
        self.reloads.load(Ordering::Acquire)
    }

    pub fn name_of(&self, epoch: Epoch, address: u64) -> Option<Name> {
        self.names.lock().get(&(epoch, address)).cloned()
    }

    /// Loads it afresh, with a new layout and new canaries.
    pub fn reload(self: &Arc<Self>) -> Result<()> {
        tracing::warn!(image = ?self.name, "fault budget spent; loading the image again");
        let _apart = Enclosure::none();
        self.load(self.reloads() + 1).map(drop)
    }

    /// Returns the domain in which it was loaded, unless that would keep the load from others.
    fn load(self: &Arc<Self>, reloads: u32) -> Result<Option<Domain>> {
        let mut monitor = loader::empty_guest(&self.policy, Role::Library, None)?;
        let load_record = monitor.has_real_addresses().then(|| monitor.record_load());
        let start = load::library(self, &mut monitor)?;
        if reloads == 0 {
            let modules = monitor.memory_mut().modules();
            let mut files: Vec<_> = modules.iter().map(|it| it.path.to_path_buf()).collect();
            files.dedup();
            files.retain(|path| path.is_absolute());
            *self.first_load.lock() = (files, monitor.refusals().to_vec());
        }
        let base = Arc::new(Base::loaded(start, reloads));
        let (loaded, domain) = match load_record {
            Some(load_record) => (Loaded::Copied(Copies::new(monitor, load_record, base)), None),
            None => (Loaded::Shared(base.clone()), Some(Domain::loaded_in(monitor, self, base)?)),
        };
        let mut latest = self.latest.lock();
        if latest.is_none() || reloads > self.reloads() {
            *latest = Some(loaded);
            self.reloads.store(reloads, Ordering::Release);
        }
        drop(latest);
        tracing::debug!(image = ?self.name, "image loaded");
        Ok(domain)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("name", &self.library.name).finish_non_exhaustive()
    }
}
