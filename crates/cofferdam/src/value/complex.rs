//! C's complex numbers.

use super::layout::Layout;
use super::{CType, LongDouble, Provenance};
use crate::Result;

/// C's `_Complex`, of `f32`, `f64` or [`LongDouble`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

macro_rules! complex {
    ($($part:ty),*) => {$(
        impl CType for Complex<$part> {
            const LAYOUT: Layout = Layout::complex(<$part>::LAYOUT);

            #[inline]
            fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
                [self.re, self.im].encode(bytes, provenance)
            }

            #[inline]
            fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
                let [re, im] = CType::decode(bytes, provenance);
                Self { re, im }
            }
        }
    )*};
}

complex!(f32, f64, LongDouble);
