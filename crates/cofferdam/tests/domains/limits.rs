//! Deadlines, cancellation, and the limits on what a guest may hold.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cofferdam::ErrorKind::*;
use cofferdam::{Function, Image, Ptr};
use testkit::{fails, guest_library, policy};

use crate::support::{Apply, BASIC_FILE, Guest, SOON, Unary};

#[test]
fn a_deadline_ends_whatever_the_guest_is_doing() {
    let mut guest = Guest::basic();
    guest.set_memory_limit(32 << 20);
    let endless = [
        "spin",
        "block_signals_and_spin",
        "churn_heap",
        "leak_heap",
        "sleep_long",
        "read_empty_pipe",
    ];
    for name in endless {
        guest.set_timeout(SOON);
        fails(guest.attempt::<fn()>(name, ()), Timeout, "timed out after 30ms");
        guest.set_timeout(None);
        assert_eq!(guest.count(), 1, "after {name}");
    }
}

#[test]
fn a_deadline_ends_a_read_of_a_granted_descriptor() {
    let (reader, _writer) = std::io::pipe().unwrap();
    let mut guest = Guest::under(policy().descriptor(0, reader));
    guest.set_timeout(SOON);
    fails(guest.attempt::<fn() -> i32>("getchar", ()), Timeout, "timed out");
}

#[test]
fn a_deadline_ends_a_stream_of_callbacks_and_spares_the_host() {
    let mut guest = Guest::basic();
    let host = guest.callback::<Unary>(|_, _| {
        let nap = rustix::time::Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        // This fails if a signal interrupts it.
        Ok(rustix::event::poll(&mut [], Some(&nap))? as i64)
    });
    guest.set_timeout(SOON);
    fails(guest.attempt::<fn(Function<Unary>)>("call_for_ever", (host.unwrap(),)), Timeout, "");
}

#[test]
fn a_deadline_ends_a_constructor() {
    let library = guest_library("domains/tiny.c", &["-DCONSTRUCTOR=for (;;) {}"]);
    // A load's own deadline is 30 s or more, so the call around it brings a shorter one.
    let (sender, errors) = mpsc::channel();
    // On a busy machine that may pass before the constructor has started.
    let reached = (7..16).any(|power| {
        let (mut guest, library, sender) = (Guest::basic(), library.clone(), sender.clone());
        let load = guest.callback::<Unary>(move |_, _| {
            Ok(sender.send(Image::open_with(&library, &policy()).map(drop)).map(|()| 0)?)
        });
        guest.set_timeout(Some(Duration::from_millis(1 << power)));
        fails(guest.attempt::<fn(Function<Unary>)>("call_for_ever", (load.unwrap(),)), Timeout, "");
        errors.try_iter().any(|load| !fails(load, Timeout, "while loading").stderr().is_empty())
    });
    assert!(reached);
}

#[test]
fn a_timeout_for_calls_is_not_too_short_for_loading() {
    let flags = ["-include", "unistd.h", "-DCONSTRUCTOR=usleep(20000)"];
    let policy = policy().discard_output().timeout(Duration::from_nanos(1));
    let image = Image::open_with(guest_library("domains/tiny.c", &flags), &policy).unwrap();
    let sleep = image.function::<fn(u32) -> u32>("sleep").unwrap();
    // Under keys, the second domain is another load.
    for mut domain in [image.spawn().unwrap(), image.spawn().unwrap()] {
        fails(domain.call(&sleep, (3600,)), Timeout, "");
    }
}

#[test]
fn a_guest_sees_the_cpu_time_that_it_has_used() {
    // Each step waits for a remainder, which takes any CPU over a nanosecond.
    let used = Guest::basic().run::<Unary>("cpu_time_of_work", (50_000_000,));
    assert!(used >= 40_000, "{used} µs");
}

#[test]
fn each_call_has_a_deadline_of_its_own() {
    let mut guest = Guest::under(policy().timeout(Duration::MAX));
    guest.set_timeout(SOON);
    let _may_time_out = guest.attempt::<fn()>("count", ());
    thread::sleep(2 * SOON.unwrap());
    guest.set_timeout(Some(Duration::from_secs(3600)));
    assert_eq!(guest.run::<fn(u32) -> i32>("usleep", (50_000,)), 0);
    guest.set_timeout(Some(Duration::ZERO));
    fails(guest.attempt::<fn()>("spin", ()), Timeout, "timed out");
}

