//! Dynamic values, and their conversion to and from the C form of a [`Type`].

use std::ffi::c_void;

use super::types::{Form, Type, invalid};
use crate::value::Provenance;
use crate::value::convention::sign_extend;
use crate::value::transfer::{Incoming, Outgoing};
use crate::{CType, Error, LongDouble, Ptr, Result};

/// An argument or a result.
///
/// | Type | Arrives as | Can be given as |
/// |---|---|---|
/// | an integer, `_Bool` | `Signed` or `Unsigned` | either, converted as C does |
/// | `float`, `double` | `Float` | `Float`, `Signed`, `Unsigned` |
/// | `long double` | `Bytes` | the same, or `Bytes` |
/// | a pointer | `Ptr` | `Ptr`, or an integer that is zero |
/// | a struct, a union, `_Complex`, `__int128` | `Bytes` | `Bytes` |
///
/// Any type but a pointer can be given as `Bytes`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// The result of a function that has none.
    Void,
    /// A signed integer.
    Signed(i64),
    /// An unsigned integer.
    Unsigned(u64),
    /// A floating-point number.
    Float(f64),
    /// A pointer, which goes stale as any does.
    Ptr(Ptr<c_void>),
    /// The C form, padding and all: clear any that could hold a secret. For the pointers in it,
    /// see [`Domain::address`](crate::Domain::address) and [`pointer`](crate::Domain::pointer).
    Bytes(&'a [u8]),
}

/// A value that is to be passed as a type.
pub(super) struct Given<'a>(pub &'a Type, pub Value<'a>);

/// A type, and at least the room that it needs.
pub(super) struct Expected<'t, 'room>(pub &'t Type, pub &'room mut [u8]);

impl Outgoing for Given<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[inline(always)]
    fn is_signed(&self) -> bool {
        self.0.layout.signed
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        use Value::*;
        match (self.0.form, self.1) {
            (Form::Integer, Signed(number)) => write_integer(number.cast_unsigned(), bytes),
            (Form::Integer, Unsigned(number)) => write_integer(number, bytes),
            (Form::Pointer, Ptr(ptr)) => return ptr.encode(bytes, provenance),
            (Form::Void, _) | (Form::Pointer | Form::Bool, Signed(0) | Unsigned(0)) => {}
            (Form::Bool, Signed(_) | Unsigned(_)) => bytes[0] = 1,
            (Form::Float | Form::LongDouble, Float(_) | Signed(_) | Unsigned(_)) => {
                return write_float(self.1, bytes, provenance);
            }
            (form, Bytes(given)) if given.len() == bytes.len() && form != Form::Pointer => {
                bytes.copy_from_slice(given);
            }
            _ => return Err(self.mismatch()),
        }
        Ok(())
    }
}

impl Given<'_> {
    #[cold]
    fn mismatch(&self) -> Error {
        let given = match self.1 {
            Value::Void => "nothing".into(),
            Value::Signed(_) | Value::Unsigned(_) => "an integer".into(),
            Value::Float(_) => "a floating-point number".into(),
            Value::Ptr(_) => "a pointer".into(),
            Value::Bytes(bytes) => format!("{} bytes", bytes.len()),
        };
        invalid(format!("the signature has {:?} here, but got {given}", self.0))
    }
}

/// Each width has its own arm, since a copy of a variable length would call `memcpy`.
#[inline(always)]
fn write_integer(number: u64, bytes: &mut [u8]) {
    let whole = number.to_le_bytes();
    match bytes.len() {
        8 => bytes.copy_from_slice(&whole),
        4 => bytes.copy_from_slice(&whole[..4]),
        2 => bytes.copy_from_slice(&whole[..2]),
        _ => bytes[0] = whole[0],
    }
}

fn write_float(value: Value, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
    use Value::*;
    // An integer never goes by way of a double, which would round it once too often.
    match (value, bytes.len()) {
        (Float(number), 4) => (number as f32).encode(bytes, provenance),
        (Signed(number), 4) => (number as f32).encode(bytes, provenance),
        (Unsigned(number), 4) => (number as f32).encode(bytes, provenance),
        (Float(number), 8) => number.encode(bytes, provenance),
        (Signed(number), 8) => (number as f64).encode(bytes, provenance),
        (Unsigned(number), 8) => (number as f64).encode(bytes, provenance),
        (Float(number), _) => LongDouble::from(number).encode(bytes, provenance),
        (Signed(number), _) => {
            LongDouble::from_integer(number < 0, number.unsigned_abs()).encode(bytes, provenance)
        }
        (Unsigned(number), _) => LongDouble::from_integer(false, number).encode(bytes, provenance),
        _ => unreachable!("only numbers are converted"),
    }
}

impl<'room> Incoming for Expected<'_, 'room> {
    type Value = Value<'room>;

    #[inline(always)]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[inline(always)]
    fn read(self, bytes: &[u8], provenance: &Provenance) -> Value<'room> {
        let Self(expected, room) = self;
        let bytes = &bytes[..expected.size()];
        let integer = || match bytes.len() {
            8 => u64::decode(bytes, provenance),
            4 => u32::decode(bytes, provenance).into(),
            2 => u16::decode(bytes, provenance).into(),
            _ => bytes[0].into(),
        };
        match expected.form {
            Form::Void => Value::Void,
            Form::Bool => Value::Unsigned((bytes[0] != 0).into()),
            Form::Integer if expected.layout.signed => {
                Value::Signed(sign_extend(integer(), bytes.len()))
            }
            Form::Integer => Value::Unsigned(integer()),
            Form::Float if bytes.len() == 4 => Value::Float(f32::decode(bytes, provenance).into()),
            Form::Float => Value::Float(f64::decode(bytes, provenance)),
            Form::Pointer => Value::Ptr(Ptr::decode(bytes, provenance)),
            Form::LongDouble | Form::Bytes => {
                let room = &mut room[..bytes.len()];
                room.copy_from_slice(bytes);
                Value::Bytes(room)
            }
        }
    }
}
