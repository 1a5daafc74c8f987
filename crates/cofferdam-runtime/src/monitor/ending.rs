//! The ways in which a guest's run can end badly, and the report that each one gets.

use super::Monitor;
use crate::arch::reg;
use crate::engine::{Fault, Machine, Memory};
use crate::loader::Layout;
use crate::memory::{GuestMemory, Rights};
use crate::report::Crash;
use crate::{Error, ErrorKind};

/// How much of the stack a report keeps, for its backtrace.
const STACK_BYTES: u64 = 16 << 10;

/// How far from the stack pointer an access can be and still be part of a frame.
const LARGEST_FRAME: u64 = 1 << 20;

#[derive(Debug)]
pub(super) enum Ending {
    Fault(Fault),
    /// With this signal.
    Killed(i32),
    /// With this status.
    Exited(i32),
    /// It has written more than its limit, in memory for which no call could be refused.
    OutOfMemory,
    TimedOut,
    Cancelled,
    /// With an explanation, unless every thread is waiting for a futex.
    Deadlock(Option<&'static str>),
    /// A grant is missing.
    Refused,
}

impl Monitor {
    /// Makes the error for an ending, from the guest's state at this moment.
    #[cold]
    pub(super) fn report(&mut self, ending: Ending) -> Error {
        // A child that has ended has nothing to do with it.
        if self.process.group().kin.has_ended()
            && let Err(error) = self.return_to_first()
        {
            return error;
        }
        self.describe(ending).into()
    }

    /// Like [`report`](Self::report), without what concerns the whole domain.
    pub(super) fn report_of_child(&mut self, ending: Ending) -> Error {
        let (refusals, missing_grants, children) = Default::default();
        Crash { refusals, missing_grants, children, ..self.describe(ending) }.into()
    }

    fn describe(&mut self, ending: Ending) -> Crash {
        // A crash that follows a refused allocation is most likely its result.
        let is_starved = self.record.is_starved();
        let or_starved = |kind| if is_starved { ErrorKind::OutOfMemory } else { kind };
        match ending {
            Ending::Fault(Fault { kind, address, signal, detail, .. }) => {
                let (machine, layout) = (self.process.machine(), &self.process.group().layout);
                let overflowed = matches!(kind, ErrorKind::BadRead | ErrorKind::BadWrite)
                    && address.is_some_and(|address| is_past_stack(machine, layout, address));
                let kind = if overflowed { ErrorKind::StackOverflow } else { or_starved(kind) };
                Crash { address, signal: Some(signal), detail, ..self.crash(kind) }
            }
            Ending::Killed(signal) => {
                let kind = match signal {
                    libc::SIGABRT => or_starved(crate::report::kind_of_abort(self.record.stderr())),
                    // A handler that reports a fault then raises its signal again.
                    libc::SIGSEGV | libc::SIGBUS | libc::SIGILL => or_starved(ErrorKind::Killed),
                    _ => ErrorKind::Killed,
                };
                Crash { signal: Some(signal), ..self.crash(kind) }
            }
            Ending::Exited(status) => {
                self.process.files().refuse_leftovers(&mut self.record);
                Crash { exit_status: Some(status & 0xff), ..self.crash(ErrorKind::Exited) }
            }
            Ending::OutOfMemory => {
                let option = cofferdam_options::Interface::current().option("memory");
                let detail =
                    Some(format!("it has written more than its limit: raise {option}").into());
                Crash { detail, signal: Some(libc::SIGKILL), ..self.crash(ErrorKind::OutOfMemory) }
            }
            Ending::TimedOut => {
                let detail = Some(format!("after {:?}", self.control.deadline().timeout()).into());
                Crash { detail, ..self.crash(ErrorKind::Timeout) }
            }
            Ending::Cancelled => self.crash(ErrorKind::Cancelled),
            Ending::Deadlock(why) => {
                Crash { detail: why.map(Into::into), ..self.crash(ErrorKind::Deadlock) }
            }
            Ending::Refused => self.crash(ErrorKind::Refused),
        }
    }

    /// The error for an ending that the host has decided on.
    #[cold]
    pub fn ended(&mut self, kind: ErrorKind, detail: String) -> Error {
        Error::from(Crash { detail: Some(detail.into()), ..self.crash(kind) })
    }

    /// The error for a guest that has called a trampoline with no callback behind it.
    #[cold]
    pub fn bad_jump(&mut self) -> Error {
        self.report(Ending::Fault(Fault::jump(self.cpu().ip)))
    }

    fn crash(&mut self, kind: ErrorKind) -> Crash {
        let refusals = self.refusals().to_vec();
        let (registers, stack) = match self.cpu().general {
            _ if self.policy.is_private => Default::default(),
            registers => (registers, stack_from(self.memory(), registers[reg::SP])),
        };
        Crash {
            kind,
            address: None,
            signal: None,
            exit_status: None,
            detail: None,
            registers,
            ip: self.cpu().ip,
            stack,
            modules: self.modules(),
            stderr: self.record.stderr().to_vec(),
            missing_grants: self.record.missing_grants().len().min(refusals.len()),
            refusals,
            children: self.record.child_reports().to_vec(),
        }
    }
}

/// True if `address` is in the frame of a function that has run off the low end of its stack.
fn is_past_stack(machine: &Machine, layout: &Layout, address: u64) -> bool {
    let (sp, table) = (machine.cpu().general[reg::SP], machine.memory.table());
    let is_guard = |address| table.at(address).is_some_and(|mapping| mapping.rights.is_empty());
    let is_in_frame = address.wrapping_sub(sp.wrapping_sub(4096)) < LARGEST_FRAME;
    let is_below_first =
        address < layout.stack.start && sp < layout.stack.end && sp > layout.heap.end;
    is_in_frame && (is_below_first || (is_guard(address) && (address < sp || is_guard(sp))))
}

/// Copies the top of the stack. After an overflow its first part is unmapped, and reads as zeros.
fn stack_from(memory: &Memory, sp: u64) -> Vec<u8> {
    let wanted = sp..sp.saturating_add(STACK_BYTES);
    let mut mappings = memory.table().overlapping(&wanted).iter();
    let Some(mapping) = mappings.find(|mapping| mapping.rights.contains(Rights::READ)) else {
        return Vec::new();
    };
    let start = mapping.range.start.max(sp);
    let mut stack = vec![0; (mapping.range.end.min(wanted.end) - sp) as usize];
    memory.read(start, &mut stack[(start - sp) as usize..]).map(|()| stack).unwrap_or_default()
}
