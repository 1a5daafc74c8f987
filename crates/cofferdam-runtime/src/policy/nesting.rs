//! The one rule for nesting: a domain that a guest can make or call has no more than that guest.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::{Engine, Policy};

/// How many more hidden paths a guest may have the host keep.
const MAX_HIDDEN: usize = 256;

#[doc(hidden)]
impl Policy {
    /// Whether a guest under `outer` gains nothing from a domain under this policy. If it would,
    /// the error says what that guest lacks.
    pub fn check_within(&self, outer: &Self) -> Result<(), String> {
        self.check_options(outer)?;
        if let Some(path) = self.read.iter().find(|path| !outer.reaches(path, &outer.read)) {
            return Err(format!("it may not read {path:?}"));
        }
        if let Some(path) = self.write.iter().find(|path| !outer.reaches(path, &[])) {
            return Err(format!("it may not write {path:?}"));
        }
        match outer.hide.iter().all(|path| self.hides_all_of(path)) {
            true => Ok(()),
            false => Err("some of those files are hidden from it".into()),
        }
    }

    /// The part of the rule that looks at no path.
    fn check_options(&self, outer: &Self) -> Result<(), String> {
        // Every field is named, so that a new one cannot be overlooked.
        let Self {
            engine,
            presets,
            descriptors,
            scratch,
            network,
            env,
            max_mappings,
            max_descriptors,
            max_threads,
            reads_host_memory,
            strict_inspection,
            is_private,
            allows_swap,
            // `check_within` and `is_louder_than` look at these.
            read: _,
            write: _,
            hide: _,
            discards_output: _,
            // A nested call has its caller's deadline and memory limit, which counts the stack.
            timeout: _,
            memory: _,
            stack: _,
            // These watch a guest, and give it nothing.
            recorder: _,
            fault_budget: _,
            checks_returns: _,
        } = self;
        let is_engine_allowed = match engine {
            _ if *engine == outer.engine => true,
            Engine::Auto => true,
            Engine::Translate => outer.engine == Engine::Auto,
            Engine::Process => *is_private && outer.engine != Engine::Keys,
            Engine::Keys => false,
        };
        let is_laxer = *engine == Engine::Keys && outer.strict_inspection && !strict_inspection;
        let has_file = |fd: &OwnedFd| outer.descriptors.values().any(|it| is_same_file(it, fd));
        let excesses = [
            (!is_engine_allowed, "it runs on another engine"),
            (is_laxer, "its code is inspected strictly"),
            (!presets.is_subset(&outer.presets), "it does not have that preset"),
            (!descriptors.values().all(|fd| has_file(fd)), "it does not have that descriptor"),
            (outer.is_private && self.is_louder_than(outer), "it is private, and has no output"),
            (*allows_swap && outer.locks_writes(), "its memory stays out of swap"),
            (*scratch && !outer.scratch, "it has no scratch directory"),
            (*network && !outer.network, "it may not use the network"),
            (*reads_host_memory && !outer.reads_host_memory, "it may not read the host's memory"),
            (*max_mappings > outer.max_mappings, "it may have fewer mappings"),
            (*max_descriptors > outer.max_descriptors, "it may have fewer descriptors"),
            (*max_threads > outer.max_threads, "it may have fewer threads"),
        ];
        if let Some((_, why)) = excesses.into_iter().find(|&(is_excess, _)| is_excess) {
            return Err(why.into());
        }
        // A variable such as `LD_PRELOAD` would have the loader read what the guest may not.
        if let Some((name, _)) =
            env.iter().find(|(name, value)| outer.env.get(*name) != Some(value))
        {
            return Err(format!("its own environment does not have that value of {name:?}"));
        }
        Ok(())
    }

