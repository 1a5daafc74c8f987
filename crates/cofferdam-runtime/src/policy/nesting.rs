//! The one rule for nesting: a domain that a guest can make or call has no more than that guest.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cofferdam_options::{Key, Nesting, Spec, TABLE};

use super::{Engine, Policy, PolicyExt};

/// How many more hidden paths a guest may have the host keep.
const MAX_HIDDEN: usize = 256;

/// Fails if a guest under `outer` would gain anything from a domain under `inner`.
pub(super) fn check(inner: &Policy, outer: &Policy) -> Result<(), String> {
    check_options(inner, outer)?;
    if let Some(path) = inner.read.iter().find(|path| !outer.reaches(path, &outer.read)) {
        return Err(format!("it may not read {path:?}"));
    }
    if let Some(path) = inner.write.iter().find(|path| !outer.reaches(path, &[])) {
        return Err(format!("it may not write {path:?}"));
    }
    let is_hidden = outer.hide.iter().all(|path| inner.hides_all_of(path));
    require(is_hidden, "some of those files are hidden from it")
}

/// The part of [`check`] that looks at no path.
fn check_options(inner: &Policy, outer: &Policy) -> Result<(), String> {
    TABLE.iter().try_for_each(|&Spec { key, nesting, .. }| match nesting {
        Nesting::Grant(lack) => require(inner.get(key).is_none() || outer.get(key).is_some(), lack),
        Nesting::Limit(lack) => require(!has_higher_limit(inner, outer, key), lack),
        Nesting::SharedLimit | Nesting::Precaution => Ok(()),
        Nesting::Custom => check_custom(inner, outer, key),
    })
}

fn check_custom(inner: &Policy, outer: &Policy, key: Key) -> Result<(), String> {
    match key {
        Key::Engine => {
            let is_allowed = match inner.engine {
                engine if engine == outer.engine => true,
                Engine::Auto => true,
                Engine::Translate => outer.engine == Engine::Auto,
                Engine::Process => inner.is_private && outer.engine != Engine::Keys,
                Engine::Keys => false,
            };
            require(is_allowed, "it runs on another engine")?;
            let is_laxer = outer.strict_inspection && !inner.strict_inspection;
            require(!(inner.engine == Engine::Keys && is_laxer), "its code is inspected strictly")
        }
        Key::Presets => {
            require(inner.presets.is_subset(&outer.presets), "it does not have that preset")
        }
        Key::Descriptor => {
            let has_file = |fd: &OwnedFd| outer.descriptors.values().any(|it| is_same_file(it, fd));
            let has_all = inner.descriptors.values().all(|fd| has_file(fd));
            require(has_all, "it does not have that descriptor")
        }
        Key::DiscardOutput => {
            let could_leak = outer.is_private && inner.is_louder_than(outer);
            require(!could_leak, "it is private, and has no output")
        }
        // Only libraries nest, and they have one process by default.
        Key::MaxProcesses => {
            let [inner, outer] = [inner, outer].map(|it| it.max_processes.unwrap_or(1));
            require(inner <= outer.max(1), "it may have fewer processes")
        }
        Key::Cpus => {
            let [inner, outer] = [inner, outer].map(|it| it.cpus.unwrap_or(1));
            require(inner <= outer.max(1), "it may use fewer CPUs")
        }
        Key::AllowSwap => {
            require(!(inner.allows_swap && outer.locks_writes()), "its memory stays out of swap")
        }
        // A variable such as `LD_PRELOAD` would have the loader read what the guest may not.
        Key::Env | Key::PassEnv => {
            let new = inner.env.iter().find(|(name, value)| outer.env.get(*name) != Some(value));
            new.map_or(Ok(()), |(name, _)| {
                Err(format!("its own environment does not have that value of {name:?}"))
            })
        }
        // `check` looks at paths once all of the options have passed.
        Key::Read | Key::Write | Key::Hide => Ok(()),
        // These give a guest nothing.
        Key::Private | Key::FaultBudget | Key::CoreDirectory | Key::RecordedBy => Ok(()),
        _ => Err(format!("{key:?} has no rule for nesting")),
    }
}

