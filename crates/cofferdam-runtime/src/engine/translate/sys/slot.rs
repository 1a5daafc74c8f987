//! A slot: a guest's 4 GiB of address space, and what the gate keeps beside it.
//!
//! ```text
//!                                           base, a multiple of 4 GiB
//!                                             v
//!   | guard | private stack | Context, Rescue | guest memory                      | guard |
//!             512 KiB         4 KiB             the first and last MiB stay empty
//! ```
//!
//! The whole range stays reserved until the slot is dropped, so no other mapping can land in it.
//! No reference ever points into guest memory, and a copy that faults is an error.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_os::cpu::Features;
use cofferdam_os::cpu::copy::Rescue;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_translate::Cells;
use rustix::io::Errno;

use super::code::CodeMemory;
use super::context::Context;
use super::seat::Home;
use super::thread::GuestThread;
use crate::engine::layout::{SLOT_BYTES, TRAMPOLINES, USABLE};
use crate::memory::{AddressSpace, Backing, HostSlot, MappedIn, Mapping, PAGE, Rights};

/// Larger than the reach of any probe of the private stack.
pub(super) const GUARD: usize = 256 << 10;
const _: () = assert!(GUARD > cofferdam_translate::STACK_RESERVE as usize);
const PRIVATE_STACK: usize = 512 << 10;
pub(super) const CONTEXT: usize = -Cells::OFFSET as usize;
const _: () = assert!(size_of::<Context>() + size_of::<Rescue>() <= CONTEXT);
/// The bytes that are reserved below the base.
pub(super) const BELOW: usize = GUARD + PRIVATE_STACK + CONTEXT;

/// Which multiples of 4 GiB are slots, so that a signal handler can tell without a lock.
static SLOTS: [AtomicBool; 1 << 15] = [const { AtomicBool::new(false) }; 1 << 15];

/// The base of the slot whose guest memory holds `address`.
fn base_of(address: usize) -> Option<usize> {
    let is_slot = SLOTS.get(address / SLOT_BYTES)?.load(Ordering::Acquire);
    is_slot.then_some(address - address % SLOT_BYTES)
}

/// The context of the slot whose private stack holds `address`.
pub(super) fn context_of_stack(address: usize) -> Option<*mut Context> {
    let above = address.checked_add(BELOW)?;
    let base = base_of(above).filter(|_| above % SLOT_BYTES < BELOW)?;
    Some(std::ptr::with_exposed_provenance_mut(base - CONTEXT))
}

/// The rescue of the slot whose guest memory holds `address`.
pub(super) fn rescue_of_memory(address: usize) -> Option<*const Rescue> {
    base_of(address).map(rescue_below)
}

#[inline(always)]
fn rescue_below(base: usize) -> *const Rescue {
    std::ptr::with_exposed_provenance(base - size_of::<Rescue>())
}

/// The whole reserved range, which a [`Slot`] and its [`GuestThread`] both keep alive.
pub(super) struct SlotPages {
    pub pages: Pages,
}

impl SlotPages {
    fn reserve() -> io::Result<Self> {
        let pages = Pages::new(BELOW + 2 * SLOT_BYTES + GUARD, Rights::empty(), Source::Zeros)?;
        let base = (pages.address() + BELOW).next_multiple_of(SLOT_BYTES);
        let start = base - BELOW - pages.address();
        let pages = pages.trim(start..start + BELOW + SLOT_BYTES + GUARD);
        let return_address = BELOW + TRAMPOLINES.start as usize;
        // SAFETY: the pages are new.
        unsafe {
            pages.protect(GUARD..BELOW, Rights::READ | Rights::WRITE)?;
            // Unwinders read the code at the last return address, looking for a signal's frame.
            pages.protect(return_address..return_address + PAGE as usize, Rights::READ)?;
        }
        SLOTS.get(base / SLOT_BYTES).ok_or(Errno::NOMEM)?.store(true, Ordering::Release);
        Ok(Self { pages })
    }

    pub fn base(&self) -> usize {
        self.pages.address() + BELOW
    }
}

impl Drop for SlotPages {
    fn drop(&mut self) {
        SLOTS[self.base() / SLOT_BYTES].store(false, Ordering::Release);
    }
}

/// The guest memory of a slot. No page of it is ever executable, since only translations run.
pub struct Slot {
    base: usize,
    slot: Arc<SlotPages>,
    /// Even a read writes the slot's one [`Rescue`].
    _not_sync: PhantomData<Cell<()>>,
}

