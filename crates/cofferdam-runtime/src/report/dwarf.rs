//! The source lines and inlined calls at an address, from DWARF.
//!
//! The sections are untrusted, so nothing here recurses, as `addr2line` does for inlined calls,
//! each table has a limit, and each search has a deadline. What makes no sense reads as missing.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::fork::Mutex;
use gimli::{AttributeValue, DebugInfoOffset, DwarfSections, EndianSlice, LittleEndian};
use gimli::{LineInstruction, LineRow, SectionId, UnitOffset, constants};
use rustc_hash::{FxHashMap, FxHashSet};

use super::demangle::demangle;
use super::dwarf_tables::{self as tables, Dwarf, Unit};
use crate::elf::View;

/// For indexing a file, or for one backtrace. Only a file that was made to be slow comes near it.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(20);
const MAX_RANGES: usize = 4 << 20;
const MAX_INLINED: usize = 32;
/// How many references are followed to a function's name.
const MAX_REFERENCES: usize = 8;
const MAX_PATH_BYTES: usize = 1024;
const MAX_REMEMBERED: usize = 512;

/// A function that is in progress at an address, and how far it has got.
#[derive(Clone, Default)]
pub(super) struct Scope {
    pub function: Option<String>,
    /// The start of the run of the function's code that holds the address.
    pub start: u64,
    pub source: Option<(PathBuf, u32)>,
}

pub(super) struct DebugInfo {
    sections: DwarfSections<Vec<u8>>,
    supplement: Option<DwarfSections<Vec<u8>>>,
    units: Vec<(Range<u64>, DebugInfoOffset)>,
    /// A service tends to crash in the same few places.
    remembered: Mutex<FxHashMap<u64, Arc<[Scope]>>>,
}

impl DebugInfo {
    pub fn new(file: View<'_>, supplement: Option<View<'_>>) -> Self {
        let (sections, supplement) = (sections_of(file), supplement.map(sections_of));
        let mut info = Self { sections, supplement, units: vec![], remembered: Mutex::default() };
        let deadline = Instant::now() + TIME_LIMIT;
        info.units = or_nothing(|| Search { dwarf: &info.dwarf(), deadline }.index());
        info
    }

    /// The functions at an unrelocated address, innermost first. All but the last are inlined.
    pub fn scopes_at(&self, address: u64, deadline: Instant) -> Arc<[Scope]> {
        if let Some(scopes) = self.remembered.lock().get(&address) {
            return scopes.clone();
        }
        let dwarf = self.dwarf();
        let search = Search { dwarf: &dwarf, deadline };
        let units = self.units.iter().filter(|(range, _)| range.contains(&address));
        let mut units = units.take_while(|_| search.has_time());
        let found = or_nothing(|| units.find_map(|&(_, offset)| search.scopes(offset, address)));
        // A search that was cut short could put a line in the wrong function.
        if !search.has_time() {
            return Arc::default();
        }
        let scopes: Arc<[Scope]> = found.unwrap_or_default().into();
        let mut remembered = self.remembered.lock();
        if remembered.len() == MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(address, scopes.clone());
        scopes
    }

    fn dwarf(&self) -> Dwarf<'_> {
        let mut dwarf = borrow(&self.sections);
        dwarf.sup = self.supplement.as_ref().map(borrow).map(Arc::new);
        dwarf
    }
}

/// gimli adds and multiplies numbers from the file unchecked, which panics in a build with overflow checks.
fn or_nothing<T: Default>(search: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(search)).unwrap_or_default()
}

fn borrow(sections: &DwarfSections<Vec<u8>>) -> Dwarf<'_> {
    sections.borrow(|bytes| EndianSlice::new(bytes, LittleEndian))
}

fn sections_of(file: View<'_>) -> DwarfSections<Vec<u8>> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
    let mut budget = file.inflation_budget();
    let Ok(sections) = DwarfSections::load(|id| {
        let is_needed =
            !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes);
        let contents = is_needed.then(|| file.inflated_section(id.name(), &mut budget)).flatten();
        Ok::<_, std::convert::Infallible>(contents.unwrap_or_default())
    });
    sections
}

struct Search<'a> {
    dwarf: &'a Dwarf<'a>,
    deadline: Instant,
}

impl<'a> Search<'a> {
    fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// The addresses of each unit. `.debug_aranges` is quick to read, but may leave units out.
    fn index(&self) -> Vec<(Range<u64>, DebugInfoOffset)> {
        let (mut index, mut listed) = (Vec::new(), FxHashSet::default());
        let mut headers = self.dwarf.debug_aranges.headers();
        while let (Ok(Some(header)), true) = (headers.next(), self.has_time()) {
            let Some(mut entries) = tables::address_ranges(self.dwarf, &header) else { continue };
            let (ranges, offset) = (code_ranges(|| entries.next()), header.debug_info_offset());
            index.extend(ranges.take(MAX_RANGES - index.len()).map(|range| (range, offset)));
            listed.insert(offset);
        }
        let mut headers = self.dwarf.units();
        while let (Ok(Some(header)), true) = (headers.next(), self.has_time()) {
            if let Some(offset) = header.offset().as_debug_info_offset()
                && !listed.contains(&offset)
                && let Some(unit) = tables::unit(self.dwarf, header)
                && let Ok(mut entries) = self.dwarf.unit_ranges(&unit)
            {
                let ranges = code_ranges(|| entries.next().ok()?);
                index.extend(ranges.take(MAX_RANGES - index.len()).map(|range| (range, offset)));
            }
        }
        index
    }

