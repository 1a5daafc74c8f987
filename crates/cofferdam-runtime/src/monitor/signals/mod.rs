//! The guest's own signals: their actions, and which are waiting for whom. None of them is a signal
//! of the host's.

pub(super) mod calls;
mod delivery;
mod faults;
mod frame;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;

pub(super) use self::delivery::{deliver, deliver_all, start_fault_handler};
pub(super) use self::faults::Faults;
use self::frame::AlternateStack;
pub(super) use self::frame::Cause;
use super::threads::{RunState, Thread, ThreadGroup, ThreadId};

pub(super) const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

pub(super) const UNSTOPPABLE: u64 = bit(libc::SIGKILL) | bit(libc::SIGSTOP);

// What signals do by default, if not end the process.
const HARMLESS: u64 =
    bit(libc::SIGCHLD) | bit(libc::SIGURG) | bit(libc::SIGWINCH) | bit(libc::SIGCONT);
const STOPPING: u64 =
    bit(libc::SIGSTOP) | bit(libc::SIGTSTP) | bit(libc::SIGTTIN) | bit(libc::SIGTTOU);

/// True if a process that this signal ends has crashed, and was not just told to stop.
pub(super) fn is_crash(signal: i32) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP].contains(&signal)
}

const FIRST_REAL_TIME: i32 = 32;

const DEFAULT: u64 = libc::SIG_DFL as u64;
const IGNORE: u64 = libc::SIG_IGN as u64;

/// The kernel's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

impl Action {
    fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag as u32) != 0
    }
}

/// Signals that have been sent and not yet taken, oldest first.
#[derive(Clone, Debug, Default)]
struct Pending {
    set: u64,
    causes: Vec<Cause>,
}

impl Pending {
    fn add(&mut self, cause: Cause) {
        self.set |= bit(cause.signal);
        self.causes.push(cause);
    }

    fn take(&mut self, signal: i32) -> Option<Cause> {
        let cause = self.causes.remove(self.causes.iter().position(|it| it.signal == signal)?);
        self.set = self.causes.iter().fold(0, |set, other| set | bit(other.signal));
        Some(cause)
    }

    fn discard(&mut self, signals: u64) {
        self.set &= !signals;
        self.causes.retain(|cause| signals & bit(cause.signal) == 0);
    }
}

/// The signal state of one thread.
#[derive(Clone, Debug, Default)]
pub(super) struct ThreadSignals {
    blocked: u64,
    pending: Pending,
    alternate_stack: AlternateStack,
}

impl ThreadSignals {
    pub fn blocking(blocked: u64) -> Self {
        Self { blocked, ..Self::default() }
    }

    pub fn blocked(&self) -> u64 {
        self.blocked
    }

    pub fn for_child(&self) -> Self {
        Self { pending: Pending::default(), ..*self }
    }

    pub fn after_exec(self) -> Self {
        Self { alternate_stack: AlternateStack::default(), ..self }
    }
}

/// The signal state that all threads of a process share.
#[derive(Clone, Debug)]
pub(super) struct Signals {
    actions: Arc<[Action; 64]>,
    /// The signals that wait for whichever thread does not block them.
    pending: Pending,
    /// The signal that has stopped every thread until `SIGCONT` comes.
    stopped_by: Option<i32>,
}

impl Signals {
    pub fn ignoring(set: u64) -> Self {
        let (pending, stopped_by) = Default::default();
        let mut signals = Self { actions: Arc::new([Action::zeroed(); 64]), pending, stopped_by };
        for signal in (1..=64).filter(|&signal| set & bit(signal) != 0) {
            signals.action_mut(signal).handler = IGNORE;
        }
        signals
    }

    fn action(&self, signal: i32) -> Action {
        self.actions[signal as usize - 1]
    }

    fn action_mut(&mut self, signal: i32) -> &mut Action {
        &mut Arc::make_mut(&mut self.actions)[signal as usize - 1]
    }

