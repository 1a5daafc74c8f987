//! All that the process engine knows of x86-64: the stub, and how registers get in and out.
//!
//! Calls, returns and callbacks pass the few registers that the calling convention needs. Anything
//! else leaves through a signal's frame, and comes back through one that the host makes up.

use std::arch::global_asm;
use std::arch::x86_64::_xgetbv;
use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use cofferdam_os::fork::OnceLock;
use cofferdam_os::pkey::XSAVE_COMPONENT as PKRU;

use super::mailbox::{self, Command, FRAME_OFFSET, Layout, Mailbox, Report};
use super::{Access, MAILBOX_ADDRESS, Signal, Stub, TRAMPOLINE_STRIDE, TRAMPOLINES};
use crate::arch::{Cpu, Extended, reg};

pub(super) const AUDIT_ARCH: u32 = 0xc000_003e;

/// System calls, with their first arguments, that this CPU's stub needs and others do not.
pub(super) const HARMLESS_CALLS: &[(i64, &[u64])] =
    &[(libc::SYS_arch_prctl, &[ARCH_SET_FS]), (libc::SYS_sigaltstack, &[])];

/// Each address at which some kernel ends a process's address space.
pub(super) const ADDRESS_SPACE_ENDS: &[u64] = &[(1 << 47) - 4096];

/// Room for the largest frame, and little more, since a reset must wipe it.
pub(super) const SIGNAL_STACK_BYTES: u64 = 16 << 10;

/// As many spin-loop hints as take about as long as waking a process, some 50 µs.
pub(crate) const SPINS: u32 = 2048;

const ARCH_SET_FS: u64 = 0x1002;

const USER_CODE: u16 = 0x33;
const USER_DATA: u16 = 0x2b;

/// The mailbox's first registers, `r11` last. A return puts `xmm0` and `xmm1` in place of `rdi`
/// and `rsi`; a call has its function in `r11`, and a callback the address after its trampoline's.
const FIRST: [usize; 6] = [reg::RSP, reg::RAX, reg::RDX, reg::RDI, reg::RSI, reg::R11];
const OTHERS: [usize; 10] = [reg::RCX, 8, 9, 10, 5, 12, 13, 14, 15, reg::RBX];

/// Indexes of the mailbox's registers.
mod cell {
    pub const RSP: usize = 0;
    pub const RAX: usize = 1;
    pub const RDX: usize = 2;
    pub const RDI: usize = 3;
    pub const RSI: usize = 4;
    pub const R11: usize = 5;
    /// MXCSR, and the x87's control and status words.
    pub const MODES: usize = 6;
    pub const OTHERS: usize = 7;
    pub const FLOATS: usize = 17;
    pub const THREAD_POINTER: usize = 25;
    pub const LOADED_THREAD_POINTER: usize = 26;
    /// Written only if the x87's stack is not empty.
    pub const X87: usize = 27;

    pub const fn offset(index: usize) -> usize {
        std::mem::offset_of!(super::Layout, registers) + 8 * index
    }
}

/// In the x87's status word.
const X87_TOP: u16 = 0x3800;

global_asm!(
    include_str!("x86_64.s"),
    mailbox = const MAILBOX_ADDRESS,
    first_steps = const super::STEPS_ADDRESS,
    spins = const offset_of!(Layout, spins),
    failure = const offset_of!(Layout, failure),
    wipes = const offset_of!(Layout, wipes),
    steps = const offset_of!(Layout, steps),
    frame = const FRAME_OFFSET,
    rsp_cell = const cell::offset(cell::RSP),
    rax_cell = const cell::offset(cell::RAX),
    rdx_cell = const cell::offset(cell::RDX),
    rdi_cell = const cell::offset(cell::RDI),
    rsi_cell = const cell::offset(cell::RSI),
    r11_cell = const cell::offset(cell::R11),
    modes = const cell::offset(cell::MODES),
    others = const cell::offset(cell::OTHERS),
    floats = const cell::offset(cell::FLOATS),
    thread_pointer = const cell::offset(cell::THREAD_POINTER),
    loaded_thread_pointer = const cell::offset(cell::LOADED_THREAD_POINTER),
    x87 = const cell::offset(cell::X87),
    x87_top = const X87_TOP,
    frame_rip = const offset_of!(Context, ip),
    frame_stack = const offset_of!(Context, stack),
    frame_segments = const offset_of!(Context, segments),
    frame_blocked = const offset_of!(Context, blocked),
    registers = const offset_of!(Layout, registers),
    mailbox_bytes = const Mailbox::BYTES,
    signal_stack = const mailbox::SIGNAL_STACK[0],
    signal_stack_bytes = const SIGNAL_STACK_BYTES,
    blocked = const super::set_up::BLOCKED as i64,
    user_code = const USER_CODE,
    user_data = const USER_DATA,
    park = const mailbox::PARK as i32,
    reset = const Command::Reset as u32,
    take_steps = const Command::TakeSteps as u32,
    sys_park = const super::Step::PAUSE.number,
    sys_sigaltstack = const libc::SYS_sigaltstack,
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
    trampoline_stride = const TRAMPOLINE_STRIDE,
    trampoline_count = const (TRAMPOLINES.end - TRAMPOLINES.start) / TRAMPOLINE_STRIDE,
    futex_wait = const libc::FUTEX_WAIT,
    futex_wake = const libc::FUTEX_WAKE,
    arch_set_fs = const ARCH_SET_FS,
    sys_futex = const libc::SYS_futex,
    sys_arch_prctl = const libc::SYS_arch_prctl,
    sys_exit_group = const libc::SYS_exit_group,
    sys_rt_sigreturn = const libc::SYS_rt_sigreturn,
);

