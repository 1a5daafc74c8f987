//! The fault budget, in both of its modes.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::ErrorKind::{self, *};
use cofferdam::OverBudget::{self, Refuse, Reload};
use cofferdam::{Checkpoint, Engine, Function, Image, Ptr};
use testkit::{engine, fails, in_slot, policy};

use crate::support::{Apply, BASIC_FILE, Guest, SOON, Unary};

const HOUR: Duration = Duration::from_secs(3600);

fn budgeted(faults: usize, then: OverBudget) -> Guest {
    Guest::under(policy().fault_budget(faults, HOUR, then))
}

#[track_caller]
fn cannot_clone(checkpoint: &Checkpoint, kind: ErrorKind, words: &str) {
    match engine() {
        Engine::Keys => fails(checkpoint.spawn(), Unsupported, "cannot clone"),
        _ => fails(checkpoint.spawn(), kind, words),
    };
}

/// Where the library is, and the bytes that its canary is made from.
fn secrets(guest: &mut Guest) -> (u64, u128) {
    let random = guest.run::<fn(u64) -> Ptr<u128>>("getauxval", (libc::AT_RANDOM,));
    (guest.variable::<i64>("counter").unwrap().address(), guest.read(random).unwrap())
}

#[test]
fn a_spent_budget_refuses_calls_in_every_domain_of_the_image() {
    let mut guest = budgeted(3, Refuse);
    let mut other = Guest::of(&guest.image);
    guest.crash();
    other.crash();
    assert_eq!(guest.count(), 1);
    guest.crash();
    for guest in [&mut Guest::of(&guest.image), &mut guest, &mut other] {
        fails(guest.attempt::<fn()>("count", ()), Unavailable, "3 faults within 3600s");
    }
    assert_eq!(Guest::basic().count(), 1);
}

#[test]
fn calls_are_admitted_again_once_the_period_has_passed() {
    let period = Duration::from_millis(50);
    let mut guest = Guest::under(policy().fault_budget(1, period, Refuse));
    guest.crash();
    std::thread::sleep(period);
    assert_eq!(guest.count(), 1);
}

