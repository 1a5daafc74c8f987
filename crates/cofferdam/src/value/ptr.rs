//! Pointers to a guest's data.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use super::layout::Layout;
use super::{CType, Epoch, Provenance};
use crate::Result;

/// A pointer to a `T` in a domain: C's `T *`.
///
/// The host cannot dereference it, only ask the domain to copy through it, so making one and
/// doing arithmetic on it are safe. `T` may be any type: [`c_void`](std::ffi::c_void), or an
/// empty enum that stands for a library's opaque handle.
///
/// A pointer remembers which domain it came from, and when. Using it in another domain, or after
/// a rollback has taken away what it pointed to, is an error of the kind
/// [`BadPointer`](crate::ErrorKind::BadPointer). Pointers compare by address alone.
pub struct Ptr<T> {
    address: u64,
    epoch: Epoch,
    target: PhantomData<fn() -> T>,
}

impl<T> Ptr<T> {
    pub(crate) const fn new(address: u64, epoch: Epoch) -> Self {
        Self { address, epoch, target: PhantomData }
    }

    /// A pointer with this address that every domain accepts at any time.
    ///
    /// This suits sentinels, such as `MAP_FAILED`.
    pub const fn at(address: u64) -> Self {
        Self::new(address, Epoch::ANY)
    }

    /// C's `NULL`.
    pub const fn null() -> Self {
        Self::at(0)
    }

    /// True if the address is zero.
    pub const fn is_null(self) -> bool {
        self.address == 0
    }

    /// The address, as the guest sees it.
    pub const fn address(self) -> u64 {
        self.address
    }

    pub(crate) const fn epoch(self) -> Epoch {
        self.epoch
    }

    /// The whole pointer, as two words that another language can keep. The first is its
    /// address, and the second is zero only for a pointer from [`at`](Self::at) or for null.
    pub const fn to_raw(self) -> [u64; 2] {
        [self.address, self.epoch.to_raw()]
    }

    /// The reverse of [`to_raw`](Self::to_raw). Made-up words are no worse than a made-up address.
    pub const fn from_raw([address, epoch]: [u64; 2]) -> Self {
        Self::new(address, Epoch::from_raw(epoch))
    }

    /// The same pointer, to another type.
    pub const fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.address, self.epoch)
    }

    /// The pointer `count` elements further on. The address wraps around.
    #[must_use]
    pub const fn add(self, count: usize) -> Self
    where
        T: CType,
    {
        self.byte_add(count.wrapping_mul(T::SIZE))
    }

    /// The pointer `count` bytes further on. The address wraps around.
    #[must_use]
    pub const fn byte_add(self, count: usize) -> Self {
        Self::new(self.address.wrapping_add(count as u64), self.epoch)
    }
}

impl<T> CType for Ptr<T> {
    const LAYOUT: Layout = u64::LAYOUT;

    #[inline]
    fn encode(&self, bytes: &mut [u8], provenance: &Provenance) -> Result<()> {
        provenance.locate(self.epoch, self.address)?.encode(bytes, provenance)
    }

    #[inline]
    fn decode(bytes: &[u8], provenance: &Provenance) -> Self {
        let address = u64::decode(bytes, provenance);
        Self::new(address, provenance.stamp(address))
    }
}

// Deriving these traits would require them of `T`.

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::null()
    }
}

impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl<T> Eq for Ptr<T> {}

impl<T> Hash for Ptr<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address.hash(state);
    }
}

impl<T> fmt::Debug for Ptr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ptr({:#x})", self.address)
    }
}
