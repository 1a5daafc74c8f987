//! The copy of shared memory that a forked child gets.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{SealFlags, SeekFrom};

use crate::sealed::{check_file_size, memory_file, written_parts};

/// Up to this size, copying twice costs less than a descriptor that the host may need.
const SMALL: u64 = 1 << 20;

/// A copy costs a descriptor or address space, whichever the host can spare.
pub(crate) enum ForkCopy {
    File(File),
    /// The parts that have been written, each with its offset.
    Heap(Vec<(u64, Vec<u8>)>),
}

impl ForkCopy {
    /// Copies a file. A secret avoids the heap, where an over-read, a core dump or swap would find
    /// it.
    pub fn of(original: BorrowedFd<'_>, length: u64, is_secret: bool) -> io::Result<Self> {
        let parts = written_parts(original)?;
        let in_file = || in_file(original, &parts, length).map(Self::File);
        let on_heap = || on_heap(original, &parts).map(Self::Heap);
        match parts.iter().map(|part| part.end - part.start).sum() {
            _ if is_secret => in_file(),
            ..=SMALL => on_heap().or_else(|_| in_file()),
            _ => in_file().or_else(|_| on_heap()),
        }
    }
}

/// A file that holds the parts of a [`ForkCopy::Heap`].
pub(super) fn file_holding(parts: &[(u64, Vec<u8>)], length: u64) -> io::Result<File> {
    let file = fixed_size_file(length)?;
    parts.iter().try_for_each(|(at, bytes)| file.write_all_at(bytes, *at))?;
    Ok(file)
}

pub(super) fn fixed_size_file(length: u64) -> io::Result<File> {
    check_file_size(length)?;
    let file = memory_file("shared")?;
    file.set_len(length)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

fn in_file(original: BorrowedFd<'_>, parts: &[Range<u64>], length: u64) -> io::Result<File> {
    let copy = fixed_size_file(length)?;
    for &Range { start: mut at, end } in parts {
        rustix::fs::seek(&copy, SeekFrom::Start(at))?;
        while let left @ 1.. = (end - at) as usize {
            progress(|| rustix::fs::sendfile(&copy, original, Some(&mut at), left))?;
        }
    }
    Ok(copy)
}

fn on_heap(original: BorrowedFd<'_>, parts: &[Range<u64>]) -> io::Result<Vec<(u64, Vec<u8>)>> {
    let mut copies = Vec::new();
    copies.try_reserve_exact(parts.len())?;
    for part in parts {
        let (length, mut bytes, mut done) = ((part.end - part.start) as usize, Vec::new(), 0);
        bytes.try_reserve_exact(length)?;
        bytes.resize(length, 0);
        while done < length {
            let at = part.start + done as u64;
            done += progress(|| rustix::io::pread(original, &mut bytes[done..], at))?;
        }
        copies.push((part.start, bytes));
    }
    Ok(copies)
}

/// Runs one step of a transfer, and returns the bytes moved. Zero is an error.
fn progress(step: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
    match rustix::io::retry_on_intr(step)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        moved => Ok(moved),
    }
}
