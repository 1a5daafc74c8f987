//! A policy's granted paths, held open, and the search for the one that covers a given path.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::beneath::{self, relative};
use super::distribution::Distribution;
use crate::monitor::Role;
use crate::policy::spellings;
use crate::{Error, ErrorKind, Policy, Result};

/// Where the guest sees its scratch directory.
pub const SCRATCH: &str = "/tmp";

/// Where POSIX keeps shared memory and semaphores. A program's need no grant while it runs.
pub const SHARED_MEMORY: &str = "/dev/shm";

/// What the guest may do at a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// The policy hides the path, so it reads as missing.
    Hidden,
    /// The path reads as missing, but the host is told if it exists.
    Ungranted,
    /// The path lies on the way to a grant: it may be walked and examined, but not opened.
    Passage,
    /// The path is the distribution's. A directory shows only those entries that can be reached.
    Public,
    Read,
    Write,
    Scratch,
}

impl Reach {
    pub fn is_visible(self) -> bool {
        self >= Self::Passage
    }

    pub fn allows_reading(self) -> bool {
        self >= Self::Public
    }

    pub fn allows_writing(self) -> bool {
        self >= Self::Write
    }
}

#[derive(Clone)]
struct Grant {
    path: PathBuf,
    reach: Reach,
    /// The granted directory, or the one that holds the granted file.
    directory: Arc<Descriptor>,
    single_file: bool,
}

/// How to get to a path: the kernel resolves `rest` beneath `base`.
pub struct Route<'a> {
    pub reach: Reach,
    pub base: Arc<Descriptor>,
    /// Empty for `base` itself.
    pub rest: &'a Path,
    pub single_file: bool,
}

/// Where scratch directories are made.
#[derive(Clone)]
pub struct ScratchParent {
    pub directory: Arc<Descriptor>,
    /// The policy asked for an empty `/tmp`. Otherwise scratch is only for a program's new files.
    pub replaces_tmp: bool,
}

#[derive(Clone)]
pub struct Grants {
    /// In the order of preference: writable first, then outermost first.
    grants: Vec<Grant>,
    hidden: Vec<PathBuf>,
    /// The spellings of the cache on disk, which are among `hidden`.
    cache: Vec<PathBuf>,
    /// These directories and their ancestors are passages.
    passages: Vec<PathBuf>,
    /// Passages that only an admitted file has made. The guest would look there for that file's
    /// siblings, so listing one is a missing grant.
    withheld: Vec<PathBuf>,
    /// The host's root as it was at first, so that links still lead to grants after a `chroot`.
    pub host_root: Arc<Descriptor>,
    pub first_directory: Arc<Path>,
    pub scratch_parent: Option<ScratchParent>,
    pub role: Role,
    pub program: Option<PathBuf>,
    pub network: bool,
    is_private: bool,
    pub recorder: Option<crate::Recorder>,
}

