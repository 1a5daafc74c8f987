//! Starting a process: `fork`, `vfork`, and a `clone` that makes no thread.

use rustix::io::Errno;

use super::{Ids, Kin, SpaceId};
use crate::arch::reg;
use crate::engine::Memory;
use crate::memory::{Denied, GuestMemory, limit_in_force};
use crate::monitor::files::Request;
use crate::monitor::mappings::{note_denial, share_anonymous_memory};
use crate::monitor::process::Parts;
use crate::monitor::syscall::{Reply, Syscall, Wait};
use crate::monitor::threads::fresh_id;
use crate::monitor::{Monitor, Role};
use crate::{Refusal, Result};

const VFORK: i32 = libc::CLONE_VM | libc::CLONE_VFORK;

const OPTIONAL: i32 = libc::CLONE_VFORK
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_SETTID
    | libc::CLONE_CHILD_CLEARTID
    | libc::CLONE_PIDFD
    | libc::CLONE_UNTRACED
    | libc::CSIGNAL;

/// A program's limit, unless its policy has one.
const PROCESSES_FOR_A_PROGRAM: usize = 128;

/// The arguments of `clone`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fork {
    pub flags: i32,
    pub stack: u64,
    pub parent_id: u64,
    pub child_id: u64,
    pub tls: u64,
}

impl Fork {
    pub fn plain() -> Self {
        Self { flags: libc::SIGCHLD, ..Self::default() }
    }

    pub fn borrowing() -> Self {
        Self { flags: VFORK | libc::SIGCHLD, ..Self::default() }
    }

    fn has(&self, flag: i32) -> bool {
        self.flags & flag != 0
    }
}

impl Monitor {
    /// The outer error ends the call, and the reply is the parent's.
    pub(in crate::monitor) fn fork(&mut self, fork: Fork, call: &mut Syscall) -> Result<Reply> {
        let child = match call.child {
            Some(child) => child,
            None => match self.start_child_with_handle(fork, call)? {
                Ok(child) => *call.child.insert(child),
                Err(errno) => return Ok(Err(errno.into())),
            },
        };
        let mut others = self.family.get_or_insert_default().others_mut();
        Ok(match others.any(|it| it.kin.holds_parent && it.id() == child) {
            // No handler may run on a stack that the child is using.
            true => Err(Wait { mask: Some(u64::MAX), ..Wait::for_child() }.into()),
            false => Ok(child.into()),
        })
    }

    /// Gives the parent a descriptor for the child too, if it has asked for one.
    fn start_child_with_handle(
        &mut self,
        fork: Fork,
        call: &mut Syscall,
    ) -> Result<Result<u32, Errno>> {
        if !fork.has(libc::CLONE_PIDFD) {
            return self.start_child(fork);
        }
        let mut request = self.request(call);
        let event = match request.memory.check_writable(fork.parent_id, 4) {
            _ if fork.has(libc::CLONE_PARENT_SETTID) => Err(Errno::INVAL),
            Ok(()) => request.prepare_process_handle(false),
            Err(_) => Err(Errno::FAULT),
        };
        let event = match event {
            Ok(event) => event,
            Err(errno) => return Ok(Err(errno)),
        };
        Ok(self.start_child(fork)?.inspect(|&child| {
            let mut request = self.request(call);
            // The fork may have lowered the room for open files, and -1 stands for no descriptor.
            let fd = request.install_process_handle(event, child, 0).map_or(-1, |fd| fd as i32);
            let _checked_above = request.memory.write_value(fork.parent_id, &fd);
        }))
    }

    fn request<'a>(&'a mut self, call: &'a mut Syscall) -> Request<'a, Memory> {
        let Parts { machine, files, group, .. } = self.process.parts();
        Request { files, call, group, memory: &mut machine.memory, record: &mut self.record }
    }

