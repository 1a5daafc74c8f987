//! The child's seccomp filter.
//!
//! | A system call made | is |
//! |---|---|
//! | outside the stub | turned into `SIGSYS`, which the stub reports to the monitor |
//! | where the stub takes steps | held until the host approves it, argument for argument |
//! | where the stub parks | held until the host has a command, and never carried out |
//! | elsewhere in the stub | allowed if it is one of a few that reach nothing, and else fatal |

use std::mem::offset_of;
use std::os::fd::RawFd;

use bytemuck::{Pod, Zeroable};
use cofferdam_os::fork::OnceLock;
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, SECCOMP_RET_USER_NOTIF};

use super::{MAILBOX_ADDRESS, Step, TRAMPOLINES, cpu};

/// A `sock_filter`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: u32,
}

const NUMBER: usize = offset_of!(libc::seccomp_data, nr);
const ARCH: usize = offset_of!(libc::seccomp_data, arch);
const IP: usize = offset_of!(libc::seccomp_data, instruction_pointer);
const ARGS: usize = offset_of!(libc::seccomp_data, args);

/// The child may send its `listener` through `handover`, and close both. It does so before any
/// guest code runs, and never again has a descriptor with either number.
pub(super) fn program(handover: RawFd, listener: RawFd) -> Vec<Instruction> {
    let (stub, mut program) = (cpu::stub(), Vec::new());
    for (field, test, operand, passes) in [
        (ARCH, libc::BPF_JEQ, cpu::AUDIT_ARCH, true),
        (IP + 4, libc::BPF_JEQ, 0, true),
        (IP, libc::BPF_JGE, stub.start() as u32, true),
        (IP, libc::BPF_JGE, TRAMPOLINES.start as u32, false),
    ] {
        let (if_true, if_false) = (passes.into(), (!passes).into());
        let skip = Instruction { if_true, if_false, ..instruction(libc::BPF_JMP | test, operand) };
        program.extend([load(field), skip, verdict(SECCOMP_RET_TRAP)]);
    }

    if let Some(site) = stub.after_park {
        let fields = [(IP, site as u32), (NUMBER, Step::PAUSE.number as u32)];
        program.extend(when(&fields, SECCOMP_RET_USER_NOTIF));
    }
    let (handover, listener) = (handover as u64, listener as u64);
    let harmless: [(i64, &[u64]); 7] = [
        (libc::SYS_rt_sigreturn, &[]),
        (libc::SYS_futex, &[MAILBOX_ADDRESS, libc::FUTEX_WAIT as u64]),
        (libc::SYS_futex, &[MAILBOX_ADDRESS, libc::FUTEX_WAKE as u64]),
        (libc::SYS_exit_group, &[]),
        (libc::SYS_sendmsg, &[handover]),
        (libc::SYS_close, &[handover]),
        (libc::SYS_close, &[listener]),
    ];
    for &(number, args) in harmless.iter().chain(cpu::HARMLESS_CALLS) {
        let halves = args.iter().flat_map(|&arg| [arg as u32, (arg >> 32) as u32]);
        let fields = [(NUMBER, number as u32)].into_iter().chain((ARGS..).step_by(4).zip(halves));
        program.extend(when(&fields.collect::<Vec<_>>(), SECCOMP_RET_ALLOW));
    }
    program.extend(when(&[(IP, stub.after_step as u32)], SECCOMP_RET_USER_NOTIF));
    program.push(verdict(SECCOMP_RET_KILL_PROCESS));
    program
}

/// Gives the verdict if every field has its value, and otherwise goes on.
fn when(fields: &[(usize, u32)], action: u32) -> impl Iterator<Item = Instruction> {
    let tests = fields.iter().enumerate().flat_map(|(index, &(field, value))| {
        let if_false = (2 * (fields.len() - index) - 1) as u8;
        [load(field), Instruction { if_false, ..instruction(libc::BPF_JMP | libc::BPF_JEQ, value) }]
    });
    tests.chain([verdict(action)])
}

fn load(field: usize) -> Instruction {
    instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, field as u32)
}

fn verdict(action: u32) -> Instruction {
    instruction(libc::BPF_RET, action)
}

fn instruction(code: u32, operand: u32) -> Instruction {
    Instruction { code: code as u16, if_true: 0, if_false: 0, operand }
}

/// The flags to install the filter with.
pub(super) fn flags() -> u64 {
    // Older kernels would otherwise slow the guest down with mitigations that no other process has.
    let always = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    always | if holds_through_signals() { libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV } else { 0 }
}

/// True if no signal from outside lets a child go on while the host holds it, as since Linux 5.19.
pub(super) fn holds_through_signals() -> bool {
    const FLAGS: u64 =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    static IS_KNOWN: OnceLock<bool> = OnceLock::new();
    *IS_KNOWN.get_or_init(|| {
        // SAFETY: a null program installs nothing. The kernel looks at the flags first.
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, FLAGS, 0usize) };
        std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    })
}