/// Gives a policy that a guest has written the limits and precautions of `outer`, and checks it.
pub(super) fn narrow(mut inner: Policy, outer: &Policy) -> Result<Policy, String> {
    if inner.hide.difference(&outer.hide).count() > MAX_HIDDEN {
        return Err(format!("it may hide only {MAX_HIDDEN} paths"));
    }
    for paths in [&mut inner.read, &mut inner.write] {
        paths.sort_unstable();
        paths.dedup();
    }
    for &Spec { key, nesting, .. } in TABLE {
        let inherits = match nesting {
            Nesting::Limit(_) | Nesting::SharedLimit => has_higher_limit(&inner, outer, key),
            Nesting::Precaution => inner.get(key).is_none(),
            Nesting::Grant(_) | Nesting::Custom => false,
        };
        if let Some(value) = outer.get(key).filter(|_| inherits) {
            inner = inner.set(key, value)?;
        }
    }
    inner.hide.extend(outer.hide.iter().cloned());
    inner.discards_output |= inner.is_louder_than(outer);
    inner.allows_swap &= !outer.locks_writes();
    inner.fault_budget = inner.fault_budget.or(outer.fault_budget);
    inner.recorder.clone_from(&outer.recorder);
    inner.core_directory.clone_from(&outer.core_directory);

    check_options(&inner, outer)?;
    // These come before `check` looks at the paths, which could tell the guest what exists.
    inner.read.iter().try_for_each(|path| outer.can_pass_on(path, &outer.read))?;
    inner.write.iter().try_for_each(|path| outer.can_pass_on(path, &[]))?;
    check(&inner, outer)?;
    // A guest must not get itself the keys engine, which promises less, by asking for privacy.
    let needs_a_process = inner.is_private && !outer.is_private && outer.engine != Engine::Keys;
    inner.engine = if needs_a_process { Engine::Process } else { outer.engine };
    Ok(inner)
}

fn require(holds: bool, lack: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(lack.into()) }
}

/// A limit that is not set is higher than any that is.
fn has_higher_limit(inner: &Policy, outer: &Policy, key: Key) -> bool {
    outer.get(key).is_some_and(|limit| inner.get(key).is_none_or(|own| own > limit))
}

impl Policy {
    /// True if a guest under this policy can write to a standard stream of the host's that `outer`
    /// cannot.
    fn is_louder_than(&self, outer: &Self) -> bool {
        let reaches_host = |it: &Self, number| {
            !(it.discards_output || it.is_private || it.descriptors.contains_key(number))
        };
        [1, 2].iter().any(|number| reaches_host(self, number) && !reaches_host(outer, number))
    }

    /// True if `path` is under `readable` or a grant to write, and no closer `hide` takes it back.
    fn reaches(&self, path: &Path, readable: &[PathBuf]) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut grants = readable.iter().chain(&self.write).filter_map(|it| it.canonicalize().ok());
        grants.any(|grant| path.starts_with(&grant) && !self.hides_between(&grant, &path))
    }

    /// True if no grant above `path` gives any of it. A grant below it is for `reaches` to judge.
    fn hides_all_of(&self, path: &Path) -> bool {
        let grants = self.read.iter().chain(&self.write).filter_map(|it| it.canonicalize().ok());
        let mut grants = grants.chain(self.presets.iter().flat_map(|preset| preset.paths()));
        // The distribution's files are no secret.
        grants.all(|grant| !path.starts_with(&grant) || self.hides_between(&grant, path))
    }

    fn hides_between(&self, grant: &Path, path: &Path) -> bool {
        self.hide.iter().any(|hidden| hidden.starts_with(grant) && path.starts_with(hidden))
    }

    /// Checks a path that a guest grants its child. The child's grants are opened anew, so the path
    /// must be one that no guest could have redirected.
    fn can_pass_on(&self, path: &Path, readable: &[PathBuf]) -> Result<(), String> {
        if !readable.iter().chain(&self.write).any(|granted| granted == path) {
            return Err(format!("{path:?} is not itself one of its grants for that"));
        }
        let could_replace = |written: &PathBuf| {
            written.canonicalize().is_ok_and(|written| {
                path.starts_with(&written) && (path != written || !path.is_dir())
            })
        };
        if !path.canonicalize().is_ok_and(|real| real == path)
            || self.write.iter().any(could_replace)
        {
            return Err(format!(
                "{path:?} is relative, has a link in it, or could be replaced with one by a guest"
            ));
        }
        Ok(())
    }
}

fn is_same_file(one: &OwnedFd, other: &OwnedFd) -> bool {
    let identity = |fd: &OwnedFd| {
        let (status, flags) = (rustix::fs::fstat(fd).ok()?, rustix::fs::fcntl_getfl(fd).ok()?);
        Some((status.st_dev, status.st_ino, flags))
    };
    identity(one).is_some_and(|it| Some(it) == identity(other))
}