impl Slot {
    /// An empty slot, and the thread that runs `code` in it.
    pub fn new(features: Features, code: &Arc<CodeMemory>) -> io::Result<(Self, GuestThread)> {
        super::signals::install()?;
        let slot = Arc::new(SlotPages::reserve()?);
        // SAFETY: the pages are new, and the handlers have just been installed.
        let thread = unsafe { GuestThread::new(Home, slot.clone(), features, code) };
        Ok((Self { base: slot.base(), slot, _not_sync: PhantomData }, thread))
    }

    /// Readies this thread to copy `length` bytes at `address`, and returns where they are.
    #[inline]
    fn pointer(&self, address: u64, length: usize) -> *mut u8 {
        cofferdam_os::thread::prepare();
        let range = offsets(address..address.saturating_add(length as u64));
        std::ptr::with_exposed_provenance_mut(self.base - BELOW + range.start)
    }

    #[inline(always)]
    fn rescue(&self) -> &Rescue {
        // SAFETY: the page is mapped while `self` lives, zeros are a valid `Rescue`, its fields are
        // atomic, and the thread's context ends before it.
        unsafe { &*rescue_below(self.base) }
    }
}

impl AddressSpace for Slot {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        USABLE
    }

    fn mapped_in(&self) -> MappedIn {
        MappedIn::Host
    }

    fn runs_natively(&self) -> bool {
        false
    }

    fn map(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        let (range, rights) = (offsets(mapping.range.clone()), never_executable(mapping.rights));
        if let Backing::File(_) | Backing::SharedFile { .. } = mapping.backing {
            // The file system may refuse, so the file is mapped elsewhere first and then moved in.
            let pages = Pages::new(range.len(), rights, mapping.source())?;
            // SAFETY: no reference points into guest memory.
            return unsafe { self.slot.pages.adopt(range.start, pages) };
        }
        // A writable mapping can be refused after the old pages are gone, which would leave a hole.
        // SAFETY: no reference points into guest memory.
        unsafe { self.slot.pages.replace(range, rights & Rights::READ, mapping.source()) }?;
        match rights.contains(Rights::WRITE) {
            true => self.protect(mapping.range.clone(), rights),
            false => Ok(()),
        }
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        // SAFETY: no reference points into guest memory.
        unsafe { self.slot.pages.protect(offsets(range), never_executable(rights)) }
    }

    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.slot.pages.set_locked(offsets(range), is_locked)
    }

    fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.slot.pages.set_undumped(offsets(range), is_undumped)
    }

    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let from = self.pointer(address, into.len());
        // SAFETY: one range is in the slot, where no slice can be, and `Slot` is not `Sync`.
        unsafe { self.rescue().copy(into.as_mut_ptr(), from, into.len()) }
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let to = self.pointer(address, bytes.len());
        // SAFETY: one range is in the slot, where no slice can be, and `self` is borrowed mutably.
        unsafe { self.rescue().copy(to, bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    fn differs(&self, address: u64, saved: &[u8]) -> bool {
        let at = self.pointer(address, saved.len());
        // SAFETY: one range is in the slot, where no slice can be, and `Slot` is not `Sync`.
        !unsafe { self.rescue().is_equal(at, saved.as_ptr(), saved.len()) }
    }

    #[inline]
    fn put_back_zeros(&mut self, range: Range<u64>) -> bool {
        let length = (range.end - range.start) as usize;
        // SAFETY: the range is in the slot, where no slice can be, and `self` is borrowed mutably.
        unsafe { self.rescue().zero(self.pointer(range.start, length), length) }
    }

    fn host_slot(&self) -> Option<Arc<dyn HostSlot>> {
        Some(self.slot.clone())
    }
}

impl HostSlot for SlotPages {
    fn base(&self) -> usize {
        SlotPages::base(self)
    }

    fn usable(&self) -> Range<u64> {
        USABLE
    }

    fn discard(&self, range: Range<u64>) -> Result<(), Errno> {
        // SAFETY: no reference points into guest memory.
        unsafe { self.pages.discard(offsets(range)) }
    }

    fn forbid_huge_pages(&self, range: Range<u64>) -> Result<(), Errno> {
        self.pages.forbid_huge_pages(offsets(range))
    }
}

/// Where guest addresses lie in the reserved range. Panics unless they are usable.
#[inline]
fn offsets(range: Range<u64>) -> Range<usize> {
    assert!(USABLE.start <= range.start && range.end <= USABLE.end);
    BELOW + range.start as usize..BELOW + range.end as usize
}

fn never_executable(rights: Rights) -> Rights {
    rights & (Rights::READ | Rights::WRITE)
}
