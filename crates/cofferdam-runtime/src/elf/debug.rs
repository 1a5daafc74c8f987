//! A file's debug sections, and its links to the files that hold them instead.

use object::elf;
use object::read::elf::{CompressionHeader as _, SectionHeader as _};

use super::{LE, View};

/// The most that a file's sections may hold together once they are inflated.
const MAX_INFLATED_BYTES: usize = 1 << 30;
/// Real debug files inflate to a few times their size, and a bomb to a thousand times.
const MAX_INFLATION: usize = 32;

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

    /// How many bytes [`inflated_section`](Self::inflated_section) may take for this file in all.
    pub(crate) fn inflation_budget(self) -> usize {
        self.bytes.len().saturating_mul(MAX_INFLATION).min(MAX_INFLATED_BYTES)
    }

    /// A copy of a section's contents, inflated if need be. Takes its size from `budget`.
    pub(crate) fn inflated_section(self, name: &str, budget: &mut usize) -> Option<Vec<u8>> {
        let (_, section) = self.sections()?.section_by_name(LE, name.as_bytes())?;
        let Some((header, offset, length)) = section.compression(LE, self.bytes).ok()? else {
            let contents = section.data(LE, self.bytes).ok()?;
            *budget = budget.checked_sub(contents.len())?;
            return Some(contents.into());
        };
        if header.ch_type(LE) != elf::ELFCOMPRESS_ZLIB {
            return None;
        }
        let size = header.ch_size(LE) as usize;
        *budget = budget.checked_sub(size)?;
        let packed = self.bytes.get(offset as usize..)?.get(..length as usize)?;
        miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(packed, size).ok()
    }
}

fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, bytes)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}
