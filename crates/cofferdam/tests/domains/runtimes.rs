//! Guests that start threads, load more code, generate code or signal themselves.

use cofferdam::ErrorKind::*;
use cofferdam::{Function, Ptr};
use libc::{SIGALRM, SIGTERM, SIGUSR1, SIGUSR2};
use testkit::{clone_of, fails, policy};

use crate::support::{Guest, RUNTIME, SOON, answering};

type Nullary = fn() -> i32;

#[test]
fn std_threads_with_locks_and_thread_locals() {
    let mut guest = Guest::of(&RUNTIME);
    for _ in 0..2 {
        assert_eq!(guest.run::<fn(i32) -> i64>("sum_in_threads", (16,)), 100 * (16 * 17 / 2));
    }
}

#[test]
fn openmp_and_its_idle_workers_across_calls_and_checkpoints() {
    let mut guest = Guest::of(&RUNTIME);
    let sum = |guest: &mut Guest| {
        let team = guest.alloc(1).unwrap();
        assert_eq!(guest.run::<fn(i32, Ptr<i32>) -> i64>("sum_with_openmp", (1000, team)), 500_500);
        assert_eq!(guest.read(team).unwrap(), 4);
    };
    sum(&mut guest);
    guest.rollback().unwrap();
    sum(&mut guest);
    let checkpoint = guest.checkpoint().unwrap();
    sum(&mut guest);
    guest.cloned(&checkpoint).iter_mut().for_each(sum);
}

#[test]
fn a_spinning_thread_is_preempted() {
    let mut guest = Guest::of(&RUNTIME);
    assert_eq!(guest.run::<fn(i32) -> i32>("spin_in_turns", (5,)), 10);
    guest.set_timeout(SOON);
    fails(guest.attempt::<fn(i32)>("spin_in_turns", (1 << 29,)), Timeout, "timed out");
}

#[test]
fn a_worker_thread_is_part_of_the_state() {
    let add = |guest: &mut Guest, amount| guest.run::<fn(i32) -> i32>("add_in_worker", (amount,));
    let mut guest = Guest::of(&RUNTIME);
    assert_eq!([add(&mut guest, 1), add(&mut guest, 2)], [1, 3]);
    guest.rollback().unwrap();
    assert_eq!(add(&mut guest, 10), 10);
    let checkpoint = guest.checkpoint().unwrap();
    assert_eq!(add(&mut guest, 5), 15);
    if let Some(mut clone) = guest.cloned(&checkpoint) {
        assert_eq!(add(&mut clone, 7), 17);
    }
    guest.rollback().unwrap();
    assert_eq!(add(&mut guest, 1), 11);
}

/// Has the guest load the library whose `answer` returns this, and find a function in it.
fn plug_in(guest: &mut Guest, answer: i32, name: &str) -> Option<Function<Nullary>> {
    let (path, name) = (guest.path(answering(answer)), guest.copy_in_c_string(name).unwrap());
    let handle = guest.run::<fn(Ptr<u8>, i32) -> u64>("dlopen", (path, libc::RTLD_LAZY));
    (handle != 0).then(|| guest.run::<fn(u64, Ptr<u8>) -> _>("dlsym", (handle, name)))
}

#[test]
fn dlopen_needs_a_grant() {
    let mut guest = Guest::basic();
    let args = (guest.path(answering(1)), libc::RTLD_LAZY);
    let handle = guest.attempt::<fn(Ptr<u8>, i32) -> u64>("dlopen", args);
    fails(handle, cofferdam::ErrorKind::Refused, &format!("Policy::read({:?})", answering(1)));

    let args = (guest.path("libz.so.1"), libc::RTLD_LAZY);
    assert_ne!(
        guest.run::<fn(Ptr<u8>, i32) -> u64>("dlopen", args),
        0,
        "unless it is the system's"
    );
}

