//! Collects machine code, then settles the size of each branch.

use iced_x86::{Encoder, Instruction};

use crate::frame::{RSP, Reg};
use crate::relocation::{Relocation, Relocations};
use crate::{Cells, Link};

pub(crate) const GS: u8 = 0x65;
pub(crate) const ADDRESS_32: u8 = 0x67;

/// The memory operands that the translator's own instructions use.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// `gs:[base32 + displacement]`.
    Guest(Reg, i32),
    /// `gs:[address]`.
    GuestAt(u32),
    /// The field of [`Cells`] at this offset.
    Cell(usize),
    /// `[rsp + displacement]`.
    Private(i32),
    /// `[base + displacement]`, for `lea`.
    Sum(Reg, i32),
    /// `[base + index << shift]`.
    Indexed(Reg, Reg, u8),
    /// Any base, shifted index and displacement, for `lea`.
    Any(Option<Reg>, Option<(Reg, u8)>, i32),
    Register(Reg),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Width {
    Dword,
    Qword,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Label(usize);

/// A point in the code, before the sizes of the gaps ahead of it are known.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Position {
    byte: u32,
    gaps: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Branch {
    Jump,
    Call,
    /// A conditional jump, by its condition's number.
    If(u8),
    /// `jrcxz` or `loop`, by opcode. The label must be within an 8-bit displacement.
    Short(u8),
}

#[derive(Clone, Copy)]
pub(crate) enum Destination {
    Label(Label),
    /// An offset in the cache.
    Host(u32),
    /// A stub for now, and later the translation of this guest address.
    Link(Label, u32),
}

/// A part of the code whose size depends on where things end up.
#[derive(Clone, Copy)]
enum Gap {
    Branch(Branch, Destination),
    /// Pads until the address plus this much is a multiple of 16.
    Align(u32),
}

/// The error for an instruction that has no encoding.
pub(crate) struct Unencodable;

pub(crate) struct Assembler {
    origin: u32,
    bytes: Vec<u8>,
    gaps: Vec<(u32, Gap)>,
    labels: Vec<Position>,
    encoder: Encoder,
    /// The end of each field that needs relocating.
    fields: Vec<(Position, Relocation)>,
    relocations: Relocations,
    /// The next [`instruction`](Self::instruction)'s displacement is a guest address that moves.
    has_moving_displacement: bool,
}

/// The finished code.
pub(crate) struct Assembly {
    pub bytes: Vec<u8>,
    pub links: Vec<Link>,
    pub relocations: Relocations,
    /// The origin plus the sizes of the first n gaps.
    shifts: Vec<u32>,
}

impl Assembly {
    pub fn offset(&self, position: Position) -> u32 {
        position.byte + self.shifts[position.gaps as usize]
    }
}

impl Assembler {
    pub fn new(origin: u32, capacity: usize) -> Self {
        let bytes = Vec::with_capacity(capacity);
        let (gaps, labels) = (Vec::with_capacity(capacity / 32), Vec::with_capacity(capacity / 32));
        Self {
            origin,
            bytes,
            gaps,
            labels,
            encoder: Encoder::new(64),
            fields: Vec::with_capacity(capacity / 32),
            relocations: Relocations::default(),
            has_moving_displacement: false,
        }
    }

    /// Notes that the four bytes which end `back` bytes ago need relocating.
    pub fn relocate(&mut self, back: usize, relocation: Relocation) {
        let end = Position { byte: (self.bytes.len() - back) as u32, ..self.position() };
        self.fields.push((end, relocation));
    }

    pub fn relocate_next_displacement(&mut self) {
        self.has_moving_displacement = true;
    }

    /// Notes that the code is right only while `address`, which moves, is not negative.
    pub fn rely_on_positive(&mut self, address: u32) {
        self.relocations.leeway = self.relocations.leeway.min(address);
    }

    /// Notes that the code has a guest address that cannot be relocated.
    pub fn pin(&mut self) {
        self.relocations.is_pinned = true;
    }

    pub fn position(&self) -> Position {
        Position { byte: self.bytes.len() as u32, gaps: self.gaps.len() as u32 }
    }

    pub fn rewind(&mut self, position: Position) {
        self.bytes.truncate(position.byte as usize);
        self.gaps.truncate(position.gaps as usize);
        self.fields.retain(|(end, _)| end.byte <= position.byte);
        self.has_moving_displacement = false;
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(Position::default());
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = self.position();
    }

    #[inline(always)]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Adds up to 16 bytes. Copying a fixed number and dropping the rest spares a call to `memcpy`.
    #[inline(always)]
    pub fn first_of(&mut self, bytes: &[u8], length: usize) {
        let end = self.bytes.len() + length;
        match bytes.first_chunk::<16>() {
            Some(chunk) => self.raw(chunk),
            None => self.raw(bytes),
        }
        self.bytes.truncate(end);
    }

    pub fn branch(&mut self, branch: Branch, to: Destination) {
        self.gaps.push((self.bytes.len() as u32, Gap::Branch(branch, to)));
    }

    pub fn align(&mut self, skew: u32) {
        self.gaps.push((self.bytes.len() as u32, Gap::Align(skew)));
    }

    pub fn instruction(&mut self, instruction: &Instruction) -> Result<(), Unencodable> {
        self.encoder.set_buffer(std::mem::take(&mut self.bytes));
        let encoded = self.encoder.encode(instruction, 0);
        self.bytes = self.encoder.take_buffer();
        let length = encoded.map_err(|_| Unencodable)?;
        if std::mem::take(&mut self.has_moving_displacement) {
            let offsets = self.encoder.get_constant_offsets();
            match offsets.displacement_size() {
                4 => self.relocate(length - offsets.displacement_offset() - 4, Relocation::Address),
                _ => self.pin(),
            }
        }
        Ok(())
    }

    pub fn load(&mut self, width: Width, to: Reg, from: Place) {
        self.operation(width, 0x8b, to, from);
    }

    pub fn store(&mut self, width: Width, to: Place, from: Reg) {
        self.operation(width, 0x89, from, to);
    }

    pub fn lea(&mut self, width: Width, to: Reg, address: Place) {
        self.operation(width, 0x8d, to, address);
    }

    /// `to = from + offset`, with no change to the flags.
    pub fn copy_plus(&mut self, to: Reg, from: Reg, offset: i32) {
        match offset {
            0 => self.load(Width::Qword, to, Place::Register(from)),
            _ => self.lea(Width::Qword, to, Place::Sum(from, offset)),
        }
    }

    /// A quadword store sign-extends the value.
    pub fn store_constant(&mut self, width: Width, to: Place, value: u32) {
        self.operation(width, 0xc7, 0, to);
        self.raw(&value.to_le_bytes());
    }

    /// Stores an address in the guest's code.
    pub fn store_address(&mut self, width: Width, to: Place, address: u32) {
        self.store_constant(width, to, address);
        self.relocate(0, Relocation::Address);
    }

    pub fn compare(&mut self, place: Place, value: u32) {
        self.operation(Width::Dword, 0x81, 7, place);
        self.raw(&value.to_le_bytes());
    }

    pub fn compare_wide(&mut self, register: Reg, with: Place) {
        self.operation(Width::Qword, 0x3b, register, with);
    }

    pub fn compare_wide_constant(&mut self, register: Reg, value: i32) {
        self.operation(Width::Qword, 0x81, 7, Place::Register(register));
        self.raw(&value.to_le_bytes());
    }

    pub fn test(&mut self, register: Reg) {
        self.operation(Width::Qword, 0x85, register, Place::Register(register));
    }

    pub fn and(&mut self, register: Reg, mask: u32) {
        self.operation(Width::Dword, 0x81, 4, Place::Register(register));
        self.raw(&mask.to_le_bytes());
    }

    pub fn shift_right_signed(&mut self, register: Reg, count: u8) {
        self.operation(Width::Qword, 0xc1, 7, Place::Register(register));
        self.raw(&[count]);
    }

    pub fn shift_left(&mut self, register: Reg, count: u8) {
        self.operation(Width::Qword, 0xc1, 4, Place::Register(register));
        self.raw(&[count]);
    }

    pub fn push(&mut self, register: Reg) {
        self.operation(Width::Dword, 0xff, 6, Place::Register(register));
    }

    pub fn pop(&mut self, register: Reg) {
        self.operation(Width::Dword, 0x8f, 0, Place::Register(register));
    }

    pub fn call_through(&mut self, place: Place) {
        self.operation(Width::Dword, 0xff, 2, place);
    }

    pub fn jump_through(&mut self, place: Place) {
        self.operation(Width::Dword, 0xff, 4, place);
    }

    /// Encodes a one-byte opcode with a ModRM operand.
    #[inline(always)]
    fn operation(&mut self, width: Width, opcode: u8, register: Reg, place: Place) {
        let (prefixes, base, index, displacement): (&[u8], _, _, _) = match place {
            Place::Guest(base, by) => (&[GS, ADDRESS_32], Some(base), None, by),
            Place::GuestAt(address) => (&[GS, ADDRESS_32], None, None, address as i32),
            Place::Cell(offset) => (&[GS], None, None, Cells::OFFSET + offset as i32),
            Place::Private(by) => (&[], Some(RSP), None, by),
            Place::Sum(base, by) => (&[], Some(base), None, by),
            Place::Indexed(base, index, shift) => (&[], Some(base), Some((index, shift)), 0),
            Place::Any(base, index, by) => (&[], base, index, by),
            Place::Register(other) => (&[], Some(other), None, 0),
        };
        let (index, shift) = index.unwrap_or((RSP, 0));
        let wide = u8::from(width == Width::Qword);
        let rex = wide << 3 | (register >> 3) << 2 | (index >> 3) << 1 | base.unwrap_or(0) >> 3;
        prefixes.iter().for_each(|&prefix| self.bytes.push(prefix));
        if rex != 0 {
            self.raw(&[0x40 | rex]);
        }
        let low = base.map_or(5, |base| base & 7);
        let (mode, length) = match displacement {
            _ if matches!(place, Place::Register(_)) => (3, 0),
            _ if base.is_none() => (0, 4),
            0 if low != 5 => (0, 0),
            -128..=127 => (1, 1),
            _ => (2, 4),
        };
        let modrm = mode << 6 | (register & 7) << 3;
        if mode != 3 && (base.is_none() || index != RSP || low == 4) {
            self.raw(&[opcode, modrm | 4, shift << 6 | (index & 7) << 3 | low]);
        } else {
            self.raw(&[opcode, modrm | low]);
        }
        self.raw(&displacement.to_le_bytes());
        self.bytes.truncate(self.bytes.len() - 4 + length);
    }

    pub fn finish(mut self) -> Assembly {
        let sizes = self.settle_sizes();
        let shifts = self.shifts(&sizes);
        let relocations = std::mem::take(&mut self.relocations);
        let mut assembly = Assembly { bytes: Vec::new(), links: Vec::new(), relocations, shifts };
        let fields = self.fields.iter().map(|&(end, kind)| (assembly.offset(end) - 4, kind));
        assembly.relocations.sites = fields.collect();
        assembly.bytes.reserve((assembly.offset(self.position()) - self.origin) as usize + 3);
        let mut copied = 0;
        for (index, (&(byte, gap), &size)) in self.gaps.iter().zip(&sizes).enumerate() {
            assembly.bytes.extend_from_slice(&self.bytes[copied..byte as usize]);
            copied = byte as usize;
            let (Gap::Branch(branch, to), 1..) = (gap, size) else {
                pad(&mut assembly.bytes, size);
                continue;
            };
            let end = byte + assembly.shifts[index + 1];
            let target = match to {
                Destination::Host(offset) => {
                    assembly.relocations.sites.push((end - 4, Relocation::Branch));
                    offset
                }
                Destination::Label(label) => assembly.offset(self.labels[label.0]),
                Destination::Link(stub, target) => {
                    let stub = assembly.offset(self.labels[stub.0]);
                    assembly.links.push(Link { site: end - 4, stub, target });
                    stub
                }
            };
            branch.encode(&mut assembly.bytes, size, target.wrapping_sub(end) as i32);
        }
        assembly.bytes.extend_from_slice(&self.bytes[copied..]);
        assembly
    }

    /// Starts from the largest sizes, so a branch that is found to be short stays short.
    fn settle_sizes(&self) -> Vec<u32> {
        let mut sizes: Vec<u32> = (self.gaps.iter().zip(1..))
            .map(|(&(byte, gap), gaps)| match gap {
                Gap::Align(_) => 15,
                Gap::Branch(branch, Destination::Link(..)) => branch.long_size() + 3,
                // Such a jump passes over code that has been translated apart.
                Gap::Branch(Branch::Jump, Destination::Label(label))
                    if self.labels[label.0] == (Position { byte, gaps }) =>
                {
                    0
                }
                Gap::Branch(branch, _) => branch.long_size(),
            })
            .collect();
        for _ in 0..2 {
            let shifts = self.shifts(&sizes);
            for (index, &(byte, gap)) in self.gaps.iter().enumerate() {
                if let Gap::Branch(Branch::Jump | Branch::If(_), Destination::Label(label)) = gap {
                    let target = self.labels[label.0];
                    let target = target.byte + shifts[target.gaps as usize];
                    if i8::try_from(target.wrapping_sub(byte + shifts[index + 1]) as i32).is_ok() {
                        sizes[index] = sizes[index].min(2);
                    }
                }
            }
        }
        let mut shift = self.origin;
        for (size, &(byte, gap)) in sizes.iter_mut().zip(&self.gaps) {
            let to_boundary = |offset: u32| (byte + shift + offset).wrapping_neg() % 16;
            match gap {
                Gap::Align(skew) => *size = to_boundary(skew),
                // Other threads may be fetching a link while it is patched.
                Gap::Branch(branch, Destination::Link(..)) => {
                    let room = to_boundary(branch.long_size() - 4);
                    *size = branch.long_size() + if room < 4 { room } else { 0 };
                }
                Gap::Branch(..) => {}
            }
            shift += *size;
        }
        sizes
    }

    fn shifts(&self, sizes: &[u32]) -> Vec<u32> {
        let mut shift = self.origin;
        let after_each = sizes.iter().map(|size| {
            shift += size;
            shift
        });
        std::iter::once(self.origin).chain(after_each).collect()
    }
}

impl Branch {
    fn long_size(self) -> u32 {
        match self {
            Self::Short(_) => 2,
            Self::Jump | Self::Call => 5,
            Self::If(_) => 6,
        }
    }

    fn encode(self, bytes: &mut Vec<u8>, size: u32, distance: i32) {
        pad(bytes, size.saturating_sub(self.long_size()));
        let (opcode, width): (&[u8], _) = match (self, size) {
            (Self::Short(opcode), _) => (&[opcode], 1),
            (Self::Jump, 2) => (&[0xeb], 1),
            (Self::If(condition), 2) => (&[0x70 | condition], 1),
            (Self::Jump, _) => (&[0xe9], 4),
            (Self::If(condition), _) => (&[0x0f, 0x80 | condition], 4),
            (Self::Call, _) => (&[0xe8], 4),
        };
        assert!(width == 4 || i8::try_from(distance).is_ok(), "a short branch is out of range");
        opcode.iter().for_each(|&byte| bytes.push(byte));
        bytes.extend_from_slice(&distance.to_le_bytes());
        bytes.truncate(bytes.len() - 4 + width);
    }
}

pub(crate) fn pad(bytes: &mut Vec<u8>, mut size: u32) {
    const NOPS: [&[u8]; 8] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0x00],
        &[0x0f, 0x1f, 0x40, 0x00],
        &[0x0f, 0x1f, 0x44, 0x00, 0x00],
        &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
        &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
        &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
    ];
    while size > 0 {
        let length = size.min(8);
        bytes.extend_from_slice(NOPS[length as usize - 1]);
        size -= length;
    }
}
