use cofferdam_translate::{Block, Code, Surroundings, TABLE_ENTRY_BYTES, translate};
use cofferdam_verify::{Rule, Verifier};
use rustc_hash::FxHashMap;

struct Earlier {
    blocks: FxHashMap<u32, Block>,
    start: u32,
    checks_returns: bool,
}

impl Surroundings for Earlier {
    fn block(&self, address: u32) -> Option<Block> {
        self.blocks.get(&address).copied()
    }

    fn is_linkable(&self, address: u32) -> bool {
        !address.is_multiple_of(3)
    }

    fn likely_target(&self, slot: u32) -> Option<u32> {
        slot.is_multiple_of(2).then_some(self.start + slot % 64)
    }

    fn checks_returns(&self) -> bool {
        self.checks_returns
    }
}

/// Translates from two places in some code. The verifier must accept both, or else not know an
/// instruction, which the engine turns into a trap.
pub fn translation(input: &[u8]) {
    let &[options, second, ref bytes @ ..] = input else { return };
    let start = if options & 1 == 0 { 0x10_0000 } else { 0xf000_0000 };
    let (code, extent) = (Code { start, bytes }, start..start + bytes.len() as u32);
    let mut earlier =
        Earlier { blocks: Default::default(), start, checks_returns: options & 6 == 6 };
    let mut verifier = Verifier::new(crate::engine::translate::sys::code::layout(false));
    for entry in [start, start + u32::from(second)] {
        let translation = translate(code, entry, extent.clone(), verifier.end(), &earlier);
        match verifier.append(&translation.bytes) {
            Err(refusal) if refusal.rule == Rule::Known => return,
            verdict => verdict.unwrap(),
        }
        verifier.check_entry(translation.entry - TABLE_ENTRY_BYTES).unwrap();
        translation.blocks.iter().for_each(|(_, block)| verifier.check_entry(block.host).unwrap());
        for link in &translation.links {
            verifier.check_patch(link.site, translation.entry).unwrap();
        }
        assert!(translation.marks.is_sorted_by_key(|mark| mark.host));
        earlier.blocks.extend(translation.blocks);
    }
}
