//! [`Image`]: the user's handle to a loaded library. It lives here, above [`crate::image`], because
//! it spawns domains and keeps one for looking symbols up.

use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_runtime::engine::Roots;
use cofferdam_runtime::loader;
use cofferdam_runtime::monitor::Enclosure;

use super::{Checkpoint, Domain};
use crate::image::{Library, LoadedGuest, Name};
use crate::value::Epoch;
use crate::{Counters, Engine, Function, Policy, Ptr, Refusal, Result, Signature};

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

impl Image {
    /// Loads a library under the default [`Policy`].
    ///
    /// The library is found as `dlopen` would find it: by its path if the name has a slash, and otherwise
    /// through the executable's `RPATH`, `LD_LIBRARY_PATH`, the executable's `RUNPATH` and the
    /// system's directories. So are its dependencies, with its own run path for the executable's.
    pub fn open(library: impl AsRef<OsStr>) -> Result<Self> {
        Self::open_with(library, &Policy::new())
    }

    /// Loads a library under `policy`, which covers its constructors and all of its domains.
    pub fn open_with(library: impl AsRef<OsStr>, policy: &Policy) -> Result<Self> {
        Library::open(library.as_ref(), policy).map(Self::new)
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
        Library::containing(address, policy).map(Self::new)
    }

    fn new((library, guest): (Arc<Library>, Option<LoadedGuest>)) -> Self {
        let finder = guest.map(|LoadedGuest { monitor, state }| {
            Domain::new(monitor, Checkpoint::of_load(&library, state), None)
        });
        Self { library, finder: Arc::new(Mutex::new(finder)) }
    }

    /// A new domain, in the state in which loading left the library.
    pub fn spawn(&self) -> Result<Domain> {
        self.spawn_uncounted().map(Domain::counted)
    }

    fn spawn_uncounted(&self) -> Result<Domain> {
        let (state, load_lease) = self.library.loaded_state()?;
        Domain::thaw(Checkpoint::of_load(&self.library, state), load_lease)
    }

    /// Translates the library now, with what it calls in others, so that first calls need not.
    ///
    /// This takes time in proportion to the library's size, and the result goes to the cache on
    /// disk. What is reached only through pointers into other libraries is still translated when it
    /// first runs. The other engines have nothing to prepare.
    pub fn prepare(&self) -> Result<()> {
        self.prepare_from(|finder| Ok(Roots::File { bias: finder.lifecycle.runtime().own_bias }))
    }

    /// Like [`prepare`](Self::prepare), for just the host's functions at these addresses.
    pub(crate) fn prepare_own(&self, addresses: &[usize]) -> Result<()> {
        self.prepare_from(|finder| {
            let found = addresses.iter().map(|&address| finder.own_function_address(address));
            found.collect::<Result<_>>().map(Roots::Functions)
        })
    }

    fn prepare_from(&self, roots: impl FnOnce(&mut Domain) -> Result<Roots>) -> Result<()> {
        if self.engine() != Engine::Translate {
            return Ok(());
        }
        self.with_finder(|finder| {
            finder.make_ready()?;
            finder.monitor.wake()?;
            roots(finder).and_then(|roots| finder.monitor.prepare_code(&roots))
        })
    }

    /// Finds a function in the library or in one that it links, for use in any of its domains.
    ///
    /// `name@VERSION` chooses a version. A wrong signature can crash the guest, but not the host.
    pub fn function<S: Signature>(&self, name: &str) -> Result<Function<S>> {
        let (address, epoch) = self.find(|finder| finder.function_address(name))?;
        self.library.name_function(epoch, address, Name::Symbol(name.into()));
        Ok(Function::new(address, epoch))
    }

    /// Finds the guest's copy of the function that the host has at `address`, for use in any of the
    /// image's domains. The function can be in any file that both have loaded.
    pub fn own_function<S: Signature>(&self, address: usize) -> Result<Function<S>> {
        let (found, epoch) = self.find(|finder| finder.own_function_address(address))?;
        self.library.name_function(epoch, found, Name::HostAddress(address));
        Ok(Function::new(found, epoch))
    }

    /// True if this is an image of the file that [`containing`](Self::containing) would choose.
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

    /// The engine that loaded the library, which is never [`Engine::Auto`].
    pub fn engine(&self) -> Engine {
        self.library.engine()
    }

    /// The real paths of the library and of all that was loaded with it, the dynamic loader included.
    pub fn files(&self) -> Vec<PathBuf> {
        self.library.first_load().files.clone()
    }

    /// What the library's constructors were refused and could do without: the last 16 things, oldest first.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.library.first_load().refusals.clone()
    }

    /// Figures for monitoring, over all of the image's domains.
    pub fn counters(&self) -> Counters {
        Counters { reloads: self.library.reloads().into(), ..self.library.meter.counters() }
    }

    fn find(&self, look_up: impl FnOnce(&mut Domain) -> Result<u64>) -> Result<(u64, Epoch)> {
        self.with_finder(|finder| look_up(finder).map(|it| finder.lifecycle.state().in_image(it)))
    }

    fn with_finder<T>(&self, work: impl FnOnce(&mut Domain) -> Result<T>) -> Result<T> {
        // A look-up from a callback is the host's own work, which no deadline interrupts.
        let _apart = Enclosure::none();
        let idle = self.finder.lock().take().filter(|finder| !finder.is_outdated());
        // The rollback mends a finder whose descriptors the host has closed meanwhile.
        let idle = idle.and_then(|mut finder| finder.rollback().ok().and(Some(finder)));
        let mut finder = idle.map_or_else(|| self.spawn_uncounted(), Ok)?;
        finder.set_timeout(loader::time_to_load(&self.library.policy));
        let found = work(&mut finder);
        // A finder with a load of its own is dropped, so that the next spawn can have that load.
        if !finder.monitor.has_real_addresses() && finder.rollback().is_ok() {
            finder.monitor.release_process();
            // Another thread may have put a finder back, which must be dropped outside the lock.
            let _other = self.finder.lock().replace(finder);
        }
        found
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("name", &self.library.name).finish_non_exhaustive()
    }
}
