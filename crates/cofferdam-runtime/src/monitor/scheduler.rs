//! Chooses the guest thread to run, and sleeps when none can.

use std::time::Instant;

use rustix::event::{PollFd, poll};
use rustix::io::Errno;
use rustix::time::Timespec;

use super::alarm::NEVER;
use super::syscall::Wait;
use super::threads::{State, Thread, ThreadId};
use super::{Monitor, Role};
use crate::{Error, Result};

impl Monitor {
    /// Leaves a thread in the machine that can go on, or returns `false` if that thread is
    /// `caller` and it has returned already.
    pub(super) fn schedule(&mut self, caller: ThreadId) -> Result<bool> {
        loop {
            self.attend()?;
            if self.files.has_signal_descriptors() {
                self.alarm();
                self.files.exchange_signals(&mut self.process);
                self.arm();
            }
            if self.process.signals.is_stopped {
                self.sleep()?;
                continue;
            }
            let threads = &mut self.process.threads;
            let must_yield = std::mem::take(&mut threads.turn_is_over);
            if must_yield || !matches!(threads.all[threads.current].state, State::Ready) {
                if self.process.role == Role::Library && threads.find(caller).is_none() {
                    return Err(self.exited(0));
                }
                match self.next_to_run(caller) {
                    Some(index) => self.switch_to(index),
                    None => {
                        self.sleep()?;
                        continue;
                    }
                }
            }
            let threads = &mut self.process.threads;
            match std::mem::take(&mut threads.all[threads.current].state) {
                State::Returned => return Ok(false),
                State::Blocked(blocked) => self.retry(blocked.0, &blocked.1)?,
                State::Ready | State::Gone => {}
            }
            let threads = &self.process.threads;
            if matches!(threads.all[threads.current].state, State::Ready) {
                self.deliver_signals()?;
                if !self.process.signals.is_stopped {
                    return Ok(true);
                }
            }
        }
    }

    /// The first thread after the current one that has anything to do.
    fn next_to_run(&self, caller: ThreadId) -> Option<usize> {
        let (threads, now) = (&self.process.threads, Instant::now());
        let can_run = |thread: &Thread| match &thread.state {
            State::Ready => true,
            State::Returned => thread.id == caller,
            State::Gone => false,
            State::Blocked(blocked) => {
                let wait = &blocked.1;
                wait.until.is_some_and(|until| until <= now)
                    || self.process.interrupting_signal(thread, wait.mask).is_some()
                    || (!wait.descriptors.is_empty() && wait_for([wait], Some(now)) != Ok(0))
            }
        };
        let mut order = (1..=threads.len()).map(|step| (threads.current + step) % threads.len());
        order.find(|&index| can_run(&threads.all[index]))
    }

    fn sleep(&mut self) -> Result<()> {
        let waits = self.process.threads.all.iter().filter_map(|thread| match &thread.state {
            State::Blocked(blocked) if !self.process.signals.is_stopped => Some(&blocked.1),
            _ => None,
        });
        let for_signals = self.files.signalling_descriptors();
        let waits = waits.chain(&for_signals);
        let until = waits.clone().filter_map(|wait| wait.until).min();
        // A program may be waiting for a signal from outside.
        let can_be_woken = self.process.role != Role::Library
            || until.is_some()
            || self.process.signals.timers.next_due(false) != NEVER;
        if !can_be_woken && waits.clone().all(|wait| wait.futex.is_some()) {
            return Err(self.deadlocked());
        }
        if let Some(alarm) = &self.alarm {
            // There is no turn to end meanwhile.
            alarm.arm(self.next_due(alarm));
        }
        let woken = wait_for(waits, until);
        self.turn_ends = NEVER;
        self.arm();
        match woken {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::system("wait for the guest's descriptors", errno)),
        }
    }
}

/// The number of descriptors that are ready.
fn wait_for<'a>(
    waits: impl IntoIterator<Item = &'a Wait>,
    until: Option<Instant>,
) -> Result<usize, Errno> {
    let descriptors = waits.into_iter().flat_map(|wait| &wait.descriptors);
    let mut descriptors: Vec<_> =
        descriptors.map(|(file, events)| PollFd::new(file, *events)).collect();
    let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
    poll(&mut descriptors, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref())
}
