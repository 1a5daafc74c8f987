//! The pages that a domain keeps between rollbacks: none holds old data, and none is kept for long.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use cofferdam::{Domain, Engine, ErrorKind, Function, Image, Policy, Ptr};
use testkit::observe::Process;
use testkit::over_read::Mapping;
use testkit::{child, needs, seccomp};

const PAGE: u64 = 4096;
const MIB: u64 = 1 << 20;
const MEMORY_FILE: &str = "/memfd:cofferdam-shared (deleted)";
const IN_THE_HOST: &[Engine] = &[Engine::Translate, Engine::Keys];

type Ternary = fn(u64, u64, u64) -> u64;

/// The C library, with an untouched buffer in its checkpoint.
struct Guest {
    image: Image,
    domain: Domain,
    buffer: u64,
    /// Under the process engine, each look-up starts a child.
    functions: HashMap<&'static str, Function<Ternary>>,
}

impl Guest {
    fn new(policy: Policy, buffer_bytes: u64) -> Self {
        let image = Image::open_with("libc.so.6", &policy).unwrap();
        let domain = image.spawn().unwrap();
        let mut guest = Self { domain, image, buffer: 0, functions: HashMap::new() };
        guest.buffer = guest.call("calloc", [buffer_bytes, 1, 0]);
        guest.domain.checkpoint().unwrap();
        guest
    }

    fn call(&mut self, name: &'static str, [a, b, c]: [u64; 3]) -> u64 {
        let look_up = || self.image.function(name).unwrap();
        self.domain.call(self.functions.entry(name).or_insert_with(look_up), (a, b, c)).unwrap()
    }

    fn fill(&mut self, start: u64, length: u64) {
        self.call("memset", [start, 0x5a, length]);
    }

    #[track_caller]
    fn assert_zeros(&self, start: u64, length: u64) {
        let bytes = self.domain.copy_out(Ptr::<u8>::at(start), length as usize).unwrap();
        assert!(bytes == vec![0; length as usize], "the last call's data");
    }

    /// Fills that much of the buffer and of a new allocation, and rolls back.
    fn job(&mut self, in_buffer: u64, allocated: u64) {
        self.fill(self.buffer, in_buffer);
        let block = self.call("malloc", [allocated, 0, 0]);
        self.fill(block, allocated);
        self.call("free", [block, 0, 0]);
        self.domain.rollback().unwrap();
    }

    /// Reaches the state in which a job takes no page fault, so that rollbacks skip their scan.
    fn settle(&mut self) {
        (0..70).for_each(|_| self.job(PAGE, 64));
    }
}

/// The process's own pages, and those of its files in memory, where the process engine has them.
fn resident() -> u64 {
    let text = Process::this().status("RssAnon").unwrap();
    let files = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let in_memory = files.filter(|it| it.read_link().is_ok_and(|it| it.starts_with(MEMORY_FILE)));
    let blocks: u64 = in_memory.map(|file| file.metadata().unwrap().blocks()).sum();
    (text.trim_end_matches(" kB").parse::<u64>().unwrap() << 10) + blocks * 512
}

fn page_faults() -> i64 {
    // SAFETY: zeros are a valid `rusage`, which the kernel only fills in.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

#[test]
fn a_large_job_takes_no_page_faults_once_it_has_run_before() {
    needs::engine(IN_THE_HOST);
    needs::real_machine();
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 8 * MIB);
        // A pause of a second, as on a loaded machine, gives the pages back.
        child::wait_until(|| {
            let before = page_faults();
            guest.job(8 * MIB, 8 * MIB);
            page_faults() - before < 50
        });
        let block = guest.call("calloc", [8 * MIB, 1, 0]);
        guest.assert_zeros(block, 8 * MIB);
        guest.assert_zeros(guest.buffer, 8 * MIB);
    });
}

#[test]
fn a_job_with_blocks_of_some_hundred_kib_changes_no_mapping() {
    needs::engine(IN_THE_HOST);
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), PAGE);
        guest.settle();
        seccomp::forbid(&[libc::SYS_mprotect, libc::SYS_pkey_mprotect], libc::EPERM);
        (0..3).for_each(|_| guest.job(PAGE, 512 << 10));
    });
}

#[test]
fn a_page_is_put_back_wherever_each_call_has_written_it() {
    let mut guest = Guest::new(testkit::policy(), 2 * PAGE);
    let page = guest.buffer.next_multiple_of(PAGE);
    for offset in (0..PAGE).step_by(61).chain([PAGE - 1, 0, 0, PAGE - 1]) {
        guest.fill(page + offset, 1);
        guest.domain.rollback().unwrap();
        guest.assert_zeros(page, PAGE);
    }
}

