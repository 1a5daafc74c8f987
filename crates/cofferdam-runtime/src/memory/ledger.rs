//! The file that holds the pages which one domain has committed.
//!
//! Each page lies at its offset in the slot, so a commit overwrites it in place and neighbours need
//! one mapping. The slot maps the file privately, as it does a sealed snapshot.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use cofferdam_os::fork::{self, Mutex};
use cofferdam_os::sealed::{check_file_size, memory_file};
use rustix::fs::FallocateFlags;
use rustix::io::{Errno, Result, retry_on_intr};

use super::{Backing, Mapping, Ranges, Rights, SealedFile, sys};

/// A ledger covers this much of a slot, from its start.
pub(super) const LEDGER_BYTES: u64 = 4 << 30;

#[derive(Debug)]
pub(super) struct Ledger {
    file: Arc<SealedFile>,
    /// The guest address of the file's first page.
    start: u64,
    inode: u64,
    forks: u32,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Debug, Default)]
struct Progress {
    /// The offsets that may hold data.
    used: Ranges,
    /// Counts the commits that have begun. Only the latest one's snapshot is whole.
    version: u64,
}

impl Ledger {
    pub fn new(start: u64) -> io::Result<Self> {
        check_file_size(LEDGER_BYTES)?;
        let (file, progress) = (memory_file("commits")?, Arc::<Mutex<Progress>>::default());
        file.set_len(LEDGER_BYTES)?;
        let (inode, shared) = (rustix::fs::fstat(&file)?.st_ino, progress.clone());
        let contents = sys::view_of_ledger(file, move || shared.lock().used.all().to_vec())?;
        contents.keep_out_of_core_dumps()?;
        let file = SealedFile::around(contents, "commits".as_ref());
        Ok(Self { file, start, inode, forks: forks(&progress), progress })
    }

    /// False once a forked process maps the file too, or the host has closed its descriptor.
    pub fn may_change(&self) -> bool {
        self.forks == forks(&self.progress)
            && rustix::fs::fstat(self.file.as_fd()).is_ok_and(|it| it.st_ino == self.inode)
    }

    pub fn version(&self) -> u64 {
        self.progress.lock().version
    }

    /// Must precede a commit's writes. Returns the version that they make.
    pub fn begin_version(&self) -> u64 {
        let mut progress = self.progress.lock();
        progress.version += 1;
        progress.version
    }

    pub fn backs(&self, piece: &Mapping) -> bool {
        matches!(&piece.backing, Backing::Sealed(file) if Arc::ptr_eq(file, &self.file))
    }

    /// The piece of a snapshot that gives a slot this part of the ledger.
    pub fn piece_for(&self, part: &Mapping) -> Mapping {
        let offsets = self.offsets(&part.range);
        self.progress.lock().used.insert(offsets.clone());
        let backing = Backing::Sealed(self.file.clone());
        Mapping::new(part.range.clone(), part.rights & Rights::READ, backing, offsets.start)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let write = || rustix::io::pwrite(self.file.as_fd(), bytes, address - self.start);
        if retry_on_intr(write)? == bytes.len() { Ok(()) } else { Err(Errno::NOSPC) }
    }

    /// Makes `range` read as zeros, and frees its pages.
    pub fn clear(&self, range: &Range<u64>) -> Result<()> {
        let Range { start, end } = self.offsets(range);
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        retry_on_intr(|| rustix::fs::fallocate(self.file.as_fd(), mode, start, end - start))
    }

    fn offsets(&self, range: &Range<u64>) -> Range<u64> {
        range.start - self.start..range.end - self.start
    }
}

/// The count of forks, read under a lock so that none is under way.
fn forks(progress: &Mutex<Progress>) -> u32 {
    let _no_fork = progress.lock();
    fork::count()
}
