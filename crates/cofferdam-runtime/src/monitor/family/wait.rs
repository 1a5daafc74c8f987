//! How a parent learns what has become of its children: `SIGCHLD`, `wait4` and `waitid`.

use std::time::Duration;

use rustix::io::Errno;

use super::{Family, Kin};
use crate::memory::GuestMemory;
use crate::monitor::signals::Cause;
use crate::monitor::syscall::{Reply, Stall, Wait, put};
use crate::monitor::threads::ThreadGroup;
use crate::monitor::time::usage::usage_of_children;

const EVENTS: i32 = libc::WEXITED | libc::WSTOPPED | libc::WCONTINUED;
const KINDS_OF_CHILD: i32 = libc::__WALL | libc::__WCLONE | libc::__WNOTHREAD;

#[derive(Clone, Copy)]
pub(super) enum Status {
    Exited(i32),
    Killed(i32),
    Stopped(i32),
    Continued,
}

/// A process that has ended, and that its parent has yet to wait for.
pub(super) struct Zombie {
    pub id: u32,
    pub kin: Kin,
    pub status: Status,
    /// Its own, and that of the children which it waited for.
    pub cpu_time: Duration,
}

#[derive(Clone, Copy)]
enum Which {
    Any,
    Process(u32),
    Group(u32),
}

impl Status {
    /// The status as `wait4` stores it.
    fn word(self) -> i32 {
        match self {
            Self::Exited(status) => status << 8,
            Self::Killed(signal) => signal,
            Self::Stopped(signal) => signal << 8 | 0x7f,
            Self::Continued => 0xffff,
        }
    }

    fn cause(self, signal: i32, child: u32) -> Cause {
        let (code, value) = match self {
            Self::Exited(status) => (libc::CLD_EXITED, status),
            Self::Killed(signal) => (libc::CLD_KILLED, signal),
            Self::Stopped(signal) => (libc::CLD_STOPPED, signal),
            Self::Continued => (libc::CLD_CONTINUED, libc::SIGCONT),
        };
        Cause { value: value as u64, ..Cause::from_process(signal, code, child) }
    }

    /// The option that asks for this kind of status.
    fn option(self) -> i32 {
        match self {
            Self::Exited(_) | Self::Killed(_) => libc::WEXITED,
            Self::Stopped(_) => libc::WSTOPPED,
            Self::Continued => libc::WCONTINUED,
        }
    }
}

impl ThreadGroup {
    /// Tells a parent that a child has ended. Returns true if it means to wait for that child.
    pub(super) fn hear_of_end(&mut self, child: &Zombie) -> bool {
        let signal = child.kin.exit_signal;
        self.hear_of_child(child.status.cause(signal, child.id), signal != 0);
        signal != libc::SIGCHLD || !self.signals.reaps_children()
    }

    fn hear_of_child(&mut self, cause: Cause, wants_signal: bool) {
        self.threads.wake_parents();
        if wants_signal && !self.signals.is_set_to_ignore(cause.signal) {
            // As under Linux, a signal for which there is no room is lost.
            let _ = self.receive(cause, None);
        }
    }
}

impl Family {
    /// Tells the parents of the processes that have stopped or continued since the last time.
    pub(super) fn notice_stops(&mut self, current: &mut ThreadGroup) {
        let changes = self.living(current).filter_map(|process| {
            let stop = process.signals.stopped_by();
            if stop.is_some() == process.kin.is_known_stopped || process.signals.is_being_killed() {
                return None;
            }
            let status = stop.map_or(Status::Continued, Status::Stopped);
            (process.kin.is_known_stopped, process.kin.news) = (stop.is_some(), Some(status));
            Some((process.kin.ids?.parent, status.cause(libc::SIGCHLD, process.id())))
        });
        for (parent, cause) in Vec::from_iter(changes) {
            if let Some(parent) = self.find(current, parent) {
                parent.hear_of_child(cause, parent.signals.wants_stops_of_children());
            }
        }
    }

