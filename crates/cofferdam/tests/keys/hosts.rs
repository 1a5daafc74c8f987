//! What the host's threads and signal handlers find.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use cofferdam::{Engine, ErrorKind, Function, Ptr};
use testkit::child::wait_until;
use testkit::handlers::{self, all_signals, install, no_signals};
use testkit::needs;
use testkit::tenant::{self, Meeting, Tenant};

use crate::support::*;

thread_local!(static MARK: Cell<u64> = const { Cell::new(0) });

static SEEN: AtomicU64 = AtomicU64::new(0);

extern "C" fn add_mark(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    handlers::use_large_frame();
    SEEN.fetch_add(MARK.get(), SeqCst);
}

fn interrupt_a_call(guest: &mut Guest) {
    interrupt_a_call_after(guest, || ());
}

/// Each side must find its own thread-local storage, and the guest its stack as it left it.
fn interrupt_a_call_after(guest: &mut Guest, once_inside: impl FnOnce() + Send) {
    let (meeting, caller) = (Meeting::new(), handlers::this_thread());
    MARK.set(7);
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until(|| meeting.entered() == 1);
            once_inside();
            // A handler that is not wrapped yet is lost if its frame meets a clean page.
            wait_until(|| (handlers::send(caller, libc::SIGUSR1), SEEN.load(SeqCst) >= 21).1);
            meeting.end(1);
        });
        assert_eq!(guest.stay(&meeting).unwrap(), 1);
    });
    assert_eq!(SEEN.load(SeqCst) % 7, 0);
    guest.rollback().unwrap();
    assert_eq!(guest.run::<fn() -> u64>("count_locally", ()), 1);
}

#[test]
fn a_handler_from_before_the_domain_can_interrupt_it() {
    with_keys(|| {
        install(libc::SIGUSR1, add_mark, 0, all_signals());
        interrupt_a_call(&mut Guest::under(policy()));
    });
}

#[test]
fn signals_that_come_together_get_the_masks_that_they_asked_for() {
    extern "C" fn note_mask(signal: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
        let is_right = handlers::is_blocked(signal) && !handlers::is_blocked(libc::SIGTERM);
        SEEN.fetch_add(is_right.into(), SeqCst);
    }
    with_keys(|| {
        let signals = [libc::SIGUSR1, libc::SIGUSR2];
        signals.into_iter().for_each(|signal| _ = install(signal, note_mask, 0, no_signals()));
        Guest::under(policy()).run::<fn() -> u64>("count", ());
        handlers::block_all();
        signals.into_iter().for_each(|signal| handlers::send(handlers::this_thread(), signal));
        // SAFETY: the set is a local.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &no_signals(), std::ptr::null_mut()) };
        assert_eq!(SEEN.load(SeqCst), 2);
    });
}

#[test]
fn so_can_a_later_one_whatever_it_blocks() {
    with_keys(|| {
        for (flags, mask) in
            [(0, all_signals()), (0, no_signals()), (libc::SA_ONSTACK, no_signals())]
        {
            let mut guest = Guest::under(policy());
            install(libc::SIGUSR1, add_mark, flags, mask);
            interrupt_a_call(&mut guest);
            SEEN.store(0, SeqCst);
        }
    });
}

#[test]
fn so_can_one_that_is_installed_during_the_call_and_leaves_faults_unblocked() {
    // Older kernels give no way to help such a handler along.
    needs::linux(6, 12);
    with_keys(|| {
        for flags in [0, libc::SA_ONSTACK] {
            let install = || _ = install(libc::SIGUSR1, add_mark, flags, no_signals());
            interrupt_a_call_after(&mut Guest::under(policy()), install);
            SEEN.store(0, SeqCst);
        }
    });
}

#[test]
fn a_threads_last_destructors_can_make_calls() {
    struct Last(Guest);
    impl Drop for Last {
        fn drop(&mut self) {
            assert_eq!(self.0.poke(Ptr::null(), 0).unwrap_err().kind(), ErrorKind::BadWrite);
            SEEN.fetch_add(self.0.count(), SeqCst);
        }
    }
    thread_local!(static LAST: RefCell<Last> = Last(Guest::under(policy())).into());
    with_keys(|| {
        thread::spawn(|| LAST.with_borrow_mut(|last| last.0.count())).join().unwrap();
        assert_eq!(SEEN.load(SeqCst), 1);
    });
}

#[test]
fn a_thread_that_is_older_than_the_keys_can_use_them() {
    with_keys(|| {
        let (sender, receiver) = std::sync::mpsc::channel::<Guest>();
        let older = thread::spawn(move || {
            let mut guest = receiver.recv().unwrap();
            (guest.read(Ptr::<u64>::at(guest.global)).unwrap(), guest.count())
        });
        sender.send(Guest::under(policy())).unwrap();
        assert_eq!(older.join().unwrap(), (1, 1));
    });
}

#[test]
fn the_engines_can_be_mixed_and_nested() {
    with_keys(|| {
        let load = |engine| Tenant::open_with(tenant::library(), &policy().engine(engine)).unwrap();
        let (translated, keyed) = (load(Engine::Translate), load(Engine::Keys));
        for (outer, inner) in [(&translated, keyed.clone()), (&keyed, translated.clone())] {
            let mut domain = outer.spawn();
            let nested: Function<tenant::Unary> = domain
                .callback(move |_, (value,): (u64,)| {
                    let mut domain = inner.spawn();
                    inner.assert_contains_faults(&mut domain);
                    inner.assert_meets_deadlines(&mut domain);
                    Ok(domain.call(&inner.recurse, (value,))?)
                })
                .unwrap();
            let result = domain.call(&outer.call_back, (nested, 100_000)).unwrap();
            assert_eq!(result, tenant::triangle(100_000) + 1);
            outer.assert_contains_faults(&mut domain);
        }
    });
}
