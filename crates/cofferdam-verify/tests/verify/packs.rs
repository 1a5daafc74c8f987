//! A pack that has been moved is just what translating at its new address would have made.

use std::collections::HashMap;

use cofferdam_translate::{Block, Code, Pack, Packer, Surroundings, Translation, translate};
use iced_x86::{Decoder, FlowControl};
use object::{Object, ObjectSection};

use crate::verifier;

const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
const REACH: u32 = 4 << 10;

/// The name of another file, into which some guesses lead.
const NEIGHBOUR: u64 = 7;

struct Place {
    start: u32,
    neighbour: u32,
    blocks: HashMap<u32, Block>,
}

impl Surroundings for Place {
    fn block(&self, address: u32) -> Option<Block> {
        self.blocks.get(&address).copied()
    }

    fn is_linkable(&self, _: u32) -> bool {
        true
    }

    fn likely_target(&self, slot: u32) -> Option<u32> {
        [Some(self.start), Some(self.neighbour + 64), None, None][slot as usize / 8 % 4]
    }

    fn checks_returns(&self) -> bool {
        true
    }
}

/// Translates all of `bytes` at `start`. Returns the pack, and the translations that are in it.
fn pack(bytes: &[u8], start: u32, neighbour: u32) -> (Pack, Vec<Translation>) {
    let mut place = Place { start, neighbour, blocks: HashMap::new() };
    let (mut cache, mut pieces, mut is_fallen_into) = (Vec::new(), Vec::new(), false);
    for instruction in Decoder::with_ip(64, bytes, start.into(), 0) {
        let address = instruction.ip32();
        if !is_fallen_into && place.block(address).is_none() {
            let extent =
                start.max(address - REACH)..(address + REACH).min(start + bytes.len() as u32);
            let piece =
                translate(Code { start, bytes }, address, extent, cache.len() as u32, &place);
            place.blocks.extend(piece.blocks.iter().copied());
            cache.extend(&piece.bytes);
            pieces.push((piece, cache.len() as u32));
        }
        use FlowControl::*;
        is_fallen_into =
            matches!(instruction.flow_control(), Next | ConditionalBranch | Call | IndirectCall);
    }
    let read = |at, into: &mut [u8]| into.copy_from_slice(&cache[at as usize..][..into.len()]);
    let mut packer = Packer::new(start..start + bytes.len() as u32, &read);
    pieces.iter().for_each(|(piece, end)| packer.add(piece, *end).unwrap());
    let words = packer.finish(|_| false, |address| Some((NEIGHBOUR, address - neighbour)));
    (Pack::new(words.unwrap()).unwrap(), pieces.into_iter().map(|(piece, _)| piece).collect())
}

#[test]
fn a_moved_pack_has_the_code_and_the_marks_of_a_fresh_translation() {
    let file = std::fs::read(LIBRARY).unwrap();
    let elf = object::File::parse(&*file).unwrap();
    // From the PLT on, and enough to have every kind of address.
    let plt = elf.section_by_name(".plt").unwrap().file_range().unwrap().0 as usize;
    let bytes = &file[plt..][..400 << 10];
    let (start, neighbour) = (0x1234_5000, 0x0700_0000);
    let (mut moved, _) = pack(bytes, 0x2f00_0000, 0x4000_0000);
    let (mut fresh, pieces) = pack(bytes, start, neighbour);

    assert!(moved.place(start, 0, |_| None).is_none(), "its neighbour is missing");
    assert!(moved.place(1 << 31, 0, |_| Some(neighbour)).is_none(), "it is too high");
    let (code, _) = moved.place(start, 0, |_| Some(neighbour)).unwrap();
    assert!(code == fresh.place(start, 0, |_| Some(neighbour)).unwrap().0);
    verifier().append(code).unwrap();

    for piece in &pieces {
        let entry = moved.entry(piece.blocks[0].0).unwrap();
        for pair in piece.marks.windows(2).filter(|pair| pair[0].host >= piece.entry) {
            let mut expected = pair[0];
            expected.host = expected.host - piece.entry + entry;
            let last = pair[1].host - piece.entry + entry - 1;
            if pair[0].host < pair[1].host {
                assert_eq!(moved.mark(last), Some(expected));
            }
        }
    }
}
