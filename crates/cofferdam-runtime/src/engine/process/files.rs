//! Reaching the files that a child has mapped, without mapping them.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use rustix::io::{Errno, Result, retry_on_intr};

use crate::memory::{Bounce, PAGE, page_up};

const COPY_BYTES: u64 = 256 << 10;

/// Makes `range` read as zeros, and frees its pages.
pub(super) fn punch(file: BorrowedFd<'_>, range: Range<u64>) -> Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    retry_on_intr(|| rustix::fs::fallocate(file, mode, range.start, range.end - range.start))
}

/// Fills `range` of `to`, which is a hole, from `offset` in `from`. Pages of zeros stay holes.
pub(super) fn copy_sparsely(
    (from, offset): (BorrowedFd<'_>, u64),
    (to, range): (BorrowedFd<'_>, Range<u64>),
) -> Result<()> {
    static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
    let mut buffer = Bounce::new(COPY_BYTES.min(range.end - range.start) as usize);
    for start in range.clone().step_by(COPY_BYTES as usize) {
        let buffer = &mut buffer[..COPY_BYTES.min(range.end - start) as usize];
        let length = read_some(from, offset + (start - range.start), buffer)?;
        for (at, page) in (start..).step_by(ZEROS.len()).zip(buffer[..length].chunks(ZEROS.len())) {
            if page != ZEROS {
                write_all(to, at, page)?;
            }
        }
        if length < buffer.len() {
            break;
        }
    }
    Ok(())
}

/// Like [`copy_sparsely`], for those parts of `range` that are holes.
pub(super) fn fill_holes(
    (from, offset): (BorrowedFd<'_>, u64),
    (to, range): (BorrowedFd<'_>, Range<u64>),
) -> Result<()> {
    let find = |what| seek_below(to, what, range.end);
    let mut start = find(SeekFrom::Hole(range.start))?;
    while start < range.end {
        let end = find(SeekFrom::Data(start))?;
        copy_sparsely((from, offset + (start - range.start)), (to, start..end))?;
        start = find(SeekFrom::Hole(end))?;
    }
    Ok(())
}

/// Adds to `runs` those parts of `range` that are not holes.
pub(super) fn find_data(
    file: BorrowedFd<'_>,
    range: Range<u64>,
    runs: &mut Vec<Range<u64>>,
) -> Result<()> {
    let mut start = seek_below(file, SeekFrom::Data(range.start), range.end)?;
    while start < range.end {
        let end = seek_below(file, SeekFrom::Hole(start), range.end)?;
        runs.push(start..end);
        start = seek_below(file, SeekFrom::Data(end), range.end)?;
    }
    Ok(())
}

fn seek_below(file: BorrowedFd<'_>, what: SeekFrom, end: u64) -> Result<u64> {
    match rustix::fs::seek(file, what) {
        Err(Errno::NXIO) => Ok(end),
        found => found.map(|at| at.min(end)),
    }
}

/// Reads as through a mapping: the rest of the last page is zeros. Returns `false` beyond that page.
pub(super) fn read_as_mapped(file: BorrowedFd<'_>, offset: u64, into: &mut [u8]) -> Result<bool> {
    let length = read_some(file, offset, into)?;
    into[length..].fill(0);
    Ok(length == into.len() || offset + into.len() as u64 <= page_up(size(file)?))
}

/// Writes as through a mapping, which never makes a file longer.
pub(super) fn write_as_mapped(file: BorrowedFd<'_>, offset: u64, bytes: &[u8]) -> Result<bool> {
    let (size, appends) = (size(file)?, rustix::fs::fcntl_getfl(file)?.contains(OFlags::APPEND));
    if appends || offset + bytes.len() as u64 > page_up(size) {
        return Ok(false);
    }
    let kept = bytes.len().min(size.saturating_sub(offset) as usize);
    write_all(file, offset, &bytes[..kept]).and(Ok(true))
}

pub(super) fn write_all(file: BorrowedFd<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
    // The host may have lowered `ulimit -f` since the file was made.
    cofferdam_os::sealed::check_file_size(offset + bytes.len() as u64).map_err(|_| Errno::FBIG)?;
    let mut done = 0;
    while done < bytes.len() {
        match retry_on_intr(|| rustix::io::pwrite(file, &bytes[done..], offset + done as u64))? {
            0 => return Err(Errno::NOSPC),
            length => done += length,
        }
    }
    Ok(())
}

/// Fills `into`, stopping short only at the end of the file. Returns the length read.
fn read_some(file: BorrowedFd<'_>, offset: u64, into: &mut [u8]) -> Result<usize> {
    let mut done = 0;
    while done < into.len() {
        match retry_on_intr(|| rustix::io::pread(file, &mut into[done..], offset + done as u64))? {
            0 => break,
            length => done += length,
        }
    }
    Ok(done)
}

fn size(file: BorrowedFd<'_>) -> Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}
