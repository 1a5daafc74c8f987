//! The files that describe the CPU: the machine's first, as if it were the only one.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{CPUS, Node};
use crate::monitor::files::paths::beneath::{self, PathHandle, relative};

/// The files at the top, with their contents.
const SETS: [(&str, &str); 5] = [
    ("kernel_max", "0\n"),
    ("offline", "\n"),
    ("online", "0\n"),
    ("possible", "0\n"),
    ("present", "0\n"),
];

/// Features that some engine keeps from its guests, by the starts of their names.
const WITHHELD: [&str; 16] = [
    "amx",
    "enqcmd",
    "hle",
    "ibt",
    "movdir",
    "ospke",
    "pku",
    "rdpru",
    "rtm",
    "shstk",
    "sme",
    "sve",
    "tsxldtrk",
    "uintr",
    "user_shstk",
    "waitpkg",
];

#[derive(Clone, Copy)]
pub enum CpuFile {
    Info,
    Times,
    Fixed(&'static str),
    /// A file whose text is the same as the host's.
    Hosts,
}

pub(super) fn look_up(host_root: &OwnedFd, path: &Path) -> Option<Node> {
    let names = path.strip_prefix(CPUS).ok()?.iter().map(|name| name.to_str());
    match names.collect::<Option<Vec<_>>>()?[..] {
        [] | ["cpu0"] => Some(Node::Directory),
        [name] => Some(Node::OfCpu(CpuFile::Fixed(SETS.iter().find(|set| set.0 == name)?.1))),
        ["cpu0", "cache" | "topology", ..] => {
            let found = PathHandle::new(host_root, &relative(path)).ok()?;
            let ends = |ends: &[&str]| ends.iter().any(|end| path.to_string_lossy().ends_with(end));
            match found.file_type() {
                _ if found.mode & libc::S_IROTH == 0 => None,
                FileType::Directory => Some(Node::Directory),
                FileType::RegularFile => Some(Node::OfCpu(match () {
                    _ if ends(&["_list"]) => CpuFile::Fixed("0\n"),
                    _ if ends(&["_map", "_cpus", "_siblings"]) => CpuFile::Fixed("1\n"),
                    _ => CpuFile::Hosts,
                })),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Names that the directory may have.
pub(super) fn names(host_root: &OwnedFd, directory: &Path) -> Vec<String> {
    if directory == Path::new(CPUS) {
        return SETS.iter().map(|set| set.0).chain(["cpu0"]).map(String::from).collect();
    }
    let listing = beneath::open(host_root, &relative(directory), OFlags::DIRECTORY, Mode::empty());
    let entries = listing.and_then(Dir::new).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

pub(super) fn describe(which: CpuFile, host_root: &OwnedFd, path: &Path) -> Result<Vec<u8>, Errno> {
    let text = match which {
        CpuFile::Fixed(text) => text.into(),
        CpuFile::Hosts => read_hosts(host_root, path)?,
        CpuFile::Info => {
            let all = read_hosts(host_root, path)?;
            all.lines()
                .take_while(|line| !line.is_empty())
                .map(info_line)
                .chain(["\n".into()])
                .collect()
        }
        CpuFile::Times => {
            let all = read_hosts(host_root, path)?;
            let value = |key| all.lines().find_map(|line| line.strip_prefix(key)).ok_or(Errno::IO);
            let (times, boot) = (value("cpu0 ")?, value("btime ")?);
            format!("cpu  {times}\ncpu0 {times}\nbtime {boot}\n")
        }
    };
    Ok(text.into_bytes())
}

fn info_line(line: &str) -> String {
    match line.split_once(": ").map(|(key, value)| (key, key.trim_end(), value)) {
        Some((key, "siblings" | "cpu cores", _)) => format!("{key}: 1\n"),
        Some((key, "flags" | "Features", flags)) => {
            let is_offered =
                |flag: &&str| *flag == "smep" || !WITHHELD.iter().any(|it| flag.starts_with(it));
            format!(
                "{key}: {}\n",
                flags.split(' ').filter(is_offered).collect::<Vec<_>>().join(" ")
            )
        }
        _ => format!("{line}\n"),
    }
}

/// `path` is one that this module has chosen or checked.
pub(super) fn read_hosts(host_root: &OwnedFd, path: &Path) -> Result<String, Errno> {
    let file = rustix::fs::openat(host_root, &*relative(path), OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut File::from(file), &mut bytes).map_err(|_| Errno::IO)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
