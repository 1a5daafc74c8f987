//! Checkpoints, clones and transient domains.

use std::collections::HashSet;

use cofferdam::ErrorKind::*;
use cofferdam::{Function, Ptr, Result};
use testkit::{clone_of, fails};

use crate::support::{Apply, BASIC, Guest, Unary};

#[test]
fn a_persistent_domain_keeps_its_state_until_it_fails() {
    let mut guest = Guest::basic();
    assert_eq!([guest.count(), guest.count()], [1, 2]);
    guest.crash();
    assert_eq!(guest.count(), 1);
}

#[test]
fn rollbacks_return_to_the_latest_checkpoint() {
    let mut guest = Guest::basic();
    let first = guest.alloc_value(&1_i64).unwrap();
    let early = guest.checkpoint().unwrap();
    let second = guest.alloc_value(&2_i64).unwrap();
    guest.poke(first, 10).unwrap();
    guest.checkpoint().unwrap();
    let third = guest.alloc_value(&3_i64).unwrap();
    guest.poke(second, 20).unwrap();
    guest.crash();
    assert_eq!([first, second].map(|ptr| guest.peek(ptr).unwrap()), [10, 2]);
    fails(guest.peek(third), BadPointer, "rollback");

    assert_eq!(Guest::basic().count(), 1);
    let Some(mut clone) = guest.cloned(&early) else { return };
    assert_eq!(clone.peek(first).unwrap(), 1);
    fails(clone.peek(second), BadPointer, "another domain");
}

#[test]
fn clones_share_a_checkpoints_pointers_and_callbacks_and_nothing_after() {
    let mut guest = Guest::basic();
    let cell = guest.alloc_value(&5_i64).unwrap();
    let read_cell = guest.callback::<Unary>(move |guest, _| Ok(guest.read(cell)?)).unwrap();
    guest.run::<fn(Function<Unary>)>("remember", (read_cell,));
    let checkpoint = guest.checkpoint().unwrap();
    let [Some(one), Some(two)] = [(); 2].map(|()| guest.cloned(&checkpoint)) else { return };
    let mut clones = [one, two];
    drop((guest, checkpoint));

    clones[0].poke(cell, 6).unwrap();
    assert_eq!(clones.each_mut().map(|it| it.run::<Unary>("call_remembered", (0,))), [6, 5]);
    clones[0].forget_callback(read_cell).unwrap();
    assert_eq!(clones[1].call(&read_cell, (0,)).unwrap(), 5);
    clones[0].crash();
    assert_eq!(clones[0].call(&read_cell, (0,)).unwrap(), 5);
}

#[test]
fn a_transient_domain_shows_no_request_anothers_data() {
    let mut guest = Guest::basic();
    guest.count();
    guest.checkpoint().unwrap();
    guest.set_transient(true);
    assert_eq!([guest.count(), guest.count()], [2, 2]);

    let request = guest.copy_in_c_string("first request").unwrap();
    let result = guest.run::<fn(Ptr<u8>) -> Ptr<u8>>("strdup", (request,));
    assert_eq!(&*guest.read_c_string(result).unwrap(), c"first request");
    guest.count();
    fails(guest.read(result), BadPointer, "rollback");
    let leftovers = guest.copy_out(Ptr::<u8>::at(result.address()), 13).unwrap_or_default();
    assert_ne!(leftovers, b"first request");

    guest.set_transient(false);
    assert_eq!([guest.count(), guest.count()], [2, 3]);
}

