//! Naming a policy's options in the words of the interface that is in use.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::Preset;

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

    /// The option that the method of `Policy` with this name sets.
    pub fn option(self, name: &str) -> String {
        match (self, name) {
            (Self::Rust, _) => format!("Policy::{name}"),
            (Self::C, _) => format!("cofferdam_policy_{name}"),
            (Self::Python, "read" | "write" | "memory" | "timeout" | "check_return_addresses") => {
                format!("{name}=")
            }
            (Self::Shell, "read" | "write" | "memory" | "timeout") => format!("--{name}"),
            (Self::Shell, "dangerously_allow_all_files_and_network") => {
                "--dangerously-allow-all".into()
            }
            (Self::Python | Self::Shell, _) => format!("{name} in a policy file"),
        }
    }

    /// The option that grants a preset, ready to paste.
    pub fn preset(self, preset: Preset) -> String {
        match self {
            Self::Rust => format!("Policy::preset(Preset::{preset:?})"),
            Self::C => format!("cofferdam_policy_preset(policy, \"{preset}\")"),
            Self::Python => format!("presets=\"{preset}\""),
            Self::Shell => format!("--preset {preset}"),
        }
    }
}