impl Grants {
    pub fn open(policy: &Policy, role: Role, program: Option<&Path>) -> Result<Self> {
        let host_root = open_host_root()?;
        let mut grants = Vec::new();
        let mut passages = vec!["/dev".into(), "/sys/devices/system".into()];

        let readable = policy.read.iter().map(|path| (path, Reach::Read));
        for (path, reach) in readable.chain(policy.write.iter().map(|path| (path, Reach::Write))) {
            grants.push(Grant::open(&host_root, path, reach).map_err(|cause| {
                let verb = if reach == Reach::Read { "reading" } else { "writing" };
                Error::new(
                    ErrorKind::InvalidInput,
                    format!("cannot grant {verb} {path:?}: {cause}"),
                )
            })?);
            // If the path is a link, the guest will probably come by way of it.
            passages.extend(path.parent().and_then(|parent| parent.canonicalize().ok()));
        }
        for path in policy.presets.iter().flat_map(|preset| preset.paths()).filter(|it| it.exists())
        {
            let grant = Grant::open(&host_root, &path, Reach::Read);
            grants.push(grant.map_err(|cause| Error::system(&format!("open {path:?}"), cause))?);
        }
        // A program that was deleted since it was opened can still run.
        let own_file = program.and_then(|path| Grant::open(&host_root, path, Reach::Read).ok());
        grants.extend(own_file.filter(|grant| grant.single_file));

        let mut hidden: Vec<_> = policy.hide.iter().flat_map(|path| spellings(path)).collect();
        if let Some(path) =
            hidden.iter().find(|path| !path.is_absolute() || path.iter().any(|it| it == ".."))
        {
            let message =
                format!("cannot hide {path:?}: name a path with no `..` after a missing part");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // A guest that could write the cache would choose the code of other guests.
        let cache = if grants.is_empty() { Vec::new() } else { crate::disk::known_paths() };
        grants.retain(|grant| !cache.iter().any(|cache| grant.path.starts_with(cache)));
        hidden.extend(cache.iter().cloned());
        hidden.sort();
        hidden.dedup();
        grants.retain(|grant| !hidden.contains(&grant.path));
        passages.extend(grants.iter().filter_map(|grant| Some(grant.path.parent()?.to_owned())));
        grants.sort_by_key(|grant| (grant.reach != Reach::Write, grant.path.as_os_str().len()));

        let mut grants = Self {
            grants,
            hidden,
            cache,
            is_private: policy.is_private,
            passages,
            withheld: Vec::new(),
            host_root,
            first_directory: std::env::current_dir().unwrap_or_else(|_| "/".into()).into(),
            scratch_parent: None,
            role,
            program: program.map(Path::to_owned),
            network: policy.network,
            recorder: policy.recorder.clone(),
        };
        let tmp = Path::new(SCRATCH);
        if policy.scratch {
            grants.scratch_parent = Some(grants.open_scratch_parent(true)?);
        } else if role != Role::Library
            && !tmp.is_symlink()
            && grants.granted(tmp).is_none()
            && !grants.hides(tmp)
        {
            grants.scratch_parent = grants.open_scratch_parent(false).ok();
            grants.passages.push(tmp.into());
        }
        if grants.has_own_shared_memory() {
            grants.passages.push(SHARED_MEMORY.into());
        }
        Ok(grants)
    }

    /// Adds a grant to read one file, or makes a directory a passage. Returns false, and adds
    /// nothing, if the path is hidden or missing.
    pub fn admit(&mut self, path: &Path) -> io::Result<bool> {
        let [entry, real] = spellings(path);
        let is_granted = self.granted(&real).is_some();
        if !real.exists() || (!is_granted && (self.hides(&entry) || self.hides(&real))) {
            return Ok(false);
        }
        let directory = real.parent().filter(|_| !real.is_dir()).unwrap_or(&real);
        if !is_granted && directory != real {
            // Files in one directory share its descriptor.
            let is_sibling = |it: &&Grant| it.single_file && it.path.parent() == Some(directory);
            let directory = match self.grants.iter().find(is_sibling) {
                Some(sibling) => Arc::clone(&sibling.directory),
                None => open_directory(&self.host_root, directory)?,
            };
            let (path, reach) = (real.clone(), Reach::Read);
            self.grants.push(Grant { path, reach, directory, single_file: true });
        }
        for passage in entry.parent().into_iter().chain([directory]) {
            if !self.passages.iter().any(|known| known.starts_with(passage)) {
                self.passages.push(passage.into());
                self.withheld.extend((directory != real).then(|| passage.into()));
            }
        }
        Ok(true)
    }

    pub fn withholds_listing(&self, directory: &Path) -> bool {
        self.withheld.iter().any(|withheld| withheld == directory)
    }

    pub fn distribution(&self) -> Distribution<'_> {
        Distribution { root: &self.host_root, uses_disk: !self.is_private }
    }

