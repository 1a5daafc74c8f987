//! Faults, and a guest's own handlers for them.
//!
//! A library may take a fault on purpose, as garbage collectors do. But a handler that only gives
//! up, or mends nothing, must neither hide the fault nor hang the host.

use crate::arch::{Cpu, reg};
use crate::{Error, ErrorKind};

/// A handler that has returned to the same fault this often in a row will do so for ever.
const MAX_FUTILE_RETURNS: u32 = 100;

#[derive(Default)]
pub(in crate::monitor) struct Faults {
    in_handler: Option<Box<Handled>>,
    futile_returns: u32,
}

/// The fault that a library's handler is dealing with, and the registers at that fault.
struct Handled {
    report: Error,
    ip: u64,
    registers: [u64; reg::COUNT],
}

impl Faults {
    /// True if the guest's handler keeps returning to the same fault.
    pub fn is_futile(&self) -> bool {
        self.futile_returns >= MAX_FUTILE_RETURNS
    }

    pub fn note_handling(&mut self, report: Error, cpu: &Cpu) {
        self.in_handler = Some(Box::new(Handled { report, ip: cpu.ip, registers: cpu.general }));
    }

    /// Any system call may mend the fault, except those that only report it or return.
    pub fn note_call(&mut self, number: i64) {
        if !matches!(number, libc::SYS_rt_sigreturn | libc::SYS_write | libc::SYS_writev) {
            self.futile_returns = 0;
        }
    }

    /// Unblocking the fault's signal is how `siglongjmp` leaves the handler.
    pub(super) fn note_mask(&mut self, is_unblocked: impl Fn(i32) -> bool) {
        self.in_handler.take_if(|fault| fault.report.signal().is_some_and(is_unblocked));
    }

    pub(super) fn note_return(&mut self, to: &Cpu) {
        let is_same = |fault: Box<Handled>| fault.ip == to.ip && fault.registers == to.general;
        let is_futile = self.in_handler.take().is_some_and(is_same);
        self.futile_returns = if is_futile { self.futile_returns + 1 } else { 0 };
    }

    /// Replaces `error` with the fault's report, if the guest gave up while it was handling one.
    pub fn first_cause(&mut self, error: Error) -> Error {
        let gave_up =
            matches!(error.kind(), ErrorKind::Abort | ErrorKind::Exited | ErrorKind::Killed);
        std::mem::take(self).in_handler.filter(|_| gave_up).map_or(error, |fault| fault.report)
    }
}
