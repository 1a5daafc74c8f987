//! The verifier refuses what breaks a rule, decodes as another decoder does, and accepts all that
//! the translator writes.
#![cfg(target_arch = "x86_64")]

mod decoding;
mod libraries;
mod packs;
mod rules;

use std::mem::offset_of;

use cofferdam_translate::Cells;
use cofferdam_verify::{Layout, Segment, Verifier};

/// Where the cells are for the second copy of the code.
const IN_FS: i32 = 1 << 20;

fn layout() -> Layout {
    layout_in(Segment::Gs, Cells::OFFSET)
}

fn layout_in(segment: Segment, offset: i32) -> Layout {
    macro_rules! cell {
        ($field:ident) => {
            offset + offset_of!(Cells, $field) as i32
        };
    }
    Layout {
        segment,
        readable: cell!(displaced)..cell!(exit),
        writable: [cell!(displaced)..cell!(thread_pointer), cell!(target)..cell!(exit)],
        slot: cell!(slot),
        table: cell!(table),
        routines: vec![
            cell!(exit),
            cell!(link),
            cell!(look_up),
            cell!(note_return),
            cell!(check_return),
        ],
        claim_x87: cell!(claim_x87),
        stack_guard: 256 << 10,
    }
}

fn verifier_for_lanes() -> Verifier {
    Verifier::new(layout_in(Segment::Fs, IN_FS))
}

fn verifier() -> Verifier {
    Verifier::new(layout())
}
