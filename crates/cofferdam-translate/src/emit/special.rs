//! Instructions that reach further than their memory operand says.

use std::mem::offset_of;

use iced_x86::{Mnemonic, OpKind};

use super::Emitter;
use super::operand::{address_through, resized};
use super::stack::{POPF, PUSHF};
use crate::assembler::{Place, Unencodable, Width};
use crate::frame::{RAX, RDI, RDX, RSI, RSP, Regs, Stretch};
use crate::region::number;
use crate::{Cells, XSAVE_COMPONENTS, allow};

impl Emitter<'_> {
    /// Writes an instruction that reaches beyond its memory operand. `None` for any other.
    pub(super) fn special(&mut self) -> Option<Result<(), Unencodable>> {
        use Mnemonic::{Bt, Btc, Btr, Bts};
        let instruction = self.instruction();
        let is_bit_string = matches!(instruction.mnemonic(), Bt | Btc | Btr | Bts)
            && instruction.op0_kind() == OpKind::Memory
            && instruction.op1_kind() == OpKind::Register;
        if instruction.is_string_instruction() {
            Some(self.string())
        } else if is_bit_string {
            Some(self.bit_string())
        } else if allow::is_xsave(instruction) {
            Some(self.xsave())
        } else {
            None
        }
    }

    /// String instructions use host addresses. They move an element at a time, so they meet the
    /// unmapped pages at either end of the slot before they can leave it.
    fn string(&mut self) -> Result<(), Unencodable> {
        let instruction = self.instruction();
        let pointers = instruction.op_kinds().fold(Regs::default(), |pointers, kind| match kind {
            OpKind::MemorySegRSI => pointers.with(RSI),
            OpKind::MemoryESRDI => pointers.with(RDI),
            _ => pointers,
        });
        let slot = self.borrow(RDX);
        self.asm.load(Width::Qword, slot, Place::Cell(offset_of!(Cells, slot)));
        for pointer in pointers.iter() {
            self.asm.load(Width::Dword, pointer, Place::Register(pointer));
            self.asm.lea(Width::Qword, pointer, Place::Indexed(pointer, slot, 0));
        }
        // An interrupted `rep` can start again from its registers.
        self.mark_at(instruction.ip32(), Stretch::Start).based = pointers;
        self.asm.instruction(instruction)?;
        for pointer in pointers.iter() {
            self.asm.load(Width::Dword, pointer, Place::Register(pointer));
        }
        Ok(())
    }

    /// The bit number can reach any word, so it is split into an address and a bit of that word.
    fn bit_string(&mut self) -> Result<(), Unencodable> {
        let mut instruction = *self.instruction();
        let bytes = instruction.op1_register().size();
        let bits = 8 * bytes as u8;
        let source = number(instruction.op1_register()).filter(|&source| source != RSP);
        let source = Place::Register(source.ok_or(Unencodable)?);
        let address = self.address_in_register()?;
        let bit = self.borrow_spare();
        self.asm.raw(&[PUSHF]);
        self.asm.load(Width::Qword, bit, source);
        self.asm.shift_left(bit, 64 - bits);
        self.asm.shift_right_signed(bit, 64 - bits + bits.ilog2() as u8);
        self.asm.lea(Width::Dword, address, Place::Indexed(address, bit, bytes.ilog2() as u8));
        self.asm.load(Width::Dword, bit, source);
        self.asm.and(bit, u32::from(bits) - 1);
        self.asm.raw(&[POPF]);
        address_through(&mut instruction, address);
        instruction.set_op1_register(resized(bit, bytes));
        self.asm.instruction(&instruction)
    }

    /// Narrows the set of components, since `xrstor` could otherwise load PKRU.
    fn xsave(&mut self) -> Result<(), Unencodable> {
        let mut instruction = *self.instruction();
        let address = self.address_in_register()?;
        self.borrow(RAX);
        self.borrow(RDX);
        self.asm.raw(&[PUSHF]);
        self.asm.and(RAX, XSAVE_COMPONENTS);
        self.asm.and(RDX, 0);
        self.asm.raw(&[POPF]);
        address_through(&mut instruction, address);
        self.asm.instruction(&instruction)
    }
}
