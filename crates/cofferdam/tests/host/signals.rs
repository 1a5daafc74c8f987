//! The host's own signals, masks and system calls.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{mem, ptr, thread};

use cofferdam::ErrorKind;
use libc::{SIGPROF, SIGURG, siginfo_t};
use testkit::child::{self, wait_until};
use testkit::handlers::{self, all_signals, install, no_signals};
use testkit::tenant::{Meeting, Tenant, Unary, triangle};

static HANDLED: AtomicU64 = AtomicU64::new(0);

extern "C" fn tally(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    HANDLED.fetch_add(1, SeqCst);
}

#[test]
fn the_host_gets_its_own_sigurg_and_none_of_ours() {
    child::passes(|| {
        install(SIGURG, tally, 0, no_signals());
        let (tenant, meeting, caller) = (Tenant::load(), Meeting::new(), handlers::this_thread());
        let mut domain = tenant.spawn();
        tenant.assert_meets_deadlines(&mut domain);
        assert_eq!(HANDLED.load(SeqCst), 0);
        handlers::send(caller, SIGURG);
        assert_eq!(HANDLED.load(SeqCst), 1);

        thread::scope(|scope| {
            scope.spawn(|| {
                meeting.wait_for_guest();
                handlers::send(caller, SIGURG);
                wait_until(|| HANDLED.load(SeqCst) == 2);
                meeting.end(9);
            });
            assert_eq!(meeting.attend(&tenant, &mut domain).unwrap(), 9);
        });
    });
}

#[test]
fn threads_can_start_with_all_signals_blocked() {
    child::passes(|| {
        handlers::block_all();
        let tenant = thread::spawn(Tenant::load).join().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                tenant.exercise();
                assert!(handlers::is_blocked(libc::SIGTERM));
            });
        });
        let pool = tenant.pool(1);
        let job = pool.run(move |domain| {
            tenant.assert_contains_faults(domain);
            tenant.assert_meets_deadlines(domain);
            Ok(())
        });
        crate::tasks::block_on(job).unwrap();
    });
}

#[test]
fn a_thread_needs_no_signal_stack() {
    child::passes(|| {
        handlers::remove_signal_stack();
        Tenant::load().exercise();
    });
}

#[test]
fn deadlines_work_when_no_signal_can_be_queued() {
    child::passes(|| {
        let tenant = Tenant::load();
        child::set_limit(libc::RLIMIT_SIGPENDING, 0);
        child::passes_in_fork(|| tenant.assert_meets_deadlines(&mut tenant.spawn()));
    });
}

#[test]
fn no_interrupt_reaches_the_host_after_a_deadline() {
    fn nap() {
        let time = libc::timespec { tv_sec: 0, tv_nsec: 200_000 };
        // SAFETY: the time is a local. Unlike `thread::sleep`, this does not hide an interruption.
        assert_eq!(unsafe { libc::nanosleep(&time, ptr::null_mut()) }, 0, "interrupted");
    }
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        for round in 0..300 {
            domain.set_timeout(Some(Duration::from_micros(round)));
            match domain.call(&tenant.recurse, (20_000,)) {
                Ok(sum) => assert_eq!(sum, triangle(20_000)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout),
            }
            nap();
        }
        domain.set_timeout(Some(Duration::from_millis(1)));
        let slow = domain.callback::<Unary>(|_, _| {
            (0..50).for_each(|_| nap());
            Ok(0)
        });
        let outcome = domain.call(&tenant.call_back, (slow.unwrap(), 0));
        assert!(outcome.is_ok() || outcome.unwrap_err().kind() == ErrorKind::Timeout);
    });
}

/// Repeats `work` under a profiler whose handler knows nothing of Cofferdam.
fn profile(mut work: impl FnMut()) {
    extern "C" fn sample(signal: c_int, info: *mut siginfo_t, frame: *mut c_void) {
        handlers::use_large_frame();
        tally(signal, info, frame);
    }
    install(SIGPROF, sample, 0, all_signals());
    if testkit::engine() == cofferdam::Engine::Keys {
        // There, one that comes after a domain and blocks SIGSEGV cannot do without this.
        cofferdam::reinstall_signal_handlers().unwrap();
    }
    let period = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
    // SAFETY: zeros are a valid `sigevent`, and all the pointers are to locals.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = (mem::zeroed(), ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGPROF);
        event.sigev_notify_thread_id = libc::gettid();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        let times = libc::itimerspec { it_interval: period, it_value: period };
        assert_eq!(libc::timer_settime(timer, 0, &times, ptr::null_mut()), 0);
    }
    while HANDLED.load(SeqCst) < 2000 {
        work();
    }
}

#[test]
fn a_profiler_can_sample_calls_faults_and_deadlines() {
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        profile(|| {
            assert_eq!(domain.call(&tenant.wander, (500,)).unwrap(), triangle(500));
            tenant.assert_contains_faults(&mut domain);
            tenant.assert_meets_deadlines(&mut domain);
        });
    });
}

#[test]
fn a_profiler_can_sample_loading() {
    child::passes(|| profile(|| Tenant::load().exercise()));
}

#[test]
fn a_profiler_can_sample_deep_recursion() {
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        profile(|| {
            assert_eq!(domain.call(&tenant.recurse, (200_000,)).unwrap(), triangle(200_000))
        });
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_profiler_can_sample_calls_that_never_return() {
    child::passes(|| {
        let tenant = Tenant::load();
        let (mut domain, calls) =
            (tenant.spawn(), tenant.function::<Unary>("call_without_returning"));
        profile(|| assert_eq!(domain.call(&calls, (1_000_000,)).unwrap(), 1_000_000));
    });
}
