//! The instructions that the verifier knows: how long each is, which of its fields name general
//! registers, and what it does that the rules care about. All others are refused.

/// What an instruction does, as far as the rules go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Unknown,
    /// An opcode group, in which the ModRM byte selects the instruction: see [`member`].
    Group,
    /// Uses its named operands and fixed registers other than `rsp`. It touches at most a few KiB
    /// from the address of its memory operand, or of each element.
    Compute,
    /// Computes, and only reads its memory operand, which is no wider than its operand size.
    Read,
    /// As `Read`, but may write the operand.
    Update,
    /// `mov reg, r/m`.
    Load,
    /// `mov r/m, reg`.
    Store,
    /// `and r/m, immediate`.
    Mask,
    Test,
    Lea,
    Nop,
    /// Computes on memory that no ModRM byte names, but that obeys the prefixes.
    Implicit,
    /// Computes on the x87 state.
    X87,
    /// Both of those.
    ImplicitX87,
    /// `bt` and its kin, with the bit's number in a register.
    Bit,
    Xsave,
    String {
        source: bool,
        destination: bool,
    },
    Push,
    Pop,
    PushFlags,
    PopFlags,
    Jump,
    /// A conditional jump, `loop` included.
    Branch,
    /// `jz`.
    BranchIfZero,
    /// `jrcxz`.
    BranchIfNoCount,
    Call,
    JumpIndirect,
    CallIndirect,
    Return,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Immediate {
    None,
    Byte,
    TwoBytes,
    Dword,
    /// Two bytes or four, by operand size.
    Sized,
    /// Two, four or eight.
    Full,
    /// Four or eight, by address size.
    Address,
}

/// What a register field names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Field {
    /// A vector, mask or x87 register, or a part of the opcode.
    Other,
    Byte,
    General,
}

/// Where the `rm` operand is encoded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operands {
    None,
    Accumulator,
    InOpcode,
    ModRm,
}

#[derive(Clone, Copy)]
#[repr(align(8))]
pub(crate) struct Form {
    pub action: Action,
    pub operands: Operands,
    pub immediate: Immediate,
    pub reg: Field,
    pub rm: Field,
    pub vvvv: Field,
}

impl Form {
    const fn doing(self, action: Action) -> Self {
        Self { action, ..self }
    }

    const fn with(self, immediate: Immediate) -> Self {
        Self { immediate, ..self }
    }

    const fn imm8(self) -> Self {
        self.with(Immediate::Byte)
    }

    /// The even opcode of a pair works on bytes.
    const fn sized_by(self, opcode: u8) -> Self {
        const fn narrow(field: Field) -> Field {
            if matches!(field, Field::General) { Field::Byte } else { field }
        }
        let immediate = if matches!(self.immediate, Immediate::Sized) {
            Immediate::Byte
        } else {
            self.immediate
        };
        match opcode & 1 {
            0 => Self { reg: narrow(self.reg), rm: narrow(self.rm), immediate, ..self },
            _ => self,
        }
    }

    /// Without a prefix, many SSE opcodes are MMX instructions.
    const fn or_mmx(self, prefix: u8) -> Self {
        if prefix == NONE { self.doing(X87) } else { self }
    }
}

use Action::*;

const BARE: Form = Form {
    action: Compute,
    operands: Operands::None,
    immediate: Immediate::None,
    reg: Field::Other,
    rm: Field::Other,
    vvvv: Field::Other,
};
const UNKNOWN: Form = BARE.doing(Unknown);
const IN_OPCODE: Form = Form { operands: Operands::InOpcode, rm: Field::General, ..BARE };
/// With a ModRM byte, named for the fields that are general registers.
const VECTOR: Form = Form { operands: Operands::ModRm, ..BARE };
const REG: Form = Form { reg: Field::General, ..VECTOR };
const RM: Form = Form { rm: Field::General, ..VECTOR };
const REG_RM: Form = Form { rm: Field::General, ..REG };
const RM_VVVV: Form = Form { vvvv: Field::General, ..RM };
const ALL_THREE: Form = Form { vvvv: Field::General, ..REG_RM };
const GROUP: Form = VECTOR.doing(Group);

/// The prefixes that select an instruction, numbered as in VEX.
pub(crate) const NONE: u8 = 0;
pub(crate) const P66: u8 = 1;
pub(crate) const PF3: u8 = 2;
pub(crate) const PF2: u8 = 3;

