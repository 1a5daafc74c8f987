//! The process engine: guest code runs natively, in a child process that holds nothing else.
//!
//! All of a domain's state is in the host: its registers in a [`Cpu`], and what it has written in a
//! file that the child maps. So a child is disposable. One is started when there is code to run,
//! and killed whenever something must be taken away from it for certain.

mod child;
mod files;
mod slot;
mod spin;
pub(crate) mod sys;

use std::time::Duration;

use self::child::{Child, Lost};
use self::slot::Slot;
use super::process::sys::cpu::{self, Modes};
use super::process::sys::mailbox::{Command, Mailbox, Report};
use super::process::sys::{Access, Signal, TRAMPOLINES};
use super::{EngineState, Exit, Fault, Runner, TRAMPOLINE_BYTES, TRAMPOLINE_STRIDE};
use crate::arch::Cpu;
use crate::arch::Registers;
use crate::memory::{self, AddressSpace, MemoryManager};
use crate::{Error, ErrorKind, Policy, Result};

const _: () = assert!(TRAMPOLINES.end - TRAMPOLINES.start == TRAMPOLINE_BYTES);
const _: () = assert!(sys::TRAMPOLINE_STRIDE == TRAMPOLINE_STRIDE);

/// Boxed, so that the other engines' slots stay small.
pub(crate) type ProcessSlot = Box<Slot>;

pub(super) struct Supervisor {
    /// The child was killed for ignoring an interrupt, and took the guest's registers with it.
    lost_registers: bool,
    is_private: bool,
}

