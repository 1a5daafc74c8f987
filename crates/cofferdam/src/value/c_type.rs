//! The trait for types that have a C form, and that form for Rust's own types.

use std::borrow::Cow;

use super::layout::{Class, Layout};
use super::{Provenance, transfer};
use crate::Result;

/// A type that has a C form, and so can be an argument, a result, a field or data in a domain.
///
/// | C | Rust |
/// |---|---|
/// | integers, `__int128`, enums | the integer of that size and sign, or an alias in [`std::ffi`] |
/// | `float`, `double`, `long double` | `f32`, `f64`, [`LongDouble`](crate::LongDouble) |
/// | `_Bool` | `bool`; any byte but zero is `true` |
/// | `void` as a result | `()` |
/// | `T *`, and a parameter written `T name[N]` | [`Ptr<T>`](crate::Ptr) |
/// | `R (*)(A, B)` | [`Function<fn(A, B) -> R>`](crate::Function) |
/// | an array in a struct or in memory | `[T; N]` |
/// | `T _Complex` | [`Complex<T>`](crate::Complex) |
/// | a struct, bit-fields | see [`c_struct!`](crate::c_struct) |
/// | a union | see [`c_union!`](crate::c_union) |
///
/// Whatever bytes a guest produces decode to a valid value. Implement this trait only through
/// those two macros: its items may change in any release.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no C form, so it cannot cross into or out of a domain",
    note = "use `Ptr<T>` for a pointer or a reference, and declare a struct with `c_struct!`"
)]
pub trait CType: Copy + Send + Sync {
    #[doc(hidden)]
    const LAYOUT: Layout;
    #[doc(hidden)]
    const SIZE: usize = Self::LAYOUT.size;
    #[doc(hidden)]
    const ALIGN: usize = Self::LAYOUT.align;

    /// Writes the C form over `SIZE` zero bytes, and leaves its padding alone.
    #[doc(hidden)]
    fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()>;

    /// Reads the C form from `SIZE` bytes of any value.
    #[doc(hidden)]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self;

    /// Encodes a slice. Types that are their own C form override this, to save a copy.
    #[doc(hidden)]
    fn encode_slice<'a>(values: &'a [Self], provenance: &Provenance) -> Result<Cow<'a, [u8]>> {
        let mut bytes = transfer::zeroed(transfer::byte_length::<Self>(values.len())?)?;
        encode_each(values, &mut bytes, provenance)?;
        Ok(Cow::Owned(bytes))
    }

    /// Decodes a `Vec`, and is overridden for the same reason. `SIZE` is not zero, and `count` has
    /// passed `byte_length`.
    #[doc(hidden)]
    fn read_vec(
        count: usize,
        provenance: &Provenance,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Vec<Self>> {
        let mut bytes = transfer::zeroed(count * Self::SIZE)?;
        read(&mut bytes)?;
        let mut values = transfer::with_capacity(count)?;
        values.extend(bytes.chunks_exact(Self::SIZE).map(|bytes| Self::decode(bytes, provenance)));
        Ok(values)
    }
}

/// What C's `sizeof` gives for `T`.
///
/// Rust's own `size_of` differs for anything that holds a [`Ptr`](crate::Ptr), which carries more
/// than an address while the host has it.
pub const fn c_size_of<T: CType>() -> usize {
    T::SIZE
}

macro_rules! numbers {
    ($($number:ty),* => $layout:expr) => {$(
        impl CType for $number {
            const LAYOUT: Layout = $layout;

            #[inline]
            fn encode(&self, bytes: &mut [u8], _: &Provenance) -> Result<()> {
                bytes.copy_from_slice(bytemuck::bytes_of(self));
                Ok(())
            }

            #[inline]
            fn decode(bytes: &[u8], _: &Provenance) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }

            #[inline]
            fn encode_slice<'a>(values: &'a [Self], _: &Provenance) -> Result<Cow<'a, [u8]>> {
                Ok(Cow::Borrowed(bytemuck::cast_slice(values)))
            }

            fn read_vec(
                count: usize,
                _: &Provenance,
                read: impl FnOnce(&mut [u8]) -> Result<()>,
            ) -> Result<Vec<Self>> {
                let mut values = transfer::zeroed(count)?;
                read(bytemuck::cast_slice_mut(&mut values))?;
                Ok(values)
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, u128, usize => Layout::integer(size_of::<Self>(), false));
numbers!(i8, i16, i32, i64, i128, isize => Layout::integer(size_of::<Self>(), true));
numbers!(f32, f64 => Layout::scalar(size_of::<Self>(), Class::Vector));

impl CType for bool {
    const LAYOUT: Layout = u8::LAYOUT;

    #[inline]
    fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        u8::from(*self).encode(bytes, provenance)
    }

    #[inline]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
        u8::decode(bytes, provenance) != 0
    }
}

impl CType for () {
    const LAYOUT: Layout = Layout::VOID;

    #[inline]
    fn encode(&self, _: &mut [u8], _: &Provenance) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn decode(_: &[u8], _: &Provenance) -> Self {}
}

impl<T: CType, const N: usize> CType for [T; N] {
    const LAYOUT: Layout = Layout::array(T::LAYOUT, N);

    #[inline]
    fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        encode_each(self, bytes, provenance)
    }

    #[inline]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
        std::array::from_fn(|index| T::decode(&bytes[index * T::SIZE..][..T::SIZE], provenance))
    }

    fn encode_slice<'a>(values: &'a [Self], provenance: &Provenance) -> Result<Cow<'a, [u8]>> {
        T::encode_slice(values.as_flattened(), provenance)
    }
}

#[inline]
fn encode_each<T: CType>(values: &[T], bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
    for (index, value) in values.iter().enumerate() {
        value.encode(&mut bytes[index * T::SIZE..][..T::SIZE], provenance)?;
    }
    Ok(())
}
