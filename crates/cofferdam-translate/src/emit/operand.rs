//! Ordinary instructions: confines the memory operand, and renames the stack pointer.

use std::mem::offset_of;

use iced_x86::{Code as Opcode, Instruction, Mnemonic, OpKind, Register};

use super::Emitter;
use crate::assembler::{ADDRESS_32, GS, Place, Unencodable, Width};
use crate::code::MAX_INSTRUCTION_BYTES;
use crate::frame::{RSP, Reg, Stretch};
use crate::region::number;
use crate::relocation::Relocation;
use crate::{Cells, Frame};

impl Emitter<'_> {
    /// True if the instruction can be copied: it touches no memory, `rsp` or `rip`.
    pub(super) fn is_harmless(&self) -> bool {
        let instruction = self.instruction();
        !self.node().named.has(RSP)
            && !instruction.is_stack_instruction()
            && !instruction.is_ip_rel_memory_operand()
            && (instruction.mnemonic() == Mnemonic::Lea || !instruction.op_kinds().any(is_memory))
    }

    /// Writes the instruction and returns true, if adding two prefixes is enough to confine it.
    pub(super) fn prefixed(&mut self) -> bool {
        let instruction = self.instruction();
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let is_implicit = instruction.op0_kind() == OpKind::MemorySegRDI;
        let suffices = (base.is_gpr64() || index.is_gpr64() || is_implicit)
            && !self.node().named.has(RSP)
            && !instruction.has_segment_prefix()
            && instruction.len() + 2 <= MAX_INSTRUCTION_BYTES;
        if suffices {
            self.asm.raw(&[GS, ADDRESS_32]);
            self.copy_bytes();
        }
        suffices
    }

    /// Writes `instruction`, which names no register that the guest's own does not.
    pub(super) fn confined(&mut self, mut instruction: Instruction) -> Result<(), Unencodable> {
        self.rename_stack_pointer(&mut instruction);
        if instruction.mnemonic() == Mnemonic::Lea {
            return self.lea(instruction);
        }
        if instruction.op_kinds().any(is_memory) {
            self.confine_operand(&mut instruction)?;
        }
        self.asm.instruction(&instruction)
    }

    /// Loads the value of the guest's first operand, a register or memory, into `register`.
    pub(super) fn load_operand(&mut self, register: Reg) -> Result<(), Unencodable> {
        let guest = self.instruction();
        match number(guest.op0_register()) {
            Some(RSP) => self.asm.copy_plus(register, self.frame.holder, self.frame.delta),
            Some(source) => self.asm.load(Width::Qword, register, Place::Register(source)),
            None => self.confined(with_address(Opcode::Mov_r64_rm64, 0, qword(register), guest))?,
        }
        Ok(())
    }

    /// Puts the guest address of the memory operand in a borrowed register.
    pub(super) fn address_in_register(&mut self) -> Result<Reg, Unencodable> {
        let spare = self.borrow_spare();
        let mut lea = with_address(Opcode::Lea_r32_m, 0, dword(spare), self.instruction());
        self.confine_operand(&mut lea)?;
        lea.set_segment_prefix(Register::None);
        self.asm.instruction(&lea)?;
        Ok(spare)
    }

    fn rename_stack_pointer(&mut self, instruction: &mut Instruction) {
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            if number(register) == Some(RSP) {
                if self.frame.delta != 0 {
                    self.conform(Frame { delta: 0, ..self.frame });
                    self.mark(Stretch::Start);
                }
                instruction.set_op_register(operand, resized(self.frame.holder, register.size()));
            }
        }
    }

    fn lea(&mut self, mut lea: Instruction) -> Result<(), Unencodable> {
        let (base, target) = (lea.memory_base(), lea.op0_register());
        if lea.is_ip_rel_memory_operand() {
            // Below zero, the guest's own arithmetic would have given a negative number.
            let address = lea.ip_rel_memory_address();
            let constant = match (target.size(), u32::try_from(address)) {
                (2, _) => {
                    Instruction::with2(Opcode::Mov_r16_imm16, target, address as u32 & 0xffff)
                }
                (8, Err(_)) => Instruction::with2(Opcode::Mov_r64_imm64, target, address),
                _ => Instruction::with2(
                    Opcode::Mov_r32_imm32,
                    target.full_register32(),
                    address as u32,
                ),
            };
            let constant = constant.map_err(|_| Unencodable)?;
            self.asm.instruction(&constant)?;
            match constant.code() {
                Opcode::Mov_r32_imm32 => self.asm.relocate(0, Relocation::Address),
                _ => self.asm.pin(),
            }
            self.asm.rely_on_positive(address as u32);
            return Ok(());
        }
        if number(base) == Some(RSP) {
            let displacement = lea.memory_displacement32() as i32;
            if displacement.checked_add(self.frame.delta).is_none() {
                self.conform(Frame { delta: 0, ..self.frame });
            }
            lea.set_memory_base(resized(self.frame.holder, base.size()));
            lea.set_memory_displacement64(i64::from(displacement + self.frame.delta) as u64);
            lea.set_memory_displ_size(1);
        }
        self.asm.instruction(&lea)
    }

    /// Turns the memory operand into `gs:` and a 32-bit address.
    fn confine_operand(&mut self, instruction: &mut Instruction) -> Result<(), Unencodable> {
        let index = instruction.memory_index();
        let is_explicit = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if !is_explicit || instruction.mnemonic() == Mnemonic::Xlatb {
            return Err(Unencodable);
        }
        let mut base = number(instruction.memory_base());
        let mut displacement = instruction.memory_displacement32();
        let on_stack = base == Some(RSP);
        if on_stack {
            base = Some(self.frame.holder);
            displacement = displacement.wrapping_add_signed(self.frame.delta);
        }
        if instruction.segment_prefix() == Register::FS {
            let is_plain_load = base.is_none()
                && index == Register::None
                && matches!(instruction.code(), Opcode::Mov_r64_rm64 | Opcode::Mov_r32_rm32);
            let target = number(instruction.op0_register()).filter(|&r| r != self.frame.holder);
            let sum = target.filter(|_| is_plain_load).unwrap_or_else(|| self.borrow_spare());
            self.asm.load(Width::Dword, sum, Place::Cell(offset_of!(Cells, thread_pointer)));
            if let Some(base) = base {
                self.asm.lea(Width::Dword, sum, Place::Indexed(sum, base, 0));
            }
            base = Some(sum);
        } else if on_stack && names_high_byte(instruction) {
            // `ah` and its kin cannot share an instruction with `r8` to `r15`.
            let copy = self.borrow_spare();
            self.asm.load(Width::Dword, copy, Place::Register(self.frame.holder));
            base = Some(copy);
        }
        if instruction.is_ip_rel_memory_operand() {
            self.asm.relocate_next_displacement();
        }
        instruction.set_segment_prefix(Register::GS);
        instruction.set_memory_base(base.map_or(Register::None, dword));
        instruction.set_memory_index(number(index).map_or(index, dword));
        instruction.set_memory_displacement32(displacement);
        instruction.set_memory_displ_size(base.map_or(4, |_| u32::from(displacement != 0)));
        Ok(())
    }
}