    /// The route to a canonical path through a grant. An empty `/tmp` hides the grants above it.
    pub fn granted<'a>(&self, path: &'a Path) -> Option<Route<'a>> {
        let replaced = Some(Path::new(SCRATCH)).filter(|_| self.replaces_tmp());
        let covers = self.hidden.iter().map(PathBuf::as_path).chain(replaced);
        let cover = covers.filter(|it| path.starts_with(it)).map(|it| it.as_os_str().len()).max();
        let mut grants = self.grants.iter().filter(|it| Some(it.path.as_os_str().len()) > cover);
        grants.find_map(|grant| grant.route(path))
    }

    /// The route to a canonical path that no grant covers.
    pub fn ungranted<'a>(&self, path: &'a Path, working_directory: &Path) -> Route<'a> {
        let reach = match () {
            _ if self.is_passage(path, working_directory) => Reach::Passage,
            _ if self.hides(path) => Reach::Hidden,
            _ => Reach::Ungranted,
        };
        let rest = path.strip_prefix("/").unwrap_or(path);
        Route { reach, base: Arc::clone(&self.host_root), rest, single_file: false }
    }

    pub fn is_passage(&self, path: &Path, working_directory: &Path) -> bool {
        working_directory.starts_with(path)
            || self.passages.iter().any(|passage| passage.starts_with(path))
    }

    pub fn has_own_shared_memory(&self) -> bool {
        self.role != Role::Library
            && self.scratch_parent.is_some()
            && !self.hides(SHARED_MEMORY.as_ref())
    }

    pub fn replaces_tmp(&self) -> bool {
        self.scratch_parent.as_ref().is_some_and(|parent| parent.replaces_tmp)
    }

    /// True if the path is hidden, unless a grant below the hidden one covers it.
    pub fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// True if a link at this path would decide where the cache on disk is.
    pub fn leads_to_cache(&self, path: &Path) -> bool {
        self.cache.iter().any(|cache| cache.starts_with(path))
    }

    pub fn hidden_within(&self, directory: &Path) -> impl Iterator<Item = &PathBuf> {
        self.hidden
            .iter()
            .filter(move |hidden| hidden.starts_with(directory) && *hidden != directory)
    }

    /// True if a grant names this very file, and not just a directory above it.
    pub fn names_file(&self, path: &Path, reach: Reach) -> bool {
        self.grants.iter().any(|grant| grant.path == path && grant.reach >= reach)
    }

    pub fn writable_directories(&self) -> impl Iterator<Item = &Arc<Descriptor>> {
        self.grants.iter().filter(|grant| grant.reach == Reach::Write).map(|grant| &grant.directory)
    }

    fn open_scratch_parent(&self, replaces_tmp: bool) -> Result<ScratchParent> {
        let path = std::env::temp_dir();
        let directory = path.canonicalize().and_then(|path| open_directory(&self.host_root, &path));
        directory.map(|directory| ScratchParent { directory, replaces_tmp }).map_err(|cause| {
            Error::system(&format!("keep scratch directories in {path:?} (set TMPDIR)"), cause)
        })
    }
}

impl Grant {
    fn open(host_root: &OwnedFd, path: &Path, reach: Reach) -> io::Result<Self> {
        let absolute = std::path::absolute(path)?;
        let path = match (absolute.canonicalize(), absolute.parent(), absolute.file_name()) {
            (Err(cause), Some(parent), Some(name))
                if reach == Reach::Write
                    && cause.kind() == io::ErrorKind::NotFound
                    && !absolute.as_os_str().as_encoded_bytes().ends_with(b"/") =>
            {
                parent.canonicalize()?.join(name)
            }
            (path, ..) => path?,
        };
        let single_file = !path.is_dir();
        let directory = path.parent().filter(|_| single_file).unwrap_or(&path);
        let directory = open_directory(host_root, directory)?;
        Ok(Self { path, reach, directory, single_file })
    }

    fn route<'a>(&self, path: &'a Path) -> Option<Route<'a>> {
        let rest = match self.single_file {
            true => Path::new(path.file_name().filter(|_| path == self.path)?),
            false => path.strip_prefix(&self.path).ok()?,
        };
        let base = Arc::clone(&self.directory);
        Some(Route { reach: self.reach, base, rest, single_file: self.single_file })
    }
}

fn open_directory(host_root: &OwnedFd, canonical: &Path) -> io::Result<Arc<Descriptor>> {
    match beneath::directory(host_root, &relative(canonical)) {
        Err(beneath::ON_PROCFS) => Err(io::Error::other("procfs would show the host's own memory")),
        result => Ok(hold(result?, canonical)?),
    }
}

fn open_host_root() -> Result<Arc<Descriptor>> {
    let root = open_by_path("/".as_ref()).and_then(|root| hold(root, "/".as_ref()));
    root.map_err(|cause| Error::system("open the root directory", cause))
}

/// Keeps a directory open. If the host closes the handle, the directory is reopened by its path.
fn hold(directory: OwnedFd, path: &Path) -> Result<Arc<Descriptor>, Errno> {
    let identity = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|it| beneath::identity(&it));
    let (wanted, path) = (identity(&directory)?, path.to_owned());
    let reopen = move || {
        open_by_path(&path).ok().filter(|found| identity(found) == Ok(wanted)).ok_or(Errno::BADF)
    };
    Ok(Arc::new(Descriptor::lasting(directory, reopen)))
}

fn open_by_path(path: &Path) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}
