//! Finding out which grants a guest uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::fork::Mutex;

/// Each grant is tried in turn and holds a directory open, so a longer list is made coarser.
const MAX_PATHS: usize = 200;

/// Notes what guests use, so that a trusted run under a wide policy can yield a narrow one.
///
/// ```
/// use cofferdam::{Policy, Program, Recorder};
///
/// let recorder = Recorder::new();
/// let policy = Policy::new().read("/etc").recorded_by(&recorder);
/// Program::new("cat").args(["/etc/passwd"]).run(&policy)?;
/// assert_eq!(recorder.needs().read, ["/etc/passwd"].map(std::path::PathBuf::from));
/// # Ok::<(), cofferdam::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<Uses>>);

#[derive(Clone, Debug, Default)]
struct Uses {
    paths: BTreeSet<(Use, PathBuf)>,
    network: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    /// A directory or a link was examined, which needs no grant if it is on the way to one.
    Look,
    Read,
    Write,
    /// A program made an entry in `/tmp`, which needs a grant only if it is left there.
    Temporary,
}

/// The grants under which a [`Recorder`]'s guests would do the same again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// Files, and directories that were listed or examined. None is inside another.
    pub read: Vec<PathBuf>,
    /// Files, and directories in which something was renamed, removed or linked, or a directory made.
    pub write: Vec<PathBuf>,
    /// True if a socket was opened.
    pub network: bool,
}

impl Recorder {
    /// A recorder that has noted nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// What has been needed so far, of the paths that still exist.
    ///
    /// Where a list would have over 200 paths, directories stand in for those below them.
    pub fn needs(&self) -> Needs {
        let uses = self.0.lock().clone();
        let paths = |wanted| {
            let paths = uses.paths.iter().filter(move |(how, _)| *how == wanted);
            paths.filter_map(|(_, path)| path.canonicalize().ok())
        };
        let left_behind = paths(Use::Temporary).filter_map(|path| Some(path.parent()?.to_owned()));
        let write = coarsen(paths(Use::Write).chain(left_behind).collect());
        let mut read: BTreeSet<_> = paths(Use::Read).collect();

        let always: Vec<_> = std::env::current_dir().into_iter().chain(["/dev".into()]).collect();
        let marks = read.iter().chain(&write).chain(&always).cloned().chain(paths(Use::Look));
        let marks: Vec<_> = marks.collect();
        let passages: BTreeSet<_> =
            marks.iter().flat_map(|mark| mark.ancestors().skip(1)).collect();
        read.extend(
            paths(Use::Look).filter(|it| !passages.contains(&**it) && !always.contains(it)),
        );
        read.retain(|path| !write.iter().any(|outer| path.starts_with(outer)));
        Needs { read: coarsen(read), write, network: uses.network }
    }

    pub(crate) fn note(&self, how: Use, path: &Path) {
        self.0.lock().paths.insert((how, path.into()));
    }

    pub(crate) fn note_network(&self) {
        self.0.lock().network = true;
    }
}

/// Drops each path that is inside another. Once they are sorted, those follow that other directly.
fn outermost(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(BTreeSet::from_iter(paths));
    paths.dedup_by(|path, earlier| path.starts_with(earlier));
    paths
}

/// Replaces paths with their directories until few enough are left. The most crowded directories go
/// first, so that a lone file elsewhere keeps its own grant.
fn coarsen(paths: BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut paths = outermost(paths);
    while paths.len() > MAX_PATHS {
        let mut crowds = BTreeMap::<_, usize>::new();
        for directory in paths.iter().flat_map(|path| path.ancestors().skip(1)) {
            *crowds.entry(directory).or_default() += 1;
        }
        // The root holds every path, so some directory is always crowded enough.
        let excess = paths.len() - MAX_PATHS;
        let large = crowds.into_iter().filter(|&(_, crowd)| crowd > excess.min(MAX_PATHS / 4));
        let large: Vec<_> = large.map(|(directory, _)| directory.to_owned()).collect();
        let pairs = large.iter().zip(large.iter().skip(1).map(Some).chain([None]));
        let innermost = pairs.filter(|(one, next)| !next.is_some_and(|next| next.starts_with(one)));
        paths = outermost(innermost.map(|(directory, _)| directory.clone()).chain(paths));
    }
    paths
}