#[test]
fn pages_that_were_swapped_out_are_rolled_back() {
    needs::engine(IN_THE_HOST);
    needs::swap();
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 4 * MIB);
        guest.settle();
        // The kernel finds these pages in the first round, and they are known in the second.
        for _ in 0..2 {
            guest.fill(guest.buffer, 4 * MIB);
            for Mapping { range, line, .. } in testkit::over_read::mappings() {
                if line.contains(" rw-p ") && (4 << 20..=16 << 20).contains(&range.len()) {
                    // SAFETY: the advice changes no contents.
                    unsafe { libc::madvise(range.start as _, range.len(), libc::MADV_PAGEOUT) };
                }
            }
            assert_ne!(Process::this().status("VmSwap").unwrap(), "0 kB");
            guest.domain.rollback().unwrap();
            guest.assert_zeros(guest.buffer, 4 * MIB);
        }
    });
}

#[test]
fn first_writes_change_no_protection() {
    needs::engine(IN_THE_HOST);
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 4 * MIB);
        guest.settle();
        seccomp::forbid(&[libc::SYS_mprotect, libc::SYS_pkey_mprotect], libc::EPERM);
        (0..64).for_each(|index| guest.fill(guest.buffer + index * 16 * PAGE, PAGE));
        guest.domain.rollback().unwrap();
        guest.assert_zeros(guest.buffer, 4 * MIB);
    });
}

#[test]
fn small_jobs_give_back_what_a_large_one_kept() {
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 16 * MIB);
        guest.settle();
        let before = resident();
        guest.job(16 * MIB, 16 * MIB);
        (0..16).for_each(|_| guest.job(64 << 10, 64));
        assert!(resident() < before + 4 * MIB, "{} more bytes", resident() - before);
        guest.assert_zeros(guest.buffer, 16 * MIB);
    });
}

#[test]
fn an_idle_domain_gives_its_working_set_back() {
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 16 * MIB);
        guest.settle();
        let before = resident();
        guest.job(16 * MIB, 16 * MIB);
        child::wait_until(|| resident() < before + 4 * MIB);

        // What a call has written is no longer on offer, but what it has freed is.
        guest.job(16 * MIB, 16 * MIB);
        let (word, block) = (Ptr::<u8>::at(guest.buffer), guest.call("malloc", [16 * MIB, 0, 0]));
        guest.fill(guest.buffer, PAGE);
        guest.fill(block, 16 * MIB);
        guest.call("free", [block, 0, 0]);
        child::wait_until(|| resident() < before + 20 * MIB);
        assert_eq!(guest.domain.read(word).unwrap(), 0x5a);
        guest.domain.rollback().unwrap();
        guest.assert_zeros(guest.buffer, 16 * MIB);
        child::wait_until(|| child::threads_named("cofferdam-idle") == 0);
    });
}

#[test]
fn what_an_idle_domain_gave_back_returns_with_the_checkpoints_contents() {
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), 8 * MIB);
        guest.call("memset", [guest.buffer, 7, 8 * MIB]);
        guest.domain.checkpoint().unwrap();
        guest.settle();
        let before = resident();
        for by_host in [false, true] {
            guest.job(8 * MIB, 64);
            child::wait_until(|| resident() < before + 2 * MIB);
            if by_host {
                let bytes = guest.domain.copy_out(Ptr::<u8>::at(guest.buffer), 8 << 20).unwrap();
                assert!(bytes == vec![7; 8 << 20]);
            } else {
                assert_eq!(guest.call("strnlen", [guest.buffer, 8 * MIB, 0]), 8 * MIB);
                assert_eq!(guest.call("memchr", [guest.buffer, 0x5a, 8 * MIB]), 0);
            }
        }
    });
}

