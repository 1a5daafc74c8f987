//! Pointers into the caller's memory.
//!
//! Each type here knows its caller. The host's memory is used in place, on the promise that made the
//! value. A guest's memory is copied through its domain, which checks every address.

use std::borrow::Cow;
use std::ffi::{CStr, OsString};
use std::marker::PhantomData;
use std::os::unix::ffi::OsStringExt;
use std::ptr;

use bytemuck::Pod;

use super::parameter::{Parameter, non_null};
use crate::caller::Caller;
use crate::status::{Failure, Result, Status, invalid};

/// No domain holds more.
pub const MAX_BYTES: usize = 4 << 30;

/// The longest name, path or signature.
const MAX_NAME: usize = 8 << 10;

/// `const T *` and a count. It may be NULL if the count is zero.
pub struct Slice<'a, T> {
    caller: Caller<'a>,
    address: u64,
    count: usize,
    values: PhantomData<&'a [T]>,
}

/// `T *` and a count. It may be NULL if the count is zero.
pub struct SliceMut<'a, T>(Slice<'a, T>);

/// `const T *`.
pub struct In<'a, T>(Slice<'a, T>);

/// `T *`, for a result.
pub struct Out<'a, T>(Slice<'a, T>);

/// `const char *`, which ends with a NUL.
pub struct Text<'a>(Slice<'a, u8>);

/// `char *const *`, which ends with NULL.
pub struct Argv<'a>(Slice<'a, u64>);

impl<T: Pod> Parameter<usize> for Slice<'_, T> {
    type Raw = u64;
    type Checked<'a> = Slice<'a, T>;

    #[inline(always)]
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a u64,
        count: usize,
        _: &'static str,
    ) -> Result<Slice<'a, T>> {
        // SAFETY: `new` asks for the same promise.
        unsafe { Slice::new(caller, *raw, count) }
    }
}

impl<T: Pod> Parameter<usize> for SliceMut<'_, T> {
    type Raw = u64;
    type Checked<'a> = SliceMut<'a, T>;

    #[inline(always)]
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a u64,
        count: usize,
        _: &'static str,
    ) -> Result<SliceMut<'a, T>> {
        // SAFETY: `new` asks for the same promise.
        unsafe { SliceMut::new(caller, *raw, count) }
    }
}

/// Implements `Parameter` for pointers that are not NULL, and lead to at least one value.
macro_rules! pointers {
    ($($name:ident $(<$element:ident>)?),*) => {$(
        impl $(<$element: Pod>)? Parameter for $name<'_ $(, $element)?> {
            type Raw = u64;
            type Checked<'a> = $name<'a $(, $element)?>;

            #[inline(always)]
            unsafe fn check<'a>(
                caller: Caller<'a>,
                raw: &'a u64,
                (): (),
                name: &'static str,
            ) -> Result<Self::Checked<'a>> {
                let address = non_null(*raw, name)?;
                // SAFETY: `new` asks for the same promise.
                unsafe { Slice::new(caller, address, 1) }.map($name)
            }
        }
    )*};
}

pointers!(In<T>, Out<T>, Text, Argv);

impl<'a, T: Pod> Slice<'a, T> {
    /// Refuses a host's pointer that cannot be the start of `count` values.
    ///
    /// # Safety
    /// If `caller` is the host, `address` is null or leads to `count` values that stay valid for
    /// `'a`, and that nothing else changes while they are borrowed.
    #[inline(always)]
    pub(super) unsafe fn new(caller: Caller<'a>, address: u64, count: usize) -> Result<Self> {
        let is_usable = match count.checked_mul(size_of::<T>()) {
            Some(0) => true,
            Some(..=MAX_BYTES) => address != 0 && address.is_multiple_of(align_of::<T>() as u64),
            _ => false,
        };
        match caller {
            Caller::Host if !is_usable => Err(unusable(address, count)),
            _ => Ok(Self { caller, address, count, values: PhantomData }),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    /// The host's values are borrowed, and a guest's are copied.
    #[inline]
    pub fn get(&self) -> Result<Cow<'a, [T]>> {
        match self.caller {
            // SAFETY: the promise of `new`, which has checked the alignment. Any bytes are a `T`.
            Caller::Host => Ok(Cow::Borrowed(unsafe { &*self.as_host_ptr() })),
            Caller::Guest(guest) => guest.read(self.address, self.count).map(Cow::Owned),
        }
    }

    #[inline]
    fn as_host_ptr(&self) -> *mut [T] {
        let start = match self.count {
            0 => ptr::dangling_mut(),
            _ => ptr::with_exposed_provenance_mut(self.address as usize),
        };
        ptr::slice_from_raw_parts_mut(start, self.count)
    }
}

#[cold]
fn unusable(address: u64, count: usize) -> Failure {
    invalid(match address {
        0 => format!("a pointer is NULL, but its size or count is {count}"),
        _ => format!("{address:#x} is misaligned, or {count} is more than a domain holds"),
    })
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// # Safety
    /// As for [`Slice::new`], and the host's values are writable.
    #[inline(always)]
    pub(super) unsafe fn new(caller: Caller<'a>, address: u64, count: usize) -> Result<Self> {
        // SAFETY: it asks for less.
        unsafe { Slice::new(caller, address, count) }.map(Self)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.count
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        self.0.address == 0
    }

    #[inline]
    pub fn get(&self) -> Result<Cow<'_, [T]>> {
        self.0.get()
    }

