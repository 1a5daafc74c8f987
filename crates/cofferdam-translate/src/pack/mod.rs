//! All the translations of one mapping of a file, as words that can be stored and used elsewhere.
//!
//! A pack is searched where it lies, so that placing it costs little more than verifying its code.
//! Its tables count guest addresses from the start of the mapping, and offsets from the start of
//! its code. Nothing in it is trusted for confinement: its code goes through the verifier.

mod marks;
mod write;

use std::ops::Range;

pub use self::write::Packer;
use crate::{Block, Link, Mark};

/// A pack starts with the three words of its [`Origin`], and the size in bytes of each section.
#[derive(Clone, Copy)]
enum Section {
    /// Address, offset, and 1 if look-ups should find it. Sorted.
    Entries,
    /// Address, offset and state. Sorted; the last for an address counts.
    Blocks,
    /// Target and site of each branch to untranslated code of the same mapping. Sorted.
    Links,
    /// Site and stub of each branch to another mapping.
    OutwardLinks,
    Addresses,
    NegatedAddresses,
    /// Site, neighbour, and the target's offset in that.
    Guesses,
    /// The two halves of the name of each other mapping that guesses lead to.
    Neighbours,
    /// See [`marks`].
    States,
    MarkGroups,
    MarkSteps,
    Code,
}

const SECTIONS: usize = Section::Code as usize + 1;
const HEADER_WORDS: usize = 3 + SECTIONS;

/// Code above this has other encodings for its return addresses.
const LAST_ADDRESS: u32 = i32::MAX as u32;

/// Where a stub has the guest address that it leaves for.
const TARGET_IN_STUB: u32 = 8;

/// Where the mapping started when the pack was made, and where else it may.
#[derive(Clone, Copy)]
struct Origin {
    start: u32,
    lowest_start: u32,
    highest_start: u32,
}

/// Stored translations of one mapping. Once it is [placed](Self::place), its methods take and give
/// guest addresses and offsets in the cache.
pub struct Pack {
    words: Vec<u32>,
    /// In bytes.
    sections: [Range<usize>; SECTIONS],
    origin: Origin,
    /// Where the mapping starts now.
    start: u32,
    /// The code's offset in the cache.
    host: u32,
}

impl Pack {
    /// The alignment that the code needs in a cache.
    pub const ALIGNMENT: u32 = 16;

    /// Takes the words from [`Packer::finish`].
    pub fn new(words: Vec<u32>) -> Option<Self> {
        let [start, lowest_start, highest_start, sizes @ ..] =
            *words.first_chunk::<HEADER_WORDS>()?;
        let mut end = 4 * HEADER_WORDS;
        let sections = sizes.map(|size| {
            let section = end..end + size as usize;
            end = section.end.next_multiple_of(4);
            section
        });
        let origin = Origin { start, lowest_start, highest_start };
        (end == 4 * words.len()).then_some(Self { words, sections, origin, start, host: 0 })
    }

    /// Relocates the code for a mapping at `start` and for offset `host`, and returns it with its
    /// branches to other mappings. `find` gives the start of a neighbour by its name.
    pub fn place(
        &mut self,
        start: u32,
        host: u32,
        find: impl Fn(u64) -> Option<u32>,
    ) -> Option<(&[u8], Vec<Link>)> {
        if !(self.origin.lowest_start..=self.origin.highest_start).contains(&start) {
            return None;
        }
        let neighbours: Vec<_> = self.neighbours().map(find).collect::<Option<_>>()?;
        let slide = start.wrapping_sub(self.origin.start);
        (self.start, self.host) = (start, host);

        let length = self.sections[Section::Code as usize].len();
        let (tables, code) =
            self.words.split_at_mut(self.sections[Section::Code as usize].start / 4);
        let code = &mut bytemuck::cast_slice_mut::<u32, u8>(code)[..length];
        let section = |section: Section| words_of(tables, &self.sections[section as usize]);
        let slides =
            [(Section::Addresses, slide), (Section::NegatedAddresses, slide.wrapping_neg())];
        for (sites, slide) in slides.into_iter().filter(|_| slide != 0) {
            for &site in section(sites) {
                let word = word_at(code, site)?;
                *word = u32::from_le_bytes(*word).wrapping_add(slide).to_le_bytes();
            }
        }
        for &[site, neighbour, offset] in section(Section::Guesses).as_chunks().0 {
            let guess = neighbours.get(neighbour as usize)?.checked_add(offset)?;
            *word_at(code, site)? = guess.to_le_bytes();
        }
        let outward = section(Section::OutwardLinks).as_chunks().0.iter().map(|&[site, stub]| {
            let target = u32::from_le_bytes(*word_at(code, stub.checked_add(TARGET_IN_STUB)?)?);
            Some(Link { site: site.checked_add(host)?, stub: stub + host, target })
        });
        let outward = outward.collect::<Option<_>>()?;
        Some((code, outward))
    }

