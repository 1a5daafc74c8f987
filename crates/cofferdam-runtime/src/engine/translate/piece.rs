//! Adding one translation to code memory, and the bookkeeping that both kinds of cache share.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_translate::{Block, Code, Mark, Surroundings, Translation};
use cofferdam_verify::{Refusal, Rule};
use rustc_hash::FxHashSet;

use super::perf_map;
use super::sys::code::{CODE_BYTES, CodeMemory};
use crate::engine::errors::no_room;
use crate::memory::PAGE;
use crate::report::Module;
use crate::{Error, ErrorKind, Result, elf};

/// Keeps the look-up table from taking more memory than the code may.
const MAX_TABLE_PAGES: usize = CODE_BYTES / PAGE as usize;
const ENTRIES_PER_PAGE: u32 = PAGE as u32 / 8;

/// The size of a record in one of an index's maps, with its share of a map that has just doubled.
pub(super) const RECORD_BYTES: usize = 80;

/// The guest code around an address that is to be translated.
pub(super) struct Original<'a> {
    pub code: Code<'a>,
    /// The file that the code comes from.
    pub module: Option<&'a Module>,
    /// The part that is worth translating along with the address.
    pub extent: Range<u32>,
    /// See [`Surroundings::is_linkable`].
    pub is_linkable: &'a dyn Fn(u32) -> bool,
    /// See [`Surroundings::likely_target`].
    pub likely_target: &'a dyn Fn(u32) -> Option<u32>,
    pub checks_returns: bool,
}

/// What the translator may ask about the cache and the code around an address.
pub(super) struct Known<'a, F> {
    pub original: &'a Original<'a>,
    /// See [`Surroundings::block`].
    pub block: F,
    pub is_untouched: bool,
}

impl<F: Fn(u32) -> Option<Block>> Known<'_, F> {
    /// Adds the translation of `address` to the memory, if there is room.
    ///
    /// An instruction that the verifier does not know must not fail its whole function. The
    /// translation stops short of it, and if the guest does get there, it is a trap like any other.
    pub fn translate(
        &self,
        address: u32,
        memory: &CodeMemory,
    ) -> Result<Option<Translation>, Refusal> {
        let (mut code, mut extent) = (self.original.code, self.original.extent.clone());
        let at = memory.end();
        loop {
            let mut translation =
                cofferdam_translate::translate(code, address, extent.clone(), at, self);
            let (bytes, original_bytes) = (translation.bytes.len(), translation.original_bytes);
            if at as usize + bytes > CODE_BYTES {
                return Ok(None);
            }
            let Err(refusal) = memory.append(&std::mem::take(&mut translation.bytes)) else {
                tracing::trace!(address, bytes, original_bytes, "translated");
                if perf_map::is_wanted() {
                    let start = memory.address(at);
                    perf_map::add(start..start + bytes, address, self.original.module);
                }
                return Ok(Some(translation));
            };
            let mark = mark_at(&translation.marks, refusal.offset);
            let mark = mark.filter(|_| refusal.rule == Rule::Known).ok_or(refusal)?;
            let unknown = mark.recover(refusal.offset, &mut [0; 16], &[0; 16], |_| 0);
            if unknown == address && !code.bytes.is_empty() {
                code.bytes = &[];
            } else if unknown != address && extent.contains(&unknown) {
                extent = address..if unknown > address { unknown } else { extent.end };
            } else {
                return Err(refusal);
            }
        }
    }
}

impl<F: Fn(u32) -> Option<Block>> Surroundings for Known<'_, F> {
    fn block(&self, address: u32) -> Option<Block> {
        (self.block)(address)
    }

    fn is_untouched(&self) -> bool {
        self.is_untouched
    }

    fn is_linkable(&self, address: u32) -> bool {
        (self.original.is_linkable)(address)
    }

    fn likely_target(&self, slot: u32) -> Option<u32> {
        (self.original.likely_target)(slot)
    }

    fn may_change(&self) -> bool {
        self.original.module.is_none()
    }

    fn checks_returns(&self) -> bool {
        self.original.checks_returns
    }
}

/// The pages of a look-up table that have been written.
#[derive(Default)]
pub(super) struct TablePages(FxHashSet<u32>);

impl TablePages {
    /// Counts the page of `address`. Returns `false` if the table may have no more.
    pub fn reserve_for(&mut self, address: u32) -> bool {
        let has_room = self.0.len() < MAX_TABLE_PAGES;
        self.0.extend(has_room.then_some(address / ENTRIES_PER_PAGE));
        has_room
    }

    pub fn bytes(&self) -> u64 {
        self.0.len() as u64 * PAGE
    }
}

/// Empty code memory, whose table can also lead to the code `beneath` it.
pub(super) fn new_memory(beneath: Option<Arc<CodeMemory>>) -> Result<Arc<CodeMemory>> {
    let memory = CodeMemory::new(perf_map::is_wanted(), beneath);
    memory.map(Arc::new).map_err(|cause| no_room("reserve a code cache", cause))
}

pub(super) fn refused(address: u32, refusal: Refusal) -> Error {
    let message = format!(
        "the verifier refused the translation of the code at {address:#x}: {refusal}. \
         It has not run. This is a bug in Cofferdam; please report it"
    );
    Error::new(ErrorKind::Unsupported, message)
}

pub(super) fn mark_at(marks: &[Mark], offset: u32) -> Option<Mark> {
    let after = marks.partition_point(|mark| mark.host <= offset);
    Some(marks[after.checked_sub(1)?])
}

pub(super) fn module_at(modules: &[Module], address: u32) -> Option<&Module> {
    let next = modules.partition_point(|module| module.range.end <= address.into());
    modules.get(next).filter(|module| module.range.start <= address.into())
}

pub(super) fn code_of(module: &Module) -> Code<'_> {
    let bytes = (*module.bytes).as_ref().get(module.file_offset as usize..).unwrap_or_default();
    let length = bytes.len().min((module.range.end - module.range.start) as usize);
    Code { start: module.range.start as u32, bytes: &bytes[..length] }
}

/// The function that holds `address`, by the file's unwind tables, or else the whole mapping.
pub(super) fn function_around(module: &Module, address: u32) -> Range<u32> {
    let offset = module.file_offset + (u64::from(address) - module.range.start);
    let function = elf::function_extent((*module.bytes).as_ref(), offset).unwrap_or(0..u64::MAX);
    let address_of = |offset: u64| {
        let address = module.range.start.saturating_add(offset.saturating_sub(module.file_offset));
        address.min(module.range.end - 1) as u32
    };
    address_of(function.start)..address_of(function.end)
}
