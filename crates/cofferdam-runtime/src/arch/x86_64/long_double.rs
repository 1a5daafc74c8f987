//! The x87's 80-bit numbers.

pub const BYTES: usize = 10;

/// The sign and exponent, and the significand with its leading one.
pub fn split([significand @ .., low, high]: [u8; BYTES]) -> (u16, u64) {
    (u16::from_le_bytes([low, high]), u64::from_le_bytes(significand))
}

pub fn join(sign_and_exponent: u16, significand: u64) -> [u8; BYTES] {
    let bits = u128::from(sign_and_exponent) << 64 | u128::from(significand);
    std::array::from_fn(|byte| bits.to_le_bytes()[byte])
}
