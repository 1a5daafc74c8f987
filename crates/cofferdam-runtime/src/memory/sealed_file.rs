//! Copies of the files that code is loaded from, which an upgrade or a truncation cannot reach.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use cofferdam_os::fork::Mutex;
use cofferdam_os::sealed::{SealedBytes, check_file_size, memory_file};
use rustix::io::Errno;

use super::installed;

const MAX_BYTES: u64 = 2 << 30;

/// Device, inode, size, and the time of the last change.
type Identity = (u64, u64, u64, i64, u64);

/// The live copies, so that all images share one copy of each library.
static COPIES: Mutex<Vec<(Identity, Weak<SealedFile>)>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct SealedFile {
    /// The original's path, for reports.
    pub path: Arc<Path>,
    /// See [`Module::changed`](crate::report::Module::changed).
    pub changed: (i64, u64),
    contents: SealedBytes,
}

impl SealedFile {
    pub fn copy_of(original: BorrowedFd<'_>, path: &Path) -> io::Result<Arc<Self>> {
        let identity @ (_, _, size, seconds, nanoseconds) = identity_of(original)?;
        if size > MAX_BYTES {
            return Err(Errno::FBIG.into());
        }
        if let Some(copy) = known_copy(identity) {
            return Ok(copy);
        }
        let real_path = std::fs::canonicalize(path);
        let path: Arc<Path> = real_path.as_deref().unwrap_or(path).into();
        let is_same = |file: &File| identity_of(file.as_fd()).is_ok_and(|it| it == identity);
        let contents = match installed::open(&path).filter(is_same) {
            Some(file) => SealedBytes::installed(file)?,
            None => SealedBytes::new(copy(original, size)?)?,
        };
        let copy = Arc::new(Self { path, changed: (seconds, nanoseconds), contents });
        let own_identity = identity_of(copy.as_fd())?;
        Ok(copy.known_as(identity).known_as(own_identity))
    }

    /// A file with these `parts` of `bytes`, and zeros between. Copying it gives the same file.
    pub fn sparse(bytes: &[u8], parts: &[Range<usize>], path: &Path) -> io::Result<Arc<Self>> {
        let file = memory_file("library")?;
        file.set_len(bytes.len() as u64)?;
        for part in parts {
            file.write_all_at(&bytes[part.clone()], part.start as u64)?;
        }
        let copy = Self::seal(file, path)?;
        let identity = identity_of(copy.as_fd())?;
        Ok(copy.known_as(identity))
    }

    fn known_as(self: Arc<Self>, identity: Identity) -> Arc<Self> {
        let mut copies = COPIES.lock();
        copies.retain(|(_, copy)| copy.strong_count() > 0);
        copies.push((identity, Arc::downgrade(&self)));
        self
    }

    /// True if `file` is what this was copied from, and has not changed since.
    pub fn is_copy_of(self: &Arc<Self>, file: BorrowedFd<'_>) -> bool {
        identity_of(file).ok().and_then(known_copy).is_some_and(|copy| Arc::ptr_eq(&copy, self))
    }

    pub fn holding(bytes: &[u8], name: &str) -> io::Result<Arc<Self>> {
        check_file_size(bytes.len() as u64)?;
        let mut file = memory_file(name)?;
        file.write_all(bytes)?;
        Self::seal(file, name.as_ref())
    }

    fn seal(file: File, path: &Path) -> io::Result<Arc<Self>> {
        Ok(Self::around(SealedBytes::new(file)?, path))
    }

    pub(super) fn around(contents: SealedBytes, path: &Path) -> Arc<Self> {
        Arc::new(Self { path: path.into(), changed: (0, 0), contents })
    }

    pub fn bytes(&self) -> &[u8] {
        self.contents.bytes()
    }
}

fn copy(original: BorrowedFd<'_>, size: u64) -> io::Result<File> {
    check_file_size(size)?;
    let (file, mut copied) = (memory_file("library")?, 0);
    while copied < size {
        let left = (size - copied) as usize;
        match rustix::fs::sendfile(&file, original, Some(&mut copied), left) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(file)
}

fn identity_of(file: BorrowedFd<'_>) -> io::Result<Identity> {
    let status = rustix::fs::fstat(file)?;
    Ok((status.st_dev, status.st_ino, status.st_size as u64, status.st_ctime, status.st_ctime_nsec))
}

fn known_copy(identity: Identity) -> Option<Arc<SealedFile>> {
    let copies = COPIES.lock();
    copies.iter().filter(|(other, _)| *other == identity).find_map(|(_, copy)| copy.upgrade())
}

impl AsRef<[u8]> for SealedFile {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl AsFd for SealedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.contents.as_fd()
    }
}
