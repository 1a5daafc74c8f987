//! Where slots lie: below all of the host's code, so that the kernel can tell a guest's system call
//! by its address alone.
//!
//! A selector byte would do that too. But a signal handler starts with only key 0 open, a guest has
//! it closed, and a system call that cannot read the byte kills the process.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_os::cpu::copy::Rescue;
use cofferdam_os::host::loaded;
use cofferdam_os::pages::{Pages, Source};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use rustix::rand::{GetRandomFlags, getrandom};

use super::pages::{KeyedPages, Owner};
use super::{Support, trampolines};
use crate::engine::layout::{SLOT_BYTES, USABLE};
use crate::memory::HostSlot;

const START: usize = 1 << 40;

/// Just under the lowest address at which the kernel puts a PIE program.
const HIGHEST_END: usize = 0x5000_0000_0000;

/// Address space that is left for the libraries that the host loads later, which go below the others.
const HEADROOM: usize = 1 << 40;

/// The rescue of the slot at each multiple of 4 GiB.
static RESCUES: [Rescue; HIGHEST_END / SLOT_BYTES] =
    [const { Rescue::new() }; HIGHEST_END / SLOT_BYTES];

#[inline]
pub(crate) fn rescue_at(address: usize) -> Option<&'static Rescue> {
    RESCUES.get(address / SLOT_BYTES)
}

/// The address below which slots lie, or `None` if the host's code leaves no room.
pub(super) fn end() -> Option<usize> {
    let mut lowest = usize::MAX;
    loaded::find(|object| {
        lowest = lowest.min(object.span().start);
        None::<()>
    });
    let end = lowest.checked_sub(HEADROOM)?.min(HIGHEST_END);
    (end >= 2 * START).then_some(end - end % SLOT_BYTES)
}

/// The addresses of one slot. A checkpoint is good at these alone, and keeps them reserved.
#[derive(Debug)]
pub(crate) struct Reservation {
    pub(super) owner: Arc<Owner>,
    is_occupied: AtomicBool,
    is_empty: AtomicBool,
}

impl HostSlot for Reservation {
    fn base(&self) -> usize {
        0
    }

    fn usable(&self) -> Range<u64> {
        Reservation::usable(self)
    }

    fn discard(&self, range: Range<u64>) -> Result<(), Errno> {
        self.owner.pages.discard(range.start as usize..range.end as usize)
    }

    fn forbid_huge_pages(&self, range: Range<u64>) -> Result<(), Errno> {
        self.owner.pages.forbid_huge_pages(range.start as usize..range.end as usize)
    }
}

impl Reservation {
    /// Reserves at a random multiple of 4 GiB.
    pub fn anywhere(support: &Support) -> io::Result<Arc<Self>> {
        let mut random = [0; 8];
        rustix::io::retry_on_intr(|| getrandom(&mut random, GetRandomFlags::empty()))?;
        let count = (support.arena_end - START) / SLOT_BYTES;
        let first = usize::from_ne_bytes(random) % count;
        for index in (first..count).chain(0..first) {
            match Self::at(START + index * SLOT_BYTES, USABLE.end as usize, support) {
                Err(Errno::EXIST) => {}
                outcome => return Ok(outcome?),
            }
        }
        Err(Errno::NOMEM.into())
    }

    /// Reserves at address 0, for a program that cannot move. Regions are placed from 4 GiB down to
    /// 1 GiB, so the slot stops short of the first few, or else of all.
    pub fn lowest(support: &Support) -> Result<Arc<Self>, Errno> {
        Self::at(0, 3 << 30, support).or_else(|_| Self::at(0, 1 << 30, support))
    }

    fn at(base: usize, length: usize, support: &Support) -> Result<Arc<Self>, Errno> {
        let pages = Pages::reserve(base + trampolines::LANDING..base + length)?;
        let owner = KeyedPages::owner(pages, support.idle_key);
        Ok(Arc::new(Self { owner, is_occupied: false.into(), is_empty: true.into() }))
    }

    pub(super) fn base(&self) -> usize {
        self.owner.pages.range().start - trampolines::LANDING
    }

    pub(super) fn usable(&self) -> Range<u64> {
        self.base() as u64 + USABLE.start..self.owner.pages.range().end as u64
    }

    /// Takes the addresses for one slot, with nothing mapped.
    pub(super) fn occupy(&self) -> Result<(), Errno> {
        if self.is_occupied.swap(true, Ordering::Acquire) {
            return Err(Errno::BUSY);
        }
        if !self.is_empty.swap(false, Ordering::Relaxed) {
            self.wipe().inspect_err(|_| self.is_occupied.store(false, Ordering::Release))?;
        }
        Ok(())
    }

    pub(super) fn leave(&self) {
        self.owner.set_pinned(false);
        // At the limit on mappings, the wipe fails and is left to the next slot.
        self.is_empty.store(self.wipe().is_ok(), Ordering::Relaxed);
        self.owner.evict();
        self.is_occupied.store(false, Ordering::Release);
    }

    fn wipe(&self) -> Result<(), Errno> {
        let pages = &self.owner.pages;
        pages.map(pages.range(), ProtFlags::empty(), Source::Zeros)
    }
}
