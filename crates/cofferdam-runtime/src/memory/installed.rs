//! Sparing installed code its sealed copies.
//!
//! Copying a program and its libraries takes longer than a short run. A package manager replaces
//! files and never writes into them, so an installed file is mapped where it lies, if a write into
//! it would end this process natively too.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cofferdam_os::host::loaded;

use super::SealedFile;
use crate::Policy;
use crate::policy::spellings;

const INSTALLED: &str = "/usr";

const MAX_LATE_BYTES: u64 = 256 << 20;

static PROCESS_IS_THE_GUESTS: AtomicBool = AtomicBool::new(false);

/// The installed libraries that a guest has loaded after its checkpoint. Keeping their copies
/// alive spares the next call from making them again.
#[derive(Default)]
pub(super) struct LateFiles(Vec<Arc<SealedFile>>);

impl LateFiles {
    /// Adds `file`, and drops the oldest until the rest fit in `room`.
    pub fn keep(&mut self, file: &Arc<SealedFile>, room: u64) {
        if !file.path.starts_with(INSTALLED) || self.0.iter().any(|it| Arc::ptr_eq(it, file)) {
            return;
        }
        self.0.insert(0, file.clone());
        let mut total = 0;
        self.0.retain(|file| {
            total += file.bytes().len() as u64;
            total <= room.min(MAX_LATE_BYTES)
        });
    }
}

/// Hears that a program with this policy stands for the whole process.
pub fn note_owner(policy: &Policy) {
    let may_write = policy.write.iter().any(|grant| {
        let [_, real] = spellings(grant);
        real.starts_with(INSTALLED) || Path::new(INSTALLED).starts_with(real)
    });
    PROCESS_IS_THE_GUESTS.store(!may_write, Relaxed);
}

/// Opens the file at a canonical path, if it needs no copy.
pub(super) fn open(path: &Path) -> Option<File> {
    let is_spared = path.starts_with(INSTALLED)
        && (PROCESS_IS_THE_GUESTS.load(Relaxed) || is_run_by_host(path, path.file_name()?));
    let file = is_spared.then(|| File::open(path).ok())??;
    let status = file.metadata().ok()?;
    (status.uid() == 0 && status.mode() & (libc::S_IWGRP | libc::S_IWOTH) == 0).then_some(file)
}

fn is_run_by_host(path: &Path, name: &OsStr) -> bool {
    let namesake = loaded::find(|it| (it.name.file_name()? == name).then(|| it.name.to_owned()));
    namesake.and_then(|it| it.canonicalize().ok()).is_some_and(|real| real == path)
}
