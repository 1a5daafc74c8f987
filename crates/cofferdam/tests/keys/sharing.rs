//! More domains, and more threads, than there are keys.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use cofferdam::{ErrorKind, Function, Ptr};
use testkit::child::{self, wait_until};
use testkit::tenant::Meeting;

use crate::support::*;

/// More than any CPU has keys for.
const MANY: usize = 20;

type Unary = fn(u64) -> u64;
type Apply = fn(Function<Unary>, u64) -> u64;

/// The guests that have a key to themselves. The others share one that no guest gets.
fn seated(guests: &[Guest]) -> Vec<usize> {
    let keys = keys_of(guests);
    let is_alone = |&index: &usize| keys.iter().filter(|&&key| key == keys[index]).count() == 1;
    (0..guests.len()).filter(is_alone).collect()
}

/// Runs `body` while every key is in use, and the other guests' threads sleep.
fn with_every_key_in_use(guests: &mut [Guest], body: impl FnOnce()) {
    let (meeting, count) = (Meeting::new(), guests.len());
    let name = || thread::Builder::new().name("caller".into());
    thread::scope(|scope| {
        for guest in guests {
            name().spawn_scoped(scope, || assert_eq!(guest.stay(&meeting).unwrap(), 1)).unwrap();
        }
        wait_until(|| meeting.entered() > 0 && meeting.entered() + sleeping_for_keys() == count);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert!((8..15).contains(&meeting.entered()), "{} are inside", meeting.entered());
            body();
        }));
        meeting.end(1);
        outcome.unwrap();
    });
    assert_eq!(meeting.entered(), count);
}

/// The callers that are in a `futex` wait for one bit, as only the wait for a key is.
fn sleeping_for_keys() -> usize {
    let is_waiting = |task: &std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(task.path().join(name)).unwrap_or_default();
        let call = read("syscall");
        let words: Vec<_> = call.split(' ').collect();
        let bits = words.get(6).and_then(|bits| u64::from_str_radix(&bits[2..], 16).ok());
        read("comm") == "caller\n" && words[0] == "202" && bits.is_some_and(u64::is_power_of_two)
    };
    std::fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_waiting).count()
}

#[test]
fn domains_keep_their_state_and_their_secrets_as_keys_go_round() {
    with_keys(|| {
        let mut guests = Guest::crowd(MANY);
        let globals: Vec<_> = guests.iter().map(|guest| Ptr::at(guest.global)).collect();
        for round in 1..=3 {
            guests.iter_mut().for_each(|guest| assert_eq!(guest.count(), round));
        }
        for (index, guest) in guests.iter_mut().enumerate() {
            // Among these are the key's last owner, and domains with no key.
            for (other, &global) in globals.iter().enumerate().filter(|(other, _)| *other != index)
            {
                assert_eq!(guest.peek(global).unwrap_err().kind(), ErrorKind::BadRead, "{other}");
            }
        }
    });
}

#[test]
fn sharing_follows_the_model() {
    with_keys(|| {
        let (mut guests, mut random) = (Guest::crowd(MANY), fastrand::Rng::with_seed(1));
        // Those that have a key, with the least recently used first.
        let mut model = seated(&guests);
        for step in 0..60 {
            let called = random.usize(..MANY);
            guests[called].count();
            model.remove(model.iter().position(|&other| other == called).unwrap_or(0));
            model.push(called);
            let mut expected = model.clone();
            expected.sort_unstable();
            assert_eq!(seated(&guests), expected, "at step {step}");
        }
    });
}

#[test]
fn the_key_that_was_used_least_recently_is_taken() {
    with_keys(|| {
        let mut guests = Guest::crowd(MANY);
        let oldest = seated(&guests)[0];
        assert_eq!(seated(&guests), Vec::from_iter(oldest..MANY));
        assert!(MANY - oldest >= 12);

        let key = guests[oldest + 1].key();
        guests[oldest].count();
        guests[0].count();
        assert_eq!(
            seated(&guests),
            Vec::from_iter([0, oldest].into_iter().chain(oldest + 2..MANY))
        );
        assert_eq!(guests[0].key(), key);
    });
}

#[test]
fn a_pinned_domain_keeps_its_key_until_it_is_unpinned() {
    with_keys(|| {
        let (mut pinned, mut guests) = (Guest::under(policy()), Guest::crowd(MANY));
        pinned.set_pinned(true).unwrap();
        pinned.count();
        let key = pinned.key();
        pinned.poke(Ptr::null(), 0).unwrap_err();
        guests.iter_mut().for_each(|guest| _ = guest.count());
        assert_eq!(pinned.key(), key);
        assert!(!keys_of(&guests).contains(&key));

        pinned.set_pinned(false).unwrap();
        guests.iter_mut().for_each(|guest| _ = guest.count());
        assert!(pinned.key() != key && keys_of(&guests).contains(&key));
    });
}

#[test]
fn pins_leave_keys_for_the_others() {
    with_keys(|| {
        let mut guests = Guest::crowd(MANY);
        let pins = guests.iter_mut().map_while(|guest| guest.set_pinned(true).ok()).count();
        assert!((6..12).contains(&pins), "{pins}");
        let refusal = guests[pins].set_pinned(true).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert!(refusal.to_string().contains("unpin or drop one"), "{refusal}");
        guests.iter_mut().for_each(|guest| assert_eq!(guest.count(), 1));

        guests.remove(0);
        guests[pins].set_pinned(true).unwrap();
    });
}

