//! Finding functions in the unwinder's tables, which stripping leaves in place.

use std::ops::Range;

use gimli::constants::{DW_EH_PE_datarel, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_udata4};
use gimli::{BaseAddresses, EhFrame, EhFrameOffset, FrameDescriptionEntry, UnwindSection};
use object::read::elf::SectionHeader as _;
use object::{I32, U32, elf, pod};

use super::LE;
use super::view::View;

/// The largest common entry (CIE) that is accepted. Without an index, a search parses it again for
/// each function that shares it, so a huge one takes quadratic time. Real ones have dozens of
/// bytes.
const MAX_COMMON_ENTRY_SIZE: usize = 1024;

/// The file offsets from the start of the function that holds `file_offset` to the start of the
/// next one, or the end of the segment.
///
/// The range contains `file_offset` and lies within `bytes`. Otherwise it is an untrusted hint.
pub(crate) fn function_extent(bytes: &[u8], file_offset: u64) -> Option<Range<u64>> {
    let file = View::new(bytes)?;
    let segment = file.loaded().find(|segment| segment.offsets.contains(&file_offset))?;
    let index = Index::new(file)?;
    let (row, next) = index.find(segment.address_of(file_offset)?)?;

    let offset_of = |[function, _]: Row| segment.offset_of(index.resolve(function));
    let extent = offset_of(row)?..next.and_then(offset_of).unwrap_or(segment.offsets.end);
    // An index that is not sorted can give any answer.
    extent.contains(&file_offset).then_some(extent)
}

/// The file offsets at which the index says that functions start. They too are only hints.
pub(crate) fn function_starts(bytes: &[u8]) -> Option<Vec<u64>> {
    let file = View::new(bytes)?;
    let (index, segments) = (Index::new(file)?, file.loaded().take(16).collect::<Vec<_>>());
    let offset_of = |&[function, _]: &Row| {
        segments.iter().find_map(|segment| segment.offset_of(index.resolve(function)))
    };
    Some(index.rows.iter().filter_map(offset_of).collect())
}

type Reader<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

/// The rules for unwinding one function, and what gimli needs in order to read them.
pub(crate) struct UnwindEntry<'a> {
    pub(crate) section: EhFrame<Reader<'a>>,
    pub(crate) bases: BaseAddresses,
    pub(crate) function: FrameDescriptionEntry<Reader<'a>>,
}

impl<'a> UnwindEntry<'a> {
    /// The entry that covers an unrelocated `address`.
    pub(crate) fn find(file: View<'a>, address: u64) -> Option<Self> {
        let index = Index::new(file);
        let start = match &index {
            Some(index) => index.eh_frame,
            // Static programs often have no index.
            None => file.sections()?.section_by_name(LE, b".eh_frame")?.1.sh_addr(LE),
        };
        let mut section = EhFrame::new(file.bytes_from(start)?, gimli::LittleEndian);
        section.set_address_size(8);
        section.set_vendor(crate::arch::unwind::VENDOR);
        let bases = BaseAddresses::default().set_eh_frame(start);

        let common = |section: &EhFrame<_>, bases: &_, offset| {
            let entry = section.cie_from_offset(bases, offset)?;
            let small = entry.entry_len() <= MAX_COMMON_ENTRY_SIZE;
            small.then_some(entry).ok_or(gimli::Error::BadLength)
        };
        let function = match index {
            Some(index) => {
                let ([_, entry], _) = index.find(address)?;
                let offset = index.resolve(entry).checked_sub(start)?;
                section.fde_from_offset(&bases, EhFrameOffset(offset as usize), common)
            }
            None => section.fde_for_address(&bases, address, common),
        };
        let function = function.ok().filter(|function| function.contains(address))?;
        Some(Self { section, bases, function })
    }
}

/// The sorted table in `PT_GNU_EH_FRAME`. gimli reads it too, but cannot give the next row.
struct Index<'a> {
    address: u64,
    eh_frame: u64,
    rows: &'a [Row],
}

/// The addresses of a function and of its unwinding rules, relative to the index.
type Row = [I32<LE>; 2];

impl<'a> Index<'a> {
    /// The version, then the encodings of the pointer to `.eh_frame`, the count and the rows.
    /// Every linker writes these.
    const FORMAT: [u8; 4] = [
        1,
        DW_EH_PE_pcrel.0 | DW_EH_PE_sdata4.0,
        DW_EH_PE_udata4.0,
        DW_EH_PE_datarel.0 | DW_EH_PE_sdata4.0,
    ];

    fn new(file: View<'a>) -> Option<Self> {
        let (address, bytes) = file.segment(elf::PT_GNU_EH_FRAME)?;
        let (pointer, rest) =
            pod::from_bytes::<I32<LE>>(bytes.strip_prefix(&Self::FORMAT)?).ok()?;
        let (count, rest) = pod::from_bytes::<U32<LE>>(rest).ok()?;
        let (rows, _) = pod::slice_from_bytes(rest, count.get(LE) as usize).ok()?;
        let pointer_address = address.wrapping_add(Self::FORMAT.len() as u64);
        let eh_frame = pointer_address.wrapping_add_signed(pointer.get(LE).into());
        Some(Self { address, eh_frame, rows })
    }

    fn resolve(&self, relative: I32<LE>) -> u64 {
        self.address.wrapping_add_signed(relative.get(LE).into())
    }

    /// The row of the last function that starts at or before `address`, and the row after it.
    fn find(&self, address: u64) -> Option<(Row, Option<Row>)> {
        let count = self.rows.partition_point(|&[function, _]| self.resolve(function) <= address);
        let (before, after) = self.rows.split_at(count);
        Some((*before.last()?, after.first().copied()))
    }
}
