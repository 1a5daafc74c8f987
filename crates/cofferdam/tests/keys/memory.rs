//! Who can reach which pages.

use std::collections::BTreeSet;
use std::hint::black_box;

use cofferdam::ErrorKind::{BadRead, BadWrite, Unsupported};
use cofferdam::{Access, Engine, Image, Ptr, Region};
use testkit::child;

use crate::support::*;

static HOST_GLOBAL: u64 = 11;

#[test]
fn heap_stack_globals_and_tls_are_under_the_domains_key() {
    with_keys(|| {
        let mut guests = Guest::crowd(2);
        let words = |guest: &mut Guest| {
            let heap = guest.alloc::<u64>(1).unwrap().address();
            let others = ["stack_word", "thread_local_word"];
            let [stack, local] = others.map(|name| guest.run::<fn() -> u64>(name, ()));
            [heap, stack, guest.global, local]
        };
        let [ours, theirs] = [0, 1].map(|index| words(&mut guests[index]));
        let [one, other] = [0, 1].map(|index| guests[index].key());
        assert!(one != 0 && other != 0 && one != other);
        assert_eq!((keys_at(ours), keys_at(theirs)), (vec![one; 4], vec![other; 4]));
        for address in theirs {
            assert_eq!(guests[0].peek(Ptr::at(address)).unwrap_err().kind(), BadRead);
            assert_eq!(guests[0].poke(Ptr::at(address), 0).unwrap_err().kind(), BadWrite);
        }
    });
}

#[test]
fn the_hosts_memory_is_closed_or_else_read_only() {
    with_keys(|| {
        let (on_heap, on_stack) = (Box::new(11u64), black_box(11u64));
        let mut closed = Guest::under(policy());
        let mut reading = Guest::under(policy().dangerously_allow_reading_host_memory());
        for word in [&HOST_GLOBAL, &*on_heap, &on_stack] {
            let refusal = closed.peek(host_pointer(word)).unwrap_err();
            assert_eq!(refusal.kind(), BadRead);
            assert_eq!(refusal.address(), Some(host_pointer(word).address()));
            assert_eq!(reading.peek(host_pointer(word)).unwrap(), 11);
            for guest in [&mut closed, &mut reading] {
                assert_eq!(guest.poke(host_pointer(word), 0).unwrap_err().kind(), BadWrite);
            }
            assert_eq!(*black_box(word), 11);
        }
        let text = Ptr::at(c"passed as it is".as_ptr().addr() as u64);
        assert_eq!(reading.run::<fn(Ptr<u8>) -> usize>("strlen", (text,)), 15);
        assert_eq!(reading.peek(Ptr::at(closed.global)).unwrap_err().kind(), BadRead);
    });
}

#[test]
fn other_engines_refuse_to_open_the_hosts_memory() {
    for engine in [Engine::Auto, Engine::Translate, Engine::Process] {
        let policy = policy().engine(engine).dangerously_allow_reading_host_memory();
        let refusal = Image::open_with(&*KEYED, &policy).unwrap_err();
        assert_eq!(refusal.kind(), Unsupported);
        assert!(refusal.to_string().contains("only the keys engine"), "{refusal}");
    }
}

#[test]
fn the_host_reaches_a_domain_only_by_asking() {
    with_keys(|| {
        let guests = Guest::crowd(20);
        let (_reader, writer) = std::io::pipe().unwrap();
        for guest in &guests {
            assert_eq!(guest.read(Ptr::<u64>::at(guest.global)).unwrap(), 1);
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&writer);
            // SAFETY: the kernel checks the address, with this thread's rights.
            assert_eq!(unsafe { libc::write(descriptor, guest.global as *const _, 8) }, -1);
        }
    });
}

