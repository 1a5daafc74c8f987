//! Walking a copy of a guest's stack by the rules in `.eh_frame`.
//!
//! The rules, the registers and the stack are all untrusted. The walk reads nothing but the copy,
//! and stops at the first thing that makes no sense.

use cofferdam_os::error::Frame;
use gimli::{CfaRule, EvaluationResult, Location, Register, RegisterRule, UnwindContext};
use gimli::{UnwindExpression, Value};

use super::Crash;
use crate::arch::unwind::{
    GENERAL, IP, LINK_REGISTER, SP, ends_with_call, registers_before_signal,
};
use crate::arch::{RETURN_ADDRESS_BYTES, reg};
use crate::elf::UnwindEntry;

pub(super) const MAX_FRAMES: usize = 64;
/// A DWARF expression can loop. Those for the PLT and for signal frames take under a dozen steps.
const MAX_EXPRESSION_STEPS: u32 = 256;

/// The frames, and an address inside the instruction that each has in progress.
pub(super) fn backtrace(crash: &Crash) -> (Vec<Frame>, Vec<u64>) {
    let walk =
        std::iter::successors(Some(FrameRegisters::innermost(crash)), FrameRegisters::caller);
    walk.take(MAX_FRAMES).filter_map(|it| it.symbolize().zip(it.instruction())).unzip()
}

/// The registers of one frame.
#[derive(Clone, Copy)]
struct FrameRegisters<'a> {
    crash: &'a Crash,
    /// The registers by DWARF number, where they are known.
    registers: [Option<u64>; IP + 1],
    /// True if a fault or signal stopped this frame, and false if it is making a call.
    interrupted: bool,
}

impl<'a> FrameRegisters<'a> {
    fn innermost(crash: &'a Crash) -> Self {
        let value = |number| GENERAL.get(number).map_or(crash.ip, |&n| crash.registers[n]);
        Self { crash, registers: std::array::from_fn(|n| Some(value(n))), interrupted: true }
    }

    /// An address inside the instruction in progress. After a call that never returns, the return
    /// address itself may belong to the next function.
    fn instruction(&self) -> Option<u64> {
        self.registers[IP]?.checked_sub(u64::from(!self.interrupted))
    }

    fn symbolize(&self) -> Option<Frame> {
        let instruction = self.instruction()?;
        Some(super::symbolize(self.registers[IP]?, instruction, self.crash.module_at(instruction)))
    }

    fn caller(&self) -> Option<Self> {
        let instruction = self.instruction()?;
        let located = self.crash.module_at(instruction).and_then(|m| m.locate(instruction));
        let entry = located.and_then(|(file, at)| Some((UnwindEntry::find(file, at)?, at)));
        let caller = match entry {
            Some((entry, address)) => self.follow_rules(&entry, address)?,
            None if self.interrupted => self.guess_leaf()?,
            None => return None,
        };
        // The outermost function returns to the host, at an address that is in no module.
        let goes_on = caller.interrupted || self.crash.module_at(caller.instruction()?).is_some();
        if goes_on { Some(caller) } else { caller.before_signal() }
    }

    /// The frame that a signal interrupted. A handler's return address may be in no module, with
    /// the signal's frame on the stack.
    fn before_signal(&self) -> Option<Self> {
        let registers = registers_before_signal(self.stack_from(self.registers[SP]?)?)?;
        Some(Self { crash: self.crash, registers: registers.map(Some), interrupted: true })
    }

    fn follow_rules(&self, entry: &UnwindEntry<'_>, address: u64) -> Option<Self> {
        let UnwindEntry { section, bases, function } = entry;
        let mut context = UnwindContext::new();
        let row = function.unwind_info_for_address(section, bases, &mut context, address).ok()?;
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.get(*register)?.checked_add_signed(*offset)?
            }
            CfaRule::Expression(expression) => self.evaluate(entry, expression, None)?,
        };

        let mut caller = Self { interrupted: function.is_signal_trampoline(), ..*self };
        caller.registers[SP] = Some(cfa);
        // With no rule, a link register still holds the return address, unless a call has used it.
        let link = usize::from(function.cie().return_address_register().0);
        if link == IP || !self.interrupted {
            *caller.registers.get_mut(link)? = None;
        }
        for (register, rule) in row.registers() {
            let Some(value) = caller.registers.get_mut(usize::from(register.0)) else { continue };
            *value = match rule {
                RegisterRule::SameValue => *value,
                RegisterRule::Offset(offset) => match cfa.checked_add_signed(*offset) {
                    // An epilogue has popped the register already, and the rule is out of date.
                    slot if slot < self.registers[SP] => *value,
                    slot => self.read(slot?),
                },
                RegisterRule::ValOffset(offset) => cfa.checked_add_signed(*offset),
                RegisterRule::Register(other) => self.get(*other),
                RegisterRule::Expression(expression) => {
                    self.evaluate(entry, expression, Some(cfa)).and_then(|slot| self.read(slot))
                }
                RegisterRule::ValExpression(expression) => {
                    self.evaluate(entry, expression, Some(cfa))
                }
                _ => None,
            };
        }
        caller.registers[IP] = *caller.registers.get(link)?;
        Some(caller)
    }

    /// Unwinds a frame that has no rules. After a call to a bad address, and in most assembly, the
    /// return address is still where the call put it. It is believed only if it follows a call
    /// instruction.
    fn guess_leaf(&self) -> Option<Self> {
        let top = self.registers[SP]?;
        let return_address = LINK_REGISTER.map_or_else(|| self.read(top), |n| self.registers[n])?;
        let module = self.crash.module_at(return_address.checked_sub(1)?)?;
        let code = (*module.bytes).as_ref().get(..module.offset_of(return_address)? as usize)?;

        let mut caller = Self { interrupted: false, ..*self };
        caller.registers[SP] = top.checked_add(RETURN_ADDRESS_BYTES);
        caller.registers[IP] = Some(return_address);
        ends_with_call(code).then_some(caller)
    }

    fn evaluate(
        &self,
        entry: &UnwindEntry<'_>,
        expression: &UnwindExpression<usize>,
        cfa: Option<u64>,
    ) -> Option<u64> {
        let expression = expression.get(&entry.section).ok()?;
        let mut evaluation = expression.evaluation(entry.function.cie().encoding());
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut step = evaluation.evaluate();
        loop {
            step = match step.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.get(register)?))
                }
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(self.read(address)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }

    fn get(&self, register: Register) -> Option<u64> {
        *self.registers.get(usize::from(register.0))?
    }

    fn read(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.stack_from(address)?.first_chunk()?))
    }

    fn stack_from(&self, address: u64) -> Option<&[u8]> {
        self.crash.stack.get(address.checked_sub(self.crash.registers[reg::SP])? as usize..)
    }
}
