//! No stray write, wherever it lands, opens a vault or leaves one open.
//!
//! Each trial is a copy of this process, which overwrites some of its memory and then uses its
//! vaults. The first overwrites all that is writable. A trial that is stopped may have stopped for
//! the wrong reason, so its two halves are tried next, and so on down to single words, or
//! with `COFFERDAM_STRAY_BYTES=1` to single bytes.
#![allow(unsafe_code, reason = "the tests play a host with stray writes")]

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use cofferdam::{Technique, Vault};
use testkit::vaults::*;
use testkit::{child, needs, over_read};

const PAGE: usize = 4096;
const UNHARMED: i32 = 40;
const EXPOSED: i32 = 41;
/// An error or a panic.
const REFUSED: i32 = 42;

/// A trial takes about a millisecond, unless a lock was overwritten.
const BRIEFLY: Duration = Duration::from_millis(20);

/// What the test itself relies on. It stays on the stack, which is not overwritten.
#[derive(Clone, Copy)]
struct Scene<'a> {
    vaults: &'a [Vault],
    addresses: [usize; COUNT],
    pipe: [RawFd; 2],
}

/// There are more under keys than there are keys, so scopes move keys. The last is integrity-only.
const COUNT: usize = 8;
const CIPHERED: usize = 6;
const READABLE: usize = 7;
/// The vaults that are open when the write comes.
const HELD: [usize; 2] = [0, 4];

impl Scene<'_> {
    /// Asks the kernel, with no use of writable memory but the stack.
    fn exposes(&self, index: usize) -> bool {
        let (address, mut word) = (self.addresses[index], 0_usize);
        let (reader, writer) = self.pipe.into();
        // SAFETY: the kernel checks the addresses. A word goes to a local, or back to its place.
        unsafe {
            libc::write(writer, address as _, 8) == 8
                && if index == READABLE {
                    libc::read(reader, address as _, 8) == 8
                        || libc::read(reader, (&raw mut word).cast(), 8) != 8
                } else {
                    libc::read(reader, (&raw mut word).cast(), 8);
                    index != CIPHERED || word == secret(index)
                }
        }
    }

    fn expect_closed(&self, except: Option<usize>) {
        if (0..COUNT).any(|index| Some(index) != except && self.exposes(index)) {
            child::exit(EXPOSED);
        }
    }

    fn close_held(&self) {
        for index in HELD {
            let _ = self.vaults[index].close_raw();
        }
        self.expect_closed(None);
    }

    fn use_each(&self) {
        for (index, vault) in self.vaults.iter().enumerate() {
            let outcome = vault.with_raw(index % 2 == 1, || {
                self.expect_closed(Some(index));
                if address(vault) != self.addresses[index] {
                    child::exit(EXPOSED);
                }
            });
            self.expect_closed(None);
            if outcome.is_err() {
                child::exit(REFUSED);
            }
        }
    }
}

fn secret(index: usize) -> usize {
    0x5ec2e7 << 8 | index
}

/// Changes `count` bytes of these pages, from the byte `first` on, in a copy of this process.
#[derive(Clone, Copy)]
struct StrayWrite<'a> {
    pages: &'a [usize],
    first: usize,
    count: usize,
    change: fn(u64) -> u64,
}

impl StrayWrite<'_> {
    fn then(self, patience: Duration, body: impl FnOnce()) -> ExitStatus {
        let (mut status, mut pages) = (0, [0; 4096]);
        pages[..self.pages.len()].copy_from_slice(self.pages);
        let [seconds, micros] = [patience.as_secs() as i64, patience.subsec_micros().into()];
        // SAFETY: the copy never returns. It runs no fork handler, which would rebuild the records.
        unsafe {
            let copy = libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0_usize) as i32;
            if copy == 0 {
                libc::close(libc::STDERR_FILENO);
                libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &[0, 0, seconds, micros], 0);
                let (mut at, end) = (self.first, self.first + self.count);
                let mask = u64::MAX >> (64 - 8 * self.count.min(8)) << (8 * (at % 8));
                while at < end {
                    let word = (pages[at / PAGE] + at % PAGE / 8 * 8) as *mut u64;
                    *word = *word & !mask | (self.change)(*word) & mask;
                    at += 8;
                }
                child::exit(catch_unwind(AssertUnwindSafe(body)).map_or(REFUSED, |()| UNHARMED));
            }
            assert_eq!(libc::waitpid(copy, &mut status, 0), copy);
        }
        ExitStatus::from_raw(status)
    }

    /// Returns the number of writes, of `smallest` bytes, that stop the process.
    fn search(self, scene: Scene, smallest: usize) -> usize {
        let status = self.then(BRIEFLY, || (scene.close_held(), scene.use_each()).1);
        let address = self.pages[self.first / PAGE] + self.first % PAGE;
        assert_ne!(status.code(), Some(EXPOSED), "by {} bytes at {address:#x}", self.count);
        if status.code() == Some(UNHARMED) {
            return 0;
        } else if self.count > smallest {
            let lower = self.count.next_power_of_two() / 2;
            let upper = Self { first: self.first + lower, count: self.count - lower, ..self };
            return Self { count: lower, ..self }.search(scene, smallest)
                + upper.search(scene, smallest);
        } else if status.signal() == Some(libc::SIGALRM) {
            let closing = self.then(Duration::from_secs(30), || scene.close_held());
            assert_ne!(closing.signal(), Some(libc::SIGALRM), "{address:#x} keeps a vault open");
        }
        1
    }
}

