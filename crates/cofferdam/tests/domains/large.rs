//! Guests that need more than 4 GiB of addresses.

use std::os::unix::fs::MetadataExt;

use cofferdam::ErrorKind::*;
use cofferdam::{Access, Engine, Policy, Ptr, Region};
use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};
use testkit::{fails, policy};

use crate::support::Guest;

const HUGE: usize = 100 << 30;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;

/// A policy that lets the guest have the process engine.
fn roomy() -> Policy {
    match testkit::engine() {
        Engine::Process => policy(),
        _ => Policy::new(),
    }
}

fn reserve(guest: &mut Guest, length: usize, rights: i32) -> Ptr<i64> {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    guest.run::<fn(u64, usize, i32, i32, i32, i64) -> Ptr<i64>>(
        "mmap",
        (0, length, rights, flags, -1, 0),
    )
}

fn protect(guest: &mut Guest, at: Ptr<i64>, length: usize) -> i32 {
    guest.run::<fn(Ptr<i64>, usize, i32) -> i32>("mprotect", (at, length, WRITABLE))
}

#[test]
fn a_guest_moves_to_an_engine_with_room_until_its_rollback() {
    let (mut guest, region) = (Guest::under(roomy()), Region::new(4096).unwrap());
    let first_engine = guest.engine();
    guest.grant(&region, Access::ReadWrite).unwrap();
    for round in 0..3 {
        assert_eq!(guest.count(), 1);
        let last_page = reserve(&mut guest, HUGE, PROT_NONE).add((HUGE - 4096) / 8);
        assert_eq!((guest.engine(), guest.count()), (Engine::Process, 2));
        assert_eq!(protect(&mut guest, last_page, 4096), 0);
        guest.poke(last_page, 7).unwrap();
        assert_eq!(guest.read(last_page).unwrap(), 7);
        assert_eq!(guest.peek(region.ptr().cast()).unwrap(), round);
        guest.poke(region.ptr().cast(), round + 1).unwrap();
        fails(guest.peek(last_page.add(512)), BadRead, "peek");
        assert_eq!(guest.engine(), first_engine);
    }
}

#[test]
fn a_checkpoint_holds_what_was_written_to_a_huge_mapping() {
    let mut guest = Guest::under(roomy());
    let start = reserve(&mut guest, HUGE, WRITABLE);
    let places = [0, 600, HUGE / 16, HUGE / 8 - 1].map(|index| start.add(index));
    places.into_iter().for_each(|place| guest.poke(place, 5).unwrap());
    let checkpoint = guest.checkpoint().unwrap();
    let untouched = start.add(HUGE / 32);
    [places[2], untouched].into_iter().for_each(|place| guest.poke(place, 6).unwrap());
    guest.crash();
    let clone = Guest { image: guest.image.clone(), domain: checkpoint.spawn().unwrap() };
    for mut guest in [clone, guest] {
        assert_eq!(places.map(|place| guest.peek(place).unwrap()), [5; 4]);
        assert_eq!(guest.peek(untouched).unwrap(), 0);
    }
}

#[test]
fn a_block_can_grow_past_4_gib() {
    let mut guest = Guest::under(roomy().memory(6 << 30));
    let block = guest.alloc::<i64>(1 << 20).unwrap();
    guest.poke(block, 3).unwrap();
    let pages = reserve(&mut guest, 4096, WRITABLE);
    guest.poke(pages, 4).unwrap();
    let mut grow = |length: usize| {
        let (old, flags) = (4096, libc::MREMAP_MAYMOVE);
        guest.run::<fn(Ptr<i64>, usize, usize, i32) -> Ptr<i64>>(
            "mremap",
            (pages, old, length, flags),
        )
    };
    assert_eq!(grow(7 << 30).address(), u64::MAX);
    let grown = grow(4200 << 20);
    guest.was_refused("Policy::memory");
    guest.poke(grown.add((4200 << 20) / 8 - 1), 1).unwrap();
    assert_eq!([block, grown].map(|place| guest.peek(place).unwrap()), [3, 4]);
}

