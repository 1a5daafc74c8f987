//! What the threads of one process share, apart from its pages and its files.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Thread, ThreadId, Threads};
use crate::Policy;
use crate::arch::Cpu;
use crate::loader::Layout;
use crate::memory::GuestMemory;
use crate::monitor::family::Kin;
use crate::monitor::signals::{Signals, ThreadSignals, bit};
use crate::monitor::system::Limits;
use crate::monitor::time::timers::Timers;
use crate::monitor::time::usage::Usage;

/// The ids that the monitor makes up. Linux gives out none so high, and the number of a CPU clock
/// has room for none higher.
pub const MADE_UP_IDS: Range<u32> = 1 << 22..1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Library,
    /// A whole program in a host that has other work, or any guest's child.
    Program,
    /// A whole program that has the host's process to itself, as under `cofferdam run`.
    Owner,
}

/// A plain value: a checkpoint holds a clone. The public fields can be borrowed apart, and each
/// guards its own.
#[derive(Clone)]
pub(in crate::monitor) struct ThreadGroup {
    pub layout: Layout,
    pub threads: Threads,
    pub signals: Signals,
    pub timers: Timers,
    pub limits: Limits,
    pub usage: Usage,
    pub kin: Kin,
    /// How many CPUs the guest sees, and how many of its threads run at once.
    pub cpus: u32,
    role: Role,
    /// The process id. A library's is chosen when first asked for, and anew for each life, which
    /// tells random generators to reseed.
    id: Option<u32>,
    /// The time at which the guest must next be interrupted may have changed.
    must_rearm: bool,
}

impl ThreadGroup {
    pub fn new(role: Role, policy: &Policy) -> Self {
        // A program has its host's id, so that other processes can reach it by that number.
        let id = (role != Role::Library).then(std::process::id);
        let (blocked, ignored) = match role {
            // A library gets `EPIPE`, as it would in a typical service.
            Role::Library => (0, bit(libc::SIGPIPE)),
            Role::Program => (0, 0),
            Role::Owner => cofferdam_os::host::start::inherited_signals(),
        };
        Self {
            layout: Layout::default(),
            threads: Threads::new(id.unwrap_or_else(fresh_id), ThreadSignals::blocking(blocked)),
            signals: Signals::ignoring(ignored),
            timers: Timers::default(),
            limits: Limits::new(policy),
            usage: Usage::default(),
            kin: Kin::default(),
            cpus: cpus_for(role, policy),
            role,
            id,
            must_rearm: false,
        }
    }

    /// A child, whose one thread starts with the registers `cpu`.
    pub fn fork(&self, id: u32, kin: Kin, cpu: Box<Cpu>, clear_on_exit: u64) -> Self {
        Self {
            layout: Layout::default(),
            threads: self.threads.for_child(id, cpu, clear_on_exit),
            signals: self.signals.for_child(),
            timers: Timers::default(),
            limits: self.limits.clone(),
            usage: Usage::default(),
            kin,
            cpus: self.cpus,
            role: Role::Program,
            id: Some(id),
            must_rearm: false,
        }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// A bit for each of the guest's CPUs.
    pub fn all_cpus(&self) -> u64 {
        u64::MAX >> (u64::BITS - self.cpus)
    }

    pub fn affinity_of(&self, thread: &Thread) -> u64 {
        self.all_cpus() & !thread.forbidden_cpus
    }

    pub fn id(&mut self) -> u32 {
        *self.id.get_or_insert_with(fresh_id)
    }

    pub fn forget_id(&mut self) {
        self.id = None;
    }

    /// True if `id`, as an argument of a system call, means this process.
    pub fn is_called(&mut self, id: u64) -> bool {
        id as u32 == 0 || self.thread_called(id as u32).is_some()
    }

    /// Finds a thread. The first one also answers to the process's id, as it does under Linux.
    pub fn thread_called(&mut self, id: u32) -> Option<&mut Thread> {
        let id = if id == self.id() { self.threads.first().id } else { id };
        self.threads.find(id)
    }

    /// The result of `gettid` for the running thread.
    pub fn running_tid(&mut self) -> u32 {
        if self.threads.running().is_first { self.id() } else { self.threads.running_id() }
    }

    /// The result of `gettid` for each thread that has not ended.
    pub fn tids(&mut self) -> impl Iterator<Item = u32> {
        let own = self.id();
        let alive = self.threads.iter().filter(|thread| !thread.is_gone());
        alive.map(move |thread| if thread.is_first { own } else { thread.id })
    }

    /// Changes the id of the running thread, in the C library's record too. Returns false if
    /// nothing has changed.
    pub fn rename_running_thread(&mut self, new: ThreadId, memory: &mut impl GuestMemory) -> bool {
        let Thread { id: old, clear_on_exit: address, .. } = *self.threads.running();
        let is_renamed = old != new
            && memory.read_value(address) == Ok(old)
            && memory.write_value(address, &new).is_ok();
        if is_renamed {
            (self.threads.running_mut().id, self.threads.running_id) = (new, new);
            self.timers.rename_thread(old, new);
        }
        is_renamed
    }

    /// True if something may fall due while one thread computes.
    pub fn needs_alarm(&self) -> bool {
        self.takes_turns() || self.timers.any_is_running()
    }

    /// True if the monitor must look in on a thread that only computes.
    pub fn takes_turns(&self) -> bool {
        self.threads.len() > 1 || self.kin.has_company || self.layout.has_unreserved_memory
    }

    /// Has the scheduler set the alarm again before the guest runs.
    pub fn request_rearm(&mut self) {
        self.must_rearm = true;
    }

    pub fn take_rearm_request(&mut self) -> bool {
        std::mem::take(&mut self.must_rearm)
    }
}

/// A private guest has one CPU, since a thread's registers reach a lane through the host's memory.
fn cpus_for(role: Role, policy: &Policy) -> u32 {
    let default = if role == Role::Library { 1 } else { usize::MAX };
    match policy.cpus.unwrap_or(default) {
        wanted if wanted <= 1 || policy.is_private => 1,
        wanted => {
            let hosts = std::thread::available_parallelism().map_or(1, usize::from);
            wanted.min(hosts).min(u64::BITS as usize) as u32
        }
    }
}

/// An id that differs from all recent ones in this host, and almost surely from other hosts'.
pub fn fresh_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let host = std::process::id().wrapping_mul(0x9e37_79b1);
    let count = host.wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
    MADE_UP_IDS.start + count % (MADE_UP_IDS.end - MADE_UP_IDS.start)
}
