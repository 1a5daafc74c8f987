//! The system calls that block, await and handle signals.

use rustix::io::Errno;

pub use super::frame::{sigaltstack, sigreturn};
use super::{Faults, ThreadSignals, UNSTOPPABLE, bit, valid};
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Syscall, Wait, put, read_timespec};
use crate::monitor::threads::ThreadGroup;
use crate::monitor::time::clocks::has_passed;

/// Checks the size that a call gives for its `sigset_t`.
fn check_set_size(size: u64) -> Result<(), Errno> {
    if size == size_of::<u64>() as u64 { Ok(()) } else { Err(Errno::INVAL) }
}

pub fn sigaction(
    memory: &mut impl GuestMemory,
    group: &mut ThreadGroup,
    [signal, new, old, size, ..]: [u64; 6],
) -> Reply {
    check_set_size(size)?;
    let signal = valid(signal)?;
    let before = group.signals.action(signal);
    if new != 0 {
        if UNSTOPPABLE & bit(signal) != 0 {
            return Err(Errno::INVAL.into());
        }
        *group.signals.action_mut(signal) = memory.read_value(new)?;
        if group.signals.ignores(signal) {
            group.discard_signals(bit(signal));
            group.timers.discard(signal);
            group.request_rearm();
        }
    }
    put(memory, old, &before)
}

pub fn sigprocmask(
    memory: &mut impl GuestMemory,
    thread: &mut ThreadSignals,
    faults: &mut Faults,
    [how, new, old, size, ..]: [u64; 6],
) -> Reply {
    check_set_size(size)?;
    let (how, before) = (how as i32, thread.blocked);
    if new != 0 {
        let set: u64 = memory.read_value(new)?;
        let blocked = match how {
            libc::SIG_BLOCK => before | set,
            libc::SIG_UNBLOCK => before & !set,
            libc::SIG_SETMASK => set,
            _ => return Err(Errno::INVAL.into()),
        };
        thread.blocked = blocked & !UNSTOPPABLE;
        faults.note_mask(|signal| how == libc::SIG_SETMASK && blocked & bit(signal) == 0);
    }
    put(memory, old, &before)
}

pub fn sigsuspend(memory: &impl GuestMemory, mask: u64) -> Reply {
    Err(Wait { mask: Some(memory.read_value(mask)?), ..Wait::default() }.into())
}

pub fn sigtimedwait(
    memory: &mut impl GuestMemory,
    group: &mut ThreadGroup,
    call: &mut Syscall,
) -> Reply {
    let [set, info, timeout, size, ..] = call.args;
    check_set_size(size)?;
    let set = memory.read_value::<u64>(set)? & !UNSTOPPABLE;
    let until = if timeout == 0 { None } else { call.after(read_timespec(memory, timeout)?) };
    match group.accept_signal(set) {
        Some(cause) => put(memory, info, &cause.info()).and(Ok(cause.signal as u64)),
        None if has_passed(until) => Err(Errno::AGAIN.into()),
        None => {
            let mask = Some(group.threads.running_mut().signals.blocked & !set);
            Err(Wait { mask, until, ..Wait::default() }.into())
        }
    }
}
