//! Records that a stray write cannot change unnoticed.
//!
//! Which pages a vault has, who has them open and whose a protection key is all decide what a scope
//! opens. Each such record carries a check, which is verified whenever the record is used, and a
//! mismatch stops the process. Keeping the records read-only would stop it sooner, but each scope
//! changes some of them, and would then pay for four more changes of rights.

mod mutex;
mod word;

use std::hash::{Hash, Hasher};
use std::ops::Deref;

use rustc_hash::FxHasher;

pub use self::mutex::{CheckedGuard, CheckedMutex};
pub use self::word::CheckedWord;

/// A value that never changes. The check covers what its `Hash` covers.
#[derive(Clone, Debug)]
pub struct Checked<T: Hash> {
    value: T,
    sum: u64,
}

impl<T: Hash> Checked<T> {
    /// Each later use of `value` stops the process if it has changed.
    #[inline(always)]
    pub fn new(value: T) -> Self {
        Self { sum: checksum(&value), value }
    }
}

impl<T: Hash> Deref for Checked<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        ensure(checksum(&self.value) == self.sum);
        &self.value
    }
}

/// The value's own `drop` uses it too.
impl<T: Hash> Drop for Checked<T> {
    #[inline(always)]
    fn drop(&mut self) {
        ensure(checksum(&self.value) == self.sum);
    }
}

/// Stops the process unless the records agree. It is async-signal-safe.
#[inline(always)]
pub fn ensure(is_intact: bool) {
    #[cold]
    fn stop() -> ! {
        let line =
            b"cofferdam: a stray write has changed the records of vaults or protection keys: \
                     find it with AddressSanitizer, or run the code that makes it in a domain\n";
        // SAFETY: the call only reads the line.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        std::process::abort()
    }
    if !is_intact {
        stop();
    }
}

/// Each step of this hash is a bijection, so a change to any one field changes the sum. The seed
/// keeps a record of zeros from passing.
#[inline(always)]
fn checksum(value: &impl Hash) -> u64 {
    let mut hasher = FxHasher::with_seed(0x2545_f491);
    value.hash(&mut hasher);
    hasher.finish()
}
