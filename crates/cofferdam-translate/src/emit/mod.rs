//! Writes the translation of a region, one guest instruction at a time.

mod control;
mod operand;
mod returns;
mod special;
mod stack;
mod wild;

use std::mem::offset_of;

use iced_x86::Instruction;

use crate::assembler::{Assembler, Label, Place, Position, Unencodable, Width};
use crate::checks::{self, Check};
use crate::frame::{BORROWABLE, HOLDERS, RAX, RCX, RDX, Reg, Regs, Stretch, spill_offset};
use crate::region::{Flow, Node, Region};
use crate::{
    Block, Cells, Code, Frame, Mark, Reason, STACK_RESERVE, Surroundings, TABLE_ENTRY_BYTES,
    Translation, allow,
};

/// How far ahead to look for the register that is needed last.
const LOOKAHEAD: usize = 96;

pub(crate) struct Emitter<'a> {
    code: Code<'a>,
    region: &'a Region,
    surroundings: &'a dyn Surroundings,
    asm: Assembler,
    /// The leaders that something has branched to or fallen into, by node.
    leaders: Vec<Option<(Label, Frame)>>,
    marks: Vec<(Position, Mark)>,
    blocks: Vec<(u32, Position, Frame)>,
    cold: control::Cold,
    doubts: Vec<wild::Doubt>,
    checks: Vec<Check>,
    /// The first check that has not been written, of the nodes that are being written.
    next_check: usize,

    /// The node being translated.
    index: usize,
    frame: Frame,
    borrowed: Regs,
    x87_claimed: bool,
    checks_returns: bool,
}

impl<'a> Emitter<'a> {
    pub fn new(
        code: Code<'a>,
        region: &'a Region,
        surroundings: &'a dyn Surroundings,
        at: u32,
    ) -> Self {
        let mut asm = Assembler::new(at, region.nodes.len() * 12 + 64);
        let mut leaders = vec![None; region.nodes.len()];
        leaders[0] = Some((asm.label(), Frame::STANDARD));
        Self {
            code,
            region,
            surroundings,
            leaders,
            asm,
            marks: Vec::with_capacity(region.nodes.len() + 8),
            blocks: Vec::with_capacity(region.leaders.len()),
            cold: control::Cold::default(),
            doubts: Vec::new(),
            checks: checks::plan(region, surroundings.is_untouched()),
            next_check: 0,
            index: 0,
            frame: Frame::STANDARD,
            borrowed: Regs::default(),
            x87_claimed: false,
            checks_returns: surroundings.checks_returns(),
        }
    }

    pub fn run(mut self) -> Translation {
        self.mark(Stretch::Inside);
        self.asm.align(TABLE_ENTRY_BYTES);
        self.asm.load(Width::Qword, RCX, Place::Private(-8));
        let mut falls_in = true;
        for (index, node) in self.region.nodes[..self.region.laid_out].iter().enumerate() {
            self.index = index;
            if node.is_leader {
                self.begin_block(falls_in);
            }
            if !node.tail.is_empty() {
                self.translate_with_tail();
                falls_in = false;
                continue;
            }
            self.translate_or_trap();
            falls_in = node.flow.falls_through();
            if let Some(next) = self.region.detached_successor(index) {
                self.mark_at(next, Stretch::Start);
                self.jump(next);
                falls_in = false;
            }
        }
        self.write_cold_code();
        self.write_doubts();

        let assembly = self.asm.finish();
        let block = |&(address, position, frame)| {
            (address, Block { host: assembly.offset(position), frame })
        };
        let blocks: Vec<_> = self.blocks.iter().map(block).collect();
        let mark = |&(position, mark)| Mark { host: assembly.offset(position), ..mark };
        let marks = self.marks.iter().map(mark).collect();
        let entry = blocks[0].1.host;
        let original_bytes = self.region.nodes.iter().map(|node| node.instruction.len()).sum();
        let (bytes, links, span) = (assembly.bytes, assembly.links, self.region.span());
        let relocations = assembly.relocations;
        Translation { bytes, original_bytes, span, entry, blocks, links, marks, relocations }
    }

