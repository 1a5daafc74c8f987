//! Giving a forked child its own copy of all shared memory, at the same addresses.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use rustix::mm::ProtFlags;

use super::copy::{ForkCopy, file_holding};
use super::{ALL, SharedMemory, WRITABLE};
use crate::fork::Mutex;
use crate::pages::Source;

/// During a fork, the copies that the child will get.
static COPIES: Mutex<Copies> = Mutex::new(Vec::new());

type Copies = Vec<(Arc<SharedMemory>, io::Result<ForkCopy>)>;

/// Copies the Regions ahead of a fork, while other threads can still take locks and meet deadlines.
/// A domain's memory is copied later, since it must agree with the domain's state on the heap.
pub(crate) fn copy_regions() -> Copies {
    let all = Vec::from_iter(to_copy(&ALL.lock()));
    let regions = all.into_iter().filter(|memory| memory.length == memory.pages.len() as u64);
    regions.map(with_copy).collect()
}

/// Copies the remaining memory. The child cannot do this, because the parent resumes writing at
/// once.
pub(crate) fn before_fork(mut copies: Copies) {
    let done = BTreeSet::from_iter(copies.iter().map(|(memory, _)| Arc::as_ptr(memory)));
    let all = ALL.lock_while_forking();
    copies.extend(to_copy(&all).filter(|it| !done.contains(&Arc::as_ptr(it))).map(with_copy));
    *COPIES.lock_while_forking() = copies;
}

fn to_copy(all: &[Weak<SharedMemory>]) -> impl Iterator<Item = Arc<SharedMemory>> {
    all.iter().filter_map(Weak::upgrade).filter(|memory| !memory.is_private.load(Ordering::Relaxed))
}

fn with_copy(memory: Arc<SharedMemory>) -> (Arc<SharedMemory>, io::Result<ForkCopy>) {
    let copy = memory.copy();
    (memory, copy)
}

/// Switches a child over to its copies, or drops them in the parent.
///
/// # Safety
/// If `in_child`, the caller is the fork handler of a new child, which has no other thread.
pub(crate) unsafe fn after_fork(in_child: bool) {
    let mut copies = std::mem::take(&mut *COPIES.lock_while_forking());
    if in_child {
        // Copies in files go first, since each frees a descriptor that the others can use.
        copies.sort_unstable_by_key(|(_, copy)| !matches!(copy, Ok(ForkCopy::File(_))));
        copies.into_iter().for_each(|(memory, copy)| memory.switch_to(copy));
    }
}

impl SharedMemory {
    fn copy(&self) -> io::Result<ForkCopy> {
        if let Some(file) = self.file() {
            return ForkCopy::of(file, self.length, self.is_secret);
        } else if self.length != self.pages.len() as u64 {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(self.pages.len())?;
        // SAFETY: both sides have this length, and any bytes that a guest writes meanwhile will do.
        unsafe {
            self.pointer().copy_to(bytes.as_mut_ptr(), self.pages.len());
            bytes.set_len(self.pages.len());
        }
        Ok(ForkCopy::Heap(vec![(0, bytes)]))
    }

    /// In a child, puts `copy` where the parent's memory is.
    fn switch_to(&self, copy: io::Result<ForkCopy>) {
        let Ok(copy) = copy else {
            // Pointers that the host has kept then read what the parent has, and cannot change it.
            self.lose(Source::Private(self.as_fd(), 0));
            return self.set_file(None);
        };
        // Closing frees a descriptor for the new file, and keeps guests from the parent's.
        self.set_file(None);
        match copy {
            ForkCopy::File(file) => self.adopt(file),
            ForkCopy::Heap(parts) => match file_holding(&parts, self.length) {
                Ok(file) => self.adopt(file),
                Err(_) => self.keep_for_host(&parts),
            },
        }
    }

    fn adopt(&self, file: File) {
        match self.remap(WRITABLE, Source::Shared(file.as_fd(), 0)) {
            true => self.set_file(Some(file)),
            false => self.lose(Source::Private(file.as_fd(), 0)),
        }
    }

    fn keep_for_host(&self, parts: &[(u64, Vec<u8>)]) {
        self.is_private.store(true, Ordering::Relaxed);
        if !self.remap(WRITABLE, Source::Zeros) {
            return self.lose(Source::Zeros);
        }
        for (at, bytes) in parts {
            let [start, end] = [0, bytes.len()].map(|it| self.pages.len().min(*at as usize + it));
            // SAFETY: the range lies in the writable pages, and the child has no other thread.
            unsafe { self.pages.pointer(start..end).copy_from(bytes.as_ptr(), end - start) };
        }
    }

    fn lose(&self, stand_in: Source<'_>) {
        self.has_lost_contents.store(true, Ordering::Relaxed);
        self.is_private.store(true, Ordering::Relaxed);
        // Pages with no rights count against no limit that the old ones did not.
        let choices =
            [(WRITABLE, stand_in), (WRITABLE, Source::Zeros), (ProtFlags::empty(), Source::Zeros)];
        if !choices.into_iter().any(|(protection, source)| self.remap(protection, source)) {
            std::process::abort();
        }
    }

    /// Replaces the host's pages, in a child that has just been forked. Unmaps them first, since a
    /// process that has used up its mappings may not even replace one.
    fn remap(&self, protection: ProtFlags, source: Source<'_>) -> bool {
        // SAFETY: the range is ours. The child's one thread is in `fork`, so nothing reads it or
        // takes its place before `switch_to` has filled it again.
        unsafe {
            let _ = rustix::mm::munmap(self.pointer().cast(), self.pages.len());
            self.pages.replace(0..self.pages.len(), protection, source).is_ok()
        }
    }
}