    /// Lets the parent of a `vfork` go on, once the current process has run another program.
    pub fn notice_exec(&mut self, current: &mut ThreadGroup) {
        current.kin.has_run_program = true;
        if std::mem::take(&mut current.kin.holds_parent) {
            let parent = self.find(current, current.kin.parent());
            parent.into_iter().for_each(|parent| parent.threads.wake_parents());
        }
    }

    /// A child's id, its status and its CPU time. `None` if there is none yet, given `WNOHANG`.
    fn wait(
        &mut self,
        parent: &mut ThreadGroup,
        which: Which,
        options: i32,
    ) -> Result<Option<(u32, Status, Duration)>, Stall> {
        let (own, has) = (parent.id(), |option: i32| options & option != 0);
        let is_meant = |id: u32, kin: &Kin| {
            let is_clone = kin.exit_signal != libc::SIGCHLD;
            let is_named = match which {
                Which::Any => true,
                Which::Process(wanted) => id == wanted,
                Which::Group(wanted) => kin.group_and_session()[0] == wanted,
            };
            kin.is_child_of(own)
                && is_named
                && (has(libc::__WALL) || is_clone == has(libc::__WCLONE))
        };
        let ended = self.zombies.iter().position(|it| is_meant(it.id, &it.kin));
        if let Some(index) = ended.filter(|_| has(libc::WEXITED)) {
            let Zombie { id, status, cpu_time, .. } = self.zombies[index];
            if !has(libc::WNOWAIT) {
                self.zombies.remove(index);
                self.forget(id);
                parent.usage.of_children += cpu_time;
            }
            return Ok(Some((id, status, cpu_time)));
        }
        let mut has_child = false;
        for child in self.others_mut() {
            let id = child.id();
            if !is_meant(id, &child.kin) {
                continue;
            }
            has_child = true;
            if let Some(status) = child.kin.news.filter(|status| has(status.option())) {
                child.kin.news.take_if(|_| !has(libc::WNOWAIT));
                return Ok(Some((id, status, Duration::ZERO)));
            }
        }
        match has_child {
            false => Err(Errno::CHILD.into()),
            true if has(libc::WNOHANG) => Ok(None),
            true => Err(Wait::for_child().into()),
        }
    }
}

pub fn wait4(
    memory: &mut impl GuestMemory,
    family: &mut Family,
    group: &mut ThreadGroup,
    [id, status_address, options, usage, ..]: [u64; 6],
) -> Reply {
    let options = options as i32;
    if options & !(libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED | KINDS_OF_CHILD) != 0 {
        return Err(Errno::INVAL.into());
    }
    let which = match id as i32 {
        -1 => Which::Any,
        0 => Which::Group(group.kin.group_and_session()[0]),
        id @ 1.. => Which::Process(id as u32),
        id => Which::Group(id.unsigned_abs()),
    };
    let Some((id, status, time)) = family.wait(group, which, options | libc::WEXITED)? else {
        return Ok(0);
    };
    put(memory, status_address, &status.word())?;
    put(memory, usage, &usage_of_children(time)).and(Ok(id.into()))
}

pub fn waitid(
    memory: &mut impl GuestMemory,
    family: &mut Family,
    group: &mut ThreadGroup,
    [kind, id, info, options, usage, _]: [u64; 6],
) -> Reply {
    let options = options as i32;
    let known = EVENTS | libc::WNOHANG | libc::WNOWAIT | KINDS_OF_CHILD;
    let which = match (kind as u32, id as i32) {
        _ if options & !known != 0 || options & EVENTS == 0 => return Err(Errno::INVAL.into()),
        (libc::P_ALL, _) => Which::Any,
        (libc::P_PID, id @ 1..) => Which::Process(id as u32),
        (libc::P_PGID, 0) => Which::Group(group.kin.group_and_session()[0]),
        (libc::P_PGID, id @ 1..) => Which::Group(id as u32),
        _ => return Err(Errno::INVAL.into()),
    };
    let Some((id, status, time)) = family.wait(group, which, options)? else {
        return put(memory, info, &[0u64; 4]);
    };
    put(memory, usage, &usage_of_children(time))?;
    put(memory, info, &status.cause(libc::SIGCHLD, id).info())
}