#[test]
fn no_page_loses_its_key() {
    type Syscall = fn(i64, u64, u64, i32, i32, i32, u64) -> i64;
    const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;
    const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    with_keys(|| {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 20).unwrap();
        let (mut guest, mut others) =
            (Guest::under(policy().descriptor(9, file)), Guest::crowd(16));
        let check = |guest: &Guest, step: &str| {
            // The trampolines, in the first MiB, are the same for all.
            let slot = (guest.global >> 32 << 32) + (1 << 20)..(guest.global | u64::from(u32::MAX));
            let mappings = keyed_mappings().into_iter();
            let own = mappings.filter(|(range, _)| slot.contains(&range.start));
            let keys: BTreeSet<_> = own.map(|(_, key)| key).collect();
            assert!(keys.len() == 1 && !keys.contains(&0), "{keys:?} after {step}");
        };
        let system = |guest: &mut Guest, number, args: (u64, u64, i32, i32, i32)| {
            let (a, b, c, d, e) = args;
            let result = guest.run::<Syscall>("syscall", (number, a, b, c, d, e, 0));
            assert!(result >= 0, "system call {number}");
            check(guest, &format!("system call {number}"));
            result as u64
        };
        let mut lose_key = || others.iter_mut().for_each(|other| _ = other.count());
        for _ in 0..2 {
            let pages = system(&mut guest, libc::SYS_mmap, (0, 8192, WRITABLE, ANONYMOUS, -1));
            guest.poke(Ptr::at(pages), 5).unwrap();
            system(&mut guest, libc::SYS_mmap, (0, 4096, WRITABLE, libc::MAP_SHARED, 9));
            system(&mut guest, libc::SYS_mmap, (0, 4096, WRITABLE, libc::MAP_PRIVATE, 9));
            let grow = (pages, 8192, 1 << 20, libc::MREMAP_MAYMOVE, 0);
            let moved = system(&mut guest, libc::SYS_mremap, grow);
            assert_ne!(moved, pages);

            // Pages that are closed while the key changes must open under the new one.
            system(&mut guest, libc::SYS_mprotect, (moved, 4096, libc::PROT_NONE, 0, 0));
            lose_key();
            check(&guest, "losing the key");
            system(&mut guest, libc::SYS_mprotect, (moved, 4096, libc::PROT_EXEC, 0, 0));
            assert_eq!(guest.peek(Ptr::at(moved)).unwrap(), 5);
            system(&mut guest, libc::SYS_madvise, (moved, 8192, libc::MADV_DONTNEED, 0, 0));

            lose_key();
            guest.rollback().unwrap();
            check(&guest, "a rollback with no key");
            guest.alloc::<u8>(1 << 20).unwrap();
            guest.checkpoint().unwrap();
            check(&guest, "a checkpoint");
            guest.poke(Ptr::null(), 0).unwrap_err();
            check(&guest, "a crash");
        }
    });
}

#[test]
fn a_domain_can_use_more_regions_than_there_are_keys() {
    with_keys(|| {
        let (mut guest, mut stranger) = (Guest::under(policy()), Guest::under(policy()));
        let regions = (1..=30).map(|number| {
            let region = Region::new(8).unwrap();
            region.bytes_mut().unwrap()[0] = number;
            guest.grant(&region, Access::Read).unwrap();
            region
        });
        let words: Vec<Ptr<u64>> = regions.map(|region| region.ptr().cast()).collect();
        let list = guest.copy_in(&words).unwrap();
        assert_eq!(guest.run::<fn(Ptr<Ptr<u64>>, u64) -> u64>("sum_of", (list, 30)), 465);
        for word in words {
            assert_eq!(guest.poke(word, 0).unwrap_err().kind(), BadWrite);
            assert_eq!(stranger.peek(word).unwrap_err().kind(), BadRead);
        }
    });
}

#[test]
fn a_thousand_domains_fit_in_the_kernels_default_limits() {
    const DEFAULT_MAPPINGS: usize = 65_530;
    with_keys(|| {
        child::set_limit(libc::RLIMIT_NOFILE, 1024);
        let image = image();
        let poke = image.function::<fn(Ptr<u64>, u64)>("poke").unwrap();
        let count = image.function::<fn() -> u64>("count").unwrap();
        let (global, mut domains) = (image.variable("global").unwrap(), Vec::new());
        let refusal = loop {
            let Ok(mut domain) = image.spawn() else { break image.spawn().unwrap_err() };
            domain.call(&poke, (global, domains.len() as u64)).unwrap();
            domains.push(domain);
        };
        assert!(domains.len() >= 1000, "{}: {refusal}", domains.len());
        assert!(refusal.to_string().contains("ulimit -n"), "{refusal}");
        for (number, domain) in (0..).zip(&mut domains) {
            assert_eq!(domain.call(&count, ()).unwrap(), number);
        }
        domains.truncate(1000);
        assert!(child::mappings().lines().count() < DEFAULT_MAPPINGS);
    });
}
