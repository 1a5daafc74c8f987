//! The addresses that an instruction is sure to touch, as the guest computes them: in 64 bits.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::allow;
use crate::frame::{RDI, RSI, Reg};
use crate::region::number;

/// `[base + (index << shift) + displacement]`.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub base: Option<Reg>,
    pub index: Option<Reg>,
    pub shift: u8,
    pub displacement: i32,
    pub unless: Unless,
    /// True for a first operand that the instruction writes.
    pub is_store: bool,
}

/// When the instruction touches nothing after all, so that any address is right.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unless {
    Never,
    NoCount,
    /// The low 16 bits of this mask register are zero.
    EmptyMask(u8),
}

impl Access {
    /// What operand number `operand` touches, if that depends on 64-bit registers and nothing else.
    #[inline]
    pub fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        let string = |pointer| Self {
            base: Some(pointer),
            index: None,
            shift: 0,
            displacement: 0,
            unless: match instruction.has_rep_prefix() || instruction.has_repne_prefix() {
                true => Unless::NoCount,
                false => Unless::Never,
            },
            is_store: operand == 0 && !only_reads(instruction),
        };
        match instruction.op_kind(operand) {
            OpKind::MemorySegRSI => Some(string(RSI)),
            OpKind::MemoryESRDI => Some(string(RDI)),
            OpKind::Memory => Self::named(instruction, operand),
            _ => None,
        }
    }

    fn named(instruction: &Instruction, operand: u32) -> Option<Self> {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let is_wide = |register: Register| register == Register::None || register.is_gpr64();
        if !is_wide(base)
            || !is_wide(index)
            || (base, index) == (Register::None, Register::None)
            || instruction.segment_prefix() == Register::FS
            || may_not_touch(instruction)
        {
            return None;
        }
        let unless = match instruction.op_mask() {
            Register::None => Unless::Never,
            // With fewer elements, some of the 16 bits stand for none.
            _ if instruction.memory_size().element_count() < 16 => return None,
            mask => Unless::EmptyMask(mask.number() as u8),
        };
        Some(Self {
            base: number(base),
            index: number(index),
            shift: instruction.memory_index_scale().ilog2() as u8,
            displacement: instruction.memory_displacement32() as i32,
            unless,
            is_store: operand == 0 && !only_reads(instruction),
        })
    }
}

/// True if the instruction only reads its first operand. Only common instructions are recognised.
pub(crate) fn only_reads(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Cmp | Test | Bt | Push | Call | Jmp | Mul | Div | Idiv | Fld)
}

/// True if the instruction can succeed although nothing is at the address of its operand.
#[rustfmt::skip]
fn may_not_touch(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Lea | Prefetch | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchw
        | Prefetchwt1 | Vmaskmovpd | Vmaskmovps | Vpmaskmovd | Vpmaskmovq => true,
        Bt | Btc | Btr | Bts => instruction.op1_kind() == OpKind::Register,
        _ => allow::is_hint(instruction),
    }
}
