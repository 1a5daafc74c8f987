//! Locking the written parts of a private domain's memory files, to keep them out of swap.
//!
//! A lock belongs to a mapping, so the host maps those parts of a file, with no right to read them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rustix::fs::SeekFrom;
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::fork::Mutex;
use super::hooks::Hooks;
use super::pages::{Pages, Source};
use super::shared::SharedMemory;

/// Stands for any refusal to lock. The kernel's own codes also mean other shortages.
pub const CANNOT_LOCK: Errno = Errno::NOLCK;

const PAGE: u64 = 4096;
const WINDOW: u64 = 2 << 20;

static ALL: Mutex<Vec<Weak<Mutex<Windows>>>> = Mutex::new(Vec::new());

/// How many bytes to lock at a time, once `locked` are. Small steps spare an ordinary user's
/// `RLIMIT_MEMLOCK`. Only a privileged host locks much, and large steps spare its mappings.
pub fn grain(locked: u64) -> u64 {
    if locked < 16 << 20 { 16 << 10 } else { WINDOW }
}

/// Each hook gives up some idle locked memory, or returns `false` if it has none.
pub static RECLAIMERS: Hooks<fn() -> bool> = Hooks::new();

/// Retries `lock` until it succeeds, or the [`RECLAIMERS`] have nothing left to give up.
pub fn lock_reclaiming(mut lock: impl FnMut() -> Result<()>) -> Result<()> {
    while lock().is_err() {
        if !RECLAIMERS.iter().any(|reclaim| reclaim()) {
            return Err(CANNOT_LOCK);
        }
    }
    Ok(())
}

/// The locked pages of one file.
#[derive(Debug)]
pub struct Locks(Arc<Mutex<Windows>>);

#[derive(Debug, Default)]
struct Windows {
    /// The memory whose file this is, if a forked child gets a copy of that file.
    copied: Option<Arc<SharedMemory>>,
    by_offset: BTreeMap<u64, Window>,
    bytes: u64,
    /// A fork has ended the locks, and they could not be taken again.
    has_lapsed: bool,
}

/// A mapping of [`WINDOW`] bytes of the file.
#[derive(Debug)]
struct Window {
    pages: Pages,
    is_locked: Box<[bool; (WINDOW / PAGE) as usize]>,
}

impl Locks {
    /// Starts with none of `memory` locked.
    pub fn in_memory(memory: &Arc<SharedMemory>) -> Self {
        Self::new(Windows { copied: Some(memory.clone()), ..Windows::default() })
    }

    /// Locks all but the holes of a file that never changes.
    pub fn on_data(file: BorrowedFd<'_>) -> Result<Self> {
        let (locks, mut next) = (Self::new(Windows::default()), 0);
        let length = rustix::fs::seek(file, SeekFrom::End(0))?;
        loop {
            let start = match rustix::fs::seek(file, SeekFrom::Data(next)) {
                Err(Errno::NXIO) => return Ok(locks),
                found => found?,
            };
            let end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
            next = end.max(start + grain(locks.bytes())).min(length).next_multiple_of(PAGE);
            locks.lock(file, start..next)?;
        }
    }

    fn new(windows: Windows) -> Self {
        let (locks, mut all) = (Arc::new(Mutex::new(windows)), ALL.lock());
        if all.len() == all.capacity() {
            all.retain(|other| other.strong_count() > 0);
        }
        all.push(Arc::downgrade(&locks));
        Self(locks)
    }

    pub fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }

    /// Locks `range`. Its pages are briefly readable, so lock them before they hold a secret.
    pub fn lock(&self, file: BorrowedFd<'_>, range: Range<u64>) -> Result<()> {
        for (start, part) in by_window(range) {
            lock_reclaiming(|| self.0.lock().lock(file, start, part.clone()))?;
        }
        Ok(())
    }

    /// Call this after punching a hole, which frees the pages that were locked there.
    pub fn unlock(&self, range: Range<u64>) {
        let Windows { by_offset, bytes, .. } = &mut *self.0.lock();
        for (start, part) in by_window(range) {
            let Some(window) = by_offset.get_mut(&start) else { continue };
            for run in window.runs(part, true) {
                // A failure only wastes some of `RLIMIT_MEMLOCK`.
                let _ = window.pages.set_locked(in_bytes(&run), false);
                *bytes -= run.len() as u64 * PAGE;
                window.is_locked[run].fill(false);
            }
            if !window.is_locked.contains(&true) {
                by_offset.remove(&start);
            }
        }
    }
}

