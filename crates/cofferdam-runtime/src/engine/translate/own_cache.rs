//! The translations of one domain's own code, which may change and so can be forgotten.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_translate::{Block, Frame, Link, Mark, TABLE_ENTRY_BYTES, Translation};
use cofferdam_verify::Refusal;
use rustc_hash::{FxHashMap, FxHashSet};

use super::piece::{Known, Original, RECORD_BYTES, TablePages, mark_at, new_memory, refused};
use super::sys::code::CodeMemory;
use crate::Result;
use crate::memory::Ranges;

/// So many forgotten entries take about a megabyte.
const SMALL_WASTE: usize = 1024;

/// Code that may be translated, if the cache does not have it yet.
pub(super) struct Candidate<'a> {
    pub original: Original<'a>,
    /// The code that is forgotten together with the address, and so may be jumped into directly.
    pub unit: Range<u64>,
    /// The cache is full once it takes this much of the host's memory.
    pub room: u64,
}

pub(super) struct OwnCache {
    pub memory: Arc<CodeMemory>,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    blocks: FxHashMap<u32, Block>,
    entries: FxHashMap<u32, Entry>,
    /// The branches to patch once their target is translated.
    waiting: FxHashMap<u32, Vec<Link>>,
    /// The branches that have been patched.
    linked: Vec<Link>,
    /// How many entries have been forgotten, whose code is still there.
    forgotten: usize,
    /// The starts of the extents that have been translated from.
    touched: FxHashSet<u32>,
    marks: Vec<Mark>,
    table_pages: TablePages,
}

/// A block that look-ups can enter.
struct Entry {
    host: u32,
    is_published: bool,
    /// See [`Translation::span`].
    span: Range<u32>,
}

impl OwnCache {
    /// An empty cache, whose table can also lead to the code `beneath` it.
    pub fn new(beneath: &Arc<CodeMemory>) -> Result<Self> {
        Ok(Self { memory: new_memory(Some(beneath.clone()))?, index: Mutex::default() })
    }

    /// Where `address` is entered with the standard frame, or `None` if the cache is full.
    /// With `publish`, look-ups find it from now on. With no `candidate`, nothing is translated.
    pub fn entry(
        &self,
        address: u32,
        publish: bool,
        candidate: Option<&Candidate<'_>>,
    ) -> Result<Option<u32>> {
        self.verified_entry(address, publish, candidate).map_err(|why| refused(address, why))
    }

    /// Has look-ups of `address` find an `entry` of the cache beneath, if the table has room.
    /// Unless it `is_lasting`, that ends when the cache is [withdrawn](Self::withdraw).
    pub fn publish_beneath(&self, address: u32, entry: u32, is_lasting: bool) -> Result<bool> {
        if !self.index.lock().table_pages.reserve_for(address) {
            return Ok(false);
        }
        let published = self.memory.publish_beneath(address, entry - TABLE_ENTRY_BYTES, is_lasting);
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
        candidate: Option<&Candidate<'_>>,
    ) -> Result<Option<u32>, Refusal> {
        let index = &mut *self.index.lock();
        if !index.entries.contains_key(&address)
            && let Some(Candidate { original, unit, room }) = candidate
            && index.footprint(self.memory.end()) < room / self.memory.copies()
        {
            let is_near = |address: u32| unit.contains(&address.into());
            let block = |address| index.blocks.get(&address).copied().filter(|_| is_near(address));
            let is_untouched = !index.touched.contains(&original.extent.start);
            let known = Known { original, block, is_untouched };
            if let Some(translation) = known.translate(address, &self.memory)? {
                index.touched.insert(original.extent.start);
                index.add(address, translation);
            }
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
            index.linked.push(link);
        }
        Ok(Some(*entry))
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

    /// Forgets the translations of these [units](Candidate::unit). The cache must be withdrawn.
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
        2 * u64::from(code_bytes) + tables as u64 + self.table_pages.bytes()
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
