//! Declaring C unions.

use super::CType;
use super::layout::Layout;

/// Declares unions that have a C form, so that they can be passed, returned, read and written.
///
/// ```
/// cofferdam::c_union! {
///     #[derive(Debug)]
///     pub union Number { narrow: f32, wide: f64 }
/// }
///
/// let number = Number { storage: [2.5f64.to_bits()] };
/// assert_eq!(cofferdam::c_size_of::<Number>(), 8);
/// ```
///
/// The members decide its size and the registers that it travels in. In Rust it is a struct with
/// one field, `storage`: an array of unsigned integers as wide as its alignment. To use one member
/// of a union in a domain's memory, [cast](crate::Ptr::cast) the pointer to it.
#[macro_export]
macro_rules! c_union {
    (@layout $($type:ty),+) => {
        $crate::__c_struct::Layout::union(&[$(<$type as $crate::CType>::LAYOUT),+])
    };
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis union $name:ident { $($member:ident: $type:ty),+ $(,)? }
    )*) => {$(
        $($crate::c_struct!(@check $($attribute)*);)*

        #[derive(::core::clone::Clone, ::core::marker::Copy)]
        $(#[$($attribute)*])*
        $visibility struct $name {
            /// The bytes that its members share.
            pub storage: [
                <$crate::__c_struct::Aligned<{ $crate::c_union!(@layout $($type),+).units().0 }>
                    as $crate::__c_struct::Unit>::Integer;
                $crate::c_union!(@layout $($type),+).units().1
            ],
        }

        impl $crate::CType for $name {
            const LAYOUT: $crate::__c_struct::Layout = $crate::c_union!(@layout $($type),+);

            #[inline]
            fn encode(
                &self,
                bytes: &mut [u8],
                provenance: &$crate::__c_struct::Provenance<'_>,
            ) -> $crate::Result<()> {
                $crate::CType::encode(&self.storage, bytes, provenance)
            }

            #[inline]
            fn decode(bytes: &[u8], provenance: &$crate::__c_struct::Provenance<'_>) -> Self {
                Self { storage: $crate::CType::decode(bytes, provenance) }
            }
        }
    )*};
}

impl Layout {
    /// The size and the number of the integers that store a union of this layout.
    pub const fn units(self) -> (usize, usize) {
        (self.align, self.size / self.align)
    }
}

/// An alignment, as a type.
pub struct Aligned<const BYTES: usize>;

/// Names the unsigned integer that has an alignment.
pub trait Unit {
    /// That integer.
    type Integer: CType;
}

macro_rules! units {
    ($($integer:ty),*) => {$(
        impl Unit for Aligned<{ size_of::<$integer>() }> {
            type Integer = $integer;
        }
    )*};
}

units!(u8, u16, u32, u64, u128);
