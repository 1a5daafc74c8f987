//! Splits one instruction into its fields.

use crate::opcodes::{self, Action, FORMS, Field, Form, Immediate, Operands};

const MAX_BYTES: usize = 15;
pub(crate) const RSP: u8 = 4;

/// Sets of prefixes.
pub(crate) mod prefix {
    pub const OPERAND_16: u16 = 1 << 0;
    pub const ADDRESS_32: u16 = 1 << 1;
    pub const GS: u16 = 1 << 2;
    pub const OTHER_SEGMENT: u16 = 1 << 3;
    pub const F3: u16 = 1 << 4;
    pub const F2: u16 = 1 << 5;
    pub const LOCK: u16 = 1 << 6;
    pub const REX: u16 = 1 << 7;
    pub const FS: u16 = 1 << 8;
    pub const SEGMENT: u16 = FS | GS | OTHER_SEGMENT;
    pub const ADDRESSING: u16 = SEGMENT | ADDRESS_32;
}

static PREFIXES: [u16; 256] = {
    let mut prefixes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        prefixes[byte] = match byte {
            0x26 | 0x2e | 0x36 | 0x3e => prefix::OTHER_SEGMENT,
            0x40..=0x4f => prefix::REX,
            0x64 => prefix::FS,
            0x65 => prefix::GS,
            0x66 => prefix::OPERAND_16,
            0x67 => prefix::ADDRESS_32,
            0xf0 => prefix::LOCK,
            0xf2 => prefix::F2,
            0xf3 => prefix::F3,
            _ => 0,
        };
        byte += 1;
    }
    prefixes
};

pub(crate) struct Instruction {
    pub length: u32,
    pub action: Action,
    /// The legacy prefixes.
    pub prefixes: u16,
    /// True if the operand size is 64 bits.
    pub is_wide: bool,
    /// True if a register operand is `rsp`, or part of `rsp`.
    pub names_rsp: bool,
    pub reg: u8,
    pub rm: Operand,
    /// The immediate operand, sign-extended. Valid only for immediates of one byte or four.
    pub immediate: i32,
    pub immediate_bytes: u8,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operand {
    None,
    Register(u8),
    Memory(Address),
    /// Memory at a distance from the instruction.
    Relative,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Address {
    pub base: Option<u8>,
    /// Meaningless for a gather or a scatter.
    pub index: Option<u8>,
    pub scale: u8,
    pub displacement: i32,
}

/// What comes before the ModRM byte.
struct Opcode {
    map: u8,
    selector: u8,
    byte: u8,
    /// W, R, X and B, laid out as in a REX prefix. Zero if there is none.
    rex: u8,
    vvvv: u8,
}

struct Reader<'a>(&'a [u8]);

/// The instruction that `code` starts with, if it is whole and known.
#[inline(always)]
pub(crate) fn decode(code: &[u8]) -> Option<Instruction> {
    let code = &code[..code.len().min(MAX_BYTES)];
    let mut reader = Reader(code);
    let (mut prefixes, mut rex) = (0, 0);
    while let kind @ 1.. = PREFIXES[usize::from(reader.peek()?)] {
        // A REX prefix counts only if it comes last.
        let byte = reader.byte()?;
        rex = if kind == prefix::REX { byte } else { 0 };
        prefixes |= kind & !prefix::REX;
    }
    let Opcode { map, selector, byte, rex, vvvv } = reader.opcode(prefixes, rex)?;
    let mut form = FORMS[usize::from(map)][usize::from(selector)][usize::from(byte)];
    if form.action == Action::Group {
        form = opcodes::member(map, selector, byte, reader.peek()?);
    }
    if form.action == Action::Unknown {
        return None;
    }
    let (reg, rm) = match form.operands {
        Operands::None => (0, Operand::None),
        Operands::Accumulator => (0, Operand::Register(0)),
        Operands::InOpcode => (0, Operand::Register(byte & 7 | (rex & 1) << 3)),
        Operands::ModRm => reader.operands(rex)?,
    };
    let is_wide = rex & 8 != 0;
    let immediate_bytes = immediate_bytes(form, prefixes, is_wide);
    let immediate = reader.signed(immediate_bytes)?;

    // Without a REX prefix, byte register 4 is `ah`.
    let is_general = |field| field == Field::General || (field == Field::Byte && rex != 0);
    let names_rsp = (reg == RSP && is_general(form.reg))
        || (rm == Operand::Register(RSP) && is_general(form.rm))
        || (vvvv == RSP && is_general(form.vvvv));
    let (length, action) = ((code.len() - reader.0.len()) as u32, form.action);
    Some(Instruction {
        length,
        action,
        prefixes,
        is_wide,
        names_rsp,
        reg,
        rm,
        immediate,
        immediate_bytes,
    })
}

#[inline(always)]
fn immediate_bytes(form: Form, prefixes: u16, is_wide: bool) -> u8 {
    let is_short = prefixes & prefix::OPERAND_16 != 0 && !is_wide;
    match form.immediate {
        Immediate::None => 0,
        Immediate::Byte => 1,
        Immediate::TwoBytes => 2,
        Immediate::Sized | Immediate::Full if is_short => 2,
        Immediate::Full if is_wide => 8,
        Immediate::Address if prefixes & prefix::ADDRESS_32 == 0 => 8,
        _ => 4,
    }
}

impl Reader<'_> {
    fn peek(&self) -> Option<u8> {
        self.0.first().copied()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline(always)]
    fn signed(&mut self, bytes: u8) -> Option<i32> {
        Some(match *self.0.split_off(..usize::from(bytes))? {
            [byte] => (byte as i8).into(),
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => 0,
        })
    }

