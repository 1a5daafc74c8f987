//! The rules, checked in one pass from the first byte of a piece to its last.
//!
//! Some instructions are safe only because of what those before them did. Each such *fact* records
//! the instruction that began to establish it. Relying on a fact *seals* everything after that
//! instruction, up to the one that relies on it: control may no longer enter there.

use std::ops::Range;

use crate::decode::{Address, Instruction, Operand, RSP, decode, prefix};
use crate::opcodes::Action;
use crate::{Refusal, Rule, Verifier};

const RAX: u8 = 0;
const RCX: u8 = 1;
const RDX: u8 = 2;
const RSI: u8 = 6;
const RDI: u8 = 7;

/// The bytes below `rsp` that signal handlers leave alone.
const RED_ZONE: i32 = 128;

/// The status flags, direction, and the bit that detects `cpuid`.
const HARMLESS_FLAGS: u32 = 0x20_0cd5;

/// x87, SSE, AVX and AVX-512.
const HARMLESS_COMPONENTS: u32 = 0b1110_0111;

#[derive(Clone, Copy, PartialEq)]
enum Value {
    /// A number below 2^32, in which only these bits can be set.
    Within(u32),
    /// What `pushf` stored.
    Flags,
    Slot,
    /// The slot's address plus a number below 2^32.
    InSlot,
    Table,
    /// A word from the look-up table: an entry, or zero.
    EntryOrZero,
    Entry,
}

#[derive(Clone, Copy)]
struct Fact {
    value: Value,
    since: u32,
}

struct Checker<'a> {
    verifier: &'a mut Verifier,
    /// The offset of the present instruction.
    here: u32,
    /// Which of `facts` hold, a bit for each general register.
    known: u16,
    facts: [Fact; 16],
    /// The register that the instruction before this one tested against zero.
    tested: Option<u8>,
    /// The offset of a push that is not popped yet, and what is known of its word.
    pushed: Option<(u32, Option<Fact>)>,
    /// Since when the x87 state is the guest's.
    x87_since: Option<u32>,
    /// The offset and the target of each direct branch.
    branches: Vec<(u32, u32)>,
}

pub(crate) fn check(verifier: &mut Verifier, mut code: &[u8]) -> Result<(), Refusal> {
    let mut checker = Checker {
        here: verifier.end,
        verifier,
        known: 0,
        facts: [Fact { value: Value::Flags, since: 0 }; 16],
        tested: None,
        pushed: None,
        x87_since: None,
        branches: Vec::with_capacity(code.len() / 16),
    };
    let mut last = Action::Unknown;
    while !code.is_empty() {
        let offset = checker.here;
        let instruction = decode(code).ok_or(Refusal { offset, rule: Rule::Known })?;
        checker.verifier.entries.insert(offset);
        checker.step(&instruction).map_err(|rule| Refusal { offset, rule })?;
        checker.here += instruction.length;
        (code, last) = (&code[instruction.length as usize..], instruction.action);
    }
    if !matches!(last, Action::Jump | Action::JumpIndirect | Action::Return) {
        return Err(Refusal { offset: checker.here, rule: Rule::End });
    }
    // Branch targets are checked last, once every sealed stretch is known.
    let entries = &checker.verifier.entries;
    match checker.branches.iter().find(|&&(_, target)| !entries.has(target)) {
        Some(&(offset, _)) => Err(Refusal { offset, rule: Rule::Target }),
        None => Ok(()),
    }
}

fn require(condition: bool, rule: Rule) -> Result<(), Rule> {
    if condition { Ok(()) } else { Err(rule) }
}

fn is_in_slot(prefixes: u16) -> bool {
    prefixes & prefix::ADDRESSING == prefix::GS | prefix::ADDRESS_32
}

