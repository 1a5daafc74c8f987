//! A pretend guest that makes system calls from a flat memory.

mod confinement;
mod descriptors;
mod loader;
mod locks;
mod paths;
mod rollback;
mod waiting;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{Files, Record, Request};
use crate::Policy;
use crate::arch::linux::*;
use crate::memory::{BadAddress, GuestMemory, Mapping};
use crate::monitor::Role;
use crate::monitor::syscall::{Reply, Stall, Syscall, Wait};
use crate::monitor::threads::ThreadGroup;

const BASE: u64 = 0x10000;

struct Memory(Vec<u8>);

impl Memory {
    fn range(&self, address: u64, length: u64) -> Result<std::ops::Range<usize>, BadAddress> {
        let start = address.checked_sub(BASE).ok_or(BadAddress(address))?;
        let end = start.checked_add(length).filter(|&end| end <= self.0.len() as u64);
        Ok(start as usize..end.ok_or(BadAddress(address))? as usize)
    }
}

impl GuestMemory for Memory {
    fn mappings(&self) -> &[Mapping] {
        &[]
    }

    fn limit(&self) -> u64 {
        u64::MAX
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), BadAddress> {
        into.copy_from_slice(&self.0[self.range(address, into.len() as u64)?]);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        let range = self.range(address, bytes.len() as u64)?;
        self.0[range].copy_from_slice(bytes);
        Ok(())
    }

    fn check_writable(&self, address: u64, length: u64) -> Result<(), BadAddress> {
        self.range(address, length).map(drop)
    }
}

struct Guest {
    files: Files,
    group: ThreadGroup,
    memory: Memory,
    record: Record,
    in_loader: bool,
}

/// Something that goes in a register. Strings and paths go by address.
trait Argument {
    fn pass(&self, guest: &mut Guest) -> u64;
}

macro_rules! pass_by_value {
    ($($number:ty),*) => {$(
        impl Argument for $number {
            fn pass(&self, _: &mut Guest) -> u64 {
                *self as u64
            }
        }
    )*};
}
pass_by_value!(i32, u32, i64, u64, usize);

impl Argument for &str {
    fn pass(&self, guest: &mut Guest) -> u64 {
        guest.put(&[self.as_bytes(), b"\0"].concat())
    }
}

impl Argument for PathBuf {
    fn pass(&self, guest: &mut Guest) -> u64 {
        guest.put(&[self.as_os_str().as_bytes(), b"\0"].concat())
    }
}

type Arguments<'a> = &'a [&'a dyn Argument];

impl Guest {
    fn new(policy: Policy) -> Self {
        let files = Files::new(&policy, Role::Library, None).unwrap();
        Self { group: ThreadGroup::new(Role::Library, &policy), ..Self::with(files) }
    }

    fn with(files: Files) -> Self {
        let (group, memory) = (ThreadGroup::new(Role::Library, &Policy::new()), Memory(Vec::new()));
        Self { files, group, memory, record: Record::default(), in_loader: false }
    }

    fn put<T: bytemuck::Pod>(&mut self, values: &[T]) -> u64 {
        let address = BASE + self.memory.0.len() as u64;
        self.memory.0.extend(bytemuck::cast_slice(values));
        self.memory.0.resize((self.memory.0.len() + 1).next_multiple_of(256), 0);
        address
    }

    fn space(&mut self, size: usize) -> u64 {
        self.put(&vec![0u8; size])
    }

    fn get<T: bytemuck::Pod>(&self, address: u64) -> T {
        self.memory.read_value(address).unwrap()
    }

    fn text(&self, address: u64, length: u64) -> String {
        String::from_utf8_lossy(&self.memory.0[self.memory.range(address, length).unwrap()]).into()
    }

    fn prepare(&mut self, number: i64, arguments: Arguments) -> Syscall {
        let registers = std::array::from_fn(|i| arguments.get(i).map_or(0, |it| it.pass(self)));
        Syscall::new(number, registers, self.in_loader)
    }

    fn attempt(&mut self, call: &mut Syscall) -> Reply {
        let Self { files, group, memory, record, .. } = self;
        Request { files, call, group, memory, record }.serve()
    }

    /// Makes a call that must not wait.
    #[track_caller]
    fn call(&mut self, number: i64, arguments: Arguments) -> Result<u64, Errno> {
        let mut call = self.prepare(number, arguments);
        match self.attempt(&mut call) {
            Ok(result) => Ok(result),
            Err(Stall::Failed(errno)) => Err(errno),
            Err(stall) => panic!("{stall:?}"),
        }
    }

    /// Makes a call that must wait.
    #[track_caller]
    fn start(&mut self, number: i64, arguments: Arguments) -> (Syscall, Wait) {
        let mut call = self.prepare(number, arguments);
        match self.attempt(&mut call) {
            Err(Stall::Wait(wait)) => (call, wait),
            reply => panic!("{reply:?}"),
        }
    }

    /// Makes a call again until it stops asking to wait.
    fn finish(&mut self, call: &mut Syscall) -> Reply {
        loop {
            match self.attempt(call) {
                Err(Stall::Wait(_)) => std::thread::yield_now(),
                reply => return reply,
            }
        }
    }

    fn open(&mut self, path: impl AsRef<Path>, flags: i32) -> Result<u64, Errno> {
        self.call(SYS_open, &[&path.as_ref().to_owned(), &flags, &0o666])
    }

    fn read(&mut self, fd: u64, size: usize) -> Result<String, Errno> {
        let into = self.space(size);
        self.call(SYS_read, &[&fd, &into, &size]).map(|count| self.text(into, count))
    }

    fn write(&mut self, fd: u64, text: &str) -> Result<u64, Errno> {
        self.call(SYS_write, &[&fd, &text, &text.len()])
    }

    fn contents(&mut self, path: impl AsRef<Path>) -> Result<String, Errno> {
        let fd = self.open(path, O_RDONLY)?;
        let text = self.read(fd, 100);
        self.call(SYS_close, &[&fd])?;
        text
    }

    fn stat(&mut self, path: impl AsRef<Path>) -> Result<GuestStat, Errno> {
        let into = self.space(size_of::<GuestStat>());
        self.call(SYS_stat, &[&path.as_ref().to_owned(), &into]).map(|_| self.get(into))
    }

    fn read_link(&mut self, path: impl AsRef<Path>) -> Result<PathBuf, Errno> {
        let into = self.space(4096);
        let length = self.call(SYS_readlink, &[&path.as_ref().to_owned(), &into, &4096])?;
        Ok(self.text(into, length).into())
    }

    fn pipe(&mut self) -> [u64; 2] {
        let ends = self.space(8);
        self.call(SYS_pipe, &[&ends]).unwrap();
        self.get::<[u32; 2]>(ends).map(u64::from)
    }
}

/// A directory with `read/file`, `write/file` and `secret/file`, each holding its directory's name.
struct Tree(tempfile::TempDir);

impl Tree {
    fn new() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for name in ["read", "write", "secret"] {
            std::fs::create_dir(tree.at(name)).unwrap();
            std::fs::write(tree.at(name).join("file"), name).unwrap();
        }
        tree
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.at(path)).unwrap();
    }

    fn contents(&self, path: &str) -> String {
        std::fs::read_to_string(self.at(path)).unwrap()
    }

    fn policy(&self) -> Policy {
        Policy::new().read(self.at("read")).write(self.at("write"))
    }

    fn guest(&self) -> Guest {
        Guest::new(self.policy())
    }
}
