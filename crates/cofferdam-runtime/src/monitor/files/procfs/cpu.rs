//! The files that describe the CPU: each of the guest's is a core like the machine's first.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{CPUS, Node};
use crate::monitor::files::paths::beneath::{self, PathHandle, relative};

/// The files at the top.
const SETS: [&str; 5] = ["kernel_max", "offline", "online", "possible", "present"];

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
    Number(u32),
    /// A set of CPUs, as ranges.
    List(u64),
    Mask(u64),
    /// A file whose text is the same as for the host's first CPU.
    Hosts,
}

pub(super) fn look_up(host_root: &OwnedFd, path: &Path, count: u32) -> Option<Node> {
    let names = path.strip_prefix(CPUS).ok()?.iter().map(|name| name.to_str());
    let all = u64::MAX >> (u64::BITS - count);
    let cpu_named = |name: &str| (0..count).find(|cpu| name == format!("cpu{cpu}"));
    Some(Node::OfCpu(match names.collect::<Option<Vec<_>>>()?[..] {
        [] => return Some(Node::Directory),
        ["kernel_max"] => CpuFile::Number(count - 1),
        ["offline"] => CpuFile::List(0),
        [name] if SETS.contains(&name) => CpuFile::List(all),
        [name] => return cpu_named(name).map(|_| Node::Directory),
        [cpu, "cache" | "topology", ref rest @ ..] => {
            let cpu = cpu_named(cpu)?;
            let found = PathHandle::new(host_root, &relative(&of_first(path))).ok()?;
            let name = match found.file_type() {
                _ if found.mode & libc::S_IROTH == 0 => return None,
                FileType::Directory => return Some(Node::Directory),
                FileType::RegularFile => *rest.last()?,
                _ => return None,
            };
            // The cores are in one package, and share only the last of the usual caches.
            let is_wide =
                ["package_", "die_", "core_siblings"].iter().any(|it| name.starts_with(it));
            let set = if is_wide || rest[0] == "index3" { all } else { 1 << cpu };
            match name.rsplit('_').next() {
                Some("list") => CpuFile::List(set),
                Some("map" | "cpus" | "siblings") => CpuFile::Mask(set),
                _ if name == "core_id" => CpuFile::Number(cpu),
                _ => CpuFile::Hosts,
            }
        }
        _ => return None,
    }))
}

/// The path of the same file for the first CPU.
fn of_first(path: &Path) -> PathBuf {
    let within = path.strip_prefix(CPUS).into_iter().flat_map(|rest| rest.iter().skip(1));
    within.fold(Path::new(CPUS).join("cpu0"), |path, name| path.join(name))
}

/// Names that the directory may have.
pub(super) fn names(host_root: &OwnedFd, directory: &Path, count: u32) -> Vec<String> {
    if directory == Path::new(CPUS) {
        return (0..count).map(|cpu| format!("cpu{cpu}")).chain(SETS.map(String::from)).collect();
    }
    let directory = of_first(directory);
    let listing = beneath::open(host_root, &relative(&directory), OFlags::DIRECTORY, Mode::empty());
    let entries = listing.and_then(Dir::new).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

pub(super) fn describe(
    which: CpuFile,
    host_root: &OwnedFd,
    path: &Path,
    count: u32,
) -> Result<Vec<u8>, Errno> {
    let text = match which {
        CpuFile::Number(number) => format!("{number}\n"),
        CpuFile::List(set) => as_list(set) + "\n",
        CpuFile::Mask(set) => as_mask(set, count) + "\n",
        CpuFile::Hosts => read_hosts(host_root, &of_first(path))?,
        CpuFile::Info => {
            let all = read_hosts(host_root, path)?;
            let first = all.lines().take_while(|line| !line.is_empty()).chain([""]);
            let lines = |cpu| first.clone().map(move |line| info_line(line, cpu, count));
            (0..count).flat_map(lines).collect()
        }
        CpuFile::Times => {
            let all = read_hosts(host_root, path)?;
            let value = |key| all.lines().find_map(|line| line.strip_prefix(key)).ok_or(Errno::IO);
            let (times, boot) = (value("cpu0 ")?, value("btime ")?);
            let total = |time: &str| format!(" {}", time.parse().unwrap_or(0) * u64::from(count));
            let totals: String = times.split(' ').map(total).collect();
            let each: String = (0..count).map(|cpu| format!("cpu{cpu} {times}\n")).collect();
            format!("cpu {totals}\n{each}btime {boot}\n")
        }
    };
    Ok(text.into_bytes())
}

/// As in `0-2,5`.
pub(super) fn as_list(set: u64) -> String {
    let cpus = Vec::from_iter((0..u64::BITS).filter(|cpu| set >> cpu & 1 != 0));
    let ranges = cpus.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

/// In hexadecimal, with a bit for each of `count` CPUs, and a comma after each 32.
pub(super) fn as_mask(set: u64, count: u32) -> String {
    let mut text = format!("{set:0digits$x}", digits = count.div_ceil(4) as usize);
    if count > 32 {
        text.insert(text.len() - 8, ',');
    }
    text
}

fn info_line(line: &str, cpu: u32, count: u32) -> String {
    match line.split_once(": ").map(|(key, value)| (key, key.trim_end(), value)) {
        Some((key, "siblings" | "cpu cores", _)) => format!("{key}: {count}\n"),
        Some((key, "processor" | "core id" | "apicid" | "initial apicid", _)) => {
            format!("{key}: {cpu}\n")
        }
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
