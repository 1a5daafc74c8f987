//! Where the environment puts the cache.

use std::path::{Component, Path, PathBuf};

use cofferdam_os::host::environment::trusted_variable;

const DEFAULT_LIMIT: u64 = 256 << 20;
const MAX_LINKS: usize = 40;

pub(super) fn chosen() -> Option<PathBuf> {
    match trusted_variable("COFFERDAM_CACHE").filter(|value| !value.is_empty()) {
        // A relative path would mean another directory after each `chdir`, so it counts as `off`.
        Some(value) => Some(PathBuf::from(value)).filter(|path| path.is_absolute()),
        None => defaults().next(),
    }
}

pub(super) fn limit() -> u64 {
    let given = trusted_variable("COFFERDAM_CACHE_SIZE");
    given
        .and_then(|it| cofferdam_options::quantity::size(it.to_str()?).ok())
        .unwrap_or(DEFAULT_LIMIT)
}

fn defaults() -> impl Iterator<Item = PathBuf> {
    let under = |(variable, rest)| {
        let start = PathBuf::from(trusted_variable(variable)?);
        start.is_absolute().then(|| start.join(rest))
    };
    [("XDG_CACHE_HOME", "cofferdam"), ("HOME", ".cache/cofferdam")].into_iter().filter_map(under)
}

/// The paths that no guest may reach: the cache, and where other processes keep theirs by default.
/// A path with links in it is spelled once at each link, and once with none.
pub(crate) fn known_paths() -> Vec<PathBuf> {
    let mut directories: Vec<_> = chosen().into_iter().chain(defaults()).collect();
    directories.dedup();
    let mut spellings = Vec::new();
    for directory in directories {
        let mut next = Some(directory);
        for _ in 0..MAX_LINKS {
            let Some(path) = next else { break };
            let spelling;
            (spelling, next) = through_first_link(&path);
            spellings.push(spelling);
        }
    }
    spellings
}

/// An absolute path with no `..` before its first link, and the path that this link turns it into.
fn through_first_link(path: &Path) -> (PathBuf, Option<PathBuf>) {
    let (mut start, mut names) = (PathBuf::new(), path.components());
    while let Some(name) = names.next() {
        if name == Component::ParentDir {
            start.pop();
            continue;
        }
        start.push(name);
        if let Ok(target) = start.read_link() {
            let joined = |start: &Path| start.components().chain(names.clone()).collect();
            return (joined(&start), Some(joined(&start.with_file_name(target))));
        }
    }
    (start, None)
}
