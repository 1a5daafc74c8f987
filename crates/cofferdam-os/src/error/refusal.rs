//! What a policy refused, and how to allow it.

use std::borrow::Cow;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_options::{Interface, Preset};

use super::Escaped;

/// Something that a guest asked for and its policy did not allow.
///
/// A refusal displays with the grant that would lift it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// Reading this path.
    Read(PathBuf),
    /// Creating, changing or removing this path.
    Write(PathBuf),
    /// Opening a socket.
    Network,
    /// Starting a process.
    Process,
    /// Mapping more than the 4 GiB of addresses that the translate and keys engines have.
    AddressSpace,
    /// Going past the limit that this method of `Policy` sets.
    Limit(&'static str),
    /// Something that no grant allows, such as a system call that is not supported.
    Unsupported(Cow<'static, str>),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = Interface::current();
        match self {
            Self::Read(path) => {
                let grant = path_option(words, "read", path);
                write!(f, "reading {}: allow it with {grant}", shell_word(path))?;
                if let Some(preset) = Preset::covering(path) {
                    write!(f, " or {}", words.preset(preset))?;
                }
                write!(f, ", or let it read as missing with {}", path_option(words, "hide", path))
            }
            Self::Write(path) => {
                let [grant, hide] = ["write", "hide"].map(|name| path_option(words, name, path));
                let path = shell_word(path);
                write!(f, "writing {path}: allow it with {grant}, or let it fail with {hide}")
            }
            Self::Network => {
                let grant = words.option("dangerously_allow_all_files_and_network");
                write!(f, "using the network: allow it with {grant}")
            }
            Self::Process => {
                write!(
                    f,
                    "starting a process: allow it with {}",
                    words.setting("max_processes", "16")
                )
            }
            Self::AddressSpace => {
                let engine = match words {
                    Interface::Rust => "Engine::Process",
                    Interface::C | Interface::Python => "\"process\"",
                    Interface::Shell => "process",
                };
                let choice = words.setting("engine", engine);
                write!(f, "using over 4 GiB of addresses: allow it with {choice}")
            }
            Self::Limit(name) => write!(f, "passing a limit: raise {}", words.option(name)),
            Self::Unsupported(what) => write!(f, "{}: no grant allows it", Escaped::text(what)),
        }
    }
}

/// `read`, `write` or `hide` with a path, ready to paste. The guest chose that path.
fn path_option(words: Interface, name: &str, path: &Path) -> String {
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
    words.setting(name, &if words == Interface::Shell { shell_word(path) } else { literal() })
}

pub(super) fn shell_word(path: &Path) -> String {
    let text = Escaped::path(path).to_string();
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
