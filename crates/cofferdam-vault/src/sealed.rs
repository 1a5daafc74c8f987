//! Pointers that cannot be forged, moved or used after their object has gone.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use super::explain;
use crate::sys::{Ticket, is_genuine};
use crate::{Error, ErrorKind, Result};

/// Owns an object through a `Box`, an `Arc` or a reference, and seals pointers to it. Dropping it
/// revokes them all before the object goes.
///
/// ```
/// let account = cofferdam::Seal::new(Box::new(100))?;
/// let pointer = account.pointer(1);
/// assert!(pointer.open(1).is_ok() && pointer.open(2).is_err());
/// drop(account);
/// assert!(pointer.open(1).is_err());
/// # Ok::<(), cofferdam::Error>(())
/// ```
pub struct Seal<P> {
    ticket: Ticket,
    owner: P,
}

/// An address with a 64-bit SipHash-2-4 of it, of a context, and of its object's generation.
#[repr(C)]
pub struct Sealed<T> {
    address: u64,
    ticket: u64,
    mac: u64,
    target: PhantomData<fn() -> T>,
}

impl<T, P: Deref<Target = T>> Seal<P> {
    /// Takes over `owner`. A process can have 16,777,216 seals at once.
    pub fn new(owner: P) -> Result<Self> {
        let ticket = Ticket::new().map_err(|why| explain("make", "for the key to seals", why))?;
        let ticket = ticket.ok_or_else(|| {
            let message = format!("this process has all {} seals: drop some", Ticket::MOST);
            Error::new(ErrorKind::InvalidInput, message)
        })?;
        Ok(Self { ticket, owner })
    }

    /// A pointer to the object that opens only with `context`, such as the address where the
    /// pointer is kept.
    pub fn pointer(&self, context: u64) -> Sealed<T> {
        let address = ptr::from_ref::<T>(&self.owner).expose_provenance();
        Sealed::from_words([address as u64, self.ticket.number, self.ticket.seal(address, context)])
    }
}

impl<P: Deref> Deref for Seal<P> {
    type Target = P::Target;

    fn deref(&self) -> &P::Target {
        &self.owner
    }
}

impl<T> Sealed<T> {
    /// The object's address, if its [`Seal`] made this pointer for `context` and still exists. The
    /// caller must keep the seal alive while using the address.
    #[inline]
    pub fn open(&self, context: u64) -> Result<NonNull<T>> {
        #[cold]
        fn refusal() -> Error {
            let message =
                "the sealed pointer is forged, is for another context, or has been revoked";
            Error::new(ErrorKind::Tampered, message)
        }
        let [address, ticket, mac] = self.to_words();
        let pointer = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
        pointer.filter(|_| is_genuine(address as usize, context, ticket, mac)).ok_or_else(refusal)
    }

    /// The pointer's three words, to keep anywhere. None of them is secret.
    #[inline]
    pub fn to_words(self) -> [u64; 3] {
        [self.address, self.ticket, self.mac]
    }

    /// The reverse of [`to_words`](Self::to_words). Any other words fail to open.
    #[inline]
    pub fn from_words([address, ticket, mac]: [u64; 3]) -> Self {
        Self { address, ticket, mac, target: PhantomData }
    }
}

impl<T> Clone for Sealed<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Sealed<T> {}

impl<T> fmt::Debug for Sealed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sealed").finish_non_exhaustive()
    }
}

impl<P> fmt::Debug for Seal<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seal").finish_non_exhaustive()
    }
}
