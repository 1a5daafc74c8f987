//! Our own failures: the kernel refuses one request for memory, a descriptor or a thread.
//!
//! A tracer makes each such system call fail in turn. `COFFERDAM_FAILURE_STRIDE=1` tries them all.

use std::time::Duration;

use cofferdam::{Access, Engine, ErrorKind, Ptr, Region, Result};
use libc::{PTRACE_DETACH, PTRACE_GETREGS, PTRACE_SETREGS, PTRACE_SYSCALL, c_long};
use testkit::child;
use testkit::tenant::{self, Tenant, triangle};

use crate::witness::{SECRET, Witness};

/// Tells the tracer that the first round is over.
const END: c_long = libc::SYS_getpgrp;

fn failure_of(number: c_long) -> Option<i32> {
    match number {
        libc::SYS_mmap | libc::SYS_mprotect | libc::SYS_mremap | libc::SYS_pkey_mprotect => {
            Some(libc::ENOMEM)
        }
        libc::SYS_clone | libc::SYS_clone3 | libc::SYS_vfork => Some(libc::EAGAIN),
        libc::SYS_memfd_create
        | libc::SYS_openat
        | libc::SYS_openat2
        | libc::SYS_pipe2
        | libc::SYS_socketpair => Some(libc::EMFILE),
        _ => None,
    }
}

/// A domain's whole life. Whatever goes wrong, no result is wrong and the guest stays inside.
fn live(witness: &Witness) -> Result<()> {
    let tenant = Tenant::open(tenant::library())?;
    let (mut domain, region) = (tenant.image.spawn()?, Region::new(8)?);
    domain.grant(&region, Access::ReadWrite)?;
    domain.set_timeout(Some(Duration::from_secs(60)));
    let memcpy = tenant.image.function::<fn(Ptr<u8>, Ptr<u8>, usize)>("memcpy")?;
    for (to, from) in
        [(region.ptr(), Ptr::at(witness.address())), (Ptr::at(witness.address()), region.ptr())]
    {
        let _ = domain.call(&memcpy, (to, from, 8));
    }
    assert_ne!(*domain.region(&region)?, SECRET.to_ne_bytes());
    assert_eq!(domain.call(&tenant.count, ())?, 1);
    domain.checkpoint()?;
    assert_eq!(domain.call(&tenant.count, ())?, 2);
    match domain.call(&tenant.fail, (0,)).unwrap_err() {
        crash if crash.kind() == ErrorKind::BadRead => {}
        other => return Err(other),
    }
    assert_eq!(domain.call(&tenant.count, ())?, 2);
    assert_eq!(domain.call(&tenant.wander, (20,))?, triangle(20));
    Ok(())
}

/// Descriptors, and mappings that are a slot or belong to a file of ours.
fn held() -> (usize, usize) {
    let is_ours = |line: &&str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap());
        line.contains("memfd:") || end - start > 1 << 30
    };
    (child::descriptors(), child::mappings().lines().filter(is_ours).count())
}

/// Makes call number `victim` fail, counting from 0. Returns whether there were that many.
fn trace(pid: libc::pid_t, mut victim: usize) -> bool {
    const AT_SYSTEM_CALL: i32 = libc::SIGTRAP | 0x80;
    // SAFETY: the process is our stopped tracee, and the pointers are to locals.
    unsafe {
        let next_stop = || {
            let mut status = 0;
            assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
            assert!(libc::WIFSTOPPED(status), "it has ended, with status {status:#x}");
            libc::WSTOPSIG(status)
        };
        let next_call = || {
            let (mut signal, mut registers): (_, libc::user_regs_struct) = (0, std::mem::zeroed());
            while signal != AT_SYSTEM_CALL {
                libc::ptrace(PTRACE_SYSCALL, pid, 0, signal);
                signal = next_stop();
            }
            libc::ptrace(PTRACE_GETREGS, pid, 0, &mut registers);
            registers
        };
        next_stop();
        libc::ptrace(libc::PTRACE_SETOPTIONS, pid, 0, libc::PTRACE_O_TRACESYSGOOD);
        let has_failed = loop {
            let entry = next_call();
            let failure = failure_of(entry.orig_rax as c_long);
            if let Some(errno) = failure.filter(|_| victim == 0) {
                libc::ptrace(
                    PTRACE_SETREGS,
                    pid,
                    0,
                    &libc::user_regs_struct { orig_rax: !0, ..entry },
                );
                let exit = libc::user_regs_struct { rax: -errno as u64, ..next_call() };
                libc::ptrace(PTRACE_SETREGS, pid, 0, &exit);
                break true;
            } else if entry.orig_rax == END as u64 {
                break false;
            }
            victim -= usize::from(failure.is_some());
            next_call();
        };
        libc::ptrace(PTRACE_DETACH, pid, 0, 0);
        has_failed
    }
}

#[test]
fn each_is_an_error_that_leaks_nothing_and_lets_nothing_out() {
    child::passes(|| {
        // Keys take several times as many calls, and the time goes with the square.
        let usual = if testkit::engine() == Engine::Keys { 97 } else { 23 };
        let stride =
            std::env::var("COFFERDAM_FAILURE_STRIDE").map_or(usual, |text| text.parse().unwrap());
        let witness = Witness::new();
        tenant::library();
        for victim in (0..).step_by(stride) {
            eprintln!("failing call {victim}");
            let Some(forked) = child::fork() else {
                child::finish(|| {
                    let (descriptors, mappings) = held();
                    // SAFETY: neither call touches memory.
                    let is_traced = unsafe {
                        libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) == 0
                            && libc::raise(libc::SIGSTOP) == 0
                    };
                    assert!(is_traced, "cannot be traced");
                    // An error keeps the files that its backtrace needs.
                    let outcome = live(&witness).map_err(|error| error.to_string());
                    // SAFETY: it takes no argument.
                    unsafe { libc::syscall(END) };
                    witness.saw_no_change(&format!("{outcome:?}"));
                    let after_failure = held();
                    live(&witness).unwrap();
                    // The process keeps a few things for good, such as its `pagemap`, the two pages
                    // that probe it, and under keys the trampolines. A failure leaves no more.
                    let after_success = held();
                    assert!(after_failure <= after_success, "{outcome:?}");
                    assert!(
                        after_success.0 <= descriptors + 3 && after_success.1 <= mappings + 3,
                        "{after_success:?} from {:?} after {outcome:?}",
                        (descriptors, mappings)
                    );
                })
            };
            let has_failed = trace(forked.id(), victim);
            forked.assert_passes();
            if !has_failed {
                return assert!(victim > 50, "only {victim} calls could fail");
            }
        }
    });
}
