//! Keeping the host's bytes and a guest's in step.
//!
//! Beside the two sides lie the bytes that they last agreed on. Only what one side has changed since
//! is carried to the other, so overlapping buffers, other threads and callbacks lose no writes.

use cofferdam::{Domain, Ptr};
use pyo3::Python;

use crate::error::Result;
use crate::sys::{self, memory::Memory};

const CHUNK: usize = 16 << 10;

/// Applies to `target` what has changed between `agreed` and `newer`.
pub fn merge_changes(newer: &[u8], agreed: &[u8], target: &mut [u8]) {
    for ((new, old), byte) in newer.iter().zip(agreed).zip(target) {
        if new != old {
            *byte = *new;
        }
    }
}

/// The same, and agrees on `newer`.
fn merge(newer: &[u8], agreed: &mut [u8], target: &mut [u8]) {
    if target == agreed {
        target.copy_from_slice(newer);
    } else {
        merge_changes(newer, agreed, target);
    }
    agreed.copy_from_slice(newer);
}

/// Runs `body` with room for one chunk of something that is `len` bytes long.
fn with_room<R>(len: usize, body: impl FnOnce(&mut [u8]) -> R) -> R {
    if len <= 256 { body(&mut [0; 256]) } else { body(&mut vec![0; len.min(CHUNK)]) }
}

/// Whether the guest has just these bytes at `address`.
#[inline]
pub fn holds(domain: &Domain, address: u64, bytes: &[u8]) -> Result<bool> {
    if let Some(guest) = [0; 64].get_mut(..bytes.len()) {
        domain.read_into(Ptr::at(address), guest)?;
        return Ok(guest == bytes);
    }
    with_room(bytes.len(), |room| {
        for (index, expected) in bytes.chunks(CHUNK).enumerate() {
            let guest = &mut room[..expected.len()];
            domain.read_into(Ptr::at(address).add(index * CHUNK), guest)?;
            if guest != expected {
                return Ok(false);
            }
        }
        Ok(true)
    })
}

/// Carries the host's changes to the guest, and says whether there were any.
pub fn send(domain: &mut Domain, address: u64, host: &[u8], agreed: &mut [u8]) -> Result<bool> {
    if host == agreed {
        return Ok(false);
    }
    with_room(host.len(), |room| {
        for (index, (host, agreed)) in host.chunks(CHUNK).zip(agreed.chunks_mut(CHUNK)).enumerate()
        {
            if host != agreed {
                let (at, guest) = (Ptr::at(address).add(index * CHUNK), &mut room[..host.len()]);
                domain.read_into(at, guest)?;
                merge(host, agreed, guest);
                domain.write_slice(at, guest)?;
            }
        }
        Ok(true)
    })
}

/// Carries the guest's changes to the host, and says whether there were any.
pub fn fetch(domain: &Domain, address: u64, host: &mut [u8], agreed: &mut [u8]) -> Result<bool> {
    with_room(host.len(), |room| {
        let mut has_changed = false;
        for (index, (host, agreed)) in
            host.chunks_mut(CHUNK).zip(agreed.chunks_mut(CHUNK)).enumerate()
        {
            let guest = &mut room[..host.len()];
            domain.read_into(Ptr::at(address).add(index * CHUNK), guest)?;
            if guest != agreed {
                merge(guest, agreed, host);
                has_changed = true;
            }
        }
        Ok(has_changed)
    })
}

/// A ctypes object without pointers that shows guest memory, as `pointer.contents` does.
pub struct Mirror {
    pub memory: Memory,
    pub handle: u64,
    pub address: u64,
    pub agreed: Vec<u8>,
}

impl Mirror {
    pub fn overlaps(&self, address: u64, len: usize) -> bool {
        address < self.address.saturating_add(self.agreed.len() as u64)
            && self.address < address.saturating_add(len as u64)
    }

    /// Whether the only references are the two that its `Memory` holds.
    pub fn is_abandoned(&self, py: Python<'_>) -> bool {
        sys::references(self.memory.owner().bind(py)) == 2
    }

    pub fn send(&mut self, domain: &mut Domain) -> Result<bool> {
        send(domain, self.address, self.memory.bytes(), &mut self.agreed)
    }

    /// If the library has freed and unmapped the memory, the mirror keeps what it had.
    pub fn fetch(&mut self, domain: &Domain) {
        let _ = fetch(domain, self.address, self.memory.bytes_mut(), &mut self.agreed);
    }
}
