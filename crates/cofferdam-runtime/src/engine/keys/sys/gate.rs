//! What the gate keeps for a slot. The routines themselves are in `gate.s`.

use std::arch::global_asm;
use std::mem::offset_of;
use std::ops::Range;

use cofferdam_os::pkey::XSAVE_COMPONENT;

use super::thread::Thread;
use crate::arch::{Cpu, Extended};
use crate::engine::sys::Caught;
pub(super) use crate::engine::sys::{Routine, address, enter};

pub(super) const ALIGNMENT_FLAG: u64 = 1 << 18;
const DIRECTION_FLAG: u64 = 1 << 10;
const NESTED_TASK_FLAG: u64 = 1 << 14;

/// A guest thread's state, under key 0. The gate and the signal handler own it during a run.
#[repr(C)]
pub(super) struct Context {
    pub host_sp: usize,
    pub host_ip: usize,
    /// The function to call, or the top of the landing page.
    pub target: u64,
    /// The number of the trampoline through which the guest left, unless a signal was caught.
    pub trampoline: u32,
    pub components: u32,
    pub host_mxcsr: u32,
    pub host_x87_control: u16,
    pub has_avx: bool,
    pub has_avx_512: bool,
    pub caught: Caught,
    /// The addresses of the slot that the guest is running in.
    pub slot: Range<usize>,
    /// The pages that a handler of the host's has used as its stack.
    pub trampled: Option<Range<usize>>,
    /// The `fs` that such a handler has found, and is not going to put back.
    pub displaced_fs: Option<usize>,
    /// Cleared by whatever may leave the guest's registers on a stack of the host's.
    pub left_no_trace: bool,
    pub cpu: Cpu,
}

global_asm!(
    include_str!("gate.s"),
    guest_rights = const offset_of!(Thread, terms.guest_rights),
    host_rights = const offset_of!(Thread, terms.host_rights),
    call_site = const offset_of!(Thread, terms.call_site),
    running = const offset_of!(Thread, running),
    host_fs = const offset_of!(Thread, host_fs),
    host_sp = const offset_of!(Context, host_sp),
    host_ip = const offset_of!(Context, host_ip),
    target = const offset_of!(Context, target),
    trampoline = const offset_of!(Context, trampoline),
    components = const offset_of!(Context, components),
    host_mxcsr = const offset_of!(Context, host_mxcsr),
    host_x87_control = const offset_of!(Context, host_x87_control),
    has_avx = const offset_of!(Context, has_avx),
    has_avx_512 = const offset_of!(Context, has_avx_512),
    general = const offset_of!(Context, cpu.general),
    thread_pointer = const offset_of!(Context, cpu.thread_pointer),
    floats = const offset_of!(Context, cpu.floats),
    vector = const offset_of!(Context, cpu.extended.vector),
    mxcsr = const offset_of!(Context, cpu.extended.vector) + Extended::MXCSR,
    x87 = const offset_of!(Context, cpu.extended.x87),
    rights_component = const 1 << XSAVE_COMPONENT,
    unusual_flags = const ALIGNMENT_FLAG | DIRECTION_FLAG | NESTED_TASK_FLAG,
);

unsafe extern "C" {
    pub(super) fn cofferdam_keys_call();
    pub(super) fn cofferdam_keys_answer();
    pub(super) fn cofferdam_keys_resume();
    pub(super) fn cofferdam_keys_returned();
    pub(super) fn cofferdam_keys_called();
    pub(super) fn cofferdam_keys_caught();
    pub(super) fn cofferdam_keys_xrstor();
    pub(super) fn cofferdam_keys_xrstor_done();
    pub(super) fn cofferdam_keys_peek(word: *const usize) -> usize;
    fn cofferdam_keys_peeking();
    fn cofferdam_keys_peeked();
    fn cofferdam_keys_start();
    fn cofferdam_keys_end();
}

/// Skips the load in `cofferdam_keys_peek`. Returns `false` if the fault at `ip` is not that one.
pub(crate) fn skip_peek(ip: &mut i64) -> bool {
    let is_peeking = *ip as usize == address(cofferdam_keys_peeking);
    if is_peeking {
        *ip = address(cofferdam_keys_peeked) as i64;
    }
    is_peeking
}

pub(super) fn code() -> Range<usize> {
    address(cofferdam_keys_start)..address(cofferdam_keys_end)
}
