//! Moving data in and out of a guest. Every pointer is checked, and every access is a copy.

use std::ffi::CString;

use cofferdam_options::Interface;
use cofferdam_runtime::elf::Import;
use cofferdam_runtime::memory::{BadAddress, GuestMemory, Rights};

use super::{Domain, DomainExt, Health};
use crate::value;
use crate::{CType, Error, ErrorKind, Ptr, Refusal, Result};

const MAX_C_STRING: usize = 256 << 20;

impl Domain {
    /// Allocates room for `count` values, all zeros, with the guest's own `calloc`.
    ///
    /// Like all that the guest allocates, the memory lasts until it is freed or the domain is rolled back.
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
        let bytes = value::encode_slice(values, &self.lifecycle.provenance())?;
        let ptr = self.call_import::<fn(usize) -> Ptr<T>>(Import::Malloc, (length.max(1),))?;
        self.allocated(ptr, length)?;
        write_bytes(self.monitor.memory_mut(), ptr.address(), &bytes).and(Ok(ptr))
    }

    /// Allocates a copy of `text` with a NUL after it. `text` must contain no NUL.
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
        value::read_value(&self.lifecycle.provenance(), |bytes| self.read_bytes(address, bytes))
    }

    /// Reads `count` values. A count that runs past the guest's memory allocates nothing.
    pub fn copy_out<T: CType>(&self, ptr: Ptr<T>, count: usize) -> Result<Vec<T>> {
        let length = value::byte_length::<T>(count)?;
        let address = self.reachable(ptr, length)?;
        let is_mapped = self.monitor.memory().check(address, length as u64, Rights::READ);
        is_mapped.map_err(|at| bad_pointer("read", address, length, at))?;
        value::read_vec(count, &self.lifecycle.provenance(), |bytes| {
            self.read_bytes(address, bytes)
        })
    }

    /// Fills `buffer` with the bytes at `ptr`.
    pub fn read_into(&self, ptr: Ptr<u8>, buffer: &mut [u8]) -> Result<()> {
        self.read_bytes(self.reachable(ptr, buffer.len())?, buffer)
    }

    /// Reads a string of up to 256 MiB that ends with a NUL.
    pub fn read_c_string(&self, ptr: Ptr<u8>) -> Result<CString> {
        let (address, memory) = (self.reachable(ptr, 1)?, self.monitor.memory());
        // Strings are read in pieces that stay within a page, so this reads nothing past the Region.
        let region = memory.region_at(address).filter(|_| self.grants.is_closed());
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
        let provenance = self.lifecycle.provenance();
        value::write_value(value, &provenance, |bytes| {
            write_bytes(self.monitor.memory_mut(), address, bytes)
        })
    }

    /// Writes values, one after another.
    pub fn write_slice<T: CType>(&mut self, ptr: Ptr<T>, values: &[T]) -> Result<()> {
        self.make_ready()?;
        let address = self.reachable(ptr, value::byte_length::<T>(values.len())?)?;
        let bytes = value::encode_slice(values, &self.lifecycle.provenance())?;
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

    /// The address of `ptr`, unless it is stale or the host may not reach `length` bytes there.
    #[inline(always)]
    fn reachable<T>(&self, ptr: Ptr<T>, length: usize) -> Result<u64> {
        if self.lifecycle.health() != Health::Ready {
            self.lifecycle.check_health()?;
        }
        let address = self.lifecycle.provenance().locate(ptr.epoch(), ptr.address())?;
        if self.grants.is_closed() {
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

    /// Turns a null result of the guest's allocator into an error that names the fix.
    pub(super) fn allocated<T>(&self, ptr: Ptr<T>, bytes: usize) -> Result<Ptr<T>> {
        if !ptr.is_null() {
            return Ok(ptr);
        }
        let why = match self.refusals().last() {
            Some(Refusal::Limit(limit)) => {
                format!("that is past its limit: raise {}", Interface::current().option(limit))
            }
            Some(refusal @ Refusal::AddressSpace) => format!("that means {refusal}"),
            _ => "it has no such room: free some memory, or work in pieces".into(),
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
