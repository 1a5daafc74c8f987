//! Telling the pointers that a domain may be given from stale and foreign ones.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, ErrorKind, Result};

static NEXT: AtomicU64 = AtomicU64::new(Epoch::REGION.0 + 1);

/// A stretch of one domain's life that no rollback interrupts. Every pointer names its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Epoch(u64);

impl Epoch {
    /// For null and for addresses that the host made up, which no rollback can spoil.
    pub(crate) const ANY: Self = Self(0);
    /// For pointers into Regions, which outlive rollbacks and mean the same in every domain.
    pub(crate) const REGION: Self = Self(1);

    pub(super) const fn to_raw(self) -> u64 {
        self.0
    }

    pub(super) const fn from_raw(raw: u64) -> Self {
        Self(raw)
    }

    /// An epoch that no domain has had before.
    pub(crate) fn fresh() -> Self {
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Consecutive epochs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Epochs {
    pub first: Epoch,
    last: Epoch,
}

impl Epochs {
    /// Many that no domain has had before.
    pub fn reserve() -> Self {
        const COUNT: u64 = 1 << 14;
        let first = NEXT.fetch_add(COUNT, Ordering::Relaxed);
        Self { first: Epoch(first), last: Epoch(first + COUNT - 1) }
    }

    /// The one that follows `epoch`, if both are among these.
    pub fn after(self, epoch: Epoch) -> Option<Epoch> {
        (self.first.0..self.last.0).contains(&epoch.0).then_some(Epoch(epoch.0 + 1))
    }

    /// Adds `epoch` if it comes next, and says whether it did.
    pub fn extend_to(&mut self, epoch: Epoch) -> bool {
        self.last.0 += u64::from(self.last.0 + 1 == epoch.0);
        self.last == epoch
    }
}

impl From<Epoch> for Epochs {
    fn from(only: Epoch) -> Self {
        Self { first: only, last: only }
    }
}

/// The epochs whose pointers are good in a domain now.
#[derive(Clone, Copy, Debug)]
pub struct Provenance<'a> {
    /// Stamped on every pointer that comes out of the guest.
    pub(crate) current: Epoch,
    /// The epochs that led up to the domain's checkpoint, oldest first.
    pub(crate) inherited: &'a [Epochs],
    /// What to add to a pointer from the first of those, which is the image's.
    pub(crate) shift: u64,
}

impl Provenance<'_> {
    /// Where a pointer from `epoch` points in the domain, unless it has lost its meaning.
    #[inline]
    pub(crate) fn locate(&self, epoch: Epoch, address: u64) -> Result<u64> {
        if epoch == self.current || matches!(epoch, Epoch::ANY | Epoch::REGION) {
            Ok(address)
        } else {
            self.locate_inherited(epoch, address)
        }
    }

    /// Not inlined, or each pointer argument of each call would get its own copy of the search.
    #[inline(never)]
    fn locate_inherited(&self, epoch: Epoch, address: u64) -> Result<u64> {
        let index = self.inherited.partition_point(|earlier| earlier.last.0 < epoch.0);
        match self.inherited.get(index).filter(|found| found.first.0 <= epoch.0) {
            Some(_) if index == 0 => Ok(address.wrapping_add(self.shift)),
            Some(_) => Ok(address),
            None => Err(stale_pointer(address)),
        }
    }

    /// The epoch of an address that the guest has just produced.
    #[inline]
    pub(super) fn stamp(&self, address: u64) -> Epoch {
        if address == 0 { Epoch::ANY } else { self.current }
    }
}

#[cold]
fn stale_pointer(address: u64) -> Error {
    Error::new(
        ErrorKind::BadPointer,
        format!(
            "the pointer {address:#x} is from before a rollback or from another domain: get it \
             again from this domain, or keep what it points to in a checkpoint or a Region"
        ),
    )
}
