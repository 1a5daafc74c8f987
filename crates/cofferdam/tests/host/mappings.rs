//! No guest, and no number of domains, uses up the host's mappings. Nor is what it marks dumped.

use cofferdam::{Domain, Engine, ErrorKind, Image, Policy, Ptr};
use testkit::{child, needs};

use crate::limits::Hoard;

fn hoarder(policy: Policy) -> Image {
    Image::open_with(testkit::guest_library("domains/hoard.c", &[]), &policy).unwrap()
}

fn filled(image: &Image, bytes: i64) -> Domain {
    let mut domain = image.spawn().unwrap();
    domain.call(&image.function::<fn(i64)>("fill").unwrap(), (bytes,)).unwrap();
    domain
}

fn count() -> usize {
    child::mappings().lines().count()
}

#[test]
fn discarding_every_other_page_of_a_checkpoint_takes_few() {
    child::passes(|| {
        let image = hoarder(testkit::policy());
        let mut domain = filled(&image, 32 << 20);
        domain.checkpoint().unwrap();
        let discard = image.function::<fn() -> i64>("discard_every_other_page").unwrap();
        assert_eq!(domain.call(&discard, ()).unwrap(), 0);
        assert!(count() < 3000, "{} mappings", count());
    });
}

#[test]
fn guests_that_map_without_end_leave_the_host_its_reserve() {
    let limit = Hoard::limit();
    child::passes(|| {
        let _half_and_more = Hoard::leaving(limit, limit / 4 + 3000);
        let image = hoarder(testkit::policy().max_mappings(1 << 30));
        let fragment = image.function::<fn() -> i64>("fragment").unwrap();
        let mut domains = Vec::new();
        let error = loop {
            let made = image.spawn().and_then(|mut it| Ok((it.call(&fragment, ())?, it)));
            match made {
                Ok((_, domain)) => domains.push(domain),
                Err(error) => break error,
            }
            assert!(count() < limit - limit / 16, "{} mappings", count());
            if domains.len() > 100 + limit / 8000 {
                return;
            }
        };
        assert!(domains.len() > 1 && error.kind() == ErrorKind::System, "{error}");
        assert!(error.to_string().contains("vm.max_map_count"), "{error}");
    });
}

#[test]
fn domains_that_write_here_and_there_all_work_when_few_are_left() {
    // Only that engine clones a checkpoint into the host's mappings.
    needs::engine(&[Engine::Translate]);
    let limit = Hoard::limit();
    child::passes(|| {
        let _most = Hoard::leaving(limit, limit / 4 + 1000);
        let image = hoarder(testkit::policy());
        let scatter = image.function::<fn() -> i64>("scatter").unwrap();
        let checkpoint = filled(&image, 1 << 20).checkpoint().unwrap();
        let mut domains = Vec::from_iter((0..300).map(|_| checkpoint.spawn().unwrap()));
        for round in 1..=2 {
            domains
                .iter_mut()
                .for_each(|it| assert_eq!(it.call(&scatter, ()).unwrap(), 128 * round));
        }
        assert!(count() < limit - limit / 8, "{} mappings", count());
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn translations_of_generated_code_are_bounded_by_the_memory_limit() {
    fn peak_kib() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
    child::passes(|| {
        let image = hoarder(testkit::policy().stack(1 << 20).memory(4 << 20));
        let (mut domain, before) = (image.spawn().unwrap(), peak_kib());
        let generate = image.function::<fn(i64) -> i64>("generate").unwrap();
        assert_eq!(domain.call(&generate, (100_000,)).unwrap(), 100_000);
        assert!(peak_kib() - before < 16 << 10, "{} KiB", peak_kib() - before);
    });
}

#[test]
fn memory_that_a_guest_marks_is_in_no_core_dump() {
    /// Whether any mapping that a core could hold has the secret, which is not stored whole here.
    fn is_dumpable() -> bool {
        use std::os::unix::fs::FileExt;
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let (maps, mut range) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), 0..0);
        maps.lines().any(|line| {
            let hex = |text| u64::from_str_radix(text, 16).ok();
            if let Some((start, end)) = line.split(' ').next().and_then(|it| it.split_once('-')) {
                range = hex(start).unwrap()..hex(end).unwrap();
            }
            let is_dumped = line.starts_with("VmFlags: rd") && !line.contains(" dd");
            let mut pages = range.clone().step_by(4096).take(if is_dumped { 4096 } else { 0 });
            pages.any(|page| {
                let mut start = [0; 32];
                memory.read_exact_at(&mut start, page).is_ok() && start == [0xa7; 32]
            })
        })
    }
    child::passes(|| {
        let image = hoarder(testkit::policy());
        let mut domain = image.spawn().unwrap();
        let page =
            domain.call(&image.function::<fn() -> Ptr<u8>>("keep_secret").unwrap(), ()).unwrap();
        let memset = image.function::<fn(Ptr<u8>, i32, usize)>("memset").unwrap();
        domain.call(&memset, (page, 0xa7, 32)).unwrap();
        assert!(domain.read(page).unwrap() == 0xa7 && !is_dumpable());
        let checkpoint = domain.checkpoint().unwrap();
        let mut clone = testkit::clone_of(&checkpoint).unwrap_or(domain);
        clone.call(&memset, (page, 0xa7, 64)).unwrap();
        assert!(!is_dumpable());

        if testkit::engine() != Engine::Process {
            let madvise = image.function::<fn(Ptr<u8>, usize, i32)>("madvise").unwrap();
            clone.call(&madvise, (page, 4096, libc::MADV_DODUMP)).unwrap();
            assert!(is_dumpable());
        }
    });
}
