//! What the fuzzers in `fuzz/` run. Each takes any bytes, and panics if a promise is broken.

mod system_calls;

use std::collections::BTreeMap;

#[cfg(fuzzing)]
pub use cofferdam_runtime::fuzz::{elf, translation};
use serde_core::de::IgnoredAny;

pub use self::system_calls::system_calls;
use crate::sandbox::decode;

/// Reads a sandboxed function's reply as one of several types, within a budget.
pub fn replies(input: &[u8]) {
    const BUDGET: usize = 1 << 16;
    type Nested = BTreeMap<String, Vec<Option<Box<Result<(char, bool), [i16; 3]>>>>>;
    let Some((shape, bytes)) = input.split_first() else { return };
    match shape % 8 {
        0 => drop(decode::<IgnoredAny>(bytes, BUDGET)),
        1 => drop(decode::<Nested>(bytes, BUDGET)),
        2 => drop(decode::<crate::Error>(bytes, BUDGET).map(|error| format!("{error:#}"))),
        3 => drop(decode::<(&str, &[u8], f32, u128, std::ffi::CString)>(bytes, BUDGET)),
        4 => drop(decode::<(std::time::Duration, std::net::SocketAddr)>(bytes, BUDGET)),
        5 => {
            let texts = decode::<Vec<String>>(bytes, BUDGET).unwrap_or_default();
            assert!(texts.iter().all(|text| str::from_utf8(text.as_bytes()).is_ok()));
        }
        6 => {
            let rows = decode::<Vec<Vec<u64>>>(bytes, BUDGET).unwrap_or_default();
            assert!(rows.iter().map(|row| 8 * row.len()).sum::<usize>() <= BUDGET);
        }
        _ => {
            let values = decode::<Vec<Option<[u64; 32]>>>(bytes, BUDGET).unwrap_or_default();
            assert!(size_of_val(&*values) <= BUDGET);
        }
    }
}

#[test]
fn the_targets_survive_noise() {
    let mut random = fastrand::Rng::with_seed(1);
    for target in [replies, system_calls] {
        (0..200).for_each(|length| target(&Vec::from_iter((0..length).map(|_| random.u8(..)))));
    }
}