    /// Resets the actions for `execve`. Ignored signals stay ignored.
    pub fn forget_handlers(&mut self) {
        for action in Arc::make_mut(&mut self.actions) {
            let handler = if action.handler == IGNORE { IGNORE } else { DEFAULT };
            *action = Action { handler, ..Action::zeroed() };
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped_by.is_some()
    }

    pub fn stopped_by(&self) -> Option<i32> {
        self.stopped_by
    }

    pub fn is_being_killed(&self) -> bool {
        self.pending.set & bit(libc::SIGKILL) != 0
    }

    pub fn for_child(&self) -> Self {
        Self { actions: self.actions.clone(), pending: Pending::default(), stopped_by: None }
    }

    pub fn is_set_to_ignore(&self, signal: i32) -> bool {
        self.action(signal).handler == IGNORE
    }

    /// True if children that end are to leave nothing to wait for.
    pub fn reaps_children(&self) -> bool {
        self.is_set_to_ignore(libc::SIGCHLD) || self.action(libc::SIGCHLD).has(libc::SA_NOCLDWAIT)
    }

    pub fn wants_stops_of_children(&self) -> bool {
        !self.action(libc::SIGCHLD).has(libc::SA_NOCLDSTOP)
    }

    /// True if the handler of `signal` has `SA_RESTART`.
    pub fn restarts_calls(&self, signal: i32) -> bool {
        self.action(signal).has(libc::SA_RESTART)
    }

    pub fn has_handler(&self, signal: i32) -> bool {
        self.action(signal).handler > IGNORE
    }

    /// The signals that are set to be ignored, and those that have handlers.
    pub fn dispositions(&self) -> [u64; 2] {
        let set = |test: fn(u64) -> bool| {
            (1..=64).filter(|&signal| test(self.action(signal).handler)).map(bit).sum()
        };
        [set(|handler| handler == IGNORE), set(|handler| handler > IGNORE)]
    }

    fn ignores(&self, signal: i32) -> bool {
        let handler = self.action(signal).handler;
        handler == IGNORE || (handler == DEFAULT && HARMLESS & bit(signal) != 0)
    }
}

impl ThreadGroup {
    /// The pending signals of `thread`, and those of the whole process.
    pub fn waiting_for(&self, thread: &Thread) -> [u64; 2] {
        let own = thread.signals.pending.set | self.timers.pending(Some(thread.id()));
        [own, self.signals.pending.set | self.timers.pending(None)]
    }

    /// True if a handler would run at once for `signal` in the running thread.
    pub fn handles(&self, signal: i32) -> bool {
        self.threads.running().signals.blocked & bit(signal) == 0
            && self.signals.has_handler(signal)
    }

    /// Sends a signal to one thread, or else to whichever will have it.
    pub fn raise(&mut self, cause: Cause, to: Option<ThreadId>) -> Result<(), Errno> {
        let signal = cause.signal;
        match signal {
            libc::SIGCONT | libc::SIGKILL => {
                self.signals.stopped_by = None;
                self.discard_signals(STOPPING);
            }
            _ if STOPPING & bit(signal) != 0 => self.discard_signals(bit(libc::SIGCONT)),
            _ => {}
        }
        let queues = self.threads.iter().map(|thread| &thread.signals.pending);
        let queued: usize = queues.chain([&self.signals.pending]).map(|it| it.causes.len()).sum();
        let is_full = queued as u64 >= self.limits.of(libc::RLIMIT_SIGPENDING);
        let pending = match to {
            Some(id) => &mut self.thread_called(id).ok_or(Errno::SRCH)?.signals.pending,
            None => &mut self.signals.pending,
        };
        if signal >= FIRST_REAL_TIME && is_full && cause.code != libc::SI_USER {
            return Err(Errno::AGAIN);
        }
        if pending.set & bit(signal) == 0 || (signal >= FIRST_REAL_TIME && !is_full) {
            pending.add(cause);
        }
        Ok(())
    }

