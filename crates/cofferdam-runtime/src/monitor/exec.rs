//! Loading a program, and `execve`.
//!
//! After `execve` a process has a new machine. The grants, the limits and the deadline stay.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::family::Family;
use super::files::{LoadRecord, Request, Runnable, is_system_library};
use super::process::Parts;
use super::syscall::{Reply, Stall};
use super::threads::ThreadName;
use super::time::usage::{account_cpu_time, restart_clock};
use super::{Monitor, Role, Stop};
use crate::arch::reg;
use crate::engine::Machine;
use crate::loader::script::{self, MAX_INTERPRETERS};
use crate::loader::{self, Binary, Launch, Loaded};
use crate::memory::{GuestMemory, SealedFile};
use crate::{Error, ErrorKind, Policy, Refusal, Result};

/// The status with which the dynamic loader gives up.
const LOADER_FAILED: i32 = 127;

/// The arguments may take a quarter of the stack, less this margin for what the loader adds.
const ARGUMENT_MARGIN: u64 = 4096;

/// A program that has passed every check that can still fail with an `errno`.
pub(super) struct Successor {
    binary: Binary,
    path: PathBuf,
    name: ThreadName,
    args: Vec<OsString>,
    env: Vec<OsString>,
    /// The size of its sealed copy, if that counts toward the memory limit.
    charge: u64,
}

/// A program whose dynamic loader is running. That returns to the host when it is done, since the
/// auxiliary vector names the host as the entry.
pub(super) struct Linking {
    loaded: Loaded,
    /// The program's file, if it came by `execve`. Otherwise the host is waiting in `load`.
    successor: Option<Arc<SealedFile>>,
}

impl Monitor {
    /// Loads a program into the empty machine and runs its dynamic loader, which leaves the guest
    /// at the program's entry. Returns the program's load bias.
    ///
    /// The dynamic loader may open libraries until [`finish_loading`](Self::finish_loading).
    pub fn load(&mut self, launch: &Launch<'_>, policy: &Policy) -> Result<u64> {
        let linking = self.map_program(launch, policy, None)?;
        if linking.loaded.dynamic_loader.is_some()
            && self.refusing_host_calls(Self::resume)? != Stop::Returned
        {
            return Err(self.bad_jump());
        }
        self.go_to_entry(&linking).and(Ok(linking.loaded.bias))
    }

    /// Fills the empty machine, and points it at the dynamic loader.
    fn map_program(
        &mut self,
        launch: &Launch<'_>,
        policy: &Policy,
        successor: Option<Arc<SealedFile>>,
    ) -> Result<Arc<Linking>> {
        let first = self.load_record().filter(|_| successor.is_none());
        let Parts { machine, group, .. } = self.process.parts();
        let loaded = loader::load(machine, launch, policy, first.as_ref().map(|it| &it.inputs))?;
        group.layout = loaded.layout.clone();
        machine.cpu_mut().general[reg::SP] = loaded.sp();
        machine.cpu_mut().ip = loaded.dynamic_loader.as_ref().map_or(0, |it| it.entry);
        let addresses = loaded.dynamic_loader.as_ref().map(|it| it.addresses.clone());
        self.process.set_dynamic_loader(addresses);
        Ok(self.process.linking.insert(Arc::new(Linking { loaded, successor })).clone())
    }

    fn go_to_entry(&mut self, Linking { loaded, .. }: &Linking) -> Result<()> {
        self.process.linking = None;
        if loaded.dynamic_loader.is_some() {
            loaded.finish_linking(self.memory_mut())?;
        }
        self.cpu_mut().ip = loaded.entry;
        self.switched_stack();
        Ok(())
    }

    /// True if a return to the host means that the current process's program can start.
    pub(super) fn is_linking_unattended(&self) -> bool {
        let is_child = !self.process.group().kin.is_first();
        self.process.linking.as_ref().is_some_and(|it| is_child || it.successor.is_some())
    }

    /// Starts the program that the current process has linked.
    pub(super) fn start_linked_program(&mut self) -> Result<()> {
        let Some(linking) = self.process.linking.take() else { return Ok(()) };
        self.go_to_entry(&linking)?;
        self.finish_loading();
        let Some(program) = linking.successor.clone() else { return Ok(()) };
        let programs = &mut self.family.get_or_insert_default().programs;
        programs.remember(program, linking.loaded.slides, self.process.machine_mut())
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
        let launch = Launch::new(binary, args, vec![loader::library_path(policy)]);
        self.load(&launch, policy).map(|_| self.finish_loading())
    }

    /// Says why the dynamic loader has given up on a program, if that is what `error` is.
    pub(super) fn explain_failed_link(&mut self, error: Error) -> Error {
        let is_linking = self.role != Role::Library && self.process.linking.is_some();
        if !is_linking || error.exit_status() != Some(LOADER_FAILED) {
            return error;
        }
        if self.record.is_starved() {
            let message = "the memory limit is too low for the program's libraries: raise it";
            return Error::new(ErrorKind::OutOfMemory, message);
        }
        let error = self.rejected_library(None).unwrap_or(error);
        self.cause_of_failed_load(error)
    }

