//! Random writes, changes of mappings, checkpoints and rollbacks, against a map of pages.

use std::collections::{BTreeMap, BTreeSet};

use cofferdam::{Checkpoint, ErrorKind, Function, Ptr};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};
use testkit::{child, clone_of, seccomp};

use crate::support::{BASIC, Guest};

type Syscall = fn(i64, u64, u64, u64, u64, i64, u64) -> i64;

const PAGE: u64 = 4096;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;

#[derive(Clone, Copy, PartialEq)]
struct Page {
    rights: i32,
    /// Every byte of a page is the same.
    byte: u8,
    /// The step that mapped it. Linux need not remap a run that two steps made.
    origin: usize,
}

#[derive(Clone, Default)]
struct Model {
    pages: BTreeMap<u64, Page>,
    heap_end: u64,
}

struct Run {
    guest: Guest,
    syscall: Function<Syscall>,
    random: fastrand::Rng,
    /// The most pages that a step takes.
    most: u64,
    step: usize,
    now: Model,
    saved: Model,
    checkpoint: Checkpoint,
    heap_start: u64,
    /// Every page that the test has ever had. The guest maps nothing of its own meanwhile.
    known: BTreeSet<u64>,
}

fn pages(start: u64, count: u64) -> impl Iterator<Item = u64> + Clone {
    (0..count).map(move |index| start + index * PAGE)
}

impl Run {
    fn new(seed: u64, most: u64) -> Self {
        let mut guest = Guest::basic();
        let syscall = BASIC.function("syscall").unwrap();
        let brk = |guest: &mut Guest, end| {
            guest.run::<fn(i64, u64) -> u64>("syscall", (libc::SYS_brk, end))
        };
        let heap_start = brk(&mut guest, 0).next_multiple_of(PAGE);
        assert_eq!(brk(&mut guest, heap_start), heap_start);
        let (now, checkpoint) =
            (Model { heap_end: heap_start, ..Model::default() }, guest.checkpoint().unwrap());
        let (random, saved, known) = (fastrand::Rng::with_seed(seed), now.clone(), BTreeSet::new());
        Self { guest, syscall, random, most, step: 0, now, saved, checkpoint, heap_start, known }
    }

    fn system(&mut self, number: i64, [a, b, c, d]: [u64; 4]) -> i64 {
        self.guest.domain.call(&self.syscall, (number, a, b, c, d, -1, 0)).unwrap()
    }

    /// Mostly a few pages, and now and then very many.
    fn count(&mut self) -> u64 {
        if self.random.u8(..16) == 0 {
            self.random.u64(200..self.most)
        } else {
            self.random.u64(1..8)
        }
    }

    fn rights(&mut self) -> i32 {
        [WRITABLE, WRITABLE, WRITABLE, PROT_READ, PROT_NONE][self.random.usize(..5)]
    }

    /// A run of known pages that all pass `test`, which also gets the first of them.
    fn pick(&mut self, test: impl Fn(Option<&Page>, Option<&Page>) -> bool) -> Option<(u64, u64)> {
        let (most, model) = (self.count(), &self.now.pages);
        let starts = self.known.iter().filter(|at| test(model.get(at), model.get(at)));
        let start = *self.random.choice(starts.collect::<Vec<_>>())?;
        let fits = |at: &u64| self.known.contains(at) && test(model.get(&start), model.get(at));
        Some((start, pages(start, most).take_while(fits).count() as u64))
    }

    /// Like `pick`, but leaves the `brk` heap to `brk`.
    fn pick_mapping(
        &mut self,
        test: impl Fn(Option<&Page>, Option<&Page>) -> bool,
    ) -> Option<(u64, u64)> {
        let heap = self.heap_start..self.heap_start + self.most * PAGE;
        self.pick(test).filter(|(start, _)| !heap.contains(start))
    }

    fn add(&mut self, new: impl Iterator<Item = u64>, page: Page) {
        for at in new {
            assert!(self.now.pages.insert(at, page).is_none(), "{at:#x} was handed out twice");
            self.known.insert(at);
        }
    }

