//! Calls from the guest to the host, and from there to the same guest again.

use std::error::Error as _;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, thread};

use cofferdam::ErrorKind::*;
use cofferdam::{Function, Ptr};
use testkit::child::{is_child, this_program};
use testkit::fails;

use crate::support::{Apply, BASIC, Guest, RUNTIME, Unary};

/// A callback that has the guest call it again with one less, and at zero calls `last`.
fn countdown(guest: &mut Guest, last: &str) -> Function<Unary> {
    let apply = guest.image.function::<Apply>("apply").unwrap();
    let last = guest.image.function::<fn() -> i64>(last).unwrap();
    let itself = Arc::new(OnceLock::new());
    let inner = itself.clone();
    let callback = guest.callback::<Unary>(move |guest, (left,)| match left {
        0 => Ok(guest.call(&last, ())?),
        _ => Ok(guest.call(&apply, (*inner.get().unwrap(), left - 1))? + 1000),
    });
    *itself.get_or_init(|| callback.unwrap())
}

#[test]
fn qsort_compares_in_the_host() {
    type Compare = fn(Ptr<u32>, Ptr<u32>) -> i32;
    let mut guest = Guest::basic();
    let mut numbers: Vec<_> = (0..1000_u32).map(|n| n.wrapping_mul(0x9e37_79b1)).collect();
    let compare =
        guest.callback::<Compare>(|guest, (a, b)| Ok(guest.read(a)?.cmp(&guest.read(b)?) as i32));
    let args = (guest.copy_in(&numbers).unwrap(), numbers.len(), 4, compare.unwrap());
    guest.run::<fn(Ptr<u32>, usize, usize, Function<Compare>)>("qsort", args);
    numbers.sort();
    assert_eq!(guest.copy_out(args.0, numbers.len()).unwrap(), numbers);
}

#[test]
fn a_callback_can_call_and_allocate_in_its_own_domain() {
    let mut guest = Guest::basic();
    let callback = countdown(&mut guest, "count");
    assert_eq!(guest.run::<Apply>("apply", (callback, 50)), 50 * 1000 + 52);

    let greet = guest.callback::<fn() -> Ptr<u8>>(|guest, ()| Ok(guest.copy_in_c_string("hi")?));
    let text = guest.call(&greet.unwrap(), ()).unwrap();
    assert_eq!(&*guest.read_c_string(text).unwrap(), c"hi");
}

#[test]
fn an_error_ends_the_call_and_is_its_source() {
    let mut guest = Guest::basic();
    let host = guest.callback::<Unary>(|_, _| Err(io::Error::other("disk full").into())).unwrap();
    let error = fails(guest.attempt::<Apply>("apply", (host, 0)), Callback, "disk full");
    assert!(error.source().unwrap().is::<io::Error>());
    assert!(error.backtrace().iter().any(|frame| frame.function() == Some("apply")), "{error:#}");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_panic_ends_the_call_and_is_not_blamed_on_the_guest() {
    let mut guest = Guest::basic();
    let host = guest.callback::<Unary>(|_, (n,)| panic!("cannot take {n}")).unwrap();
    let error = fails(guest.attempt::<Apply>("apply", (host, 3)), Callback, "cannot take 3");
    assert_eq!(error.signal(), None);
    assert_eq!(guest.count(), 1);
}

#[test]
#[allow(unsafe_code, reason = "the host has to crash")]
fn a_host_crash_in_a_callback_is_the_hosts() {
    if !is_child() {
        let mut child = this_program();
        child.args(["--exact", "callbacks::a_host_crash_in_a_callback_is_the_hosts"]);
        let output = child.env(testkit::child::CHILD, "1").output().unwrap();
        return assert_eq!(output.status.signal(), Some(libc::SIGSEGV), "{output:?}");
    }
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    let mut guest = Guest::basic();
    let host = guest.callback::<Unary>(|_, _| {
        // SAFETY: nothing is mapped there, so the process ends without having changed anything.
        unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(0) };
        Ok(0)
    });
    let survived = guest.attempt::<Apply>("apply", (host.unwrap(), 0));
    panic!("the host's crash became {survived:?}");
}

