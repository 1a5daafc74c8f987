//! The guest's threads, and the futexes on which they wait.

pub(super) mod calls;
pub(super) mod futex;
mod group;
pub(super) mod robust;

use std::time::{Duration, Instant};

pub use self::group::Role;
pub(super) use self::group::{MADE_UP_IDS, ThreadGroup, fresh_id};
use super::signals::ThreadSignals;
use super::syscall::{Syscall, Wait};
use crate::arch::Cpu;
use crate::engine::Machine;

pub type ThreadId = u32;

/// Up to 15 bytes, padded with NULs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ThreadName(pub [u8; 16]);

impl ThreadName {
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
pub(super) enum RunState {
    #[default]
    Ready,
    Blocked(Box<BlockedCall>),
    /// The thread has returned from a call that is not the innermost.
    Returned,
    Gone,
}

/// A system call that is made again when its wait is over.
#[derive(Clone, Debug)]
pub(super) struct BlockedCall {
    pub call: Syscall,
    pub wait: Wait,
}

/// Most fields change only in the thread's own system calls. Other threads write `state` and the
/// result register when they wake a futex, add pending `signals`, and set `name` through `/proc`.
#[derive(Clone, Debug, Default)]
pub(super) struct Thread {
    pub name: ThreadName,
    pub signals: ThreadSignals,
    /// The id that the C library keeps for the thread.
    id: ThreadId,
    /// The thread started the process, so `gettid` gives it the process's id.
    is_first: bool,
    state: RunState,
    /// The registers. `None` for the running thread, whose registers are in the machine.
    cpu: Option<Box<Cpu>>,
    cpu_time: Duration,
    /// The address of the futex to clear and wake when the thread ends.
    clear_on_exit: u64,
    /// The head of the list of robust mutexes that the thread holds.
    robust_list: u64,
}

impl Thread {
    pub fn id(&self) -> ThreadId {
        self.id
    }

    pub fn state(&self) -> &RunState {
        &self.state
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.state, RunState::Ready)
    }

    /// True if the thread has this id, and has not ended.
    pub fn is(&self, id: ThreadId) -> bool {
        self.id == id && !self.is_gone()
    }

    fn is_gone(&self) -> bool {
        matches!(self.state, RunState::Gone)
    }

    /// What the thread is blocked on.
    pub fn wait(&self) -> Option<&Wait> {
        match &self.state {
            RunState::Blocked(blocked) => Some(&blocked.wait),
            _ => None,
        }
    }

    /// The registers, unless the thread is the running one.
    pub fn saved_cpu(&self) -> Option<&Cpu> {
        self.cpu.as_deref()
    }

    pub fn cpu_time(&self) -> Duration {
        self.cpu_time
    }

    pub fn charge(&mut self, cpu_time: Duration) {
        self.cpu_time += cpu_time;
    }
}

/// Oldest first. One thread is *running*: its registers are in the machine, even if it is blocked.
#[derive(Clone, Debug)]
pub(super) struct Threads {
    all: Vec<Thread>,
    running: usize,
    /// A copy of the running thread's id, which saves every call a load.
    running_id: ThreadId,
}

impl Threads {
    /// One thread, named as the host's is.
    fn new(id: ThreadId, signals: ThreadSignals) -> Self {
        let name = ThreadName::new(rustix::thread::name().unwrap_or_default().as_bytes());
        Self::only(Thread { id, name, signals, ..Thread::default() })
    }

    fn only(first: Thread) -> Self {
        Self { running: 0, running_id: first.id, all: vec![Thread { is_first: true, ..first }] }
    }

    /// Leaves one new thread for a program that is about to start. It inherits the running thread's
    /// signals and CPU time.
    pub fn start_over(&mut self, id: ThreadId, name: ThreadName) {
        let Thread { signals, cpu_time, .. } = self.all.swap_remove(self.running);
        let signals = signals.after_exec();
        *self = Self::only(Thread { id, name, signals, cpu_time, ..Thread::default() });
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Thread> {
        self.all.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Thread> {
        self.all.iter_mut()
    }

    pub fn first(&self) -> &Thread {
        &self.all[0]
    }

    pub fn running(&self) -> &Thread {
        &self.all[self.running]
    }

    pub fn running_mut(&mut self) -> &mut Thread {
        &mut self.all[self.running]
    }

    #[inline(always)]
    pub fn running_id(&self) -> ThreadId {
        self.running_id
    }

    pub fn find(&mut self, id: ThreadId) -> Option<&mut Thread> {
        self.all.iter_mut().find(|thread| thread.is(id))
    }

    /// Sets the running thread's state.
    pub fn set_state(&mut self, state: RunState) {
        self.running_mut().state = state;
    }

    /// Makes the running thread ready, and returns the state that it had.
    pub fn take_state(&mut self) -> RunState {
        std::mem::take(&mut self.running_mut().state)
    }

    /// The next thread in round-robin order that passes `test`. The running one is tried last.
    pub fn next_where(&self, test: impl Fn(&Thread) -> bool) -> Option<ThreadId> {
        let (before, after) = self.all.split_at(self.running + 1);
        after.iter().chain(before).find(|thread| test(thread)).map(Thread::id)
    }

    /// The one thread of a child, which is yet to be [resumed](Self::resume).
    fn for_child(&self, id: ThreadId, cpu: Box<Cpu>) -> Self {
        let Thread { name, signals, .. } = self.running();
        let signals = signals.for_child();
        Self::only(Thread { id, name: *name, signals, cpu: Some(cpu), ..Thread::default() })
    }

    pub fn end_all(&mut self) {
        self.all.iter_mut().for_each(|thread| thread.state = RunState::Gone);
    }

    /// Has the threads that are waiting for a child look again.
    pub fn wake_parents(&mut self) {
        for thread in &mut self.all {
            if let RunState::Blocked(blocked) = &mut thread.state
                && blocked.wait.is_for_child
            {
                blocked.wait.until = Some(Instant::now());
            }
        }
    }

    /// Takes the running thread's registers out of the machine, which another process may need.
    pub fn suspend(&mut self, machine: &Machine) {
        self.running_mut().cpu = Some(Box::new(machine.cpu().clone()));
    }

    pub fn resume(&mut self, machine: &mut Machine) {
        if let Some(cpu) = self.running_mut().cpu.take() {
            machine.cpu_mut().clone_from(&cpu);
            machine.switched_stack();
        }
    }

    /// Puts another thread's registers in the machine, and forgets the threads that have ended.
    pub fn switch_to(&mut self, id: ThreadId, machine: &mut Machine) {
        let Some(mut cpu) = self.find(id).and_then(|thread| thread.cpu.take()) else { return };
        std::mem::swap(&mut *cpu, machine.cpu_mut());
        self.running_mut().cpu = Some(cpu);
        self.all.retain(|thread| !thread.is_gone());
        self.running = self.all.iter().take_while(|thread| thread.cpu.is_some()).count();
        self.running_id = id;
        machine.switched_stack();
    }
}
