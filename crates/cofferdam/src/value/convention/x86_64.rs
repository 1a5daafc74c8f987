//! Where the System V x86-64 convention puts each argument and the result.
//!
//! When the host calls, the guest's stack looks like this:
//!
//! ```text
//!  rsp             rsp + 8, 16-byte aligned       16-byte aligned
//!  | return address | arguments on the stack | pad | a result in memory | pad |
//!                   |<--- argument_bytes --->|     ^ result_offset
//!                   |<-------------------- stack_bytes ---------------------->|
//! ```

use cofferdam_runtime::arch::convention::{
    INTEGER_ARGUMENTS, Registers, Returned, VECTOR_ARGUMENTS,
};

use super::{EIGHTBYTE, MAX_ARGUMENTS, STACK_ALIGN, from_words, to_words};
use crate::Result;
use crate::value::layout::{Class, Layout, REGISTER_BYTES};
use crate::value::transfer::{self, Incoming, Outgoing};
use crate::value::{CType, Complex, LongDouble, Provenance};

/// The NaN that the x87 gives for an empty register.
const INDEFINITE: [u8; 10] = [0, 0, 0, 0, 0, 0, 0, 0xc0, 0xff, 0xff];

/// The register of one eightbyte, as an index into [`Registers`] or [`Returned`].
#[derive(Clone, Copy)]
pub(in crate::value) enum Register {
    None,
    Integer(usize),
    Vector(usize),
}

/// How many registers of each kind are taken.
#[derive(Clone, Copy)]
struct Taken {
    integer: usize,
    vector: usize,
}

impl Taken {
    const NONE: Self = Self { integer: 0, vector: 0 };

    /// Takes a register for every eightbyte of a value, or takes none.
    const fn take(&mut self, layout: &Layout) -> Option<[Register; 2]> {
        let Some(classes) = eightbytes(layout) else { return None };
        let mut after = *self;
        let mut registers = [Register::None; 2];
        let mut index = 0;
        while index < classes.len() {
            match classes[index] {
                Class::Padding => {}
                Class::Integer if after.integer < INTEGER_ARGUMENTS => {
                    registers[index] = Register::Integer(after.integer);
                    after.integer += 1;
                }
                Class::Vector if after.vector < VECTOR_ARGUMENTS => {
                    registers[index] = Register::Vector(after.vector);
                    after.vector += 1;
                }
                _ => return None,
            }
            index += 1;
        }
        *self = after;
        Some(registers)
    }
}

/// Where everything in one signature goes.
pub(in crate::value) struct Plan {
    pub arguments: [ArgumentLocation; MAX_ARGUMENTS],
    pub result: ResultLocation,
    pub vector_count: u64,
    pub argument_bytes: usize,
    pub result_offset: Option<usize>,
    pub stack_bytes: usize,
}

impl Plan {
    pub const fn new(layouts: &[Layout], result_layout: Layout) -> Self {
        let result = ResultLocation::of(&result_layout);
        let in_memory = matches!(result, ResultLocation::Memory);

        // The address for a result in memory goes first, as a hidden argument.
        let mut taken = Taken { integer: in_memory as usize, vector: 0 };
        let mut arguments = [ArgumentLocation::Stack(0); MAX_ARGUMENTS];
        let mut argument_bytes = 0;
        let mut index = 0;
        while index < layouts.len() {
            let layout = &layouts[index];
            arguments[index] = match taken.take(layout) {
                Some(registers) => ArgumentLocation::Registers(registers),
                None => {
                    let offset = layout.offset_after(argument_bytes);
                    argument_bytes = offset + layout.size.next_multiple_of(EIGHTBYTE);
                    ArgumentLocation::Stack(offset)
                }
            };
            index += 1;
        }

        let mut stack_bytes = argument_bytes.next_multiple_of(STACK_ALIGN);
        let mut result_offset = None;
        if in_memory {
            result_offset = Some(stack_bytes);
            stack_bytes += result_layout.size.next_multiple_of(STACK_ALIGN);
        }
        let vector_count = taken.vector as u64;
        Self { arguments, result, vector_count, argument_bytes, result_offset, stack_bytes }
    }

    pub const fn returns_x87(&self) -> bool {
        matches!(self.result, ResultLocation::X87)
    }
}

#[derive(Clone, Copy)]
pub(in crate::value) enum ArgumentLocation {
    Registers([Register; 2]),
    /// This many bytes above the return address.
    Stack(usize),
}

