//! Acting on a signal: running its handler, or doing what it does by default.

use super::frame::{Cause, push_signal_frame};
use super::{DEFAULT, STOPPING, UNSTOPPABLE, bit, members};
use crate::engine::{Fault, Machine};
use crate::monitor::Role;
use crate::monitor::ending::Ending;
use crate::monitor::threads::{MADE_UP_IDS, ThreadGroup};

/// Acts on the running thread's signals. Each handler's frame goes on top of the last.
pub fn deliver_all(machine: &mut Machine, group: &mut ThreadGroup) -> Result<(), Ending> {
    loop {
        let thread = group.threads.running();
        let blocked = thread.signals.blocked;
        match members(group.pending_for(thread) & !blocked).next() {
            Some(signal) if !group.signals.is_stopped() => {
                deliver(machine, group, signal, blocked)?
            }
            _ => return Ok(()),
        }
    }
}

/// Acts on a pending signal. A handler runs with `blocked` and what its action adds to that.
pub fn deliver(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    signal: i32,
    blocked: u64,
) -> Result<(), Ending> {
    let Some(cause) = group.accept_signal(bit(signal)) else { return Ok(()) };
    if group.signals.has_handler(signal) {
        run_handler(machine, group, cause, blocked).map_err(Ending::Fault)
    } else if group.signals.ignores(signal) {
        Ok(())
    } else if STOPPING & bit(signal) != 0 {
        stop(group, cause)
    } else {
        Err(Ending::Killed(signal))
    }
}

fn stop(group: &mut ThreadGroup, cause: Cause) -> Result<(), Ending> {
    // A child that has stopped its parent must be able to continue it.
    let is_from_child = MADE_UP_IDS.contains(&(cause.detail as u32));
    match group.role() {
        Role::Owner if !is_from_child => cofferdam_os::thread::raise(cause.signal),
        Role::Owner | Role::Program => group.signals.stopped_by = Some(cause.signal),
        Role::Library if group.kin.has_company => group.signals.stopped_by = Some(cause.signal),
        Role::Library => {
            let detail = "it stopped itself with a signal, and nothing can continue a library";
            return Err(Ending::Deadlock(Some(detail)));
        }
    }
    Ok(())
}

/// Points the running thread at the guest's handler for a fault.
pub fn start_fault_handler(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    fault: &Fault,
) -> Result<(), Fault> {
    // Linux gives the instruction's address instead, except after a general protection fault.
    let instead = if fault.code == libc::SI_KERNEL { 0 } else { machine.cpu().ip };
    let detail = fault.address.unwrap_or(instead);
    let access = fault.address.and(Some(fault.kind));
    let cause = Cause { signal: fault.signal, code: fault.code, detail, value: 0, access };
    run_handler(machine, group, cause, group.threads.running().signals.blocked)
}

fn run_handler(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    cause: Cause,
    blocked: u64,
) -> Result<(), Fault> {
    let action = group.signals.action(cause.signal);
    push_signal_frame(machine, &mut group.threads.running_mut().signals, cause, &action)?;
    let itself = if action.has(libc::SA_NODEFER) { 0 } else { bit(cause.signal) };
    group.threads.running_mut().signals.blocked = (blocked | action.mask | itself) & !UNSTOPPABLE;
    if action.has(libc::SA_RESETHAND) {
        group.signals.action_mut(cause.signal).handler = DEFAULT;
    }
    Ok(())
}
