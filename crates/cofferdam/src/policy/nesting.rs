//! The policy of a domain that a guest makes, which may have no more than that guest.

use std::path::{Path, PathBuf};

use super::{Engine, Policy};

/// How many more hidden paths a guest may have the host keep.
const MAX_HIDDEN: usize = 256;

#[doc(hidden)]
impl Policy {
    /// This policy with no limit above `outer`'s, or else a grant that `outer` has not.
    pub fn within(self, outer: &Self) -> Result<Self, String> {
        // Every field is named, so that a new one cannot be overlooked.
        let Self {
            engine,
            mut read,
            mut write,
            mut hide,
            presets,
            descriptors,
            discards_output,
            scratch,
            network,
            recorder: _,
            env,
            timeout,
            memory,
            stack,
            max_mappings,
            max_descriptors,
            max_threads,
            fault_budget,
            reads_host_memory,
            strict_inspection,
            checks_returns,
            is_private,
        } = self;
        let excesses = [
            (engine != Engine::Auto && engine != outer.engine, "it runs on another engine"),
            (!presets.is_subset(&outer.presets), "it does not have that preset"),
            (hide.difference(&outer.hide).count() > MAX_HIDDEN, "it may hide only 256 paths"),
            (!descriptors.is_empty(), "descriptors are not passed on"),
            (scratch && !outer.scratch, "it has no scratch directory"),
            (network && !outer.network, "it may not use the network"),
            (reads_host_memory && !outer.reads_host_memory, "it may not read the host's memory"),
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
        for paths in [&mut read, &mut write] {
            paths.sort_unstable();
            paths.dedup();
        }
        read.iter().try_for_each(|path| outer.can_pass_on(path, &outer.read))?;
        write.iter().try_for_each(|path| outer.can_pass_on(path, &[]))?;
        hide.extend(outer.hide.iter().cloned());
        let has_own_output = [1, 2].iter().any(|number| outer.descriptors.contains_key(number));
        // A guest must not get itself the keys engine, which promises less, by asking for privacy.
        let needs_a_process = is_private && !outer.is_private && outer.engine != Engine::Keys;
        Ok(Self {
            engine: if needs_a_process { Engine::Process } else { outer.engine },
            read,
            write,
            hide,
            presets,
            descriptors,
            discards_output: discards_output
                || outer.discards_output
                || outer.is_private
                || has_own_output,
            scratch,
            network,
            recorder: outer.recorder.clone(),
            env,
            timeout: timeout.into_iter().chain(outer.timeout).min(),
            memory: memory.min(outer.memory),
            stack: stack.min(outer.stack),
            max_mappings: max_mappings.min(outer.max_mappings),
            max_descriptors: max_descriptors.min(outer.max_descriptors),
            max_threads: max_threads.min(outer.max_threads),
            fault_budget: fault_budget.or(outer.fault_budget),
            reads_host_memory,
            strict_inspection: strict_inspection || outer.strict_inspection,
            checks_returns: checks_returns || outer.checks_returns,
            is_private,
        })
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
