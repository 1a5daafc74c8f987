//! Where the Arm procedure call standard (AAPCS64) puts each argument and the result.
//!
//! On Linux a variadic function is called like any other. When the host calls, the guest's stack
//! looks like this, and each part is 16-byte aligned:
//!
//! ```text
//!  sp
//!  | arguments on the stack | pad | copies of large arguments | a result in memory | pad |
//!  |<--- argument_bytes --->|                                 ^ result_offset
//!  |<--------------------------------- stack_bytes ------------------------------------->|
//! ```

use std::marker::PhantomData;

use cofferdam_runtime::arch::convention::{ARGUMENT_REGISTERS, MAX_MEMBERS, Registers, Returned};

use super::{EIGHTBYTE, MAX_ARGUMENTS, STACK_ALIGN, from_words, to_words};
use crate::Result;
use crate::value::layout::{Layout, REGISTER_BYTES};
use crate::value::transfer::{self, Incoming, Outgoing};
use crate::value::{CType, Provenance};

/// Where a value travels.
#[derive(Clone, Copy)]
pub(in crate::value) enum Location {
    /// In the integer registers from this one on.
    Integer(usize),
    /// In the vector registers from `first` on, with `each` bytes in each.
    Vector { first: usize, each: usize },
    /// This many bytes above the stack pointer.
    Stack(usize),
}

