//! Branches, calls and returns.
//!
//! A call stores the guest's return address on the guest's stack, then makes a real call. A return
//! is a real `ret`, which the CPU predicts. The code that it lands on checks that the guest's
//! return address is the one that it was written for. If not (after `longjmp`, say), it returns
//! again, and so on up to the host's sentinel, which looks the address up.

use std::mem::offset_of;

use iced_x86::ConditionCode;
use rustc_hash::FxHashMap;

use super::Emitter;
use crate::assembler::{ADDRESS_32, Branch, Destination, Label, Place, Unencodable, Width};
use crate::code::fixed_slot;
use crate::flags::{self, Origin};
use crate::frame::{R11, RCX, RSP, Reg, Regs, Stretch, spill_offset};
use crate::region::number;
use crate::relocation::Relocation;
use crate::{Cells, Frame, Reason};

pub(super) const RET: u8 = 0xc3;
pub(super) const JRCXZ: Branch = Branch::Short(0xe3);
const IF_EQUAL: Branch = Branch::If(4);
const IF_NOT_EQUAL: Branch = Branch::If(5);

const TARGET: Place = Place::Cell(offset_of!(Cells, target));
const LOOK_UP: Place = Place::Cell(offset_of!(Cells, look_up));

/// Either way, the target finds the guest's `rcx` 8 bytes below its own stack pointer.
const RCX_AT_JUMP: Place = Place::Private(-8);
const RCX_AT_CALL: Place = Place::Private(-16);

/// Code that rarely runs, kept for the end of the region.
#[derive(Default)]
pub(super) struct Cold {
    pieces: Vec<(Label, u32, Piece)>,
    /// By target, and whether that is a guess at another file's function.
    stubs: FxHashMap<(u32, bool), Label>,
    /// The label of the next `ret` to be written, if a landing is waiting for one.
    next_ret: Option<Label>,
}

enum Piece {
    /// Leaves for a guest address that has no translation here.
    Stub,
    /// Likewise, for a guess at a function of another file, which moves apart from this one.
    GuessStub { guess: u32 },
    /// Changes frame on the way to a guest address.
    Edge { from: Frame, to: Frame, destination: Destination },
    /// The table has nothing for the address in `target`.
    MissedCall { target: Reg, borrowed: Regs, landing: Label },
    /// A guess at the pointer in `slot` was wrong. A call goes on at its landing.
    WrongGuess { slot: u32, landing: Option<Label> },
}

