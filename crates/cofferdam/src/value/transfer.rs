//! Turning values into the bytes that are copied to a guest's memory, and back.

use std::borrow::Cow;
use std::marker::PhantomData;

use super::{CType, Provenance};
use crate::{Error, ErrorKind, Result};

/// The most that one transfer or allocation may have, which bounds a count that a guest chose.
const MAX_BYTES: usize = 4 << 30;

/// A single value up to this size is converted on the stack.
const SMALL_BYTES: usize = 512;

/// A value on its way to a guest, whose type may be known only at run time.
pub(crate) trait Outgoing {
    fn size(&self) -> usize;

    /// True for a bare signed integer.
    fn is_signed(&self) -> bool;

    /// Writes the C form over `size` zero bytes.
    fn write(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()>;
}

/// A value that is expected from a guest, whose type may be known only at run time.
pub(super) trait Incoming {
    type Value;

    fn size(&self) -> usize;

    /// Reads the C form from the first `size` of these bytes.
    fn read(self, bytes: &[u8], provenance: &Provenance) -> Self::Value;
}

impl<T: CType> Outgoing for T {
    #[inline(always)]
    fn size(&self) -> usize {
        T::SIZE
    }

    #[inline(always)]
    fn is_signed(&self) -> bool {
        T::LAYOUT.signed
    }

    #[inline(always)]
    fn write(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        self.encode(bytes, provenance)
    }
}

impl<T: CType> Incoming for PhantomData<T> {
    type Value = T;

    #[inline(always)]
    fn size(&self) -> usize {
        T::SIZE
    }

    #[inline(always)]
    fn read(self, bytes: &[u8], provenance: &Provenance) -> T {
        T::decode(&bytes[..T::SIZE], provenance)
    }
}

/// The size in a guest of `count` values. The count may be one that a guest chose.
pub(crate) fn byte_length<T: CType>(count: usize) -> Result<usize> {
    count.checked_mul(T::SIZE).filter(|&length| length <= MAX_BYTES).ok_or_else(|| {
        let message = format!(
            "{count} values of size {} are more than the {} GiB that can pass at once: check the \
             count, or work in pieces",
            T::SIZE,
            MAX_BYTES >> 30
        );
        Error::new(ErrorKind::InvalidInput, message)
    })
}

/// The C form of `values`. Plain numbers, and arrays of them, are borrowed as they are.
#[inline]
pub(crate) fn encode_slice<'a, T: CType>(
    values: &'a [T],
    provenance: &Provenance,
) -> Result<Cow<'a, [u8]>> {
    T::encode_slice(values, provenance)
}

/// Makes `count` values from the bytes that `read` fills in. Plain numbers are read in place.
///
/// The buffer exists before `read` runs, so check a guest's count against its mappings first.
pub(crate) fn read_vec<T: CType>(
    count: usize,
    provenance: &Provenance,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Vec<T>> {
    if T::SIZE == 0 {
        let message = "cannot read a run of values that have no size: cast the pointer first";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    byte_length::<T>(count)?;
    T::read_vec(count, provenance, read)
}

/// Hands the C form of `value` to `write`.
#[inline]
pub(crate) fn write_value<R>(
    value: &impl Outgoing,
    provenance: &Provenance,
    write: impl FnOnce(&[u8]) -> Result<R>,
) -> Result<R> {
    with_buffer(value.size(), |bytes| {
        value.write(bytes, provenance)?;
        write(bytes)
    })
}

/// Makes a value from the bytes that `read` fills in.
#[inline]
pub(crate) fn read_value<T: CType>(
    provenance: &Provenance,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<T> {
    read_incoming(PhantomData, provenance, read)
}

#[inline]
pub(super) fn read_incoming<I: Incoming>(
    value: I,
    provenance: &Provenance,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<I::Value> {
    with_buffer(value.size(), |bytes| {
        read(bytes)?;
        Ok(value.read(bytes, provenance))
    })
}

/// Lends `body` this many zero bytes.
#[inline(always)]
fn with_buffer<R>(size: usize, body: impl FnOnce(&mut [u8]) -> Result<R>) -> Result<R> {
    if size <= size_of::<u128>() {
        body(&mut [0; size_of::<u128>()][..size])
    } else if size <= SMALL_BYTES {
        body(&mut [0; SMALL_BYTES][..size])
    } else {
        body(&mut zeroed(size)?)
    }
}

pub(super) fn zeroed<T: bytemuck::Pod>(count: usize) -> Result<Vec<T>> {
    let mut values = with_capacity(count)?;
    values.resize(count, T::zeroed());
    Ok(values)
}

/// Unlike [`Vec::with_capacity`], this does not abort a host that is short of memory.
pub(super) fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| {
        let bytes = count.saturating_mul(size_of::<T>());
        Error::system(
            &format!("allocate {bytes} bytes in the host"),
            std::io::ErrorKind::OutOfMemory,
        )
    })?;
    Ok(values)
}
