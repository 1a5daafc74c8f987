//! Commits, and the transactions that are made of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use cofferdam::ErrorKind::*;
use cofferdam::{Domain, Error, Function, Pool, Ptr, Result};
use testkit::{child, fails, policy};

use crate::support::{BASIC, Guest, Unary};

const PAGE_WORDS: usize = 512;

type Peek = fn(Ptr<i64>) -> i64;
type Poke = fn(Ptr<i64>, i64);

// These are called thousands of times, and a look-up takes far longer than a call.
static COUNT: LazyLock<Function<fn() -> i64>> = LazyLock::new(|| BASIC.function("count").unwrap());
static PEEK: LazyLock<Function<Peek>> = LazyLock::new(|| BASIC.function("peek").unwrap());
static POKE: LazyLock<Function<Poke>> = LazyLock::new(|| BASIC.function("poke").unwrap());

fn count(domain: &mut Domain) -> Result<i64> {
    domain.call(&COUNT, ())
}

fn peek(domain: &mut Domain, at: Ptr<i64>) -> i64 {
    domain.call(&PEEK, (at,)).unwrap()
}

fn poke(domain: &mut Domain, at: Ptr<i64>, value: i64) -> Result<()> {
    domain.call(&POKE, (at, value))
}

fn crash(domain: &mut Domain) -> Result<()> {
    domain.call(&BASIC.function::<fn()>("crash")?, ())
}

#[test]
fn success_is_kept_and_each_kind_of_failure_is_dropped() {
    for is_transient in [false, true] {
        let mut guest = Guest::basic();
        guest.set_transient(is_transient);
        let kept = guest.transaction(|it| count(it).and_then(|_| it.copy_in(&[7_i64]))).unwrap();
        let mut dropped = Ptr::null();
        let crashed = guest.transaction(|it| {
            dropped = it.copy_in(&[8_i64])?;
            it.write(kept, &9).and(count(it)).and(crash(it))
        });
        fails(crashed, BadWrite, "crash");
        fails(guest.read(dropped), BadPointer, "before a rollback");

        let declined = Error::new(Failed, "declined");
        fails(guest.transaction(|it| count(it).and(Err::<(), _>(declined))), Failed, "declined");
        let panics = |it: &mut Domain| count(it).map(|_| panic!("as it should"));
        assert!(catch_unwind(AssertUnwindSafe(|| guest.transaction::<(), _>(panics))).is_err());
        fails(guest.transaction(|it| crash(it).or(Ok(())).and(count(it))), InvalidInput, "midst");

        assert_eq!((peek(&mut guest, kept), guest.count()), (7, 2));
        assert_eq!(guest.count(), if is_transient { 2 } else { 3 });
    }
}

#[test]
fn nothing_is_kept_of_a_transaction_in_which_a_call_has_failed() {
    let mut guest = Guest::basic();
    let nested = guest.transaction(|it| crash(it).or(Ok(())).and_then(|()| it.transaction(count)));
    fails(nested, InvalidInput, "inside a transaction");
    cofferdam::embed::DomainExt::defer_rollbacks(&mut *guest);
    fails(guest.transaction(|it| count(it).and(crash(it).or(Ok(())))), InvalidInput, "midst");
    assert_eq!(guest.count(), 1);
}

#[test]
fn a_mapping_past_a_librarys_end_cannot_spoil_earlier_commits() {
    type Map = fn(usize, usize, i32, i32, i32, i64) -> Ptr<i64>;
    let path = std::fs::canonicalize(&*crate::support::BASIC_FILE).unwrap();
    let size = path.metadata().unwrap().len() as usize;
    let mut guest = Guest::under(policy().read(&path));
    let (open, map) =
        (guest.function::<fn(Ptr<u8>, i32) -> i32>("open"), guest.function::<Map>("mmap"));
    let (open, map, kept) = (open.unwrap(), map.unwrap(), guest.copy_in(&[7_i64]).unwrap());
    let outcome = guest.transaction(|it| {
        let name = it.copy_in_c_string(path.to_str().unwrap())?;
        let (file, flags) = (it.call(&open, (name, 0))?, libc::MAP_PRIVATE | libc::MAP_DENYWRITE);
        let start = it.call(&map, (0, size + (64 << 10), 3, flags, file, 0))?;
        it.write(kept, &8).and(it.write(start.add(size / 8 - 1), &1))
    });
    guest.rollback().unwrap();
    assert_eq!(guest.read(kept).unwrap(), if outcome.is_ok() { 8 } else { 7 }, "{outcome:?}");
}

