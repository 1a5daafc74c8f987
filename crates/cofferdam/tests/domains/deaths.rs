//! Each way to die has its own kind, and leaves the domain as it was loaded.

use std::sync::LazyLock;

use cofferdam::ErrorKind::{self, *};
use cofferdam::{Error, Image};
use testkit::{fails, guest_library, in_slot, open};

use crate::support::{Guest, RUNTIME_FILE, SOON};

pub static DEATHS: LazyLock<Image> = LazyLock::new(|| {
    let runtime = RUNTIME_FILE.to_str().unwrap();
    let flags = ["-fstack-protector-strong", "-U_FORTIFY_SOURCE", "-Wl,--no-as-needed", runtime];
    open(guest_library("domains/deaths.c", &flags))
});

/// The guest's globals and lock, and where its next allocation goes.
fn state(guest: &mut Guest) -> (i32, u32) {
    (guest.run::<fn() -> i32>("state", ()), in_slot(guest.alloc::<u8>(100).unwrap().address()))
}

#[track_caller]
fn dies(name: &str, kind: ErrorKind, words: &str) -> Error {
    let (as_loaded, mut guest) = (state(&mut Guest::of(&DEATHS)), Guest::of(&DEATHS));
    assert_eq!(as_loaded.0, 123);
    guest.set_memory_limit(64 << 20);
    // The second rollback finds pages that the first has already made writable.
    let [_, error] = [(); 2].map(|()| {
        guest.set_timeout(SOON.filter(|_| kind == Timeout));
        let error = fails(guest.attempt::<fn()>(name, ()), kind, words);
        guest.set_timeout(None);
        assert_eq!(state(&mut guest), as_loaded, "after {name}");
        error
    });
    assert!(kind.ends_call());
    error
}

#[test]
fn without_a_death_the_damage_stays() {
    let mut guest = Guest::of(&DEATHS);
    guest.run::<fn()>("spoil", ());
    let (spoiled, as_loaded) = (state(&mut guest), state(&mut Guest::of(&DEATHS)));
    assert_eq!(spoiled.0, -1);
    assert_ne!(spoiled.1, as_loaded.1);
}

#[test]
fn bad_reads() {
    let error = dies("read_null", BadRead, "bad read of 0x8 in read_null");
    assert_eq!((error.address(), error.signal()), (Some(8), Some(libc::SIGSEGV)));
    dies("use_unmapped", BadRead, "use_unmapped");
}

#[test]
fn bad_writes() {
    assert_eq!(dies("write_null", BadWrite, "write_null").address(), Some(16));
    dies("write_constant", BadWrite, "write_constant");
    let code = DEATHS.function::<fn()>("state").unwrap();
    assert_eq!(
        dies("write_code", BadWrite, "write_code").address().map(in_slot),
        Some(in_slot(code.address()))
    );
}

#[test]
fn bad_jumps() {
    assert_eq!(dies("jump_to_null", BadJump, "called from jump_to_null").address(), Some(24));
    dies("jump_to_data", BadJump, "called from jump_to_data");
}

#[test]
fn illegal_instructions() {
    dies("undefined_instruction", IllegalInstruction, "undefined_instruction");
    dies("privileged_instruction", IllegalInstruction, "privileged_instruction");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn division_by_zero() {
    assert_eq!(dies("divide_by_zero", DivisionByZero, "divide_by").signal(), Some(libc::SIGFPE));
}

#[test]
fn stack_overflow() {
    dies("overflow_stack", StackOverflow, "recurse");
    dies("overflow_a_thread", StackOverflow, "recurse");
}

#[test]
fn smashed_canary() {
    dies("smash_canary", StackSmashed, "stack smashing detected");
}

#[test]
fn heap_corruption() {
    dies("free_twice", HeapCorruption, "double free");
    dies("overrun_heap", HeapCorruption, "malloc()");
}

#[test]
fn abort() {
    assert_eq!(dies("call_abort", Abort, "call_abort").signal(), Some(libc::SIGABRT));
}

#[test]
fn failed_assertion() {
    dies("fail_assertion", AssertionFailed, "zero == 42");
}

#[test]
fn uncaught_exception() {
    let error = dies("throw_exception", UncaughtException, "bad header");
    assert!(error.to_string().contains("in parser::reject"), "{error:#}");
}

#[test]
fn exit() {
    assert_eq!(dies("call_exit", Exited, "status 7").exit_status(), Some(7));
}

#[test]
fn fatal_signal() {
    dies("terminate", Killed, "SIGTERM");
}

#[test]
fn deadline() {
    dies("spin", Timeout, "after 30ms");
}

#[test]
fn deadlock() {
    dies("lock_twice", Deadlock, "lock_twice");
}

#[test]
fn out_of_memory() {
    let error = dies("exhaust_memory", OutOfMemory, "exhaust_memory");
    assert!(format!("{error:#}").contains("Policy::memory"), "{error:#}");
}

#[test]
fn a_crash_in_any_guest_thread_ends_the_call() {
    dies("crash_a_thread", BadRead, "read_null_in_thread");
}

#[test]
fn a_guests_own_handler_cannot_keep_a_fault_from_ending_the_call() {
    dies("crash_with_a_handler", BadRead, "crash_with_a_handler");
}
