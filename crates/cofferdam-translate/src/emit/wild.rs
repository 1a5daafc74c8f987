//! Makes an address that lies outside the slot a fault, before it is cut to 32 bits.
//!
//! A quick comparison of one register lets nearly all good addresses through. Whatever fails it gets
//! an exact look, out of line, so no good address ever faults.
//!
//! The comparison is with a constant, and a constant cannot be above 2 GiB. So pointers into the
//! upper half of the slot, where Regions are, take the second look. Comparing with a cell would
//! spare them that, but makes interpreters about 5% slower.

use std::mem::offset_of;

use super::Emitter;
use super::control::{JRCXZ, RET};
use crate::abi::FAR_OFFSET;
use crate::access::{Access, Unless};
use crate::assembler::{ADDRESS_32, Branch, Destination, GS, Label, Place, Width};
use crate::checks::Check;
use crate::flags::{self, Origin};
use crate::frame::{RCX, RSP, Reg, Stretch};
use crate::vetted::Test;
use crate::{Cells, Frame};

const IF_NOT_ABOVE: Branch = Branch::If(6);
const IF_ABOVE: Branch = Branch::If(7);
const IF_GREATER: Branch = Branch::If(15);

/// `mov al, gs:[0]`. Nothing is ever mapped there.
const FAULT: [u8; 7] = [GS, ADDRESS_32, 0xa0, 0, 0, 0, 0];

/// No displacement this short leads from outside the slot to anything that is mapped.
const SHORT: u32 = 4096;

/// Where a failed comparison leads.
pub(super) struct Doubt {
    label: Label,
    index: usize,
    frame: Frame,
    access: Access,
    back: Label,
}

impl Emitter<'_> {
    /// Comes before each instruction, once the holder is out of its way.
    pub(super) fn check_addresses(&mut self) {
        let index = self.index;
        while let Some(&check) =
            self.checks.get(self.next_check).filter(|check| check.node == index)
        {
            self.next_check += 1;
            self.mark(Stretch::Start);
            match flags::are_live(self.code, self.node().address(), Origin::Return) {
                true => self.check_in_full(check.access),
                false => self.check_quickly(check),
            }
        }
    }

    fn check_quickly(&mut self, Check { access, tests, .. }: Check) {
        let (label, back) = (self.asm.label(), self.asm.label());
        for test in tests.into_iter().flatten() {
            let (register, limit, failed) = match test {
                Test::Pointer(register) => (register, i32::MAX, IF_ABOVE),
                Test::Offset(register) => (register, i32::MAX, IF_GREATER),
                Test::Index(register, shift) => {
                    (register, (FAR_OFFSET >> shift) as i32, IF_GREATER)
                }
            };
            self.asm.compare_wide_constant(register, limit);
            self.asm.branch(failed, Destination::Label(label));
        }
        self.asm.bind(back);
        self.x87_claimed = false;
        self.doubts.push(Doubt { label, index: self.index, frame: self.frame, access, back });
    }

    /// Faults unless the upper half of the address is zero. Changes no flag.
    fn check_in_full(&mut self, access: Access) {
        let Access { base, index, shift, displacement, unless, .. } = access;
        let good = self.asm.label();
        self.borrow(RCX);
        if unless == Unless::NoCount {
            self.asm.branch(JRCXZ, Destination::Label(good));
        }
        let (base, delta) = match base {
            Some(RSP) => (Some(self.frame.holder), self.frame.delta),
            base => (base, 0),
        };
        let index = index.map(|index| (index, shift));
        let (displacement, rest) =
            displacement.checked_add(delta).map_or((displacement, delta), |sum| (sum, 0));
        self.asm.lea(Width::Qword, RCX, Place::Any(base, index, displacement));
        if rest != 0 {
            self.asm.copy_plus(RCX, RCX, rest);
        }
        // `bswap rcx`, and the prefix of `jecxz`.
        self.asm.raw(&[0x48, 0x0f, 0xc9, ADDRESS_32]);
        self.asm.branch(JRCXZ, Destination::Label(good));
        if let Unless::EmptyMask(mask) = unless {
            // `kmovw ecx, mask`.
            self.asm.raw(&[0xc5, 0xf8, 0x93, 0xc8 | mask]);
            self.asm.branch(JRCXZ, Destination::Label(good));
        }
        self.fault();
        self.asm.bind(good);
        self.mark(Stretch::Inside);
        self.give_back();
        self.x87_claimed = false;
    }

    fn fault(&mut self) {
        self.mark(Stretch::Wild);
        self.asm.raw(&FAULT);
    }

    pub(super) fn write_doubts(&mut self) {
        let doubts = std::mem::take(&mut self.doubts);
        for &Doubt { label, index, frame, access, back } in &doubts {
            (self.index, self.frame) = (index, frame);
            self.asm.bind(label);
            self.mark(Stretch::Inside);
            if let Some(pointer) = sole_pointer(access) {
                self.asm.compare_wide(pointer, Place::Cell(offset_of!(Cells, last_address)));
                self.asm.branch(IF_NOT_ABOVE, Destination::Label(back));
                self.fault();
            } else {
                self.check_in_full(access);
                self.asm.branch(Branch::Jump, Destination::Label(back));
            }
        }
        // This code is never reached, but the verifier requires a piece to end in a jump or return.
        if doubts.last().is_some_and(|doubt| sole_pointer(doubt.access).is_some()) {
            self.asm.raw(&[RET]);
        }
    }
}

/// The base of an access that is wild exactly if that register lies outside the slot.
fn sole_pointer(access: Access) -> Option<Reg> {
    let is_plain = access.index.is_none()
        && access.displacement.unsigned_abs() < SHORT
        && access.unless == Unless::Never;
    access.base.filter(|_| is_plain)
}