/// The opcode maps. Each encoding's own map number is added to its constant.
pub(crate) const LEGACY: u8 = 0;
pub(crate) const VEX: u8 = 3;
pub(crate) const EVEX: u8 = 6;
pub(crate) const XOP: u8 = 5;
const MAPS: usize = 16;

/// By map, prefix and opcode.
pub(crate) static FORMS: [[[Form; 256]; 4]; MAPS] = {
    let mut forms = [[[UNKNOWN; 256]; 4]; MAPS];
    let mut index = 0;
    while index < MAPS * 4 * 256 {
        let (map, prefix, opcode) = ((index >> 10) as u8, (index >> 8 & 3) as u8, index as u8);
        forms[map as usize][prefix as usize][opcode as usize] = match map {
            0 => one_byte(opcode),
            1 => two_byte(prefix, opcode),
            2..=3 => three_byte(map, prefix, opcode),
            4..=6 => vex(map - VEX, prefix, opcode),
            7..=12 => evex(map - EVEX, prefix, opcode),
            _ => xop(map - XOP, opcode),
        };
        index += 1;
    }
    forms
};

const fn one_byte(opcode: u8) -> Form {
    match opcode {
        0x25 => Form { operands: Operands::Accumulator, ..RM }.doing(Mask).with(Immediate::Sized),
        // add, or, adc, sbb, and, sub, xor and cmp, in rows of eight.
        0x00..=0x3f => match opcode & 7 {
            0 | 1 if opcode < 0x38 => REG_RM.doing(Update).sized_by(opcode),
            0..=3 => REG_RM.doing(Read).sized_by(opcode),
            4 | 5 => BARE.with(Immediate::Sized).sized_by(opcode),
            _ => UNKNOWN,
        },
        0x50..=0x57 => IN_OPCODE.doing(Push),
        0x58..=0x5f => IN_OPCODE.doing(Pop),
        0x63 => REG_RM,
        0x69 => REG_RM.with(Immediate::Sized),
        0x6b => REG_RM.imm8(),
        0x74 => BARE.doing(BranchIfZero).imm8(),
        0x70..=0x7f | 0xe0..=0xe2 => BARE.doing(Branch).imm8(),
        0x80 | 0x81 | 0x83 | 0x8f | 0xc6 | 0xc7 | 0xf6 | 0xf7 | 0xfe | 0xff => GROUP,
        0x85 => REG_RM.doing(Test),
        0x84 | 0x8a => REG_RM.doing(Read).sized_by(opcode),
        0x86..=0x88 => REG_RM.doing(Update).sized_by(opcode),
        0x89 => REG_RM.doing(Store),
        0x8b => REG_RM.doing(Load),
        0x8d => REG.doing(Lea),
        0x90..=0x97 => IN_OPCODE,
        0x98 | 0x99 | 0x9e | 0x9f | 0xf5 | 0xf8 | 0xf9 | 0xfc | 0xfd => BARE,
        0x9b => BARE.doing(X87),
        0x9c => BARE.doing(PushFlags),
        0x9d => BARE.doing(PopFlags),
        0xa0..=0xa3 => BARE.doing(Implicit).with(Immediate::Address),
        0xa4..=0xa7 => BARE.doing(String { source: true, destination: true }),
        0xa8 | 0xa9 => BARE.with(Immediate::Sized).sized_by(opcode),
        0xaa | 0xab | 0xae | 0xaf => BARE.doing(String { source: false, destination: true }),
        0xac | 0xad => BARE.doing(String { source: true, destination: false }),
        0xb0..=0xb7 => Form { rm: Field::Byte, ..IN_OPCODE }.imm8(),
        0xb8..=0xbf => IN_OPCODE.with(Immediate::Full),
        0xc0 | 0xc1 => RM.imm8().sized_by(opcode),
        0xc3 => BARE.doing(Return),
        0xd0..=0xd3 => RM.sized_by(opcode),
        0xd7 => BARE.doing(Implicit),
        0xd8..=0xdf => VECTOR.doing(X87),
        0xe3 => BARE.doing(BranchIfNoCount).imm8(),
        0xe8 => BARE.doing(Call).with(Immediate::Dword),
        0xe9 => BARE.doing(Jump).with(Immediate::Dword),
        0xeb => BARE.doing(Jump).imm8(),
        _ => UNKNOWN,
    }
}

