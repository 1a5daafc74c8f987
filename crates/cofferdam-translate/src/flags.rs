//! Liveness of the guest's status flags.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, RflagsBits};

use crate::code::{Code, fixed_slot};

const STATUS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

/// Instructions to read before assuming the worst.
const PATIENCE: u32 = 64;

/// Where the flags in question came from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// A function returned the flags, as hand-written assembly may.
    Return,
    /// An adjustment of the stack pointer set the flags, so no other function will read them.
    StackAdjustment,
}

/// True if the code at `address` may read the flags before it sets them. As the ABI has it, a
/// call does not pass them on.
pub(crate) fn are_live(code: Code<'_>, address: u32, origin: Origin) -> bool {
    let mut patience = PATIENCE;
    reads(code, address, STATUS, origin, &mut patience)
}

fn reads(code: Code<'_>, address: u32, mut flags: u32, origin: Origin, patience: &mut u32) -> bool {
    let mut decoder = code.decoder(address);
    while *patience > 0 {
        *patience -= 1;
        let instruction = decoder.decode();
        if instruction.rflags_read() & flags != 0 || instruction.mnemonic() == Mnemonic::Syscall {
            return true;
        }
        if !may_keep_flags(&instruction) {
            flags &= !instruction.rflags_modified();
        }
        if flags == 0 {
            return false;
        }
        let target = instruction.near_branch_target() as u32;
        match instruction.flow_control() {
            FlowControl::Next => {}
            FlowControl::ConditionalBranch if reads(code, target, flags, origin, patience) => break,
            FlowControl::ConditionalBranch => {}
            FlowControl::UnconditionalBranch => decoder = code.decoder(target),
            FlowControl::Call | FlowControl::IndirectCall => return false,
            FlowControl::IndirectBranch if fixed_slot(&instruction).is_some() => return false,
            FlowControl::IndirectBranch | FlowControl::Return => return origin == Origin::Return,
            _ => break,
        }
    }
    true
}

/// With a count of zero, shifts and repeated comparisons set no flag.
fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shr => instruction.op1_kind() == OpKind::Register,
        Shld | Shrd => true,
        _ => instruction.is_string_instruction(),
    }
}