    fn remove(&mut self, old: impl Iterator<Item = u64>) -> Vec<Page> {
        old.filter_map(|at| self.now.pages.remove(&at)).collect()
    }

    fn change(&mut self, (start, count): (u64, u64), change: impl Fn(&mut Page)) {
        pages(start, count).for_each(|at| change(self.now.pages.get_mut(&at).unwrap()));
    }

    fn map(&mut self, (at, count): (u64, u64), flags: i32) {
        let (rights, flags) = (self.rights(), flags | MAP_PRIVATE | MAP_ANONYMOUS);
        let start = self.system(libc::SYS_mmap, [at, count * PAGE, rights as u64, flags as u64]);
        assert!(start > 0 && (at == 0 || start as u64 == at));
        self.add(pages(start as u64, count), Page { rights, byte: 0, origin: self.step });
    }

    fn remap(&mut self) -> Option<()> {
        let (old, count) = self.pick_mapping(|first, page| {
            first.zip(page).is_some_and(|(a, b)| (a.origin, a.rights) == (b.origin, b.rights))
        })?;
        let (new_count, first) = (self.count(), self.now.pages[&old]);
        let args = [old, count * PAGE, new_count * PAGE, libc::MREMAP_MAYMOVE as u64];
        let new = u64::try_from(self.system(libc::SYS_mremap, args)).expect("mremap failed");
        let moved = self.remove(pages(old, count));
        for (index, at) in pages(new, new_count).enumerate() {
            let page = moved.get(index).copied().unwrap_or(Page { byte: 0, ..first });
            self.add(pages(at, 1), page);
        }
        Some(())
    }

    fn move_break(&mut self) {
        let (old, new) = (self.now.heap_end, self.heap_start + (self.count() - 1) * PAGE);
        assert_eq!(self.system(libc::SYS_brk, [new, 0, 0, 0]) as u64, new);
        self.remove((new..old).step_by(PAGE as usize));
        self.add((old..new).step_by(PAGE as usize), Page { rights: WRITABLE, byte: 0, origin: 0 });
        self.now.heap_end = new;
    }

    /// Has the guest fill pages, which crashes it unless all of them are writable.
    fn fill(&mut self, (start, count): (u64, u64)) {
        let (byte, model) = (self.random.u8(1..), &self.now.pages);
        let allowed = pages(start, count).all(|at| is_writable(None, model.get(&at)));
        let args = (start, byte.into(), count * PAGE);
        match self.guest.attempt::<fn(u64, i32, u64)>("memset", args) {
            Ok(()) if allowed => self.change((start, count), |page| page.byte = byte),
            Err(error) if !allowed && error.kind() == ErrorKind::BadWrite => {
                self.now = self.saved.clone()
            }
            other => panic!("filling {count} pages at {start:#x} gave {other:?}"),
        }
    }

    /// Has a system call write the pages.
    fn read_zeros(&mut self, (start, count): (u64, u64)) {
        let path = self.guest.path("/dev/zero");
        let file = self.guest.run::<fn(Ptr<u8>, i32) -> i32>("open", (path, libc::O_RDONLY)) as u64;
        let (mut at, end) = (start, start + count * PAGE);
        while at < end {
            at += u64::try_from(self.system(libc::SYS_read, [file, at, end - at, 0])).unwrap();
        }
        assert_eq!(self.system(libc::SYS_close, [file, 0, 0, 0]), 0);
        self.guest.free(path).unwrap();
        self.change((start, count), |page| page.byte = 0);
    }