unsafe extern "C" {
    static cofferdam_stub_entry: u8;
    static cofferdam_stub_after_step: u8;
    static cofferdam_stub_after_park: u8;
    static cofferdam_stub_handler: u8;
    static cofferdam_stub_restorer: u8;
    static cofferdam_stub_answer: u8;
    static cofferdam_stub_call: u8;
    static cofferdam_stub_end: u8;
}

/// The stub's code for the registers to wipe: 1 for SSE's, 2 for those of AVX too,
/// and 3 for those of AVX-512. Each includes the general ones.
pub(super) fn registers_to_wipe() -> u64 {
    1 + u64::from(is_x86_feature_detected!("avx")) + u64::from(is_x86_feature_detected!("avx512f"))
}

/// Where a label is in the child.
fn address(label: *const u8) -> u64 {
    TRAMPOLINES.end - ((&raw const cofferdam_stub_end).addr() - label.addr()) as u64
}

pub(super) fn stub() -> Stub {
    let first = &raw const cofferdam_stub_entry;
    // SAFETY: the bytes between the two labels are one constant.
    let bytes =
        unsafe { std::slice::from_raw_parts(first, (TRAMPOLINES.end - address(first)) as usize) };
    Stub {
        bytes,
        entry: address(first),
        handler: address(&raw const cofferdam_stub_handler),
        restorer: address(&raw const cofferdam_stub_restorer),
        after_step: address(&raw const cofferdam_stub_after_step),
        after_park: Some(address(&raw const cofferdam_stub_after_park)),
    }
}

/// The state that a call or an answer does not pass, and so takes to be in place already.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Modes([u64; 2]);

impl Modes {
    /// The modes of `cpu`, or `None` if the x87 holds a value, which only a frame can pass.
    #[inline]
    pub fn of(cpu: &Cpu) -> Option<Self> {
        let (Extended { vector, x87, .. }, at) = (&cpu.extended, Extended::MXCSR);
        let status = u16::from_le_bytes([x87[4], x87[5]]);
        let word = [vector[at], vector[at + 1], 0, 0, x87[0], x87[1], x87[4], x87[5]];
        (status & X87_TOP == 0).then_some(Self([u64::from_le_bytes(word), cpu.thread_pointer]))
    }
}

/// Readies [`Command::Call`].
#[inline]
pub(crate) fn put_call(mailbox: &Mailbox, cpu: &mut Cpu, function: u64) {
    cpu.general[reg::R11] = function;
    OTHERS[3..].iter().for_each(|&register| cpu.general[register] = 0);
    put_answer(mailbox, cpu);
    // The stub's `call` is about to push the return address.
    mailbox.set(cell::RSP, cpu.general[reg::RSP].wrapping_add(8));
}

/// Readies [`Command::Answer`].
#[inline]
pub(crate) fn put_answer(mailbox: &Mailbox, cpu: &Cpu) {
    (cell::FLOATS..).zip(cpu.floats).for_each(|(cell, value)| mailbox.set(cell, value));
    let cells = (cell::OTHERS..).zip(OTHERS).chain((0..).zip(FIRST));
    cells.for_each(|(cell, register)| mailbox.set(cell, cpu.general[register]));
}