    /// Has `fill` produce the values: in place for the host, and in a copy for a guest.
    #[inline]
    pub fn fill(&mut self, fill: impl FnOnce(&mut [T]) -> Result) -> Result {
        match self.0.caller {
            // SAFETY: the promise of `new`. `&mut self` rules out the borrows that `get` gives.
            Caller::Host => fill(unsafe { &mut *self.0.as_host_ptr() }),
            Caller::Guest(guest) => {
                // Reading first keeps the copy no larger than memory that the guest has.
                let mut copy = guest.read(self.0.address, self.0.count)?;
                fill(&mut copy)?;
                guest.write(self.0.address, &copy)
            }
        }
    }

    /// Panics unless `values` has its length.
    #[inline]
    pub fn write(&mut self, values: &[T]) -> Result {
        assert_eq!(values.len(), self.len());
        match self.0.caller {
            Caller::Host => self.fill(|to| {
                to.copy_from_slice(values);
                Ok(())
            }),
            Caller::Guest(guest) => guest.write(self.0.address, values),
        }
    }
}

impl<T: Pod> In<'_, T> {
    #[inline]
    pub fn read(&self) -> Result<T> {
        Ok(self.0.get()?[0])
    }
}

impl<T: Pod> Out<'_, T> {
    #[inline]
    pub fn write(self, value: T) -> Result {
        match self.0.caller {
            Caller::Host => {
                // SAFETY: the promise of `check`, which has refused a null or misaligned pointer.
                unsafe { self.0.as_host_ptr().cast::<T>().write(value) };
                Ok(())
            }
            Caller::Guest(guest) => guest.write(self.0.address, &[value]),
        }
    }

    /// What the caller has put there beforehand.
    pub(super) fn read(&self) -> Result<T> {
        Ok(self.0.get()?[0])
    }
}

impl<'a> Text<'a> {
    /// The string, of any length.
    pub fn get(&self) -> Result<Cow<'a, CStr>> {
        match self.0.caller {
            // SAFETY: the promise of `check`: a string that ends with a NUL, and stays for `'a`.
            Caller::Host => Ok(unsafe { CStr::from_ptr(self.0.as_host_ptr().cast()) }.into()),
            Caller::Guest(guest) => guest.read_string(self.0.address).map(Cow::Owned),
        }
    }

    pub fn path(&self) -> Result<OsString> {
        match self.get()?.to_bytes() {
            text if text.len() <= MAX_NAME => Ok(OsString::from_vec(text.into())),
            _ => Err(invalid("a name, a path or a signature can have at most 8,192 bytes")),
        }
    }

    pub fn name(&self) -> Result<String> {
        self.path()?.into_string().map_err(|name| invalid(format!("{name:?} is not UTF-8")))
    }
}

impl Argv<'_> {
    pub fn get(&self) -> Result<Vec<OsString>> {
        let (caller, address, mut args) = (self.0.caller, self.0.address, Vec::new());
        loop {
            let entry = address.wrapping_add((args.len() * size_of::<u64>()) as u64);
            // SAFETY: the promise of `check`: the array goes on until an entry is NULL.
            let text = match unsafe { Slice::new(caller, entry, 1) }?.get()?[0] {
                0 => return Ok(args),
                // SAFETY: by the same promise, each earlier entry is a string.
                text => Text(unsafe { Slice::new(caller, text, 1) }?),
            };
            args.push(OsString::from_vec(text.get()?.to_bytes().into()));
        }
    }
}

/// A block from the caller's own `malloc`. It is freed on drop, unless the caller is given it.
pub struct Allocation<'a>(SliceMut<'a, u8>);

impl<'a> Allocation<'a> {
    /// A block of `size` bytes, which `fill` fills.
    pub fn new(
        caller: Caller<'a>,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Result,
    ) -> Result<Self> {
        let address = match caller {
            // SAFETY: `malloc` takes any size.
            Caller::Host => unsafe { libc::malloc(size.max(1)) }.expose_provenance() as u64,
            Caller::Guest(guest) => guest.borrow(|domain| {
                let block = domain.alloc::<u8>(size)?;
                Ok(domain.address(block)?)
            })?,
        };
        if address == 0 {
            let message = format!("cannot allocate {size} bytes in the host");
            return Err(Status::OUT_OF_MEMORY.because(message));
        }
        let mut block = Self(SliceMut(Slice { caller, address, count: size, values: PhantomData }));
        block.0.fill(fill)?;
        Ok(block)
    }

    /// A copy of `text`, with a NUL after it.
    pub fn text(caller: Caller<'a>, text: &[u8]) -> Result<Self> {
        Self::new(caller, text.len() + 1, |block| {
            block[..text.len()].copy_from_slice(text);
            block[text.len()] = 0;
            Ok(())
        })
    }

    /// Leaves the block to the caller, and returns its address.
    pub fn leak(self) -> u64 {
        std::mem::ManuallyDrop::new(self).0.0.address
    }
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        let block = &self.0.0;
        match block.caller {
            // SAFETY: the block came from `malloc`, and nothing else has its address.
            Caller::Host => unsafe {
                libc::free(ptr::with_exposed_provenance_mut(block.address as usize));
            },
            // If the guest's `free` fails, so does its call.
            Caller::Guest(guest) => {
                _ = guest.borrow(|domain| Ok(domain.free(domain.pointer::<u8>(block.address))?));
            }
        }
    }
}