    fn scopes(&self, unit: DebugInfoOffset, address: u64) -> Option<Vec<Scope>> {
        let unit = tables::unit(self.dwarf, self.dwarf.debug_info.header_from_offset(unit).ok()?)?;
        let mut scopes = self.functions(&unit, address).unwrap_or_default();
        let source = self.line(&unit, address);
        match scopes.last_mut() {
            Some(innermost) => innermost.source = source,
            // Assembly has lines, and no functions.
            None => scopes.push(Scope { source: Some(source?), ..Scope::default() }),
        }
        scopes.reverse();
        Some(scopes)
    }

    /// The function at `address`, and then each that is inlined into the one before.
    fn functions(&self, unit: &Unit<'a>, address: u64) -> Option<Vec<Scope>> {
        let (mut entries, mut depth, mut found_at) = (unit.entries(), 0, isize::MIN);
        let mut scopes = Vec::<Scope>::new();
        while let Some((step, entry)) = entries.next_dfs().ok()? {
            depth += step;
            if depth <= found_at || scopes.len() > MAX_INLINED || !self.has_time() {
                break;
            }
            let is_inlined = entry.tag() == constants::DW_TAG_inlined_subroutine;
            if !is_inlined && entry.tag() != constants::DW_TAG_subprogram {
                continue;
            }
            let Ok(mut ranges) = self.dwarf.die_ranges(unit, entry) else { continue };
            let Some(range) = code_ranges(|| ranges.next().ok()?).find(|it| it.contains(&address))
            else {
                continue;
            };
            let value = |name| entry.attr_value(name).ok().flatten();
            match (scopes.last_mut(), value(constants::DW_AT_call_file)) {
                _ if !is_inlined => scopes.clear(),
                (Some(caller), Some(AttributeValue::FileIndex(file))) => {
                    let line = value(constants::DW_AT_call_line).and_then(|it| it.udata_value());
                    caller.source = line.and_then(|line| self.source(unit, file, line));
                }
                _ => {}
            }
            let function = self.name(unit, entry.offset());
            scopes.push(Scope { function, start: range.start, source: None });
            found_at = depth;
        }
        Some(scopes)
    }

    /// A function's name, which may be on the entry that it is an instance or a definition of.
    fn name(&self, unit: &Unit<'a>, mut offset: UnitOffset) -> Option<String> {
        let (mut dwarf, mut other_unit) = (self.dwarf, None);
        for _ in 0..MAX_REFERENCES {
            let unit = other_unit.as_ref().unwrap_or(unit);
            let entry = unit.entry(offset).ok()?;
            let first = |names: &[_]| names.iter().find_map(|&name| entry.attr_value(name).ok()?);
            let linkage_names = [constants::DW_AT_linkage_name, constants::DW_AT_MIPS_linkage_name];
            if let Some(name) = first(&linkage_names).or_else(|| first(&[constants::DW_AT_name])) {
                return Some(demangle(dwarf.attr_string(unit, name).ok()?.slice()));
            }
            let target;
            (dwarf, target) =
                match first(&[constants::DW_AT_abstract_origin, constants::DW_AT_specification])? {
                    AttributeValue::UnitRef(next) => {
                        offset = next;
                        continue;
                    }
                    AttributeValue::DebugInfoRef(target) => (dwarf, target),
                    AttributeValue::DebugInfoRefSup(target) => (dwarf.sup()?, target),
                    _ => return None,
                };
            let mut headers = dwarf.units();
            let header;
            (offset, header) = std::iter::from_fn(|| headers.next().ok()?)
                .find_map(|header| Some((target.to_unit_offset(&header)?, header)))?;
            other_unit = Some(tables::unit(dwarf, header).filter(|_| self.has_time())?);
        }
        None
    }

    fn line(&self, unit: &Unit<'a>, address: u64) -> Option<(PathBuf, u32)> {
        let (header, mut program) =
            unit.line_program.as_ref().map(|it| (it.header(), it.clone()))?;
        let (mut instructions, mut row) = (header.instructions(), LineRow::new(header));
        let mut sequence = None;
        loop {
            let instruction = instructions.next_instruction(header).ok()??;
            // No compiler defines files here, and gimli would keep any number of them.
            if matches!(instruction, LineInstruction::DefineFile(_))
                || !row.execute(instruction, &mut program).ok()?
            {
                continue;
            }
            let (start, previous) = sequence.unwrap_or((row.address(), row));
            if start != 0 && (previous.address()..row.address()).contains(&address) {
                return self.source(unit, previous.file_index(), previous.line()?.get());
            }
            sequence = (!row.end_sequence()).then_some((start, row));
            row.reset(header);
        }
    }

    fn source(&self, unit: &Unit<'a>, file: u64, line: u64) -> Option<(PathBuf, u32)> {
        let header = unit.line_program.as_ref()?.header();
        let (file, text) = (header.file(file)?, |value| self.dwarf.attr_string(unit, value).ok());
        // Directory 0 is the one of the compilation.
        let directory = file.directory(header).filter(|_| file.directory_index() != 0);
        let parts = [unit.comp_dir, directory.and_then(text), Some(text(file.path_name())?)];
        let parts = parts.into_iter().flatten().map(|part| part.slice());
        let path: PathBuf = parts
            .map(|part| Path::new(OsStr::from_bytes(&part[..part.len().min(MAX_PATH_BYTES)])))
            .collect();
        Some((path.components().collect(), line.try_into().ok().filter(|&line| line != 0)?))
    }
}

/// The ranges that `next` gives, less those of functions that the linker has dropped, which are at 0.
fn code_ranges(next: impl FnMut() -> Option<gimli::Range>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(next).filter(|it| it.begin != 0).map(|it| it.begin..it.end)
}
