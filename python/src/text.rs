//! Copies of a guest's strings, for the `c_char_p` fields that ctypes reads without asking.
//!
//! A struct can be copied, and outlive the object that keeps its strings. So their memory is never
//! freed, and is reused only for strings, and late. The worst that such a struct can show is
//! another string from a guest.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use pyo3::prelude::*;

use crate::lock;

/// For each size, this many bytes of dead strings are left alone.
const QUARANTINE: usize = 1 << 20;

/// Enough for a wide NUL.
const TERMINATOR: usize = 4;

struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
    /// Where the string is in its guest.
    handle: u64,
}

struct Pool {
    buffers: BTreeMap<u64, Buffer>,
    /// By the logarithm of their size, oldest first.
    dead: [VecDeque<u64>; usize::BITS as usize],
}

static POOL: Mutex<Pool> =
    Mutex::new(Pool { buffers: BTreeMap::new(), dead: [const { VecDeque::new() }; _] });

/// Keeps a copy's memory from being reused.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Text {
    pub address: u64,
}

impl Text {
    pub fn new(text: &[u8], handle: u64) -> Self {
        let size = (text.len() + TERMINATOR).next_power_of_two().max(32);
        let Pool { buffers, dead } = &mut *lock(&POOL);
        let dead = &mut dead[size.ilog2() as usize];
        let reused = (dead.len() * size > QUARANTINE).then(|| dead.pop_front()).flatten();
        let reused = reused.and_then(|address| buffers.remove(&address));
        let mut bytes = reused.map_or_else(|| vec![0; size].into(), |buffer| buffer.bytes);
        bytes[..text.len()].copy_from_slice(text);
        bytes[text.len()..][..TERMINATOR].fill(0);
        bytes[size - TERMINATOR..].fill(0);
        let address = bytes.as_ptr() as u64;
        buffers.insert(address, Buffer { bytes, len: text.len(), handle });
        Self { address }
    }
}

impl Drop for Text {
    fn drop(&mut self) {
        let pool = &mut *lock(&POOL);
        pool.dead[pool.buffers[&self.address].bytes.len().ilog2() as usize].push_back(self.address);
    }
}

/// The handle of the original, if `address` is in a copy.
pub fn original(address: u64) -> Option<u64> {
    let pool = lock(&POOL);
    let (start, buffer) = pool.buffers.range(..=address).next_back()?;
    (address - start < buffer.bytes.len() as u64).then(|| buffer.handle + (address - start))
}

/// True if a copy of exactly this string starts at `address`.
pub fn is_copy(address: u64, text: &[u8]) -> bool {
    lock(&POOL).buffers.get(&address).is_some_and(|buffer| buffer.bytes[..buffer.len] == *text)
}