#[test]
fn a_limit_on_files_that_is_lowered_between_commits_does_not_kill_the_host() {
    child::passes(|| {
        let mut guest = Guest::basic();
        guest.transaction(count).unwrap();
        child::set_limit(libc::RLIMIT_FSIZE, 16 << 20);
        match guest.transaction(count) {
            Ok(_) => assert_eq!(guest.count(), 3),
            Err(error) => assert!(error.kind() == System, "{error}"),
        }
    });
}

#[test]
fn earlier_work_and_a_transient_call_can_be_kept() {
    let mut guest = Guest::basic();
    let id = guest.run::<fn() -> i32>("getpid", ());
    let double = guest.callback::<Unary>(|_, (number,)| Ok(2 * number)).unwrap();
    guest.run::<fn(Function<Unary>)>("remember", (double,));
    guest.commit().unwrap();
    assert_eq!(guest.run::<fn() -> i32>("getpid", ()), id);
    guest.count();
    fails(guest.transaction(crash), BadWrite, "crash");
    assert_eq!(guest.run::<Unary>("call_remembered", (21,)), 42);

    guest.set_transient(true);
    assert_eq!(guest.count(), 2);
    guest.commit().unwrap();
    assert_eq!([guest.count(), guest.count()], [3, 3]);
}

#[test]
fn nothing_is_saved_inside_a_transaction() {
    let mut guest = Guest::basic();
    fails(guest.transaction(|it| count(it).and(it.commit())), InvalidInput, "inside a transaction");
    fails(guest.transaction(Domain::checkpoint), InvalidInput, "inside a transaction");
    fails(guest.transaction(|it| it.transaction(count)), InvalidInput, "inside a transaction");
    fails(guest.transaction(|it| it.set_up(count)), InvalidInput, "inside a transaction");
    assert_eq!(guest.count(), 1);
}

/// A mapping, with the first word of each of its pages.
#[derive(Clone)]
struct Area {
    start: Ptr<i64>,
    words: Vec<i64>,
    is_writable: bool,
}

fn change_at_random(guest: &mut Guest, areas: &mut Vec<Area>, random: &mut fastrand::Rng) {
    if areas.len() < 3 {
        let words = vec![0; *random.choice(&[1, 5, 300, 600]).unwrap()];
        return areas.push(Area { start: guest.map(words.len() * 4096), words, is_writable: true });
    }
    let index = random.usize(..areas.len());
    let Area { start, words, is_writable } = &mut areas[index];
    let page = random.usize(..words.len().min(4)) * words.len().div_ceil(4) % words.len();
    let (at, length) = (start.add(page * PAGE_WORDS), words.len() * 4096);
    let mut system = |name, args| {
        let function = guest.function::<fn(Ptr<i64>, usize, i32) -> i32>(name).unwrap();
        assert_eq!(guest.call(&function, args).unwrap(), 0);
    };
    match random.u8(..16) {
        0 => system("munmap", (areas.remove(index).start, length, 0)),
        1 => {
            *is_writable ^= true;
            let rights = libc::PROT_READ | if *is_writable { libc::PROT_WRITE } else { 0 };
            system("mprotect", (*start, length, rights));
        }
        2 => {
            words[page] = 0;
            system("madvise", (at, 4096, libc::MADV_DONTNEED));
        }
        choice if *is_writable => {
            words[page] = if choice == 3 { 0 } else { random.i64(..) };
            let written = if choice < 8 {
                guest.write(at, &words[page])
            } else {
                poke(guest, at, words[page])
            };
            written.unwrap();
        }
        _ => {}
    }
}

#[test]
fn memory_follows_a_model_through_commits_and_rollbacks() {
    let (mut guest, mut random) = (Guest::basic(), fastrand::Rng::with_seed(1));
    let (mut areas, mut committed, mut counted) = (Vec::new(), Vec::new(), 0);
    for step in 0..400 {
        (0..random.usize(..4)).for_each(|_| change_at_random(&mut guest, &mut areas, &mut random));
        assert_eq!(count(&mut guest).unwrap(), counted + 1, "step {step}");
        match random.u8(..40) {
            0..12 => {
                guest.rollback().unwrap();
                areas.clone_from(&committed);
            }
            choice => {
                if choice == 12 { guest.checkpoint().map(drop) } else { guest.commit() }.unwrap();
                (committed, counted) = (areas.clone(), counted + 1);
            }
        }
        for Area { start, words, .. } in &areas {
            for page in (0..4).map(|quarter| quarter * words.len().div_ceil(4) % words.len()) {
                let at = start.add(page * PAGE_WORDS);
                let found = (peek(&mut guest, at), guest.read(at).unwrap());
                assert_eq!(found, (words[page], words[page]), "step {step}");
            }
        }
    }
}