    fn node(&self) -> &'a Node {
        &self.region.nodes[self.index]
    }

    fn instruction(&self) -> &'a Instruction {
        &self.node().instruction
    }

    fn begin_block(&mut self, falls_in: bool) {
        let node = self.node();
        let known = self.leaders[self.index].filter(|_| !falls_in);
        self.frame.probed &= falls_in;
        let (label, frame) = known.unwrap_or_else(|| self.leader(self.index, false));
        if falls_in && self.frame != frame {
            self.mark(Stretch::Start);
            self.conform(frame);
        }
        self.frame = frame;
        // Compilers align the loops that they expect to be hot.
        if self.index > 0 && node.starts_loop && node.address().is_multiple_of(16) {
            self.mark(Stretch::Start);
            self.asm.align(0);
        }
        self.asm.bind(label);
        self.blocks.push((node.address(), self.asm.position(), frame));
        self.x87_claimed = false;
    }

    /// The label of a leader and the frame that it expects, which its first visitor chooses.
    fn leader(&mut self, index: usize, is_written: bool) -> (Label, Frame) {
        let best_holder = self.region.nodes[index].best_holder;
        let holder = best_holder.unwrap_or(self.frame.holder);
        // Settling the prologue's pushes once spares every later join, and keeps offsets short.
        let delta = match (self.frame.delta, self.region.usual_delta) {
            (..0, Some(usual)) => usual,
            (_, Some(usual)) if best_holder.is_some() => usual,
            (..=-128, None) => 0,
            (delta, _) => delta,
        };
        let fresh = || (self.asm.label(), Frame { holder, delta, ..self.frame });
        let leader = self.leaders[index].get_or_insert_with(fresh);
        leader.1.probed &= is_written || self.frame.probed;
        *leader
    }

    fn translate_with_tail(&mut self) {
        let node = self.node();
        if node.flow.falls_through() {
            self.translate_or_trap();
        }
        let first = checks::first_of(&self.checks, node.tail.start);
        let next_check = std::mem::replace(&mut self.next_check, first);
        for index in node.tail.clone() {
            self.index = index;
            self.translate_or_trap();
        }
        self.next_check = next_check;
    }

    fn translate_or_trap(&mut self) {
        let (position, marks, frame) = (self.asm.position(), self.marks.len(), self.frame);
        let doubts = self.doubts.len();
        if self.translate().is_err() {
            self.doubts.truncate(doubts);
            self.asm.rewind(position);
            self.marks.truncate(marks);
            (self.frame, self.borrowed) = (frame, Regs::default());
            self.mark(Stretch::Start);
            self.exit(Reason::Trap);
        }
    }

    fn translate(&mut self) -> Result<(), Unencodable> {
        let node = self.node();
        if allow::is_hint(&node.instruction) {
            return Ok(());
        }
        if self.checks_returns {
            self.before_checked();
        }
        if node.named.has(self.frame.holder) && !matches!(node.flow, Flow::Exit(_)) {
            self.mark(Stretch::Start);
            self.conform(Frame { holder: self.next_holder(), ..self.frame });
        }
        self.check_addresses();
        if node.flow == Flow::Next {
            if !self.x87_claimed && allow::uses_x87(&node.instruction) {
                self.mark(Stretch::Start);
                self.asm.call_through(Place::Cell(offset_of!(Cells, claim_x87)));
                self.x87_claimed = true;
            }
            if allow::uses_mxcsr(&node.instruction) {
                self.mark(Stretch::Start);
                self.asm.store_constant(
                    Width::Dword,
                    Place::Cell(offset_of!(Cells, uses_mxcsr)),
                    1,
                );
            }
            if self.is_harmless() {
                self.copy();
                return Ok(());
            }
        }
        self.mark(Stretch::Start);
        match node.flow {
            Flow::Next => self.computation()?,
            Flow::Branch(target) => self.branch(target),
            Flow::Jump(target) => self.tail_call_or_jump(target),
            Flow::Call(target) => self.call(target),
            Flow::IndirectJump => self.indirect_jump()?,
            Flow::IndirectCall => self.indirect_call()?,
            Flow::Return => self.ret(),
            Flow::Exit(reason) => self.exit(reason),
        }
        self.give_back();
        if self.checks_returns && node.flow == Flow::Next {
            self.after_checked();
        }
        Ok(())
    }

    fn computation(&mut self) -> Result<(), Unencodable> {
        if self.instruction().is_stack_instruction() {
            self.stack_instruction()
        } else if self.fold_stack_adjustment() {
            Ok(())
        } else if let Some(done) = self.special() {
            done
        } else if self.prefixed() {
            Ok(())
        } else {
            self.confined(*self.instruction())
        }
    }

    /// Copies the instruction, as part of the stretch before it if that was copied too.
    fn copy(&mut self) {
        let previous = self.index.checked_sub(1).map(|index| &self.region.nodes[index].instruction);
        let continues = self.marks.last().is_some_and(|(_, mark)| mark.kind == Stretch::Copied)
            && !self.node().is_leader
            && previous.is_some_and(|previous| !allow::is_hint(previous));
        if !continues {
            self.mark(Stretch::Copied);
        }
        self.copy_bytes();
    }

    fn copy_bytes(&mut self) {
        let instruction = self.instruction();
        self.asm.first_of(self.code.from(instruction.ip32()), instruction.len());
    }

    fn mark(&mut self, kind: Stretch) {
        self.mark_at(self.node().address(), kind);
    }

    fn mark_at(&mut self, guest: u32, kind: Stretch) -> &mut Mark {
        let (frame, borrowed, based) = (self.frame, self.borrowed, Regs::default());
        let position = self.asm.position();
        self.marks.pop_if(|(last, _)| *last == position);
        self.marks.push((position, Mark { host: 0, guest, frame, borrowed, based, kind }));
        let last = self.marks.len() - 1;
        &mut self.marks[last].1
    }

    /// The holder that the code ahead needs last.
    fn next_holder(&self) -> Reg {
        let mut spare =
            HOLDERS.into_iter().fold(Regs::default(), Regs::with).without(self.node().named);
        for node in self.region.nodes[self.index..].iter().take(LOOKAHEAD) {
            match spare.without(node.evicted) {
                left if left == Regs::default() => break,
                left => spare = left,
            }
        }
        let mut choices = self.node().best_holder.into_iter().chain(HOLDERS);
        choices.find(|&holder| spare.has(holder)).expect("no instruction names eight registers")
    }

    /// Moves the stack pointer to where `frame` has it. Changes no flag.
    fn conform(&mut self, frame: Frame) {
        let (from, to) = (self.frame.holder, frame.holder);
        let displaced =
            |holder| Place::Cell(offset_of!(Cells, displaced) + 8 * usize::from(holder));
        if frame.probed && !self.frame.probed {
            self.asm.store(Width::Dword, Place::Private(-(STACK_RESERVE as i32)), RAX);
        }
        if from != to {
            self.asm.store(Width::Qword, displaced(to), to);
        }
        if from != to || self.frame.delta != frame.delta {
            self.asm.copy_plus(to, from, self.frame.delta - frame.delta);
        }
        if from != to {
            self.asm.load(Width::Qword, from, displaced(from));
        }
        self.frame = frame;
    }

    /// The guest's stack, `offset` bytes above its stack pointer.
    fn stack(&self, offset: i32) -> Place {
        Place::Guest(self.frame.holder, self.frame.delta + offset)
    }

    /// Borrows, until the instruction ends, a register that it does not use even implicitly.
    fn borrow_spare(&mut self) -> Reg {
        let is_free = |&register: &Reg| {
            ![RAX, RCX, RDX, self.frame.holder].contains(&register)
                && !self.node().named.has(register)
                && !self.borrowed.has(register)
        };
        let spare =
            BORROWABLE.into_iter().find(is_free).expect("no sequence needs seven registers");
        self.borrow(spare)
    }

    fn borrow(&mut self, register: Reg) -> Reg {
        self.asm.store(Width::Qword, Place::Private(spill_offset(register)), register);
        self.borrowed = self.borrowed.with(register);
        self.mark(Stretch::Inside);
        register
    }

    fn give_back(&mut self) {
        if self.borrowed != Regs::default() {
            for register in std::mem::take(&mut self.borrowed).iter() {
                self.asm.load(Width::Qword, register, Place::Private(spill_offset(register)));
            }
        }
    }
}