    /// Sends the running thread the signal that goes with its call's failure.
    pub fn raise_here(&mut self, signal: i32) {
        let cause = Cause::from_process(signal, libc::SI_USER, self.id());
        // The thread exists, and only a real-time signal can find the queue full.
        let _ = self.raise(cause, Some(self.threads.running_id()));
    }

    /// Sends signals from the host. Their sender's id is zero, as for one in another namespace.
    pub fn raise_from_outside(&mut self, signals: u64) {
        // Of a stop and a `SIGCONT` that came together, the order is lost. Going on is the safer.
        let continuing = signals & bit(libc::SIGCONT);
        for signal in members(signals & !continuing).chain(members(continuing)) {
            // A signal from `kill` is never refused.
            let _ = self.raise(Cause::from_process(signal, libc::SI_USER, 0), None);
        }
    }

    fn discard_signals(&mut self, signals: u64) {
        self.signals.pending.discard(signals);
        self.threads.iter_mut().for_each(|thread| thread.signals.pending.discard(signals));
    }

    /// The signals that wait for `thread`. As under Linux, the first thread is preferred for those
    /// of the whole process: interpreters run handlers there alone, and must be woken for them.
    fn pending_for(&self, thread: &Thread) -> u64 {
        let first = self.threads.first();
        let left_by_first = match first.state() {
            _ if first.id() == thread.id() => u64::MAX,
            RunState::Ready => first.signals.blocked,
            RunState::Blocked(blocked) => blocked.wait.mask.unwrap_or(first.signals.blocked),
            RunState::Returned | RunState::Gone => u64::MAX,
        };
        let [own, shared] = self.waiting_for(thread);
        own | shared & left_by_first
    }

    /// The signals that the running thread could take.
    pub fn pending_here(&self) -> u64 {
        let [own, shared] = self.waiting_for(self.threads.running());
        own | shared
    }

    /// The signal that `thread` must act on, under `mask` or else its own.
    pub fn interrupting_signal(&self, thread: &Thread, mask: Option<u64>) -> Option<i32> {
        let blocked = mask.unwrap_or(thread.signals.blocked) & !UNSTOPPABLE;
        members(self.pending_for(thread) & !blocked).find(|&signal| {
            !self.signals.ignores(signal) || thread.signals.blocked & bit(signal) != 0
        })
    }

    /// True if the host's thread may block in the kernel: no other guest thread may be ready, and no
    /// signal is due. The watchdog interrupts such a wait.
    pub fn may_wait_in_kernel(&self) -> bool {
        !self.kin.has_company
            && self.threads.iter().filter(|thread| thread.is_ready()).count() == 1
            && self.interrupting_signal(self.threads.running(), None).is_none()
    }

    /// Takes the lowest of these signals that is pending for the running thread.
    pub fn accept_signal(&mut self, signals: u64) -> Option<Cause> {
        let signal = members(self.pending_here() & signals).next()?;
        // The timer that sent the signal, if one did, can now send another.
        self.request_rearm();
        let (timers, thread) = (&mut self.timers, self.threads.running_mut());
        (thread.signals.pending.take(signal))
            .or_else(|| timers.take(signal, Some(thread.id())))
            .or_else(|| self.signals.pending.take(signal))
            .or_else(|| timers.take(signal, None))
    }
}

fn members(set: u64) -> impl Iterator<Item = i32> {
    let without_lowest = |&set: &u64| Some(set & set.wrapping_sub(1));
    let sets = std::iter::successors(Some(set), without_lowest).take_while(|&set| set != 0);
    sets.map(|set| set.trailing_zeros() as i32 + 1)
}

pub(super) fn valid(signal: u64) -> Result<i32, Errno> {
    Some(signal as i32).filter(|signal| (1..=64).contains(signal)).ok_or(Errno::INVAL)
}