#[test]
fn pages_that_have_long_been_left_alone_stay_committed() {
    let mut guest = Guest::basic();
    let start = guest.map(100 * 4096);
    let pages = Vec::from_iter((0..100).map(|page| start.add(page * PAGE_WORDS)));
    for value in 1..=3 {
        pages.iter().for_each(|&at| poke(&mut guest, at, value).unwrap());
        (0..20).for_each(|_| _ = guest.transaction(count).unwrap());
        pages[..50].iter().for_each(|&at| poke(&mut guest, at, -1).unwrap());
        guest.crash();
        assert!(pages.iter().all(|&at| peek(&mut guest, at) == value));
    }
}

/// The bytes that this process has written to files, which is how pages are saved.
fn bytes_written() -> u64 {
    let figures = std::fs::read_to_string("/proc/self/io").unwrap();
    figures.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}

#[test]
fn a_commit_saves_only_the_pages_that_were_written() {
    testkit::needs::real_machine();
    child::passes(|| {
        let mut guest = Guest::basic();
        let start = guest.map(8 << 20);
        guest.run::<fn(Ptr<i64>, i32, usize)>("memset", (start, 1, 8 << 20));
        guest.transaction(count).unwrap();
        let (before, descriptors) = (bytes_written(), child::descriptors());
        for page in 0..100 {
            poke(&mut guest, start.add(20 * page * PAGE_WORDS), 7).unwrap();
            guest.commit().unwrap();
        }
        // The process engine also copies a group of pages at its first write.
        let pages = (bytes_written() - before) / 4096 / 100;
        assert!((1..=20).contains(&pages), "{pages} pages for each commit");
        assert!(child::descriptors() <= descriptors);
    });
}

#[test]
fn generated_code_and_private_domains_are_committed_too() {
    let mut guest = Guest::basic();
    for number in 1..=3 {
        guest.transaction(count).unwrap();
        guest.run::<fn(i32)>("compile", (number,));
        guest.commit().unwrap();
        guest.run::<fn(i32)>("compile", (0,));
        guest.crash();
        assert_eq!(guest.run::<fn() -> i32>("run_compiled", ()), number);
    }
    let mut guest = Guest::under(cofferdam::Policy::new().private().allow_swap());
    guest.count();
    guest.commit().unwrap();
    guest.crash();
    assert_eq!(guest.count(), 2);
}

#[test]
fn a_commit_reaches_no_checkpoint_clone_or_later_lease() {
    let mut guest = Guest::under(policy());
    guest.count();
    guest.commit().unwrap();
    let checkpoint = guest.checkpoint().unwrap();
    for _ in 0..2 {
        guest.count();
        guest.commit().unwrap();
    }
    if let Some(mut clone) = guest.cloned(&checkpoint) {
        assert_eq!(clone.count(), 2);
    }

    let pool = Pool::new(1, || {
        let mut domain = BASIC.spawn()?;
        domain.transaction(count).and(Ok(domain))
    });
    let pool = pool.unwrap();
    for _ in 0..3 {
        let mut lease = pool.lease().unwrap();
        assert_eq!([(); 2].map(|()| lease.transaction(count).unwrap()), [2, 3]);
    }
}

#[test]
fn each_side_of_a_fork_has_its_own_commits() {
    child::passes(|| {
        let mut guest = Guest::basic();
        guest.transaction(count).unwrap();
        let (reader, writer) = std::io::pipe().unwrap();
        let Some(forked) = child::fork() else {
            child::finish(|| {
                drop(writer);
                std::io::read_to_string(reader).unwrap();
                guest.crash();
                assert_eq!([(); 5].map(|()| guest.transaction(count).unwrap()), [2, 3, 4, 5, 6]);
            });
        };
        assert_eq!([(); 2].map(|()| guest.transaction(count).unwrap()), [2, 3]);
        drop(writer);
        forked.assert_passes();
        guest.crash();
        assert_eq!(guest.count(), 4);
    });
}
