//! Going into a guest's signal handler, and coming back.

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;

use super::{Action, Faults, ThreadSignals, UNSTOPPABLE};
use crate::ErrorKind;
use crate::arch::{Delivery, RED_ZONE, reg, signal_frame};
use crate::engine::{Fault, Machine};
use crate::memory::{BadAddress, GuestMemory};
use crate::monitor::ending::Ending;
use crate::monitor::syscall::{Reply, Stall, put};

const SA_RESTORER: i32 = 0x0400_0000;

/// The alternate stack is turned off while a handler runs on it.
const SS_AUTODISARM: i32 = 1 << 31;

/// Why a signal was sent: the contents of its `siginfo_t`.
#[derive(Clone, Copy, Debug)]
pub(in crate::monitor) struct Cause {
    pub signal: i32,
    pub code: i32,
    /// A fault's address, or the sender's process and user ids.
    pub detail: u64,
    /// What `sigqueue` sent along.
    pub value: u64,
    /// The kind of a fault that has an address.
    pub access: Option<ErrorKind>,
}

impl Cause {
    pub fn from_kernel(signal: i32) -> Self {
        Self { signal, code: libc::SI_KERNEL, detail: 0, value: 0, access: None }
    }

    pub fn from_process(signal: i32, code: i32, id: u32) -> Self {
        let detail = u64::from(id) | u64::from(rustix::process::getuid().as_raw()) << 32;
        Self { code, detail, ..Self::from_kernel(signal) }
    }

    /// A `siginfo_t`.
    pub fn info(self) -> [u64; 16] {
        let mut info = [0; 16];
        let code = (self.code as u32).into();
        info[..4].copy_from_slice(&[self.signal as u64, code, self.detail, self.value]);
        info
    }
}

/// A `stack_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(super) struct AlternateStack {
    start: u64,
    flags: i32,
    padding: u32,
    size: u64,
}

impl AlternateStack {
    fn holds(&self, sp: u64) -> bool {
        self.flags & SS_AUTODISARM == 0 && sp.wrapping_sub(self.start).wrapping_sub(1) < self.size
    }

    fn seen_from(self, sp: u64) -> Self {
        let flags = match self.size {
            0 => libc::SS_DISABLE,
            _ if self.holds(sp) => libc::SS_ONSTACK,
            _ => 0,
        };
        Self { flags: flags | self.flags & SS_AUTODISARM, padding: 0, ..self }
    }
}

/// Saves the running thread's state on its stack, and points it at the handler.
pub(super) fn push_signal_frame(
    machine: &mut Machine,
    thread: &mut ThreadSignals,
    cause: Cause,
    action: &Action,
) -> Result<(), Fault> {
    let (stack, blocked) = (thread.alternate_stack, thread.blocked);
    let mut cpu = machine.cpu().clone();
    let sp = cpu.general[reg::SP];
    let switches = action.has(libc::SA_ONSTACK) && stack.size != 0 && !stack.holds(sp);
    let top =
        if switches { stack.start.wrapping_add(stack.size) } else { sp.wrapping_sub(RED_ZONE) };
    // Linux would rather end the process than write below the alternate stack.
    if (switches || stack.holds(sp)) && top.wrapping_sub(stack.start) < signal_frame::SIZE {
        return Err(Fault::write(stack.start.wrapping_sub(1)));
    }
    let delivery = Delivery {
        info: cause.info(),
        access: cause.access,
        alternate_stack: bytemuck::cast(stack.seen_from(sp)),
        blocked,
        handler: action.handler,
        restorer: action.has(SA_RESTORER).then_some(action.restorer),
    };
    signal_frame::push(&mut cpu, |at, bytes| machine.memory.write(at, bytes), top, &delivery)
        .map_err(|BadAddress(address)| Fault::write(address))?;
    if stack.flags & SS_AUTODISARM != 0 {
        thread.alternate_stack = AlternateStack::default();
    }
    *machine.cpu_mut() = cpu;
    machine.switched_stack();
    machine.trust_return_address();
    Ok(())
}

/// Undoes [`push_signal_frame`], once the handler has returned.
pub fn sigreturn(machine: &mut Machine, thread: &mut ThreadSignals, faults: &mut Faults) -> Reply {
    let mut cpu = machine.cpu().clone();
    let (blocked, stack) = signal_frame::pop(&mut cpu, |at, into| machine.memory.read(at, into))
        .map_err(|BadAddress(address)| {
            Ending::Fault(Fault { kind: ErrorKind::BadRead, ..Fault::write(address) })
        })?;
    faults.note_return(&cpu);
    *machine.cpu_mut() = cpu;
    // As under Linux, a stack that cannot be set is no error here.
    let _ = set_alternate_stack(machine, thread, bytemuck::cast(stack));
    thread.blocked = blocked & !UNSTOPPABLE;
    Err(Stall::NoResult)
}

pub fn sigaltstack(machine: &mut Machine, thread: &mut ThreadSignals, new: u64, old: u64) -> Reply {
    let sp = machine.cpu().general[reg::SP];
    let before = thread.alternate_stack.seen_from(sp);
    if new != 0 {
        set_alternate_stack(machine, thread, machine.memory.read_value(new)?)?;
    }
    put(&mut machine.memory, old, &before)
}

fn set_alternate_stack(
    machine: &Machine,
    thread: &mut ThreadSignals,
    new: AlternateStack,
) -> Result<(), Errno> {
    let sp = machine.cpu().general[reg::SP];
    let stack = &mut thread.alternate_stack;
    *stack = match new.flags & !SS_AUTODISARM {
        _ if stack.holds(sp) => return Err(Errno::PERM),
        libc::SS_DISABLE => AlternateStack::default(),
        0 | libc::SS_ONSTACK if new.size < libc::MINSIGSTKSZ as u64 => {
            return Err(Errno::NOMEM);
        }
        0 | libc::SS_ONSTACK => new,
        _ => return Err(Errno::INVAL),
    };
    Ok(())
}
