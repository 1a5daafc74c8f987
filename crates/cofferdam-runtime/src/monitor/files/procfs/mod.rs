//! `/proc` and the CPU's files in `/sys`, as the monitor makes them up.
//!
//! These files describe the guest's own process and its CPUs. The kernel's would describe the host.

mod cpu;
mod mounts;
mod process;

use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use self::cpu::CpuFile;
use self::process::ProcessFile;
use super::Files;
use super::request::Request;
use crate::arch::linux::GuestStat;
use crate::memory::GuestMemory;
use crate::monitor::threads::ThreadGroup;
use crate::monitor::threads::ThreadName;

const CPUS: &str = "/sys/devices/system/cpu";

/// Links that lead into `/proc`.
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

pub struct Generated {
    pub path: PathBuf,
    pub node: Node,
}

pub enum Node {
    Directory,
    Link(PathBuf),
    /// A link to the file that one of the guest's descriptors is on.
    Descriptor(i32),
    /// A file that describes the thread with this id.
    OfProcess(ProcessFile, u32),
    OfCpu(CpuFile),
    /// What `uname` says of the kernel. Programs look for this to see whether `/proc` is mounted.
    Version,
}

pub fn is_generated(path: &Path) -> bool {
    path.starts_with("/proc")
        || path.starts_with(CPUS)
        || DEVICE_LINKS.iter().any(|(link, _)| path == Path::new(link))
}

pub fn look_up(files: &mut Files, group: &mut ThreadGroup, path: &Path) -> Option<Node> {
    if let Some((_, target)) = DEVICE_LINKS.iter().find(|(link, _)| path == Path::new(link)) {
        return Some(Node::Link(target.into()));
    }
    if path.starts_with(CPUS) {
        return cpu::look_up(&files.grants.host_root, path, group.cpus);
    }
    let names = path.iter().skip(2).map(|name| name.to_str()).collect::<Option<Vec<_>>>()?;
    let (id, thread) = (group.id(), group.running_tid());
    let (thread, names) = match names[..] {
        [] => return Some(Node::Directory),
        ["self"] => return Some(Node::Link(id.to_string().into())),
        ["thread-self"] => return Some(Node::Link(format!("{id}/task/{thread}").into())),
        ["mounts"] => return Some(Node::Link("self/mounts".into())),
        ["version"] => return Some(Node::Version),
        ["cpuinfo"] => return Some(Node::OfCpu(CpuFile::Info)),
        ["stat"] => return Some(Node::OfCpu(CpuFile::Times)),
        [own, ..] if own != id.to_string() => return None,
        [_, "task"] => return Some(Node::Directory),
        [_, "task", thread, ..] => (thread.parse().ok()?, &names[3..]),
        _ => (id, &names[1..]),
    };
    group.thread_called(thread)?;
    Some(match *names {
        [] | ["fd"] => Node::Directory,
        ["fd", number] => {
            Node::Descriptor(number.parse().ok().filter(|&fd| files.state.table.get(fd).is_ok())?)
        }
        ["exe"] => Node::Link(files.program().cloned()?),
        ["cwd"] => Node::Link(files.working_directory().ok()?.to_path_buf()),
        ["root"] => Node::Link("/".into()),
        [name] => Node::OfProcess(ProcessFile::ALL.iter().find(|file| file.0 == name)?.1, thread),
        _ => return None,
    })
}

impl Generated {
    pub fn is_directory(&self) -> bool {
        matches!(self.node, Node::Directory)
    }

    pub fn is_link(&self) -> bool {
        matches!(self.node, Node::Link(_) | Node::Descriptor(_))
    }

    pub fn is_writable(&self) -> bool {
        matches!(self.node, Node::OfProcess(ProcessFile::Name, _))
    }

    pub fn status(&self) -> GuestStat {
        let mode = match self.node {
            Node::Directory => libc::S_IFDIR | 0o555,
            _ if self.is_link() => libc::S_IFLNK | 0o777,
            _ if self.is_writable() => libc::S_IFREG | 0o644,
            _ => libc::S_IFREG | 0o444,
        };
        GuestStat {
            inode: rustc_hash::FxBuildHasher.hash_one(&self.path) >> 32 | 1,
            links: 1,
            mode,
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
            block_size: 1024,
            ..GuestStat::default()
        }
    }
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn generate(&mut self, file: &Generated) -> Result<Vec<u8>, Errno> {
        match file.node {
            Node::OfProcess(which, thread) => self.describe_process(which, thread),
            Node::OfCpu(which) => {
                cpu::describe(which, &self.files.grants.host_root, &file.path, self.group.cpus)
            }
            Node::Version => {
                let kernel = rustix::system::uname();
                let (release, build) = (kernel.release().to_bytes(), kernel.version().to_bytes());
                Ok([b"Linux version ", release, b" ", build, b"\n"].concat())
            }
            _ => Err(Errno::ISDIR),
        }
    }

    /// The C library names other threads by writing to their files.
    pub fn write_generated(&mut self, file: &Generated, text: &[u8]) -> Result<(), Errno> {
        let Node::OfProcess(ProcessFile::Name, thread) = file.node else {
            return Err(Errno::INVAL);
        };
        self.group.thread_called(thread).ok_or(Errno::SRCH)?.name = ThreadName::new(text);
        Ok(())
    }

    /// The entries of a directory, but for `.` and `..`.
    pub fn generated_entries(&mut self, directory: &Path) -> Vec<Generated> {
        let names: Vec<String> = match directory.file_name().and_then(|name| name.to_str()) {
            _ if directory.starts_with(CPUS) => {
                cpu::names(&self.files.grants.host_root, directory, self.group.cpus)
            }
            Some("proc") => {
                let fixed = ["cpuinfo", "mounts", "stat", "self", "thread-self", "version"];
                fixed.into_iter().map(String::from).chain([self.group.id().to_string()]).collect()
            }
            Some("fd") => self.table().iter().map(|(fd, _)| fd.to_string()).collect(),
            Some("task") => self.group.tids().map(|id| id.to_string()).collect(),
            _ => {
                let files = ProcessFile::ALL.iter().map(|file| file.0);
                files.chain(["cwd", "exe", "fd", "root", "task"]).map(String::from).collect()
            }
        };
        let paths = names.into_iter().map(|name| directory.join(name));
        let entry =
            |path: PathBuf| Some(Generated { node: look_up(self.files, self.group, &path)?, path });
        paths.filter_map(entry).collect()
    }
}
