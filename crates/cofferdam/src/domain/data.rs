//! Moving data in and out of a guest. Every pointer is checked, and every access is a copy.

use std::ffi::CString;

use super::{Domain, DomainExt, Health};
use crate::elf::Import;
use crate::memory::{BadAddress, GuestMemory, Rights};
use crate::value;
use crate::{CType, Error, ErrorKind, Ptr, Refusal, Result};

const MAX_C_STRING: usize = 256 << 20;

impl Domain {
    /// Allocates room for `count` values, all zeros, with the guest's own `calloc`.
    ///
    /// Like all that the guest allocates, it lasts until it is freed or the domain is rolled back.
    pub fn alloc<T: CType>(&mut self, count: usize) -> Result<Ptr<T>> {
        let bytes = value::byte_length::<T>(count)?;
        self.make_ready()?;
        let ptr =
            self.call_import::<fn(usize, usize) -> Ptr<T>>(Import::Calloc, (bytes.max(1), 1))?;
        self.allocated(ptr, bytes)
    }

    /// Allocates a copy of one value.
    pub fn alloc_value<T: CType>(&mut self, value: &T) -> Result<Ptr<T>> {
        self.copy_in(std::slice::from_ref(value))
    }

    /// Allocates a copy of `values`.
    pub fn copy_in<T: CType>(&mut self, values: &[T]) -> Result<Ptr<T>> {
        let length = value::byte_length::<T>(values.len())?;
        self.make_ready()?;
        let bytes = value::encode_slice(values, &self.provenance())?;
        let ptr = self.call_import::<fn(usize) -> Ptr<T>>(Import::Malloc, (length.max(1),))?;
        self.allocated(ptr, length)?;
        write_bytes(self.monitor.memory_mut(), ptr.address(), &bytes).and(Ok(ptr))
    }

    /// Allocates bytes, and leaves them as they are.
    pub(crate) fn reserve(&mut self, length: usize) -> Result<Ptr<u8>> {
        let ptr = self.call_import::<fn(usize) -> Ptr<u8>>(Import::Malloc, (length,))?;
        self.allocated(ptr, length)
    }

    /// Like [`copy_out`](Self::copy_out), into an empty buffer that may have the room already.
    #[inline]
    pub(crate) fn copy_into(
        &self,
        buffer: &mut Vec<u8>,
        ptr: Ptr<u8>,
        length: usize,
    ) -> Result<()> {
        if length > buffer.capacity() {
            return self.copy_out(ptr, length).map(|bytes| *buffer = bytes);
        }
        buffer.resize(length, 0);
        self.read_into(ptr, buffer)
    }

    /// Allocates a copy of `text` with a NUL after it. It must have none inside.
    pub fn copy_in_c_string(&mut self, text: impl AsRef<[u8]>) -> Result<Ptr<u8>> {
        let text = CString::new(text.as_ref()).map_err(|error| {
            let message = format!(
                "C would end this string at its NUL byte, at offset {}",
                error.nul_position()
            );
            Error::new(ErrorKind::InvalidInput, message)
        })?;
        self.copy_in(text.as_bytes_with_nul())
    }

    /// Frees memory from the guest's `malloc`, whether the host or the guest allocated it.
    pub fn free<T>(&mut self, ptr: Ptr<T>) -> Result<()> {
        self.call_import::<fn(Ptr<T>)>(Import::Free, (ptr,))
    }

    /// Reads one value.
    #[inline]
    pub fn read<T: CType>(&self, ptr: Ptr<T>) -> Result<T> {
        let address = self.reachable(ptr, T::SIZE)?;
        value::read_value(&self.provenance(), |bytes| self.read_bytes(address, bytes))
    }

    /// Reads `count` values. A count that runs past the guest's memory allocates nothing.
    pub fn copy_out<T: CType>(&self, ptr: Ptr<T>, count: usize) -> Result<Vec<T>> {
        let length = value::byte_length::<T>(count)?;
        let address = self.reachable(ptr, length)?;
        let is_mapped = self.monitor.memory().check(address, length as u64, Rights::READ);
        is_mapped.map_err(|at| bad_pointer("read", address, length, at))?;
        value::read_vec(count, &self.provenance(), |bytes| self.read_bytes(address, bytes))
    }

    /// Fills a buffer of the host's.
    pub fn read_into(&self, ptr: Ptr<u8>, buffer: &mut [u8]) -> Result<()> {
        self.read_bytes(self.reachable(ptr, buffer.len())?, buffer)
    }