impl ArgumentLocation {
    #[inline(always)]
    pub fn put(
        self,
        value: &impl Outgoing,
        provenance: &Provenance,
        _stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()> {
        match self {
            Self::Registers(places) => {
                let words = to_words(value, provenance)?;
                scatter(words, places, &mut registers.integer, &mut registers.vector);
                Ok(())
            }
            Self::Stack(offset) if value.size() < EIGHTBYTE => {
                let [word, _] = to_words(value, provenance)?;
                word.encode(&mut stack[offset..][..EIGHTBYTE], provenance)
            }
            Self::Stack(offset) => value.write(&mut stack[offset..][..value.size()], provenance),
        }
    }

    #[inline(always)]
    pub fn get<I: Incoming>(
        self,
        value: I,
        registers: &Registers,
        stack: &[u8],
        provenance: &Provenance,
        _read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
    ) -> Result<I::Value> {
        Ok(match self {
            Self::Registers(places) => {
                from_words(value, gather(places, &registers.integer, &registers.vector), provenance)
            }
            Self::Stack(offset) => value.read(&stack[offset..], provenance),
        })
    }
}

#[derive(Clone, Copy)]
pub(in crate::value) enum ResultLocation {
    Registers([Register; 2]),
    /// A `long double`, or the two parts of a complex one.
    X87,
    /// At an address that the caller passes in `rdi` and gets back in `rax`.
    Memory,
}

impl ResultLocation {
    const fn of(layout: &Layout) -> Self {
        let mut taken = Taken::NONE;
        match (taken.take(layout), eightbytes(layout)) {
            (Some(registers), _) => Self::Registers(registers),
            (None, Some([Class::LongDouble, _])) => Self::X87,
            (None, None) if layout.is_complex => Self::X87,
            (None, _) => Self::Memory,
        }
    }

    /// Gives a callback's result to the guest that called it with `registers`.
    #[inline(always)]
    pub fn put(
        self,
        value: &impl Outgoing,
        registers: &Registers,
        provenance: &Provenance,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<Returned> {
        let mut returned = Returned::default();
        match self {
            Self::Registers(places) => {
                let words = to_words(value, provenance)?;
                scatter(words, places, &mut returned.integer, &mut returned.vector);
            }
            Self::X87 => {
                let mut bytes = [0; Complex::<LongDouble>::SIZE];
                value.write(&mut bytes[..value.size()], provenance)?;
                let parts = bytes[..value.size()].chunks(LongDouble::SIZE);
                for (register, part) in returned.x87.iter_mut().zip(parts) {
                    *register = part.first_chunk().copied();
                }
            }
            Self::Memory => {
                let address = registers.integer[0];
                transfer::write_value(value, provenance, |bytes| write(address, bytes))?;
                returned.integer[0] = address;
            }
        }
        Ok(returned)
    }

    /// Takes a guest's result. One in memory is at the start of `room`, whatever `rax` claims.
    #[inline(always)]
    pub fn get<I: Incoming>(
        self,
        value: I,
        returned: &Returned,
        room: &[u8],
        provenance: &Provenance,
    ) -> I::Value {
        match self {
            Self::Registers(places) => {
                from_words(value, gather(places, &returned.integer, &returned.vector), provenance)
            }
            Self::X87 => {
                let mut bytes = [0; Complex::<LongDouble>::SIZE];
                for (part, register) in bytes.chunks_mut(LongDouble::SIZE).zip(returned.x87) {
                    part[..INDEFINITE.len()].copy_from_slice(&register.unwrap_or(INDEFINITE));
                }
                value.read(&bytes, provenance)
            }
            Self::Memory => value.read(room, provenance),
        }
    }
}

/// The class of each eightbyte, or `None` for a value that is too large for registers.
const fn eightbytes(layout: &Layout) -> Option<[Class; 2]> {
    if layout.size > REGISTER_BYTES { None } else { Some(layout.eightbytes()) }
}

#[inline(always)]
fn scatter(words: [u64; 2], places: [Register; 2], integer: &mut [u64], vector: &mut [u64]) {
    let mut store = |word, place| match place {
        Register::None => {}
        Register::Integer(index) => integer[index] = word,
        Register::Vector(index) => vector[index] = word,
    };
    store(words[0], places[0]);
    store(words[1], places[1]);
}

#[inline(always)]
fn gather(places: [Register; 2], integer: &[u64], vector: &[u64]) -> [u64; 2] {
    let load = |place| match place {
        Register::None => 0,
        Register::Integer(index) => integer[index],
        Register::Vector(index) => vector[index],
    };
    [load(places[0]), load(places[1])]
}
