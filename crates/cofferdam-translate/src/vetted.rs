//! What is known of the registers that addresses are made of, so that each value is tested once.
//!
//! A value stays *vetted* through copies and small steps: those meet the empty ends of the slot
//! before they can wrap. Confinement rests on none of this. A register that is vetted by mistake
//! costs a missed fault, and one that is doubted by mistake costs time.

use iced_x86::{ConditionCode, Instruction, Mnemonic, Register};

use crate::access::{Access, Unless, only_reads};
use crate::frame::{RAX, RCX, RDI, RDX, RSI, RSP, Reg, Regs};
use crate::region::{Flow, Node, number};

/// The size of the empty ends of the slot.
const NEAR: u64 = 1 << 20;

const CALLER_SAVED: [Reg; 9] = [RAX, RCX, RDX, RSI, RDI, 8, 9, 10, 11];

/// A comparison that nearly all good addresses pass.
#[derive(Clone, Copy)]
pub(crate) enum Test {
    /// The register lies in the slot.
    Pointer(Reg),
    /// The register may be a pointer or a signed distance, and is not about 4 GiB or more.
    Offset(Reg),
    /// The same for a distance that is shifted left by so much.
    Index(Reg, u8),
}

impl Test {
    fn register(self) -> Reg {
        let (Self::Pointer(register) | Self::Offset(register) | Self::Index(register, _)) = self;
        register
    }
}

/// What is known of a value, as a set of the uses that need no test.
type Uses = u8;
const NONE: Uses = 0;
/// Any read. Testing each pointer that is loaded from memory would cost too much.
const READ: Uses = 1;
const OFFSET: Uses = 2 | READ;
const POINTER: Uses = 4 | OFFSET;
const INDEX: Uses = 8 | OFFSET;

/// The [`Uses`] of each general register, four bits apiece.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Vetted(u64);

impl Vetted {
    pub const ALL: Self = Self(!0);
    pub const NOTHING: Self = Self(0);
    pub const READABLE: Self = Self(0x1111_1111_1111_1111);

