//! Sealed files in memory: immutable bytes that the host reads and that slots map.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::descriptor::{Descriptor, above_streams};
use super::pages::{Pages, Source};

const SEALS: SealFlags =
    SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK).union(SealFlags::SEAL);

/// An empty file in memory. Its name shows in `/proc/PID/maps`.
pub fn memory_file(name: &str) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    Ok(above_streams(rustix::fs::memfd_create(format!("cofferdam-{name}"), flags)?).into())
}

/// Call this before growing a file, since passing `ulimit -f` kills the process.
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(limit) if bytes > limit => Err(Errno::FBIG.into()),
        _ => Ok(()),
    }
}

/// An immutable file. If the host closes its descriptor, it is made again from the host's mapping.
#[derive(Debug)]
pub struct SealedBytes {
    file: Descriptor,
    view: Arc<Pages>,
    length: usize,
}

impl SealedBytes {
    /// Seals a [`memory_file`].
    pub fn new(file: File) -> io::Result<Self> {
        rustix::fs::fcntl_add_seals(&file, SEALS)?;
        Self::around(file)
    }

    /// Takes a file that has no seals, and that only root can change. The caller must know that a
    /// write into it would end this process anyway, as one into a running program's code does.
    pub fn installed(file: File) -> io::Result<Self> {
        Self::around(above_streams(file.into()).into())
    }

    /// Seals only the size of a [`memory_file`]. `used` gives the parts that may hold data.
    ///
    /// # Safety
    /// Nothing writes the file while a slice from [`bytes`](Self::bytes) lives.
    pub unsafe fn rewritable(
        file: File,
        used: impl Fn() -> Vec<Range<u64>> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        rustix::fs::fcntl_add_seals(&file, SEALS - SealFlags::WRITE)?;
        Self::with_extents(file, used)
    }

    fn around(file: File) -> io::Result<Self> {
        let extents = written_parts(file.as_fd())?;
        rustix::fs::seek(&file, SeekFrom::Start(0))?;
        Self::with_extents(file, move || extents.clone())
    }

    fn with_extents(
        file: File,
        extents: impl Fn() -> Vec<Range<u64>> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let length = file.metadata()?.len() as usize;
        let view = Pages::new(length.max(1), ProtFlags::READ, Source::Private(file.as_fd(), 0))?;
        let view = Arc::new(view);
        let original = view.clone();
        let copy = move || {
            let copy = copy_of(bytes(&original, length), &extents());
            copy.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))
        };
        Ok(Self { file: Descriptor::lasting(file.into(), copy), view, length })
    }

    /// Seals a file that the host must not map, such as a private domain's. [`bytes`](Self::bytes)
    /// is empty.
    pub fn unseen(file: File) -> io::Result<Self> {
        rustix::fs::fcntl_add_seals(&file, SEALS)?;
        let view = Arc::new(Pages::new(1, ProtFlags::READ, Source::Zeros)?);
        Ok(Self { file: OwnedFd::from(file).into(), view, length: 0 })
    }

    pub fn keep_out_of_core_dumps(&self) -> io::Result<()> {
        Ok(self.view.keep_out_of_core_dumps()?)
    }

    pub fn bytes(&self) -> &[u8] {
        bytes(&self.view, self.length)
    }
}

#[inline]
fn bytes(view: &Pages, length: usize) -> &[u8] {
    // SAFETY: the view is read-only, and the seals keep the file from changing or shrinking. An
    // installed file changes only if root writes into running code, which no program survives. The
    // owner of a rewritable one has promised not to write it meanwhile.
    unsafe { std::slice::from_raw_parts(view.pointer(0..length), length) }
}

/// The parts of a file that are not holes. Reading a hole through a mapping would fill it.
pub(crate) fn written_parts(file: BorrowedFd<'_>) -> io::Result<Vec<Range<u64>>> {
    let (mut parts, mut end) = (Vec::new(), 0);
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(parts),
            found => found?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        parts.try_reserve(1)?;
        parts.push(start..end);
    }
}

fn copy_of(bytes: &[u8], extents: &[Range<u64>]) -> io::Result<OwnedFd> {
    check_file_size(bytes.len() as u64)?;
    let file = memory_file("copy")?;
    file.set_len(bytes.len() as u64)?;
    extents.iter().try_for_each(|it| {
        file.write_all_at(&bytes[it.start as usize..it.end as usize], it.start)
    })?;
    rustix::fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file.into())
}

impl AsFd for SealedBytes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