const fn two_byte(prefix: u8, opcode: u8) -> Form {
    match (opcode, prefix) {
        (0x01 | 0x0d | 0x18 | 0x2a | 0xae | 0xba | 0xc7, _) => GROUP,
        (0x10..=0x17 | 0x28 | 0x29 | 0x2b | 0x2e | 0x2f | 0x51..=0x5f, _) => VECTOR,
        (0x1f, _) => VECTOR.doing(Nop),
        (0x2c | 0x2d, NONE | P66) | (0xd6, PF3 | PF2) => VECTOR.doing(X87),
        (0x2c | 0x2d | 0x50, _) => REG,
        (0x31, _) => BARE,
        (0x40..=0x4f | 0xa5 | 0xad | 0xaf | 0xb7 | 0xbc | 0xbd | 0xbf, _) | (0xb8, PF3) => REG_RM,
        (0x6e, _) | (0x7e, NONE | P66) => RM.or_mmx(prefix),
        (0x70..=0x73, _) => VECTOR.imm8().or_mmx(prefix),
        (0x77, NONE) => BARE.doing(X87),
        (0x78, P66 | PF2) => VECTOR.with(Immediate::TwoBytes),
        (0x79 | 0x7c | 0x7d, P66 | PF2) => VECTOR,
        (0x84, _) => BARE.doing(BranchIfZero).with(Immediate::Dword),
        (0x80..=0x8f, _) => BARE.doing(Branch).with(Immediate::Dword),
        (0x90..=0x9f, _) => Form { rm: Field::Byte, ..VECTOR },
        (0xa3 | 0xab | 0xb3 | 0xbb, _) => REG_RM.doing(Bit),
        (0xa4 | 0xac, _) => REG_RM.imm8(),
        (0xb0 | 0xb1 | 0xc0 | 0xc1 | 0xc3, _) => REG_RM.sized_by(opcode),
        (0xb6 | 0xbe, _) => Form { rm: Field::Byte, ..REG },
        (0xc2 | 0xc6, _) => VECTOR.imm8(),
        (0xc4, _) => RM.imm8().or_mmx(prefix),
        (0xc5, _) => REG.imm8().or_mmx(prefix),
        (0xc8..=0xcf, _) => IN_OPCODE,
        (0xd7, _) => REG.or_mmx(prefix),
        (0xf7, NONE) => VECTOR.doing(ImplicitX87),
        (0xf7, _) => VECTOR.doing(Implicit),
        (0x60..=0x6f | 0x74..=0x76 | 0x7e | 0x7f | 0xd0..=0xfe, _) => VECTOR.or_mmx(prefix),
        _ => UNKNOWN,
    }
}

#[rustfmt::skip]
const fn three_byte(map: u8, prefix: u8, opcode: u8) -> Form {
    match (map, opcode, prefix) {
        (2, 0x00..=0x0b | 0x1c..=0x1e, NONE | P66) => VECTOR.or_mmx(prefix),
        (2, 0x10 | 0x14 | 0x15 | 0x17 | 0x20..=0x25 | 0x28..=0x2b | 0x30..=0x35 | 0x37..=0x41
            | 0xcf | 0xdb..=0xdf, P66) | (2, 0xc8..=0xcd, NONE) => VECTOR,
        (2, 0xf0, PF2) => Form { rm: Field::Byte, ..REG },
        (2, 0xf0 | 0xf1, NONE | P66 | PF2) | (2, 0xf6, P66 | PF3) => REG_RM,
        (3, 0x0f, NONE) => VECTOR.imm8().doing(X87),
        (3, 0x14..=0x17 | 0x20 | 0x22, P66) => RM.imm8(),
        (3, 0x08..=0x0f | 0x21 | 0x40..=0x42 | 0x44 | 0x60..=0x63 | 0xce | 0xcf | 0xdf, P66)
            | (3, 0xcc, NONE) => VECTOR.imm8(),
        _ => UNKNOWN,
    }
}

