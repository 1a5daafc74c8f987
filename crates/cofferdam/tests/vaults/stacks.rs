//! Closures and threads on stacks inside vaults.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use cofferdam::{ErrorKind, Ptr, Technique, VaultStack};
use testkit::vaults::*;
use testkit::{child, needs};

use crate::locking::mapping_at;

fn stack(technique: Technique) -> VaultStack {
    using(technique).stack(256 << 10).unwrap()
}

fn here(local: &usize) -> usize {
    std::ptr::from_ref(black_box(local)).expose_provenance()
}

#[test]
fn locals_are_in_a_vault_that_only_keys_hide_from_other_threads() {
    for technique in techniques() {
        let (mut stack, at) = (stack(technique), Mutex::new(0));
        let run = |look: &mut dyn FnMut()| {
            let local = black_box(7);
            *at.lock().unwrap() = here(&local);
            assert!(mapping_at(here(&local)).is_locked());
            look();
        };
        let seen = on_another_thread(
            || peek(*at.lock().unwrap()),
            |look| stack.run(|| run(look)).unwrap(),
        );
        assert_eq!(seen, (technique != Technique::Keys).then_some(7));
        assert_eq!(peek(*at.lock().unwrap()), (technique == Technique::Cipher).then_some(0));
    }
}

#[test]
fn panics_backtraces_and_nesting_work() {
    for technique in techniques() {
        let (mut outer, mut inner) = (stack(technique), stack(technique));
        let panic = || std::panic::resume_unwind(Box::new(7));
        let caught = catch_unwind(AssertUnwindSafe(|| outer.run(|| inner.run(panic))));
        assert_eq!(caught.unwrap_err().downcast_ref(), Some(&7));
        let vault = numbered(&using(technique), 8);
        assert_eq!(outer.run(|| inner.run(|| get(&vault))).unwrap().unwrap(), 8);
        let trace = outer.run(std::backtrace::Backtrace::force_capture).unwrap();
        assert_eq!(trace.status(), std::backtrace::BacktraceStatus::Captured);
    }
}

#[test]
fn an_overflow_names_the_vault() {
    fn recurse(depth: usize) -> usize {
        if black_box(depth) == usize::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
    }
    child::passes(|| {
        for technique in techniques() {
            let words = last_words(|| _ = stack(technique).run(|| recurse(0)));
            assert!(words.contains(&format!("{technique}\" was overrun")), "{words}");
        }
    });
}

#[test]
fn a_signal_waits_until_the_closure_ends() {
    static HAS_COME: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: i32) {
        HAS_COME.store(true, SeqCst);
    }
    child::passes(|| {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::signal(libc::SIGUSR1, note as *const () as usize) };
        for technique in techniques() {
            // SAFETY: it has a handler.
            let raise = || unsafe { (libc::raise(libc::SIGUSR1), HAS_COME.load(SeqCst)) };
            assert_eq!(stack(technique).run(raise).unwrap(), (0, false));
            assert!(HAS_COME.swap(false, SeqCst));
        }
    });
}

#[test]
fn domains_can_be_called_crash_and_time_out_from_one() {
    child::passes(|| {
        let libc = testkit::open("libc.so.6");
        let strlen = libc.function::<fn(Ptr<u8>) -> usize>("strlen").unwrap();
        let sleep = libc.function::<fn(u32) -> u32>("sleep").unwrap();
        for technique in techniques() {
            let mut domain = libc.spawn().unwrap();
            let calls = move || {
                let text = domain.copy_in_c_string("hello").unwrap();
                assert_eq!(domain.call(&strlen, (text,)).unwrap(), 5);
                let crash = domain.call(&strlen, (Ptr::null(),)).unwrap_err();
                domain.set_timeout(Some(Duration::from_millis(5)));
                (crash.kind(), domain.call(&sleep, (100,)).unwrap_err().kind())
            };
            let kinds = stack(technique).spawn(calls).unwrap().join().unwrap();
            assert_eq!(kinds.unwrap(), (ErrorKind::BadRead, ErrorKind::Timeout));
        }
    });
}

#[test]
fn a_fork_on_one_gives_the_child_its_own() {
    child::passes(|| {
        for technique in techniques() {
            let body = || {
                let mut local = black_box(7);
                child::passes_in_fork(|| {
                    local += 1;
                    assert!(local == 8 && mapping_at(here(&local)).is_locked());
                });
                black_box(local)
            };
            assert_eq!(stack(technique).run(body).unwrap(), 7);
        }
    });
}

#[test]
fn a_thread_on_one_inherits_no_scope() {
    needs::keys();
    let vault = numbered(&using(Technique::Keys), 7);
    let at = address(&vault);
    let look = |_: &[u8]| stack(Technique::Keys).spawn(move || peek(at)).unwrap().join().unwrap();
    assert_eq!(vault.read(look).unwrap().unwrap(), None);
}

#[test]
fn a_hundred_threads_all_run_at_once_or_get_a_clear_error() {
    child::passes(|| {
        become_ordinary(8 << 20);
        for technique in techniques() {
            let (all, locals) = (Barrier::new(100), Mutex::new(Vec::new()));
            // It says how many of the threads' locals it can read, its own included.
            let meet = || {
                let local = black_box(7);
                locals.lock().unwrap().push(here(&local));
                all.wait();
                let seen = locals.lock().unwrap().iter().filter(|&&at| peek(at) == Some(7)).count();
                all.wait();
                seen
            };
            let run = |mut stack: VaultStack| {
                stack.run(meet).inspect_err(|_| _ = (all.wait(), all.wait()))
            };
            let outcomes = std::thread::scope(|scope| {
                let stacks = [(); 100].map(|()| using(technique).stack(64 << 10).unwrap());
                stacks.map(|stack| scope.spawn(|| run(stack))).map(|thread| thread.join().unwrap())
            });
            let ran = outcomes.iter().flatten().count();
            assert!(if technique == Technique::Keys { ran >= 8 } else { ran == 100 }, "{ran}");
            for outcome in outcomes {
                match outcome {
                    Ok(seen) => assert!(seen == 1 || technique != Technique::Keys),
                    Err(error) => assert!(error.to_string().contains("every protection key")),
                }
            }
        }
    });
}