    /// Frees the pack's own copy of the code, once that is in a cache.
    pub fn drop_code(&mut self) {
        self.words.truncate(self.sections[Section::Code as usize].start / 4);
        self.words.shrink_to_fit();
    }

    /// The offsets that the code takes in the cache.
    pub fn code(&self) -> Range<u32> {
        self.host..self.host + self.sections[Section::Code as usize].len() as u32
    }

    /// The memory that the tables take.
    pub fn table_bytes(&self) -> usize {
        self.sections[Section::Code as usize].start
    }

    /// See [`Translation::entry`](crate::Translation::entry).
    pub fn entry(&self, address: u32) -> Option<u32> {
        let &[_, host, _] = self.rows_for(Section::Entries, address).last()?;
        Some(host.wrapping_add(self.host))
    }

    /// The addresses that look-ups have asked for, with their entries.
    pub fn published(&self) -> impl Iterator<Item = (u32, u32)> {
        let published = self.rows(Section::Entries).iter().filter(|[_, _, flag]| *flag != 0);
        published.map(|[at, host, _]| (at.wrapping_add(self.start), host.wrapping_add(self.host)))
    }

    /// See [`Surroundings::block`](crate::Surroundings::block).
    pub fn block(&self, address: u32) -> Option<Block> {
        let &[_, host, state] = self.rows_for(Section::Blocks, address).last()?;
        let state = marks::State(*self.rows(Section::States).get(state as usize)?);
        Some(Block { host: host.wrapping_add(self.host), frame: state.frame() })
    }

    /// True if any code at these addresses is translated.
    pub fn touches(&self, extent: &Range<u32>) -> bool {
        let (blocks, from) =
            (self.rows::<3>(Section::Blocks), extent.start.wrapping_sub(self.start));
        let next = blocks.get(blocks.partition_point(|block| block[0] < from));
        next.is_some_and(|block| block[0] < extent.end.wrapping_sub(self.start))
    }

    /// The [sites](Link::site) of the branches that wait for a translation of `address`.
    pub fn sites_waiting_for(&self, address: u32) -> impl Iterator<Item = u32> {
        self.rows_for(Section::Links, address).iter().map(|[_, site]| site.wrapping_add(self.host))
    }

    /// The addresses that branches were waiting for when the pack was made.
    pub fn awaited(&self) -> impl Iterator<Item = u32> {
        self.rows(Section::Links).iter().map(|[target, _]| target.wrapping_add(self.start))
    }

    /// The mark that covers an offset in the code.
    pub fn mark(&self, offset: u32) -> Option<Mark> {
        let (groups, steps) = (self.rows(Section::MarkGroups), self.bytes(Section::MarkSteps));
        let [host, guest, state] = marks::find(groups, steps, offset.checked_sub(self.host)?)?;
        let state = marks::State(*self.rows(Section::States).get(state as usize)?);
        Some(state.mark(host + self.host, guest.wrapping_add(self.start)))
    }

    fn neighbours(&self) -> impl Iterator<Item = u64> {
        let halves = self.rows(Section::Neighbours).iter();
        halves.map(|&[low, high]| u64::from(high) << 32 | u64::from(low))
    }

    fn bytes(&self, section: Section) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[self.sections[section as usize].clone()]
    }

    fn rows<const N: usize>(&self, section: Section) -> &[[u32; N]] {
        words_of(&self.words, &self.sections[section as usize]).as_chunks().0
    }

    /// The rows of a sorted section that start with `address`.
    fn rows_for<const N: usize>(&self, section: Section, address: u32) -> &[[u32; N]] {
        let (rows, wanted) = (self.rows::<N>(section), address.wrapping_sub(self.start));
        let rows = &rows[rows.partition_point(|row| row[0] < wanted)..];
        &rows[..rows.iter().take_while(|row| row[0] == wanted).count()]
    }
}

fn words_of<'a>(words: &'a [u32], bytes: &Range<usize>) -> &'a [u32] {
    &words[bytes.start / 4..bytes.end / 4]
}

fn word_at(code: &mut [u8], site: u32) -> Option<&mut [u8; 4]> {
    code.get_mut(site as usize..)?.first_chunk_mut()
}