    /// A policy that a guest has written, with the limits and precautions of its own, `outer`.
    pub fn within(mut self, outer: &Self) -> Result<Self, String> {
        if self.hide.difference(&outer.hide).count() > MAX_HIDDEN {
            return Err(format!("it may hide only {MAX_HIDDEN} paths"));
        }
        for paths in [&mut self.read, &mut self.write] {
            paths.sort_unstable();
            paths.dedup();
        }
        self.hide.extend(outer.hide.iter().cloned());
        let mut narrowed = Self {
            discards_output: self.discards_output || self.is_louder_than(outer),
            recorder: outer.recorder.clone(),
            timeout: self.timeout.into_iter().chain(outer.timeout).min(),
            memory: self.memory.min(outer.memory),
            stack: self.stack.min(outer.stack),
            max_mappings: self.max_mappings.min(outer.max_mappings),
            max_descriptors: self.max_descriptors.min(outer.max_descriptors),
            max_threads: self.max_threads.min(outer.max_threads),
            fault_budget: self.fault_budget.or(outer.fault_budget),
            strict_inspection: self.strict_inspection || outer.strict_inspection,
            checks_returns: self.checks_returns || outer.checks_returns,
            allows_swap: self.allows_swap && !outer.locks_writes(),
            ..self
        };
        narrowed.check_options(outer)?;
        // These come before the rule's own look at paths, which could tell the guest what exists.
        narrowed.read.iter().try_for_each(|path| outer.can_pass_on(path, &outer.read))?;
        narrowed.write.iter().try_for_each(|path| outer.can_pass_on(path, &[]))?;
        narrowed.check_within(outer)?;
        // A guest must not get itself the keys engine, which promises less, by asking for privacy.
        let needs_a_process =
            narrowed.is_private && !outer.is_private && outer.engine != Engine::Keys;
        narrowed.engine = if needs_a_process { Engine::Process } else { outer.engine };
        Ok(narrowed)
    }

    /// Whether it can write to a standard stream of the host's that `outer` cannot.
    fn is_louder_than(&self, outer: &Self) -> bool {
        let reaches_host = |it: &Self, number| {
            !(it.discards_output || it.is_private || it.descriptors.contains_key(number))
        };
        [1, 2].iter().any(|number| reaches_host(self, number) && !reaches_host(outer, number))
    }

    /// Whether `path` is under `readable` or a grant to write, and no closer `hide` takes it back.
    fn reaches(&self, path: &Path, readable: &[PathBuf]) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut grants = readable.iter().chain(&self.write).filter_map(|it| it.canonicalize().ok());
        grants.any(|grant| path.starts_with(&grant) && !self.hides_between(&grant, &path))
    }

    /// Whether no grant above `path` gives any of it. A grant below it is for `reaches` to judge.
    fn hides_all_of(&self, path: &Path) -> bool {
        let grants = self.read.iter().chain(&self.write).filter_map(|it| it.canonicalize().ok());
        let mut grants = grants.chain(self.presets.iter().flat_map(|preset| preset.paths()));
        // The distribution's files are no secret.
        grants.all(|grant| !path.starts_with(&grant) || self.hides_between(&grant, path))
    }

    fn hides_between(&self, grant: &Path, path: &Path) -> bool {
        self.hide.iter().any(|hidden| hidden.starts_with(grant) && path.starts_with(hidden))
    }

    /// A child's grants are opened anew, so a path must be one that no guest could have redirected.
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

    /// Whether it has limits at most.
    pub fn grants_nothing(&self) -> bool {
        self.clone().within(&Self::new().engine(self.engine)).is_ok()
    }

    /// What [`memory`](Self::memory) has set.
    pub fn memory_limit(&self) -> u64 {
        self.memory
    }

    /// Adds the grants of [`dangerously_allow_all_files_and_network`](Self::dangerously_allow_all_files_and_network).
    pub fn and_all_files_and_network(self) -> Self {
        Self { network: true, ..self }.write("/")
    }
}

fn is_same_file(one: &OwnedFd, other: &OwnedFd) -> bool {
    let identity = |fd: &OwnedFd| {
        let (status, flags) = (rustix::fs::fstat(fd).ok()?, rustix::fs::fcntl_getfl(fd).ok()?);
        Some((status.st_dev, status.st_ino, flags))
    };
    identity(one).is_some_and(|it| Some(it) == identity(other))
}
