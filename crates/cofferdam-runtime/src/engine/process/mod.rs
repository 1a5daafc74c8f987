//! The process engine: guest code runs natively, in a child process that holds nothing else.
//!
//! All of a domain's state is in the host: its registers in a [`Cpu`], and what it has written in a
//! file that the child maps. So a child is disposable. One is started when there is code to run,
//! and killed whenever something must be taken away from it for certain. A rollback keeps it only
//! if the kernel confirms that it has stopped, and the stub has then reset it.

mod child;
mod files;
mod idle;
mod kept;
mod lane;
mod mirror;
mod slot;
mod spin;
mod sys;

use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::descriptor::NoHostCode;

use self::child::{Child, Lost};
use self::slot::Slot;
use self::sys::cpu::{self, Modes};
use self::sys::mailbox::{Command, Mailbox, Report};
use self::sys::{Access, Signal};
use super::backend::{Backend, Context, EngineState};
use super::layout::TRAMPOLINES;
use super::{Capabilities, Exit, Fault, Runner};
use crate::arch::{Cpu, Registers};
use crate::memory::{GuestMemory, MemoryManager, PAGE, Snapshot, limit_in_force};
use crate::{Engine, Error, ErrorKind, Policy, Result};

/// The slot and the registers are boxed, so that the other engines' domains stay small.
pub(super) struct ProcessBackend {
    memory: MemoryManager<Box<Slot>>,
    is_private: bool,
}

pub(super) struct GuestThread {
    cpu: Box<Cpu>,
    /// The child was killed for ignoring an interrupt, and took the thread's registers with it.
    has_lost_registers: bool,
}

impl Context for GuestThread {
    #[inline(always)]
    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    #[inline(always)]
    fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.cpu
    }
}

impl Backend for ProcessBackend {
    type Space = Box<Slot>;
    type Context = GuestThread;
    type Shared = ();

    const CAPABILITIES: Capabilities = Capabilities {
        engine: Engine::Process,
        hides_memory: true,
        checks_returns: false,
        hides_code_by_keys: true,
        reads_host_memory: false,
        has_real_addresses: false,
        has_own_process: true,
    };

