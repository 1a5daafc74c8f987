//! Reading the tables of DWARF for which gimli would use any amount of memory or stack.

use std::sync::Arc;

use gimli::{ArangeHeader, AttributeValue, DebugAbbrev, DebugAbbrevOffset, DebugLineOffset};
use gimli::{EndianSlice, Format, LittleEndian, Reader as _, Section as _, UnitHeader};

type Reader<'a> = EndianSlice<'a, LittleEndian>;
pub(super) type Dwarf<'a> = gimli::Dwarf<Reader<'a>>;
pub(super) type Unit<'a> = gimli::Unit<Reader<'a>>;

/// For a unit's abbreviations, and for its list of files. Parsed, they take up to 100 times as much.
const MAX_TABLE_BYTES: usize = 2 << 20;

/// Like `Dwarf::unit`, but `None` if a table is over the limit.
pub(super) fn unit<'a>(dwarf: &Dwarf<'a>, header: UnitHeader<Reader<'a>>) -> Option<Unit<'a>> {
    let table = dwarf.debug_abbrev.reader().slice().get(header.debug_abbrev_offset().0..)?;
    let table = DebugAbbrev::new(&table[..table.len().min(MAX_TABLE_BYTES)], LittleEndian);
    let abbreviations = table.abbreviations(DebugAbbrevOffset(0)).ok()?;
    let mut entries = header.entries(&abbreviations);
    let mut attributes = entries.next_dfs().ok()??.1.attrs();
    while let Some(attribute) = attributes.next().ok()? {
        if let AttributeValue::DebugLineRef(offset) = attribute.value()
            && line_header_bytes(dwarf, offset).ok()? > MAX_TABLE_BYTES
        {
            return None;
        }
    }
    Unit::new_with_abbreviations(dwarf, header, Arc::new(abbreviations)).ok()
}

fn line_header_bytes(dwarf: &Dwarf<'_>, offset: DebugLineOffset) -> gimli::Result<usize> {
    let mut input = *dwarf.debug_line.reader();
    input.skip(offset.0)?;
    let (_, format) = input.read_initial_length()?;
    // Version 5 added the sizes of an address and of a segment selector.
    if input.read_u16()? >= 5 {
        input.skip(2)?;
    }
    input.read_length(format)
}

/// One unit's entries in `.debug_aranges`, if they have the usual layout. gimli's own iterator
/// recurses at each empty entry, so a run of zeros would overflow the host's stack.
pub(super) fn address_ranges<'a>(
    dwarf: &Dwarf<'a>,
    header: &ArangeHeader<Reader<'a>>,
) -> Option<impl Iterator<Item = gimli::Range> + use<'a>> {
    const LENGTH_BYTES: usize = 4;
    const ENTRY_BYTES: usize = 16;
    if (header.encoding().format, header.encoding().address_size) != (Format::Dwarf32, 8) {
        return None;
    }
    let table = dwarf.debug_aranges.reader().slice().get(header.offset().0..)?;
    // The header is padded to the size of an entry.
    let entries = table.get(ENTRY_BYTES..LENGTH_BYTES + header.length())?.chunks_exact(ENTRY_BYTES);
    Some(entries.map(bytemuck::pod_read_unaligned).filter_map(|[begin, length]: [u64; 2]| {
        Some(gimli::Range { begin, end: begin.checked_add(length)? })
    }))
}
