//! Translated code, which any number of threads run while one of them adds to it.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_translate::{
    Block, Code, Frame, Link, Mark, Surroundings, TABLE_ENTRY_BYTES, Translation,
};
use cofferdam_verify::{Refusal, Rule};
use rustc_hash::{FxHashMap, FxHashSet};

use super::perf_map;
use super::sys::code::{CODE_BYTES, CodeMemory};
use crate::engine::errors::no_room;
use crate::memory::{PAGE, Ranges};
use crate::report::Module;
use crate::{Error, ErrorKind, Result};

/// Keeps the look-up table from taking more memory than the code may.
const MAX_TABLE_PAGES: usize = CODE_BYTES / PAGE as usize;
const ENTRIES_PER_PAGE: u32 = PAGE as u32 / 8;

/// The size of a record in one of the index's maps, with its share of a map that has just doubled.
const RECORD_BYTES: usize = 80;

/// So many forgotten entries take about a megabyte.
const SMALL_WASTE: usize = 1024;

/// The guest code around an address that is to be translated.
pub(super) struct Original<'a> {
    pub code: Code<'a>,
    /// The file that the code comes from.
    pub module: Option<&'a Module>,
    /// The part that is worth translating along with the address.
    pub extent: Range<u32>,
    /// The code that is forgotten together with the address, and so may be jumped into directly.
    pub unit: Range<u64>,
    /// See [`Surroundings::is_linkable`].
    pub is_linkable: &'a dyn Fn(u32) -> bool,
    /// See [`Surroundings::likely_target`].
    pub likely_target: &'a dyn Fn(u32) -> Option<u32>,
    pub checks_returns: bool,
    /// The cache is full once it takes this much of the host's memory.
    pub room: u64,
}

pub(super) struct Cache {
    pub memory: Arc<CodeMemory>,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    blocks: FxHashMap<u32, Block>,
    entries: FxHashMap<u32, Entry>,
    /// The branches to patch once their target is translated.
    waiting: FxHashMap<u32, Vec<Link>>,
    /// The branches that have been patched, in a cache that can forget.
    linked: Vec<Link>,
    /// How many entries have been forgotten, whose code is still there.
    forgotten: usize,
    /// The starts of the extents that have been translated from.
    touched: FxHashSet<u32>,
    marks: Vec<Mark>,
    table_pages: TablePages,
}

/// The pages of the table that have been written.
#[derive(Default)]
struct TablePages(FxHashSet<u32>);

impl TablePages {
    /// Counts the page of `address`. Returns `false` if the table may have no more.
    fn reserve_for(&mut self, address: u32) -> bool {
        let has_room = self.0.len() < MAX_TABLE_PAGES;
        self.0.extend(has_room.then_some(address / ENTRIES_PER_PAGE));
        has_room
    }
}

/// A block that look-ups can enter.
struct Entry {
    host: u32,
    is_published: bool,
    /// See [`Translation::span`].
    span: Range<u32>,
}

impl Cache {
    /// An empty cache, whose table can also lead to the code of one `beneath` it.
    pub fn new(beneath: Option<&Self>) -> Result<Self> {
        let beneath = beneath.map(|cache| cache.memory.clone());
        let memory = CodeMemory::new(perf_map::is_wanted(), beneath);
        let memory = memory.map_err(|cause| no_room("reserve a code cache", cause))?;
        Ok(Self { memory: Arc::new(memory), index: Mutex::default() })
    }

    /// Where `address` is entered with the standard frame, or `None` if the cache is full.
    /// With `publish`, look-ups find it from now on. With no `original`, nothing is translated.
    pub fn entry(
        &self,
        address: u32,
        publish: bool,
        original: Option<&Original<'_>>,
    ) -> Result<Option<u32>> {
        self.verified_entry(address, publish, original).map_err(|why| refused(address, why))
    }

    /// Has look-ups of `address` find an `entry` of the cache beneath, if the table has room.
    pub fn publish_beneath(&self, address: u32, entry: u32) -> Result<bool> {
        if !self.index.lock().table_pages.reserve_for(address) {
            return Ok(false);
        }
        let published = self.memory.publish_beneath(address, entry - TABLE_ENTRY_BYTES);
        published.map(|()| true).map_err(|why| refused(address, why))
    }

    /// The guest addresses that the entry for `address` was translated from.
    pub fn span(&self, address: u32) -> Range<u64> {
        let span = &self.index.lock().entries[&address].span;
        span.start.into()..span.end.into()
    }