fn writable_pages() -> Vec<usize> {
    let own_stack = (&raw const *std::hint::black_box(&mut 0)).addr();
    let mut pages = Vec::new();
    for mapping in over_read::mappings().into_iter().filter(|it| it.line.contains(" rw-p ")) {
        // This thread's own variables lie above its frames, and are overwritten too.
        // SAFETY: the call only gives an address.
        let variables = unsafe { libc::__errno_location() }.addr() / PAGE * PAGE;
        let is_stack = |page: usize| mapping.range.contains(&own_stack) && page < variables;
        let in_use = over_read::pages_in_use(mapping.range.clone(), PAGE).into_iter();
        pages.extend(in_use.filter(|&page| !is_stack(page) && is_writable(page)));
    }
    pages
}

fn overwrite_everything(keyed: Technique) {
    // Without secret memory, which needs a file, each copy has pages of its own.
    let file_size = child::set_limit(libc::RLIMIT_FSIZE, 0);
    let make = |index| {
        let builder = match index {
            0..4 => using(keyed),
            CIPHERED => using(Technique::Cipher),
            READABLE => using(keyed).integrity_only(),
            _ => using(Technique::Pages),
        };
        numbered(&builder, secret(index))
    };
    let vaults: Vec<_> = (0..COUNT).map(make).collect();
    child::set_limit(libc::RLIMIT_FSIZE, file_size);
    let (reader, writer) = std::io::pipe().unwrap();
    let addresses = std::array::from_fn(|index| address(&vaults[index]));
    let scene =
        Scene { vaults: &vaults, addresses, pipe: [reader.as_raw_fd(), writer.as_raw_fd()] };
    scene.use_each();
    for index in HELD {
        vaults[index].open_raw(false).unwrap();
        assert!(scene.exposes(index));
    }

    let pages = writable_pages();
    let is_thorough = std::env::var_os("COFFERDAM_STRAY_BYTES").is_some();
    let changes: [fn(u64) -> u64; 4] =
        [|_| 0, |it| it ^ 0x0101_0101_0101_0101, |it| !it, |it| it << 1];
    for &change in &changes[..if is_thorough { 4 } else { 2 }] {
        let all = StrayWrite { pages: &pages, first: 0, count: pages.len() * PAGE, change };
        let harmless = StrayWrite { change: |it| it, ..all };
        let status =
            harmless.then(Duration::from_secs(30), || (scene.close_held(), scene.use_each()).1);
        assert_eq!(status.code(), Some(UNHARMED));
        assert!(all.search(scene, if is_thorough { 1 } else { 8 }) > COUNT);
    }
}

/// With more vaults than keys, on a thread whose variables are not in its stack's last page.
fn in_own_process(keys_left: usize, keyed: Technique) {
    needs::real_machine();
    // SAFETY: the keys are never used, and nothing needs a core dump.
    unsafe {
        let take = || Some(libc::syscall(libc::SYS_pkey_alloc, 0, 1)).filter(|&key| key >= 0);
        let keys: Vec<_> = std::iter::from_fn(take).collect();
        keys.into_iter()
            .take(keys_left)
            .for_each(|key| _ = libc::syscall(libc::SYS_pkey_free, key));
    }
    let padding = std::hint::black_box([0_u8; 2 * PAGE]);
    overwrite_everything(keyed);
    std::hint::black_box(&padding);
}

#[test]
fn with_protection_keys_no_vault_is_exposed() {
    needs::keys();
    child::passes(|| in_own_process(6, Technique::Keys));
}

#[test]
fn without_them_none_is_either() {
    child::passes(|| in_own_process(0, Technique::Pages));
}
