//! `execve`: a program replaces itself, as `env` and `nice` do.
//!
//! The new program gets a new machine. The grants, the limits and the deadline stay.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::engine::Machine;
use crate::loader::script::{self, MAX_INTERPRETERS};
use crate::loader::{self, Binary, Launch};
use crate::memory::{GuestMemory, SealedFile};
use crate::monitor::files::is_system_library;
use crate::monitor::syscall::{Stall, Syscall};
use crate::monitor::threads::Name;
use crate::monitor::{Layout, Monitor, Role};
use crate::{Error, ErrorKind, Policy, Result};

/// The status with which the dynamic loader gives up.
const LOADER_FAILED: i32 = 127;

/// Of a quarter of the stack, this is left for what the loader adds to the arguments.
const ARGUMENT_MARGIN: u64 = 4096;

/// A program that has passed every check that can still fail with an `errno`.
pub(in crate::monitor) struct Successor {
    binary: Binary,
    path: PathBuf,
    args: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
}

impl Monitor {
    /// Loads a program into an empty machine, and leaves the guest at its entry.
    pub fn start_program(
        &mut self,
        binary: &Binary,
        name: &Path,
        args: &[OsString],
        policy: &Policy,
    ) -> Result<()> {
        self.account_cpu_time();
        let id = self.process.id();
        self.process
            .threads
            .start_over(id, Name::new(name.file_name().unwrap_or_default().as_bytes()));
        let launch = Launch { binary, args, loader_env: vec![loader::library_path(policy)] };
        match loader::load(self, &launch, policy) {
            Ok(_) => {
                self.loader = None;
                Ok(())
            }
            Err(error) if error.exit_status() != Some(LOADER_FAILED) => Err(error),
            Err(_) if self.starved => Err(Error::new(
                ErrorKind::OutOfMemory,
                "the memory limit is too low for the program's libraries: raise it",
            )),
            Err(error) => {
                let error = self.rejected_library(None).unwrap_or(error);
                Err(self.machine.cause_of_failed_load(error))
            }
        }
    }

    pub(in crate::monitor) fn find_successor(
        &mut self,
        call: &mut Syscall,
    ) -> Result<Successor, Stall> {
        // The loader runs inside `execve`, so its constructors could nest that without end.
        if self.process.role == Role::Library || self.loader.is_some() {
            self.refuse_process()?;
        }
        let [name, args, env, ..] = call.args;
        let name = self.machine.memory.read_c_string(name, libc::PATH_MAX as usize - 1)?;
        let mut name = OsString::from_vec(name.ok_or(Errno::NAMETOOLONG)?);
        let mut room =
            (self.process.limits.of(libc::RLIMIT_STACK) / 4).saturating_sub(ARGUMENT_MARGIN);
        let mut args = self.read_strings(args, &mut room)?;
        let env = variables(&self.read_strings(env, &mut room)?);
        if args.is_empty() {
            args.push(OsString::new());
        }
        for _ in 0..=MAX_INTERPRETERS {
            let (memory, record) = (&mut self.machine.memory, &mut self.record);
            let (file, path) =
                self.files.open_to_run(name.as_bytes(), call, &mut self.process, memory, record)?;
            let Some(mut words) = script::interpreter_line(&file).map_err(|_| Errno::NOEXEC)?
            else {
                return Successor::new(&file, path, args, env);
            };
            words.push(std::mem::replace(&mut name, words[0].clone()));
            args.splice(..1, words);
        }
        Err(Errno::LOOP.into())
    }

    /// There is no way back from here: a failure ends the run.
    pub(in crate::monitor) fn replace_program(&mut self, successor: Successor) -> Result<()> {
        let Successor { binary, path, args, env } = successor;
        self.abandon_shared_mutexes();
        self.account_cpu_time();
        self.machine = Machine::new(&self.policy)?;
        self.files.replace_program(path.clone());
        self.process.signals.forget_handlers();
        (self.process.layout, self.starved) = (Layout::default(), false);
        let stack = self.process.limits.of(libc::RLIMIT_STACK).max(loader::STACK_SIZES.start);
        let policy = Policy { env, stack, ..Policy::clone(&self.policy) };
        self.start_program(&binary, &path, &args, &policy)?;
        // The loader's run has ended with the alarm off.
        self.arm();
        Ok(())
    }

    /// Reads a vector such as `argv`, and takes its size off `room`.
    fn read_strings(&self, vector: u64, room: &mut u64) -> Result<Vec<OsString>, Stall> {
        let (memory, mut strings) = (&self.machine.memory, Vec::new());
        if vector == 0 {
            return Ok(strings);
        }
        loop {
            let address: u64 = memory.read_value(vector.wrapping_add(8 * strings.len() as u64))?;
            if address == 0 {
                return Ok(strings);
            }
            let mut text = memory.read_c_string(address, *room as usize)?.ok_or(Errno::TOOBIG)?;
            let with_nul_and_pointer = text.len() as u64 + 1 + 8;
            *room = room.checked_sub(with_nul_and_pointer).ok_or(Errno::TOOBIG)?;
            text.shrink_to_fit();
            strings.push(OsString::from_vec(text));
        }
    }
}

impl Successor {
    fn new(
        file: &File,
        path: PathBuf,
        args: Vec<OsString>,
        env: BTreeMap<OsString, OsString>,
    ) -> Result<Self, Stall> {
        let copy = SealedFile::copy_of(file.as_fd(), &path);
        let copy = copy.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
        let mut binary = Binary::new(copy).map_err(|_| Errno::NOEXEC)?;
        // The host opens the dynamic loader with no grant, and the guest may have chosen its name.
        if let Some(loader) = binary.interpreter_mut() {
            let real = loader.canonicalize().ok().filter(|path| is_system_library(path));
            *loader = real.ok_or(Errno::NOENT)?;
        }
        Ok(Self { binary, path, args, env })
    }
}

/// As for `getenv`, the first of each name counts, and an entry with no name does not.
fn variables(entries: &[OsString]) -> BTreeMap<OsString, OsString> {
    let variable = |entry: &OsString| {
        let mut parts = entry.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        Some((parts.next().filter(|name| !name.is_empty())?.into(), parts.next()?.into()))
    };
    entries.iter().rev().filter_map(variable).collect()
}
