//! Integers that the host passes as pointers, though they lead to nothing that can be copied.
//!
//! Most are a callback's user data, such as `id(x)`, and only have to come back as they went. A
//! cookie that is an address in the host is swapped for a token, so that a guest that follows it
//! crashes and does not quietly use whatever it has there.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// An address that always faults: it is not canonical, and its low 32 bits are in the empty first
/// MiB.
pub const POISON: u64 = 0x7d80 << 48 | 0x8_0000;

/// Past this many, the oldest cookie is forgotten, and would come back as a handle.
const MAX_COOKIES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Cookies {
    to_guest: FxHashMap<u64, u64>,
    to_host: FxHashMap<u64, u64>,
    by_age: VecDeque<u64>,
    tokens: u64,
}

impl Cookies {
    pub fn in_guest(&self, word: u64) -> Option<u64> {
        self.to_guest.get(&word).copied()
    }

    #[inline]
    pub fn in_host(&self, word: u64) -> Option<u64> {
        self.to_host.get(&word).copied()
    }

    pub fn add(&mut self, word: u64, is_host_address: bool) -> u64 {
        if self.by_age.len() == MAX_COOKIES {
            let oldest = self.by_age.pop_front().and_then(|word| self.to_guest.remove(&word));
            oldest.and_then(|token| self.to_host.remove(&token));
        }
        self.tokens = self.tokens % (2 * MAX_COOKIES as u64) + 1;
        let token = if is_host_address { POISON | self.tokens << 32 } else { word };
        self.to_guest.insert(word, token);
        self.to_host.insert(token, word);
        self.by_age.push_back(word);
        token
    }
}
