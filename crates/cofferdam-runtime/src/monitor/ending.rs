//! The ways in which a guest's run can end badly, each made into an error.

use super::Monitor;
use crate::arch::reg;
use crate::engine::Fault;
use crate::memory::{GuestMemory, Rights};
use crate::report::Crash;
use crate::{Error, ErrorKind};

/// How much of the stack a report keeps, for its backtrace.
const STACK_BYTES: u64 = 16 << 10;

/// How far from the stack pointer an access can be and still be part of a frame.
const LARGEST_FRAME: u64 = 1 << 20;

impl Monitor {
    #[cold]
    pub(super) fn crashed(&mut self, fault: Fault) -> Error {
        let is_access = matches!(fault.kind, ErrorKind::BadRead | ErrorKind::BadWrite);
        let overflowed =
            is_access && fault.address.is_some_and(|address| self.is_past_stack(address));
        let kind = if overflowed { ErrorKind::StackOverflow } else { self.or_starved(fault.kind) };
        let Fault { address, signal, detail, .. } = fault;
        Error::from(Crash { address, signal: Some(signal), detail, ..self.crash(kind) })
    }

    #[cold]
    pub(super) fn killed(&mut self, signal: i32) -> Error {
        let kind = match signal {
            libc::SIGABRT => self.or_starved(crate::report::kind_of_abort(self.record.stderr())),
            // A handler that reports a fault then raises it again.
            libc::SIGSEGV | libc::SIGBUS | libc::SIGILL => self.or_starved(ErrorKind::Killed),
            _ => ErrorKind::Killed,
        };
        Error::from(Crash { signal: Some(signal), ..self.crash(kind) })
    }

    #[cold]
    pub(super) fn exited(&mut self, status: i32) -> Error {
        self.files.refuse_leftovers(&mut self.record);
        Error::from(Crash { exit_status: Some(status & 0xff), ..self.crash(ErrorKind::Exited) })
    }

    #[cold]
    pub(super) fn timed_out(&mut self) -> Error {
        let detail = Some(format!("after {:?}", self.deadline.timeout()).into());
        Error::from(Crash { detail, ..self.crash(ErrorKind::Timeout) })
    }

    #[cold]
    pub(super) fn cancelled(&mut self) -> Error {
        Error::from(self.crash(ErrorKind::Cancelled))
    }

    #[cold]
    pub(super) fn deadlocked(&mut self) -> Error {
        Error::from(self.crash(ErrorKind::Deadlock))
    }

    /// An ending that the host decided on, with the guest's state at this moment.
    #[cold]
    pub fn ended(&mut self, kind: ErrorKind, detail: String) -> Error {
        Error::from(Crash { detail: Some(detail.into()), ..self.crash(kind) })
    }

    /// The guest has called an address that stands for no callback.
    #[cold]
    pub fn bad_jump(&mut self) -> Error {
        self.crashed(Fault::jump(self.machine.cpu().ip))
    }

    /// A crash that follows a refused allocation is most likely its result.
    fn or_starved(&self, kind: ErrorKind) -> ErrorKind {
        if self.starved { ErrorKind::OutOfMemory } else { kind }
    }

    /// Whether `address` is in the frame of a function that has run off the low end of its stack.
    fn is_past_stack(&self, address: u64) -> bool {
        let (sp, table) = (self.machine.cpu().general[reg::SP], self.machine.memory.table());
        let is_guard = |address| table.at(address).is_some_and(|mapping| mapping.rights.is_empty());
        let stack = &self.process.layout.stack;
        let is_in_frame = address.wrapping_sub(sp.wrapping_sub(4096)) < LARGEST_FRAME;
        let is_below_first =
            address < stack.start && sp < stack.end && sp > self.process.layout.heap.end;
        is_in_frame && (is_below_first || (is_guard(address) && (address < sp || is_guard(sp))))
    }

    pub(super) fn crash(&mut self, kind: ErrorKind) -> Crash {
        let refusals = self.refusals().to_vec();
        let (registers, stack) = match self.machine.cpu().general {
            _ if self.policy.is_private => Default::default(),
            registers => (registers, self.stack_from(registers[reg::SP])),
        };
        Crash {
            kind,
            address: None,
            signal: None,
            exit_status: None,
            detail: None,
            registers,
            ip: self.machine.cpu().ip,
            stack,
            modules: self.machine.modules(),
            stderr: self.record.stderr().to_vec(),
            missing_grants: self.record.missing_grants().len().min(refusals.len()),
            refusals,
        }
    }

    /// The top of the stack. After an overflow its first part is not there, and reads as zeros.
    fn stack_from(&self, sp: u64) -> Vec<u8> {
        let (memory, wanted) = (&self.machine.memory, sp..sp.saturating_add(STACK_BYTES));
        let mut mappings = memory.table().overlapping(&wanted).iter();
        let Some(mapping) = mappings.find(|mapping| mapping.rights.contains(Rights::READ)) else {
            return Vec::new();
        };
        let start = mapping.range.start.max(sp);
        let mut stack = vec![0; (mapping.range.end.min(wanted.end) - sp) as usize];
        memory.read(start, &mut stack[(start - sp) as usize..]).map(|()| stack).unwrap_or_default()
    }
}
