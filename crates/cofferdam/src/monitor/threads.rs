//! The guest's threads: their state, and the calls that start and end them.

use rustix::io::Errno;

use super::Monitor;
use super::signal_frame::AlternateStack;
use super::syscall::{Reply, Syscall, Wait};
use crate::Refusal;
use crate::arch::{Cpu, linux, reg};
use crate::memory::GuestMemory;

pub(crate) type ThreadId = u32;

/// The first thread's id is the same in every copy of a domain, since glibc remembers it.
const FIRST_ID: ThreadId = 2;
pub(super) const ID_LIMIT: ThreadId = 1 << 22;

#[derive(Clone, Debug, Default)]
pub(super) enum State {
    #[default]
    Ready,
    Blocked(Box<(Syscall, Wait)>),
    /// It has returned from a call that is not the innermost.
    Returned,
    Gone,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Thread {
    pub id: ThreadId,
    /// Its registers, while they are not in the machine.
    pub cpu: Option<Box<Cpu>>,
    pub state: State,
    pub blocked_signals: u64,
    pub pending_signals: u64,
    pub alternate_stack: AlternateStack,
    /// The word to clear and wake when it ends.
    pub clear_on_exit: u64,
    /// The head of its list of robust mutexes.
    pub robust_list: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Threads {
    pub all: Vec<Thread>,
    pub current: usize,
    pub turn_is_over: bool,
    /// Kept apart from `all` for the path that every call takes.
    current_id: ThreadId,
    last_id: ThreadId,
}

impl Threads {
    pub fn new() -> Self {
        let all = vec![Thread { id: FIRST_ID, ..Thread::default() }];
        Self { all, current: 0, turn_is_over: false, current_id: FIRST_ID, last_id: FIRST_ID }
    }

    /// Leaves one new thread, with the running one's signals, for a program that is about to start.
    pub fn start_over(&mut self, id: ThreadId) {
        let Thread { blocked_signals, pending_signals, .. } = self.all[self.current];
        let all = vec![Thread { id, blocked_signals, pending_signals, ..Thread::default() }];
        *self = Self { all, current_id: id, ..Self::new() };
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    pub fn current_id(&self) -> ThreadId {
        self.current_id
    }

    pub fn find(&mut self, id: ThreadId) -> Option<&mut Thread> {
        self.all.iter_mut().find(|thread| thread.id == id && !matches!(thread.state, State::Gone))
    }

    fn unused_id(&mut self) -> ThreadId {
        loop {
            self.last_id = (self.last_id + 1) % ID_LIMIT;
            if self.last_id > FIRST_ID && self.find(self.last_id).is_none() {
                return self.last_id;
            }
        }
    }
}

impl Monitor {
    pub(super) fn thread_mut(&mut self) -> &mut Thread {
        self.touched = true;
        &mut self.process.threads.all[self.process.threads.current]
    }

    /// Puts thread number `index` in the machine.
    pub(super) fn switch_to(&mut self, index: usize) {
        let threads = &mut self.process.threads;
        let Some(mut cpu) = threads.all[index].cpu.take() else { return };
        std::mem::swap(&mut *cpu, self.machine.cpu_mut());
        threads.all[threads.current].cpu = Some(cpu);
        threads.current_id = threads.all[index].id;
        threads.all.retain(|thread| !matches!(thread.state, State::Gone));
        threads.current = threads.all.iter().take_while(|thread| thread.cpu.is_some()).count();
        self.touched = true;
        self.machine.switched_stack();
    }

    pub(super) fn clone(&mut self, arguments: [u64; 6]) -> Reply {
        let [flags, stack, parent_id, child_id, tls] = linux::clone_arguments(arguments);
        let has = |flag: i32| flags & flag as u64 != 0;
        if ![libc::CLONE_VM, libc::CLONE_THREAD, libc::CLONE_SIGHAND].into_iter().all(has) {
            return self.refuse_process();
        }
        if self.policy.is_private {
            // The registers of a thread that waits for its turn are in the host's memory.
            return self.unsupported("starting a thread in a private domain", Errno::AGAIN);
        }
        if self.process.threads.len() >= self.policy.max_threads.min(ID_LIMIT as usize / 2) {
            self.record.refuse(Refusal::Limit("max_threads"));
            return Err(Errno::AGAIN.into());
        }
        self.alarm().map_err(|_| Errno::AGAIN)?;
        let id = self.process.threads.unused_id();
        for (flag, address) in
            [(libc::CLONE_PARENT_SETTID, parent_id), (libc::CLONE_CHILD_SETTID, child_id)]
        {
            if has(flag) {
                self.machine.memory.write_value(address, &id)?;
            }
        }
        let mut cpu = Box::new(self.machine.cpu().clone());
        (cpu.general[reg::RESULT], cpu.general[reg::SP]) = (0, stack);
        if has(libc::CLONE_SETTLS) {
            cpu.thread_pointer = tls;
        }
        let thread = Thread {
            id,
            cpu: Some(cpu),
            blocked_signals: self.thread_mut().blocked_signals,
            clear_on_exit: if has(libc::CLONE_CHILD_CLEARTID) { child_id } else { 0 },
            ..Thread::default()
        };
        self.process.threads.all.push(thread);
        self.arm();
        Ok(id.into())
    }

    /// Ends the running thread, which is not the last.
    pub(super) fn exit_thread(&mut self) {
        // As under Linux, a damaged list is followed as far as it goes.
        let _ = self.abandon_robust_mutexes();
        let thread = self.thread_mut();
        thread.state = State::Gone;
        let address = thread.clear_on_exit;
        if self.machine.memory.write_value(address, &0u32).is_ok() {
            self.wake(address, 1, u32::MAX);
        }
    }
}
