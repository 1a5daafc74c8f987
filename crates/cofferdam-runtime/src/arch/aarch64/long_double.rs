//! IEEE 754's 128-bit numbers.

pub const BYTES: usize = 16;

const FRACTION_BITS: u32 = 112;
const LEADING_ONE: u64 = 1 << 63;

/// How much of the fraction does not fit in 64 bits behind the leading one.
const DROPPED_BITS: u32 = FRACTION_BITS - 63;

/// The sign and exponent, and the significand with its leading one. The significand's last bit is
/// sticky: it is set if any dropped bit is, which is all that rounding needs.
pub fn split(bytes: [u8; BYTES]) -> (u16, u64) {
    let bits = u128::from_le_bytes(bytes);
    let is_inexact = bits.trailing_zeros() < DROPPED_BITS;
    let significand = LEADING_ONE | (bits >> DROPPED_BITS) as u64 | u64::from(is_inexact);
    ((bits >> FRACTION_BITS) as u16, significand)
}

pub fn join(sign_and_exponent: u16, significand: u64) -> [u8; BYTES] {
    let fraction = u128::from(significand & !LEADING_ONE) << DROPPED_BITS;
    (u128::from(sign_and_exponent) << FRACTION_BITS | fraction).to_le_bytes()
}
