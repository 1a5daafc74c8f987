//! What a policy refused, and how to allow it.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

use super::escape::Escaped;

/// Something that a guest asked for and its policy did not allow.
///
/// It displays with the grant that would lift it.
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
    /// Going past the limit that this method of [`Policy`](crate::Policy) sets.
    Limit(&'static str),
    /// Something that no grant allows, such as a system call that is not supported.
    Unsupported(Cow<'static, str>),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(path) => path_refusal(f, "reading", "read", path),
            Self::Write(path) => path_refusal(f, "writing", "write", path),
            Self::Network => f.write_str(
                "using the network: allow it with Policy::dangerously_allow_all_files_and_network \
                 or --dangerously-allow-all",
            ),
            Self::Process => f.write_str("starting a process: no grant allows it"),
            Self::Limit(method @ ("memory" | "timeout")) => {
                write!(
                    f,
                    "passing the {method} limit: raise it with Policy::{method} or --{method}"
                )
            }
            Self::Limit(method) => write!(f, "passing a limit: raise it with Policy::{method}"),
            Self::Unsupported(what) => write!(f, "{}: no grant allows it", Escaped::text(what)),
        }
    }
}

fn path_refusal(f: &mut fmt::Formatter<'_>, action: &str, grant: &str, path: &Path) -> fmt::Result {
    let path = shell_word(Escaped::path(path).to_string());
    write!(f, "{action} {path}: allow it with Policy::{grant} or --{grant} {path}")
}

/// The guest chose the path, and somebody will paste the flag into a shell.
fn shell_word(text: String) -> String {
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