    /// Reads a string of up to 256 MiB that ends with a NUL.
    pub fn read_c_string(&self, ptr: Ptr<u8>) -> Result<CString> {
        let (address, memory) = (self.reachable(ptr, 1)?, self.monitor.memory());
        // Strings are read in pieces that stay within a page, so this reads nothing past the Region.
        let region = memory.region_at(address).filter(|_| self.is_closed);
        let room = region.map_or(usize::MAX, |region| (region.end - address - 1) as usize);
        let text = memory.read_c_string(address, MAX_C_STRING.min(room));
        let text = text.map_err(|at| {
            bad_pointer("read", address, (at.0.wrapping_sub(address) + 1) as usize, at)
        })?;
        text.and_then(|text| CString::new(text).ok()).ok_or_else(|| {
            Error::new(
                ErrorKind::BadPointer,
                format!(
                    "the string at {address:#x} has no NUL in its first 256 MiB, or in its Region"
                ),
            )
        })
    }

    /// Writes one value.
    #[inline]
    pub fn write<T: CType>(&mut self, ptr: Ptr<T>, value: &T) -> Result<()> {
        self.make_ready()?;
        let address = self.reachable(ptr, T::SIZE)?;
        let provenance = self.base.provenance(self.epoch);
        value::write_value(value, &provenance, |bytes| {
            write_bytes(self.monitor.memory_mut(), address, bytes)
        })
    }

    /// Writes values, one after another.
    pub fn write_slice<T: CType>(&mut self, ptr: Ptr<T>, values: &[T]) -> Result<()> {
        self.make_ready()?;
        let address = self.reachable(ptr, value::byte_length::<T>(values.len())?)?;
        let bytes = value::encode_slice(values, &self.provenance())?;
        write_bytes(self.monitor.memory_mut(), address, &bytes)
    }

    /// The guest's `errno`. Read it before anything else that allocates or calls.
    pub fn errno(&mut self) -> Result<i32> {
        let errno = self.call_import::<fn() -> Ptr<i32>>(Import::ErrnoLocation, ())?;
        self.disclosing(|domain| domain.read(errno))
    }

    /// Sets the guest's `errno`, as callers of `strtol` must.
    pub fn set_errno(&mut self, value: i32) -> Result<()> {
        self.make_ready()?;
        let errno = self.call_import::<fn() -> Ptr<i32>>(Import::ErrnoLocation, ())?;
        self.disclosing(|domain| domain.write(errno, &value))
    }

    #[inline(always)]
    fn reachable<T>(&self, ptr: Ptr<T>, length: usize) -> Result<u64> {
        if self.health != Health::Ready {
            self.check_health()?;
        }
        let address = self.provenance().locate(ptr.epoch(), ptr.address())?;
        if self.is_closed {
            self.check_shared(address, length)?;
        }
        Ok(address)
    }

    fn check_shared(&self, address: u64, length: usize) -> Result<()> {
        let region = self.monitor.memory().region_at(address);
        if region.is_some_and(|region| length as u64 <= region.end - address) {
            return Ok(());
        }
        let message = format!(
            "the domain is private, and {length} bytes at {address:#x} are not in a Region: grant \
             it one, and pass the data there"
        );
        Err(Error::new(ErrorKind::BadPointer, message))
    }

    #[inline]
    pub(super) fn read_bytes(&self, address: u64, into: &mut [u8]) -> Result<()> {
        self.monitor
            .memory()
            .read(address, into)
            .map_err(|at| bad_pointer("read", address, into.len(), at))
    }

    fn allocated<T>(&self, ptr: Ptr<T>, bytes: usize) -> Result<Ptr<T>> {
        if !ptr.is_null() {
            return Ok(ptr);
        }
        let why = match self.refusals().last() {
            Some(Refusal::Limit(limit)) => {
                format!(
                    "that is past its limit: raise {}",
                    crate::error::Interface::current().option(limit)
                )
            }
            _ => "its slot of 4 GiB has no such room: free some memory, or work in pieces".into(),
        };
        Err(Error::new(
            ErrorKind::OutOfMemory,
            format!("the guest cannot allocate {bytes} bytes: {why}"),
        ))
    }
}

#[inline]
pub(super) fn write_bytes(memory: &mut impl GuestMemory, address: u64, bytes: &[u8]) -> Result<()> {
    memory.write(address, bytes).map_err(|at| {
        memory.take_lock_failure().unwrap_or_else(|| bad_pointer("write", address, bytes.len(), at))
    })
}

#[cold]
fn bad_pointer(verb: &str, address: u64, length: usize, BadAddress(at): BadAddress) -> Error {
    let why = match address {
        0 => "the pointer is null".into(),
        _ => format!("the guest has no memory to {verb} at {at:#x}"),
    };
    Error::new(
        ErrorKind::BadPointer,
        format!("cannot {verb} {length} bytes at {address:#x}: {why}"),
    )
}