#[test]
fn a_rollback_undoes_dlopen_and_a_checkpoint_keeps_it() {
    let mut guest = Guest::under(policy().read(answering(1)).read(answering(2)));
    // The two take turns at one address, so code left over from the other would show.
    for answer in [1, 2, 1] {
        let function = plug_in(&mut guest, answer, "answer").unwrap();
        assert_eq!(guest.call(&function, ()).unwrap(), answer);
        guest.crash();
        let gone = Function::<Nullary>::from_ptr(Ptr::at(function.address()));
        fails(guest.call(&gone, ()), BadJump, "bad jump");
    }
    let count = plug_in(&mut guest, 2, "count_calls").unwrap();
    assert_eq!(guest.call(&count, ()).unwrap(), 1);
    let checkpoint = guest.checkpoint().unwrap();
    assert_eq!(guest.call(&count, ()).unwrap(), 2);
    guest.crash();
    assert_eq!(guest.call(&count, ()).unwrap(), 2);
    if let Some(mut clone) = clone_of(&checkpoint) {
        assert_eq!(clone.call(&count, ()).unwrap(), 2);
    }
}

#[test]
fn a_jit_runs_what_it_wrote_last() {
    for flip_rights in [false, true] {
        let args = (50, flip_rights.into());
        assert_eq!(Guest::basic().run::<fn(i32, i32) -> i32>("sum_of_recompiled", args), 1275);
    }
}

#[test]
// Only x86 sees such a write without being told.
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs x86-64")]
fn generated_code_rewrites_its_own_next_instruction() {
    let mut guest = Guest::basic();
    guest.run::<fn()>("compile_self_rewriting", ());
    assert_eq!([(); 4].map(|()| guest.run::<Nullary>("run_compiled", ())), [1, 2, 3, 4]);
    guest.checkpoint().unwrap();
    for _ in 0..3 {
        assert_eq!([(); 2].map(|()| guest.run::<Nullary>("run_compiled", ())), [5, 6]);
        guest.rollback().unwrap();
    }
}

#[test]
fn generated_code_is_rolled_back_and_is_each_clones_own() {
    let mut guest = Guest::basic();
    guest.run::<fn(i32)>("compile", (1,));
    let code = guest.run::<fn() -> Function<Nullary>>("compiled", ());
    let constant = code.as_ptr().byte_add(if cfg!(target_arch = "x86_64") { 1 } else { 8 });
    assert_eq!(guest.call(&code, ()).unwrap(), 1);
    let mut clone = clone_of(&guest.checkpoint().unwrap());
    for number in 2..5 {
        guest.run::<fn(i32)>("compile", (number,));
        assert_eq!(guest.call(&code, ()).unwrap(), number);
        clone.iter_mut().for_each(|clone| assert_eq!(clone.call(&code, ()).unwrap(), 1));
        guest.write(constant.cast(), &-number).unwrap();
        assert_eq!(guest.call(&code, ()).unwrap(), -number);
        guest.crash();
        assert_eq!(guest.call(&code, ()).unwrap(), 1);
    }
}

#[test]
fn signals_that_a_guest_sends_itself_reach_its_handlers() {
    let mut guest = Guest::basic();
    assert_eq!(guest.run::<Nullary>("signal_self", ()), SIGUSR2 * 10_000 + SIGTERM * 100 + SIGUSR1);
    // The handlers are rolled back with the rest.
    guest.rollback().unwrap();
    fails(guest.attempt::<fn(i32)>("raise", (SIGUSR1,)), Killed, "SIGUSR1");
}

#[test]
fn alarms_interrupt_a_wait_and_a_loop() {
    let mut guest = Guest::basic();
    assert_eq!(guest.run::<Nullary>("spin_until_timer", ()), SIGALRM);
    assert_eq!(guest.run::<Nullary>("pause_until_alarm", ()), SIGALRM);
    guest.rollback().unwrap();
    guest.run::<fn(u32)>("alarm", (1000,));
    guest.rollback().unwrap();
    assert_eq!(guest.run::<fn(u32) -> u32>("alarm", (0,)), 0);
}
