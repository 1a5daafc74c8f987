//! Declaring C structs, and pointing at their fields.

use std::ops::Range;

use super::layout::Layout;
use super::{CType, Ptr};

/// Declares structs that have a C form, so that they can be passed, returned, read and written.
///
/// ```
/// use cofferdam::{Function, Ptr, c_size_of, c_struct};
///
/// c_struct! {
///     /// A list of buffers.
///     #[derive(Debug, Default)]
///     pub struct Chunk {
///         pub data: Ptr<u8>,
///         pub length: u32,
///         pub next: Ptr<Chunk>,
///         pub release: Function<fn(Ptr<Chunk>)>,
///     }
/// }
///
/// assert_eq!(c_size_of::<Chunk>(), 32);
/// ```
///
/// Each field is a [`CType`], which may be another such struct. `Clone` and `Copy` are derived for
/// you. The struct itself is an ordinary Rust one. It takes C's layout as it crosses into a
/// domain, with zeros for padding, so ask [`c_size_of`](crate::c_size_of) for its size.
///
/// # The rest of C
///
/// | C | Declare |
/// |---|---|
/// | `_Complex` | [`Complex`](crate::Complex) |
/// | a union | [`c_union!`](crate::c_union) |
/// | bit-fields | an unsigned integer for each unit of storage; the first field is its low bits |
/// | a flexible array member | `[T; 0]`, reached with [`field!`](crate::field) and [`Ptr::cast`] |
/// | a packed struct, behind a pointer | `[u8; N]` for each field |
///
/// A packed or over-aligned struct, a vector and a `_Float128` cannot be passed by value, since no
/// stand-in would travel in the same registers. Call a C function of your own that takes a pointer.
///
/// `repr` is refused, since it would change the Rust struct and not its C form:
///
/// ```compile_fail
/// cofferdam::c_struct! {
///     #[repr(packed)]
///     struct Header { tag: u8, length: u32 }
/// }
/// ```
#[macro_export]
macro_rules! c_struct {
    (@check repr $($rest:tt)*) => {
        ::core::compile_error!(
            "c_struct! computes the C layout from the fields alone: remove `repr`, and declare \
             the fields of a packed struct as arrays of bytes"
        );
    };
    (@check $($attribute:tt)*) => {};
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )*) => {$(
        $($crate::c_struct!(@check $($attribute)*);)*

        #[derive(::core::clone::Clone, ::core::marker::Copy)]
        $(#[$($attribute)*])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)+
        }

        impl $crate::__c_struct::CStruct for $name {
            const FIELDS: &'static [(&'static str, $crate::__c_struct::Layout)] =
                &[$((::core::stringify!($field), <$type as $crate::CType>::LAYOUT)),+];
        }

        impl $crate::CType for $name {
            const LAYOUT: $crate::__c_struct::Layout = $crate::__c_struct::Layout::structure(
                <Self as $crate::__c_struct::CStruct>::FIELDS,
            );

            #[inline]
            fn encode(
                &self,
                bytes: &mut [u8],
                provenance: &$crate::__c_struct::Provenance<'_>,
            ) -> $crate::Result<()> {
                let mut cursor = $crate::__c_struct::Cursor::START;
                $($crate::CType::encode(
                    &self.$field,
                    &mut bytes[cursor.field::<$type>()],
                    provenance,
                )?;)+
                ::core::result::Result::Ok(())
            }

            #[inline]
            fn decode(bytes: &[u8], provenance: &$crate::__c_struct::Provenance<'_>) -> Self {
                let mut cursor = $crate::__c_struct::Cursor::START;
                Self {
                    $($field: $crate::CType::decode(&bytes[cursor.field::<$type>()], provenance),)+
                }
            }
        }
    )*};
}

/// A pointer to one field of a [`c_struct!`](crate::c_struct): C's `&pointer->field`.
///
/// ```
/// use cofferdam::{Ptr, c_struct, field};
///
/// c_struct! {
///     struct Buffer { data: Ptr<u8>, length: u32 }
/// }
///
/// let buffer = Ptr::<Buffer>::at(0x1000);
/// let length: Ptr<u32> = field!(buffer, Buffer, length);
/// assert_eq!(length.address(), 0x1008);
/// ```
#[macro_export]
macro_rules! field {
    ($pointer:expr, $struct:ty, $field:ident $(,)?) => {
        $crate::__c_struct::field_pointer::<$struct, _>(
            $pointer,
            const { $crate::__c_struct::offset_of::<$struct>(::core::stringify!($field)) },
            |value| &value.$field,
        )
    };
}

/// A struct that `c_struct!` declared.
pub trait CStruct {
    /// The name and layout of each field, in order.
    const FIELDS: &'static [(&'static str, Layout)];
}

/// Walks over the fields of a struct. Once inlined, the offsets are constants.
pub struct Cursor {
    end: usize,
}

impl Cursor {
    /// Before the first field.
    pub const START: Self = Self { end: 0 };

    /// The bytes of the next field, which is a `T`.
    #[inline(always)]
    pub const fn field<T: CType>(&mut self) -> Range<usize> {
        self.advance(&T::LAYOUT)
    }

    #[inline(always)]
    const fn advance(&mut self, field: &Layout) -> Range<usize> {
        let start = field.offset_after(self.end);
        self.end = start + field.size;
        start..self.end
    }
}

/// C's `offsetof`, for use at compile time.
pub const fn offset_of<S: CStruct>(name: &str) -> usize {
    let mut cursor = Cursor::START;
    let mut fields = S::FIELDS;
    while let [(candidate, layout), rest @ ..] = fields {
        let offset = cursor.advance(layout).start;
        if same_bytes(candidate.as_bytes(), name.as_bytes()) {
            return offset;
        }
        fields = rest;
    }
    panic!("the struct has no field of this name");
}

/// `==`, which a `const fn` cannot use on slices.
const fn same_bytes(mut left: &[u8], mut right: &[u8]) -> bool {
    while let ([first, left_rest @ ..], [second, right_rest @ ..]) = (left, right) {
        if *first != *second {
            return false;
        }
        (left, right) = (left_rest, right_rest);
    }
    left.is_empty() && right.is_empty()
}

/// `_select` is never called: it has the compiler find the field's type and check its visibility.
pub const fn field_pointer<S, F>(base: Ptr<S>, offset: usize, _select: fn(&S) -> &F) -> Ptr<F> {
    base.byte_add(offset).cast()
}