#[test]
fn a_crash_in_a_nested_call_ends_every_call_around_it() {
    let mut guest = Guest::basic();
    let callback = countdown(&mut guest, "crash");
    fails(guest.attempt::<Apply>("apply", (callback, 5)), BadWrite, "in crash");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_callback_cannot_carry_on_in_a_guest_that_has_crashed() {
    let mut guest = Guest::basic();
    let [crash, count] = ["crash", "count"].map(|name| BASIC.function::<fn()>(name).unwrap());
    let host = guest.callback::<Unary>(move |guest, _| {
        fails(guest.call(&crash, ()), BadWrite, "in crash");
        fails(guest.call(&count, ()), BadWrite, "has failed");
        fails(guest.read(BASIC.variable::<i64>("counter")?), BadWrite, "has failed");
        Ok(0)
    });
    fails(guest.attempt::<Apply>("apply", (host.unwrap(), 0)), BadWrite, "has failed");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_callback_cannot_roll_back_take_a_checkpoint_or_replace_its_domain() {
    let mut guest = Guest::basic();
    let host = guest.callback::<Unary>(|guest, _| {
        fails(guest.rollback(), InvalidInput, "inside a callback");
        fails(guest.checkpoint(), InvalidInput, "inside a callback");
        fails(guest.set_up(|_| Ok(())), InvalidInput, "inside a callback");
        Ok(9)
    });
    assert_eq!(guest.run::<Apply>("apply", (host.unwrap(), 0)), 9);

    let host = guest.callback::<Unary>(|guest, _| {
        for _ in 0..4 {
            *guest = BASIC.spawn()?;
        }
        Ok(0)
    });
    fails(guest.attempt::<Apply>("apply", (host.unwrap(), 0)), Callback, "replaced the domain");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_callback_cannot_return_a_foreign_pointer() {
    let (mut guest, foreign) = (Guest::basic(), Guest::basic().alloc::<u8>(1).unwrap());
    let host = guest.callback::<fn() -> Ptr<u8>>(move |_, ()| Ok(foreign)).unwrap();
    fails(guest.call(&host, ()), Callback, "another domain");
}

#[test]
fn endless_recursion_through_callbacks_overflows_no_host_stack() {
    // The host's stack runs out first on the small thread, and the guest's on the large one.
    let cases = [(128 << 10, 8 << 20, "host thread's stack"), (256 << 20, 64 << 10, "")];
    for (host_stack, guest_stack, words) in cases {
        let mut guest = Guest::under(testkit::policy().stack(guest_stack));
        let callback = countdown(&mut guest, "count");
        let recurse = move || {
            fails(guest.attempt::<Apply>("apply", (callback, i64::MAX)), StackOverflow, words);
            assert_eq!(guest.count(), 1);
        };
        thread::Builder::new().stack_size(host_stack).spawn(recurse).unwrap().join().unwrap();
    }
}

#[test]
fn longjmp_and_exceptions_do_not_pass_through_the_host() {
    let mut guest = Guest::basic();
    let jump_out = BASIC.function::<Unary>("jump_out").unwrap();
    assert_eq!(guest.run::<fn(Function<Unary>) -> i32>("set_jump_and_call", (jump_out,)), 1);
    let host = guest.callback::<Unary>(move |guest, n| Ok(guest.call(&jump_out, n)?)).unwrap();
    fails(guest.attempt::<fn(Function<Unary>)>("set_jump_and_call", (host,)), BadJump, "longjmp");

    type Catch = fn(Function<fn()>) -> i32;
    let (mut guest, throw) = (Guest::of(&RUNTIME), RUNTIME.function("throw_uncaught").unwrap());
    assert_eq!(guest.run::<Catch>("catch_around", (throw,)), 1);
    let host = guest.callback::<fn()>(move |guest, ()| Ok(guest.call(&throw, ())?)).unwrap();
    fails(guest.attempt::<Catch>("catch_around", (host,)), UncaughtException, "bad header");
}

#[test]
fn guest_threads_call_back_on_the_calling_thread() {
    let mut guest = Guest::of(&RUNTIME);
    let (caller, seen) = (thread::current().id(), Arc::new(Mutex::new(Vec::new())));
    let (log, sleep) = (seen.clone(), RUNTIME.function::<fn(u32)>("usleep").unwrap());
    let pthread_self = RUNTIME.function::<fn() -> u64>("pthread_self").unwrap();
    let host = guest.callback::<Unary>(move |guest, (number,)| {
        assert_eq!(thread::current().id(), caller);
        let before = guest.call(&pthread_self, ())?;
        // While this thread sleeps the others call back too, and they wake in another order.
        guest.call(&sleep, (2000 * number as u32,))?;
        assert_eq!(guest.call(&pthread_self, ())?, before);
        log.lock().unwrap().push(number);
        Ok(number * number)
    });
    let args = (host.unwrap(), 4);
    assert_eq!(guest.run::<fn(Function<Unary>, i32) -> i64>("call_from_threads", args), 30);
    assert_eq!(seen.lock().unwrap().len(), 4);

    let args = (guest.callback::<Unary>(|_, _| Err("no".into())).unwrap(), 4);
    fails(guest.attempt::<fn(Function<Unary>, i32)>("call_from_threads", args), Callback, "no");
    assert_eq!(guest.run::<fn(i32) -> i64>("sum_in_threads", (2,)), 300);
}

#[test]
fn a_callback_is_dropped_when_it_is_forgotten_or_rolled_back() {
    let (mut guest, token) = (Guest::basic(), Arc::new(7));
    let [first, _] = [token.clone(), token.clone()]
        .map(|token| guest.callback::<Unary>(move |_, _| Ok(*token)).unwrap());
    guest.run::<fn(Function<Unary>)>("remember", (first,));
    assert_eq!(guest.run::<Unary>("call_remembered", (0,)), 7);
    guest.forget_callback(first).unwrap();
    assert_eq!(Arc::strong_count(&token), 2);
    fails(guest.forget_callback(first), BadPointer, "not one of this domain's callbacks");
    fails(guest.attempt::<Unary>("call_remembered", (0,)), BadJump, "bad jump");
    assert_eq!(Arc::strong_count(&token), 1);
}

#[test]
fn the_limit_on_callbacks_is_high_and_stated() {
    let mut guest = Guest::basic();
    let made: Vec<_> =
        (0..).map_while(|n| guest.callback::<Unary>(move |_, _| Ok(n)).ok()).collect();
    assert!(made.len() > 8000);
    fails(guest.callback::<fn()>(|_, ()| Ok(())), InvalidInput, &made.len().to_string());
    assert_eq!(guest.run::<Apply>("apply", (*made.last().unwrap(), 0)), made.len() as i64 - 1);
}
