//! What a domain may ask of the system.

mod file;
mod inherited;
mod nesting;
mod options;
mod recorder;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_options::{ENGINES, Preset};
use cofferdam_os::descriptor::Descriptor;

pub use self::inherited::{HostState, Inherited};
pub use self::options::PolicyExt;
pub(crate) use self::recorder::Use;
pub use self::recorder::{Needs, Recorder};
use crate::{Error, ErrorKind};

/// How guest code is confined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// The best engine for this machine.
    #[default]
    Auto,
    /// Rewrites machine code as it is reached. Needs no special hardware.
    Translate,
    /// Runs code natively behind x86 protection keys. It contains accidents, and is hardened but
    /// not promised against hostile code. See `docs/engines.md`.
    Keys,
    /// Runs code natively in a child process. Needs no special hardware and little address space.
    Process,
}

impl Engine {
    /// Every choice, `Auto` first, whether or not it works on this machine.
    pub const ALL: &[Self] = &[Self::Auto, Self::Translate, Self::Keys, Self::Process];

    /// What policy files and the command line call it.
    pub fn name(self) -> &'static str {
        ENGINES[self as usize]
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let index = cofferdam_options::choose(name, &ENGINES);
        Ok(Self::ALL[index.map_err(|why| Error::new(ErrorKind::InvalidInput, why))?])
    }
}

/// What to do when an image's domains have crashed too often. See [`Policy::fault_budget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OverBudget {
    /// Loads the image again, with a new layout and new canaries. Each domain moves to it at its
    /// next rollback, and repeats its `set_up`.
    Reload,
    /// Refuses calls, in all of the image's domains, until the period has passed.
    Refuse,
}

#[derive(Clone, Copy, Debug)]
pub struct FaultBudget {
    pub faults: usize,
    pub period: Duration,
    pub then: OverBudget,
}

/// A domain's grants and limits.
///
/// A call whose guest is refused a path that exists, the network or a process fails with
/// [`ErrorKind::Refused`], even if the guest carried on.
///
/// ```
/// # use std::time::Duration;
/// let policy = cofferdam::Policy::new()
///     .read("/usr/share")
///     .timeout(Duration::from_secs(2))
///     .memory(256 << 20);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Policy {
    pub(crate) engine: Engine,
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    pub(crate) hide: BTreeSet<PathBuf>,
    pub(crate) presets: BTreeSet<Preset>,
    pub(crate) descriptors: BTreeMap<u16, Arc<Descriptor>>,
    pub(crate) discards_output: bool,
    pub(crate) scratch: bool,
    pub(crate) network: bool,
    pub(crate) recorder: Option<Recorder>,
    pub(crate) core_directory: Option<PathBuf>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) memory: u64,
    pub(crate) stack: u64,
    pub(crate) max_mappings: usize,
    pub(crate) max_descriptors: usize,
    pub(crate) max_threads: usize,
    /// The default is not the same for a library as for a program.
    pub(crate) max_processes: Option<usize>,
    /// Likewise.
    pub(crate) cpus: Option<usize>,
    pub(crate) fault_budget: Option<FaultBudget>,
    pub(crate) reads_host_memory: bool,
    pub(crate) strict_inspection: bool,
    pub(crate) checks_returns: bool,
    pub(crate) hides_code: bool,
    pub(crate) is_private: bool,
    pub(crate) allows_swap: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            engine: Engine::Auto,
            read: Vec::new(),
            write: Vec::new(),
            hide: BTreeSet::new(),
            presets: BTreeSet::new(),
            descriptors: BTreeMap::new(),
            discards_output: false,
            scratch: false,
            network: false,
            recorder: None,
            core_directory: None,
            env: BTreeMap::new(),
            timeout: None,
            memory: u64::MAX,
            stack: 8 << 20,
            max_mappings: 4096,
            max_descriptors: 256,
            max_threads: 256,
            max_processes: None,
            cpus: None,
            fault_budget: None,
            reads_host_memory: false,
            strict_inspection: false,
            checks_returns: false,
            hides_code: false,
            is_private: false,
            allows_swap: false,
        }
    }
}

impl Policy {
    /// Memory, time and randomness, the distribution's own files, and the host's time zone, locale
    /// and standard output. No other files or variables, and no network.
    pub fn new() -> Self {
        Self::default()
    }

    /// Contains crashes and nothing else: the guest may use every file that the host can (except
    /// `/proc`), and the network. Not for code that an attacker may take over.
    pub fn dangerously_allow_all_files_and_network() -> Self {
        Self::default().and_all_files_and_network()
    }

