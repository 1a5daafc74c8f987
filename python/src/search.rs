//! Looking through a guest's memory for the addresses of its copies, as a conservative collector does.
//!
//! Any eight bytes count, aligned or not, and with any tag in their upper two. A guest that hides an
//! address or invents one can change only which of its own buffers are kept in step.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::{Domain, Ptr};

use crate::block::Role;
use crate::copies::Copies;
use crate::layout::{WORD, word_at};

const ADDRESS_BITS: u64 = (1 << 48) - 1;
const CHUNK: usize = 64 << 10;
const LINE: usize = 64;

/// Code that counts from 1 keeps the address of the element before the first.
const LEEWAY: u64 = 8;

/// Copies from this size up are left out, if the guest has never written to them.
const WORTH_SKIPPING: usize = 16 << 10;

/// The memory to look through, in ascending order.
pub fn places(domain: &Domain, copies: &Copies) -> Vec<Range<u64>> {
    let untouched = copies.all().filter(|copy| {
        let is_written = copy.is_in_use || copy.block.root().written_from.load(Relaxed) != 0;
        copy.block.len >= WORTH_SKIPPING && !is_written
    });
    let mut holes: Vec<_> =
        untouched.map(|it| it.address..it.address.saturating_add(it.block.len as u64)).collect();
    holes.sort_unstable_by_key(|hole| hole.start);
    let (mut places, mut holes) = (Vec::new(), holes.into_iter().peekable());
    let mut covered = 0;
    for Range { start, end } in domain.live_memory() {
        while let Some(hole) = holes.next_if(|hole| hole.start < end) {
            places.push(start.max(covered)..hole.start);
            covered = covered.max(hole.end);
        }
        places.push(start.max(covered)..end);
    }
    places.retain(|place| !place.is_empty());
    places
}

/// What a search would cost, in bytes compared.
pub fn price(places: &[Range<u64>], copies: &Copies) -> u64 {
    let bytes: u64 = places.iter().map(|place| place.end - place.start).sum();
    2 * bytes + 256 * copies.all().count() as u64
}

/// For each of `extents`, whether the guest has an address in it or at its end.
pub fn pointed_to(
    domain: &Domain,
    copies: &Copies,
    places: &[Range<u64>],
    extents: &[Range<u64>],
) -> Vec<bool> {
    let mut targets = Targets::new(extents);
    domain.live_registers().for_each(|word| targets.mark(word, || true));
    // Every address that matters has one of few values in its fifth byte, and data seldom does.
    let (lowest, highest) = (targets.bounds.start >> 32, targets.bounds.end >> 32);
    let (first, spread) = (lowest as u8, highest.saturating_sub(lowest).min(255) as u8);
    let may_hold_one = |line: &[u8]| {
        let fold = |(fifth, any): (bool, u8), byte: &u8| {
            (fifth | (byte.wrapping_sub(first) <= spread), any | byte)
        };
        matches!(line.iter().fold((false, 0), fold), (true, 1..))
    };
    let mut room = vec![0; CHUNK + WORD - 1];
    for place in places {
        for start in place.clone().step_by(CHUNK) {
            let bytes = &mut room[..((place.end - start) as usize).min(CHUNK + WORD - 1)];
            // The guest cannot read it either, as with a mapping past the end of its file.
            if domain.read_into(Ptr::at(start), bytes).is_err() {
                return vec![true; extents.len()];
            }
            for offset in (0..bytes.len().min(CHUNK)).step_by(LINE) {
                let line = &bytes[offset..bytes.len().min(offset + LINE + WORD - 1)];
                if !may_hold_one(line) {
                    continue;
                }
                for (index, word) in line.windows(WORD).enumerate() {
                    let at = start + (offset + index) as u64;
                    targets.mark(word_at(word, 0), || !is_declared(copies, at));
                }
            }
        }
    }
    targets.found
}

/// A pointer field of the host's own is followed whenever its holder is sent, so it need not count.
fn is_declared(copies: &Copies, address: u64) -> bool {
    copies.at(address).is_some_and(|(block, offset)| {
        matches!(block.role, Role::Data)
            && block.slots().binary_search_by_key(&offset, |slot| slot.offset).is_ok()
    })
}

struct Targets {
    /// By start: each one's start and end, the furthest end so far, and its index.
    sorted: Vec<(u64, u64, u64, usize)>,
    bounds: Range<u64>,
    found: Vec<bool>,
}

impl Targets {
    fn new(extents: &[Range<u64>]) -> Self {
        let each = extents.iter().enumerate().filter(|(_, extent)| extent.end != 0);
        let mut sorted: Vec<_> =
            each.map(|(index, it)| (it.start.saturating_sub(LEEWAY), it.end, 0, index)).collect();
        sorted.sort_unstable();
        let mut furthest = 0;
        for (_, end, so_far, _) in &mut sorted {
            furthest = furthest.max(*end);
            *so_far = furthest;
        }
        let bounds = sorted.first().map_or(0, |first| first.0)..furthest.saturating_add(1);
        Self { sorted, bounds, found: vec![false; extents.len()] }
    }

    #[inline]
    fn mark(&mut self, word: u64, counts: impl Fn() -> bool) {
        let address = word & ADDRESS_BITS;
        if !self.bounds.contains(&address) {
            return;
        }
        let below = &self.sorted[..self.sorted.partition_point(|target| target.0 <= address)];
        for &(_, end, _, index) in below.iter().rev().take_while(|target| target.2 >= address) {
            self.found[index] = self.found[index] || (address <= end && counts());
        }
    }
}
