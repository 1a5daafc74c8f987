//! A file's debug sections, and its links to the files that hold them instead.

use object::elf;
use object::read::elf::{CompressionHeader as _, SectionHeader as _};

use super::{LE, View};

/// The most that one section may hold once it is inflated.
const MAX_SECTION_BYTES: u64 = 1 << 30;

impl<'a> View<'a> {
    pub(crate) fn build_id(self) -> Option<&'a [u8]> {
        let (_, section) = self.sections()?.section_by_name(LE, b".note.gnu.build-id")?;
        let note = section.notes(LE, self.bytes).ok()??.next().ok()??;
        Some(note.desc()).filter(|id| id.len() >= 2)
    }

    /// The name and the CRC-32 of the file that has this one's debug information.
    pub(crate) fn debug_link(self) -> Option<(&'a [u8], u32)> {
        let (name, rest) = split_string(self.section(".gnu_debuglink")?)?;
        Some((name, u32::from_le_bytes(*rest.last_chunk()?)))
    }

    /// The path and the build id of the file to which `dwz` has moved shared debug information.
    pub(crate) fn supplement_link(self) -> Option<(&'a [u8], &'a [u8])> {
        split_string(self.section(".gnu_debugaltlink")?)
    }

    /// A section's bytes as they are in the file.
    pub(crate) fn section(self, name: &str) -> Option<&'a [u8]> {
        self.sections()?.section_by_name(LE, name.as_bytes())?.1.data(LE, self.bytes).ok()
    }

    /// A copy of a section's contents, inflated if need be.
    pub(crate) fn inflated_section(self, name: &str) -> Option<Vec<u8>> {
        let (_, section) = self.sections()?.section_by_name(LE, name.as_bytes())?;
        let Some((header, offset, length)) = section.compression(LE, self.bytes).ok()? else {
            return section.data(LE, self.bytes).ok().map(Vec::from);
        };
        let size = header.ch_size(LE);
        if header.ch_type(LE) != elf::ELFCOMPRESS_ZLIB || size > MAX_SECTION_BYTES {
            return None;
        }
        let packed = self.bytes.get(offset as usize..)?.get(..length as usize)?;
        miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(packed, size as usize).ok()
    }
}

fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, bytes)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}