    #[inline(always)]
    fn opcode(&mut self, prefixes: u16, rex: u8) -> Option<Opcode> {
        let first = self.byte()?;
        match first {
            0x0f => self.escaped(prefixes, rex),
            0x8f if self.peek()? & 0x1f >= 8 => self.extended(first, prefixes, rex),
            0x62 | 0xc4 | 0xc5 => self.extended(first, prefixes, rex),
            byte => Some(Opcode { map: opcodes::LEGACY, selector: 0, byte, rex, vvvv: 0 }),
        }
    }

    #[inline(always)]
    fn escaped(&mut self, prefixes: u16, rex: u8) -> Option<Opcode> {
        let selector = match prefixes & (prefix::F2 | prefix::F3) {
            0 if prefixes & prefix::OPERAND_16 == 0 => opcodes::NONE,
            0 => opcodes::P66,
            prefix::F3 => opcodes::PF3,
            prefix::F2 => opcodes::PF2,
            // The manuals do not say which of the two wins.
            _ => return None,
        };
        let (map, byte) = match self.byte()? {
            0x38 => (2, self.byte()?),
            0x3a => (3, self.byte()?),
            byte => (1, byte),
        };
        Some(Opcode { map: opcodes::LEGACY + map, selector, byte, rex, vvvv: 0 })
    }

    /// VEX, EVEX and XOP.
    #[inline(always)]
    fn extended(&mut self, first: u8, prefixes: u16, rex: u8) -> Option<Opcode> {
        if prefixes & !prefix::ADDRESSING != 0 || rex != 0 {
            return None;
        }
        let second = self.byte()?;
        // The two-byte form abbreviates the three-byte one.
        let (second, third) = if first == 0xc5 {
            (second & 0x80 | 0x61, second & 0x7f)
        } else {
            (second, self.byte()?)
        };
        let map = match (first, second & 0x1f, second & 0x0f) {
            (0xc4 | 0xc5, map @ 1..=3, _) => opcodes::VEX + map,
            (0x8f, map @ 8..=10, _) => opcodes::XOP + map,
            // Newer CPUs use the two fixed bits to name more registers.
            (0x62, _, map @ 1..=6) if third & 4 != 0 => self.byte().map(|_| opcodes::EVEX + map)?,
            _ => return None,
        };
        let rex = 0x40 | third >> 7 << 3 | !second >> 5;
        Some(Opcode { map, selector: third & 3, byte: self.byte()?, rex, vvvv: !third >> 3 & 15 })
    }

    #[inline(always)]
    fn operands(&mut self, rex: u8) -> Option<(u8, Operand)> {
        let modrm = self.byte()?;
        let (mode, reg) = (modrm >> 6, modrm >> 3 & 7 | (rex & 4) << 1);
        if mode == 3 {
            return Some((reg, Operand::Register(modrm & 7 | (rex & 1) << 3)));
        }
        let has_sib = modrm & 7 == 4;
        let sib = if has_sib { self.byte()? } else { RSP << 3 | modrm & 7 };
        let index = sib >> 3 & 7 | if has_sib { (rex & 2) << 2 } else { 0 };
        let has_base = mode != 0 || sib & 7 != 5;
        let displacement = self.signed(if mode == 2 || !has_base { 4 } else { mode })?;
        let address = Address {
            base: has_base.then_some(sib & 7 | (rex & 1) << 3),
            index: (index != RSP).then_some(index),
            scale: 1 << (sib >> 6),
            displacement,
        };
        Some((reg, if has_base || has_sib { Operand::Memory(address) } else { Operand::Relative }))
    }
}