/// Takes every lock again in a forked child, which inherits none.
pub(crate) fn relock_in_child() {
    each(|windows| windows.has_lapsed = windows.lock_again().is_err());
}

/// Retries the locks that a forked child could not take again. Fails if any is still missing.
pub fn check_after_fork() -> Result<()> {
    lock_reclaiming(|| {
        let mut outcome = Ok(());
        each(|windows| {
            let again = if windows.has_lapsed { windows.lock_again() } else { Ok(()) };
            (windows.has_lapsed, outcome) = (again.is_err(), outcome.and(again));
        });
        outcome
    })
}

fn each(mut visit: impl FnMut(&mut Windows)) {
    let all: Vec<_> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().for_each(|windows| visit(&mut windows.lock()));
}

impl Windows {
    fn lock(&mut self, file: BorrowedFd<'_>, start: u64, part: Range<usize>) -> Result<()> {
        let window = match self.by_offset.get_mut(&start) {
            Some(window) => window,
            None => {
                let (pages, is_locked) = (map_window(file, start)?, Box::new([false; _]));
                self.by_offset.entry(start).or_insert(Window { pages, is_locked })
            }
        };
        for run in window.runs(part, false) {
            window.hold(&run)?;
            self.bytes += run.len() as u64 * PAGE;
            window.is_locked[run].fill(true);
        }
        Ok(())
    }

    fn lock_again(&mut self) -> Result<()> {
        let copy = match self.copied.as_deref().map(SharedMemory::file) {
            // The child has no copy of the file, so there is nothing to lock.
            Some(None) => return Ok(()),
            copy => copy.flatten(),
        };
        for (&start, window) in &mut self.by_offset {
            if let Some(copy) = copy {
                window.pages = map_window(copy, start)?;
            }
            let runs = window.runs(0..window.is_locked.len(), true);
            runs.iter().try_for_each(|run| window.hold(run))?;
        }
        Ok(())
    }
}

impl Window {
    /// The runs of pages in `part` whose state is `is_locked`.
    fn runs(&self, part: Range<usize>, is_locked: bool) -> Vec<Range<usize>> {
        let mut end = part.start;
        let runs = self.is_locked[part].chunk_by(bool::eq).filter_map(|run| {
            end += run.len();
            (run[0] == is_locked).then_some(end - run.len()..end)
        });
        runs.collect()
    }

    fn hold(&self, run: &Range<usize>) -> Result<()> {
        let range = in_bytes(run);
        // SAFETY: the pages are ours, and nothing refers to them. They are readable meanwhile
        // because `mlock` faults in only readable pages.
        unsafe {
            self.pages.protect(range.clone(), ProtFlags::READ)?;
            let locked = rustix::mm::mlock(self.pages.pointer(range.clone()).cast(), range.len());
            self.pages.protect(range, ProtFlags::empty()).and(locked)
        }
    }
}

/// A private mapping that is never written has the file's own pages, and does not hinder a seal.
fn map_window(file: BorrowedFd<'_>, start: u64) -> Result<Pages> {
    let pages = Pages::new(WINDOW as usize, ProtFlags::empty(), Source::Private(file, start))?;
    pages.keep_out_of_core_dumps().and(Ok(pages))
}

/// The offset of each window that `range` touches, and the pages that it touches there.
fn by_window(range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    (range.start - range.start % WINDOW..range.end).step_by(WINDOW as usize).map(move |start| {
        let page = |at: u64| ((at.clamp(start, start + WINDOW) - start) / PAGE) as usize;
        (start, page(range.start)..page(range.end))
    })
}

fn in_bytes(pages: &Range<usize>) -> Range<usize> {
    pages.start * PAGE as usize..pages.end * PAGE as usize
}
