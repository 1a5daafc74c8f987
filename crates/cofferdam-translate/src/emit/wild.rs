//! Makes an address that lies outside the slot a fault, before it is cut to 32 bits.
//!
//! A quick comparison of one register lets nearly all good addresses through. Whatever fails it is
//! added up in full, out of line, so no good address ever faults.

use std::mem::offset_of;

use super::Emitter;
use super::control::{JRCXZ, RET};
use crate::access::{Access, Unless};
use crate::assembler::{ADDRESS_32, Branch, Destination, GS, Label, Place, Width};
use crate::checks::Check;
use crate::flags::{self, Origin};
use crate::frame::{RCX, RSP, Stretch};
use crate::vetted::Test;
use crate::{Cells, FAR_OFFSET, Frame};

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
    /// The access and the way back, unless the address is wild for certain.
    second_look: Option<(Access, Label)>,
}

impl Emitter<'_> {
    /// Comes before each instruction, once the holder is out of its way.
    pub(super) fn check_addresses(&mut self) {
        let index = self.index;
        while let Some(&check) = self.checks.front().filter(|check| check.node == index) {
            self.checks.pop_front();
            self.mark(Stretch::Start);
            match flags::are_live(self.code, self.node().address(), Origin::Return) {
                true => self.check_in_full(check.access),
                false => self.check_quickly(check),
            }
        }
    }

    fn check_quickly(&mut self, Check { access, tests, .. }: Check) {
        let label = self.asm.label();
        for test in tests.into_iter().flatten() {
            let (last, far) = (offset_of!(Cells, last_address), offset_of!(Cells, far_offset));
            match test {
                Test::Pointer(register) => self.asm.compare_wide(register, Place::Cell(last)),
                Test::Offset(register) => self.asm.compare_wide(register, Place::Cell(far)),
                Test::Index(register, shift) => {
                    self.asm.compare_wide_constant(register, (FAR_OFFSET >> shift) as i32)
                }
            }
            let failed = if matches!(test, Test::Pointer(_)) { IF_ABOVE } else { IF_GREATER };
            self.asm.branch(failed, Destination::Label(label));
        }
        let is_certain = access.index.is_none()
            && access.displacement.unsigned_abs() < SHORT
            && access.unless == Unless::Never;
        let second_look = (!is_certain).then(|| (access, self.asm.label()));
        if let Some((_, back)) = second_look {
            self.asm.bind(back);
            self.x87_claimed = false;
        }
        self.doubts.push(Doubt { label, index: self.index, frame: self.frame, second_look });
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
        for &Doubt { label, index, frame, second_look } in &doubts {
            (self.index, self.frame) = (index, frame);
            self.asm.bind(label);
            match second_look {
                None => self.fault(),
                Some((access, back)) => {
                    self.mark(Stretch::Inside);
                    self.check_in_full(access);
                    self.asm.branch(Branch::Jump, Destination::Label(back));
                }
            }
        }
        // This code is never reached, but the verifier requires a piece to end in a jump or return.
        if doubts.last().is_some_and(|doubt| doubt.second_look.is_none()) {
            self.asm.raw(&[RET]);
        }
    }
}