    /// Gives `None` if there is nothing to do this to.
    fn act(&mut self) -> Option<()> {
        let (any, is_mapped) = (|_: Option<&_>, _: Option<&_>| true, is_mapped);
        match self.random.u8(..32) {
            0..8 => self.pick(is_writable).map(|run| self.fill(run))?,
            8 => {
                let run = self.pick(is_writable)?;
                std::thread::scope(|scope| _ = scope.spawn(|| self.fill(run)));
            }
            9 => self.pick(is_writable).map(|run| self.read_zeros(run))?,
            10 => self.pick(any).map(|run| self.fill(run))?,
            11..13 => {
                let (run, byte) = (self.pick(is_writable)?, self.random.u8(..));
                let bytes = vec![byte; (run.1 * PAGE) as usize];
                self.guest.write_slice(Ptr::at(run.0), &bytes).unwrap();
                self.change(run, |page| page.byte = byte);
            }
            13..15 if (self.now.pages.len() as u64) < 2 * self.most => {
                let count = self.count();
                self.map((0, count), 0);
            }
            15 => {
                let (start, count) = self.pick_mapping(any)?;
                self.remove(pages(start, count));
                self.map((start, count), MAP_FIXED);
            }
            13..18 => {
                let (start, count) = self.pick_mapping(any)?;
                assert_eq!(self.system(libc::SYS_munmap, [start, count * PAGE, 0, 0]), 0);
                self.remove(pages(start, count));
            }
            18..21 => {
                let (run, rights) = (self.pick_mapping(is_mapped)?, self.rights());
                let args = [run.0, run.1 * PAGE, rights as u64, 0];
                assert_eq!(self.system(libc::SYS_mprotect, args), 0);
                self.change(run, |page| page.rights = rights);
            }
            21 => {
                let run = self.pick(is_mapped)?;
                let args = [run.0, run.1 * PAGE, libc::MADV_DONTNEED as u64, 0];
                assert_eq!(self.system(libc::SYS_madvise, args), 0);
                self.change(run, |page| page.byte = 0);
            }
            22..24 => self.remap()?,
            24..26 => self.move_break(),
            26 => {
                (self.checkpoint, self.saved) = (self.guest.checkpoint().unwrap(), self.now.clone())
            }
            28 => (self.guest.domain, self.now) = (clone_of(&self.checkpoint)?, self.saved.clone()),
            choice => {
                // After many idle rollbacks, pages that were written often count as clean again.
                let times = if choice == 29 { 260 } else { 1 };
                (0..times).for_each(|_| self.guest.rollback().unwrap());
                self.now = self.saved.clone();
            }
        }
        Some(())
    }

    fn compare(&mut self) {
        let offset = self.random.u64(..PAGE);
        for &at in &self.known {
            let readable = self.now.pages.get(&at).filter(|page| page.rights != PROT_NONE);
            let found = self.guest.read(Ptr::<u8>::at(at + offset)).ok();
            assert_eq!(found, readable.map(|page| page.byte), "at {at:#x} in step {}", self.step);
        }
    }
}

fn is_mapped(_: Option<&Page>, page: Option<&Page>) -> bool {
    page.is_some()
}

fn is_writable(_: Option<&Page>, page: Option<&Page>) -> bool {
    page.is_some_and(|page| page.rights == WRITABLE)
}

/// `COFFERDAM_TEST_SEEDS` asks for a longer search.
fn search(seeds: u64, most_pages: u64, steps: usize) {
    let seeds = std::env::var("COFFERDAM_TEST_SEEDS").map_or(seeds, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut run = Run::new(seed, most_pages);
        while run.step < steps {
            if run.act().is_some() {
                run.compare();
                run.step += 1;
            }
        }
    }
}

#[test]
fn memory_follows_the_model() {
    search(6, 700, 300);
}

#[test]
fn so_do_mappings_of_32_mib() {
    search(1, 8200, 150);
}

#[test]
fn so_it_does_on_a_kernel_without_pagemap_scan() {
    std::sync::LazyLock::force(&crate::support::BASIC_FILE);
    child::passes(|| {
        seccomp::forbid_ioctl(0xc060_6610);
        search(2, 700, 300);
    });
}

#[test]
fn so_it_does_where_the_kernel_cannot_track_writes() {
    std::sync::LazyLock::force(&crate::support::BASIC_FILE);
    child::passes(|| {
        seccomp::forbid(&[libc::SYS_getrusage], libc::ENOSYS);
        search(2, 700, 300);
    });
}
