//! What the kernel would know of the guest, apart from its memory and its files.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use super::signals::Signals;
use super::system::{Limits, Usage};
use super::threads::{Thread, Threads};

/// Ids that the monitor makes up. Linux has none so high, and a CPU clock's number has room for
/// none higher.
pub(super) const MADE_UP_IDS: Range<u32> = 1 << 22..1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Library,
    /// A whole program, in a host that has other work.
    Program,
    /// A whole program that has the host's process to itself, as under `cofferdam run`.
    Owner,
}

/// Where the loader has put things.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub stack: Range<u64>,
    /// The start of the inaccessible pages below the stack, into which it can be extended.
    pub stack_reserve: u64,
    /// From the start of the `brk` heap to the break.
    pub heap: Range<u64>,
    /// Where the search for free address space starts.
    pub mappings: u64,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary_vector: Range<u64>,
}

#[derive(Clone)]
pub(super) struct Process {
    pub role: Role,
    pub layout: Layout,
    pub threads: Threads,
    pub signals: Signals,
    pub limits: Limits,
    pub usage: Usage,
    /// A library's is chosen when first asked for. A new one tells random generators to reseed.
    pub chosen_id: Option<u32>,
}

impl Process {
    pub fn new(role: Role, policy: &crate::Policy) -> Self {
        // A program goes by its host's id, so that the number that it tells others reaches it.
        let chosen_id = (role != Role::Library).then(std::process::id);
        let (blocked, ignored) = match role {
            // As in any service, it gets `EPIPE`.
            Role::Library => (0, 1 << (libc::SIGPIPE - 1)),
            Role::Program => (0, 0),
            Role::Owner => cofferdam_os::host::start::inherited_signals(),
        };
        let mut threads = Threads::new(chosen_id.unwrap_or_else(fresh_id));
        threads.all[0].blocked_signals = blocked;
        Self {
            role,
            layout: Layout::default(),
            threads,
            signals: Signals::ignoring(ignored),
            limits: Limits::new(policy),
            usage: Usage::default(),
            chosen_id,
        }
    }

    pub fn id(&mut self) -> u32 {
        *self.chosen_id.get_or_insert_with(fresh_id)
    }

    /// Whether a system call means this process by `id`.
    pub fn is_called(&mut self, id: u64) -> bool {
        id as u32 == 0 || self.thread_called(id as u32).is_some()
    }

    /// The first thread also answers to the process's id, as it does under Linux.
    pub fn thread_called(&mut self, id: u32) -> Option<&mut Thread> {
        let id = if id == self.id() { self.threads.all[0].id } else { id };
        self.threads.find(id)
    }

    /// What `gettid` gives thread number `index`.
    pub fn id_of_thread(&mut self, index: usize) -> u32 {
        if self.threads.all[index].is_first { self.id() } else { self.threads.all[index].id }
    }

    /// Whether something may fall due while one thread computes.
    pub fn needs_alarm(&self) -> bool {
        self.threads.len() > 1 || self.signals.timers.any_is_running()
    }
}

/// Differs from every id in this process's recent past, and almost surely from other hosts'.
pub(super) fn fresh_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let host = std::process::id().wrapping_mul(0x9e37_79b1);
    let count = host.wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
    MADE_UP_IDS.start + count % (MADE_UP_IDS.end - MADE_UP_IDS.start)
}