    /// What holds after either of two paths.
    pub fn meet(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Keeps only what is known of pointers.
    pub fn doubt_distances(&mut self) {
        // The registers whose second bit is set and whose third is not: `OFFSET` and `INDEX`.
        let distances = self.0 >> 1 & !(self.0 >> 2) & Self::READABLE.0;
        self.0 &= !(distances * 15);
    }

    fn get(self, register: Reg) -> Uses {
        if register == RSP { POINTER } else { (self.0 >> (4 * register)) as Uses & 15 }
    }

    fn set(&mut self, register: Reg, uses: Uses) {
        self.0 = self.0 & !(15 << (4 * register)) | u64::from(uses) << (4 * register);
    }

    /// The tests that `access` needs. They count as passed from here on.
    pub fn vet(&mut self, access: &Access) -> [Option<Test>; 2] {
        let is_near = u64::from(access.displacement.unsigned_abs()) < NEAR;
        // Of two unscaled registers either may be the pointer, and the other may be negative.
        let is_plain = access.shift > 0 || access.index.is_none_or(|it| is_index(self.get(it)));
        let base = access.base.map(|base| match is_near && is_plain {
            true => (Test::Pointer(base), POINTER),
            false => (Test::Offset(base), OFFSET),
        });
        let index = access.index.map(|index| match access.shift {
            0 => (Test::Offset(index), OFFSET),
            shift => (Test::Index(index, shift), INDEX),
        });
        [base, index].map(|part| {
            let (test, needed) = part?;
            let (known, enough) =
                (self.get(test.register()), if access.is_store { needed } else { READ });
            if known & enough == enough {
                return None;
            }
            if access.unless == Unless::Never {
                self.set(test.register(), known | needed);
            }
            Some(test)
        })
    }

    /// Follows the writes of `node` to registers.
    pub fn step(&mut self, node: &Node) {
        match writes(node) {
            Writes::One(target) => self.set(target, self.result(&node.instruction, target)),
            Writes::Several(all) => all.iter().for_each(|register| self.set(register, READ)),
            Writes::Nothing => {}
        }
    }

    /// What is known of the value that `instruction` leaves in `target`.
    fn result(self, instruction: &Instruction, target: Reg) -> Uses {
        use Mnemonic::*;
        let old = self.get(target);
        let size = match instruction.op0_register().size() {
            _ if instruction.mnemonic() == Cdqe => return old | OFFSET,
            ..4 => return old,
            size => size,
        };
        let source = number(instruction.op1_register()).map(|source| self.get(source));
        let constant = instruction.try_immediate(1).ok().map(|value| match size {
            8 => value as i64,
            _ => i64::from(value as i32),
        });
        // A step down from zero is how a 32-bit index becomes huge.
        let step = |uses, by: i64| match size {
            4 if by < 0 => NONE,
            _ if by.unsigned_abs() < NEAR => uses,
            _ => uses & READ,
        };
        // The low half of a negative distance is huge too.
        let copy = |uses| if size == 8 || is_index(uses) { uses } else { NONE };
        let other = if size == 8 { READ } else { NONE };
        match (instruction.mnemonic(), source, constant) {
            (Movzx | Movsx | Popcnt | Lzcnt | Tzcnt | Bsf | Bsr, ..) => INDEX,
            (Movsxd, source, _) => source.unwrap_or(NONE) | OFFSET,
            (Xor | Sub, ..) if instruction.op0_register() == instruction.op1_register() => INDEX,
            (Mov, Some(source), _) => copy(source),
            (Mov | And, _, Some(value)) if (0..NEAR as i64).contains(&value) => INDEX,
            (Mov, _, Some(0..=0x7fff_ffff)) => POINTER,
            (Mov, _, Some(_)) => NONE,
            (And, _, Some(_)) => old,
            (Shr, _, Some(count)) if count >= 8 * size as i64 - 28 => INDEX,
            (Add, _, Some(by)) => step(old, by),
            (Sub, _, Some(by)) => step(old, by.wrapping_neg()),
            (Inc, ..) => step(old, 1),
            (Dec, ..) => step(old, -1),
            (Add, Some(source), _) => copy(sum(old, source)),
            (Lea, ..) if instruction.is_ip_rel_memory_operand() => POINTER,
            (Lea, ..) => {
                let part = |register| number(register).map_or(INDEX, |register| self.get(register));
                let (base, index) =
                    (part(instruction.memory_base()), part(instruction.memory_index()));
                let is_scaled = instruction.memory_index_scale() > 1
                    && instruction.memory_index() != Register::None;
                let uses =
                    sum(base, if is_scaled && !is_index(index) { index & READ } else { index });
                step(copy(uses), (instruction.memory_displacement32() as i32).into())
            }
            (Imul, source, _) if instruction.op_count() == 3 => source.unwrap_or(READ) & other,
            (Add | Sub | Shl | Sal | Imul | And | Or | Xor, source, _) => {
                old & source.unwrap_or(READ) & other
            }
            (_, source, _) if instruction.condition_code() != ConditionCode::None => {
                old & copy(source.unwrap_or(other))
            }
            _ => other,
        }
    }
}

fn is_index(uses: Uses) -> bool {
    uses & INDEX == INDEX
}

/// What is known of a sum. Adding a vetted index leaves the other value as vetted as it was.
fn sum(a: Uses, b: Uses) -> Uses {
    match (is_index(a), is_index(b)) {
        (true, _) => b,
        (_, true) => a,
        _ => a & b & READ,
    }
}

enum Writes {
    Nothing,
    One(Reg),
    Several(Regs),
}

/// The general registers that `node` changes, in the instructions that compilers use.
fn writes(node: &Node) -> Writes {
    use Mnemonic::*;
    let instruction = &node.instruction;
    let several =
        |all: &[Reg]| Writes::Several(all.iter().copied().fold(Regs::default(), Regs::with));
    match instruction.mnemonic() {
        _ if matches!(node.flow, Flow::Call(_) | Flow::IndirectCall) => several(&CALLER_SAVED),
        Mul | Div | Idiv | Cmpxchg8b | Cmpxchg16b | Rdtsc => several(&[RAX, RDX]),
        Imul if instruction.op_count() == 1 => several(&[RAX, RDX]),
        Cdq | Cqo => several(&[RDX]),
        Cdqe => Writes::One(RAX),
        Xchg | Xadd | Mulx => Writes::Several(node.named),
        Cmpxchg => Writes::Several(node.named.with(RAX)),
        _ if instruction.is_string_instruction() => several(&[RAX, RCX, RSI, RDI]),
        _ if only_reads(instruction) => Writes::Nothing,
        _ => number(instruction.op0_register()).map_or(Writes::Nothing, Writes::One),
    }
}
