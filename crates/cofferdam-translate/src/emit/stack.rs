//! The guest's stack, which is memory like any other.

use std::mem::offset_of;

use iced_x86::{Code as Opcode, Instruction, Register};

use super::Emitter;
use super::operand::{qword, with_address};
use crate::assembler::{Place, Unencodable, Width};
use crate::flags::{self, Origin};
use crate::frame::{RBP, RSP, Reg, Stretch};
use crate::region::number;
use crate::{ALIGNMENT_CHECK, Cells, Frame};

/// Larger adjustments are carried out, so that no sum of deltas can overflow.
const MAX_DELTA: i64 = 1 << 24;

/// What `popf` may change: the status flags, direction, and the bit that detects `cpuid`.
const POPPED_FLAGS: u32 = 0x20_0cd5;

const GUEST_AC: Place = Place::Cell(offset_of!(Cells, alignment_check));

pub(super) const PUSHF: u8 = 0x9c;
pub(super) const POPF: u8 = 0x9d;

impl Emitter<'_> {
    pub(super) fn stack_instruction(&mut self) -> Result<(), Unencodable> {
        let instruction = self.instruction();
        let register = number(instruction.op0_register());
        match (instruction.code(), register) {
            (Opcode::Push_r64 | Opcode::Push_rm64, Some(source)) if source != RSP => {
                self.push(source)
            }
            (Opcode::Push_r64 | Opcode::Push_rm64, _) => {
                let value = self.borrow_spare();
                self.load_operand(value)?;
                self.push(value);
            }
            (Opcode::Pushq_imm8 | Opcode::Pushq_imm32, _) => {
                self.asm.store_constant(
                    Width::Qword,
                    self.stack(-8),
                    instruction.immediate(0) as u32,
                );
                self.frame.delta -= 8;
            }
            (Opcode::Pop_r64 | Opcode::Pop_rm64, Some(RSP)) => {
                self.pop(self.frame.holder);
                self.frame.delta = 0;
            }
            (Opcode::Pop_r64 | Opcode::Pop_rm64, Some(target)) => self.pop(target),
            // An `fs` operand would borrow, and so mark the frame, when the pop is half done.
            (Opcode::Pop_rm64, None) if instruction.segment_prefix() != Register::FS => {
                let value = self.borrow_spare();
                self.pop(value);
                self.confined(with_address(Opcode::Mov_rm64_r64, 1, qword(value), instruction))?;
            }
            (Opcode::Pushfq, _) => {
                let (value, ac) = (self.borrow_spare(), self.borrow_spare());
                // Stepping stops here, so the guest never sees the trap flag.
                self.mark(Stretch::Start);
                self.asm.raw(&[PUSHF]);
                self.asm.pop(value);
                self.asm.load(Width::Dword, ac, GUEST_AC);
                self.asm.lea(Width::Dword, value, Place::Indexed(value, ac, 0));
                self.push(value);
            }
            (Opcode::Popfq, _) => {
                let (value, ac) = (self.borrow_spare(), self.borrow_spare());
                self.pop(value);
                self.asm.load(Width::Dword, ac, Place::Register(value));
                self.asm.and(ac, ALIGNMENT_CHECK);
                self.asm.store(Width::Dword, GUEST_AC, ac);
                self.asm.and(value, POPPED_FLAGS);
                self.asm.push(value);
                self.asm.raw(&[POPF]);
            }
            (Opcode::Leaveq, _) => {
                self.set_stack_pointer(RBP);
                self.mark(Stretch::Inside);
                self.pop(RBP);
            }
            (Opcode::Enterq_imm16_imm8, _) if instruction.immediate8_2nd() == 0 => {
                self.push(RBP);
                self.asm.copy_plus(RBP, self.frame.holder, self.frame.delta);
                self.frame.delta -= i32::from(instruction.immediate16());
            }
            _ => return Err(Unencodable),
        }
        if i64::from(self.frame.delta).abs() > MAX_DELTA {
            self.conform(Frame { delta: 0, ..self.frame });
        }
        Ok(())
    }

    /// Handles the common ways to move or copy the stack pointer without settling the delta.
    pub(super) fn fold_stack_adjustment(&mut self) -> bool {
        use Opcode::*;
        let instruction = self.instruction();
        if !self.node().named.has(RSP) {
            return false;
        }
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        let immediate = || instruction.immediate(1) as i64;
        match (instruction.code(), number(target), number(source)) {
            (Add_rm64_imm8 | Add_rm64_imm32, Some(RSP), _) => self.adjust(immediate(), instruction),
            (Sub_rm64_imm8 | Sub_rm64_imm32, Some(RSP), _) => {
                self.adjust(-immediate(), instruction)
            }
            (Mov_r64_rm64 | Mov_rm64_r64, Some(RSP), Some(source)) if source != RSP => {
                self.set_stack_pointer(source);
                true
            }
            (Mov_r64_rm64 | Mov_rm64_r64, Some(target), Some(RSP)) if target != RSP => {
                self.asm.copy_plus(target, self.frame.holder, self.frame.delta);
                true
            }
            _ => false,
        }
    }

    fn adjust(&mut self, by: i64, instruction: &Instruction) -> bool {
        let delta = i64::from(self.frame.delta) + by;
        let folds = delta.abs() <= MAX_DELTA
            && !flags::are_live(self.code, instruction.next_ip32(), Origin::StackAdjustment);
        if folds {
            self.frame.delta = delta as i32;
        }
        folds
    }

    fn set_stack_pointer(&mut self, source: Reg) {
        self.asm.load(Width::Qword, self.frame.holder, Place::Register(source));
        self.frame.delta = 0;
    }

    fn push(&mut self, source: Reg) {
        self.asm.store(Width::Qword, self.stack(-8), source);
        self.frame.delta -= 8;
    }

    pub(super) fn pop(&mut self, target: Reg) {
        self.asm.load(Width::Qword, target, self.stack(0));
        self.frame.delta += 8;
    }
}
