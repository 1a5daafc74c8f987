//! The header's pointers, functions and values.

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use cofferdam::Ptr;
use cofferdam::dynamic::Value;

use crate::status::{Failure, Result, Status, invalid};

/// `cofferdam_ptr`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CPtr {
    address: u64,
    origin: u64,
}

impl CPtr {
    /// Refuses an address that C has filled in itself, which is most likely the host's.
    #[inline]
    pub fn get<T>(self) -> Result<Ptr<T>> {
        match self {
            Self { address: 1.., origin: 0 } => Err(self.made_up()),
            _ => Ok(self.unchecked()),
        }
    }

    #[inline]
    fn unchecked<T>(self) -> Ptr<T> {
        Ptr::from_raw([self.address, self.origin])
    }

    #[cold]
    fn made_up(self) -> Failure {
        not_the_domains(self.address)
    }
}

pub fn not_the_domains(address: u64) -> Failure {
    Status::BAD_POINTER.because(format!(
        "the address {address:#x} is not the domain's: copy the data in with cofferdam_copy_in, \
         or put it in a region"
    ))
}

impl<T> From<Ptr<T>> for CPtr {
    #[inline]
    fn from(ptr: Ptr<T>) -> Self {
        bytemuck::cast(ptr.to_raw())
    }
}

/// `cofferdam_function`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CFunction {
    pub code: CPtr,
    pub signature: u64,
}

/// `cofferdam_span`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub address: u64,
    pub size: usize,
}

/// `cofferdam_kind`.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Kind(u32);

impl Kind {
    pub const VOID: Self = Self(0);
    pub const INT: Self = Self(1);
    pub const UINT: Self = Self(2);
    pub const FLOAT: Self = Self(3);
    pub const POINTER: Self = Self(4);
    pub const BYTES: Self = Self(5);
}

/// `cofferdam_value`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CValue {
    kind: Kind,
    padding: u32,
    union: [u64; 2],
}

impl CValue {
    #[inline]
    pub fn zero(kind: Kind) -> Self {
        Self { kind, ..Self::zeroed() }
    }

    /// `bytes_at` is where the receiver has a copy of the value, if it is bytes.
    #[inline]
    pub fn new(value: Value, bytes_at: u64) -> Self {
        let (kind, union) = match value {
            Value::Void => (Kind::VOID, [0; 2]),
            Value::Signed(number) => (Kind::INT, [number.cast_unsigned(), 0]),
            Value::Unsigned(number) => (Kind::UINT, [number, 0]),
            Value::Float(number) => (Kind::FLOAT, [number.to_bits(), 0]),
            Value::Ptr(ptr) => (Kind::POINTER, ptr.to_raw()),
            Value::Bytes(bytes) => (Kind::BYTES, [bytes_at, bytes.len() as u64]),
        };
        Self { kind, padding: 0, union }
    }

    /// Where the value's bytes are, in the memory of whoever gave it.
    #[inline]
    pub fn span(&self) -> Option<Span> {
        let [address, size] = self.union;
        (self.kind == Kind::BYTES).then_some(Span { address, size: size as usize })
    }

    #[inline]
    pub fn check(&self) -> Result {
        match self.kind {
            Kind::POINTER => bytemuck::cast::<_, CPtr>(self.union).get::<c_void>().map(drop),
            Kind(0..=5) => Ok(()),
            _ => Err(invalid("a value has no valid kind: make it with cofferdam_int or the like")),
        }
    }

    /// Converts a value that has passed [`check`](Self::check). `bytes` fetches its span's contents.
    #[inline]
    pub fn get<'a>(&self, bytes: impl FnOnce(Span) -> &'a [u8]) -> Value<'a> {
        let [word, _] = self.union;
        match self.kind {
            Kind::INT => Value::Signed(word.cast_signed()),
            Kind::UINT => Value::Unsigned(word),
            Kind::FLOAT => Value::Float(f64::from_bits(word)),
            Kind::POINTER => Value::Ptr(bytemuck::cast::<_, CPtr>(self.union).unchecked()),
            _ => self.span().map_or(Value::Void, |span| Value::Bytes(bytes(span))),
        }
    }
}

/// Runs `body` on a zeroed buffer that is aligned for any C type. Up to 512 bytes are on the stack.
#[inline]
pub fn with_scratch<R>(size: usize, body: impl FnOnce(&mut [u8]) -> R) -> R {
    let (mut small, mut medium, mut large);
    let words: &mut [u128] = match size {
        0 => &mut [],
        1..=128 => {
            small = [0; 8];
            &mut small
        }
        129..=512 => {
            medium = [0; 32];
            &mut medium
        }
        _ => {
            large = vec![0; size.div_ceil(size_of::<u128>())];
            &mut large
        }
    };
    body(&mut bytemuck::cast_slice_mut(words)[..size])
}
