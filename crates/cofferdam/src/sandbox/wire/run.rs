//! Runs of plain elements, and telling when serde is dealing with one.

use std::any::TypeId;
use std::fmt::{self, Display};

use bytemuck::{Contiguous, Pod};
use serde_core::de::{self, DeserializeOwned, Deserializer, Visitor};

use crate::sandbox::sys::cast;
use crate::{Domain, Ptr};

/// What a number is, or a run is made of.
#[derive(Clone, Copy, Debug, PartialEq, Contiguous)]
#[repr(u8)]
pub enum Element {
    /// The bytes of a string.
    Text,
    /// Bytes that serde knows as such, and not as a sequence.
    Bytes,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
    U128,
    I128,
}

/// Runs `$body` for each type whose `Vec` is copied whole.
macro_rules! for_each_plain_type {
    (|$type:ident, $element:ident| $body:block) => {
        for_each_plain_type!(@ $type, $element, $body; u8 U8, i8 I8, u16 U16, i16 I16, u32 U32,
            i32 I32, f32 F32, u64 U64, i64 I64, f64 F64, usize U64, isize I64)
    };
    (@ $type:ident, $element:ident, $body:block; $($each:ident $name:ident),*) => {
        $({
            type $type = $each;
            let $element = Element::$name;
            $body
        })*
    };
}

impl Element {
    pub fn size(self) -> usize {
        use Element::*;
        match self {
            Text | Bytes | U8 | I8 => 1,
            U16 | I16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
            U128 | I128 => 16,
        }
    }
}

/// The bytes of `items`, if it refers to a slice or a `Vec` of plain numbers.
#[inline(always)]
pub(super) fn as_run<I>(items: &I) -> Option<(Element, &[u8])> {
    for_each_plain_type!(|T, element| {
        if let Some(slice) = cast::as_slice::<I, T>(items) {
            return Some((element, bytemuck::cast_slice(slice)));
        }
    });
    None
}

/// A run's bytes: in the message, or apart from it.
pub(super) enum Run<'de> {
    Inline(&'de [u8]),
    Apart(Parcel),
}

impl Run<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(bytes) => bytes,
            Self::Apart(parcel) => parcel.bytes(),
        }
    }

    /// The run's length must be a multiple of the size of `T`.
    pub fn into_vec<T: Pod>(self) -> Vec<T> {
        fn reuse<A: Pod, T: Pod>(old: Vec<A>) -> Vec<T> {
            bytemuck::try_cast_vec(old)
                .unwrap_or_else(|(_, old)| bytemuck::pod_collect_to_vec(&old))
        }
        match self {
            Self::Inline(bytes) => match bytemuck::try_cast_slice(bytes) {
                Ok(aligned) => aligned.to_vec(),
                Err(_) => bytemuck::pod_collect_to_vec(bytes),
            },
            Self::Apart(Parcel::Of1(items)) => reuse(items),
            Self::Apart(Parcel::Of2(items)) => reuse(items),
            Self::Apart(Parcel::Of4(items)) => reuse(items),
            Self::Apart(Parcel::Of8(items)) => reuse(items),
        }
    }

    /// Makes a `Vec` of the run directly, if `V` is serde's own visitor for that `Vec`.
    #[inline(always)]
    pub fn shortcut<'de, V: Visitor<'de>>(self, found: Element) -> Result<V::Value, Self> {
        for_each_plain_type!(|T, element| {
            if let Some(convert) = cast::from_vec::<T, V::Value>()
                && found == element
                && visitor_of::<Vec<T>>() == Some(typeid::of::<V>())
            {
                return Ok(convert(self.into_vec()));
            }
        });
        Err(self)
    }
}

/// A long run, copied straight from the guest into the `Vec` that the caller will get.
pub enum Parcel {
    Of1(Vec<u8>),
    Of2(Vec<u16>),
    Of4(Vec<u32>),
    Of8(Vec<u64>),
}

impl Parcel {
    /// Copies `length` bytes that are elements of `size` bytes.
    pub fn copy(domain: &Domain, address: u64, length: usize, size: u64) -> crate::Result<Self> {
        match size {
            2 => domain.copy_out(Ptr::at(address), length / 2).map(Self::Of2),
            4 => domain.copy_out(Ptr::at(address), length / 4).map(Self::Of4),
            8 => domain.copy_out(Ptr::at(address), length / 8).map(Self::Of8),
            _ => domain.copy_out(Ptr::at(address), length).map(Self::Of1),
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Of1(items) => items,
            Self::Of2(items) => bytemuck::cast_slice(items),
            Self::Of4(items) => bytemuck::cast_slice(items),
            Self::Of8(items) => bytemuck::cast_slice(items),
        }
    }
}

/// The type of the visitor that `T` deserialises itself with. This folds to a constant.
#[inline(always)]
fn visitor_of<T: DeserializeOwned>() -> Option<TypeId> {
    T::deserialize(Spy(None)).err()?.0
}

/// A deserialiser that does nothing but fail with the type of its visitor.
#[derive(Debug)]
struct Spy(Option<TypeId>);

impl<'de> Deserializer<'de> for Spy {
    type Error = Self;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self> {
        Err(Self(Some(typeid::of::<V>())))
    }

    serde_core::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl Display for Spy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Spy {}

impl de::Error for Spy {
    fn custom<T: Display>(_: T) -> Self {
        Self(None)
    }
}
