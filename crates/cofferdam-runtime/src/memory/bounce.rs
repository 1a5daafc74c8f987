//! A host buffer for a guest's bytes that are on their way somewhere else.

use std::ops::{Deref, DerefMut};

/// A bounce buffer. Wiped on drop, because it may hold a private domain's data.
pub(crate) struct Bounce(Vec<u8>);

impl Bounce {
    pub fn new(length: usize) -> Self {
        Self(vec![0; length])
    }
}

impl Deref for Bounce {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Bounce {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        self.0.fill(0);
        std::hint::black_box(&mut self.0);
        // Copying has passed the bytes through the vector registers.
        cofferdam_os::scrub::clear_registers();
    }
}
