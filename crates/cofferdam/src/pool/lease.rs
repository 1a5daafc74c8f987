//! [`Lease`]: one user's hold on a pool's domain.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::member::Members;
use super::raw::Permit;
use crate::Domain;

/// The use of one of a [`Pool`](crate::Pool)'s domains, until this is dropped.
///
/// Copy results out before then. The domain goes back to the state that its maker returned, unless
/// the pool is [keeping state](crate::Pool::keeping_state). A [`Canceller`](crate::Canceller) from
/// this lease cannot reach the next.
pub struct Lease(pub(super) Permit<Arc<Members>>);

impl Deref for Lease {
    type Target = Domain;

    #[inline]
    fn deref(&self) -> &Domain {
        &self.0.item().domain
    }
}

impl DerefMut for Lease {
    #[inline]
    fn deref_mut(&mut self) -> &mut Domain {
        &mut self.0.item_mut().domain
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.recycle();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&**self).finish()
    }
}
