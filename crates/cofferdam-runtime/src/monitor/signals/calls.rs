//! The system calls that send, block, await and handle signals.

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process, test_kill_process_group};

pub use super::frame::{sigaltstack, sigreturn};
use super::{Cause, Faults, ThreadSignals, UNSTOPPABLE, bit, valid};
use crate::memory::GuestMemory;
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, Syscall, Wait, put, read_timespec};
use crate::monitor::threads::{MADE_UP_IDS, ThreadGroup};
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

/// `info` is the address of a `siginfo_t`. Signal 0 only asks whether the target exists.
pub fn send(
    memory: &impl GuestMemory,
    group: &mut ThreadGroup,
    record: &mut Record,
    (process, thread): (i32, Option<u32>),
    signal: u64,
    info: Option<u64>,
) -> Reply {
    let signal = (signal as i32 != 0).then(|| valid(signal)).transpose()?;
    let own_group = -(cofferdam_os::thread::group_and_session()[0] as i32);
    if process != own_group && !group.is_called(process as u64) {
        return send_outside(record, process, signal.is_some());
    }
    if thread.is_some_and(|id| group.thread_called(id).is_none()) {
        return Err(Errno::SRCH.into());
    }
    let Some(signal) = signal else { return Ok(0) };
    let code = if thread.is_some() { libc::SI_TKILL } else { libc::SI_USER };
    let mut cause = Cause::from_process(signal, code, group.id());
    if let Some(address) = info {
        let [_, code, detail, value]: [u64; 4] = memory.read_value(address)?;
        cause = Cause { code: code as i32, detail, value, ..cause };
    }
    group.raise(cause, thread)?;
    Ok(0)
}

/// Sends nothing, but says truly whether the process exists, since lock files rely on that.
fn send_outside(record: &mut Record, process: i32, has_signal: bool) -> Reply {
    let id = process.unsigned_abs();
    let found = match i32::try_from(id).ok().and_then(Pid::from_raw) {
        // The id may be another domain's, which the kernel knows nothing of.
        _ if MADE_UP_IDS.contains(&id) || process == -1 => Err(Errno::PERM),
        Some(id) if process > 0 => test_kill_process(id),
        Some(id) => test_kill_process_group(id),
        None => Err(Errno::SRCH),
    };
    match found {
        Ok(()) | Err(Errno::PERM) if has_signal => {
            record.unsupported("signalling another process", Errno::PERM)
        }
        found => Ok(found.map(|()| 0)?),
    }
}
