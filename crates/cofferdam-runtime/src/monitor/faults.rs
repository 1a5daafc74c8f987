//! Faults, and a guest's own handlers for them.
//!
//! A library may take a fault on purpose, as garbage collectors do. But a handler that only gives
//! up, or mends nothing, must neither hide the fault nor hang the host.

use super::{Monitor, Role};
use crate::arch::reg;
use crate::engine::Fault;
use crate::{Error, ErrorKind, Result};

/// A handler that has returned to the same fault this often in a row will do so for ever.
const MAX_FUTILE_RETURNS: u32 = 100;

#[derive(Default)]
pub(super) struct Faults {
    /// The one that a library's handler is dealing with, and the registers at that moment.
    in_handler: Option<Box<(Error, u64, [u64; reg::COUNT])>>,
    futile_returns: u32,
}

impl Faults {
    /// Hears of a system call, which may be what mends a fault unless it only reports it.
    pub fn note_call(&mut self, number: i64) {
        if !matches!(number, libc::SYS_rt_sigreturn | libc::SYS_write | libc::SYS_writev) {
            self.futile_returns = 0;
        }
    }

    /// Hears that a signal is unblocked, which is how `siglongjmp` leaves its handler.
    pub fn note_mask(&mut self, is_unblocked: impl Fn(i32) -> bool) {
        self.in_handler.take_if(|fault| fault.0.signal().is_some_and(is_unblocked));
    }

    pub fn note_return(&mut self, ip: u64, registers: &[u64; reg::COUNT]) {
        let is_futile =
            self.in_handler.take().is_some_and(|fault| (fault.1, &fault.2) == (ip, registers));
        self.futile_returns = if is_futile { self.futile_returns + 1 } else { 0 };
    }

    /// The fault, if the guest has ended while it was handling one.
    pub fn first_cause(&mut self, error: Error) -> Error {
        let gave_up =
            matches!(error.kind(), ErrorKind::Abort | ErrorKind::Exited | ErrorKind::Killed);
        std::mem::take(self).in_handler.filter(|_| gave_up).map_or(error, |fault| fault.0)
    }
}

impl Monitor {
    pub(super) fn fault(&mut self, fault: Fault) -> Result<()> {
        if !self.has_handler_for(&fault) || self.faults.futile_returns >= MAX_FUTILE_RETURNS {
            return Err(self.crashed(fault));
        }
        if self.process.role == Role::Library {
            let (error, cpu) = (self.crashed(fault.clone()), self.machine.cpu());
            self.faults.in_handler = Some(Box::new((error, cpu.ip, cpu.general)));
        }
        self.touched = true;
        self.handle_fault(&fault).map_err(|_| self.crashed(fault))
    }
}