    fn start_child(&mut self, fork: Fork) -> Result<Result<u32, Errno>> {
        if let Err(errno) = self.admit(fork) {
            return Ok(Err(errno));
        }
        // On its parent's stack, the child would overwrite the record of where `vfork` returns to.
        let can_borrow = fork.stack != 0 || !self.policy.checks_returns;
        let space = match fork.has(libc::CLONE_VM) && can_borrow {
            true => self.family.get_or_insert_default().spaces.share(),
            false => match self.copy_space()? {
                Ok(space) => space,
                Err(denied) => return Ok(Err(note_denial(&mut self.record, denied))),
            },
        };

        let (id, Parts { machine, group, .. }) = (fresh_id(), self.process.parts());
        let [process_group, session] = group.kin.group_and_session();
        let kin = Kin {
            ids: Some(Ids { parent: group.id(), group: process_group, session }),
            space,
            exit_signal: fork.flags & libc::CSIGNAL,
            holds_parent: fork.has(libc::CLONE_VFORK),
            ..Kin::default()
        };
        let mut cpu = Box::new(machine.cpu().clone());
        cpu.general[reg::RESULT] = 0;
        if fork.stack != 0 {
            cpu.general[reg::SP] = fork.stack;
        }
        if fork.has(libc::CLONE_SETTLS) {
            cpu.thread_pointer = fork.tls;
        }
        if fork.has(libc::CLONE_PARENT_SETTID) {
            // As under Linux, a bad address is no error.
            let _ = machine.memory.write_value(fork.parent_id, &id);
        }
        group.kin.has_company = true;
        group.request_rearm();
        let clear_on_exit = if fork.has(libc::CLONE_CHILD_CLEARTID) { fork.child_id } else { 0 };
        let group = group.fork(id, kin, cpu, clear_on_exit);
        let id_address = if fork.has(libc::CLONE_CHILD_SETTID) { fork.child_id } else { 0 };
        let child = self.process.fork(group, id_address, &self.policy);
        self.family.get_or_insert_default().waiting.push_back(Box::new(child));
        Ok(Ok(id))
    }

    /// Checks that the guest may have one more process, of this kind.
    fn admit(&mut self, fork: Fork) -> Result<(), Errno> {
        let default = if self.role == Role::Library { 1 } else { PROCESSES_FOR_A_PROGRAM };
        let limit = self.policy.max_processes.unwrap_or(default);
        if limit <= 1 {
            return self.record.refuse_outright(Refusal::Process);
        }
        if self.policy.is_private {
            // The registers of a process that waits for its turn are in the host's memory.
            let what = "starting a process in a private domain";
            return self.record.refuse_outright(Refusal::Unsupported(what.into()));
        }
        let shared = fork.flags & !OPTIONAL;
        if shared != 0 && (shared != libc::CLONE_VM || !fork.has(libc::CLONE_VFORK)) {
            return self.record.unsupported("that kind of process", Errno::INVAL);
        }
        if fork.flags & libc::CSIGNAL > 64 {
            return Err(Errno::INVAL);
        }
        let count = self.family.get_or_insert_default().len();
        if count >= limit {
            self.record.refuse(Refusal::Limit("max_processes"));
            return Err(Errno::AGAIN);
        }
        self.process.group().limits.admit_task(count)
    }

    fn copy_space(&mut self) -> Result<Result<SpaceId, Denied>> {
        let Self { process, family, control, record, policy, .. } = self;
        let Parts { machine, files, group, .. } = process.parts();
        if let Err(denied) = share_anonymous_memory(&mut machine.memory, files, record) {
            return Ok(Err(denied));
        }
        let spaces = &mut family.get_or_insert_default().spaces;
        let needed = spaces.weigh(machine, &group.layout);
        let limit = limit_in_force(machine.memory.limit());
        let room = limit.saturating_sub(machine.memory.elsewhere + needed);
        if needed + files.held() > room && needed + files.measure() > room {
            return Ok(Err(Denied::MemoryLimit));
        }
        spaces.copy(machine, (&group.layout, needed), policy, |machine| {
            control.is_about_to_end(machine)
        })
    }
}
