//! Acting on a signal: running its handler, or doing what it does by default.

use super::{DEFAULT, STOPPING, UNSTOPPABLE, bit, members};
use crate::engine::Fault;
use crate::monitor::signal_frame::Cause;
use crate::monitor::{Monitor, Role};
use crate::{ErrorKind, Result};

impl Monitor {
    /// Acts on the running thread's signals. Each handler's frame goes on top of the last.
    pub(in crate::monitor) fn deliver_signals(&mut self) -> Result<()> {
        loop {
            let thread = self.process.threads.running();
            let blocked = thread.blocked_signals;
            match members(self.process.pending_for(thread) & !blocked).next() {
                Some(signal) => self.deliver(signal, blocked)?,
                None => return Ok(()),
            }
        }
    }

    /// Acts on a pending signal. A handler runs with `blocked` and what its action adds to that.
    pub(in crate::monitor) fn deliver(&mut self, signal: i32, blocked: u64) -> Result<()> {
        let Some(cause) = self.accept_signal(bit(signal)) else { return Ok(()) };
        if self.process.signals.has_handler(signal) {
            self.run_handler(cause, blocked).map_err(|fault| self.crashed(fault))
        } else if self.process.signals.ignores(signal) {
            Ok(())
        } else if STOPPING & bit(signal) != 0 {
            self.stop(signal)
        } else {
            Err(self.killed(signal))
        }
    }

    pub(super) fn accept_signal(&mut self, signals: u64) -> Option<Cause> {
        let cause = self.process.accept_signal(signals)?;
        // A timer whose signal this was can send another now.
        self.arm();
        Some(cause)
    }

    fn stop(&mut self, signal: i32) -> Result<()> {
        match self.process.role {
            Role::Owner => cofferdam_os::thread::raise(signal),
            Role::Program => self.process.signals.is_stopped = true,
            Role::Library => {
                let detail = "it stopped itself with a signal, and nothing can continue a library";
                return Err(self.ended(ErrorKind::Deadlock, detail.into()));
            }
        }
        Ok(())
    }

    pub(in crate::monitor) fn has_handler_for(&self, fault: &Fault) -> bool {
        self.process.threads.running().blocked_signals & bit(fault.signal) == 0
            && self.process.signals.has_handler(fault.signal)
    }

    /// Readies the guest's handler for a fault to run.
    pub(in crate::monitor) fn handle_fault(&mut self, fault: &Fault) -> Result<(), Fault> {
        // Linux gives the instruction's address instead, except after a general protection fault.
        let instead = if fault.code == libc::SI_KERNEL { 0 } else { self.machine.cpu().ip };
        let detail = fault.address.unwrap_or(instead);
        let access = fault.address.and(Some(fault.kind));
        let cause = Cause { signal: fault.signal, code: fault.code, detail, value: 0, access };
        self.run_handler(cause, self.process.threads.running().blocked_signals)
    }

    fn run_handler(&mut self, cause: Cause, blocked: u64) -> Result<(), Fault> {
        let action = self.process.signals.action(cause.signal);
        self.push_signal_frame(cause, &action)?;
        let itself = if action.has(libc::SA_NODEFER) { 0 } else { bit(cause.signal) };
        self.thread_mut().blocked_signals = (blocked | action.mask | itself) & !UNSTOPPABLE;
        if action.has(libc::SA_RESETHAND) {
            self.process.signals.action_mut(cause.signal).handler = DEFAULT;
        }
        Ok(())
    }
}