#[test]
fn what_the_host_does_is_not_charged() {
    let mut guest = budgeted(1, Refuse);
    let host = guest.callback::<Unary>(|_, _| Err("enough".into())).unwrap();
    fails(guest.attempt::<Apply>("apply", (host, 0)), Callback, "enough");
    guest.canceller().unwrap().cancel();
    fails(guest.attempt::<fn()>("spin", ()), Cancelled, "");
    fails(guest.read(Ptr::<u8>::null()), BadPointer, "");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_crash_is_charged_even_if_a_callback_hides_it() {
    let mut guest = budgeted(1, Refuse);
    let crash = guest.image.function::<Unary>("crash").unwrap();
    let host = guest.callback::<Unary>(move |guest, n| guest.call(&crash, n).or(Err("oh".into())));
    fails(guest.attempt::<Apply>("apply", (host.unwrap(), 0)), Callback, "oh");
    fails(guest.attempt::<fn()>("count", ()), Unavailable, "budget");
}

#[test]
fn a_reload_changes_the_layout_and_the_canary_and_keeps_function_handles() {
    let mut guest = budgeted(2, Reload);
    let count = guest.image.function::<fn() -> i64>("count").unwrap();
    let counter = guest.image.variable::<i64>("counter").unwrap();
    let mut seen = vec![secrets(&mut guest)];
    for reloads in 1..=3 {
        guest.crash();
        assert_eq!(seen.last(), Some(&secrets(&mut guest)));
        guest.crash();
        seen.push(secrets(&mut guest));
        assert_eq!(guest.image.counters().reloads, reloads);
        assert_eq!([(); 2].map(|()| guest.call(&count, ()).unwrap()), [1, 2]);
        assert_eq!(guest.image.spawn().unwrap().call(&count, ()).unwrap(), 1);
    }
    let (layouts, canaries): (HashSet<_>, HashSet<_>) = seen.into_iter().unzip();
    assert!(layouts.len() > 1 && canaries.len() == 4);
    fails(guest.read(counter), BadPointer, "get it again from this domain");
}

#[test]
fn other_domains_move_to_the_new_load_at_their_next_rollback() {
    let mut guest = budgeted(1, Reload);
    let mut other = Guest::of(&guest.image);
    assert_eq!(other.count(), 1);
    guest.crash();
    assert_eq!(other.count(), 2);
    let before = secrets(&mut other);
    assert_ne!(before, secrets(&mut guest));
    other.rollback().unwrap();
    let (after, new) = (secrets(&mut other), secrets(&mut guest));
    assert!(after.1 != before.1 && in_slot(after.0) == in_slot(new.0));
    // Under keys each domain has a load of its own, and so a canary of its own.
    assert_eq!(after.1 == new.1, engine() != Engine::Keys);
    assert_eq!(other.count(), 1);
}

#[test]
fn set_ups_are_repeated_in_order_in_each_domain() {
    let (mut guest, runs) = (budgeted(1, Reload), Arc::new(AtomicU32::new(0)));
    let remember = guest.image.function::<fn(Function<Unary>)>("remember").unwrap();
    let tally = runs.clone();
    let first = guest.set_up(move |guest| {
        tally.fetch_add(1, SeqCst);
        let twice = guest.function("twice")?;
        guest.call(&remember, (twice,))?;
        guest.checkpoint()?;
        guest.alloc_value(&10_i64)
    });
    first.unwrap();
    let second = guest.set_up(|guest| guest.write(*guest.set_up_output()?, &11_i64)).unwrap();
    let old = *guest.set_up_output::<Ptr<i64>>().unwrap();

    guest.crash();
    fails(guest.peek(old), BadPointer, "rollback");
    let mut guests = Vec::from_iter(guest.cloned(&second));
    guests.push(guest);
    for guest in &mut guests {
        let cell = *guest.set_up_output().unwrap();
        assert_eq!(guest.peek(cell).unwrap(), 11);
        assert_eq!(guest.run::<Unary>("call_remembered", (4,)), 8);
    }
    assert_eq!(runs.load(SeqCst) as usize, 1 + guests.len());
}

#[test]
fn a_set_up_is_repeated_free_of_the_deadlines_that_spent_the_budget() {
    let mut inner = budgeted(1, Reload);
    let sleep = inner.image.function::<fn(u32) -> i32>("usleep").unwrap();
    inner.set_up(move |guest| guest.call(&sleep, (100_000,))).unwrap();
    inner.set_timeout(SOON);
    let (inner, mut outer) = (Arc::new(Mutex::new(inner)), Guest::basic());
    let shared = inner.clone();
    let host = outer
        .callback::<Unary>(move |_, n| Ok(shared.lock().unwrap().attempt::<Unary>("spin", n)?));
    let host = host.unwrap();
    outer.checkpoint().unwrap();
    outer.set_timeout(SOON);
    // On a busy machine the outer call may end before it has called back.
    while outer.call(&host, (0,)).unwrap_err().kind() != Callback {}

    let mut inner = inner.lock().unwrap();
    fails(inner.attempt::<fn()>("spin", ()), Timeout, "after 30ms");
    inner.set_timeout(None);
    assert_eq!((inner.count(), inner.image.counters().reloads), (1, 2));
}

#[test]
fn a_set_up_that_cannot_be_repeated_leaves_the_domain_refusing_calls() {
    for panics in [false, true] {
        let (mut guest, works) = (budgeted(1, Reload), Arc::new(AtomicBool::new(true)));
        let [count, crash] = ["count", "crash"].map(|it| guest.image.function::<fn()>(it).unwrap());
        let switch = works.clone();
        let checkpoint = guest.set_up(move |guest| {
            assert!(switch.load(SeqCst) || !panics, "no dictionary");
            guest.call(if switch.load(SeqCst) { &count } else { &crash }, ())
        });
        works.store(false, SeqCst);
        guest.crash();
        fails(guest.attempt::<fn()>("count", ()), Unavailable, "call `rollback`");
        let (kind, words) = if panics { (Callback, "no dictionary") } else { (BadWrite, "crash") };
        fails(guest.rollback(), kind, words);
        cannot_clone(&checkpoint.unwrap(), kind, words);
        works.store(true, SeqCst);
        guest.rollback().unwrap();
        assert_eq!(guest.count(), 2);
    }
}

#[test]
fn a_plain_checkpoint_is_never_dropped_in_silence() {
    let mut guest = budgeted(1, Reload);
    guest.count();
    let checkpoint = guest.checkpoint().unwrap();
    guest.crash();
    let why = "use `set_up` instead of `checkpoint`";
    fails(guest.attempt::<fn()>("count", ()), Unavailable, why);
    fails(guest.alloc::<u8>(1), Unavailable, why);
    fails(guest.rollback(), Unavailable, why);
    cannot_clone(&checkpoint, Unavailable, why);
    assert_eq!(Guest::of(&guest.image).count(), 1);
}

#[test]
fn an_image_that_cannot_be_reloaded_refuses_calls_instead() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("basic.so");
    std::fs::copy(&*BASIC_FILE, &path).unwrap();
    let image = Image::open_with(&path, &policy().fault_budget(1, HOUR, Reload)).unwrap();
    std::fs::remove_file(path).unwrap();
    let mut guest = Guest::of(&image);
    guest.crash();
    fails(guest.attempt::<fn()>("count", ()), Unavailable, "budget");
}
