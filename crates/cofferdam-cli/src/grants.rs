//! The options that make up a policy.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cofferdam::{Engine, Policy, Preset};
use cofferdam_options::quantity;

#[derive(Args)]
pub struct Grants {
    /// Start from a policy file: other options add to its grants and replace its limits
    #[arg(long, value_name = "FILE")]
    pub policy: Vec<PathBuf>,

    /// How it is confined [default: auto]
    #[arg(long, value_name = "E", value_parser = engine())]
    pub engine: Option<Engine>,

    /// Let it read a file, or a directory and all below it
    #[arg(long, value_name = "PATH")]
    pub read: Vec<PathBuf>,

    /// Let it also create, change and remove files there
    #[arg(long, value_name = "PATH")]
    pub write: Vec<PathBuf>,

    /// Have a path read as missing, with no error. The most specific path wins
    #[arg(long, value_name = "PATH")]
    pub hide: Vec<PathBuf>,

    /// Let it read a usual set of files
    #[arg(long, value_name = "NAME", value_parser = preset(), value_delimiter = ',')]
    pub preset: Vec<Preset>,

    /// Give it an empty /tmp of its own, which is removed afterwards
    #[arg(long, alias = "scratch-directory")]
    pub scratch: bool,

    /// Set a variable, or pass on the value that it has here
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// End it after this much wall time, such as 2s or 500ms
    #[arg(long, value_name = "TIME", value_parser = quantity::time, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,

    /// Limit its writable memory to this much, such as 256M
    #[arg(long, value_name = "SIZE", value_parser = quantity::size, allow_hyphen_values = true)]
    pub memory: Option<u64>,

    /// Let it use every file and the network: this contains crashes, not attackers
    #[arg(long)]
    pub dangerously_allow_all: bool,
}

pub fn engine() -> impl TypedValueParser<Value = Engine> {
    let names = Engine::ALL.iter().map(|engine| engine.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Engine>())
}

fn preset() -> impl TypedValueParser<Value = Preset> {
    let names = Preset::ALL.iter().map(|preset| preset.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Preset>())
}

impl Grants {
    /// `defaults` sets what neither a file nor an option does.
    pub fn policy(&self, defaults: impl FnOnce(Policy) -> Policy) -> cofferdam::Result<Policy> {
        let mut policy = defaults(match self.dangerously_allow_all {
            true => Policy::dangerously_allow_all_files_and_network(),
            false => Policy::new(),
        });
        policy = self.policy.iter().try_fold(policy, Policy::with_file)?;
        policy = self.engine.into_iter().fold(policy, Policy::engine);
        policy = self.read.iter().fold(policy, Policy::read);
        policy = self.write.iter().fold(policy, Policy::write);
        policy = self.hide.iter().fold(policy, Policy::hide);
        policy = self.preset.iter().copied().fold(policy, Policy::preset);
        if self.scratch {
            policy = policy.scratch_directory();
        }
        policy = self.timeout.into_iter().fold(policy, Policy::timeout);
        policy = self.memory.into_iter().fold(policy, Policy::memory);
        for (name, value) in self.variables() {
            if let Some(value) = value.map(Into::into).or_else(|| std::env::var_os(name)) {
                policy = policy.env(name, value);
            }
        }
        Ok(policy)
    }

    /// Each name, with its value unless that is to be passed on.
    pub fn variables(&self) -> impl Iterator<Item = (&OsStr, Option<&OsStr>)> {
        self.env.iter().map(|argument| {
            let mut parts = argument.as_bytes().splitn(2, |&it| it == b'=').map(OsStr::from_bytes);
            (parts.next().unwrap_or_default(), parts.next())
        })
    }
}
