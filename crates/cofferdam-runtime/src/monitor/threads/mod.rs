//! The guest's threads, and the futexes on which they wait.

pub(super) mod calls;
pub(super) mod futex;
mod group;
pub(super) mod robust;
mod saved;

use std::time::{Duration, Instant};

pub use self::group::Role;
pub(super) use self::group::{MADE_UP_IDS, ThreadGroup, fresh_id};
use self::saved::Saved;
use super::signals::ThreadSignals;
use super::syscall::{Syscall, Wait};
use crate::arch::Cpu;
use crate::engine::{Fault, Machine};
use crate::memory::{BadAddress, PAGE};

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
    cpu: Option<Saved>,
    /// Where a private guest's thread has its registers saved.
    shelf: Option<u64>,
    /// The bit of the CPU that the thread has on a lane, or zero. Meanwhile `cpu` is out of date.
    pub away_on: u64,
    /// What the thread has met on a lane, and must act on before it runs again.
    pub fault: Option<Box<Fault>>,
    /// A bit for each CPU that the thread may not run on.
    pub forbidden_cpus: u64,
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

    /// The registers, unless the thread is the running one or is a private guest's.
    pub fn saved_cpu(&self) -> Option<&Cpu> {
        self.cpu.as_ref()?.in_host()
    }

    pub fn is_away(&self) -> bool {
        self.away_on != 0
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
    /// The thread whose turn it is, though one that is back from a lane may have displaced it.
    pub turn: ThreadId,
}

impl Threads {
    /// One thread, named as the host's is.
    fn new(id: ThreadId, signals: ThreadSignals) -> Self {
        let name = ThreadName::new(rustix::thread::name().unwrap_or_default().as_bytes());
        Self::only(Thread { id, name, signals, ..Thread::default() })
    }

    fn only(first: Thread) -> Self {
        Self {
            running: 0,
            running_id: first.id,
            turn: first.id,
            all: vec![Thread { is_first: true, ..first }],
        }
    }

    /// Leaves one new thread for a program that is about to start. It inherits the running thread's
    /// signals, CPUs and CPU time.
    pub fn start_over(&mut self, id: ThreadId, name: ThreadName) {
        let Thread { signals, cpu_time, forbidden_cpus, .. } = self.all.swap_remove(self.running);
        let signals = signals.after_exec();
        *self =
            Self::only(Thread { id, name, signals, cpu_time, forbidden_cpus, ..Thread::default() });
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

    /// In round-robin order, from the thread whose turn it is, or else from the one after it.
    pub fn in_turn(&self, from_next: bool) -> impl Iterator<Item = &Thread> {
        let turn = self.all.iter().position(|it| it.id == self.turn).unwrap_or(self.running);
        let (before, after) = self.all.split_at(turn + usize::from(from_next));
        after.iter().chain(before)
    }

    /// True if the thread is ready, and is running neither here nor on a lane.
    pub fn is_waiting_for_cpu(&self, thread: &Thread) -> bool {
        thread.is_ready() && !thread.is_away() && thread.id != self.running_id
    }

    /// Hears that a thread is back from a lane, with new registers if it has run.
    pub fn come_back(&mut self, id: ThreadId, cpu: Option<Box<Cpu>>, fault: Option<Box<Fault>>) {
        if let Some(thread) = self.find(id) {
            thread.cpu = cpu.map(Saved::InHost).or(thread.cpu.take());
            (thread.away_on, thread.fault) = (0, fault);
        }
    }

    /// The one thread of a child, which is yet to be [resumed](Self::resume).
    fn for_child(&self, id: ThreadId, cpu: Box<Cpu>, clear_on_exit: u64) -> Self {
        let &Thread { name, forbidden_cpus, ref signals, .. } = self.running();
        let (signals, cpu) = (signals.for_child(), Some(Saved::InHost(cpu)));
        Self::only(Thread {
            id,
            name,
            signals,
            cpu,
            forbidden_cpus,
            clear_on_exit,
            ..Thread::default()
        })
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
        self.running_mut().cpu = Some(Saved::InHost(Box::new(machine.cpu().clone())));
    }

    pub fn resume(&mut self, machine: &mut Machine) {
        if let Some(Saved::InHost(cpu)) = self.running_mut().cpu.take() {
            machine.cpu_mut().clone_from(&cpu);
            machine.switched_stack();
        }
    }

    /// Puts another thread's registers in the machine, and forgets the threads that have ended.
    /// Fails if the guest has unmapped a shelf.
    pub fn switch_to(&mut self, id: ThreadId, machine: &mut Machine) -> Result<(), BadAddress> {
        let Some(Thread { cpu: Some(next), shelf, .. }) = self.find(id) else { return Ok(()) };
        let last = machine.cpu().clone();
        let next = next.load(*shelf, &machine.memory)?;
        self.running_mut().cpu =
            Some(Saved::new(&last, self.running().shelf, &mut machine.memory)?);
        *machine.cpu_mut() = next;
        self.find(id).into_iter().for_each(|thread| thread.cpu = None);
        for shelf in self.all.extract_if(.., |it| it.is_gone()).filter_map(|it| it.shelf) {
            // A failure only wastes the page.
            let _ = machine.memory.unmap(shelf..shelf + PAGE);
        }
        self.running = self.all.iter().take_while(|thread| thread.cpu.is_some()).count();
        self.running_id = id;
        machine.switched_stack();
        Ok(())
    }
}
