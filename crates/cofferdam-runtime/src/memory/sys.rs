//! The one unsafe step of this layer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use cofferdam_os::sealed::SealedBytes;

/// Maps the file of a [`Ledger`](super::ledger::Ledger).
pub(super) fn view_of_ledger(
    file: File,
    used: impl Fn() -> Vec<Range<u64>> + Send + Sync + 'static,
) -> io::Result<SealedBytes> {
    // SAFETY: only one domain's manager and address space read a ledger that may still be written.
    // A commit writes it while it has both borrowed mutably, and holds no slice of it meanwhile.
    unsafe { SealedBytes::rewritable(file, used) }
}