    /// The second half of `execve`. The old program is gone, so a failure ends the process.
    pub(super) fn replace_program(&mut self, successor: Successor) -> Result<()> {
        let Successor { binary, path, name, args, env, charge } = successor;
        self.process.abandon_shared_mutexes();
        let family = self.family.get_or_insert_default();
        let known = family.programs.recall(binary.file());
        let slides = known.map(|known| known.slides);
        let fresh = match known {
            Some(known) => Machine::with_translations(&self.policy, &known.translations),
            None => Machine::new(&self.policy),
        }?;

        let Parts { machine, files, group, .. } = self.process.parts();
        account_cpu_time(machine, group);
        group.kin.space = family.spaces.create(fresh, charge);
        family.spaces.release(false);
        let entered = family.spaces.enter(group.kin.space, machine, &mut group.layout);
        entered.map_err(Family::cannot_enter)?;
        (machine.memory.held, machine.memory.elsewhere) = (0, family.spaces.bytes_elsewhere());
        machine.name_guest(path.as_os_str());
        restart_clock(machine, group);
        files.replace_program(path);
        group.signals.forget_handlers();
        group.timers.forget_created();
        let id = group.id();
        group.threads.start_over(id, name);
        family.notice_exec(group);
        self.record.set_starved(false);

        let stack = group.limits.of(libc::RLIMIT_STACK).max(loader::STACK_SIZES.start);
        let policy = Policy { stack, ..Policy::new() };
        let own_path = library_path_in(&env);
        let loader_env = vec![own_path.cloned().unwrap_or_else(|| loader::library_path(&policy))];
        let launch = Launch { env: Some(&env), slides, ..Launch::new(&binary, &args, loader_env) };
        match self.map_program(&launch, &policy, Some(binary.file().clone())) {
            Ok(linking) if linking.loaded.dynamic_loader.is_some() => Ok(()),
            Ok(_) => self.start_linked_program(),
            Err(error) => self.fail_process(error),
        }
    }
}

/// The first half of `execveat`, which finds the program and can still fail with an `errno`.
pub(super) fn execve(
    mut request: Request<'_, impl GuestMemory>,
    mut directory: i32,
    [name, args, env]: [u64; 3],
    mut flags: i32,
) -> Reply {
    if request.group.role() == Role::Library {
        let what = "replacing a library with a program";
        return request.record.refuse_outright(Refusal::Unsupported(what.into()));
    }
    let (mut name, memory) = (request.read_path(name)?, &*request.memory);
    let mut room =
        (request.group.limits.of(libc::RLIMIT_STACK) / 4).saturating_sub(ARGUMENT_MARGIN);
    let mut args = read_strings(memory, args, &mut room)?;
    let env = read_strings(memory, env, &mut room)?;
    // The dynamic loader is given two more copies of its path.
    if library_path_in(&env).is_some_and(|path| 2 * path.len() as u64 > room) {
        return Err(Errno::TOOBIG.into());
    }
    if args.is_empty() {
        args.push(OsString::new());
    }
    let mut shown = OsString::from_vec(match &name[..] {
        [] => format!("/dev/fd/{directory}").into(),
        [b'/', ..] => name.clone(),
        _ if directory == libc::AT_FDCWD => name.clone(),
        _ => [format!("/dev/fd/{directory}/").as_bytes(), &name].concat(),
    });
    let thread_name = ThreadName::new(Path::new(&shown).file_name().unwrap_or_default().as_bytes());
    for _ in 0..=MAX_INTERPRETERS {
        let found = request.open_to_run(directory, &name, flags)?;
        let Some(mut words) = script::interpreter_line(&found.file).map_err(|_| Errno::NOEXEC)?
        else {
            let charge = charge_for(&found, &mut request)?;
            let (binary, path) = (seal(&found.file, &found.path)?, found.path);
            let successor = Successor { binary, path, name: thread_name, args, env, charge };
            return Err(Stall::Exec(Box::new(successor)));
        };
        (directory, name, flags) = (libc::AT_FDCWD, words[0].as_bytes().into(), 0);
        words.push(std::mem::replace(&mut shown, words[0].clone()));
        args.splice(..1, words);
    }
    Err(Errno::LOOP.into())
}

/// Each process could run another large file that the guest has made, so those count as its memory.
fn charge_for(found: &Runnable, request: &mut Request<'_, impl GuestMemory>) -> Result<u64, Errno> {
    if !found.is_writable {
        return Ok(0);
    }
    let size = rustix::fs::fstat(&found.file)?.st_size as u64;
    if size > request.memory.room() {
        request.record.refuse(Refusal::Limit("memory"));
        return Err(Errno::NOMEM);
    }
    Ok(size)
}

fn library_path_in(env: &[OsString]) -> Option<&OsString> {
    env.iter().find(|it| it.as_bytes().starts_with(b"LD_LIBRARY_PATH="))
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

fn seal(file: &File, path: &Path) -> Result<Binary, Errno> {
    let copy = SealedFile::copy_of(file.as_fd(), path);
    let copy = copy.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
    let mut binary = Binary::new(copy).map_err(|_| Errno::NOEXEC)?;
    // The host opens the dynamic loader with no grant, and the guest may have chosen its name.
    if let Some(loader) = binary.interpreter_mut() {
        let real = loader.canonicalize().ok().filter(|path| is_system_library(path));
        *loader = real.ok_or(Errno::NOENT)?;
    }
    Ok(binary)
}