impl Supervisor {
    pub fn new(policy: &Policy) -> Result<(Self, memory::Slot)> {
        let page = rustix::param::page_size();
        if page as u64 != memory::PAGE {
            let message = format!("this kernel has {page}-byte pages: use one with 4 KiB pages");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let slot =
            Slot::new(policy).map_err(|cause| Error::system("make a domain's memory", cause))?;
        Ok((
            Self { lost_registers: false, is_private: policy.is_private },
            memory::Slot::Process(Box::new(slot)),
        ))
    }

    /// Never inlined, to keep it out of the other engines' call paths.
    #[inline(never)]
    fn run(&mut self, memory: &mut MemoryManager, entry: Entry) -> Exit {
        if self.lost_registers {
            return Exit::Failed(Lost::Deaf.into());
        }
        let slot = memory.slot.process();
        let left = slot.ready().map(|(child, cpu)| exchange(child, cpu, entry));
        if self.is_private {
            cofferdam_os::scrub::wipe_traces(None);
        }
        match left {
            Ok(Ok(None)) => Exit::through_trampoline(slot.cpu().ip - TRAMPOLINES.start),
            Ok(Ok(Some(signal))) => after_signal(signal, memory),
            Ok(Err(lost)) => {
                slot.end_child();
                // The interrupt may have been for a deadline, which is for the monitor to report.
                self.lost_registers = matches!(lost, Lost::Deaf);
                if self.lost_registers { Exit::Paused } else { Exit::Failed(lost.into()) }
            }
            Err(error) => Exit::Failed(error),
        }
    }
}

#[derive(Clone, Copy)]
enum Entry {
    Call(u64),
    Answer,
    Resume,
}

/// Runs the guest until it meets a signal, or else is at a trampoline.
#[inline(never)]
fn exchange(child: &mut Child, cpu: &mut Cpu, entry: Entry) -> Result<Option<Signal>, Lost> {
    let has_modes = child.modes.take().is_some_and(|modes| Modes::of(cpu) == Some(modes));
    let command = put_entry(&child.mailbox, cpu, entry, has_modes).map_err(Lost::System)?;
    match child.run(command)? {
        Report::Returned => cpu::take_return(&child.mailbox, cpu),
        Report::Callback => cpu::take_callback(&child.mailbox, cpu),
        Report::Signal => {
            return cpu::take_signal(&child.mailbox, cpu).map(Some).ok_or(Lost::Tampered);
        }
        Report::StepsTaken | Report::Nonsense => return Err(Lost::Tampered),
    }
    child.modes = Modes::of(cpu);
    if TRAMPOLINES.contains(&cpu.ip) { Ok(None) } else { Err(Lost::Tampered) }
}

#[inline]
fn put_entry(
    mailbox: &Mailbox,
    cpu: &mut Cpu,
    entry: Entry,
    has_modes: bool,
) -> rustix::io::Result<Command> {
    let quick = match entry {
        Entry::Call(function) => {
            cpu::put_call(mailbox, cpu, function);
            Some(Command::Call)
        }
        Entry::Answer => {
            cpu::put_answer(mailbox, cpu);
            Some(Command::Answer)
        }
        Entry::Resume => None,
    };
    match quick {
        Some(command) if has_modes => Ok(command),
        _ => cpu::put_frame(mailbox, cpu, quick).and(Ok(Command::Restore)),
    }
}

fn after_signal(signal: Signal, memory: &mut MemoryManager) -> Exit {
    let fault = match signal {
        Signal::Syscall => return Exit::Syscall,
        Signal::Sent => return Exit::Paused,
        Signal::ForeignSyscall => Fault {
            detail: Some("a system call for another CPU".into()),
            ..Fault::new(ErrorKind::IllegalInstruction, libc::SIGILL, libc::SI_KERNEL)
        },
        Signal::Fault { signal, code, access } => {
            let kind = |access| match access {
                Access::Read => ErrorKind::BadRead,
                Access::Write => ErrorKind::BadWrite,
                Access::Execute => ErrorKind::BadJump,
            };
            Fault::of_signal(signal, code, access.map(|(how, at)| (kind(how), at)), memory)
        }
    };
    match fault.is_first_write(memory) {
        // Through the monitor, or a guest that made such faults up would never meet its deadline.
        Ok(true) => Exit::Paused,
        Ok(false) => fault.into(),
        Err(error) => Exit::Failed(error),
    }
}

impl Runner for Supervisor {
    #[inline(always)]
    fn call(
        &mut self,
        memory: &mut MemoryManager,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit {
        memory.slot.process().cpu_mut().set_call(arguments, sp);
        self.run(memory, Entry::Call(function))
    }

    fn answer(&mut self, memory: &mut MemoryManager) -> Exit {
        self.run(memory, Entry::Answer)
    }

    fn resume(&mut self, memory: &mut MemoryManager) -> Exit {
        self.run(memory, Entry::Resume)
    }

    #[inline(never)]
    fn roll_back(&mut self, memory: &mut MemoryManager, _: &EngineState) -> Result<()> {
        // A child that had been taken over would outlive any change to its memory.
        memory.slot.process().end_child();
        self.lost_registers = false;
        let is_new = memory.slot.process().replace_if_lost();
        if is_new.map_err(|cause| Error::system("make a domain's memory", cause))? {
            memory.loosen(memory.usable());
        }
        memory.roll_back().map_err(|cause| Error::system("roll back", cause))
    }

    fn adopt_after_fork(&mut self, memory: &mut MemoryManager) -> Result<()> {
        memory.slot.process().end_child();
        Ok(())
    }

    fn cpu_time(&mut self, memory: &mut MemoryManager) -> Duration {
        memory.slot.process().cpu_time()
    }

    fn memory_elsewhere(&mut self, memory: &mut MemoryManager) -> u64 {
        memory.slot.process().written()
    }

    fn inherit_priority(&mut self, memory: &mut MemoryManager) {
        memory.slot.process().end_child();
    }

    fn hold_still(&mut self, memory: &mut MemoryManager) {
        memory.slot.process().hold_child();
    }

    fn forget_registers(&mut self, memory: &mut MemoryManager) -> Option<usize> {
        memory.slot.process().forget_registers();
        None
    }
}
