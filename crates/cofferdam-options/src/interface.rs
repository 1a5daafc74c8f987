//! Naming a policy's options in the words of the interface that is in use.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::{Preset, Spec};

/// The way in which the user writes a policy. Each binding has its own copy of this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Interface {
    Rust,
    C,
    Python,
    Shell,
}

static CURRENT: AtomicU8 = AtomicU8::new(Interface::Rust as u8);

impl Interface {
    /// Has all later messages use this interface's words.
    pub fn adopt(self) {
        CURRENT.store(self as u8, Relaxed);
    }

    /// The interface that was adopted last, or else Rust.
    pub fn current() -> Self {
        [Self::Rust, Self::C, Self::Python, Self::Shell][usize::from(CURRENT.load(Relaxed))]
    }

    /// The option with this name in the table, as this interface spells it.
    pub fn option(self, name: &str) -> String {
        let spec = Spec::named(name);
        let method = spec.and_then(|spec| spec.method).unwrap_or(name);
        match (self, spec) {
            (Self::Rust, _) => format!("Policy::{method}"),
            (Self::C, _) => format!("cofferdam_policy_{method}"),
            (Self::Python, Some(Spec { in_python: true, .. })) => format!("{name}="),
            (Self::Shell, Some(Spec { flag: Some(flag), .. })) => format!("--{flag}"),
            (Self::Python | Self::Shell, _) => format!("{name} in a policy file"),
        }
    }

    /// The option with a value, ready to paste. `value` is already quoted for this interface.
    pub fn setting(self, name: &str, value: &str) -> String {
        let option = self.option(name);
        match self {
            Self::Rust => format!("{option}({value})"),
            Self::C => format!("{option}(policy, {value})"),
            Self::Python => format!("{option}{value}"),
            Self::Shell => format!("{option} {value}"),
        }
    }

    /// The option that grants a preset, ready to paste.
    pub fn preset(self, preset: Preset) -> String {
        let value = match self {
            Self::Rust => format!("Preset::{preset:?}"),
            Self::C | Self::Python => format!("\"{preset}\""),
            Self::Shell => preset.to_string(),
        };
        self.setting("presets", &value)
    }
}
