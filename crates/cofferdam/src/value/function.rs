//! Pointers to a guest's functions.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use super::layout::Layout;
use super::{CType, Epoch, Provenance, Ptr};
use crate::Result;

/// A C function pointer in a domain, with the [`Signature`](crate::Signature) `S`.
///
/// It can be called, passed as an argument, returned, or kept in a struct. It may be null, and it
/// goes stale as a [`Ptr`] does. Nothing checks `S` against the code: a wrong signature gives
/// wrong values or a fault in the guest, and cannot harm the host.
pub struct Function<S> {
    code: Ptr<c_void>,
    signature: PhantomData<fn() -> S>,
}

impl<S> Function<S> {
    pub(crate) const fn new(address: u64, epoch: Epoch) -> Self {
        Self::from_ptr(Ptr::new(address, epoch))
    }

    /// C's `NULL`.
    pub const fn null() -> Self {
        Self::from_ptr(Ptr::null())
    }

    /// The function at `code`, such as a result of the guest's `dlsym`.
    ///
    /// `Function::from_ptr(Ptr::at(u64::MAX))` is a sentinel such as `SQLITE_TRANSIENT`.
    pub const fn from_ptr(code: Ptr<c_void>) -> Self {
        Self { code, signature: PhantomData }
    }

    /// The same address as a `void *`.
    pub const fn as_ptr(self) -> Ptr<c_void> {
        self.code
    }

    /// True if the address is zero.
    pub const fn is_null(self) -> bool {
        self.code.is_null()
    }

    /// The address, as the guest sees it.
    pub const fn address(self) -> u64 {
        self.code.address()
    }

    pub(crate) const fn epoch(self) -> Epoch {
        self.code.epoch()
    }
}

impl<S> CType for Function<S> {
    const LAYOUT: Layout = Ptr::<c_void>::LAYOUT;

    #[inline]
    fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        self.code.encode(bytes, provenance)
    }

    #[inline]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
        Self::from_ptr(Ptr::decode(bytes, provenance))
    }
}

// Deriving these traits would require them of `S`.

impl<S> Clone for Function<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Function<S> {}

impl<S> Default for Function<S> {
    fn default() -> Self {
        Self::null()
    }
}

impl<S> PartialEq for Function<S> {
    fn eq(&self, other: &Self) -> bool {
        self.code == other.code
    }
}

impl<S> Eq for Function<S> {}

impl<S> Hash for Function<S> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.code.hash(state);
    }
}

impl<S> fmt::Debug for Function<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:#x})", self.address())
    }
}
