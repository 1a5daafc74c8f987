//! Loading a library: a stub program starts the C library, whose `dlopen` does the rest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use cofferdam_options::Interface;
use cofferdam_os::error::blame_refusal;
use cofferdam_os::host::{linker, loaded};
use cofferdam_runtime::arch::{RED_ZONE, reg};
use cofferdam_runtime::elf::{self, Import};
use cofferdam_runtime::loader::{self, Binary, Launch};
use cofferdam_runtime::memory::{GuestMemory, SealedFile};
use cofferdam_runtime::monitor::Monitor;
use cofferdam_runtime::policy::{HostState, Inherited};

use super::{Argument, CheckpointState, Library, Runtime, executable};
use crate::value::Epoch;
use crate::{Error, ErrorKind, Policy, Refusal, Result};

const MAX_NAME: usize = 4095;
const MAX_MESSAGE: usize = 16 << 10;

/// Makes a path independent of the working directory, and leaves a bare name as it is.
pub(super) fn absolute(name: &OsStr) -> Result<OsString> {
    if name.is_empty() || name.len() > MAX_NAME || name.as_bytes().contains(&0) {
        let message =
            "a library's name must be 1 to 4,095 bytes long, with no NUL, like \"libz.so.1\"";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    if !name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    Ok(std::path::absolute(OsStr::from_bytes(&expand_origin(name.as_bytes())))
        .map_err(|cause| Error::system("find the working directory", cause))?
        .into())
}

/// Loads a library into an empty guest, and freezes the result.
pub(super) fn library(
    library: &Library,
    monitor: &mut Monitor,
    reloads: u32,
) -> Result<CheckpointState> {
    monitor.name_guest(&library.name);
    let now = || Arc::new(HostState::now(&library.policy));
    let host = monitor.load_record().map_or_else(now, |first| first.host.get_or_init(now).clone());
    let runtime = match &library.host_file {
        Some(file) if file.is_executable => {
            executable::start(monitor, file, &host.inherited.add_to(&library.policy))
                .and_then(|runtime| set_locale(monitor, runtime, &host.inherited))
                .map_err(|error| library.while_loading(error))
        }
        _ => open(monitor, library, &host.inherited),
    };
    let runtime = runtime.map_err(|error| monitor.cause_of_failed_load(blame_refusal(error)))?;
    monitor.finish_loading();
    runtime.find_fork_handlers(monitor).map_err(|error| library.while_loading(error))?;
    // A private domain gives freed blocks back at once, since they may hold secrets.
    if !library.settings().is_private {
        runtime.warm_heap(monitor).map_err(|error| library.while_loading(error))?;
    }
    let saved = runtime.flush(monitor, runtime.stack).and_then(|has_streams| {
        monitor.finish_call(has_streams)?;
        monitor.save(runtime.stack)
    });
    let monitor = saved.map_err(|error| library.while_loading(error))?;
    let epochs = vec![Epoch::fresh().into()];
    Ok(CheckpointState { monitor, runtime, host, epochs, shift: 0, reloads })
}

/// Gives a new guest the host's locale. It was started with the host's variables already.
fn set_locale(monitor: &mut Monitor, runtime: Runtime, hosts: &Inherited) -> Result<Runtime> {
    let at_start = Inherited { variables: hosts.variables.clone(), ..Inherited::default() };
    runtime.inherit(monitor, &at_start, hosts).and(Ok(runtime))
}

fn open(monitor: &mut Monitor, library: &Library, hosts: &Inherited) -> Result<Runtime> {
    let mut runtime = start_stub(monitor, library, &hosts.add_to(&library.policy))
        .and_then(|runtime| set_locale(monitor, runtime, hosts))
        .map_err(|error| library.while_loading(error))?;
    if let Some(file) = &library.host_file {
        monitor.offer_to_loader(file.copy.clone());
    }
    let handle = open_with_suppliers(monitor, library, &runtime)?;
    runtime.handle = handle;
    // A handle points to a `link_map`, which starts with the bias.
    runtime.own_bias = monitor.memory().read_value(handle).map_err(|_| broken_loader())?;
    Ok(runtime)
}

/// Calls `dlopen`, and returns the handle. A library may rely on others that the host has loaded
/// and that it does not link, such as `libm`. `dlerror` shows which, and each is loaded first.
fn open_with_suppliers(monitor: &mut Monitor, library: &Library, runtime: &Runtime) -> Result<u64> {
    let (mut wanted, mut tried) = (vec![library.name.clone()], Vec::new());
    let (mut handle, mut own_complaint) = (0, String::new());
    while let Some(name) = wanted.last() {
        let mut call = |import, args: &[Argument]| {
            let called = runtime.call(monitor, import, args);
            called.map_err(|error| library.while_loading(library.explain(error, runtime)))
        };
        let flags = Argument::Word((libc::RTLD_NOW | libc::RTLD_GLOBAL) as u64);
        handle = call(Import::Dlopen, &[Argument::Text(name.as_bytes()), flags])?;
        if handle != 0 {
            wanted.pop();
            continue;
        }
        let message = call(Import::Dlerror, &[])?;
        let message = monitor.memory().read_c_string(message, MAX_MESSAGE).ok().flatten();
        let complaint = String::from_utf8_lossy(&message.unwrap_or_default()).into_owned();
        let supplier =
            hosts_suppliers(&complaint).into_iter().flatten().find(|it| !tried.contains(it));
        if wanted.len() == 1 {
            own_complaint = complaint;
        }
        let supplier = supplier.ok_or_else(|| explain(library, &own_complaint, monitor))?;
        tried.push(supplier.clone());
        wanted.push(supplier);
    }
    Ok(handle)
}

/// The names of the host's shared object that has the symbol or the file that `dlerror` reports.
fn hosts_suppliers(complaint: &str) -> Option<Vec<OsString>> {
    let find = |is_it: &dyn Fn(&loaded::Object<'_>) -> bool| {
        loaded::find(|it| (!it.is_executable && is_it(it)).then(|| it.name.as_os_str().to_owned()))
    };
    if let Some((_, rest)) = complaint.rsplit_once("undefined symbol: ") {
        let symbol = rest.split(',').next()?.as_bytes();
        let address = loaded::found_outside("libc.so.6".as_ref(), &[symbol])?.pop()??;
        return Some(vec![find(&|object| object.span().contains(&address))?]);
    }
    let (missing, _) = complaint.split_once(": cannot open shared object file: No such file")?;
    let path = find(&|object| {
        let file = object.name.file_name().unwrap_or_default().as_bytes();
        file.strip_prefix(missing.as_bytes()).is_some_and(|rest| matches!(rest, [] | [b'.', ..]))
    })?;
    // The loader matches a library with no `SONAME` only by a name that it was opened with.
    Some(vec![path, missing.into()])
}

fn start_stub(monitor: &mut Monitor, library: &Library, policy: &Policy) -> Result<Runtime> {
    let file = library.host_file.as_deref();
    let unlinked = file.iter().flat_map(|file| &file.unlinked).map(|it| it.as_os_str().as_bytes());
    let libdl = linker::has_separate_libdl().then_some(&b"libdl.so.2"[..]);
    let libraries: Vec<_> = unlinked.chain(libdl).collect();
    // Given the host's run path, the guest's loader searches in just the order that the host's does.
    let stub = elf::stub(&libraries, linker::run_path(), file.map_or(&[], |file| &file.absent));
    let first = monitor.load_record();
    let binary = Binary::once(first.as_ref().map(|it| &it.inputs), b"", || {
        let stub = SealedFile::holding(&stub, "stub");
        Binary::new(stub.map_err(|cause| Error::system("make the stub program", cause))?)
    })?;
    let loader_env = loader_env(policy);
    let args = ["cofferdam".into()];
    let launch = Launch::new(&binary, &args, loader_env);
    let bias = monitor.load(&launch, policy)?;
    let mut imports = [0; Import::ALL.len()];
    for (address, import) in imports.iter_mut().zip(Import::ALL) {
        *address =
            monitor.memory().read_value(bias + import.slot()).map_err(|_| broken_loader())?;
    }
    let (stack, absent) = (stack_below(monitor)?, bias + elf::ABSENT_START);
    Ok(Runtime { stack, absent, imports, ..Runtime::default() })
}

pub(super) fn loader_env(policy: &Policy) -> Vec<OsString> {
    // A guest that has no `/proc/self/exe` takes the `$ORIGIN` of its program from this.
    let origin = loaded::own_directory()
        .map(|it| OsString::from_iter(["LD_ORIGIN_PATH=".as_ref(), it.as_os_str()]));
    [loader::library_path(policy), "LD_BIND_NOW=1".into()].into_iter().chain(origin).collect()
}

/// The top of a stack for calls, clear of the frames that the guest has now.
pub(super) fn stack_below(monitor: &Monitor) -> Result<u64> {
    let sp = monitor.cpu().general[reg::SP];
    Ok(sp.checked_sub(RED_ZONE + MAX_NAME as u64 + 32).ok_or_else(broken_loader)? & !15)
}

impl Library {
    fn while_loading(&self, error: Error) -> Error {
        error.context(format!("while loading {}", self.name.display()))
    }

    /// Adds what only the image knows about the address of a crash.
    pub fn explain(&self, error: Error, runtime: &Runtime) -> Error {
        match &self.host_file {
            Some(file) => file.explain(error, runtime.absent),
            None => error,
        }
    }
}

/// Spells out a leading `$ORIGIN` as the host executable's directory, since the guest's is another.
fn expand_origin(path: &[u8]) -> Vec<u8> {
    let expanded = || {
        let rest = path.strip_prefix(b"$ORIGIN").or(path.strip_prefix(b"${ORIGIN}"));
        let rest = rest.filter(|rest| matches!(rest, [] | [b'/', ..]))?;
        Some([loaded::own_directory()?.as_os_str().as_bytes(), rest].concat())
    };
    expanded().unwrap_or_else(|| path.to_vec())
}

/// Turns `dlerror`'s message into an error that names the fix.
fn explain(library: &Library, message: &str, monitor: &Monitor) -> Error {
    let name = library.name.display().to_string();
    let (kind, why) = if monitor.refusals().contains(&Refusal::Limit("memory")) {
        (
            ErrorKind::OutOfMemory,
            format!(
                "it does not fit in the memory limit: raise {}",
                Interface::current().option("memory")
            ),
        )
    } else if let Some((missing, cause)) = message.split_once(": cannot open shared object file: ")
    {
        if let Some(error) = monitor.rejected_library(Some(missing)) {
            return if missing == name {
                error
            } else {
                error.context(format!("while loading {name}"))
            };
        }
        let fix = "install it, or add its directory to LD_LIBRARY_PATH";
        match (missing == name, cause.starts_with("No such file")) {
            (true, true) if name.contains('/') => {
                (ErrorKind::NotFound, "there is no such file".into())
            }
            (true, true) => (ErrorKind::NotFound, format!("no library has that name: {fix}")),
            (false, true) => {
                (ErrorKind::NotFound, format!("it needs {missing}, which was not found: {fix}"))
            }
            (_, false) => (ErrorKind::BadFile, format!("{missing}: {cause}")),
        }
    } else if message.contains("undefined symbol") || message.contains("version `") {
        (
            ErrorKind::MissingSymbol,
            format!("{message}: link it against the library that defines that"),
        )
    } else {
        (ErrorKind::BadFile, message.into())
    };
    let hint = match kind {
        ErrorKind::NotFound if library.settings().scratch => {
            let grant = Interface::current().option("read");
            format!(" (the scratch directory hides /tmp: a library there needs {grant})")
        }
        _ => String::new(),
    };
    Error::new(kind, format!("cannot load {name}: {why}{hint}"))
}

pub(super) fn broken_loader() -> Error {
    Error::new(ErrorKind::BadFile, "the dynamic loader did not start the C library")
}
