//! All that the process engine knows of aarch64: the stub, and how registers get in and out.
//!
//! Calls, returns and callbacks pass the registers that carry arguments or that a function keeps.
//! Anything else leaves through a signal's frame, and comes back through one that the host makes.

use std::arch::global_asm;
use std::mem::offset_of;

use super::mailbox::{self, Command, Layout, Mailbox, Report};
use super::{Access, MAILBOX_ADDRESS, Signal, Stub, TRAMPOLINE_STRIDE, TRAMPOLINES};
use crate::arch::signal_frame::{
    Context, DATA_FAILED, FETCH_FAILED, Frame, SYNDROME_HEADER, WAS_WRITE,
};
use crate::arch::{Cpu, reg};

pub(super) const AUDIT_ARCH: u32 = 0xc000_00b7;

/// System calls, with their first arguments, that this CPU's stub needs and others do not.
pub(super) const HARMLESS_CALLS: &[(i64, &[u64])] = &[];

/// Each address at which some kernel ends a process's address space.
pub(super) const ADDRESS_SPACE_ENDS: &[u64] = &[1 << 39, 1 << 48];

pub(super) const SIGNAL_STACK_BYTES: u64 = super::LARGEST_PAGE;

/// As many spin-loop hints as take about as long as waking a process, some 50 µs.
pub(crate) const SPINS: u32 = 4096;

const _: () = assert!(crate::arch::signal_frame::SIGNAL_RETURN == TRAMPOLINES.start - 8);

/// Linkers may use `x16` between a call and its function, so it is free for a function's address on
/// the way in, and a trampoline's on the way out.
const TARGET: usize = 16;

/// The mailbox's first registers.
const GENERAL: [usize; 24] = [
    reg::SP,
    TARGET,
    0,
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    18,
    19,
    20,
    21,
    22,
    23,
    24,
    25,
    26,
    27,
    28,
    29,
    30,
];

/// Indexes of the mailbox's registers.
mod cell {
    /// With [`Report::Signal`](super::Report), the addresses of the details and of the frame.
    pub const HANDLER_ARGUMENTS: usize = 0;
    pub const THREAD_POINTER: usize = 24;
    /// The floating-point control register, then the status register.
    pub const MODES: usize = 25;
    /// All of `q0` to `q7`.
    pub const VECTORS: usize = 27;
    /// The low halves of `q8` to `q15`.
    pub const KEPT_FLOATS: usize = 43;

    pub const fn offset(index: usize) -> usize {
        std::mem::offset_of!(super::Layout, registers) + 8 * index
    }
}

global_asm!(
    include_str!("aarch64.s"),
    mailbox = const MAILBOX_ADDRESS,
    first_steps = const super::STEPS_ADDRESS,
    spins = const offset_of!(Layout, spins),
    failure = const offset_of!(Layout, failure),
    wipes = const offset_of!(Layout, wipes),
    steps = const offset_of!(Layout, steps),
    frame = const mailbox::FRAME_OFFSET,
    general = const cell::offset(0),
    handler_arguments = const cell::offset(cell::HANDLER_ARGUMENTS),
    thread_pointer = const cell::offset(cell::THREAD_POINTER),
    modes = const cell::offset(cell::MODES),
    vectors = const cell::offset(cell::VECTORS),
    kept_floats = const cell::offset(cell::KEPT_FLOATS),
    frame_pc = const offset_of!(Context, ip),
    command = const mailbox::COMMAND,
    sleeping = const mailbox::SLEEPING,
    call = const Command::Call as u32,
    answer = const Command::Answer as u32,
    restore = const Command::Restore as u32,
    returned = const Report::Returned as u32,
    callback = const Report::Callback as u32,
    signal = const Report::Signal as u32,
    steps_taken = const Report::StepsTaken as u32,
    interrupt = const super::INTERRUPT,
    trampoline_count = const (TRAMPOLINES.end - TRAMPOLINES.start) / TRAMPOLINE_STRIDE,
    futex_wait = const libc::FUTEX_WAIT,
    futex_wake = const libc::FUTEX_WAKE,
    set_enabled_keys = const libc::PR_PAC_SET_ENABLED_KEYS,
    sys_futex = const libc::SYS_futex,
    sys_prctl = const libc::SYS_prctl,
    sys_exit_group = const libc::SYS_exit_group,
    sys_rt_sigreturn = const libc::SYS_rt_sigreturn,
);

const _: () = assert!(TRAMPOLINE_STRIDE == 8, "a trampoline is two instructions");

unsafe extern "C" {
    static cofferdam_stub_entry: u8;
    static cofferdam_stub_after_step: u8;
    static cofferdam_stub_handler: u8;
    static cofferdam_stub_restorer: u8;
    static cofferdam_stub_enter: u8;
    static cofferdam_stub_end: u8;
}

/// Where a label is in the child.
fn address(label: *const u8) -> u64 {
    TRAMPOLINES.end - ((&raw const cofferdam_stub_end).addr() - label.addr()) as u64
}

/// The stub's code for the registers to wipe. Any value but zero stands for all of them.
pub(super) fn registers_to_wipe() -> u64 {
    1
}

