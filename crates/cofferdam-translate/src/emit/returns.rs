//! Checked returns, an option. Each return address is also noted in the host's shadow of the
//! guest's memory, at the address of its place on the stack, and `ret` compares the two. Nothing
//! has to be unwound, so `longjmp`, exceptions and threads need no help.

use std::mem::offset_of;

use iced_x86::{Code as Opcode, FlowControl, Instruction, Mnemonic, Register};

use super::Emitter;
use crate::assembler::{Place, Width};
use crate::frame::{R11, RSI, Stretch};
use crate::region::Flow;
use crate::{Cells, Frame};

const WORD: Place = Place::Cell(offset_of!(Cells, return_address));

/// How far apart the two halves of a jump that is written as a return may be.
const REACH: usize = 16;

impl Emitter<'_> {
    /// Writes the code that precedes an instruction's translation. That code is safe to run twice.
    pub(super) fn before_checked(&mut self) {
        match self.node().flow {
            Flow::Call(_) | Flow::IndirectCall => {
                self.mark(Stretch::Start);
                self.asm.store_address(Width::Dword, WORD, self.instruction().next_ip32());
                self.asm.store_constant(
                    Width::Dword,
                    Place::Cell(offset_of!(Cells, return_address) + 4),
                    0,
                );
                self.shadow(8, offset_of!(Cells, note_return));
            }
            Flow::Return => {
                self.mark(Stretch::Start);
                self.take_top_word();
                let target = Place::Cell(offset_of!(Cells, target));
                self.asm.store_address(Width::Dword, target, self.node().address());
                self.shadow(0, offset_of!(Cells, check_return));
            }
            _ => {}
        }
    }

    /// Writes the code that follows an instruction's translation. `setcontext` and unwinders jump
    /// by pushing an address, or by switching to a stack that has one on top, and then returning.
    pub(super) fn after_checked(&mut self) {
        let instruction = self.instruction();
        let switches = matches!(instruction.code(), Opcode::Mov_r64_rm64 | Opcode::Mov_rm64_r64)
            && instruction.op0_register() == Register::RSP;
        if (switches || instruction.mnemonic() == Mnemonic::Push) && self.returns_next() {
            self.mark_at(instruction.next_ip32(), Stretch::Inside);
            self.take_top_word();
            self.shadow(0, offset_of!(Cells, note_return));
        }
    }

    /// True if the next instruction to use the stack or to branch is a `ret`.
    fn returns_next(&self) -> bool {
        let ends_search = |next: &Instruction| {
            next.flow_control() != FlowControl::Next
                || next.is_stack_instruction()
                || next.op0_register() == Register::RSP
        };
        let mut ahead = self.code.decoder(self.instruction().next_ip32()).into_iter().take(REACH);
        ahead.find(ends_search).is_some_and(|next| next.code() == Opcode::Retnq)
    }

    /// Copies the word on top of the guest's stack to its cell. Only the load can fault, and the
    /// register is as it was then.
    fn take_top_word(&mut self) {
        self.asm.store(Width::Qword, Place::Private(-8), RSI);
        self.asm.load(Width::Qword, RSI, self.stack(0));
        self.asm.store(Width::Qword, WORD, RSI);
        self.asm.load(Width::Qword, RSI, Place::Private(-8));
    }

    /// Calls a routine with `r11` at the word that lies `below` the guest's stack pointer.
    fn shadow(&mut self, below: i32, routine: usize) {
        self.conform(Frame { holder: R11, delta: below, probed: self.frame.probed });
        self.mark(Stretch::Inside);
        self.asm.call_through(Place::Cell(routine));
        self.x87_claimed = false;
    }
}
