//! Descriptions of C types.

use std::ffi::c_void;
use std::fmt;

use crate::value::layout::Layout;
use crate::{CType, Complex, Error, ErrorKind, LongDouble, Ptr, Result};

/// The largest type. No real function takes anything near this size by value.
pub(super) const MAX_SIZE: usize = 1 << 20;

/// A C type. For bit-fields, use the stand-in that [`c_struct!`](crate::c_struct) describes.
#[derive(Clone, Copy)]
pub struct Type {
    pub(super) layout: Layout,
    pub(super) form: Form,
}

/// Which [`Value`](super::Value)s stand for a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Void,
    Bool,
    Integer,
    Float,
    LongDouble,
    Pointer,
    Bytes,
}

macro_rules! scalars {
    ($($(#[$doc:meta])* $name:ident = $rust:ty, $form:ident;)*) => {$(
        $(#[$doc])*
        pub const $name: Self = Self { layout: <$rust>::LAYOUT, form: Form::$form };
    )*};
}

impl Type {
    scalars! {
        /// `void`, as a result.
        VOID = (), Void;
        /// `_Bool`.
        BOOL = bool, Bool;
        /// `int8_t`.
        I8 = i8, Integer;
        /// `uint8_t`.
        U8 = u8, Integer;
        /// `int16_t`.
        I16 = i16, Integer;
        /// `uint16_t`.
        U16 = u16, Integer;
        /// `int32_t`, or `int`.
        I32 = i32, Integer;
        /// `uint32_t`.
        U32 = u32, Integer;
        /// `int64_t`, or `long`.
        I64 = i64, Integer;
        /// `uint64_t`, or `size_t`.
        U64 = u64, Integer;
        /// `__int128`, signed or not. Its values are bytes.
        INT128 = i128, Bytes;
        /// `float`.
        F32 = f32, Float;
        /// `double`.
        F64 = f64, Float;
        /// `long double`. It arrives as bytes, so that no bit is lost.
        LONG_DOUBLE = LongDouble, LongDouble;
        /// `float _Complex`. Its values are bytes, as those of the next two are.
        COMPLEX_F32 = Complex<f32>, Bytes;
        /// `double _Complex`.
        COMPLEX_F64 = Complex<f64>, Bytes;
        /// `long double _Complex`.
        COMPLEX_LONG_DOUBLE = Complex<LongDouble>, Bytes;
        /// A pointer to data or to a function.
        POINTER = Ptr<c_void>, Pointer;
    }

    /// A struct of up to 1 MiB with these fields, in this order.
    pub fn structure(fields: &[Self]) -> Result<Self> {
        if fields.iter().any(|field| field.form == Form::Void) {
            return Err(invalid("a struct cannot have a field of type void"));
        }
        let fields: Vec<_> = fields.iter().map(|field| ("", field.layout)).collect();
        Self::aggregate(Layout::structure(&fields))
    }

    /// A union with these members, in this order.
    pub fn union(members: &[Self]) -> Result<Self> {
        if members.iter().any(|member| member.form == Form::Void) {
            return Err(invalid("a union cannot have a member of type void"));
        }
        let members: Vec<_> = members.iter().map(|member| member.layout).collect();
        Self::aggregate(Layout::union(&members))
    }

    /// `count` of these in a row, as a field of a struct. An array parameter is a pointer.
    pub fn array(self, count: usize) -> Result<Self> {
        match self.size().checked_mul(count) {
            _ if self.form == Form::Void => Err(invalid("there are no arrays of void")),
            Some(..=MAX_SIZE) => Self::aggregate(Layout::array(self.layout, count)),
            _ => Err(too_large()),
        }
    }

    /// What C's `sizeof` gives.
    pub const fn size(&self) -> usize {
        self.layout.size
    }

    /// What C's `_Alignof` gives.
    pub const fn align(&self) -> usize {
        self.layout.align
    }

    /// The room that a value needs beside its [`Value`](super::Value): none, unless it is bytes.
    pub(super) const fn room(&self) -> usize {
        if matches!(self.form, Form::Bytes | Form::LongDouble) { self.size() } else { 0 }
    }

    fn aggregate(layout: Layout) -> Result<Self> {
        if layout.size > MAX_SIZE {
            return Err(too_large());
        }
        Ok(Self { layout, form: Form::Bytes })
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = 8 * self.size();
        match self.form {
            Form::Void => f.write_str("void"),
            Form::Bool => f.write_str("bool"),
            Form::Integer if self.layout.signed => write!(f, "int{bits}_t"),
            Form::Integer => write!(f, "uint{bits}_t"),
            Form::Float => f.write_str(if bits == 32 { "float" } else { "double" }),
            Form::LongDouble => f.write_str("long double"),
            Form::Pointer => f.write_str("a pointer"),
            Form::Bytes => write!(f, "{} bytes", self.size()),
        }
    }
}

pub(super) fn too_large() -> Error {
    invalid("at most 1 MiB can be passed by value: pass a pointer")
}

#[cold]
pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
