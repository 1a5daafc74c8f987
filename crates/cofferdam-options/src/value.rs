//! The types of options, and their values.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Preset, quantity};

/// The names of the engines, in the order of `Engine`'s variants.
pub const ENGINES: [&str; 4] = ["auto", "translate", "keys", "process"];

/// The type of an option. The plural ones are lists, to which each value is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Off, until it is set.
    Flag,
    /// One of [`ENGINES`].
    Engine,
    /// Names of [`Preset`]s.
    Presets,
    /// Paths.
    Paths,
    /// The path of one directory.
    Directory,
    /// Environment variables, with their values.
    Variables,
    /// Environment variables, whose values are the host's.
    VariableNames,
    /// A number of bytes.
    Size,
    /// A duration.
    Time,
    /// A whole number, 1 or more.
    Count,
    /// A fault budget, whose three parts each interface takes in its own way.
    Budget,
    /// An object of the host's, which has no form as text.
    Object,
}

/// A value of an option, or one item of a list.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
#[allow(missing_docs, reason = "most are named after their `Kind`")]
pub enum Value {
    /// A flag that is set.
    On,
    /// An engine or a preset, spelled as in [`Kind::choices`].
    Name(&'static str),
    Path(PathBuf),
    /// A variable's name and value. With no value, the host's is passed on, if it has one.
    Variable(OsString, Option<OsString>),
    Size(u64),
    Time(Duration),
    Count(usize),
}

impl Kind {
    /// True if a value is added to the earlier ones, and false if it replaces them.
    pub fn is_list(self) -> bool {
        matches!(self, Self::Presets | Self::Paths | Self::Variables | Self::VariableNames)
    }

    /// The names that an engine or a preset can have. Other kinds have none.
    pub fn choices(self) -> Vec<&'static str> {
        match self {
            Self::Engine => ENGINES.into(),
            Self::Presets => Preset::ALL.iter().map(|preset| preset.name()).collect(),
            _ => Vec::new(),
        }
    }

    /// Reads one value. An error says how to mend the text, and the caller adds which option it was.
    pub fn parse(self, text: impl AsRef<OsStr>) -> Result<Value, String> {
        let (raw, text) = (text.as_ref(), text.as_ref().to_string_lossy());
        match self {
            Self::Engine | Self::Presets => {
                let choices = self.choices();
                choose(&text, &choices).map(|index| Value::Name(choices[index]))
            }
            Self::Directory if raw.is_empty() => Err("name a directory, such as \".\"".into()),
            Self::Paths | Self::Directory => Ok(Value::Path(raw.into())),
            Self::Variables => {
                let mut parts = raw.as_bytes().splitn(2, |&it| it == b'=').map(OsStr::from_bytes);
                let name = parts.next().unwrap_or_default();
                Ok(Value::Variable(name.into(), parts.next().map(Into::into)))
            }
            Self::VariableNames => Ok(Value::Variable(raw.into(), None)),
            Self::Size => quantity::size(&text).map(Value::Size),
            Self::Time => quantity::time(&text).map(Value::Time),
            Self::Count => quantity::count(&text).map(Value::Count),
            Self::Flag | Self::Budget | Self::Object => Err("it cannot be set from text".into()),
        }
    }
}

/// The index of `name` among `names`, ignoring case and the space around it.
pub fn choose(name: &str, names: &[&str]) -> Result<usize, String> {
    let found = names.iter().position(|other| other.eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| format!("{name:?} is not one of {}", names.join(", ")))
}
