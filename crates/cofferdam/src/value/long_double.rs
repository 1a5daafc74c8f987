//! Floating-point numbers with a 15-bit exponent, which is what both CPUs' `long double` has.

use std::fmt;

use cofferdam_runtime::arch::long_double::{BYTES, join, split};

use super::layout::{Class, Layout};
use super::{CType, Provenance};
use crate::Result;

const BIAS: i32 = 16383;
const SIGN: u16 = 1 << 15;
/// The exponent of infinities and NaNs.
const NOT_FINITE: u16 = SIGN - 1;
/// The significand's leading one.
const INTEGER_BIT: u64 = 1 << 63;
const QUIET_BIT: u64 = 1 << 62;

const F64_BIAS: i32 = 1023;
const F64_FRACTION_BITS: u32 = 52;
/// The exponent of the smallest normal `f64`, which the subnormal ones share.
const F64_MIN_EXPONENT: i32 = 1 - F64_BIAS;
/// How much longer our significand is than an `f64`'s.
const EXTRA_BITS: u32 = u64::BITS - f64::MANTISSA_DIGITS;

/// C's `long double`: an x87 number of 10 bytes on x86-64, an IEEE one of 16 on aarch64.
///
/// It keeps every bit on its way from one call to the next. For arithmetic, convert it to `f64`.
/// Equality compares bits, so a NaN equals itself and the two zeros differ.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct LongDouble([u8; BYTES]);

impl LongDouble {
    /// The number with this representation in memory.
    pub const fn from_le_bytes(bytes: [u8; BYTES]) -> Self {
        Self(bytes)
    }

    /// Exactly the integer of this sign and magnitude.
    pub(super) fn from_integer(is_negative: bool, magnitude: u64) -> Self {
        let Some(exponent) = magnitude.checked_ilog2() else { return Self::default() };
        let sign = if is_negative { SIGN } else { 0 };
        Self(join(sign | (BIAS as u16 + exponent as u16), magnitude << magnitude.leading_zeros()))
    }

    /// The number's representation in memory, without the padding that C adds.
    pub fn to_le_bytes(self) -> [u8; BYTES] {
        self.0
    }

    /// The nearest `f64`, as a cast in C gives it. Encodings that the x87 rejects become NaN.
    pub fn to_f64(self) -> f64 {
        let (sign_and_exponent, significand) = split(self.0);
        let biased = sign_and_exponent & !SIGN;
        let magnitude = match (biased, significand) {
            (0, _) => 0.0,
            (_, ..INTEGER_BIT) => return -f64::NAN,
            (NOT_FINITE, INTEGER_BIT) => f64::INFINITY,
            (NOT_FINITE, payload) => {
                f64::from_bits(f64::INFINITY.to_bits() | (payload | QUIET_BIT) >> EXTRA_BITS)
            }
            (_, significand) => round_to_f64(significand, i32::from(biased) - BIAS),
        };
        if sign_and_exponent & SIGN == 0 { magnitude } else { -magnitude }
    }
}

/// Rounds `significand / 2^63 * 2^exponent` to nearest, ties to even. The top bit is set.
fn round_to_f64(significand: u64, exponent: i32) -> f64 {
    if exponent > F64_BIAS {
        return f64::INFINITY;
    }
    let kept_exponent = exponent.max(F64_MIN_EXPONENT);
    let dropped_bits = EXTRA_BITS + kept_exponent.abs_diff(exponent);
    if dropped_bits > u64::BITS {
        return 0.0;
    }
    let wide = u128::from(significand) << (u64::BITS - dropped_bits);
    let (kept, dropped) = ((wide >> u64::BITS) as u64, wide as u64);
    let half = 1 << 63;
    let round_up = dropped > half || (dropped == half && kept % 2 == 1);
    // The leading one, and any carry out of the rounding, add themselves to the exponent field.
    let exponent_field = u64::from(kept_exponent.abs_diff(F64_MIN_EXPONENT)) << F64_FRACTION_BITS;
    f64::from_bits(exponent_field + kept + u64::from(round_up))
}

impl From<f64> for LongDouble {
    /// Every `f64` converts exactly.
    fn from(value: f64) -> Self {
        let bits = value.abs().to_bits();
        let fraction = (bits << EXTRA_BITS) & !INTEGER_BIT;
        let (significand, biased) = if value == 0.0 {
            (0, 0)
        } else if !value.is_finite() {
            (INTEGER_BIT | fraction, NOT_FINITE)
        } else if value.is_subnormal() {
            let shift = fraction.leading_zeros();
            (fraction << shift, (F64_MIN_EXPONENT - shift as i32 + BIAS) as u16)
        } else {
            (INTEGER_BIT | fraction, ((bits >> F64_FRACTION_BITS) as i32 - F64_BIAS + BIAS) as u16)
        };
        let sign = if value.is_sign_negative() { SIGN } else { 0 };
        Self(join(sign | biased, significand))
    }
}

impl CType for LongDouble {
    const LAYOUT: Layout = Layout::scalar(16, Class::LongDouble);

    #[inline]
    fn encode(&self, bytes: &mut [u8], _: &Provenance) -> Result<()> {
        bytes[..BYTES].copy_from_slice(&self.to_le_bytes());
        Ok(())
    }

    #[inline]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
        Self::from_le_bytes(CType::decode(&bytes[..BYTES], provenance))
    }
}

impl fmt::Debug for LongDouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LongDouble").field(&self.to_f64()).finish()
    }
}
