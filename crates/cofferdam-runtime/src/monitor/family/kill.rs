//! Sending signals. They reach the domain's own processes, and no others.

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process, test_kill_process_group};

use super::{Family, Kin};
use crate::memory::GuestMemory;
use crate::monitor::Monitor;
use crate::monitor::control::Requests;
use crate::monitor::process::Parts;
use crate::monitor::record::Record;
use crate::monitor::signals::{Cause, valid};
use crate::monitor::syscall::Reply;
use crate::monitor::threads::{MADE_UP_IDS, ThreadGroup, ThreadId};

impl ThreadGroup {
    /// Like [`raise`](Self::raise), for a process that may be waiting for its turn.
    pub(super) fn receive(&mut self, cause: Cause, to: Option<ThreadId>) -> Result<(), Errno> {
        self.kin.was_signalled = true;
        self.raise(cause, to)
    }
}

/// `to` is a process as `kill` names it, and perhaps one of its threads. `info` is the address of a
/// `siginfo_t`. Signal 0 only asks whether the target exists.
pub fn send(
    memory: &impl GuestMemory,
    family: &mut Family,
    sender: &mut ThreadGroup,
    record: &mut Record,
    (to, thread): (i32, Option<u32>),
    signal: u64,
    info: Option<u64>,
) -> Reply {
    let signal = (signal as i32 != 0).then(|| valid(signal)).transpose()?;
    if to <= 0 && (thread.is_some() || info.is_some()) {
        return Err(if thread.is_some() { Errno::INVAL } else { Errno::SRCH }.into());
    }
    let (own, code) = (sender.id(), if thread.is_some() { libc::SI_TKILL } else { libc::SI_USER });
    let mut cause = signal.map(|signal| Cause::from_process(signal, code, own));
    if let (Some(cause), Some(address)) = (&mut cause, info) {
        let [_, code, detail, value]: [u64; 4] = memory.read_value(address)?;
        // Nobody may pass for the kernel, or for another process's `kill`.
        if matches!(code as i32, 0.. | libc::SI_TKILL) && !sender.is_called(to as u64) {
            return Err(Errno::PERM.into());
        }
        *cause = Cause { code: code as i32, detail, value, ..*cause };
    }

    let group = if to == 0 { sender.kin.group_and_session()[0] } else { to.unsigned_abs() };
    let is_meant = |id: u32, kin: &Kin| match to {
        1.. => id == to as u32,
        -1 => id != own,
        _ => kin.group_and_session()[0] == group,
    };
    let mut is_found = family.zombies.iter().any(|zombie| is_meant(zombie.id, &zombie.kin));
    for process in family.living(sender) {
        let has_thread = to > 0 && process.thread_called(to as u32).is_some();
        if !has_thread && !is_meant(process.id(), &process.kin) {
            continue;
        }
        if thread.is_some_and(|id| process.thread_called(id).is_none()) {
            return Err(Errno::SRCH.into());
        }
        is_found = true;
        cause.map_or(Ok(()), |cause| process.receive(cause, thread))?;
    }
    family.notice_stops(sender);
    match is_found {
        true => Ok(0),
        false if family.has_had(to.unsigned_abs()) => Err(Errno::SRCH.into()),
        false => send_outside(record, to, signal.is_some()),
    }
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
            record.unsupported("signalling a process outside the domain", Errno::PERM)
        }
        found => Ok(found.map(|()| 0)?),
    }
}

impl Family {
    /// True if `id` is or was the id of a child, so that nothing outside the domain can have it.
    pub(super) fn has_had(&mut self, id: u32) -> bool {
        self.departed.contains(&id)
            || self.zombies.iter().any(|zombie| zombie.id == id)
            || self.others_mut().any(|it| !it.kin.is_first() && it.id() == id)
    }
}

impl Monitor {
    /// Passes on the signals that the host has sent.
    pub(in crate::monitor) fn raise_from_outside(&mut self, requests: &Requests) {
        let Parts { files, group, .. } = self.process.parts();
        let Some(family) = self.family.as_mut() else {
            return group.raise_from_outside(requests.signals | requests.terminal_signals);
        };
        if requests.signals | requests.terminal_signals == 0 {
            return;
        }
        let foreground = files.foreground().unwrap_or(Kin::default().group_and_session()[0]);
        for process in family.living(group) {
            let is_foreground = process.kin.group_and_session()[0] == foreground;
            let own = if process.kin.is_first() { requests.signals } else { 0 };
            process.raise_from_outside(
                own | if is_foreground { requests.terminal_signals } else { 0 },
            );
            process.kin.was_signalled = true;
        }
    }
}
