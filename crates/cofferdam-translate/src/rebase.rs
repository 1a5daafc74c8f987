//! Giving finished code other cells, so that several threads can run it in one slot.

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind, Register};

use crate::Cells;

const FS: u8 = 0x64;

/// Makes whole instructions of translated `code` find their [`Cells`] at `offset` from `fs`, and not
/// below `gs`. No instruction moves, so marks and links serve both versions.
pub fn rebase_cells(code: &mut [u8], offset: i32) {
    let original = code.to_vec();
    let mut decoder = Decoder::new(64, &original, DecoderOptions::NONE);
    let mut instruction = Instruction::default();
    while decoder.can_decode() {
        let start = decoder.position();
        decoder.decode_out(&mut instruction);
        if names_cell(&instruction) {
            let at = start + decoder.get_constant_offsets(&instruction).displacement_offset();
            let moved = instruction.memory_displacement32() as i32 - Cells::OFFSET + offset;
            code[start] = FS;
            code[at..at + 4].copy_from_slice(&moved.to_le_bytes());
        }
    }
}

/// A guest's constant address has 32 bits, so only a cell's is negative.
fn names_cell(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::GS
        && instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && (instruction.memory_base(), instruction.memory_index())
            == (Register::None, Register::None)
        && (instruction.memory_displacement64() as i64) < 0
}