#[rustfmt::skip]
const fn vex(map: u8, prefix: u8, opcode: u8) -> Form {
    match (map, opcode, prefix) {
        (1, 0x2a | 0x6e | 0x92, _) | (1, 0x7e, P66) => RM,
        (1, 0x2c | 0x2d | 0x50 | 0x93 | 0xd7, _) => REG,
        (1, 0x70..=0x73 | 0xc2 | 0xc6, _) => VECTOR.imm8(),
        (1, 0x77, _) => BARE,
        (1, 0xae, NONE) => GROUP,
        (1, 0xc4, _) | (3, 0x14..=0x17 | 0x20 | 0x22, _) => RM.imm8(),
        (1, 0xc5, _) => REG.imm8(),
        (1, 0xf7, _) => VECTOR.doing(Implicit),
        (1, 0x10..=0x17 | 0x28..=0x2f | 0x41 | 0x42 | 0x44..=0x47 | 0x4a | 0x4b | 0x51..=0x76
            | 0x7c..=0x7f | 0x90 | 0x91 | 0x98 | 0x99 | 0xd0..=0xfe, _) => VECTOR,
        (2, 0x00..=0x0f | 0x13 | 0x16..=0x1a | 0x1c..=0x1e | 0x20..=0x25 | 0x28..=0x41
            | 0x45..=0x47 | 0x50..=0x53 | 0x58..=0x5a | 0x72 | 0x78 | 0x79 | 0x8c | 0x8e
            | 0x90..=0x93 | 0x96..=0x9f | 0xa6..=0xb1 | 0xb4..=0xbf | 0xcb..=0xcd | 0xcf | 0xd2
            | 0xd3 | 0xda..=0xdf, _) => VECTOR,
        (2, 0xf2 | 0xf5..=0xf7, _) => ALL_THREE,
        (2, 0xf3, _) => RM_VVVV,
        (3, 0x00..=0x02 | 0x04..=0x06 | 0x08..=0x0f | 0x18 | 0x19 | 0x1d | 0x21 | 0x30..=0x33
            | 0x38 | 0x39 | 0x40..=0x42 | 0x44 | 0x46 | 0x48..=0x4c | 0x5c..=0x63 | 0x68..=0x6f
            | 0x78..=0x7f | 0xce | 0xcf | 0xde | 0xdf, P66) => VECTOR.imm8(),
        (3, 0xf0, PF2) => REG_RM.imm8(),
        _ => UNKNOWN,
    }
}

#[rustfmt::skip]
const fn evex(map: u8, prefix: u8, opcode: u8) -> Form {
    match (map, opcode, prefix) {
        (1 | 5, 0x2a | 0x7b, PF3 | PF2) | (1 | 5, 0x6e | 0x7e, P66) | (2, 0x7a..=0x7c, P66) => RM,
        (1 | 5, 0x2c | 0x2d | 0x78 | 0x79, PF3 | PF2) => REG,
        (1, 0x70..=0x73 | 0xc2 | 0xc6, _) => VECTOR.imm8(),
        (1, 0xc4, _) | (3, 0x14..=0x17 | 0x20 | 0x22, _) => RM.imm8(),
        (1, 0xc5, _) => REG.imm8(),
        (1, 0x10..=0x17 | 0x28 | 0x29 | 0x2b | 0x2e | 0x2f | 0x51 | 0x54..=0x6d | 0x6f
            | 0x74..=0x76 | 0x78..=0x7b | 0x7e | 0x7f | 0xd1..=0xd6 | 0xd8..=0xef | 0xf1..=0xf6
            | 0xf8..=0xfe, _) => VECTOR,
        (2, 0x52 | 0x53 | 0x9a | 0x9b | 0xaa | 0xab, PF2) => UNKNOWN,
        (2, 0x00 | 0x04 | 0x0b..=0x0d | 0x10..=0x16 | 0x18..=0x40 | 0x42..=0x47 | 0x4c..=0x55
            | 0x58..=0x5b | 0x62..=0x66 | 0x68 | 0x70..=0x73 | 0x75..=0x79 | 0x7d..=0x7f | 0x83
            | 0x88..=0x8b | 0x8d | 0x8f..=0x93 | 0x96..=0xa3 | 0xa6..=0xaf | 0xb4..=0xbf | 0xc4
            | 0xcf | 0xdc..=0xdf, _) => VECTOR,
        (3, 0x00 | 0x01 | 0x03..=0x05 | 0x08..=0x0b | 0x0f | 0x18..=0x1b | 0x1d..=0x1f | 0x21
            | 0x23 | 0x25..=0x27 | 0x38..=0x3b | 0x3e | 0x3f | 0x42..=0x44 | 0x50 | 0x51
            | 0x54..=0x57 | 0x66 | 0x67 | 0x70..=0x73 | 0xc2 | 0xce | 0xcf, _) => VECTOR.imm8(),
        (5, 0x10 | 0x11 | 0x1d | 0x2e | 0x2f | 0x51 | 0x58..=0x5f | 0x78..=0x7d, _) => VECTOR,
        (6, 0x13 | 0x2c | 0x2d | 0x42 | 0x43 | 0x4c..=0x4f | 0x56 | 0x57 | 0x96..=0x9f
            | 0xa6..=0xaf | 0xb6..=0xbf | 0xd6 | 0xd7, _) => VECTOR,
        _ => UNKNOWN,
    }
}

