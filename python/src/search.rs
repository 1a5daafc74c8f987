//! Looking through a guest's memory for the addresses of its copies, as a conservative collector
//! does.
//!
//! An aligned word counts if it points anywhere into a copy. Guests' addresses are small numbers, so
//! one that is unaligned, or has a tag in its upper two bytes, counts only if it points to the start.
//! A guest that hides an address or invents one changes only which of its buffers are kept in step.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::embed::DomainExt;
use cofferdam::{Domain, Ptr};

use crate::block::Role;
use crate::copies::{Copies, GuestCopy};
use crate::layout::{WORD, word_at};

const ADDRESS_BITS: u64 = (1 << 48) - 1;
const CHUNK: usize = 16 << 10;
const LINE: usize = 128;

/// Code that counts from 1 keeps the address of the element before the first.
const LEEWAY: u64 = 8;

const LARGE: usize = 16 << 10;

/// The memory to look through, in ascending order. Large copies that the guest has never written to
/// are left out.
pub fn ranges(domain: &Domain, copies: &Copies) -> Vec<Range<u64>> {
    let untouched = copies.all().filter(|copy| {
        let is_written = copy.is_in_use || copy.block.root().written_from.load(Relaxed) != 0;
        copy.block.len >= LARGE && !is_written
    });
    let mut holes: Vec<_> =
        untouched.map(|it| it.address..it.address.saturating_add(it.block.len as u64)).collect();
    for hole in &mut holes {
        *hole = hole.start.saturating_add(15) & !7..hole.end.saturating_sub(8) & !7;
    }
    holes.sort_unstable_by_key(|hole| hole.start);
    let (mut ranges, mut holes) = (Vec::new(), holes.into_iter().peekable());
    let mut covered = 0;
    for Range { start, end } in domain.live_memory() {
        while let Some(hole) = holes.next_if(|hole| hole.start < end) {
            ranges.push(start.max(covered)..hole.start);
            covered = covered.max(hole.end);
        }
        ranges.push(start.max(covered)..end);
    }
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// What a search would cost, in bytes compared.
pub fn price(ranges: &[Range<u64>], copies: &Copies) -> u64 {
    let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    3 * bytes + 256 * copies.all().count() as u64
}

/// A copy to look for.
pub struct Target {
    start: u64,
    end: u64,
    /// True if the copy is so large that some number probably looks like a pointer into it, and is
    /// newer than the checkpoint. Words that the checkpoint already had are then ignored.
    is_large_and_new: bool,
}

impl Target {
    pub fn of(copy: &mut GuestCopy) -> Self {
        let (start, len) = (copy.address, copy.block.len);
        let is_large_and_new = len >= LARGE && !copy.is_saved;
        Self { start, end: start.saturating_add(len as u64), is_large_and_new }
    }
}

/// For each target, whether the guest has an address in it or at its end.
pub fn pointed_to(
    domain: &Domain,
    copies: &Copies,
    ranges: &[Range<u64>],
    targets: Vec<Option<Target>>,
) -> Vec<bool> {
    let mut search = Search::new(domain, copies, targets);
    domain.live_registers().for_each(|word| search.mark(word, None));
    let mut chunk = vec![0; CHUNK + WORD];
    for range in ranges {
        for start in (range.start & !7..range.end).step_by(CHUNK) {
            // The word after the chunk holds the rest of any that starts at its end.
            let len = ((range.end - start) as usize).min(chunk.len());
            chunk[len..].fill(0);
            // A file that has been cut short hides the rest of the chunk too.
            if domain.read_into(Ptr::at(start), &mut chunk[..len]).is_err() {
                return vec![true; search.found.len()];
            }
            for line in (0..len.min(CHUNK)).step_by(LINE) {
                let bytes = &chunk[line..line + LINE + WORD];
                if *bytes != [0; LINE + WORD] {
                    search.mark_line(bytes, start + line as u64);
                }
            }
        }
    }
    search.found
}

struct Search<'a> {
    domain: &'a Domain,
    copies: &'a Copies,
    /// By start: each target, the furthest end so far, and its index.
    sorted: Vec<(Target, u64, usize)>,
    bounds: Range<u64>,
    found: Vec<bool>,
}

impl<'a> Search<'a> {
    fn new(domain: &'a Domain, copies: &'a Copies, targets: Vec<Option<Target>>) -> Self {
        let found = vec![false; targets.len()];
        let each = targets.into_iter().enumerate();
        let mut sorted: Vec<_> = each.filter_map(|(index, it)| Some((it?, 0, index))).collect();
        sorted.sort_unstable_by_key(|(target, ..)| target.start);
        let mut furthest = 0;
        for (target, so_far, _) in &mut sorted {
            furthest = furthest.max(target.end);
            *so_far = furthest;
        }
        let lowest = sorted.first().map_or(0, |(first, ..)| first.start.saturating_sub(LEEWAY));
        Self { domain, copies, sorted, bounds: lowest..furthest.saturating_add(1), found }
    }

    fn mark_line(&mut self, bytes: &[u8], address: u64) {
        let (lowest, span) = (self.bounds.start, self.bounds.end - self.bounds.start);
        for at in 0..LINE {
            let word = word_at(bytes, at);
            if (word & ADDRESS_BITS).wrapping_sub(lowest) < span {
                self.mark(word, Some(address + at as u64));
            }
        }
    }

    /// `place` is where the word is, unless that is a register.
    fn mark(&mut self, word: u64, place: Option<u64>) {
        let address = word & ADDRESS_BITS;
        let is_plain = word == address && place.is_none_or(|it| it.is_multiple_of(WORD as u64));
        let is_old = || place.and_then(|it| self.domain.word_at_checkpoint(it)) == Some(word);
        let count = self.sorted.partition_point(|(it, ..)| it.start <= address + LEEWAY);
        let near = self.sorted[..count].iter().rev().take_while(|(_, end, _)| *end >= address);
        for (target, _, index) in near {
            let is_inside =
                || is_plain && address <= target.end && !(target.is_large_and_new && is_old());
            self.found[*index] = self.found[*index]
                || ((address == target.start || is_inside())
                    && !place.is_some_and(|it| is_declared(self.copies, it)));
        }
    }
}

/// True if `address` is a pointer field in a copy. That is followed whenever its holder is sent, so
/// it need not count.
fn is_declared(copies: &Copies, address: u64) -> bool {
    copies.at(address).is_some_and(|(block, offset)| {
        matches!(block.role, Role::Data)
            && block.fields().binary_search_by_key(&offset, |field| field.offset).is_ok()
    })
}
