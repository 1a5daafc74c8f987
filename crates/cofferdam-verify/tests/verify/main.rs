//! The verifier refuses what breaks a rule, decodes as another decoder does, and accepts all that
//! the translator writes.
#![cfg(target_arch = "x86_64")]

mod decoding;
mod libraries;
mod packs;
mod rules;

use std::mem::offset_of;

use cofferdam_translate::Cells;
use cofferdam_verify::{Layout, Verifier};

fn layout() -> Layout {
    macro_rules! cell {
        ($field:ident) => {
            Cells::OFFSET + offset_of!(Cells, $field) as i32
        };
    }
    Layout {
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

fn verifier() -> Verifier {
    Verifier::new(layout())
}