#[test]
fn calls_from_a_callback_are_part_of_a_transient_domains_one_call() {
    let (mut guest, count) = (Guest::basic(), BASIC.function::<fn() -> i64>("count").unwrap());
    guest.set_transient(true);
    let host = guest.callback::<Unary>(move |guest, _| {
        guest.call(&count, ())?;
        Ok(guest.call(&count, ())?)
    });
    assert_eq!(guest.run::<Apply>("apply", (host.unwrap(), 0)), 3);
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_set_up_starts_from_the_checkpoint_and_hands_on_its_output() {
    let mut guest = Guest::basic();
    guest.set_transient(true);
    guest.count();
    let count = BASIC.function::<fn() -> i64>("count").unwrap();
    guest.set_up(move |guest| guest.call(&count, ()).and(guest.call(&count, ()))).unwrap();
    let checkpoint = guest.set_up(|guest| guest.alloc_value(&7_u8)).unwrap();
    assert_eq!([guest.count(), guest.count()], [3, 3]);

    let clone = clone_of(&checkpoint).unwrap_or(guest.domain);
    assert_eq!(clone.set_up_output::<i64>().unwrap(), &2);
    assert_eq!(clone.read(*clone.set_up_output::<Ptr<u8>>().unwrap()).unwrap(), 7);
    fails(clone.set_up_output::<u8>(), InvalidInput, "`u8`");
}

#[test]
fn a_set_up_that_fails_or_panics_leaves_no_trace() {
    let (mut guest, count) = (Guest::basic(), BASIC.function::<fn() -> i64>("count").unwrap());
    let failed = guest.set_up(move |guest| {
        guest.call(&count, ())?;
        guest.checkpoint()?;
        guest.read(Ptr::<u8>::null())
    });
    fails(failed, BadPointer, "null");
    assert_eq!(guest.count(), 1);

    let panicked =
        guest.set_up(move |guest| -> Result<()> { panic!("at {}", guest.call(&count, ())?) });
    fails(panicked, Callback, "the set-up panicked: at 1");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_checkpoint_that_cannot_be_taken_changes_nothing() {
    let mut guest = Guest::basic();
    guest.count();
    let ends = guest.alloc::<i32>(2).unwrap();
    assert_eq!(guest.run::<fn(Ptr<i32>) -> i32>("pipe", (ends,)), 0);
    let error = guest.checkpoint().unwrap_err();
    assert!(error.to_string().contains("pipe"), "{error}");
    assert_eq!(guest.count(), 2);
    guest.rollback().unwrap();
    assert_eq!(guest.count(), 1);
}

#[test]
fn pages_that_a_fork_would_wipe_are_wiped_in_clones_and_rollbacks() {
    let mut guest = Guest::basic();
    let (wiped, kept) = (guest.map(4096), guest.map(4096));
    let advice = (wiped, 4096, libc::MADV_WIPEONFORK);
    assert_eq!(guest.run::<fn(Ptr<i64>, usize, i32) -> i32>("madvise", advice), 0);
    let fill = |guest: &mut Guest| [wiped, kept].map(|page| guest.poke(page, 1).unwrap());
    let look = |guest: &mut Guest| [wiped, kept].map(|page| guest.peek(page).unwrap());
    fill(&mut guest);
    let checkpoint = guest.checkpoint().unwrap();
    if let Some(mut clone) = guest.cloned(&checkpoint) {
        assert_eq!(look(&mut clone), [0, 1]);
    }
    for _ in 0..2 {
        fill(&mut guest);
        assert_eq!(look(&mut guest), [1, 1]);
        guest.crash();
        assert_eq!(look(&mut guest), [0, 1]);
    }
}

#[test]
fn clones_and_rollbacks_never_repeat_openssls_random_bytes() {
    let mut guest = Guest::of(
        &cofferdam::Image::open_with("libcrypto.so.3", &testkit::policy().hide("/")).unwrap(),
    );
    let buffer = guest.alloc::<u128>(1).unwrap();
    let mut seen = HashSet::new();
    let mut draw = |guest: &mut Guest| {
        assert_eq!(guest.run::<fn(Ptr<u128>, i32) -> i32>("RAND_bytes", (buffer, 16)), 1);
        assert!(seen.insert(guest.read(buffer).unwrap()), "draw {} is a repeat", seen.len());
    };
    draw(&mut guest);
    let checkpoint = guest.checkpoint().unwrap();
    for _ in 0..4 {
        draw(&mut guest);
        guest.cloned(&checkpoint).iter_mut().for_each(&mut draw);
        guest.rollback().unwrap();
    }
    guest.set_transient(true);
    (0..4).for_each(|_| draw(&mut guest));
}