    fn new(policy: &Policy, _: Option<&()>) -> Result<(Self, GuestThread)> {
        let page = rustix::param::page_size();
        if page as u64 != PAGE {
            let message = format!("this kernel has {page}-byte pages: use one with 4 KiB pages");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let slot = Slot::new(policy).map_err(cannot_make_memory)?;
        let memory = MemoryManager::new(Box::new(slot), policy);
        let thread = GuestThread { cpu: Box::new(Cpu::new()), has_lost_registers: false };
        Ok((Self { memory, is_private: policy.is_private }, thread))
    }

    #[inline(always)]
    fn memory(&self) -> &MemoryManager<Box<Slot>> {
        &self.memory
    }

    #[inline(always)]
    fn memory_mut(&mut self) -> &mut MemoryManager<Box<Slot>> {
        &mut self.memory
    }

    #[inline(always)]
    fn call(
        &mut self,
        thread: &mut GuestThread,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Exit {
        thread.cpu.set_call(arguments, sp);
        self.run(thread, Entry::Call(function))
    }

    fn answer(&mut self, thread: &mut GuestThread) -> Exit {
        self.run(thread, Entry::Answer)
    }

    fn resume(&mut self, thread: &mut GuestThread) -> Exit {
        self.run(thread, Entry::Resume)
    }

    fn runner(&mut self, _: &mut GuestThread, _: &Cpu, number: usize) -> Result<Option<Runner>> {
        let _scope = NoHostCode::enter();
        self.ready()?;
        Ok(Some(Box::new(self.memory.space.sibling(number)?)))
    }

    fn share(&mut self, _: &mut GuestThread, _: &Arc<Snapshot>) -> Result<()> {
        Ok(())
    }

    fn share_again((): &()) {}

    fn adopt_checkpoint(&mut self, _: &Arc<EngineState>) -> Result<()> {
        self.memory.space.end_child();
        Ok(())
    }

    #[inline(never)]
    fn roll_back(&mut self, thread: &mut GuestThread) -> Result<()> {
        let _scope = NoHostCode::enter();
        // This comes first, since a child that has been taken over may still be writing.
        self.memory.space.end_life();
        thread.has_lost_registers = false;
        if self.memory.space.replace_if_lost().map_err(cannot_make_memory)? {
            self.memory.mark_remapped(self.memory.usable());
        }
        let outcome = self.memory.roll_back().and_then(|()| self.memory.space.begin_life());
        outcome.map_err(|cause| Error::system("roll back", cause))
    }

    fn after_host_fork(&mut self, _: &mut GuestThread) -> Result<()> {
        self.memory.space.end_child();
        Ok(())
    }

    fn cpu_time(&self) -> Duration {
        self.memory.space.cpu_time()
    }

    fn memory_elsewhere(&self) -> u64 {
        self.memory.space.written()
    }

    fn release_process(&mut self) {
        self.memory.space.end_child();
    }

    fn hold_still(&mut self) {
        self.memory.space.end_siblings();
        self.memory.space.hold_child();
    }

    fn forget_registers(&mut self, _: &mut GuestThread) -> Option<usize> {
        self.memory.space.forget_registers();
        None
    }
}

impl ProcessBackend {
    #[inline]
    fn ready(&mut self) -> Result<&mut Child> {
        let used = self.memory.charged() + self.memory.held;
        // Kept pages would be taken for ones that the guest has written to an unreserved mapping.
        let limit = if self.memory.has_unreserved { 0 } else { self.memory.limit() };
        let room = limit_in_force(limit).saturating_sub(used);
        if self.memory.space.must_remap(room) {
            self.memory.halt_lanes();
        }
        self.memory.space.has_unreserved = self.memory.has_unreserved;
        self.memory.space.ready(room)
    }

    /// Never inlined, to keep it out of the other engines' call paths.
    #[inline(never)]
    fn run(&mut self, thread: &mut GuestThread, entry: Entry) -> Exit {
        if thread.has_lost_registers {
            return Exit::Failed(Lost::Deaf.into());
        }
        let _scope = NoHostCode::enter();
        let left = self.ready().map(|child| exchange(child, &mut thread.cpu, entry));
        if self.memory.has_unreserved && matches!(left, Ok(Ok(_))) {
            // A guest that only claimed to have stopped could go on writing, with nobody counting.
            self.memory.space.hold_child();
        }
        if self.is_private {
            cofferdam_os::scrub::wipe_traces(None);
        }
        match left {
            Ok(Ok(None)) => Exit::through_trampoline(thread.cpu.ip - TRAMPOLINES.start),
            Ok(Ok(Some(signal))) => after_signal(signal, &mut self.memory, &thread.cpu),
            Ok(Err(lost)) => {
                self.memory.space.end_child();
                // The interrupt may have been for a deadline, which is for the monitor to report.
                thread.has_lost_registers = matches!(lost, Lost::Deaf);
                if thread.has_lost_registers { Exit::Paused } else { Exit::Failed(lost.into()) }
            }
            Err(error) => Exit::Failed(error),
        }
    }
}

fn cannot_make_memory(cause: std::io::Error) -> Error {
    Error::system("make a domain's memory", cause)
}

#[derive(Clone, Copy)]
enum Entry {
    Call(u64),
    Answer,
    Resume,
}

/// Runs the guest until it meets a signal, which is returned, or reaches a trampoline.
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

fn after_signal(signal: Signal, memory: &mut MemoryManager, cpu: &Cpu) -> Exit {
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
            Fault::of_signal(signal, code, access.map(|(how, at)| (kind(how), at)), memory, cpu)
        }
    };
    match fault.is_first_write(memory) {
        // The retry goes through the monitor, so that faking such faults cannot dodge a deadline.
        Ok(true) => Exit::Paused,
        Ok(false) => fault.into(),
        Err(error) => Exit::Failed(error),
    }
}
