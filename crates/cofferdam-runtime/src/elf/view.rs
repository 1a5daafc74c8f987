//! Finding things in a file that is in memory, by the addresses that it was linked for.

use std::ops::Range;

use object::elf::{PF_X, PT_LOAD};
use object::read::elf::{FileHeader as _, ProgramHeader as _, SectionTable};

use super::{Header, LE, ProgramHeader};

/// A file and its program headers. Making a view is cheap, and checks only those headers' bounds.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) bytes: &'a [u8],
    program_headers: &'a [ProgramHeader],
}

/// The part of a loadable segment that comes from the file.
pub(super) struct FileSegment {
    address: u64,
    pub(super) offsets: Range<u64>,
}

impl FileSegment {
    pub(super) fn address_of(&self, offset: u64) -> Option<u64> {
        self.offsets
            .contains(&offset)
            .then(|| self.address.checked_add(offset - self.offsets.start))?
    }

    pub(super) fn offset_of(&self, address: u64) -> Option<u64> {
        let offset = self.offsets.start.checked_add(address.checked_sub(self.address)?)?;
        self.offsets.contains(&offset).then_some(offset)
    }
}

impl<'a> View<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let program_headers = Header::parse(bytes).ok()?.program_headers(LE, bytes).ok()?;
        Some(Self { bytes, program_headers })
    }

    /// The unrelocated address at which the byte at `offset` is loaded.
    pub(crate) fn address_of(self, offset: u64) -> Option<u64> {
        self.loaded().find_map(|segment| segment.address_of(offset))
    }

    /// The file's load bias, given that its code from `offset` on is mapped at `address`.
    pub fn bias(self, address: u64, offset: u64) -> Option<u64> {
        let code = self.program_headers.iter().find(|header| {
            let (start, size) = header.file_range(LE);
            header.p_type(LE) == PT_LOAD
                && header.p_flags(LE) & PF_X != 0
                && offset < start.saturating_add(size)
        })?;
        let linked = code.p_vaddr(LE).wrapping_sub(code.p_offset(LE)).wrapping_add(offset);
        Some(address.wrapping_sub(linked))
    }

    /// The file's bytes from an unrelocated `address` to the end of its segment.
    pub(crate) fn bytes_from(self, address: u64) -> Option<&'a [u8]> {
        self.loaded().find_map(|segment| {
            self.bytes.get(segment.offset_of(address)? as usize..segment.offsets.end as usize)
        })
    }

    /// The unrelocated address and the contents of the first segment of type `kind`.
    pub(super) fn segment(self, kind: u32) -> Option<(u64, &'a [u8])> {
        let header = self.program_headers.iter().find(|header| header.p_type(LE) == kind)?;
        Some((header.p_vaddr(LE), header.data(LE, self.bytes).ok()?))
    }

    pub(super) fn sections(self) -> Option<SectionTable<'a, Header>> {
        Header::parse(self.bytes).ok()?.sections(LE, self.bytes).ok()
    }

    pub(super) fn loaded(self) -> impl Iterator<Item = FileSegment> {
        let loadable = self.program_headers.iter().filter(|header| header.p_type(LE) == PT_LOAD);
        loadable.filter_map(move |header| {
            let (start, size) = header.file_range(LE);
            let end = start.checked_add(size).filter(|&end| end <= self.bytes.len() as u64)?;
            Some(FileSegment { address: header.p_vaddr(LE), offsets: start..end })
        })
    }
}