fn is_memory(kind: OpKind) -> bool {
    matches!(
        kind,
        OpKind::Memory | OpKind::MemorySegRSI | OpKind::MemorySegRDI | OpKind::MemoryESRDI
    )
}

fn names_high_byte(instruction: &Instruction) -> bool {
    let is_high =
        |operand| (Register::AH..=Register::BH).contains(&instruction.op_register(operand));
    (0..instruction.op_count()).any(is_high)
}

/// A two-operand instruction: `register` as operand number `operand`, and `guest`'s memory operand.
pub(super) fn with_address(
    code: Opcode,
    operand: u32,
    register: Register,
    guest: &Instruction,
) -> Instruction {
    let mut instruction = Instruction::new();
    instruction.set_code(code);
    instruction.set_op_register(operand, register);
    instruction.set_op_kind(1 - operand, OpKind::Memory);
    instruction.set_segment_prefix(guest.segment_prefix());
    instruction.set_memory_base(guest.memory_base());
    instruction.set_memory_index(guest.memory_index());
    instruction.set_memory_index_scale(guest.memory_index_scale());
    instruction.set_memory_displacement64(guest.memory_displacement64());
    instruction
}

/// Makes the memory operand `gs:[base]`.
pub(super) fn address_through(instruction: &mut Instruction, base: Reg) {
    instruction.set_segment_prefix(Register::GS);
    instruction.set_memory_base(dword(base));
    instruction.set_memory_index(Register::None);
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displacement64(0);
    instruction.set_memory_displ_size(0);
}

pub(super) fn qword(register: Reg) -> Register {
    resized(register, 8)
}

fn dword(register: Reg) -> Register {
    resized(register, 4)
}

pub(super) fn resized(register: Reg, bytes: usize) -> Register {
    let register = u32::from(register);
    match bytes {
        8 => Register::RAX + register,
        4 => Register::EAX + register,
        2 => Register::AX + register,
        _ if register < 4 => Register::AL + register,
        _ => Register::SPL + (register - 4),
    }
}
