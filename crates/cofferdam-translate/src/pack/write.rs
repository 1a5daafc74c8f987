//! Gathers a mapping's translations from all over a cache, and links them to each other.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::marks::{self, State};
use super::{HEADER_WORDS, LAST_ADDRESS, Origin, Pack, SECTIONS, Section, word_at};
use crate::assembler::pad;
use crate::relocation::Relocation;
use crate::{TABLE_ENTRY_BYTES, Translation};

/// Makes a [`Pack`]. Each field holds the rows of the `Section` of its name.
pub struct Packer<'a> {
    mapping: Range<u32>,
    origin: Origin,
    /// Copies the code at an offset in the cache.
    read: &'a dyn Fn(u32, &mut [u8]),
    /// For each stretch of the code, its offset in the cache and its offset here. Both ascend.
    moves: Vec<[u32; 2]>,
    entries: Vec<[u32; 3]>,
    blocks: Vec<[u32; 3]>,
    links: Vec<[u32; 2]>,
    outward_links: Vec<[u32; 2]>,
    addresses: Vec<u32>,
    negated_addresses: Vec<u32>,
    /// Only the sites, so far.
    guesses: Vec<u32>,
    states: States,
    marks: marks::Writer,
    code: Vec<u8>,
}

#[derive(Default)]
struct States {
    rows: Vec<[u32; 3]>,
    numbers: FxHashMap<State, u32>,
}

impl States {
    #[inline]
    fn number(&mut self, state: State) -> u32 {
        *self.numbers.entry(state).or_insert_with(|| {
            self.rows.push(state.0);
            self.rows.len() as u32 - 1
        })
    }
}

impl<'a> Packer<'a> {
    /// An empty pack for the guest code in `mapping`. `read` copies code out of the cache.
    pub fn new(mapping: Range<u32>, read: &'a dyn Fn(u32, &mut [u8])) -> Self {
        let (start, highest_start) =
            (mapping.start, LAST_ADDRESS.saturating_sub(mapping.len() as u32));
        let origin = match start <= highest_start {
            true => Origin { start, lowest_start: 0, highest_start },
            false => Origin { start, lowest_start: start, highest_start: start },
        };
        Self {
            mapping,
            origin,
            read,
            moves: Vec::new(),
            entries: Vec::new(),
            blocks: Vec::new(),
            links: Vec::new(),
            outward_links: Vec::new(),
            addresses: Vec::new(),
            negated_addresses: Vec::new(),
            guesses: Vec::new(),
            states: States::default(),
            marks: marks::Writer::default(),
            code: Vec::new(),
        }
    }

    /// Starts with what a pack that is in the cache has. Nothing may have been added yet.
    pub fn start_with(&mut self, pack: &Pack) {
        assert!(self.code.is_empty());
        self.origin = Origin { start: self.mapping.start, ..pack.origin };
        self.copy_code(pack.code());
        self.entries = pack.rows(Section::Entries).into();
        self.blocks = pack.rows(Section::Blocks).into();
        self.links = pack.rows(Section::Links).into();
        self.outward_links = pack.rows(Section::OutwardLinks).into();
        self.addresses = pack.rows::<1>(Section::Addresses).as_flattened().into();
        self.negated_addresses = pack.rows::<1>(Section::NegatedAddresses).as_flattened().into();
        self.guesses = pack.rows(Section::Guesses).iter().map(|&[site, _, _]| site).collect();
        self.states.rows = pack.rows(Section::States).into();
        self.states.numbers = self.states.rows.iter().map(|&row| State(row)).zip(0..).collect();
        self.marks =
            marks::Writer::after(pack.rows(Section::MarkGroups), pack.bytes(Section::MarkSteps));
    }

