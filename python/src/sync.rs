//! Keeping the host's bytes and a guest's in step.
//!
//! A sync is a three-way merge. The *baseline* is the bytes at the last sync, and only what one side
//! has changed since is carried to the other. So overlapping buffers, other threads and callbacks
//! lose no writes.

use cofferdam::{Domain, Ptr};
use pyo3::Python;

use crate::error::Result;
use crate::sys::{self, memory::Memory};

const CHUNK: usize = 16 << 10;

/// Applies to `target` what has changed between `baseline` and `newer`.
pub fn merge_changes(newer: &[u8], baseline: &[u8], target: &mut [u8]) {
    for ((new, old), byte) in newer.iter().zip(baseline).zip(target) {
        if new != old {
            *byte = *new;
        }
    }
}

/// Like [`merge_changes`], and makes `newer` the baseline.
fn merge(newer: &[u8], baseline: &mut [u8], target: &mut [u8]) {
    if target == baseline {
        target.copy_from_slice(newer);
    } else {
        merge_changes(newer, baseline, target);
    }
    baseline.copy_from_slice(newer);
}

/// Runs `body` with a buffer for one chunk of something that is `len` bytes long.
fn with_scratch<R>(len: usize, body: impl FnOnce(&mut [u8]) -> R) -> R {
    if len <= 256 { body(&mut [0; 256]) } else { body(&mut vec![0; len.min(CHUNK)]) }
}

/// True if the guest has exactly these bytes at `address`.
#[inline]
pub fn holds(domain: &Domain, address: u64, bytes: &[u8]) -> Result<bool> {
    if let Some(guest) = [0; 64].get_mut(..bytes.len()) {
        domain.read_into(Ptr::at(address), guest)?;
        return Ok(guest == bytes);
    }
    with_scratch(bytes.len(), |scratch| {
        for (index, expected) in bytes.chunks(CHUNK).enumerate() {
            let guest = &mut scratch[..expected.len()];
            domain.read_into(Ptr::at(address).add(index * CHUNK), guest)?;
            if guest != expected {
                return Ok(false);
            }
        }
        Ok(true)
    })
}

/// Carries the host's changes to the guest, and says whether there were any.
pub fn send(domain: &mut Domain, address: u64, host: &[u8], baseline: &mut [u8]) -> Result<bool> {
    if host == baseline {
        return Ok(false);
    }
    with_scratch(host.len(), |scratch| {
        for (index, (host, baseline)) in
            host.chunks(CHUNK).zip(baseline.chunks_mut(CHUNK)).enumerate()
        {
            if host != baseline {
                let (at, guest) = (Ptr::at(address).add(index * CHUNK), &mut scratch[..host.len()]);
                domain.read_into(at, guest)?;
                merge(host, baseline, guest);
                domain.write_slice(at, guest)?;
            }
        }
        Ok(true)
    })
}

/// Carries the guest's changes to the host, and says whether there were any.
pub fn fetch(domain: &Domain, address: u64, host: &mut [u8], baseline: &mut [u8]) -> Result<bool> {
    with_scratch(host.len(), |scratch| {
        let mut has_changed = false;
        for (index, (host, baseline)) in
            host.chunks_mut(CHUNK).zip(baseline.chunks_mut(CHUNK)).enumerate()
        {
            let guest = &mut scratch[..host.len()];
            domain.read_into(Ptr::at(address).add(index * CHUNK), guest)?;
            if guest != baseline {
                merge(guest, baseline, host);
                has_changed = true;
            }
        }
        Ok(has_changed)
    })
}

/// A ctypes object without pointers that shows guest memory, as `pointer.contents` does.
pub struct SyncedView {
    pub memory: Memory,
    pub handle: u64,
    pub address: u64,
    pub baseline: Vec<u8>,
}

impl SyncedView {
    pub fn overlaps(&self, address: u64, len: usize) -> bool {
        address < self.address.saturating_add(self.baseline.len() as u64)
            && self.address < address.saturating_add(len as u64)
    }

    /// True if the object's only references are the two that its `Memory` holds.
    pub fn is_abandoned(&self, py: Python<'_>) -> bool {
        sys::references(self.memory.owner().bind(py)) == 2
    }

    pub fn send(&mut self, domain: &mut Domain) -> Result<bool> {
        send(domain, self.address, self.memory.bytes(), &mut self.baseline)
    }

    /// If the library has freed and unmapped the memory, the view keeps what it had.
    pub fn fetch(&mut self, domain: &Domain) {
        let _ = fetch(domain, self.address, self.memory.bytes_mut(), &mut self.baseline);
    }
}
