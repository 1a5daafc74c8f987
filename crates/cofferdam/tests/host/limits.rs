//! Hosts that are short of address space, descriptors or mappings.

use std::ffi::c_void;
use std::ptr;

use cofferdam::{Domain, Engine, ErrorKind, Result};
use testkit::child::{self, set_limit};
use testkit::tenant::{self, Tenant, Unary, triangle};
use testkit::{engine, needs};

const PAGE: usize = 4096;

/// As in the guest.
const STRIPES: u64 = 200;

/// Beyond this, using up the mappings takes too long and too much of the kernel's memory.
const MAX_MAPPINGS_TO_FILL: usize = 1 << 21;

#[test]
fn a_limit_on_address_space_is_named_or_worked_around() {
    child::passes(|| {
        for gib in [2, 16, 38, 1024] {
            let before = set_limit(libc::RLIMIT_AS, gib << 30);
            let counted = Tenant::open(tenant::library())
                .and_then(|tenant| tenant.image.spawn()?.call(&tenant.count, ()));
            set_limit(libc::RLIMIT_AS, before);
            match counted {
                Ok(count) => assert_eq!(count, 1),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::System, "{error}");
                    assert!(gib < 1024 && error.to_string().contains("ulimit -v"), "{error}");
                }
            }
        }
    });
}

#[test]
fn a_lack_of_descriptors_is_named_at_every_step_of_loading() {
    child::passes(|| {
        let (library, open) = (tenant::library(), child::descriptors() as u64);
        let mut wrong = Vec::new();
        let loaded = (open - 1..open + 32).find_map(|limit| {
            let before = set_limit(libc::RLIMIT_NOFILE, limit);
            let loaded = Tenant::open(library);
            set_limit(libc::RLIMIT_NOFILE, before);
            let error = loaded.as_ref().err().map(|error| (error.kind(), format!("{error:#}")));
            wrong.extend(error.filter(|(kind, text)| {
                *kind != ErrorKind::System || !text.contains("Too many open files")
            }));
            loaded.ok()
        });
        assert_eq!(wrong, []);
        loaded.expect("an image needs few descriptors").exercise();
    });
}

#[test]
fn a_limit_on_the_size_of_files_is_named_and_does_not_kill_the_host() {
    child::passes(|| {
        for kib in [64, 1 << 10, 16 << 10] {
            let before = set_limit(libc::RLIMIT_FSIZE, kib << 10);
            let error = Tenant::open(tenant::library()).err();
            set_limit(libc::RLIMIT_FSIZE, before);
            // The keys engine has no file of code or of memory, so its largest is the C library.
            if engine() == Engine::Keys && kib == 16 << 10 {
                assert!(error.is_none(), "{error:?}");
            } else {
                assert!(error.as_ref().unwrap().to_string().contains("ulimit -f"), "{error:?}");
            }
        }
    });
}

#[test]
fn translated_domains_need_no_descriptors() {
    child::passes(|| {
        let tenant = Tenant::load();
        let _first = tenant.spawn();
        set_limit(libc::RLIMIT_NOFILE, 0);
        if engine() != Engine::Translate {
            return assert!(tenant.image.spawn().unwrap_err().to_string().contains("ulimit -n"));
        }
        for mut domain in [(); 20].map(|()| tenant.spawn()) {
            tenant.assert_contains_faults(&mut domain);
            assert_eq!(domain.call(&tenant.wander, (10,)).unwrap(), 55);
        }
    });
}

/// Nearly all the mappings that the process may have, until it is dropped.
pub struct Hoard {
    start: *mut c_void,
    /// Every other one is readable, so that each is a mapping.
    pages: usize,
}

impl Hoard {
    /// The process's limit on mappings. Skips the test where it cannot matter or be reached.
    pub fn limit() -> usize {
        // The process engine keeps a guest's mappings out of the host.
        needs::engine(&[Engine::Translate, Engine::Keys]);
        needs::mapping_limit(MAX_MAPPINGS_TO_FILL)
    }

