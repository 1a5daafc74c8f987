//! Who is asking: whose memory their pointers lead to, and which handles they can name.

use std::any::Any;
use std::borrow::Cow;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use bytemuck::Pod;
use cofferdam::{Domain, Ptr};

use crate::nesting::Charge;
use crate::status::{Result, Status, invalid};
use crate::sys::loan::Loan;
use crate::sys::{self, Nullable, Pointer, Required, Text};
use crate::table::{Handle, Table};

/// The longest name, path or signature.
const MAX_NAME: usize = 8 << 10;

#[derive(Clone, Copy)]
pub enum Caller<'a> {
    Host,
    /// A guest that has made a host call. Nothing that it passes is trusted.
    Guest(&'a Loan),
}

/// An object that any number of threads and guests can use at once.
pub trait Shared: Any + Send + Sync + Sized {
    fn table() -> &'static Table<Arc<Self>>;
}

macro_rules! shared {
    ($type:ty, $tag:literal, $name:literal) => {
        impl $crate::caller::Shared for $type {
            fn table() -> &'static $crate::table::Table<std::sync::Arc<Self>> {
                static TABLE: $crate::table::Table<std::sync::Arc<$type>> =
                    $crate::table::Table::new($tag, $name);
                &TABLE
            }
        }
    };
}
pub(crate) use shared;

/// Memory.
impl Caller<'_> {
    #[inline]
    pub fn read<T: Pod, const N: bool>(self, from: Pointer<T, N>) -> Result<T> {
        match self {
            Self::Host => from.read_in_host(),
            Self::Guest(_) => Ok(self.slice(from, 1)?[0]),
        }
    }

    #[inline]
    pub fn write<T: Pod, const N: bool>(self, to: Pointer<T, N>, value: T) -> Result {
        match self {
            Self::Host => to.write_in_host(value),
            Self::Guest(_) => self.write_bytes(to.cast(), bytemuck::bytes_of(&value)),
        }
    }

    /// The host's bytes are borrowed, and a guest's are copied.
    #[inline]
    pub fn bytes<'a>(self, from: Nullable<u8>, size: usize) -> Result<Cow<'a, [u8]>> {
        match self {
            Self::Host => from.slice_in_host(size).map(Cow::Borrowed),
            Self::Guest(loan) => {
                loan.as_asked(|guest| Ok(guest.copy_out(in_guest(guest, from), size)?.into()))
            }
        }
    }

    #[inline]
    pub fn slice<'a, T: Pod, const N: bool>(
        self,
        from: Pointer<T, N>,
        count: usize,
    ) -> Result<Cow<'a, [T]>> {
        match self {
            Self::Host => from.slice_in_host(count).map(Cow::Borrowed),
            Self::Guest(_) => {
                let bytes = self.bytes(from.cast(), count.saturating_mul(size_of::<T>()))?;
                let values = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
                Ok(values.collect())
            }
        }
    }

    pub fn write_bytes(self, to: Nullable<u8>, bytes: &[u8]) -> Result {
        match self {
            Self::Host => self.fill(to, bytes.len(), |room| {
                room.copy_from_slice(bytes);
                Ok(())
            }),
            Self::Guest(loan) => {
                loan.as_asked(|guest| Ok(guest.write_slice(in_guest(guest, to), bytes)?))
            }
        }
    }

    /// Has `fill` produce `size` bytes: in place for the host, and by way of a copy for a guest.
    #[inline]
    pub fn fill(
        self,
        to: Nullable<u8>,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Result,
    ) -> Result {
        match self {
            Self::Host => to.fill_in_host(size, fill),
            Self::Guest(_) => {
                // Reading it first keeps the copy no larger than memory that the guest has.
                let mut copy = self.bytes(to, size)?.into_owned();
                fill(&mut copy)?;
                self.write_bytes(to, &copy)
            }
        }
    }

    /// A string of any length, without its NUL.
    pub fn text<'a>(self, from: Text) -> Result<Cow<'a, [u8]>> {
        match self {
            Self::Host => from.text_in_host().map(Cow::Borrowed),
            Self::Guest(loan) => loan.as_asked(|guest| {
                Ok(guest.read_c_string(in_guest(guest, from))?.into_bytes().into())
            }),
        }
    }

    pub fn path(self, from: Text) -> Result<OsString> {
        match self.text(from)? {
            text if text.len() <= MAX_NAME => Ok(OsString::from_vec(text.into())),
            _ => Err(invalid("a name, a path or a signature can have at most 8,192 bytes")),
        }
    }

    pub fn name(self, from: Text) -> Result<String> {
        self.path(from)?.into_string().map_err(|name| invalid(format!("{name:?} is not UTF-8")))
    }

    /// Memory from the caller's own `malloc`, which `fill` fills.
    pub fn allocate(
        self,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Result,
    ) -> Result<Nullable<u8>> {
        let block = match self {
            Self::Host => sys::allocate(size)?,
            Self::Guest(loan) => loan.borrow(|guest| {
                let block = guest.alloc::<u8>(size)?;
                Ok(Pointer::from_caller(guest.address(block)?))
            })?,
        };
        self.fill(block, size, fill).inspect_err(|_| self.release(block)).and(Ok(block))
    }

    /// Takes back what [`allocate`](Self::allocate) gave.
    pub fn release(self, block: Nullable<u8>) {
        match self {
            Self::Host => sys::release(block),
            // If the guest's `free` fails, so does its call.
            Self::Guest(loan) => _ = loan.borrow(|guest| Ok(guest.free(in_guest(guest, block))?)),
        }
    }

    /// Gives the caller a copy of `text`, with a NUL after it, to free.
    pub fn give_text(self, to: Required<Nullable<u8>>, text: &[u8]) -> Result {
        let copy = self.allocate(text.len() + 1, |room| {
            room[..text.len()].copy_from_slice(text);
            room[text.len()] = 0;
            Ok(())
        })?;
        self.write(to, copy)
    }
}

fn in_guest<T, const N: bool>(guest: &Domain, pointer: Pointer<T, N>) -> Ptr<u8> {
    guest.pointer(pointer.address())
}

/// Objects.
impl Caller<'_> {
    pub fn get<T: Shared>(self, handle: Handle) -> Result<Arc<T>> {
        match self {
            Self::Host => T::table().with(handle, |object| Ok(object.clone())),
            Self::Guest(loan) => loan.record().holdings().get(handle),
        }
    }

    /// Gives the caller a handle to a new object.
    pub fn publish<T: Shared, const N: bool>(self, to: Pointer<Handle, N>, object: T) -> Result {
        let handle = match self {
            Self::Host => T::table().insert(Arc::new(object))?,
            Self::Guest(loan) => loan.record().holdings().insert(object),
        };
        self.write(to, handle)
    }

    pub fn remove<T: Shared>(self, handle: Handle) -> Result<Arc<T>> {
        match self {
            Self::Host => T::table().remove(handle),
            Self::Guest(loan) => loan.record().holdings().remove(handle),
        }
    }

    pub fn free<T: Shared>(self, handle: Handle) -> Result {
        self.remove::<T>(handle).map(drop)
    }

    /// Has a guest pay for something that it makes, for as long as that lasts.
    pub fn charge(self, bytes: u64, handles: u64) -> Result<Option<Charge>> {
        match self {
            Self::Host => Ok(None),
            Self::Guest(loan) => loan.record().account.charge(bytes, handles).map(Some),
        }
    }

    pub fn host_only(self, action: &str) -> Result {
        match self {
            Self::Host => Ok(()),
            Self::Guest(_) => Err(Status::DENIED.because(format!("only the host can {action}"))),
        }
    }
}
