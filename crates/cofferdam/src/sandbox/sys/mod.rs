//! The unsafe code of `#[sandbox]`. All that is here runs in a guest; [`cast`] runs on both sides,
//! and [`lent`] in the host.
#![allow(unsafe_code)]

pub(super) mod cast;
pub(super) mod lent;

use std::{ptr, slice};

use super::passing::deserialise;
use super::request::Arguments;
use super::service;
use crate::sys::guest::host_call;

/// The arguments of a sandboxed call. Only the host can make one, by calling an entry.
#[repr(C)]
pub struct Inbox {
    start: *mut u8,
    length: usize,
}

impl Inbox {
    #[inline(always)]
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the host has filled this memory for this call alone, and never passes null.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

/// The bytes of a Region that the host has granted for the call in progress.
pub(super) struct GrantedBytes {
    address: usize,
    length: usize,
}

impl GrantedBytes {
    /// Takes the address and the length from the next argument, which the host itself must have sent.
    pub fn take(arguments: &mut Arguments<'_>) -> Self {
        assert!(arguments.is_from_host, "only the host can lend a buffer");
        let [address, length]: [u64; 2] = deserialise(arguments);
        Self { address: address as usize, length: length as usize }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the host has mapped the Region there, and its owner has lent it to this call.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as in `bytes`. A body has `&mut` access only to a Region that was lent mutably.
        unsafe { slice::from_raw_parts_mut(start, self.length) }
    }
}

/// Makes a host call that fills `buffer`, or a part of it.
pub(super) fn have_filled(service: u64, buffer: &mut [u8], argument: u64) -> u64 {
    assert!(matches!(service, service::FETCH | service::READ));
    let address = buffer.as_mut_ptr().expose_provenance() as u64;
    // SAFETY: these services write no more than the given length at the given address.
    unsafe { host_call(service, [address, buffer.len() as u64, argument, 0, 0]) }
}

/// Has the guest's `malloc` keep what is freed, and get `ahead` bytes of heap now. Growing the heap
/// in a call costs system calls and page faults, and a transient domain would pay them every time.
pub(super) fn keep_heap(ahead: usize) {
    const LARGEST_THRESHOLD: i32 = 32 << 20;
    // SAFETY: these calls only tune the allocator, and free what they allocate.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_THRESHOLD);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGEST_THRESHOLD);
        libc::free(std::hint::black_box(libc::malloc(ahead)));
    }
}