    fn and_all_files_and_network(self) -> Self {
        Self { network: true, ..self }.write("/")
    }

    /// Chooses the engine.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = engine;
        self
    }

    /// Lets the guest read all of the host's ordinary memory, secrets included, so that a host
    /// pointer can be passed as it is, with `Ptr::at`. It still cannot write there.
    ///
    /// Only [`Engine::Keys`] can do this. The others refuse to load.
    pub fn dangerously_allow_reading_host_memory(mut self) -> Self {
        self.reads_host_memory = true;
        self
    }

    /// Under [`Engine::Keys`], refuses to run a guest that has writable code, or code that hides the
    /// bytes of `wrpkru`, `xrstor`, `wrfsbase` or `wrgsbase`. By default that is only logged.
    ///
    /// Such code is harmless under the other engines, and they ignore this.
    pub fn strict_inspection(mut self) -> Self {
        self.strict_inspection = true;
        self
    }

    /// Makes a return to a changed address fail with
    /// [`StackSmashed`](crate::ErrorKind::StackSmashed), also in code that has no canaries. Calls
    /// and rollbacks get slower.
    ///
    /// Only [`Engine::Translate`] can do this. The others refuse to load.
    pub fn check_return_addresses(mut self) -> Self {
        self.checks_returns = true;
        self
    }

    /// Lets a guest run the code of its files and not read it, so that an over-read cannot reveal
    /// it. A library that keeps data among its code fails with [`BadRead`](crate::ErrorKind::BadRead).
    ///
    /// [`Engine::Translate`] does this on any CPU. The others need protection keys, or refuse to load.
    pub fn execute_only_code(mut self) -> Self {
        self.hides_code = true;
        self
    }

    /// Closes each domain's memory to the host too, so that it can keep a secret. Data goes in as
    /// arguments or a new allocation, and comes out as results or through a `Region`.
    ///
    /// [`Engine::Auto`] then means process, and [`Engine::Translate`] refuses to load. See
    /// `docs/vaults.md`.
    pub fn private(mut self) -> Self {
        self.is_private = true;
        self
    }

    /// Lets a [`private`](Self::private) domain's memory be swapped out. Otherwise the pages that it
    /// writes are locked, and a call fails when `ulimit -l` allows no more.
    pub fn allow_swap(mut self) -> Self {
        self.allows_swap = true;
        self
    }

    pub(crate) fn locks_writes(&self) -> bool {
        self.is_private && !self.allows_swap
    }

    /// Lets the guest read a file, or a directory and all below it.
    pub fn read(mut self, path: impl Into<PathBuf>) -> Self {
        self.read.push(path.into());
        self
    }

    /// Lets the guest read, create, change and remove a file, or all that is below a directory.
    pub fn write(mut self, path: impl Into<PathBuf>) -> Self {
        self.write.push(path.into());
        self
    }

    /// Makes a file, or a directory and all below it, read as missing, with no error for the host.
    ///
    /// The most specific path wins, and this wins a tie. So `read("/srv").hide("/srv/.env")` keeps
    /// one file back, and `hide("/")` leaves only the explicit grants.
    pub fn hide(mut self, path: impl Into<PathBuf>) -> Self {
        // The path is resolved now as well as at each load, since a guest may redirect a link in it.
        self.hide.extend(spellings(&path.into()));
        self
    }

    /// Lets the guest read those of a preset's files that this machine has.
    pub fn preset(mut self, preset: Preset) -> Self {
        self.presets.insert(preset);
        self
    }

    /// Gives the guest an open file as descriptor `number`.
    ///
    /// Unless they are given, standard input is empty, and standard output and error lead to the
    /// host's. The file and its position are shared, and not rolled back.
    pub fn descriptor(mut self, number: u16, file: impl Into<OwnedFd>) -> Self {
        self.descriptors.insert(number, Descriptor::shared(file.into()));
        self
    }

    /// Keeps the guest's standard output and error from the host's, as for a
    /// [private](Self::private) domain. Reports still have the end of its standard error.
    pub fn discard_output(mut self) -> Self {
        self.discards_output = true;
        self
    }

    /// Gives each domain an empty `/tmp` of its own, which a rollback empties again.
    pub fn scratch_directory(mut self) -> Self {
        self.scratch = true;
        self
    }

    /// Has `recorder` note which of the grants guests use. It is for trusted runs: its notes have
    /// no limit.
    pub fn recorded_by(mut self, recorder: &Recorder) -> Self {
        self.recorder = Some(recorder.clone());
        self
    }

    /// Writes a [core file](Error::core_file) of the guest to this directory, which is made if need
    /// be, when it crashes or hangs. A process writes one for each [fingerprint](Error::fingerprint).
    pub fn core_directory(mut self, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        self.core_directory = Some(std::path::absolute(&path).unwrap_or(path));
        self
    }

    /// Sets a variable in the guest's environment. It overrides the host's `TZ`, `LANG` and `LC_*`.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Ends each call, or a whole program, after this much wall time. Loading a library gets this or
    /// 30 seconds, whichever is longer. There is no deadline by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Limits the memory that the guest may have written, its stack and its pipes included, to this
    /// many bytes.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// Sets the size of the stack that calls run on. The default is 8 MiB.
    pub fn stack(mut self, bytes: u64) -> Self {
        self.stack = bytes;
        self
    }

    /// Limits the number of the guest's mappings. The default is 4,096.
    pub fn max_mappings(mut self, count: usize) -> Self {
        self.max_mappings = count;
        self
    }

    /// Limits the number of the guest's open descriptors. The default is 256.
    pub fn max_descriptors(mut self, count: usize) -> Self {
        self.max_descriptors = count;
        self
    }

    /// Limits the number of the guest's threads, the first included. The default is 256.
    pub fn max_threads(mut self, count: usize) -> Self {
        self.max_threads = count;
        self
    }

    /// Limits the number of the guest's processes, the first included. The default is 128 for a
    /// program, and 1 for a library, which so cannot start any.
    ///
    /// Children have the guest's grants, and share its deadline and its memory limit.
    pub fn max_processes(mut self, count: usize) -> Self {
        self.max_processes = Some(count);
        self
    }

    /// Sets how many CPUs the guest sees, and so how many of its threads run at once. It gets no more
    /// than the host may use, and at most 64. By default a program has all, and a library one.
    ///
    /// Callbacks still run on the calling thread. A private domain always has one CPU.
    pub fn cpus(mut self, count: usize) -> Self {
        self.cpus = Some(count);
        self
    }

    /// Acts once an image's domains have had `faults` crashes and timeouts within `period`.
    ///
    /// A rollback restores the same layout and the same canaries, so without a budget an attacker
    /// can guess at them for as long as it takes. There is none by default.
    pub fn fault_budget(mut self, faults: usize, period: Duration, then: OverBudget) -> Self {
        self.fault_budget = Some(FaultBudget { faults: faults.max(1), period, then });
        self
    }
}