#[test]
fn threads_sleep_while_every_key_is_in_use_but_meet_their_deadlines() {
    with_keys(|| {
        let (mut late, mut pinned) = (Guest::under(policy()), Guest::under(policy()));
        pinned.set_pinned(true).unwrap();
        let count = late.function::<fn() -> u64>("count").unwrap();
        with_every_key_in_use(&mut Guest::crowd(MANY), || {
            late.set_timeout(Some(Duration::from_millis(20)));
            assert_eq!(late.call(&count, ()).unwrap_err().kind(), ErrorKind::Timeout);
            assert_eq!(pinned.count(), 1);
        });
        late.set_timeout(None);
        assert_eq!(late.count(), 1);
    });
}

#[test]
fn a_forked_child_gets_the_keys_of_threads_that_it_lacks() {
    with_keys(|| {
        let mut idle = Guest::crowd(MANY);
        with_every_key_in_use(&mut Guest::crowd(MANY), || {
            child::passes_in_fork(|| {
                idle.iter_mut().for_each(|guest| assert_eq!(guest.count(), 1));
                assert!(seated(&idle).len() >= 12);
                let other = Ptr::at(idle[1].global);
                assert_eq!(idle[0].peek(other).unwrap_err().kind(), ErrorKind::BadRead);
            });
        });
        assert_eq!(idle[0].count(), 1);
    });
}

#[test]
fn nested_calls_on_many_threads_cannot_deadlock() {
    const DEPTH: u64 = 3;
    with_keys(|| {
        let (image, all_at_the_bottom) = (image(), Arc::new(Barrier::new(MANY)));
        let apply = image.function::<Apply>("apply").unwrap();
        let chain = || {
            let (mut inner, barrier) = (Guest::of(&image), all_at_the_bottom.clone());
            let meet = move |_: &mut _, (value,)| Ok((barrier.wait(), value).1);
            let mut next = inner.callback::<Unary>(meet).unwrap();
            for _ in 1..DEPTH {
                let (mut outer, called) = (Guest::of(&image), Mutex::new(inner));
                let pass_on = move |_: &mut _, (value,)| {
                    Ok(called.lock().unwrap().call(&apply, (next, value))?)
                };
                (next, inner) = (outer.callback::<Unary>(pass_on).unwrap(), outer);
            }
            (inner, next)
        };
        thread::scope(|scope| {
            for (mut guest, next) in Vec::from_iter((0..MANY).map(|_| chain())) {
                scope.spawn(move || {
                    (0..10).for_each(|n| {
                        assert_eq!(guest.call(&apply, (next, n)).unwrap(), n + DEPTH)
                    });
                });
            }
        });
    });
}

#[test]
fn keys_change_hands_while_other_threads_copy_and_crash() {
    with_keys(|| {
        let (mut guests, finished) = (Guest::crowd(4 * 6), AtomicUsize::new(0));
        let work = |guests: &mut [Guest]| {
            for round in 0..40 {
                for guest in &mut *guests {
                    let word = guest.alloc_value(&round).unwrap();
                    assert_eq!(
                        (guest.peek(word).unwrap(), guest.read(word).unwrap()),
                        (round, round)
                    );
                    guest.poke(Ptr::null(), 0).unwrap_err();
                }
            }
            finished.fetch_add(1, SeqCst);
        };
        thread::scope(|scope| guests.chunks_mut(6).for_each(|own| _ = scope.spawn(|| work(own))));
        assert_eq!(finished.load(SeqCst), 4);
    });
}

unsafe extern "C" {
    safe fn pkey_alloc(flags: u32, rights: u32) -> i32;
    safe fn pkey_get(key: i32) -> i32;
    safe fn pkey_free(key: i32) -> i32;
    fn pkey_mprotect(start: *mut libc::c_void, length: usize, protection: i32, key: i32) -> i32;
}

#[test]
fn the_hosts_own_keys_are_left_alone() {
    with_keys(|| {
        let (own, writable) = ([0, 1, 2].map(|rights| pkey_alloc(0, rights)), 3);
        // SAFETY: the page is new, and this thread has its key open.
        let page = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let page = libc::mmap(std::ptr::null_mut(), 4096, writable, flags, -1, 0);
            assert_eq!(pkey_mprotect(page, 4096, writable, own[0]), 0);
            &mut *page.cast::<u64>()
        };
        let mut guests = Guest::crowd(MANY);
        guests.push(Guest::under(policy().dangerously_allow_reading_host_memory()));
        let rights = move || own.map(|key| pkey_get(key) as u64);
        for guest in &mut guests {
            let look = guest.callback::<Unary>(move |_, _| Ok(u64::from(rights() == [0, 1, 2])));
            assert_eq!(guest.run::<Apply>("apply", (look.unwrap(), 0)), 2);
            assert_eq!(guest.peek(host_pointer(page)).unwrap_err().kind(), ErrorKind::BadRead);
            assert_eq!(rights(), [0, 1, 2]);
            *page += 1;
        }
        assert_eq!(keys_at([host_pointer(page).address()]), [own[0] as u32]);
        let used: BTreeSet<_> = keys_of(&guests).into_iter().collect();
        assert!(own.iter().all(|&key| !used.contains(&(key as u32))), "{used:?}");
    });
}

#[test]
fn a_lack_of_keys_is_an_error_that_names_the_other_engines() {
    child::passes(|| {
        let taken: Vec<_> = std::iter::repeat_with(|| pkey_alloc(0, 1)).take(15).collect();
        let refusal = cofferdam::Image::open_with(&*KEYED, &policy()).unwrap_err();
        let why = if testkit::needs::has_keys() {
            "needs six protection keys"
        } else {
            "has no protection keys"
        };
        let text = refusal.to_string();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(text.contains(why) && text.contains("translate and process engines"), "{text}");
        if testkit::needs::has_keys() {
            taken[..6].iter().for_each(|&key| assert_eq!(pkey_free(key), 0));
            Guest::crowd(6).iter_mut().for_each(|guest| assert_eq!(guest.count(), 1));
        }
    });
}
