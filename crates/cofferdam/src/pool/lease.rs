//! A domain on loan.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::places::Place;
use crate::{Domain, Result};

/// The use of one of a [`Pool`](crate::Pool)'s domains, until this is dropped.
///
/// Copy results out before then, since the domain goes back to the state that its maker returned.
/// A [`Canceller`](crate::Canceller) from this lease cannot reach the next.
pub struct Lease(Place);

impl Lease {
    pub(super) fn new(mut place: Place) -> Result<Self> {
        place.fill()?;
        Ok(Self(place))
    }
}

impl Deref for Lease {
    type Target = Domain;

    #[inline]
    fn deref(&self) -> &Domain {
        &self.0.member.as_ref().expect("a lease has a domain").domain
    }
}

impl DerefMut for Lease {
    #[inline]
    fn deref_mut(&mut self) -> &mut Domain {
        &mut self.0.member.as_mut().expect("a lease has a domain").domain
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A rollback may repeat the user's set-up, whose panic must not escape while unwinding.
        self.0.member.take_if(|member| {
            !catch_unwind(AssertUnwindSafe(|| member.hand_over())).unwrap_or(false)
        });
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&**self).finish()
    }
}
