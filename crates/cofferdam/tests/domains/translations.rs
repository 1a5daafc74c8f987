//! What is translated once and used again: after a rollback, by other domains, by other processes,
//! and after `prepare`. Each test counts translations, in a process of its own.

use std::path::PathBuf;

use cofferdam::{Engine, ErrorKind, Image, Ptr};
use testkit::child::{self, is_child, rerun, this_program};
use testkit::{guest_library, open, policy};
use tracing::Level;

use crate::events::{self, EVENTS};
use crate::support::{Guest, answering};

const CRC_OF_HELLO: i64 = 0x3610_a686;

/// How many pieces of code have been translated since the last count.
fn translations() -> usize {
    let events = std::mem::take(&mut *EVENTS.lock().unwrap());
    events.iter().filter(|event| event.contains("message=translated")).count()
}

fn translated(library: PathBuf) -> Image {
    Image::open_with(library, &policy().engine(Engine::Translate)).unwrap()
}

fn late() -> PathBuf {
    guest_library("domains/late.c", &[])
}

fn checksum_late(guest: &mut Guest, gap: usize) {
    assert_eq!(guest.run::<fn(usize) -> i64>("checksum_late", (gap,)), CRC_OF_HELLO);
    guest.rollback().unwrap();
}

/// Compresses with zlib, and has it fault. Returns how many pieces the compressing translated.
fn compress(image: &Image) -> usize {
    type Compress = fn(Ptr<u8>, Ptr<u64>, Ptr<u8>, u64) -> i32;
    let (function, mut domain) =
        (image.function::<Compress>("compress").unwrap(), image.spawn().unwrap());
    let (text, packed) = (domain.copy_in(&[b'a'; 1000]).unwrap(), domain.alloc(100).unwrap());
    let length = domain.copy_in(&[100u64]).unwrap();
    translations();
    assert_eq!(domain.call(&function, (packed, length, text, 1000)).unwrap(), 0);
    let count = translations();
    assert_eq!(domain.copy_out(length, 1).unwrap(), [17]);
    let error = domain.call(&function, (packed, Ptr::null(), text, 1000)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadRead);
    assert!(error.to_string().contains("compress2"), "{error:#}");
    count
}

#[test]
fn a_library_that_is_loaded_late_is_translated_once_for_all_calls_and_domains() {
    child::passes(|| {
        events::record(Level::TRACE);
        let image = translated(late());
        let mut guest = Guest::of(&image);
        // The loader's own paths differ a little between these.
        checksum_late(&mut guest, 1 << 20);
        checksum_late(&mut guest, 0);
        assert!(translations() > 0);
        checksum_late(&mut guest, 0);
        checksum_late(&mut Guest::of(&image), 0);
        assert_eq!(translations(), 0);
        checksum_late(&mut guest, 2 << 20);
        assert_eq!(translations(), 0, "at another address");
    });
}

#[test]
fn an_installed_library_that_is_loaded_late_is_copied_once() {
    child::passes(|| {
        let mut guest = Guest::of(&open(late()));
        checksum_late(&mut guest, 0);
        testkit::seccomp::forbid(&[libc::SYS_sendfile], libc::EPERM);
        checksum_late(&mut guest, 0);
    });
}

#[test]
fn a_late_library_that_one_domain_changes_stays_the_same_for_others() {
    let image = open(late());
    let (mut patcher, mut other) = (Guest::of(&image), Guest::of(&image));
    for _ in 0..2 {
        assert_eq!(patcher.run::<fn() -> i64>("checksum_patched", ()), 7);
        checksum_late(&mut other, 0);
        patcher.rollback().unwrap();
        checksum_late(&mut patcher, 0);
    }
}

#[test]
fn late_code_runs_only_where_and_while_its_file_is_mapped() {
    let files = [answering(10), answering(20)];
    let policy = files.iter().fold(policy(), |policy, file| policy.read(file));
    let image = Image::open_with(late(), &policy).unwrap();
    let (mut guest, mut other) = (Guest::of(&image), Guest::of(&image));
    let mut addresses = Vec::new();
    for (file, answer) in files.iter().zip([11, 21]).cycle().take(4) {
        let names = (guest.path(file), guest.path("answer"));
        let address = guest.run::<fn(Ptr<u8>, Ptr<u8>) -> u64>("find_late", names);
        assert_eq!(guest.run::<fn(u64) -> i32>("call_address", (address,)), answer);
        guest.rollback().unwrap();
        for without in [&mut guest, &mut other] {
            let error = without.attempt::<fn(u64) -> i32>("call_address", (address,)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BadJump, "{error:#}");
        }
        addresses.push(address);
    }
    assert_eq!(addresses[0], addresses[1]);
}

#[test]
fn a_later_process_translates_nothing_and_has_another_layout() {
    if is_child() {
        events::record(Level::TRACE);
        let image = translated("libz.so.1".into());
        let address = image.variable::<u8>("compress").unwrap().address();
        let loading = translations();
        println!("\nsaw {} {} {address:#x}", loading, compress(&image));
        // Most hosts exit without dropping their images.
        return std::mem::forget(image);
    }
    let cache = tempfile::tempdir().unwrap();
    let runs = [(); 3].map(|()| {
        let test = "translations::a_later_process_translates_nothing_and_has_another_layout";
        let output =
            rerun(test, this_program().arg("--nocapture").env("COFFERDAM_CACHE", cache.path()));
        let line = output.lines().find_map(|line| line.strip_prefix("saw ")).unwrap();
        line.split(' ').map(String::from).collect::<Vec<_>>()
    });
    let [first, second, third] = &runs;
    let count = |text: &str| text.parse::<usize>().unwrap();
    // String functions take other paths at other addresses.
    assert!(count(&first[1]) > 0 && count(&second[1]) == 0, "{runs:?}");
    assert!(count(&second[0]) < count(&first[0]) / 20, "{runs:?}");
    assert!(first[2] != second[2] || second[2] != third[2], "{runs:?}");
}

#[test]
fn a_prepared_library_has_little_left_to_translate() {
    child::passes(|| {
        events::record(Level::TRACE);
        let (unprepared, image) = (compress(&open("libz.so.1")), open("libz.so.1"));
        image.prepare().unwrap();
        let prepared = compress(&image);
        assert_eq!(unprepared > 0, testkit::engine() == Engine::Translate);
        assert!(prepared <= unprepared / 8, "{prepared} of {unprepared}");
    });
}

#[test]
fn a_private_domain_leaves_nothing_on_disk() {
    let cache = tempfile::tempdir().unwrap();
    let (name, path) = ("COFFERDAM_CACHE", cache.path().to_str().unwrap());
    let ended = child::run(&[(name, path)], || {
        let policy = policy().engine(Engine::Auto).private().allow_swap();
        let image = Image::open_with("libc.so.6", &policy).unwrap();
        let mut guest = Guest::of(&image);
        // Only the index of packages shows that this file needs no grant.
        let path = guest.path("/usr/bin/gzip");
        assert_eq!(guest.run::<fn(Ptr<u8>, i32) -> i32>("access", (path, 0)), 0);
        image.prepare().unwrap();
        drop((guest, image));
        child::exit(0);
    });
    ended.assert_exit(0);
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}
