//! Loading a program, and `execve`, by which a program replaces itself as `env` and `nice` do.
//!
//! After `execve` the program has a new machine. The grants, the limits and the deadline stay.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::files::{LoadRecord, Request, is_system_library};
use super::process::Parts;
use super::syscall::{Reply, Stall};
use super::threads::ThreadName;
use super::time::usage::account_cpu_time;
use super::{Monitor, Role, Stop};
use crate::arch::reg;
use crate::engine::Machine;
use crate::loader::script::{self, MAX_INTERPRETERS};
use crate::loader::{self, Binary, Launch, Layout};
use crate::memory::{GuestMemory, SealedFile};
use crate::{Error, ErrorKind, Policy, Result};

/// The status with which the dynamic loader gives up.
const LOADER_FAILED: i32 = 127;

/// The arguments may take a quarter of the stack, less this margin for what the loader adds.
const ARGUMENT_MARGIN: u64 = 4096;

/// A program that has passed every check that can still fail with an `errno`.
pub(super) struct Successor {
    binary: Binary,
    path: PathBuf,
    args: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
}

impl Monitor {
    /// Loads a program into the empty machine and runs its dynamic loader, which leaves the guest
    /// at the program's entry. Returns the program's load bias.
    ///
    /// The dynamic loader may open libraries until [`finish_loading`](Self::finish_loading).
    pub fn load(&mut self, launch: &Launch<'_>, policy: &Policy) -> Result<u64> {
        let first = self.load_record();
        let Parts { machine, group, .. } = self.process.parts();
        let loaded = loader::load(machine, launch, policy, first.as_ref().map(|it| &it.inputs))?;
        group.layout = loaded.layout.clone();
        machine.cpu_mut().general[reg::SP] = loaded.sp();
        if let Some(dynamic_loader) = &loaded.dynamic_loader {
            machine.cpu_mut().ip = dynamic_loader.entry;
            self.process.set_dynamic_loader(Some(dynamic_loader.addresses.clone()));
            // The auxiliary vector names the host as the entry, so the loader returns when done.
            if self.refusing_host_calls(Self::resume)? != Stop::Returned {
                return Err(self.bad_jump());
            }
            loaded.finish_linking(self.memory_mut())?;
        }
        self.cpu_mut().ip = loaded.entry;
        self.switched_stack();
        Ok(loaded.bias)
    }

    /// Ends the dynamic loader's right to open libraries without a grant.
    pub fn finish_loading(&mut self) {
        self.process.set_dynamic_loader(None);
    }

    /// Records the load that is about to start, so that it can be [repeated](Self::replaying).
    pub fn record_load(&mut self) -> Arc<LoadRecord> {
        self.process.parts().files.record_load()
    }

    pub fn load_record(&self) -> Option<Arc<LoadRecord>> {
        self.process.files().load_record().cloned()
    }

    /// Gives the dynamic loader `file` when it asks for that file's path.
    pub fn offer_to_loader(&mut self, file: Arc<SealedFile>) {
        self.process.parts().files.offer_to_loader(file);
    }

    /// Why the dynamic loader could not use a file that it found: one called `name`, or the last.
    pub fn rejected_library(&self, name: Option<&str>) -> Option<Error> {
        let is_named =
            |path: &Path| name.is_none_or(|name| path.file_name() == Path::new(name).file_name());
        let (path, why) = self.record.rejected().iter().rfind(|(path, _)| is_named(path))?;
        Some(Error::new(ErrorKind::BadFile, format!("cannot load {}: {why}", path.display())))
    }