    /// Adds a translation that ends at offset `end` in the cache, after all that it branches to.
    pub fn add(&mut self, translation: &Translation, end: u32) -> Option<()> {
        let (from, start) = (translation.entry - TABLE_ENTRY_BYTES, self.mapping.start);
        let padding = from.wrapping_sub(self.code.len() as u32) % Pack::ALIGNMENT;
        pad(&mut self.code, padding);
        let to = self.copy_code(from..end);
        let moved = |offset: u32| offset.max(from) - from + to;

        let relocations = &translation.relocations;
        self.origin.lowest_start =
            self.origin.lowest_start.max(start.saturating_sub(relocations.leeway));
        if relocations.is_pinned {
            (self.origin.lowest_start, self.origin.highest_start) = (start, start);
        }
        for &(site, relocation) in &relocations.sites {
            match relocation {
                Relocation::Address => self.addresses.push(moved(site)),
                Relocation::Negated => self.negated_addresses.push(moved(site)),
                Relocation::Guess => self.guesses.push(moved(site)),
                Relocation::Branch => {
                    let distance = u32::from_le_bytes(*word_at(&mut self.code, moved(site))?);
                    let target = (site + 4).wrapping_add(distance);
                    let next = self.moves.partition_point(|&[from, _]| from <= target);
                    let [from, to] = self.moves[next.checked_sub(1)?];
                    point(&mut self.code, moved(site), target - from + to)?;
                }
            }
        }
        for link in &translation.links {
            point(&mut self.code, moved(link.site), moved(link.stub))?;
            match self.mapping.contains(&link.target) {
                true => self.links.push([link.target - start, moved(link.site)]),
                false => self.outward_links.push([moved(link.site), moved(link.stub)]),
            }
        }
        let address = translation.blocks.first()?.0;
        self.entries.push([address - start, moved(translation.entry), 0]);
        for &(address, block) in &translation.blocks {
            let state = self.states.number(State::of_frame(block.frame));
            self.blocks.push([address.wrapping_sub(start), moved(block.host), state]);
        }
        // Most marks have the state of the one before, and hashing it is most of their cost.
        for alike in translation.marks.chunk_by(|one, next| State::of(one) == State::of(next)) {
            let state = self.states.number(State::of(&alike[0]));
            for mark in alike {
                let guest = (mark.guest != 0).then(|| mark.guest.wrapping_sub(start));
                self.marks.push(moved(mark.host), guest, state);
            }
        }
        Some(())
    }

    /// The pack's words. `is_published` says which addresses look-ups have asked for. For an
    /// address in another mapping, `locate` gives that one's name and the offset in it.
    pub fn finish(
        mut self,
        is_published: impl Fn(u32) -> bool,
        locate: impl Fn(u32) -> Option<(u64, u32)>,
    ) -> Option<Vec<u32>> {
        for [address, _, flag] in &mut self.entries {
            *flag |= u32::from(is_published(address.wrapping_add(self.mapping.start)));
        }
        self.entries.sort_by_key(|row| row[0]);
        self.blocks.sort_by_key(|row| row[0]);
        for &[site, stub] in &self.outward_links {
            point(&mut self.code, site, stub)?;
        }
        let entries: FxHashMap<_, _> = self.entries.iter().map(|row| (row[0], row[1])).collect();
        self.links.retain(|&[target, site]| {
            entries.get(&target).and_then(|&entry| point(&mut self.code, site, entry)).is_none()
        });
        self.links.sort_unstable_by_key(|row| row[0]);

        let (mut neighbours, mut guesses) = (Vec::new(), Vec::new());
        for &site in &self.guesses {
            let (name, offset) = locate(u32::from_le_bytes(*word_at(&mut self.code, site)?))?;
            let name = [name as u32, (name >> 32) as u32];
            if !neighbours.contains(&name) {
                neighbours.push(name);
            }
            guesses.push([site, neighbours.iter().position(|it| *it == name)? as u32, offset]);
        }

        use bytemuck::cast_slice;
        let sections: [&[u8]; SECTIONS] = [
            cast_slice(&self.entries),
            cast_slice(&self.blocks),
            cast_slice(&self.links),
            cast_slice(&self.outward_links),
            cast_slice(&self.addresses),
            cast_slice(&self.negated_addresses),
            cast_slice(&guesses),
            cast_slice(&neighbours),
            cast_slice(&self.states.rows),
            cast_slice(&self.marks.groups),
            &self.marks.steps,
            &self.code,
        ];
        let size: usize = sections.iter().map(|bytes| bytes.len().div_ceil(4)).sum();
        let Origin { start, lowest_start, highest_start } = self.origin;
        let mut words = vec![0; HEADER_WORDS + size];
        let (header, mut rest) = words.split_at_mut(HEADER_WORDS);
        header[..3].copy_from_slice(&[start, lowest_start, highest_start]);
        for (size, bytes) in header[3..].iter_mut().zip(sections) {
            *size = bytes.len() as u32;
            let room = rest.split_off_mut(..bytes.len().div_ceil(4))?;
            bytemuck::cast_slice_mut(room)[..bytes.len()].copy_from_slice(bytes);
        }
        Some(words)
    }

    /// Appends the code at these offsets in the cache, and returns its offset here.
    fn copy_code(&mut self, offsets: Range<u32>) -> u32 {
        let to = self.code.len();
        self.code.resize(to + offsets.len(), 0);
        (self.read)(offsets.start, &mut self.code[to..]);
        self.moves.push([offsets.start, to as u32]);
        to as u32
    }
}

/// Sends the branch whose displacement is at `site` to `target`.
fn point(code: &mut [u8], site: u32, target: u32) -> Option<()> {
    *word_at(code, site)? = target.wrapping_sub(site + 4).to_le_bytes();
    Some(())
}
