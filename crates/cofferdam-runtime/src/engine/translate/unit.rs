//! The translations of one mapping of a file: a pack that was brought in whole, and pieces that
//! were translated since. Branches between units are only ever links, so each can be packed alone.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_translate::{Block, Link, Pack, Packer, Translation};
use cofferdam_verify::Refusal;
use rustc_hash::{FxHashMap, FxHashSet};

use super::piece::{Known, Original, RECORD_BYTES, module_at};
use super::store::{Key, name_of};
use super::sys::code::{CODE_BYTES, CodeMemory};
use crate::report::Module;

/// Translating costs about this many times as much as packing, byte for byte, over a few runs.
const WORTH_PACKING: usize = 64;

/// A process's first translation builds the decoder's tables, which takes as long as this many bytes.
const FIRST_TRANSLATION_BYTES: usize = 16 << 10;

pub(super) struct Unit {
    pub module: Module,
    /// The fixed modules that were there when the unit was made, or `None` if it is late. Guesses
    /// lead only to these, so that a later run has them all when it loads the pack.
    pub neighbours: Option<Arc<[Module]>>,
    pub key: Option<Key>,
    pub pack: Option<Pack>,
    /// Each with the offset of its end.
    pub pieces: Vec<(Translation, u32)>,
    entries: FxHashMap<u32, u32>,
    blocks: FxHashMap<u32, Block>,
    /// The starts of the extents that pieces have been translated from.
    touched: FxHashSet<u32>,
    /// The sites of the pieces' branches to untranslated code of this unit, by target.
    waiting: FxHashMap<u32, Vec<u32>>,
    code_bytes: usize,
    unsaved_bytes: usize,
}

/// What an addition to a unit leaves for its cache to do.
pub(super) struct Added {
    /// The branches to other units.
    pub outward: Vec<Link>,
    /// An estimate of the host's memory that the addition takes.
    pub footprint: u64,
}

impl Unit {
    pub fn new(module: Module, neighbours: Option<Arc<[Module]>>, key: Option<Key>) -> Self {
        Self {
            module,
            neighbours,
            key,
            pack: None,
            pieces: Vec::new(),
            entries: FxHashMap::default(),
            blocks: FxHashMap::default(),
            touched: FxHashSet::default(),
            waiting: FxHashMap::default(),
            code_bytes: 0,
            unsaved_bytes: 0,
        }
    }

    pub fn entry(&self, address: u32) -> Option<u32> {
        self.entries.get(&address).copied().or_else(|| self.pack.as_ref()?.entry(address))
    }

    pub fn block(&self, address: u32) -> Option<Block> {
        self.blocks.get(&address).copied().or_else(|| self.pack.as_ref()?.block(address))
    }

    /// The untranslated addresses of this unit that its branches lead to.
    pub fn awaited(&self) -> impl Iterator<Item = u32> {
        let from_pack = self.pack.iter().flat_map(Pack::awaited);
        self.waiting.keys().copied().chain(from_pack.filter(|it| !self.entries.contains_key(it)))
    }

    /// Starts an empty unit with a pack, if that suits this place and the verifier passes it.
    pub fn import(&mut self, mut pack: Pack, memory: &CodeMemory) -> Option<Added> {
        let host = memory.end().next_multiple_of(Pack::ALIGNMENT);
        let find = |name| {
            let found = self.neighbours.as_ref()?.iter().find(|it| name_of(it) == name)?;
            Some(found.range.start as u32)
        };
        let (code, outward) = pack.place(self.module.range.start as u32, host, find)?;
        if host as usize + code.len() > CODE_BYTES / 2 {
            return None;
        }
        const RET: u8 = 0xc3;
        if let padding @ 1.. = (host - memory.end()) as usize {
            memory.append(&[RET; Pack::ALIGNMENT as usize][..padding]).ok()?;
        }
        memory.append(code).ok()?;
        self.code_bytes = code.len();
        pack.drop_code();
        let footprint = footprint_of(&pack);
        self.pack = Some(pack);
        Some(Added { outward, footprint })
    }

    /// Translates `address`, and sends the unit's own waiting branches there.
    pub fn translate(
        &mut self,
        address: u32,
        original: &Original<'_>,
        memory: &CodeMemory,
    ) -> Result<Option<Added>, Refusal> {
        let (extent, start) = (&original.extent, memory.end());
        let is_untouched = !self.touched.contains(&extent.start)
            && self.pack.as_ref().is_none_or(|pack| !pack.touches(extent));
        let known = Known { original, block: |address| self.block(address), is_untouched };
        let Some(translation) = known.translate(address, memory)? else { return Ok(None) };
        self.touched.insert(extent.start);
        self.entries.insert(address, translation.entry);
        self.blocks.extend(translation.blocks.iter().copied());
        let (mut outward, addresses) = (Vec::new(), self.addresses());
        for &link in &translation.links {
            match addresses.contains(&link.target) {
                true => self.waiting.entry(link.target).or_default().push(link.site),
                false => outward.push(link),
            }
        }
        let from_pack = self.pack.iter().flat_map(|pack| pack.sites_waiting_for(address));
        for site in from_pack.chain(self.waiting.remove(&address).unwrap_or_default()) {
            memory.patch(site, translation.entry)?;
        }

        let end = memory.end();
        let (bytes, records) =
            (end - start, 4 + translation.blocks.len() + translation.links.len());
        let footprint =
            3 * bytes as usize + size_of_val(&*translation.marks) + RECORD_BYTES * records;
        self.code_bytes += bytes as usize;
        self.unsaved_bytes += bytes as usize;
        self.pieces.push((translation, end));
        Ok(Some(Added { outward, footprint: footprint as u64 }))
    }

    /// True if enough has been translated to make storing the unit again worth its cost.
    pub fn is_worth_saving(&self) -> bool {
        self.key.is_some()
            && self.code_bytes < CODE_BYTES / 2
            && self.unsaved_bytes > 0
            && self.unsaved_bytes + FIRST_TRANSLATION_BYTES > self.code_bytes / WORTH_PACKING
    }

    pub fn note_saved(&mut self) {
        self.unsaved_bytes = 0;
    }

    /// All of the unit's translations, as the words of a [`Pack`].
    pub fn export(&self, memory: &CodeMemory, published: &FxHashSet<u32>) -> Option<Vec<u32>> {
        let read = |offset, into: &mut [u8]| memory.read(offset, into);
        let mut packer = Packer::new(self.addresses(), &read);
        self.pack.iter().for_each(|pack| packer.start_with(pack));
        self.pieces.iter().try_for_each(|(piece, end)| packer.add(piece, *end))?;
        let neighbours = self.neighbours.as_deref().unwrap_or_default();
        let names: FxHashMap<_, _> =
            neighbours.iter().map(|it| (it.range.start, name_of(it))).collect();
        let locate = |address| {
            let start = module_at(neighbours, address)?.range.start;
            Some((names[&start], address - start as u32))
        };
        packer.finish(|address| self.neighbours.is_some() && published.contains(&address), locate)
    }

    fn addresses(&self) -> Range<u32> {
        self.module.range.start as u32..self.module.range.end as u32
    }
}

/// The host's memory that a pack takes, with the verifier's record of its code.
pub(super) fn footprint_of(pack: &Pack) -> u64 {
    (2 * pack.code().len() + pack.table_bytes()) as u64
}
