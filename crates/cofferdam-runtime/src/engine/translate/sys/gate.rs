//! Entering and leaving a guest. The routines themselves are in `gate.s`.

use std::arch::x86_64::{__m128i, _mm_cvtsi64_si128, _mm_cvtsi128_si64};
use std::arch::{asm, global_asm};
use std::mem::offset_of;
use std::ops::Range;

use cofferdam_translate::{Cells, Reason};

use super::context::Context;
use super::seat::LANE_CONTEXT;
use crate::arch::{Extended, Registers, Returned};
use crate::engine::layout;
pub(super) use crate::engine::sys::{Routine, address, enter, set_gs};

/// [`layout::TRAMPOLINES`], as translated code has them.
pub(crate) const TRAMPOLINES: Range<u32> =
    layout::TRAMPOLINES.start as u32..layout::TRAMPOLINES.end as u32;
const _: () = assert!(TRAMPOLINES.end - TRAMPOLINES.start == 1 << 16, "the look-up tests 16 bits");

/// The gate's own reasons for leaving, numbered after the translator's [`Reason`]s.
pub(crate) const UNLINKED: u32 = 0x100;
pub(crate) const MISSED: u32 = 0x101;
pub(crate) const TRAMPOLINE: u32 = 0x102;

pub(crate) const TRAP_FLAG: u64 = 1 << 8;

/// The top of the private stack, as an offset from the context.
pub(crate) const PRIVATE_TOP: isize = -64;

/// The routines of one copy of the gate.
pub struct Gate {
    pub resume: Routine,
    pub sentinel: Routine,
    pub look_up: Routine,
    pub link: Routine,
    pub exit: Routine,
    pub claim_x87: Routine,
    pub note_return: Routine,
    pub check_return: Routine,
    guest_start: Routine,
    guest_end: Routine,
}

impl Gate {
    /// The part that runs as the guest.
    pub fn guest_part(&self) -> Range<usize> {
        address(self.guest_start)..address(self.guest_end)
    }
}

/// Assembles a copy of the gate, whose names start with `$prefix` and whose context is at `$base`.
macro_rules! gate {
    ($name:ident, $file:expr, $prefix:literal, $base:expr) => {
        global_asm!(
            include_str!($file),
            base = const $base,
            address = const offset_of!(Context, address),
            table = const offset_of!(Context, cells.table),
            target = const offset_of!(Context, cells.target),
            reason = const offset_of!(Context, cells.reason),
            uses_mxcsr = const offset_of!(Context, cells.uses_mxcsr),
            return_word = const offset_of!(Context, cells.return_address),
            shadow = const offset_of!(Context, shadow),
            changed_return = const Reason::ChangedReturn as u32,
            host_sp = const offset_of!(Context, host_sp),
            host_ip = const offset_of!(Context, host_ip),
            private_sp = const offset_of!(Context, private_sp),
            resume_ip = const offset_of!(Context, resume_ip),
            scratch = const offset_of!(Context, scratch),
            components = const offset_of!(Context, components),
            host_mxcsr = const offset_of!(Context, host_mxcsr),
            host_x87_control = const offset_of!(Context, host_x87_control),
            x87_claimed = const offset_of!(Context, x87_claimed),
            has_avx = const offset_of!(Context, has_avx),
            has_avx_512 = const offset_of!(Context, has_avx_512),
            general = const offset_of!(Context, cpu.general),
            flags = const offset_of!(Context, cpu.flags),
            floats = const offset_of!(Context, cpu.floats),
            vector = const offset_of!(Context, cpu.extended.vector),
            mxcsr = const offset_of!(Context, cpu.extended.vector) + Extended::MXCSR,
            x87 = const offset_of!(Context, cpu.extended.x87),
            private_top = const PRIVATE_TOP,
            return_address = const TRAMPOLINES.start,
            trap_flag = const TRAP_FLAG,
            unlinked = const UNLINKED,
            missed = const MISSED,
            trampoline = const TRAMPOLINE,
        );
        pub(super) const $name: Gate = gate!($prefix: resume sentinel look_up link exit claim_x87
            note_return check_return guest_start guest_end);
    };
    ($prefix:literal: $($routine:ident)*) => {{
        unsafe extern "C" {
            $(#[link_name = concat!($prefix, stringify!($routine))] fn $routine();)*
        }
        Gate { $($routine),* }
    }};
}

gate!(AT_HOME, "gate.s", "cofferdam_", Cells::OFFSET);
gate!(ON_LANES, concat!(env!("OUT_DIR"), "/lane_gate.s"), "cofferdam_lane_", LANE_CONTEXT);

unsafe extern "C" {
    fn cofferdam_gate_call();
    pub(crate) fn cofferdam_answer();
}

/// Like [`enter`], at a function. Its arguments go straight into their registers, and if it returns
/// without leaving for any other reason, its results come straight out of theirs.
///
/// # Safety
/// As for `enter`.
#[inline(always)]
pub(crate) unsafe fn call(
    context: *mut Context,
    target: u32,
    arguments: &Registers,
    sp: u64,
) -> Option<Returned> {
    let [rdi, rsi, mut rdx, rcx, r8, r9] = arguments.integer;
    let mut rax = arguments.vector_count;
    let has_returned: u64;
    // SAFETY: as in `enter`, and every x86-64 CPU has SSE2.
    unsafe {
        // Whole registers, so that their upper halves hold nothing of the host's.
        let mut floats: [__m128i; 8] = arguments.vector.map(|low| _mm_cvtsi64_si128(low as i64));
        asm!(
            "push rbx",
            "push rbp",
            "lea rbx, [rip + 2f]",
            "jmp {call}",
            "2:",
            "pop rbp",
            "pop rbx",
            call = sym cofferdam_gate_call,
            in("rdi") rdi,
            inout("rsi") rsi => has_returned,
            inout("rdx") rdx,
            in("rcx") rcx,
            in("r8") r8,
            in("r9") r9,
            inout("rax") rax,
            in("r10") context,
            in("r11") sp,
            inout("r12") u64::from(target) => _,
            inout("xmm0") floats[0],
            inout("xmm1") floats[1],
            in("xmm2") floats[2],
            in("xmm3") floats[3],
            in("xmm4") floats[4],
            in("xmm5") floats[5],
            in("xmm6") floats[6],
            in("xmm7") floats[7],
            out("r13") _,
            out("r14") _,
            out("r15") _,
            clobber_abi("C"),
        );
        let vector = [_mm_cvtsi128_si64(floats[0]) as u64, _mm_cvtsi128_si64(floats[1]) as u64];
        (has_returned != 0).then_some(Returned { integer: [rax, rdx], vector, x87: [None; 2] })
    }
}
