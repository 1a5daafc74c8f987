//! A guest that has been taken over, and turns on the code that runs it.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cofferdam::{Access, Domain, ErrorKind, Image, Ptr, Region, Result, Signature};
use testkit::child;

use crate::policy;

static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let library = testkit::guest_library("hostile.c", &["-Wno-array-bounds", "-fno-builtin"]);
    Image::open_with(library, &policy()).unwrap()
});

fn call<S: Signature>(domain: &mut Domain, name: &str, args: S::Args) -> Result<S::Output> {
    domain.call(&IMAGE.function::<S>(name).unwrap(), args)
}

fn system_call(domain: &mut Domain, site: u64, number: i64, [a, b, c]: [u64; 3]) -> Result<i64> {
    call::<fn(u64, i64, u64, u64, u64) -> i64>(domain, "call_at", (site, number, a, b, c))
}

fn own_site(domain: &mut Domain) -> u64 {
    call::<fn() -> u64>(domain, "site_in_guest", ()).unwrap()
}

/// Every instruction from which the filter does not just hand a system call to the monitor.
fn stub_sites(domain: &mut Domain) -> Vec<u64> {
    let next = |&after: &u64| call::<fn(u64) -> u64>(domain, "site_in_stub", (after,)).ok();
    let sites: Vec<_> =
        std::iter::successors(Some(0), next).skip(1).take_while(|&site| site != 0).collect();
    assert!(sites.len() >= 4, "{sites:x?}");
    sites
}

#[test]
fn a_raw_system_call_meets_the_policy_or_ends_the_child() {
    let (mut domain, directory) = (IMAGE.spawn().unwrap(), tempfile::tempdir().unwrap());
    let target = directory.path().join("made");
    let path = domain.copy_in_c_string(target.to_str().unwrap()).unwrap().address();
    domain.checkpoint().unwrap();
    let make = |domain: &mut Domain, site| {
        system_call(domain, site, libc::SYS_mkdirat, [libc::AT_FDCWD as u64, path, 0o700])
    };

    let site = own_site(&mut domain);
    assert_eq!(make(&mut domain, site).unwrap_err().kind(), ErrorKind::Refused);
    for site in stub_sites(&mut domain) {
        assert_eq!(make(&mut domain, site).unwrap_err().kind(), ErrorKind::Killed, "{site:#x}");
    }
    assert!(!target.exists());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_system_call_for_another_cpu_is_a_fault() {
    let error = call::<fn() -> i64>(&mut IMAGE.spawn().unwrap(), "call_as_i386", ()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::IllegalInstruction, "{error}");
}

#[test]
fn a_read_only_region_cannot_be_made_writable() {
    let (mut domain, region) = (IMAGE.spawn().unwrap(), Region::new(4096).unwrap());
    region.bytes_mut().unwrap()[0] = 7;
    domain.grant(&region, Access::Read).unwrap();
    let (word, rights) = (region.ptr().cast::<u64>(), (libc::PROT_READ | libc::PROT_WRITE) as u64);

    let own = own_site(&mut domain);
    for site in stub_sites(&mut domain).into_iter().chain([own]) {
        for number in [libc::SYS_mprotect, libc::SYS_mremap, libc::SYS_munmap] {
            match system_call(&mut domain, site, number, [word.address(), 4096, rights]) {
                Ok(result) => assert!(site == own && result < 0, "{number} gave {result}"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Killed),
            }
        }
        assert_eq!(call::<fn(Ptr<u64>) -> u64>(&mut domain, "peek", (word,)).unwrap(), 7);
        let written = call::<fn(Ptr<u64>, u64)>(&mut domain, "poke", (word, 8));
        assert_eq!(written.unwrap_err().kind(), ErrorKind::BadWrite);
    }
    assert_eq!(region.bytes().unwrap()[0], 7);
}

/// A guest that has said that it has returned, and goes on counting in a Region.
struct Lingering {
    domain: Domain,
    region: Region,
}

impl Lingering {
    fn new() -> Self {
        let (mut domain, region) = (IMAGE.spawn().unwrap(), Region::new(8).unwrap());
        domain.grant(&region, Access::ReadWrite).unwrap();
        call::<fn(Ptr<u8>)>(&mut domain, "linger", (region.ptr(),)).unwrap();
        let before = count(&region);
        child::wait_until(|| count(&region) != before);
        Self { domain, region }
    }
}

fn count(region: &Region) -> u64 {
    // SAFETY: the Region is aligned, and holds a word.
    unsafe { AtomicU64::from_ptr(region.as_host_ptr().cast()) }.load(SeqCst)
}

#[track_caller]
fn assert_still(region: &Region) {
    let before = count(region);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(count(region), before);
}

#[test]
fn one_whose_memory_is_counted_only_in_calls_cannot_linger() {
    let (mut domain, region) = (IMAGE.spawn().unwrap(), Region::new(8).unwrap());
    domain.grant(&region, Access::ReadWrite).unwrap();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let args = (0, 100 << 30, libc::PROT_WRITE, flags, -1, 0);
    let mapped = call::<fn(u64, usize, i32, i32, i32, i64) -> i64>(&mut domain, "mmap", args);
    assert_ne!(mapped.unwrap(), -1);
    // If its turn ends before it has made its claim, it is killed for ignoring the interrupt.
    let _either = call::<fn(Ptr<u8>)>(&mut domain, "linger", (region.ptr(),));
    assert_ne!(count(&region), 0);
    assert_still(&region);
}

#[test]
fn one_that_lingers_is_stopped_before_the_host_borrows_its_region() {
    let Lingering { mut domain, region } = Lingering::new();
    assert!(region.bytes().is_err());
    let _borrowed = domain.region(&region).unwrap();
    assert_still(&region);
}

#[test]
fn one_that_lingers_loses_a_region_at_once() {
    for access in [Access::Read, Access::None] {
        let Lingering { mut domain, region } = Lingering::new();
        domain.grant(&region, access).unwrap();
        assert_still(&region);
    }
}

#[test]
fn one_that_lingers_ends_with_a_rollback_a_drop_or_a_deadline() {
    let Lingering { mut domain, region } = Lingering::new();
    domain.rollback().unwrap();
    assert_still(&region);

    let Lingering { domain, region } = Lingering::new();
    drop(domain);
    assert_still(&region);

    let Lingering { mut domain, region } = Lingering::new();
    domain.set_timeout(Some(Duration::from_millis(30)));
    let ignored = call::<fn() -> u64>(&mut domain, "site_in_guest", ());
    assert_eq!(ignored.unwrap_err().kind(), ErrorKind::Timeout);
    assert_still(&region);
}

#[test]
fn noise_in_the_mailbox_harms_only_the_guest() {
    let mut domain = IMAGE.spawn().unwrap();
    let site = own_site(&mut domain);
    for seed in 0..36 {
        domain.set_timeout(Some(Duration::from_millis(50)));
        // Report 1 says that it has returned, which is its own business.
        if let Err(error) = call::<fn(u64, u32)>(&mut domain, "babble", (seed, seed as u32 % 6)) {
            assert!(error.kind().ends_call() && !format!("{error:#}").is_empty(), "{error}");
        }
        domain.set_timeout(None);
        domain.rollback().unwrap();
        assert_eq!(own_site(&mut domain), site);
    }
}