/// The canonical paths of the entry that `path` names, and of the file that it leads to. Neither
/// need exist.
pub(crate) fn spellings(path: &Path) -> [PathBuf; 2] {
    let real = |path: &Path| {
        let known =
            |start: &Path| Some((start.canonicalize().ok()?, path.strip_prefix(start).ok()?));
        let found = path.ancestors().find_map(known);
        found.map_or(path.to_owned(), |(start, rest)| start.iter().chain(rest).collect())
    };
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let entry = path.parent().zip(path.file_name()).map(|(parent, name)| real(parent).join(name));
    [entry.unwrap_or_else(|| real(&path)), real(&path)]
}

/// The settings that the crate above acts on. They are no fields of [`Policy`], which users see.
#[derive(Clone, Copy)]
pub struct Settings {
    pub engine: Engine,
    pub timeout: Option<Duration>,
    pub memory: u64,
    pub stack: u64,
    pub scratch: bool,
    pub fault_budget: Option<FaultBudget>,
    pub reads_host_memory: bool,
    pub is_private: bool,
}

impl Settings {
    #[inline]
    pub fn of(policy: &Policy) -> Self {
        let Policy {
            engine,
            timeout,
            memory,
            stack,
            scratch,
            fault_budget,
            reads_host_memory,
            is_private,
            ..
        } = *policy;
        Self {
            engine,
            timeout,
            memory,
            stack,
            scratch,
            fault_budget,
            reads_host_memory,
            is_private,
        }
    }
}

/// Removes the deadline, for a caller that gives one to each call itself.
pub fn take_timeout(policy: &mut Policy) -> Option<Duration> {
    policy.timeout.take()
}

/// True if an image with this policy holds nothing of one owner's: no opened grant and no budget.
pub fn may_share_image(policy: &Policy) -> bool {
    let Policy { read, write, descriptors, fault_budget, .. } = policy;
    read.is_empty() && write.is_empty() && descriptors.is_empty() && fault_budget.is_none()
}