impl Emitter<'_> {
    pub(super) fn jump(&mut self, target: u32) {
        let (destination, frame) = self.edge(target);
        self.conform(frame);
        self.asm.branch(Branch::Jump, destination);
    }

    pub(super) fn tail_call_or_jump(&mut self, target: u32) {
        match self.code.plt_slot(target) {
            Some(slot) => self.jump_through_slot(slot),
            None => self.jump(target),
        }
    }

    pub(super) fn branch(&mut self, target: u32) {
        let instruction = self.instruction();
        if !instruction.is_jcc_short_or_near() {
            return self.counted_branch(target);
        }
        let condition = Branch::If(instruction.condition_code() as u8 - ConditionCode::o as u8);
        let (destination, to) = self.edge(target);
        let closes_loop = self.region.leaders.get(&target).is_some_and(|&index| {
            index <= self.index && self.region.nodes[index].best_holder == self.node().best_holder
        });
        // A tail is the usual way on, so its branches are not.
        let is_rare = self.index >= self.region.laid_out && to != self.frame;
        if to.holder == self.frame.holder && !is_rare || closes_loop {
            let probed = self.frame.probed || to.probed;
            self.conform(Frame { probed, ..to });
            self.asm.branch(condition, destination);
        } else {
            let edge = self.defer(target, Piece::Edge { from: self.frame, to, destination });
            self.asm.branch(condition, Destination::Label(edge));
        }
    }

    /// `jrcxz` and `loop`, which have no long form.
    fn counted_branch(&mut self, target: u32) {
        let bytes = self.code.bytes_of(self.instruction());
        let (prefixes, opcode) = (&bytes[..bytes.len() - 2], bytes[bytes.len() - 2]);
        let (taken, not_taken, frame) = (self.asm.label(), self.asm.label(), self.frame);
        if prefixes.contains(&ADDRESS_32) {
            self.asm.raw(&[ADDRESS_32]);
        }
        self.asm.branch(Branch::Short(opcode), Destination::Label(taken));
        self.asm.branch(Branch::Jump, Destination::Label(not_taken));
        self.asm.bind(taken);
        self.mark_at(target, Stretch::Start);
        self.jump(target);
        self.asm.bind(not_taken);
        (self.frame, self.x87_claimed) = (frame, false);
    }

    pub(super) fn call(&mut self, target: u32) {
        if let Some(slot) = self.code.plt_slot(target) {
            return self.call_through_slot(slot);
        }
        self.push_return_address();
        let destination = self.callee(target);
        self.conform(Frame::STANDARD);
        self.asm.branch(Branch::Call, destination);
        self.land();
    }

    pub(super) fn indirect_call(&mut self) -> Result<(), Unencodable> {
        if let Some(slot) = fixed_slot(self.instruction()) {
            self.call_through_slot(slot);
            return Ok(());
        }
        self.probe();
        let target = self.target_in_register()?;
        self.push_return_address();
        let landing = self.asm.label();
        self.call_register(target, landing);
        self.asm.bind(landing);
        self.land();
        Ok(())
    }

    pub(super) fn indirect_jump(&mut self) -> Result<(), Unencodable> {
        match fixed_slot(self.instruction()) {
            Some(slot) => self.jump_through_slot(slot),
            None => {
                let target = self.target_in_register()?;
                self.jump_to_register(target);
            }
        }
        Ok(())
    }

    pub(super) fn ret(&mut self) {
        if self.instruction().op_count() == 0 {
            self.conform(Frame::STANDARD);
            self.write_ret();
        } else {
            let target = self.borrow_spare();
            self.pop(target);
            self.frame.delta += i32::from(self.instruction().immediate16());
            self.jump_to_register(target);
        }
    }

    pub(super) fn exit(&mut self, reason: Reason) {
        let instruction = self.instruction();
        let target =
            if reason == Reason::Trap { instruction.ip32() } else { instruction.next_ip32() };
        self.conform(Frame::STANDARD);
        self.asm.store_address(Width::Dword, TARGET, target);
        self.asm.store_constant(
            Width::Dword,
            Place::Cell(offset_of!(Cells, reason)),
            reason as u32,
        );
        self.asm.jump_through(Place::Cell(offset_of!(Cells, exit)));
    }

    /// Where a jump to `target` goes, and the frame that it must bring.
    fn edge(&mut self, target: u32) -> (Destination, Frame) {
        if let Some(&index) = self.region.leaders.get(&target) {
            let (label, frame) = self.leader(index, index <= self.index);
            (Destination::Label(label), frame)
        } else if let Some(block) = self.surroundings.block(target) {
            (Destination::Host(block.host), block.frame)
        } else {
            (self.stub(target, false), Frame::STANDARD)
        }
    }

    /// Code for `target` that expects the standard frame.
    fn callee(&mut self, target: u32) -> Destination {
        if target == self.region.nodes[0].address() {
            return Destination::Label(self.leader(0, true).0);
        }
        match self.surroundings.block(target) {
            Some(block) if block.frame == Frame::STANDARD => Destination::Host(block.host),
            _ => self.stub(target, false),
        }
    }

    fn stub(&mut self, target: u32, is_guess: bool) -> Destination {
        let known = self.cold.stubs.get(&(target, is_guess)).copied();
        let stub = known.unwrap_or_else(|| match is_guess {
            true => self.defer(self.node().address(), Piece::GuessStub { guess: target }),
            false => self.defer(target, Piece::Stub),
        });
        self.cold.stubs.insert((target, is_guess), stub);
        match self.surroundings.is_linkable(target) {
            true => Destination::Link(stub, target),
            false => Destination::Label(stub),
        }
    }

    fn probe(&mut self) {
        self.conform(Frame { probed: true, ..self.frame });
    }

    fn push_return_address(&mut self) {
        let address = self.instruction().next_ip32();
        self.probe();
        if i32::try_from(address).is_ok() {
            self.asm.store_address(Width::Qword, self.stack(-8), address);
        } else {
            self.asm.store_address(Width::Dword, self.stack(-8), address);
            self.asm.store_constant(Width::Dword, self.stack(-4), 0);
        }
        self.frame.delta -= 8;
    }

    fn land(&mut self) {
        let expected = self.instruction().next_ip32();
        self.frame = Frame::STANDARD;
        // A fault here belongs to some `ret`, and nothing says which.
        self.mark_at(0, Stretch::Inside);
        if flags::are_live(self.code, expected, Origin::Return) {
            let matches = self.asm.label();
            let saved = Place::Private(spill_offset(RCX));
            self.asm.store(Width::Qword, saved, RCX);
            self.asm.load(Width::Dword, RCX, self.stack(0));
            self.asm.lea(Width::Dword, RCX, Place::Sum(RCX, expected.wrapping_neg() as i32));
            // Only an address this low has a shorter encoding, and no code lies there.
            match expected > 128 {
                true => self.asm.relocate(0, Relocation::Negated),
                false => self.asm.pin(),
            }
            self.asm.branch(JRCXZ, Destination::Label(matches));
            self.asm.load(Width::Qword, RCX, saved);
            self.write_ret();
            self.asm.bind(matches);
            self.asm.load(Width::Qword, RCX, saved);
        } else {
            let ret = *self.cold.next_ret.get_or_insert_with(|| self.asm.label());
            self.asm.compare(self.stack(0), expected);
            self.asm.relocate(0, Relocation::Address);
            self.asm.branch(IF_NOT_EQUAL, Destination::Label(ret));
        }
        self.frame = Frame { delta: 8, holder: R11, probed: true };
        self.x87_claimed = false;
    }

    fn write_ret(&mut self) {
        if let Some(label) = self.cold.next_ret.take() {
            self.asm.bind(label);
        }
        self.asm.raw(&[RET]);
    }

    /// A call to another library: direct, for as long as the pointer holds what we guess.
    fn call_through_slot(&mut self, slot: u32) {
        let landing = self.asm.label();
        self.probe();
        if let Some(guess) = self.surroundings.likely_target(slot) {
            self.push_return_address();
            let destination = self.check_guess(slot, guess, Some(landing));
            self.asm.branch(Branch::Call, destination);
        } else {
            let target = self.load_slot(slot);
            self.push_return_address();
            self.call_register(target, landing);
        }
        self.asm.bind(landing);
        self.land();
    }

    fn jump_through_slot(&mut self, slot: u32) {
        if let Some(guess) = self.surroundings.likely_target(slot) {
            let destination = self.check_guess(slot, guess, None);
            self.asm.branch(Branch::Jump, destination);
        } else {
            let target = self.load_slot(slot);
            self.jump_to_register(target);
        }
    }

    fn check_guess(&mut self, slot: u32, guess: u32, landing: Option<Label>) -> Destination {
        let wrong = self.defer(self.node().address(), Piece::WrongGuess { slot, landing });
        self.conform(Frame::STANDARD);
        // A fault here finds the return address pushed already.
        self.mark_at(self.node().address(), Stretch::Inside).frame.delta = landing.map_or(0, |_| 8);
        self.asm.compare(Place::GuestAt(slot), guess);
        let is_foreign = self.code.from(guess).is_empty();
        self.asm.relocate(4, Relocation::Address);
        self.asm.relocate(0, if is_foreign { Relocation::Guess } else { Relocation::Address });
        self.asm.branch(IF_NOT_EQUAL, Destination::Label(wrong));
        if is_foreign { self.stub(guess, true) } else { self.callee(guess) }
    }

    fn load_slot(&mut self, slot: u32) -> Reg {
        let target = self.borrow_low();
        self.asm.load(Width::Dword, target, Place::GuestAt(slot));
        self.asm.relocate(0, Relocation::Address);
        target
    }

    /// The register with the target of an indirect branch: never `rcx`, `r11` or the holder.
    fn target_in_register(&mut self) -> Result<Reg, Unencodable> {
        match number(self.instruction().op0_register()) {
            Some(register) if ![RCX, RSP, R11].contains(&register) => Ok(register),
            _ => {
                let target = self.borrow_low();
                self.load_operand(target)?;
                Ok(target)
            }
        }
    }

    /// Borrows a register that no change of frame touches.
    fn borrow_low(&mut self) -> Reg {
        let target = self.borrow_spare();
        assert!(target < 8, "a branch names at most two of rsi, rdi and rbp");
        target
    }

    /// Leaves the target's translation, or zero, in `rcx`. Changes no flag.
    fn look_up(&mut self, target: Reg, saved_rcx: Place) {
        self.conform(Frame::STANDARD);
        self.asm.load(Width::Dword, target, Place::Register(target));
        self.asm.store(Width::Qword, saved_rcx, RCX);
        self.asm.load(Width::Qword, RCX, Place::Cell(offset_of!(Cells, table)));
        self.asm.load(Width::Qword, RCX, Place::Indexed(RCX, target, 3));
    }

    fn jump_to_register(&mut self, target: Reg) {
        let (miss, borrowed) = (self.asm.label(), self.borrowed);
        self.look_up(target, RCX_AT_JUMP);
        self.asm.branch(JRCXZ, Destination::Label(miss));
        self.give_back();
        self.asm.jump_through(Place::Register(RCX));
        self.asm.bind(miss);
        self.borrowed = borrowed;
        self.go_slowly(target, None);
    }

    fn call_register(&mut self, target: Reg, landing: Label) {
        let miss = Piece::MissedCall { target, borrowed: self.borrowed, landing };
        let miss = self.defer(self.node().address(), miss);
        self.look_up(target, RCX_AT_CALL);
        self.asm.test(RCX);
        self.asm.branch(IF_EQUAL, Destination::Label(miss));
        self.give_back();
        self.asm.call_through(Place::Register(RCX));
    }

    /// Hands the target to the host's look-up routine, which knows more than the table.
    fn go_slowly(&mut self, target: Reg, landing: Option<Label>) {
        self.asm.store(Width::Dword, TARGET, target);
        self.give_back();
        self.asm.load(Width::Qword, RCX, landing.map_or(RCX_AT_JUMP, |_| RCX_AT_CALL));
        match landing {
            Some(landing) => {
                self.asm.call_through(LOOK_UP);
                self.asm.branch(Branch::Jump, Destination::Label(landing));
            }
            None => self.asm.jump_through(LOOK_UP),
        }
    }

    fn defer(&mut self, guest: u32, piece: Piece) -> Label {
        let label = self.asm.label();
        self.cold.pieces.push((label, guest, piece));
        label
    }

    fn write_stub(&mut self, target: u32, relocation: Relocation) {
        let link = Place::Cell(offset_of!(Cells, link));
        self.asm.store_constant(Width::Dword, TARGET, target);
        self.asm.relocate(0, relocation);
        self.asm.jump_through(if self.surroundings.is_linkable(target) { link } else { LOOK_UP });
    }

    pub(super) fn write_cold_code(&mut self) {
        if self.cold.next_ret.is_some() {
            self.mark(Stretch::Inside);
            self.write_ret();
        }
        for (label, guest, piece) in std::mem::take(&mut self.cold.pieces) {
            self.asm.bind(label);
            self.frame = Frame::STANDARD;
            match piece {
                Piece::Stub => {
                    self.mark_at(guest, Stretch::Start);
                    self.write_stub(guest, Relocation::Address);
                }
                Piece::GuessStub { guess } => {
                    self.mark_at(guest, Stretch::Inside);
                    self.write_stub(guess, Relocation::Guess);
                }
                Piece::Edge { from, to, destination } => {
                    self.frame = from;
                    self.mark_at(guest, Stretch::Start);
                    self.conform(to);
                    self.asm.branch(Branch::Jump, destination);
                }
                Piece::MissedCall { target, borrowed, landing } => {
                    self.mark_at(guest, Stretch::Inside);
                    self.borrowed = borrowed;
                    self.go_slowly(target, Some(landing));
                }
                Piece::WrongGuess { slot, landing } => {
                    self.mark_at(guest, Stretch::Inside);
                    self.asm.store(Width::Qword, landing.map_or(RCX_AT_JUMP, |_| RCX_AT_CALL), RCX);
                    self.asm.load(Width::Dword, RCX, Place::GuestAt(slot));
                    self.asm.relocate(0, Relocation::Address);
                    self.go_slowly(RCX, landing);
                }
            }
        }
    }
}