    fn new(limit: usize) -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks unused address space.
        let start = unsafe { libc::mmap(ptr::null_mut(), (limit + 2) * PAGE, 0, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        let mut hoard = Self { start, pages: 0 };
        hoard.take_all();
        hoard
    }

    pub fn leaving(limit: usize, mappings: usize) -> Self {
        let mut hoard = Self::new(limit);
        hoard.give_back(mappings);
        hoard
    }

    fn take_all(&mut self) {
        while self.protect(self.pages + 1, libc::PROT_READ) {
            self.pages += 2;
        }
    }

    fn give_back(&mut self, mappings: usize) {
        for _ in 0..mappings / 2 {
            self.pages -= 2;
            assert!(self.protect(self.pages + 1, libc::PROT_NONE));
        }
    }

    fn protect(&self, page: usize, rights: i32) -> bool {
        // SAFETY: the kernel refuses a split before the hoard's pages run out, and none is used.
        unsafe { libc::mprotect(self.start.byte_add(page * PAGE), PAGE, rights) == 0 }
    }
}

impl Drop for Hoard {
    fn drop(&mut self) {
        // SAFETY: the pages are the hoard's, and none is used.
        unsafe { libc::munmap(self.start, self.pages * PAGE) };
    }
}

#[test]
fn a_rollback_that_fails_halfway_leaves_the_domain_refusing_calls() {
    let limit = Hoard::limit();
    child::passes(|| {
        let tenant = Tenant::load();
        let [make, unmap] = ["make_stripes", "drop_stripes"].map(|n| tenant.function::<fn()>(n));
        let count = tenant.function::<fn() -> u64>("count_stripes");
        let mut domain = tenant.spawn();
        domain.call(&make, ()).unwrap();
        let word = domain.alloc_value(&5u64).unwrap();
        domain.checkpoint().unwrap();
        domain.write(word, &6).unwrap();
        domain.call(&unmap, ()).unwrap();

        let mut hoard = Hoard::new(limit);
        hoard.give_back(STRIPES as usize / 2);
        let failure = domain.rollback().unwrap_err();
        drop(hoard);
        assert!(failure.to_string().contains("vm.max_map_count"), "{failure}");
        assert_eq!(domain.call(&count, ()).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(domain.read(word).unwrap_err().kind(), ErrorKind::Unavailable);

        domain.rollback().unwrap();
        assert_eq!((domain.call(&count, ()).unwrap(), domain.read(word).unwrap()), (STRIPES, 5));
        tenant.assert_contains_faults(&mut domain);
    });
}

#[test]
fn running_out_of_mappings_at_any_step_is_an_error_of_the_systems() {
    let limit = Hoard::limit();
    child::passes(|| {
        let tenant = Tenant::load();
        let wander = tenant.function::<Unary>("wander");
        let work = |domain: &mut Domain| -> Result<()> {
            assert_eq!(domain.call(&wander, (50,))?, triangle(50));
            domain.rollback()
        };
        // It stays, or the next domain would get its slot and need no mapping.
        let mut first = tenant.spawn();
        work(&mut first).unwrap();

        let (mut hoard, mut errors) = (Hoard::new(limit), Vec::with_capacity(100));
        let succeeded = (0..100).any(|step| {
            hoard.give_back(2 * step);
            let outcome = tenant.image.spawn().and_then(|mut domain| work(&mut domain));
            hoard.take_all();
            outcome.map_err(|error| errors.push(error)).is_ok()
        });
        drop(hoard);
        // A census that comes meanwhile finds the host's reserve gone, and ends all success.
        assert!(!errors.is_empty(), "{succeeded}");
        errors.retain(|error| !matches!(error.kind(), ErrorKind::System | ErrorKind::OutOfMemory));
        assert!(errors.is_empty(), "{errors:?}");
        child::wait_until(|| tenant.image.spawn().and_then(|mut it| work(&mut it)).is_ok());
        tenant.exercise();
    });
}
