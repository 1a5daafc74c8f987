//! Where each argument and the result go. Every CPU's file offers the same names.
//!
//! The [`Plan`] of a `fn` type is made at compile time, so moving a value to or from its place
//! compiles to moves. That of a prototype is made once, at run time, by the same code.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod this_cpu;

pub(super) use self::this_cpu::Plan;
use super::Provenance;
use super::layout::REGISTER_BYTES;
use super::transfer::{Incoming, Outgoing};
use crate::Result;

/// As many as C requires a compiler to allow.
pub(super) const MAX_ARGUMENTS: usize = 127;
const EIGHTBYTE: usize = 8;
const STACK_ALIGN: usize = 16;

/// The eightbytes of a small value. Integers are extended, because clang's code relies on it.
#[inline(always)]
fn to_words(value: &impl Outgoing, provenance: &Provenance) -> Result<[u64; 2]> {
    let mut bytes = [0; REGISTER_BYTES];
    value.write(&mut bytes[..value.size()], provenance)?;
    let [mut low, high]: [u64; 2] = bytemuck::cast(bytes);
    if value.is_signed() && value.size() < EIGHTBYTE {
        low = sign_extend(low, value.size()).cast_unsigned();
    }
    Ok([low, high])
}

/// A small value from its eightbytes. The bits beyond its size are rubbish, and are ignored.
#[inline(always)]
fn from_words<I: Incoming>(value: I, words: [u64; 2], provenance: &Provenance) -> I::Value {
    value.read(bytemuck::bytes_of(&words), provenance)
}

/// The signed integer in the low `size` bytes of `word`.
#[inline(always)]
pub(super) fn sign_extend(word: u64, size: usize) -> i64 {
    let spare_bits = 8 * (EIGHTBYTE - size);
    (word << spare_bits).cast_signed() >> spare_bits
}
