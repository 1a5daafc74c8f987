//! The guest's threads: their state, and the calls that start and end them.

use std::time::Duration;

use rustix::io::Errno;

use super::Monitor;
use super::process::fresh_id;
use super::signal_frame::AlternateStack;
use super::signals::Pending;
use super::syscall::{Reply, Syscall, Wait};
use crate::Refusal;
use crate::arch::{Cpu, linux, reg};
use crate::memory::GuestMemory;

pub type ThreadId = u32;

/// What a thread shares with the others, which is all that the monitor can offer.
const SHARED: i32 =
    libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
const OPTIONAL: i32 = libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_SETTID
    | libc::CLONE_CHILD_CLEARTID
    | libc::CLONE_SYSVSEM
    | libc::CLONE_DETACHED
    | libc::CSIGNAL;

/// A thread's name: up to 15 bytes, padded with NULs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Name(pub [u8; 16]);

impl Name {
    pub fn new(text: &[u8]) -> Self {
        let mut name = Self::default();
        name.0[..15].iter_mut().zip(text).for_each(|(to, from)| *to = *from);
        name
    }

    pub fn text(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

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
    /// The id that the C library keeps for it.
    pub id: ThreadId,
    /// It started the process, so `gettid` gives it the process's id.
    pub is_first: bool,
    pub name: Name,
    pub cpu_time: Duration,
    /// Its registers, while they are not in the machine.
    pub cpu: Option<Box<Cpu>>,
    pub state: State,
    pub blocked_signals: u64,
    pub pending_signals: Pending,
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
}

impl Threads {
    /// One thread, named as the host's is.
    pub fn new(id: ThreadId) -> Self {
        let name = Name::new(rustix::thread::name().unwrap_or_default().as_bytes());
        let all = vec![Thread { id, is_first: true, name, ..Thread::default() }];
        Self { all, current: 0, turn_is_over: false, current_id: id }
    }

    /// Leaves one new thread, with the running one's signals, for a program that is about to start.
    pub fn start_over(&mut self, id: ThreadId, name: Name) {
        let Thread { blocked_signals, pending_signals, cpu_time, .. } =
            self.all.swap_remove(self.current);
        *self = Self::new(id);
        let first = std::mem::take(&mut self.all[0]);
        self.all[0] = Thread { name, blocked_signals, pending_signals, cpu_time, ..first };
    }

    pub fn running(&self) -> &Thread {
        &self.all[self.current]
    }

    pub fn rename_current(&mut self, id: ThreadId) {
        (self.all[self.current].id, self.current_id) = (id, id);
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
}

impl Monitor {
    /// The registers of the threads that are not in the machine.
    pub fn stopped_threads(&self) -> impl Iterator<Item = &Cpu> {
        self.process.threads.all.iter().filter_map(|thread| thread.cpu.as_deref())
    }

    pub(super) fn thread_mut(&mut self) -> &mut Thread {
        self.touched = true;
        &mut self.process.threads.all[self.process.threads.current]
    }

    /// Puts thread number `index` in the machine.
    pub(super) fn switch_to(&mut self, index: usize) {
        let Some(mut cpu) = self.process.threads.all[index].cpu.take() else { return };
        self.account_cpu_time();
        let threads = &mut self.process.threads;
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
        if !has(libc::CLONE_THREAD) {
            return self.refuse_process();
        }
        if flags as i32 & !OPTIONAL != SHARED {
            return self.unsupported("a thread that shares less than others do", Errno::INVAL);
        }
        if self.policy.is_private {
            // The registers of a thread that waits for its turn are in the host's memory.
            return self.unsupported("starting a thread in a private domain", Errno::AGAIN);
        }
        if self.process.threads.len() >= self.policy.max_threads {
            self.record.refuse(Refusal::Limit("max_threads"));
            return Err(Errno::AGAIN.into());
        }
        // Linux does not hold root to this limit.
        let is_root = rustix::process::getuid().is_root();
        if !is_root
            && self.process.threads.len() as u64 >= self.process.limits.of(libc::RLIMIT_NPROC)
        {
            return Err(Errno::AGAIN.into());
        }
        self.alarm();
        let id = loop {
            let id = fresh_id();
            if self.process.threads.find(id).is_none() {
                break id;
            }
        };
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
            name: self.thread_mut().name,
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
        self.abandon_robust_mutexes(self.process.threads.current);
        let thread = self.thread_mut();
        thread.state = State::Gone;
        let address = thread.clear_on_exit;
        if self.machine.memory.write_value(address, &0u32).is_ok() {
            self.wake_waiters(address, 1, u32::MAX);
        }
    }
}