    /// Like [`load`](Self::load), for a whole program.
    pub fn start_program(
        &mut self,
        binary: &Binary,
        path: &Path,
        args: &[OsString],
        policy: &Policy,
    ) -> Result<()> {
        let Parts { machine, group, .. } = self.process.parts();
        account_cpu_time(machine, group);
        machine.name_guest(path.as_os_str());
        let (id, name) = (group.id(), path.file_name().unwrap_or_default());
        group.threads.start_over(id, ThreadName::new(name.as_bytes()));
        let launch = Launch { binary, args, loader_env: vec![loader::library_path(policy)] };
        match self.load(&launch, policy) {
            Ok(_) => {
                self.finish_loading();
                Ok(())
            }
            Err(error) if error.exit_status() != Some(LOADER_FAILED) => Err(error),
            Err(_) if self.record.is_starved() => Err(Error::new(
                ErrorKind::OutOfMemory,
                "the memory limit is too low for the program's libraries: raise it",
            )),
            Err(error) => {
                let error = self.rejected_library(None).unwrap_or(error);
                Err(self.cause_of_failed_load(error))
            }
        }
    }

    /// The second half of `execve`. The old program is gone, so a failure ends the run.
    pub(super) fn replace_program(&mut self, successor: Successor) -> Result<()> {
        let Successor { binary, path, args, env } = successor;
        self.process.abandon_shared_mutexes();
        let Parts { machine, files, group, .. } = self.process.parts();
        account_cpu_time(machine, group);
        *machine = Machine::new(&self.policy)?;
        files.replace_program(path.clone());
        group.signals.forget_handlers();
        group.timers.forget_created();
        group.layout = Layout::default();
        self.record.set_starved(false);
        let stack = group.limits.of(libc::RLIMIT_STACK).max(loader::STACK_SIZES.start);
        let policy = Policy { env, stack, ..Policy::clone(&self.policy) };
        self.start_program(&binary, &path, &args, &policy)?;
        // The dynamic loader's run has ended with the alarm disarmed.
        self.arm();
        Ok(())
    }
}

/// The first half of `execve`, which finds the program and can still fail with an `errno`.
pub(super) fn execve(mut request: Request<'_, impl GuestMemory>, is_loading: bool) -> Reply {
    // The dynamic loader runs inside `execve`, so constructors could nest that without end.
    if request.group.role() == Role::Library || is_loading {
        return request.record.refuse_process();
    }
    let ([name, args, env, ..], memory) = (request.call.args, &*request.memory);
    let name = memory.read_c_string(name, libc::PATH_MAX as usize - 1)?;
    let mut name = OsString::from_vec(name.ok_or(Errno::NAMETOOLONG)?);
    let mut room =
        (request.group.limits.of(libc::RLIMIT_STACK) / 4).saturating_sub(ARGUMENT_MARGIN);
    let mut args = read_strings(memory, args, &mut room)?;
    let env = variables(&read_strings(memory, env, &mut room)?);
    if args.is_empty() {
        args.push(OsString::new());
    }
    for _ in 0..=MAX_INTERPRETERS {
        let (file, path) = request.open_to_run(name.as_bytes())?;
        let Some(mut words) = script::interpreter_line(&file).map_err(|_| Errno::NOEXEC)? else {
            return Err(Stall::Exec(Box::new(Successor::new(&file, path, args, env)?)));
        };
        words.push(std::mem::replace(&mut name, words[0].clone()));
        args.splice(..1, words);
    }
    Err(Errno::LOOP.into())
}

/// Reads a vector such as `argv`, and takes its size off `room`.
fn read_strings(
    memory: &impl GuestMemory,
    vector: u64,
    room: &mut u64,
) -> Result<Vec<OsString>, Stall> {
    let mut strings = Vec::new();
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

impl std::fmt::Debug for Successor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Successor").field(&self.path).finish()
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

/// Parses an environment. As for `getenv`, the first of each name counts, and a name is needed.
fn variables(entries: &[OsString]) -> BTreeMap<OsString, OsString> {
    let variable = |entry: &OsString| {
        let mut parts = entry.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        Some((parts.next().filter(|name| !name.is_empty())?.into(), parts.next()?.into()))
    };
    entries.iter().rev().filter_map(variable).collect()
}