const fn xop(map: u8, opcode: u8) -> Form {
    match (map, opcode) {
        (8, 0x85..=0xef) => VECTOR.imm8(),
        (9, 0x01 | 0x02) => RM_VVVV,
        (9, 0x80..=0xe3) => VECTOR,
        (10, 0x10) => REG_RM.with(Immediate::Dword),
        _ => UNKNOWN,
    }
}

/// The member of a group that a ModRM byte selects.
pub(crate) fn member(map: u8, prefix: u8, opcode: u8, modrm: u8) -> Form {
    const VEX_1: u8 = VEX + 1;
    let (number, is_memory) = (modrm >> 3 & 7, modrm < 0xc0);
    let immediate = if opcode == 0x83 { Immediate::Byte } else { Immediate::Sized };
    match (map, opcode, number) {
        (0, 0x81 | 0x83, 4) => RM.doing(Mask).with(immediate),
        (0, 0x80 | 0x81 | 0x83, 7) | (0, 0xf6 | 0xf7, 0 | 1) => {
            RM.doing(Read).with(immediate).sized_by(opcode)
        }
        (0, 0x80 | 0x81 | 0x83, _) | (0, 0xc6 | 0xc7, 0) => {
            RM.doing(Update).with(immediate).sized_by(opcode)
        }
        (0, 0xf6 | 0xf7, _) | (0, 0xfe | 0xff, 0 | 1) => RM.doing(Update).sized_by(opcode),
        (0, 0x8f, 0) if !is_memory => RM.doing(Pop),
        (0, 0xff, 6) if !is_memory => RM.doing(Push),
        (0, 0xff, 2) => RM.doing(CallIndirect),
        (0, 0xff, 4) => RM.doing(JumpIndirect),
        // rdtscp and serialize.
        (1, 0x01, _) if matches!((modrm, prefix), (0xf9, _) | (0xe8, NONE)) => VECTOR,
        // Prefetches.
        (1, 0x0d, 0 | 1 | 3..) | (1, 0x18, 0..=3) if is_memory => VECTOR,
        // Conversions from a general register, from memory, or from an MMX register.
        (1, 0x2a, _) if prefix >= PF3 || is_memory => RM,
        (1, 0x2a, _) => VECTOR.doing(X87),
        (1, 0xba, 4..=7) => RM.imm8(),
        (1, 0xae | 0xc7, _) => match (opcode, number, prefix, is_memory) {
            // fxsave and fxrstor.
            (0xae, 0 | 1, NONE, true) => VECTOR.doing(X87),
            (0xae, 4..=6, NONE, true) | (0xc7, 4, NONE, true) => VECTOR.doing(Xsave),
            // ldmxcsr, stmxcsr and clflush; fences; clwb and clflushopt; cmpxchg16b.
            (0xae, 2 | 3 | 7, NONE, true) | (0xae, 5..=7, NONE, false) => VECTOR,
            (0xae, 6 | 7, P66, true) | (0xc7, 1, _, true) => VECTOR,
            // rdrand and rdseed; rdpid.
            (0xc7, 6 | 7, NONE | P66, false) | (0xc7, 7, PF3, false) => RM,
            _ => UNKNOWN,
        },
        (VEX_1, 0xae, 2 | 3) if is_memory => VECTOR,
        _ => UNKNOWN,
    }
}
