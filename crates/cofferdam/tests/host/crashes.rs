//! The host's crashes stay the host's, and the guest's stay the guest's.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use libc::{SA_NODEFER, SA_ONSTACK, SA_SIGINFO, SIGSEGV, siginfo_t};
use testkit::child;
use testkit::handlers::{self, Handler, install, no_signals};
use testkit::tenant::{Tenant, Unary};

/// Where the host crashes. The guest does so elsewhere.
const HOST_ADDRESS: usize = 0x18;

/// The exit status of a handler that saw the host's crash.
const REPORTED: i32 = 42;

static PREVIOUS: AtomicUsize = AtomicUsize::new(0);
static SEEN: AtomicUsize = AtomicUsize::new(0);

pub fn crash() -> u64 {
    // SAFETY: the load faults, which ends the process.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {0}, [{0}]", inout(reg) HOST_ADDRESS => _);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("ldr {0}, [{0}]", inout(reg) HOST_ADDRESS => _);
    }
    unreachable!()
}

extern "C" fn report(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the handler is installed with `SA_SIGINFO`.
    child::exit(if unsafe { (*info).si_addr() }.addr() == HOST_ADDRESS { REPORTED } else { 1 });
}

extern "C" fn chain(signal: c_int, info: *mut siginfo_t, frame: *mut c_void) {
    SEEN.fetch_add(1, SeqCst);
    // SAFETY: the handler before this one takes three arguments.
    unsafe { std::mem::transmute::<usize, Handler>(PREVIOUS.load(SeqCst))(signal, info, frame) };
}

fn install_reporter() {
    install(SIGSEGV, report, SA_SIGINFO, no_signals());
}

fn install_chain() {
    PREVIOUS.store(install(SIGSEGV, chain, SA_SIGINFO | SA_ONSTACK, no_signals()), SeqCst);
}

fn survive_the_guest(tenant: &Tenant) {
    tenant.exercise();
    println!("the guest was contained");
}

#[track_caller]
fn after_containment(body: impl FnOnce()) -> child::Ended {
    let ended = child::run(&[], body);
    assert!(ended.output.contains("the guest was contained"), "{}\n{}", ended.status, ended.output);
    ended
}

#[test]
fn with_no_handler_a_crash_kills_the_host() {
    let ended = after_containment(|| {
        // SAFETY: the default action is always valid.
        unsafe { libc::signal(SIGSEGV, libc::SIG_DFL) };
        survive_the_guest(&Tenant::load());
        crash();
    });
    ended.assert_signal(SIGSEGV);
}

#[test]
fn a_trap_kills_the_host() {
    let ended = after_containment(|| {
        survive_the_guest(&Tenant::load());
        // SAFETY: the trap ends the process.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("int3");
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("brk 0");
        }
    });
    ended.assert_signal(libc::SIGTRAP);
}

#[test]
fn an_earlier_handler_gets_only_the_hosts_crash() {
    let ended = after_containment(|| {
        install_reporter();
        survive_the_guest(&Tenant::load());
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_later_handler_can_chain() {
    let ended = after_containment(|| {
        install_reporter();
        let tenant = Tenant::load();
        install_chain();
        survive_the_guest(&tenant);
        assert_eq!(SEEN.load(SeqCst), 0);
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_later_handler_that_is_taken_away_again_gets_nothing() {
    let ended = after_containment(|| {
        install_reporter();
        let tenant = Tenant::load();
        for _ in 0..20 {
            extern "C" fn stale(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
                child::exit(1);
            }
            let ours = install(SIGSEGV, stale, SA_SIGINFO, no_signals());
            tenant.count(&mut tenant.spawn());
            // SAFETY: it was the handler, and takes three arguments.
            install(
                SIGSEGV,
                unsafe { std::mem::transmute::<usize, Handler>(ours) },
                SA_SIGINFO,
                no_signals(),
            );
        }
        survive_the_guest(&tenant);
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_later_handler_need_not_chain() {
    let ended = after_containment(|| {
        let tenant = Tenant::load();
        install_reporter();
        survive_the_guest(&tenant);
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_chaining_handler_that_is_put_behind_makes_no_loop() {
    let ended = after_containment(|| {
        install_reporter();
        let tenant = Tenant::load();
        install_chain();
        (0..2).for_each(|_| cofferdam::reinstall_signal_handlers().unwrap());
        survive_the_guest(&tenant);
        assert_eq!(SEEN.load(SeqCst), 0);
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_crash_in_a_callback_is_the_hosts() {
    let ended = after_containment(|| {
        install_reporter();
        let tenant = Tenant::load();
        survive_the_guest(&tenant);
        let mut domain = tenant.spawn();
        let buggy = domain.callback::<Unary>(|_, _| Ok(crash())).unwrap();
        println!("{:?}", domain.call(&tenant.call_back, (buggy, 0)));
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_crash_in_a_handler_that_interrupted_the_guest_is_the_hosts() {
    extern "C" fn buggy(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
        crash();
    }
    let ended = after_containment(|| {
        install_reporter();
        install(libc::SIGUSR1, buggy, 0, no_signals());
        let (tenant, meeting) = (Tenant::load(), testkit::tenant::Meeting::new());
        survive_the_guest(&tenant);
        let (caller, outside) = (handlers::this_thread(), meeting.clone());
        std::thread::spawn(move || {
            outside.wait_for_guest();
            handlers::send(caller, libc::SIGUSR1);
        });
        println!("{:?}", meeting.attend(&tenant, &mut tenant.spawn()));
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn rust_still_reports_its_stack_overflow() {
    fn descend(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box(descend(depth + 1)) + 1 }
    }
    let ended = after_containment(|| {
        survive_the_guest(&Tenant::load());
        descend(0);
    });
    ended.assert_signal(libc::SIGABRT);
    assert!(ended.output.contains("has overflowed its stack"), "{}", ended.output);
}

/// Runtimes that leave their handler by a jump count on this.
#[test]
fn a_handler_that_asks_to_keep_its_signal_unblocked_has_it_so() {
    extern "C" fn check(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
        child::exit(if handlers::is_blocked(signal) { 1 } else { REPORTED });
    }
    let ended = after_containment(|| {
        install(SIGSEGV, check, SA_NODEFER, no_signals());
        survive_the_guest(&Tenant::load());
        crash();
    });
    ended.assert_exit(REPORTED);
}

#[test]
fn a_handler_that_expects_the_threads_stack_has_room() {
    extern "C" fn roomy(signal: c_int, info: *mut siginfo_t, frame: *mut c_void) {
        handlers::use_large_frame();
        report(signal, info, frame);
    }
    let ended = after_containment(|| {
        install(SIGSEGV, roomy, SA_SIGINFO, no_signals());
        survive_the_guest(&Tenant::load());
        crash();
    });
    ended.assert_exit(REPORTED);
}
