//! The guest's side of a transfer: one buffer or several, taken as one run of bytes.

use std::ops::Range;

use rustix::io::Errno;

use crate::memory::{BadAddress, GuestMemory};
use crate::monitor::syscall::Stall;

/// The most that passes through the host's memory at a time.
pub const CHUNK: usize = 256 << 10;

/// Linux's limits on one call.
pub const MAX_TRANSFER: u64 = 0x7fff_f000;
const MAX_PARTS: u64 = 1024;

/// The address and the length of each buffer.
pub enum Buffers {
    One([u64; 2]),
    Many(Vec<[u64; 2]>),
}

impl Buffers {
    /// Reads an array of `struct iovec`.
    pub fn vectored(memory: &impl GuestMemory, address: u64, count: u64) -> Result<Self, Stall> {
        if count > MAX_PARTS {
            return Err(Errno::INVAL.into());
        }
        let mut parts = vec![[0; 2]; count as usize];
        if count > 0 {
            memory.read(address, bytemuck::cast_slice_mut(&mut parts))?;
        }
        if parts.iter().any(|&[_, length]| length > i64::MAX as u64) {
            return Err(Errno::INVAL.into());
        }
        Ok(Self::Many(parts))
    }

    pub fn len(&self) -> u64 {
        let total = self.parts().iter().fold(0, |total: u64, part| total.saturating_add(part[1]));
        total.min(MAX_TRANSFER)
    }

    pub fn gather(
        &self,
        memory: &impl GuestMemory,
        skip: u64,
        into: &mut [u8],
    ) -> Result<(), BadAddress> {
        self.each_piece(skip, into.len(), |address, range| memory.read(address, &mut into[range]))
    }

    pub fn scatter(
        &self,
        memory: &mut impl GuestMemory,
        skip: u64,
        bytes: &[u8],
    ) -> Result<(), BadAddress> {
        self.each_piece(skip, bytes.len(), |address, range| memory.write(address, &bytes[range]))
    }

    pub fn check_writable(
        &self,
        memory: &impl GuestMemory,
        skip: u64,
        length: usize,
    ) -> Result<(), BadAddress> {
        self.each_piece(skip, length, |address, range| {
            memory.check_writable(address, range.len() as u64)
        })
    }

    fn parts(&self) -> &[[u64; 2]] {
        match self {
            Self::One(part) => std::slice::from_ref(part),
            Self::Many(parts) => parts,
        }
    }

    /// Visits the `length` bytes after the first `skip`: each piece's address, and its range.
    fn each_piece(
        &self,
        mut skip: u64,
        length: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Result<(), BadAddress>,
    ) -> Result<(), BadAddress> {
        let mut done = 0;
        for &[address, size] in self.parts() {
            let skipped = skip.min(size);
            skip -= skipped;
            let piece = (size - skipped).min((length - done) as u64) as usize;
            if piece > 0 {
                visit(
                    address.checked_add(skipped).ok_or(BadAddress(address))?,
                    done..done + piece,
                )?;
                done += piece;
            }
        }
        Ok(())
    }
}