impl Checker<'_> {
    #[inline(always)]
    fn step(&mut self, instruction: &Instruction) -> Result<(), Rule> {
        use Action::*;
        let &Instruction { action, prefixes, reg, rm, .. } = instruction;
        require(!instruction.names_rsp, Rule::StackPointer)?;
        let loaded = match rm {
            Operand::Memory(address) => self.memory(instruction, address)?,
            Operand::Relative => return Err(Rule::Memory),
            Operand::None | Operand::Register(_) => None,
        };
        let tested = self.tested.take();
        match action {
            Compute | Read | Update => self.known = 0,
            Nop => {}
            Load => self.assign(instruction, Operand::Register(reg), loaded, !0),
            Store => self.assign(instruction, rm, None, !0),
            Mask => self.assign(instruction, rm, None, instruction.immediate as u32),
            Lea => self.assign(instruction, Operand::Register(reg), self.sum(instruction), !0),
            Test => self.tested = (rm == Operand::Register(reg)).then_some(reg),
            Implicit | X87 | ImplicitX87 | Bit | Xsave | String { .. } => {
                self.far_reaching(instruction)?;
                self.known = 0;
            }
            Push | Pop | PushFlags | PopFlags => {
                require(prefixes == 0, Rule::Known)?;
                self.push_or_pop(instruction)?;
            }
            Jump | Branch | BranchIfZero | BranchIfNoCount | Call | JumpIndirect | CallIndirect
            | Return => self.branch(instruction, tested)?,
            Unknown | Group => return Err(Rule::Known),
        }
        Ok(())
    }

    /// Checks a ModRM memory operand, and returns what is known of the word there.
    #[inline(always)]
    fn memory(
        &mut self,
        instruction: &Instruction,
        address: Address,
    ) -> Result<Option<Fact>, Rule> {
        let (action, addressing) = (instruction.action, instruction.prefixes & prefix::ADDRESSING);
        if is_in_slot(addressing) || matches!(action, Action::Lea | Action::Nop) {
            return require(address.base != Some(RSP), Rule::StackPointer).map(|()| None);
        }
        let writes = match action {
            Action::JumpIndirect | Action::CallIndirect => return Ok(None),
            Action::Read | Action::Load | Action::Test => false,
            Action::Update | Action::Store | Action::Mask => true,
            _ => return Err(Rule::Memory),
        };
        let Address { base, index, scale, displacement: start } = address;
        let end = start.saturating_add(if instruction.is_wide { 8 } else { 4 });
        let is_inside = |range: &Range<i32>| range.start <= start && end <= range.end;
        let layout = &self.verifier.layout;
        match (addressing, base, index) {
            (_, None, None) if addressing == layout.segment as u16 => {
                let is_writable = layout.writable.iter().any(is_inside);
                require(is_writable || (!writes && is_inside(&layout.readable)), Rule::Cell)?;
                let cells = [(layout.slot, Value::Slot), (layout.table, Value::Table)];
                let found = cells.into_iter().find(|&(cell, _)| cell == start);
                Ok(found.map(|(_, value)| Fact { value, since: self.here }))
            }
            (0, Some(RSP), None) => {
                // A plain store may probe further down, as far as the guard is sure to catch it.
                let reach =
                    if action == Action::Store { layout.stack_guard as i32 } else { RED_ZONE };
                require(is_inside(&(-reach..0)), Rule::PrivateStack)?;
                require(self.pushed.is_none(), Rule::Balance).map(|()| None)
            }
            (0, Some(base), Some(index)) if action == Action::Load && (scale, start) == (8, 0) => {
                let since = self.rely(base, |value| value == Value::Table, Rule::Memory)?;
                let since = since.min(self.rely(index, is_within(!0), Rule::Memory)?);
                Ok(Some(Fact { value: Value::EntryOrZero, since }))
            }
            _ => Err(Rule::Memory),
        }
    }

    /// Notes a write to `target`: of `wide` if it has 64 bits, and within `mask` if it has 32.
    #[inline(always)]
    fn assign(
        &mut self,
        instruction: &Instruction,
        target: Operand,
        wide: Option<Fact>,
        mask: u32,
    ) {
        let Operand::Register(register) = target else { return };
        let is_dword = instruction.prefixes & prefix::OPERAND_16 == 0;
        let narrow = is_dword.then_some(Fact { value: Value::Within(mask), since: self.here });
        self.set(register, if instruction.is_wide { wide } else { narrow });
    }

    /// What is known of the 64-bit result of a `lea`.
    #[inline(always)]
    fn sum(&self, lea: &Instruction) -> Option<Fact> {
        let Operand::Memory(Address { base, index, scale: 1, displacement: 0 }) = lea.rm else {
            return None;
        };
        let (base, index) = (self.fact(base?)?, self.fact(index?)?);
        let is_in_slot = matches!(
            (base.value, index.value),
            (Value::Slot, Value::Within(_)) | (Value::Within(_), Value::Slot)
        );
        (is_in_slot && lea.prefixes & prefix::ADDRESS_32 == 0)
            .then_some(Fact { value: Value::InSlot, since: base.since.min(index.since) })
    }

    /// Instructions that touch more than their ModRM byte names.
    fn far_reaching(&mut self, instruction: &Instruction) -> Result<(), Rule> {
        let &Instruction { action, prefixes, reg, rm, .. } = instruction;
        if matches!(action, Action::Implicit | Action::ImplicitX87) {
            require(is_in_slot(prefixes), Rule::Memory)?;
        }
        if matches!(action, Action::X87 | Action::ImplicitX87 | Action::Xsave) {
            let since = self.x87_since.replace(self.here).ok_or(Rule::X87)?;
            self.seal(since);
        }
        match action {
            Action::Bit if matches!(rm, Operand::Memory(_)) => {
                self.rely(reg, is_within(63), Rule::BitOffset)?;
            }
            Action::Xsave => {
                self.rely(RAX, is_within(HARMLESS_COMPONENTS), Rule::Components)?;
                self.rely(RDX, is_within(0), Rule::Components)?;
            }
            Action::String { source, destination } => {
                // Only the source can be given another segment.
                let forbidden = if source { prefix::ADDRESSING } else { prefix::ADDRESS_32 };
                require(prefixes & forbidden == 0, Rule::String)?;
                for (is_used, pointer) in [(source, RSI), (destination, RDI)] {
                    if is_used {
                        self.rely(pointer, |value| value == Value::InSlot, Rule::String)?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn push_or_pop(&mut self, instruction: &Instruction) -> Result<(), Rule> {
        match (instruction.action, instruction.rm, self.pushed.take()) {
            (Action::Push, Operand::Register(source), None) => {
                self.pushed = Some((self.here, self.fact(source)));
            }
            (Action::PushFlags, _, None) => {
                self.pushed =
                    Some((self.here, Some(Fact { value: Value::Flags, since: self.here })));
            }
            (Action::Pop, Operand::Register(target), Some((since, _))) => {
                self.seal(since);
                self.set(target, None);
            }
            (Action::PopFlags, _, Some((_, word))) => {
                let is_harmless = |word: &Fact| {
                    word.value == Value::Flags || is_within(HARMLESS_FLAGS)(word.value)
                };
                self.seal(word.filter(is_harmless).ok_or(Rule::Flags)?.since);
            }
            _ => return Err(Rule::Balance),
        }
        Ok(())
    }

    #[inline(always)]
    fn branch(&mut self, instruction: &Instruction, tested: Option<u8>) -> Result<(), Rule> {
        use Action::*;
        let &Instruction { action, prefixes, .. } = instruction;
        require(self.pushed.is_none(), Rule::Balance)?;
        // CPUs disagree on what an operand-size prefix does to a branch, and even on its length.
        require(prefixes & !prefix::ADDRESSING == 0, Rule::Known)?;
        let mut claims_x87 = false;
        if matches!(action, JumpIndirect | CallIndirect) {
            claims_x87 = self.indirect(instruction)?;
        } else if action != Return {
            let end = self.here + instruction.length;
            self.branches.push((self.here, end.wrapping_add_signed(instruction.immediate)));
            if instruction.immediate_bytes == 4 {
                self.verifier.sites.insert(end - 4);
            }
        }
        match action {
            BranchIfZero => tested.into_iter().for_each(|register| self.is_not_zero(register)),
            BranchIfNoCount => self.is_not_zero(RCX),
            // The branch may be a `loop`, which changes `rcx`.
            Branch => self.set(RCX, None),
            Call | CallIndirect => {
                (self.known, self.x87_since) = (0, claims_x87.then_some(self.here))
            }
            // What follows runs only if it is entered, and relying on this claim would seal it.
            _ => (self.known, self.x87_since) = (0, Some(self.here)),
        }
        Ok(())
    }

    /// Returns whether the branch is to the routine that claims the x87.
    fn indirect(&mut self, instruction: &Instruction) -> Result<bool, Rule> {
        let layout = &self.verifier.layout;
        match (instruction.rm, instruction.prefixes) {
            (Operand::Register(target), _) => {
                self.rely(target, |value| value == Value::Entry, Rule::Indirect).map(|_| false)
            }
            (Operand::Memory(Address { base: None, index: None, displacement, .. }), prefixes)
                if prefixes == layout.segment as u16 =>
            {
                let claims_x87 = displacement == layout.claim_x87;
                require(claims_x87 || layout.routines.contains(&displacement), Rule::Indirect)?;
                Ok(claims_x87)
            }
            _ => Err(Rule::Indirect),
        }
    }

    fn is_not_zero(&mut self, register: u8) {
        if let Some(Fact { value: Value::EntryOrZero, since }) = self.fact(register) {
            self.set(register, Some(Fact { value: Value::Entry, since }));
        }
    }

    fn fact(&self, register: u8) -> Option<Fact> {
        (self.known >> register & 1 != 0).then(|| self.facts[usize::from(register)])
    }

    fn set(&mut self, register: u8, fact: Option<Fact>) {
        self.known &= !(1 << register);
        if let Some(fact) = fact {
            self.known |= 1 << register;
            self.facts[usize::from(register)] = fact;
        }
    }

    /// Requires a fact about `register`, seals what it rests on, and returns since when it holds.
    fn rely(
        &mut self,
        register: u8,
        is_safe: impl Fn(Value) -> bool,
        rule: Rule,
    ) -> Result<u32, Rule> {
        let fact = self.fact(register).filter(|fact| is_safe(fact.value)).ok_or(rule)?;
        self.seal(fact.since);
        Ok(fact.since)
    }

    fn seal(&mut self, since: u32) {
        self.verifier.entries.remove(since + 1..self.here + 1);
    }
}

fn is_within(allowed: u32) -> impl Fn(Value) -> bool {
    move |value| matches!(value, Value::Within(bits) if bits & !allowed == 0)
}
