//! Getting and setting a policy's options by their rows in the option table.

use cofferdam_options::{Key, Value};

use super::{Policy, nesting};

/// What a binding needs of a [`Policy`], beyond its own methods.
pub trait PolicyExt: Sized {
    /// Sets an option, or adds to one that is a list. Fails if the value is of another kind.
    fn set(self, key: Key, value: Value) -> Result<Self, String>;

    /// The engine, a flag that is on, or a limit that is set. `None` for any other option.
    fn get(&self, key: Key) -> Option<Value>;

    /// The limit on memory in bytes, or `u64::MAX` if there is none.
    fn memory_limit(&self) -> u64;

    /// Checks that a guest under `outer` gains nothing from a domain under this policy. The error
    /// says what that guest lacks.
    fn check_within(&self, outer: &Self) -> Result<(), String>;

    /// Gives a policy that a guest has written the limits and precautions of the guest's own,
    /// `outer`, and then checks it. The error tells the guest nothing about paths that it cannot see.
    fn within(self, outer: &Self) -> Result<Self, String>;

    /// True if the policy has limits at most.
    fn grants_nothing(&self) -> bool;
}

impl PolicyExt for Policy {
    fn set(self, key: Key, value: Value) -> Result<Self, String> {
        use Value::{Count, Name, On, Path, Size, Time, Variable};
        Ok(match (key, value) {
            (Key::Engine, Name(name)) => self.engine(name.parse().map_err(|it| format!("{it}"))?),
            (Key::Read, Path(path)) => self.read(path),
            (Key::Write, Path(path)) => self.write(path),
            (Key::Hide, Path(path)) => self.hide(path),
            (Key::Presets, Name(name)) => self.preset(name.parse()?),
            (Key::DiscardOutput, On) => self.discard_output(),
            (Key::ScratchDirectory, On) => self.scratch_directory(),
            (Key::AllowAll, On) => self.and_all_files_and_network(),
            (Key::Env | Key::PassEnv, Variable(name, value)) => {
                match value.or_else(|| std::env::var_os(&name)) {
                    Some(value) => self.env(name, value),
                    None => self,
                }
            }
            (Key::Timeout, Time(timeout)) => self.timeout(timeout),
            (Key::Memory, Size(bytes)) => self.memory(bytes),
            (Key::Stack, Size(bytes)) => self.stack(bytes),
            (Key::MaxMappings, Count(count)) => self.max_mappings(count),
            (Key::MaxDescriptors, Count(count)) => self.max_descriptors(count),
            (Key::MaxThreads, Count(count)) => self.max_threads(count),
            (Key::MaxProcesses, Count(count)) => self.max_processes(count),
            (Key::Cpus, Count(count)) => self.cpus(count),
            (Key::Private, On) => self.private(),
            (Key::AllowSwap, On) => self.allow_swap(),
            (Key::CheckReturnAddresses, On) => self.check_return_addresses(),
            (Key::ExecuteOnlyCode, On) => self.execute_only_code(),
            (Key::StrictInspection, On) => self.strict_inspection(),
            (Key::ReadHostMemory, On) => self.dangerously_allow_reading_host_memory(),
            (Key::CoreDirectory, Path(path)) => self.core_directory(path),
            (key, value) => return Err(format!("{key:?} cannot be set to {value:?}")),
        })
    }

    fn get(&self, key: Key) -> Option<Value> {
        let flag = |is_on: bool| is_on.then_some(Value::On);
        match key {
            Key::Engine => Some(Value::Name(self.engine.name())),
            Key::DiscardOutput => flag(self.discards_output),
            Key::ScratchDirectory => flag(self.scratch),
            Key::AllowAll => flag(self.network),
            Key::Timeout => self.timeout.map(Value::Time),
            Key::Memory => (self.memory != u64::MAX).then_some(Value::Size(self.memory)),
            Key::Stack => Some(Value::Size(self.stack)),
            Key::MaxMappings => Some(Value::Count(self.max_mappings)),
            Key::MaxDescriptors => Some(Value::Count(self.max_descriptors)),
            Key::MaxThreads => Some(Value::Count(self.max_threads)),
            Key::MaxProcesses => self.max_processes.map(Value::Count),
            Key::Cpus => self.cpus.map(Value::Count),
            Key::Private => flag(self.is_private),
            Key::AllowSwap => flag(self.allows_swap),
            Key::CheckReturnAddresses => flag(self.checks_returns),
            Key::ExecuteOnlyCode => flag(self.hides_code),
            Key::StrictInspection => flag(self.strict_inspection),
            Key::ReadHostMemory => flag(self.reads_host_memory),
            Key::Read | Key::Write | Key::Hide | Key::Presets | Key::Env | Key::PassEnv => None,
            Key::Descriptor | Key::FaultBudget | Key::CoreDirectory | Key::RecordedBy => None,
        }
    }

    #[inline]
    fn memory_limit(&self) -> u64 {
        self.memory
    }

    fn check_within(&self, outer: &Self) -> Result<(), String> {
        nesting::check(self, outer)
    }

    fn within(self, outer: &Self) -> Result<Self, String> {
        nesting::narrow(self, outer)
    }

    fn grants_nothing(&self) -> bool {
        self.clone().within(&Self::new().engine(self.engine)).is_ok()
    }
}