#[test]
fn written_pages_count_though_the_mapping_did_not() {
    let mut guest = Guest::under(roomy());
    let start = reserve(&mut guest, HUGE, WRITABLE);
    guest.set_memory_limit(32 << 20);
    let filled = guest.attempt::<fn(Ptr<i64>, i32, usize)>("memset", (start, 1, 2 << 30));
    fails(filled, OutOfMemory, "raise Policy::memory");

    // Under a limit, the mapping itself is refused, and the guest stays where it is.
    let engine = guest.engine();
    assert_eq!(reserve(&mut guest, HUGE, WRITABLE).address(), u64::MAX);
    guest.was_refused("Policy::memory");
    assert_eq!(guest.engine(), engine);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn under_a_named_engine_the_refusal_names_the_option() {
    let mut guest = match testkit::engine() {
        Engine::Keys => Guest::basic(),
        _ => Guest::under(Policy::new().engine(Engine::Translate)),
    };
    assert_eq!(reserve(&mut guest, HUGE, PROT_NONE).address(), u64::MAX);
    guest.was_refused("over 4 GiB of addresses: allow it with Policy::engine(Engine::Process)");
    fails(guest.alloc::<u8>(4 << 30), OutOfMemory, "Policy::engine(Engine::Process)");
}

#[test]
fn a_higher_limit_takes_nothing_away() {
    let mut guest = Guest::under(roomy().memory(5 << 30));
    let last = reserve(&mut guest, HUGE, WRITABLE).add(HUGE / 8 - 1);
    guest.poke(last, 8).unwrap();
    assert_eq!(guest.peek(last).unwrap(), 8);
}

#[test]
fn page_tables_count_toward_the_limit() {
    let mut guest = Guest::under(roomy().memory(64 << 20));
    // Reading a byte in every 2 MiB would take 200 MiB.
    assert_eq!(reserve(&mut guest, HUGE, PROT_READ).address(), u64::MAX);
    guest.was_refused("Policy::memory");
    let closed = reserve(&mut guest, HUGE, PROT_NONE);
    let mut open = |length| {
        guest.run::<fn(Ptr<i64>, usize, i32) -> i32>("mprotect", (closed, length, PROT_READ))
    };
    assert_eq!([open(HUGE), open(HUGE / 10)], [-1, 0]);
}

#[test]
fn copies_of_code_count_toward_the_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, vec![1; 8 << 20]).unwrap();
    let policy = Policy::new().engine(Engine::Process).memory(32 << 20);
    let mut guest = Guest::under(policy.read(file.path()));
    let path = guest.path(file.path());
    let fd = guest.run::<fn(Ptr<u8>, i32) -> i32>("open", (path, libc::O_RDONLY));
    let args = (0, 8 << 20, PROT_READ | libc::PROT_EXEC, MAP_PRIVATE, fd, 0);
    let mut map = || guest.run::<fn(u64, usize, i32, i32, i32, i64) -> i64>("mmap", args);
    assert_eq!((0..5).take_while(|_| map() != -1).count(), 2);
    guest.was_refused("Policy::memory");
}

#[test]
fn a_core_file_holds_only_the_used_part_of_a_huge_mapping() {
    let cores = tempfile::tempdir().unwrap();
    let mut guest = Guest::under(roomy().core_directory(cores.path()));
    let start = reserve(&mut guest, HUGE, WRITABLE);
    guest.run::<fn(Ptr<i64>, i32, usize)>("memset", (start.add(HUGE / 16), 1, 1000 * 4096));
    let error = guest.attempt::<fn()>("crash", ()).unwrap_err();
    let bytes = 512 * error.core_file().unwrap().path.metadata().unwrap().blocks();
    assert!((1000 * 4096..16 << 20).contains(&bytes), "{bytes}");
}
