//! Threads that run at the same time.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use cofferdam::ErrorKind::*;
use cofferdam::{Domain, Engine, Function, Image, Policy};
use testkit::{child, fails, guest_library, needs, policy};

use crate::support::Guest;

static FILE: LazyLock<PathBuf> =
    LazyLock::new(|| guest_library("domains/parallel.c", &["-pthread"]));

/// As many looks as take several turns.
const A_WHILE: i64 = 500_000;

fn under(policy: Policy) -> Guest {
    let policy = policy.timeout(Duration::from_secs(300));
    Guest::of(&Image::open_with(&*FILE, &policy).unwrap())
}

/// A guest on two CPUs, whose worker is running.
fn busy(policy: Policy) -> Guest {
    needs::two_cpus();
    let mut guest = under(policy.cpus(2));
    assert_eq!(guest.run::<fn() -> i32>("start", ()), 0);
    guest
}

fn overlaps(guest: &mut Guest, looks: i64) -> bool {
    guest.run::<fn(i64) -> i32>("sees_overlap", (looks,)) == 1
}

#[test]
fn a_library_has_one_cpu_by_default() {
    let mut guest = under(policy());
    assert_eq!(guest.run::<fn() -> i64>("count_cpus", ()), 1);
    guest.run::<fn() -> i32>("start", ());
    assert!(!overlaps(&mut guest, A_WHILE));
    assert_eq!(guest.run::<fn(i32, i32) -> i32>("pin", (1, 0)), 1);
    guest.was_refused("cpus");
}

#[test]
fn it_sees_the_cpus_that_it_has_and_no_more_than_the_hosts() {
    let hosts = std::thread::available_parallelism().unwrap().get().min(64);
    for (wanted, given) in [(0, 1), (2, hosts.min(2)), (1000, hosts)] {
        assert_eq!(under(policy().cpus(wanted)).run::<fn() -> usize>("count_cpus", ()), given);
    }
}

#[test]
fn threads_overlap_unless_they_are_pinned_together() {
    let mut guest = busy(policy());
    assert_eq!(guest.run::<fn(i32, i32) -> i32>("pin", (1, 1)), 0);
    assert!(!overlaps(&mut guest, A_WHILE));
    assert_eq!(guest.run::<fn(i32, i32) -> i32>("pin", (1, 0)), 0);
    assert!(overlaps(&mut guest, i64::MAX));
    guest.run::<fn()>("signal_worker", ());
    guest.run::<fn()>("await_workers_time", ());
    assert_eq!(guest.run::<fn() -> i32>("stop", ()), 0);
}

#[test]
fn callbacks_run_on_the_calling_thread_and_nothing_runs_meanwhile() {
    let (mut guest, caller) = (busy(policy()), std::thread::current().id());
    let beats = guest.variable::<i64>("beats").unwrap();
    let stands_still = move |domain: &Domain| {
        let before = domain.read(beats).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        before > 0 && domain.read(beats).unwrap() == before
    };
    let callback = guest.callback::<fn()>(move |domain, ()| {
        assert!(std::thread::current().id() == caller && stands_still(domain));
        Ok(())
    });
    let callback = callback.unwrap();
    guest.run::<fn(Function<fn()>)>("on_worker", (callback,));
    guest.run::<fn(Function<fn()>)>("beside_worker", (callback,));
    guest.run::<fn()>("await_beats", ());
    assert!(stands_still(&guest));
}

#[test]
fn any_end_of_a_thread_ends_the_call_and_a_checkpoint_has_them_all() {
    let mut guest = busy(policy());
    guest.run::<fn()>("await_beats", ());
    guest.checkpoint().unwrap();
    for (how, kind, words) in [
        (0, BadWrite, "crash_on_purpose"),
        (1, IllegalInstruction, "trap_on_purpose"),
        (3, Exited, "7"),
        (4, BadRead, "read_wildly"),
    ] {
        fails(guest.attempt::<fn(i32)>("end_on_worker", (how,)), kind, words);
    }
    guest.set_timeout(Some(Duration::from_millis(100)));
    fails(guest.attempt::<fn(i32)>("end_on_worker", (2,)), Timeout, "");
    guest.set_timeout(None);
    assert_eq!(guest.run::<fn() -> i32>("stop", ()), 0);
}

#[test]
fn a_rollback_undoes_what_other_threads_wrote() {
    let mut guest = busy(policy());
    guest.checkpoint().unwrap();
    // Rollbacks that find nothing new make the next ones trust the calling thread's count of faults.
    for _ in 0..100 {
        guest.run::<fn() -> i64>("count_cpus", ());
        guest.rollback().unwrap();
    }
    for _ in 0..3 {
        assert_eq!(guest.run::<fn() -> i32>("fill_on_worker", ()), 0);
        assert_eq!(guest.run::<fn() -> i32>("fill_on_worker", ()), 64);
        guest.rollback().unwrap();
    }
}

#[test]
fn teams_give_the_answers_that_they_give_on_one_cpu() {
    needs::two_cpus();
    let mut policies = vec![policy(), policy().cpus(8)];
    if testkit::engine() == Engine::Translate {
        policies.push(policy().cpus(8).check_return_addresses());
    }
    let sums = Vec::from_iter(policies.into_iter().map(|policy| {
        let mut guest = under(policy);
        [2, 5].map(|size| guest.run::<fn(i64, i64) -> i64>("work_in_team", (size, 60)))
    }));
    assert!(sums[0][0] > 0 && sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
}

#[test]
fn a_sleeper_wakes_among_busy_threads() {
    assert_eq!(under(policy().cpus(2)).run::<fn() -> i32>("sleep_in_crowd", ()), 0);
}

#[test]
fn a_thread_runs_the_code_that_another_has_rewritten() {
    assert_eq!(busy(policy()).run::<fn(i32) -> i32>("rewrite_code", (10,)), 10);
}

#[test]
fn a_forked_host_has_parallel_threads_too() {
    needs::two_cpus();
    child::passes(|| {
        let mut guest = busy(policy());
        let work = |guest: &mut Guest| guest.run::<fn(i64, i64) -> i64>("work_in_team", (2, 8));
        let sum = work(&mut guest);
        child::passes_in_fork(|| assert_eq!(work(&mut guest), sum));
        assert_eq!(work(&mut guest), sum);
    });
}