pub(super) fn stub() -> Stub {
    let first = &raw const cofferdam_stub_entry;
    let length = (TRAMPOLINES.end - address(first)) as usize;
    Stub {
        // SAFETY: the bytes between the two labels are one constant.
        bytes: unsafe { std::slice::from_raw_parts(first, length) },
        entry: address(first),
        handler: address(&raw const cofferdam_stub_handler),
        restorer: address(&raw const cofferdam_stub_restorer),
        after_step: address(&raw const cofferdam_stub_after_step),
        after_park: None,
    }
}

/// The state that a call or an answer does not pass, and so takes to be in place already.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Modes(u64, u32, u32);

impl Modes {
    #[inline]
    pub fn of(cpu: &Cpu) -> Option<Self> {
        Some(Self(cpu.thread_pointer, cpu.extended.control, cpu.extended.status))
    }
}

/// Readies [`Command::Call`].
#[inline]
pub(crate) fn put_call(mailbox: &Mailbox, cpu: &mut Cpu, function: u64) {
    (cpu.general[reg::FRAME], cpu.general[reg::LINK]) = (0, TRAMPOLINES.start);
    put_registers(mailbox, cpu, function);
}

/// Readies [`Command::Answer`].
#[inline]
pub(crate) fn put_answer(mailbox: &Mailbox, cpu: &Cpu) {
    put_registers(mailbox, cpu, cpu.general[reg::LINK]);
}

#[inline]
fn put_registers(mailbox: &Mailbox, cpu: &Cpu, target: u64) {
    let value = |register| if register == TARGET { target } else { cpu.general[register] };
    (0..).zip(GENERAL).for_each(|(cell, register)| mailbox.set(cell, value(register)));
    let halves: &[u64] = bytemuck::cast_slice(&cpu.extended.vector);
    vector_cells().for_each(|(cell, half)| mailbox.set(cell, halves[half]));
}

/// Follows [`Report::Returned`].
#[inline]
pub(crate) fn take_return(mailbox: &Mailbox, cpu: &mut Cpu) {
    take_callback(mailbox, cpu);
    cpu.ip = TRAMPOLINES.start;
}

/// Follows [`Report::Callback`]. The instruction pointer is then the trampoline's address.
#[inline]
pub(crate) fn take_callback(mailbox: &Mailbox, cpu: &mut Cpu) {
    (0..).zip(GENERAL).for_each(|(cell, register)| cpu.general[register] = mailbox.get(cell));
    let halves: &mut [u64] = bytemuck::cast_slice_mut(&mut cpu.extended.vector);
    vector_cells().for_each(|(cell, half)| halves[half] = mailbox.get(cell));
    cpu.ip = cpu.general[TARGET] / TRAMPOLINE_STRIDE * TRAMPOLINE_STRIDE;
    cpu.thread_pointer = mailbox.get(cell::THREAD_POINTER);
    cpu.extended.control = mailbox.get(cell::MODES) as u32;
    cpu.extended.status = mailbox.get(cell::MODES + 1) as u32;
}

/// Each cell that holds half a vector register, and which half of them all that is.
#[inline]
fn vector_cells() -> impl Iterator<Item = (usize, usize)> {
    (cell::VECTORS..).zip(0..16).chain((cell::KEPT_FLOATS..).zip((16..32).step_by(2)))
}

/// Readies [`Command::Restore`]. With `then`, the stub goes on to obey that command.
pub(crate) fn put_frame(
    mailbox: &Mailbox,
    cpu: &Cpu,
    then: Option<Command>,
) -> rustix::io::Result<()> {
    /// The condition flags, and the one that asks for constant timing.
    const GUEST_FLAGS: u64 = 0xf100_0000;
    /// Loads may pass earlier stores, as in any other process.
    const SPECULATES: u64 = 1 << 12;
    let mut frame = Frame::new(cpu, mailbox::SIGNAL_STACK, super::set_up::BLOCKED);
    frame.context.ip = then.map_or(cpu.ip, |_| address(&raw const cofferdam_stub_enter));
    frame.context.flags = cpu.flags & GUEST_FLAGS | SPECULATES;
    mailbox.set(cell::THREAD_POINTER, cpu.thread_pointer);
    mailbox.put_frame(&frame)
}

/// Follows [`Report::Signal`]. `None` if there is no frame where the child says that there is.
pub(crate) fn take_signal(mailbox: &Mailbox, cpu: &mut Cpu) -> Option<Signal> {
    let info = mailbox.read(mailbox.get(cell::HANDLER_ARGUMENTS))?;
    let context: Context = mailbox.read(mailbox.get(cell::HANDLER_ARGUMENTS + 1))?;
    context.restore(cpu);
    cpu.thread_pointer = mailbox.get(cell::THREAD_POINTER);
    Some(Signal::new(info, failed_access(&context)))
}

fn failed_access(context: &Context) -> Option<Access> {
    const PC_MISALIGNED: u64 = 0x22;
    const CACHE_MAINTENANCE: u64 = 1 << 8;
    let [SYNDROME_HEADER, syndrome] =
        bytemuck::pod_read_unaligned::<[u64; 2]>(&context.more_records[..16])
    else {
        return None;
    };
    match syndrome >> 26 & 0x3f {
        FETCH_FAILED | PC_MISALIGNED => Some(Access::Execute),
        DATA_FAILED if syndrome & (WAS_WRITE | CACHE_MAINTENANCE) == WAS_WRITE => {
            Some(Access::Write)
        }
        DATA_FAILED => Some(Access::Read),
        _ => None,
    }
}