    fn verified_entry(
        &self,
        address: u32,
        publish: bool,
        original: Option<&Original<'_>>,
    ) -> Result<Option<u32>, Refusal> {
        let index = &mut *self.index.lock();
        if !index.entries.contains_key(&address)
            && let Some(original) = original
            && index.footprint(self.memory.end()) < original.room
            && let Some(translation) = self.translate(address, &Known { index, original })?
        {
            let (bytes, original_bytes) = (translation.bytes.len(), translation.original_bytes);
            tracing::trace!(address, bytes, original_bytes, "translated");
            if perf_map::is_wanted() {
                let end = self.memory.address(self.memory.end());
                perf_map::add(end - bytes..end, address, original.module);
            }
            index.touched.insert(original.extent.start);
            index.add(address, translation);
        }
        let Some(Entry { host: entry, is_published, .. }) = index.entries.get_mut(&address) else {
            return Ok(None);
        };
        self.memory.check_entry(*entry)?;
        if publish && !*is_published {
            if !index.table_pages.reserve_for(address) {
                return Ok(None);
            }
            self.memory.publish(address, *entry - TABLE_ENTRY_BYTES)?;
            *is_published = true;
        }
        for link in index.waiting.remove(&address).unwrap_or_default() {
            self.memory.patch(link.site, *entry)?;
            index.linked.extend(self.memory.beneath().and(Some(link)));
        }
        Ok(Some(*entry))
    }

    /// Adds the translation of `address` to the memory, if there is room.
    ///
    /// An instruction that the verifier does not know must not fail its whole function. The
    /// translation stops short of it, and if the guest does get there, it is a trap like any other.
    fn translate(&self, address: u32, known: &Known<'_>) -> Result<Option<Translation>, Refusal> {
        let (mut code, mut extent) = (known.original.code, known.original.extent.clone());
        let at = self.memory.end();
        loop {
            let translation =
                cofferdam_translate::translate(code, address, extent.clone(), at, known);
            if at as usize + translation.bytes.len() > CODE_BYTES {
                return Ok(None);
            }
            let Err(refusal) = self.memory.append(&translation.bytes) else {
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

    /// The mark that covers a host address, and that address as an offset.
    pub fn mark(&self, address: usize) -> Option<(Mark, u32)> {
        let offset = self.memory.offset_of(address)?;
        Some((mark_at(&self.index.lock().marks, offset)?, offset))
    }

    /// Keeps the code, but has look-ups find none of it until it is published again.
    pub fn withdraw(&mut self) {
        let entries = &mut self.index.lock().entries;
        for address in self.memory.withdraw() {
            entries.entry(address).and_modify(|entry| entry.is_published = false);
        }
    }

    /// Forgets the translations of these [units](Original::unit). The cache must be withdrawn.
    pub fn forget(&mut self, units: &Ranges) -> Result<()> {
        if units.is_empty() {
            return Ok(());
        }
        let Index { blocks, entries, waiting, linked, forgotten, .. } = &mut *self.index.lock();
        let is_gone = |address: u32| units.overlaps(&(address.into()..u64::from(address) + 1));
        blocks.retain(|&address, _| !is_gone(address));
        *forgotten += entries.extract_if(|&address, _| is_gone(address)).count();
        for link in linked.extract_if(.., |link| is_gone(link.target)) {
            self.memory.patch(link.site, link.stub).map_err(|why| refused(link.target, why))?;
            waiting.entry(link.target).or_default().push(link);
        }
        Ok(())
    }

    pub fn is_mostly_forgotten(&self) -> bool {
        let index = self.index.lock();
        index.forgotten > index.entries.len() + SMALL_WASTE
    }

    /// Forgets all code. The exclusive borrow shows that nothing is running it.
    pub fn clear(&mut self) {
        let index = &mut *self.index.lock();
        // The table's pages are still there.
        *index = Index { table_pages: std::mem::take(&mut index.table_pages), ..Index::default() };
        self.memory.clear();
    }
}

impl Index {
    /// Estimates the bytes that a cache with this much code takes, just after its maps have grown.
    fn footprint(&self, code_bytes: u32) -> u64 {
        let records =
            self.blocks.len() + self.entries.len() + self.waiting.len() + self.linked.len();
        let tables = 2 * size_of_val(&*self.marks) + RECORD_BYTES * records;
        2 * u64::from(code_bytes) + tables as u64 + self.table_pages.0.len() as u64 * PAGE
    }

    fn add(&mut self, address: u32, translation: Translation) {
        self.marks.extend(translation.marks);
        self.blocks.extend(translation.blocks);
        let (host, span) = (translation.entry, translation.span);
        self.entries.insert(address, Entry { host, is_published: false, span });
        for link in translation.links {
            self.waiting.entry(link.target).or_default().push(link);
        }
        debug_assert_eq!(self.blocks[&address].frame, Frame::STANDARD);
    }
}

fn refused(address: u32, refusal: Refusal) -> Error {
    let message = format!(
        "the verifier refused the translation of the code at {address:#x}: {refusal}. \
         It has not run. This is a bug in Cofferdam; please report it"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn mark_at(marks: &[Mark], offset: u32) -> Option<Mark> {
    let after = marks.partition_point(|mark| mark.host <= offset);
    Some(marks[after.checked_sub(1)?])
}

/// What the translator may ask about the cache and the code around an address.
struct Known<'a> {
    index: &'a Index,
    original: &'a Original<'a>,
}

impl Surroundings for Known<'_> {
    fn block(&self, address: u32) -> Option<Block> {
        let is_near = self.original.unit.contains(&address.into());
        self.index.blocks.get(&address).copied().filter(|_| is_near)
    }

    fn is_untouched(&self) -> bool {
        !self.index.touched.contains(&self.original.extent.start)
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
