//! Loading the host's executable: it starts as a program, and is stopped at `main`.

use cofferdam_runtime::elf::{Import, View};
use cofferdam_runtime::engine::Memory;
use cofferdam_runtime::loader::{Binary, Launch};
use cofferdam_runtime::memory::{GuestMemory, PAGE, Rights, page_down};
use cofferdam_runtime::monitor::{Monitor, Stop};

use super::host_file::{HostFile, bias_of};
use super::load::{broken_loader, loader_env, stack_below};
use super::{Argument, Runtime};
use crate::Policy;
use crate::{Error, ErrorKind, Result};

/// The glibc function that runs the constructors, and then its first argument, `main`.
const START: &str = "__libc_start_main";

pub(super) fn start(monitor: &mut Monitor, file: &HostFile, policy: &Policy) -> Result<Runtime> {
    let mut binary = Binary::new(file.copy.clone())?;
    if binary.interpreter_mut().is_none() {
        return Err(unsupported("it is statically linked: link the C library dynamically"));
    }
    let args = [file.copy.path.as_os_str().into()];
    let launch = Launch::new(&binary, &args, loader_env(policy));
    let bias = monitor.load(&launch, policy)?;
    let slots = View::new(file.copy.bytes()).map(|view| view.slots_of(START)).unwrap_or_default();
    run_to_main(monitor, &slots.iter().map(|slot| slot + bias).collect::<Vec<_>>())?;
    let mut runtime =
        Runtime { stack: stack_below(monitor)?, own_bias: bias, ..Runtime::default() };
    find_imports(monitor, &mut runtime)?;
    Ok(runtime)
}

/// Diverts the call of [`START`] to the host, which lets it go on with a trampoline for `main`.
fn run_to_main(monitor: &mut Monitor, slots: &[u64]) -> Result<()> {
    let &first = slots.first().ok_or_else(|| {
        unsupported("it does not start through glibc, or has no section headers: link it with `cc`")
    })?;
    let real: u64 = monitor.memory().read_value(first).map_err(|_| broken_loader())?;
    let trampoline = monitor.callback_address(0);
    let point_slots_at = |monitor: &mut Monitor, target| {
        let patch = |&slot| patch(monitor.memory_mut(), slot, target);
        slots.iter().try_for_each(patch).ok_or_else(broken_loader)
    };
    let run_to_trampoline =
        |monitor: &mut Monitor| match monitor.refusing_host_calls(Monitor::resume)? {
            Stop::Callback(0) => Ok(()),
            _ => Err(monitor.bad_jump()),
        };

    point_slots_at(monitor, trampoline)?;
    run_to_trampoline(monitor)?;
    point_slots_at(monitor, real)?;
    let mut arguments = monitor.cpu().arguments();
    arguments.integer[0] = trampoline;
    monitor.cpu_mut().set_arguments(&arguments);
    monitor.cpu_mut().ip = real;
    monitor.switched_stack();
    run_to_trampoline(monitor)?;
    monitor.switched_stack();
    Ok(())
}

/// Writes a word that the dynamic loader may have made read-only.
fn patch(memory: &mut Memory, address: u64, value: u64) -> Option<()> {
    let (page, rights) = (page_down(address), memory.table().at(address)?.rights);
    memory.protect(page..page + PAGE, Rights::READ | Rights::WRITE).ok()?;
    memory.write_value(address, &value).ok()?;
    memory.protect(page..page + PAGE, rights).ok()
}

/// Asks the guest's `dlsym`, so that a program's own `malloc` is the one that is found.
fn find_imports(monitor: &mut Monitor, runtime: &mut Runtime) -> Result<()> {
    let dlsym = monitor.modules().iter().find_map(|module| {
        let offset = View::new((*module.bytes).as_ref())?.export(Import::Dlsym.name())?;
        Some(bias_of(module)? + offset)
    });
    let dlsym = dlsym.ok_or_else(|| unsupported("it has no `dlsym`: link it with -ldl"))?;
    for import in Import::ALL {
        let args = [Argument::Word(0), Argument::Text(import.name().as_bytes())];
        runtime.imports[import as usize] =
            Runtime::call_below(monitor, runtime.stack, dlsym, &args)?;
    }
    Ok(())
}

fn unsupported(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the executable cannot be an image: {why}"))
}