/// Follows [`Report::Returned`].
#[inline]
pub(crate) fn take_return(mailbox: &Mailbox, cpu: &mut Cpu) {
    (0..).zip(&FIRST[..3]).for_each(|(cell, &register)| cpu.general[register] = mailbox.get(cell));
    (cpu.floats[0], cpu.floats[1]) = (mailbox.get(cell::RDI), mailbox.get(cell::RSI));
    cpu.ip = TRAMPOLINES.start;
    take_modes(mailbox, &mut cpu.extended);
}

/// Follows [`Report::Callback`]. The instruction pointer is then the trampoline's address.
#[inline]
pub(crate) fn take_callback(mailbox: &Mailbox, cpu: &mut Cpu) {
    let cells = (0..).zip(FIRST).chain((cell::OTHERS..).zip(OTHERS));
    cells.for_each(|(cell, register)| cpu.general[register] = mailbox.get(cell));
    cpu.floats = std::array::from_fn(|index| mailbox.get(cell::FLOATS + index));
    cpu.ip = std::mem::take(&mut cpu.general[reg::R11]) / TRAMPOLINE_STRIDE * TRAMPOLINE_STRIDE;
    take_modes(mailbox, &mut cpu.extended);
}

#[inline]
fn take_modes(mailbox: &Mailbox, state: &mut Extended) {
    let modes = mailbox.get(cell::MODES).to_le_bytes();
    state.vector[Extended::MXCSR..][..2].copy_from_slice(&modes[..2]);
    state.x87[..2].copy_from_slice(&modes[4..6]);
    state.x87[4..6].copy_from_slice(&modes[6..]);
    state.x87[8..10].fill(0xff);
    if u16::from_le_bytes([modes[6], modes[7]]) & X87_TOP != 0 {
        for (cell, bytes) in (cell::X87..).zip(state.x87.chunks_exact_mut(8)) {
            bytes.copy_from_slice(&mailbox.get(cell).to_le_bytes());
        }
    }
}

/// The numbers of the general registers, in the order of `mcontext_t`.
const SAVED_ORDER: [usize; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 3, 2, 0, 1, 4];