impl Location {
    #[inline(always)]
    fn put(
        self,
        value: &impl Outgoing,
        provenance: &Provenance,
        (integer, vector): (&mut [u64], &mut [u128]),
        stack: &mut [u8],
    ) -> Result<()> {
        match self {
            Self::Integer(first) => {
                let count = value.size().div_ceil(EIGHTBYTE);
                integer[first..][..count].copy_from_slice(&to_words(value, provenance)?[..count]);
            }
            Self::Vector { first, each } => {
                let mut bytes = [0; MAX_MEMBERS * REGISTER_BYTES];
                value.write(&mut bytes[..value.size()], provenance)?;
                for (register, member) in
                    vector[first..].iter_mut().zip(bytes[..value.size()].chunks(each))
                {
                    bytemuck::bytes_of_mut(register)[..each].copy_from_slice(member);
                }
            }
            Self::Stack(offset) => value.write(&mut stack[offset..][..value.size()], provenance)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn get<I: Incoming>(
        self,
        value: I,
        provenance: &Provenance,
        (integer, vector): (&[u64], &[u128]),
        stack: &[u8],
    ) -> I::Value {
        match self {
            Self::Integer(first) => {
                let word = |index| integer.get(first + index).copied().unwrap_or(0);
                from_words(value, [word(0), word(1)], provenance)
            }
            Self::Vector { first, each } => {
                let mut bytes = [0; MAX_MEMBERS * REGISTER_BYTES];
                for (member, register) in
                    bytes[..value.size()].chunks_mut(each).zip(&vector[first..])
                {
                    member.copy_from_slice(&register.to_le_bytes()[..each]);
                }
                value.read(&bytes, provenance)
            }
            Self::Stack(offset) => value.read(&stack[offset..], provenance),
        }
    }
}

/// How much of each kind of room is taken.
struct Taken {
    integer: usize,
    vector: usize,
    stack: usize,
}

impl Taken {
    const NONE: Self = Self { integer: 0, vector: 0, stack: 0 };

    /// Finds a place for a value, unless it is too large to be passed itself. Once one value has
    /// not fitted in a kind of register, no later one goes there.
    const fn take(&mut self, layout: &Layout) -> Option<Location> {
        match layout.float_size {
            Some(each) if layout.size <= MAX_MEMBERS * each => {
                let first = self.vector;
                self.vector += layout.size / each;
                if self.vector <= ARGUMENT_REGISTERS {
                    return Some(Location::Vector { first, each });
                }
            }
            _ if layout.size > REGISTER_BYTES => return None,
            _ if layout.size == 0 => return Some(Location::Integer(0)),
            _ => {
                let first = self.integer.next_multiple_of(layout.align.div_ceil(EIGHTBYTE));
                self.integer = first + layout.size.div_ceil(EIGHTBYTE);
                if self.integer <= ARGUMENT_REGISTERS {
                    return Some(Location::Integer(first));
                }
            }
        }
        let offset = layout.offset_after(self.stack);
        self.stack = offset + layout.size.next_multiple_of(EIGHTBYTE);
        Some(Location::Stack(offset))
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
        let mut taken = Taken::NONE;
        let mut arguments = [ArgumentLocation::Value(Location::Stack(0)); MAX_ARGUMENTS];
        let mut index = 0;
        while index < layouts.len() {
            arguments[index] = match taken.take(&layouts[index]) {
                Some(place) => ArgumentLocation::Value(place),
                None => {
                    let pointer = taken.take(&u64::LAYOUT).expect("a pointer is small");
                    ArgumentLocation::Reference { pointer, copy: 0 }
                }
            };
            index += 1;
        }

        let argument_bytes = taken.stack;
        let mut stack_bytes = argument_bytes.next_multiple_of(STACK_ALIGN);
        index = 0;
        while index < layouts.len() {
            if let ArgumentLocation::Reference { copy, .. } = &mut arguments[index] {
                *copy = stack_bytes;
                stack_bytes += layouts[index].size.next_multiple_of(STACK_ALIGN);
            }
            index += 1;
        }

        // A result comes back where it would go as the only argument.
        let mut nothing = Taken::NONE;
        let result = ResultLocation(nothing.take(&result_layout));
        let mut result_offset = None;
        if result.0.is_none() {
            result_offset = Some(stack_bytes);
            stack_bytes += result_layout.size.next_multiple_of(STACK_ALIGN);
        }
        let vector_count = taken.vector as u64;
        Self { arguments, result, vector_count, argument_bytes, result_offset, stack_bytes }
    }

    pub const fn returns_x87(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(in crate::value) enum ArgumentLocation {
    Value(Location),
    /// Passed as a pointer to a copy. The host puts its copy this far above the stack pointer.
    Reference {
        pointer: Location,
        copy: usize,
    },
}

impl ArgumentLocation {
    #[inline(always)]
    pub fn put(
        self,
        value: &impl Outgoing,
        provenance: &Provenance,
        stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()> {
        let registers = (&mut registers.integer[..], &mut registers.vector[..]);
        match self {
            Self::Value(place) => place.put(value, provenance, registers, stack),
            Self::Reference { pointer, copy } => {
                value.write(&mut stack[copy..][..value.size()], provenance)?;
                pointer.put(&stack_address.wrapping_add(copy as u64), provenance, registers, stack)
            }
        }
    }

    #[inline(always)]
    pub fn get<I: Incoming>(
        self,
        value: I,
        registers: &Registers,
        stack: &[u8],
        provenance: &Provenance,
        read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
    ) -> Result<I::Value> {
        let registers = (&registers.integer[..], &registers.vector[..]);
        match self {
            Self::Value(place) => Ok(place.get(value, provenance, registers, stack)),
            Self::Reference { pointer, .. } => {
                let address = pointer.get(PhantomData, provenance, registers, stack);
                transfer::read_incoming(value, provenance, |bytes| read(address, bytes))
            }
        }
    }
}

/// With `None`, the result is at an address that the caller passes in `x8`.
#[derive(Clone, Copy)]
pub(in crate::value) struct ResultLocation(Option<Location>);

impl ResultLocation {
    /// Gives a callback's result to the guest that called it with `registers`.
    #[inline(always)]
    pub fn put(
        self,
        value: &impl Outgoing,
        registers: &Registers,
        provenance: &Provenance,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<Returned> {
        let Returned { mut integer, mut vector } = Returned::default();
        match self.0 {
            Some(place) => place.put(value, provenance, (&mut integer, &mut vector), &mut []),
            None => transfer::write_value(value, provenance, |bytes| {
                write(registers.result_address, bytes)
            }),
        }?;
        Ok(Returned { integer, vector })
    }

    /// Takes a guest's result. One in memory is at the start of `room`.
    #[inline(always)]
    pub fn get<I: Incoming>(
        self,
        value: I,
        returned: &Returned,
        room: &[u8],
        provenance: &Provenance,
    ) -> I::Value {
        let place = self.0.unwrap_or(Location::Stack(0));
        place.get(value, provenance, (&returned.integer, &returned.vector), room)
    }
}
