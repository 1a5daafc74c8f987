//! An atomic number with its check in the same word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::ensure;

const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
const INVERSE: u64 = 0xf1de_83e1_9937_733d;
const OFFSET: u64 = 0x5851_f42d_4c95_7f2d;
const _: () = assert!(FACTOR.wrapping_mul(INVERSE) == 1);

/// A number below `2^BITS`, in an AN code: it is kept as `value * FACTOR + OFFSET`. Other words
/// decode to numbers that are too large, and adding still takes one instruction.
#[derive(Debug)]
pub struct CheckedWord<const BITS: u32 = 32>(AtomicU64);

impl<const BITS: u32> CheckedWord<BITS> {
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(encode(value)))
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        Self::in_range(decode(self.0.load(SeqCst)))
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(encode(Self::in_range(value)), Release);
    }

    /// Returns the sum.
    #[inline(always)]
    pub fn add(&self, change: i64) -> u64 {
        let before = self.0.fetch_add(FACTOR.wrapping_mul(change as u64), SeqCst);
        Self::in_range(decode(before).wrapping_add_signed(change))
    }

    /// Applies `change` unless it gives `None`, and returns the value that was replaced.
    #[inline(always)]
    pub fn update(&self, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let change = |word| change(Self::in_range(decode(word))).map(encode);
        self.0.fetch_update(SeqCst, SeqCst, change).ok().map(decode)
    }

    #[inline(always)]
    fn in_range(value: u64) -> u64 {
        ensure(value >> BITS == 0);
        value
    }
}

impl<const BITS: u32> Default for CheckedWord<BITS> {
    fn default() -> Self {
        Self::new(0)
    }
}

#[inline(always)]
const fn encode(value: u64) -> u64 {
    value.wrapping_mul(FACTOR).wrapping_add(OFFSET)
}

#[inline(always)]
fn decode(word: u64) -> u64 {
    word.wrapping_sub(OFFSET).wrapping_mul(INVERSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_change_to_two_neighbouring_bytes_and_no_fill_passes() {
        for shift in (0..64).step_by(8) {
            let changes = (1..=0xffff_u64).map(|change| change << shift).filter(|&it| it != 0);
            for moved_by in changes.map(|change| change.wrapping_mul(INVERSE)) {
                assert!(moved_by.min(moved_by.wrapping_neg()) >> 32 != 0);
            }
        }
        assert!((0..=255).all(|byte| decode(u64::from_ne_bytes([byte; 8])) >> 52 != 0));
    }
}