/// The kernel's `ucontext`, padded so that vector state can follow it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Context {
    flags_and_link: [u64; 2],
    stack: [u64; 3],
    general: [u64; 16],
    ip: u64,
    flags: u64,
    /// `cs`, `gs`, `fs` and `ss`.
    segments: [u16; 4],
    error: u64,
    trap: u64,
    old_mask_and_cr2: [u64; 2],
    vector_address: u64,
    reserved: [u64; 8],
    blocked: u64,
    padding: [u64; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Frame {
    context: Context,
    /// An `xsave` area, and room for PKRU and the marker after it.
    vector: [u8; Extended::VECTOR_BYTES + 16],
}

const _: () = assert!(offset_of!(Frame, vector) % 64 == 0);

/// Offsets in an `xsave` area.
const X87_REGISTERS: usize = 32;
const KERNELS_PART: usize = 464;
const HEADER: usize = 512;

/// Readies [`Command::Restore`]. With `then`, the stub goes on to obey that command.
pub(crate) fn put_frame(
    mailbox: &Mailbox,
    cpu: &Cpu,
    then: Option<Command>,
) -> rustix::io::Result<()> {
    const MARKERS: [u32; 2] = [0x4650_5853, 0x4650_5845];
    let (ip, flags) = match then {
        Some(Command::Call) => (address(&raw const cofferdam_stub_call), 0),
        Some(_) => (address(&raw const cofferdam_stub_answer), 0),
        None => (cpu.ip, cpu.flags),
    };
    let context = Context {
        stack: mailbox::SIGNAL_STACK,
        general: SAVED_ORDER.map(|register| cpu.general[register]),
        ip,
        flags,
        segments: [USER_CODE, 0, 0, USER_DATA],
        vector_address: MAILBOX_ADDRESS + FRAME_OFFSET + offset_of!(Frame, vector) as u64,
        blocked: super::set_up::BLOCKED,
        ..Context::zeroed()
    };
    let mut frame = Frame { context, ..Frame::zeroed() };
    let (area, (components, size)) = (&mut frame.vector, vector_state());
    area[..size].copy_from_slice(&cpu.extended.vector[..size]);
    x87_into_area(&cpu.extended.x87, area);
    let present = bytemuck::pod_read_unaligned::<u32>(&area[HEADER..][..4]) & components | 1;
    // Left out, PKRU would open every key, and with that the guest's execute-only code.
    let (components, present, size) = match place_of_pkru() {
        Some(at) => {
            area[at..][..4].copy_from_slice(&FIRST_PKRU.to_le_bytes());
            (components | 1 << PKRU, present | 1 << PKRU, size.max(at + 8))
        }
        None => (components, present, size),
    };
    let description = [MARKERS[0], size as u32 + 4, components, 0, size as u32];
    area[KERNELS_PART..HEADER + 64].fill(0);
    area[KERNELS_PART..][..20].copy_from_slice(bytemuck::bytes_of(&description));
    area[HEADER..][..4].copy_from_slice(&present.to_le_bytes());
    area[size..][..4].copy_from_slice(&MARKERS[1].to_le_bytes());
    mailbox.set(cell::THREAD_POINTER, cpu.thread_pointer);
    mailbox.put_frame(&frame)
}

/// Follows [`Report::Signal`]. `None` if there is no frame where the child says that there is.
pub(crate) fn take_signal(mailbox: &Mailbox, cpu: &mut Cpu) -> Option<Signal> {
    const PAGE_FAULT: u64 = 14;
    let info = mailbox.read(mailbox.get(cell::RSI))?;
    let context: Context = mailbox.read(mailbox.get(cell::RDX))?;
    let (state, size) = (&mut cpu.extended, vector_state().1);
    mailbox.read_into(context.vector_address, &mut state.vector[..size])?;
    x87_from_area(&state.vector, &mut state.x87);
    for (register, value) in SAVED_ORDER.into_iter().zip(context.general) {
        cpu.general[register] = value;
    }
    (cpu.ip, cpu.flags) = (context.ip, context.flags);
    let access = match context.error {
        error if error & 1 << 4 != 0 => Access::Execute,
        error if error & 1 << 1 != 0 => Access::Write,
        _ => Access::Read,
    };
    Some(Signal::new(info, (context.trap == PAGE_FAULT).then_some(access)))
}

/// Converts from `fnsave`'s layout, which has two bits of tag for each register, to `xsave`'s.
fn x87_into_area(x87: &[u8], area: &mut [u8]) {
    let tags = u16::from_le_bytes([x87[8], x87[9]]);
    let in_use = (0..8).map(|n| u8::from(tags >> (2 * n) & 3 != 3) << n).sum();
    area[..6].copy_from_slice(&[x87[0], x87[1], x87[4], x87[5], in_use, 0]);
    for (to, from) in area[X87_REGISTERS..].chunks_mut(16).zip(x87[28..].chunks_exact(10)) {
        to[..10].copy_from_slice(from);
    }
}

fn x87_from_area(area: &[u8], x87: &mut [u8]) {
    let tags: u16 = (0..8).map(|n| if area[4] >> n & 1 == 0 { 3 << (2 * n) } else { 0 }).sum();
    x87[..2].copy_from_slice(&area[..2]);
    x87[4..6].copy_from_slice(&area[2..4]);
    x87[8..10].copy_from_slice(&tags.to_le_bytes());
    for (to, from) in x87[28..].chunks_exact_mut(10).zip(area[X87_REGISTERS..].chunks(16)) {
        to.copy_from_slice(&from[..10]);
    }
}

/// What Linux gives a new process: no access under any key but the first.
const FIRST_PKRU: u32 = 0x5555_5554;

/// Where an `xsave` area has PKRU, if the CPU has keys.
fn place_of_pkru() -> Option<usize> {
    static PLACE: OnceLock<Option<usize>> = OnceLock::new();
    let place = || cofferdam_os::cpu::cpuid(0xd, PKRU)[1] as usize;
    *PLACE.get_or_init(|| cofferdam_os::pkey::check().ok().map(|()| place()))
}

/// The `xsave` components that a guest keeps, and the size of their area. Tiles do not fit, but no
/// process has them without asking.
fn vector_state() -> (u32, usize) {
    static STATE: OnceLock<(u32, usize)> = OnceLock::new();
    *STATE.get_or_init(|| {
        if !is_x86_feature_detected!("xsave") {
            return (0b11, HEADER);
        }
        // SAFETY: XSAVE is enabled, so the register can be read.
        let enabled = unsafe { _xgetbv(0) } as u32 & !(1 << PKRU);
        let end_of = |n| cofferdam_os::cpu::cpuid(0xd, n)[..2].iter().sum::<u32>() as usize;
        let ends = (2..32).filter(|n| enabled >> n & 1 != 0).map(|n| (1 << n, end_of(n)));
        let fitting = ends.filter(|&(_, end)| end <= Extended::VECTOR_BYTES);
        fitting.fold((0b11, HEADER + 64), |(all, size), (bit, end)| (all | bit, size.max(end)))
    })
}
