//! Naming a policy's options in the words of the interface that is in use.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bytemuck::Contiguous;

use super::escape::Escaped;
use crate::Preset;

/// The way in which the user writes a policy. Each binding has its own copy of this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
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
        CURRENT.store(self.into_integer(), Relaxed);
    }

    pub(crate) fn current() -> Self {
        Self::from_integer(CURRENT.load(Relaxed)).unwrap_or(Self::Rust)
    }

    /// The option that the method of `Policy` with this name sets.
    pub(crate) fn option(self, name: &str) -> String {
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

    /// `read`, `write` or `hide` with a path, ready to paste. The guest chose that path.
    pub(super) fn path_option(self, name: &str, path: &Path) -> String {
        let bytes = path.as_os_str().as_bytes();
        let literal = || {
            let parts = bytes.split_inclusive(|byte| b"\\\"".contains(byte));
            let escaped = parts.map(|part| match part {
                [rest @ .., last @ (b'\\' | b'"')] => {
                    format!("{}\\{}", Escaped(rest), *last as char)
                }
                _ => Escaped(part).to_string(),
            });
            format!("\"{}\"", escaped.collect::<String>())
        };
        match self {
            Self::Rust => format!("Policy::{name}({})", literal()),
            Self::C => format!("cofferdam_policy_{name}(policy, {})", literal()),
            Self::Python => format!("{name}={}", literal()),
            Self::Shell => format!("--{name} {}", shell_word(path)),
        }
    }

    pub(super) fn preset(self, preset: Preset) -> String {
        match self {
            Self::Rust => format!("Policy::preset(Preset::{preset:?})"),
            Self::C => format!("cofferdam_policy_preset(policy, \"{preset}\")"),
            Self::Python => format!("presets=\"{preset}\""),
            Self::Shell => format!("--preset {preset}"),
        }
    }
}

pub(super) fn shell_word(path: &Path) -> String {
    let text = Escaped::path(path).to_string();
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