#[test]
fn kept_pages_are_out_of_reach_and_come_back_as_zeros() {
    let mut guest = Guest::new(testkit::policy(), PAGE);
    guest.settle();
    let mmap = guest.image.function::<fn(u64, u64, i32, i32, i32, i64) -> u64>("mmap").unwrap();
    let map = |guest: &mut Guest, at, rights| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        guest.domain.call(&mmap, (at, MIB, rights, flags, -1, 0)).unwrap()
    };
    let block = map(&mut guest, 0, 3);
    for rights in [3, 1, 0, 3] {
        // Some pages are written, some are only read, and some are never touched.
        guest.fill(block, MIB / 4);
        guest.call("strlen", [block + MIB / 2, 0, 0]);
        guest.fill(block + MIB - 1, 1);
        guest.domain.rollback().unwrap();
        assert_eq!(map(&mut guest, block, rights), block);
        assert_eq!(guest.call("mprotect", [block, MIB, 3]) as i32, 0);
        assert_eq!(guest.call("memchr", [block, 0x5a, MIB]), 0);
    }
    let strlen = guest.image.function::<fn(u64) -> u64>("strlen").unwrap();
    for by_rollback in [true, false] {
        guest.fill(block, MIB);
        match by_rollback {
            true => guest.domain.rollback().unwrap(),
            false => assert_eq!(guest.call("munmap", [block, MIB, 0]) as i32, 0),
        }
        guest.domain.read(Ptr::<u8>::at(block)).unwrap_err();
        assert_eq!(guest.domain.call(&strlen, (block,)).unwrap_err().kind(), ErrorKind::BadRead);
        assert_eq!(map(&mut guest, block, 3), block);
        guest.assert_zeros(block, MIB);
    }
}

#[test]
fn kept_pages_count_toward_the_memory_limit() {
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy().memory(40 * MIB), PAGE);
        guest.settle();
        let before = resident();
        for place in 0..6 {
            let (at, length) =
                (guest.buffer.next_multiple_of(MIB) + (1 + place) * 64 * MIB, 20 * MIB);
            let mmap =
                guest.image.function::<fn(u64, u64, i32, i32, i32, i64) -> u64>("mmap").unwrap();
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let block = guest.domain.call(&mmap, (at, length, 3, flags, -1, 0)).unwrap();
            guest.fill(block, length);
            assert!(resident() < before + 42 * MIB, "{} more bytes", resident() - before);
            assert_eq!(guest.call("munmap", [block, length, 0]) as i32, 0);
        }
    });
}

#[test]
fn a_write_on_another_thread_is_rolled_back() {
    let mut guest = Guest::new(testkit::policy(), MIB);
    for (index, by_host) in [(16, false), (32, true)] {
        guest.settle();
        let at = guest.buffer + index * PAGE;
        std::thread::scope(|scope| {
            scope.spawn(|| match by_host {
                true => guest.domain.write(Ptr::<u8>::at(at), &1).unwrap(),
                false => guest.fill(at, PAGE),
            });
        });
        guest.job(PAGE, 64);
        guest.assert_zeros(guest.buffer, MIB);
    }
}

#[test]
fn a_forked_worker_rolls_back_its_own_writes_and_its_parents() {
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), MIB);
        guest.settle();
        guest.fill(guest.buffer + 16 * PAGE, PAGE);
        child::passes_in_fork(|| {
            // The process can no longer open its own `pagemap`, as after dropping root.
            seccomp::forbid(&[libc::SYS_openat], libc::EACCES);
            for index in [32, 48] {
                guest.fill(guest.buffer + index * PAGE, PAGE);
                guest.domain.rollback().unwrap();
                guest.assert_zeros(guest.buffer, MIB);
            }
        });
    });
}

#[test]
fn writes_are_rolled_back_after_the_kernel_has_stopped_answering() {
    needs::engine(IN_THE_HOST);
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), MIB);
        guest.settle();
        seccomp::forbid(&[libc::SYS_ioctl, libc::SYS_pread64], libc::EPERM);
        for index in [16, 32, 48] {
            guest.fill(guest.buffer + index * PAGE, PAGE);
            guest.job(PAGE, MIB);
            guest.assert_zeros(guest.buffer, MIB);
        }
    });
}

/// `mlockall` copies every writable page, so no later write is a fault. This does the same to all
/// but the large sparse mappings, and needs no privilege.
#[test]
fn writes_are_rolled_back_after_another_thread_has_copied_every_page() {
    needs::engine(IN_THE_HOST);
    needs::linux(5, 14);
    child::passes(|| {
        let mut guest = Guest::new(testkit::policy(), MIB);
        let barrier = std::sync::Barrier::new(2);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                for Mapping { range, line, .. } in testkit::over_read::mappings() {
                    if line.contains(" rw-p ") && range.len() <= 16 << 20 {
                        // SAFETY: the advice changes no contents.
                        unsafe {
                            libc::madvise(range.start as _, range.len(), libc::MADV_POPULATE_WRITE)
                        };
                    }
                }
                barrier.wait();
            });
            guest.settle();
            barrier.wait();
            barrier.wait();
            guest.fill(guest.buffer + 16 * PAGE, PAGE);
            guest.domain.rollback().unwrap();
        });
        guest.assert_zeros(guest.buffer, MIB);
    });
}