#[test]
fn another_thread_cancels_a_call() {
    let mut guest = Guest::basic();
    for name in ["call_then_spin", "call_then_sleep", "call_for_ever"] {
        let (canceller, (started, has_started)) = (guest.canceller().unwrap(), mpsc::channel());
        let host = guest.callback::<Unary>(move |_, _| Ok(started.send(()).is_ok().into()));
        let other = thread::spawn(move || {
            has_started.recv().unwrap();
            drop(has_started);
            thread::sleep(Duration::from_millis(10));
            canceller.cancel();
        });
        fails(guest.attempt::<fn(Function<Unary>)>(name, (host.unwrap(),)), Cancelled, "cancelled");
        other.join().unwrap();
        assert_eq!(guest.count(), 1);
    }
}

#[test]
fn a_heartbeat_runs_on_the_calling_thread_and_can_end_the_call() {
    thread_local!(static BEATS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
    let third_stops = || {
        assert_eq!(Guest::basic().count(), 1);
        BEATS.replace(BEATS.get() + 1) < 2
    };
    for name in ["spin", "sleep_long"] {
        let mut guest = Guest::basic();
        BEATS.set(0);
        guest.set_heartbeat(Duration::from_millis(5), third_stops).unwrap();
        fails(guest.attempt::<fn()>(name, ()), Cancelled, "cancelled");
        assert_eq!(BEATS.get(), 3);
    }
}

#[test]
fn a_cancellation_waits_for_one_call_unless_it_is_withdrawn() {
    let mut guest = Guest::basic();
    let canceller = guest.canceller().unwrap();
    canceller.cancel();
    canceller.withdraw();
    assert_eq!(guest.count(), 1);
    canceller.cancel();
    fails(guest.attempt::<fn()>("count", ()), Cancelled, "cancelled");
    assert_eq!(guest.count(), 1);

    let inner = canceller.clone();
    let host = guest.callback::<Unary>(move |_, _| {
        inner.cancel();
        Ok(0)
    });
    fails(guest.attempt::<Apply>("apply", (host.unwrap(), 0)), Cancelled, "cancelled");
    drop(guest);
    canceller.cancel();
}

#[test]
fn memory() {
    let mut guest = Guest::under(policy().memory(32 << 20));
    let block = guest.alloc::<u8>(16 << 20).unwrap();
    fails(guest.alloc::<u8>(16 << 20), OutOfMemory, "Policy::memory");
    assert!(guest.run::<fn(usize) -> Ptr<u8>>("malloc", (16 << 20,)).is_null());
    assert_eq!(guest.errno().unwrap(), libc::ENOMEM);
    guest.was_refused("Policy::memory");
    guest.free(block).unwrap();
    guest.alloc::<u8>(16 << 20).unwrap();
    // A refusal that the guest survived is not blamed for a crash in a later call.
    guest.crash();

    guest.set_memory_limit(128 << 20);
    guest.alloc::<u8>(100 << 20).unwrap();
    fails(Image::open_with(&*BASIC_FILE, &policy().memory(1 << 20)), OutOfMemory, "memory limit");
}

#[test]
fn a_reservation_counts_as_memory_once_it_is_writable() {
    let mut guest = Guest::basic();
    guest.set_memory_limit(32 << 20);
    let args = (0, 1 << 30, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
    let start = guest.run::<fn(u64, usize, i32, i32, i32, i64) -> i64>("mmap", args);
    let results = [1 << 20, 1 << 30].map(|length| {
        guest.run::<fn(i64, usize, i32) -> i32>("mprotect", (start, length, libc::PROT_WRITE))
    });
    assert_eq!(results, [0, -1]);
}

#[test]
fn stack() {
    let mut small = Guest::under(policy().stack(256 << 10));
    assert_eq!(small.run::<Unary>("use_stack", (128,)), 128);
    fails(small.attempt::<Unary>("use_stack", (256,)), StackOverflow, "use_stack");
    assert_eq!(Guest::basic().run::<Unary>("use_stack", (7000,)), 7000);
    fails(Guest::basic().attempt::<Unary>("use_stack", (8192,)), StackOverflow, "use_stack");
    fails(Image::open_with(&*BASIC_FILE, &policy().stack(1)), InvalidInput, "64 KiB to 2 GiB");
}

#[test]
fn mappings_descriptors_and_threads() {
    let mut guest = Guest::under(policy().max_mappings(100).max_descriptors(10).max_threads(5));
    // The guest starts with some mappings, three descriptors and a thread.
    for (what, expected) in [("mappings", 50..=99), ("descriptors", 7..=7), ("threads", 4..=4)] {
        for _ in 0..2 {
            let taken = guest.run::<fn(i32) -> i32>(&format!("take_{what}"), (1000,));
            assert!(expected.contains(&taken), "{taken} {what}");
            guest.was_refused(&format!("Policy::max_{what}"));
            guest.rollback().unwrap();
            assert_eq!(guest.refusals(), []);
        }
    }
}
