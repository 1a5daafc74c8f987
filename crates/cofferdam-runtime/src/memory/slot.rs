//! What each engine offers as a guest's address space.

use std::ops::Range;

use rustix::io::Errno;

use super::{Mapping, Rights};
use crate::arch::Cpu;
#[cfg(target_arch = "x86_64")]
use crate::engine::translate::sys::slot;
use crate::engine::{KeyedSlot, ProcessSlot, Shelved};

/// The memory half of an engine: it mirrors changes to the mappings, and copies in and out.
pub(crate) trait AddressSpace {
    /// The guest addresses that can be mapped. The trampolines lie in the MiB below.
    fn usable(&self) -> Range<u64>;

    /// Maps fresh pages from the mapping's backing, in place of what was there.
    fn place(&mut self, mapping: &Mapping) -> Result<(), Errno>;

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno>;

    /// Lets the guest's writes through.
    fn open(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        self.protect(range, rights)
    }

    /// `Some` if it keeps all that is written out of swap. Private pages then become writable only
    /// through [`open`](Self::open), which locks them.
    fn locked_bytes(&self) -> Option<u64> {
        None
    }

    /// Keeps pages out of swap until they are replaced, or lets them go there again.
    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno>;

    /// Keeps pages out of core dumps until they are replaced, or lets them in again. No core holds
    /// the pages of a child process.
    fn set_undumped(&mut self, _: Range<u64>, _is_undumped: bool) -> Result<(), Errno> {
        Ok(())
    }

    /// Copies from pages that are mapped. `false` if they turn out not to be readable.
    #[must_use]
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    /// Copies to pages that are mapped. `false` if they are not writable at the moment.
    #[must_use]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool;

    /// The registers of the guest thread that ran last, or is to run next.
    fn cpu(&self) -> &Cpu;

    fn cpu_mut(&mut self) -> &mut Cpu;
}

/// An enum and not a trait object, so that a call's few accesses are inlined. A tag of its own is
/// quicker to test than one that is folded into a field.
#[repr(u8)]
pub enum Slot {
    #[cfg(target_arch = "x86_64")]
    Translate(slot::Slot),
    /// A translate slot that the domain has lent out.
    Shelved(Shelved),
    Keys(KeyedSlot),
    Process(ProcessSlot),
}

macro_rules! each {
    ($any:expr, $slot:ident => $body:expr) => {
        match $any {
            #[cfg(target_arch = "x86_64")]
            Slot::Translate($slot) => $body,
            Slot::Shelved($slot) => $body,
            Slot::Keys($slot) => $body,
            Slot::Process($slot) => $body,
        }
    };
}

impl Slot {
    /// Whether the right to execute means anything to the slot itself.
    pub fn runs_natively(&self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Translate(_) => false,
            _ => true,
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn checks_returns(&self) -> bool {
        matches!(self, Self::Translate(slot) if slot.has_shadow())
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn translate(&mut self) -> &mut slot::Slot {
        let Self::Translate(slot) = self else { unreachable!("a runner has its own kind of slot") };
        slot
    }

    #[inline(always)]
    pub fn keys(&mut self) -> &mut KeyedSlot {
        let Self::Keys(slot) = self else { unreachable!("a runner has its own kind of slot") };
        slot
    }

    #[inline]
    pub fn process(&mut self) -> &mut ProcessSlot {
        let Self::Process(slot) = self else { unreachable!("a runner has its own kind of slot") };
        slot
    }
}

impl AddressSpace for Slot {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        each!(self, slot => slot.usable())
    }

    fn place(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        each!(self, slot => slot.place(mapping))?;
        match mapping.traits.is_undumped {
            true => self.set_undumped(mapping.range.clone(), true),
            false => Ok(()),
        }
    }

    fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        each!(self, slot => AddressSpace::set_undumped(slot, range, is_undumped))
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        each!(self, slot => AddressSpace::protect(slot, range, rights))
    }

    fn open(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        each!(self, slot => AddressSpace::open(slot, range, rights))
    }

    fn locked_bytes(&self) -> Option<u64> {
        each!(self, slot => AddressSpace::locked_bytes(slot))
    }

    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        each!(self, slot => AddressSpace::set_locked(slot, range, is_locked))
    }

    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        each!(self, slot => AddressSpace::read(slot, address, into))
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        each!(self, slot => AddressSpace::write(slot, address, bytes))
    }

    #[inline(always)]
    fn cpu(&self) -> &Cpu {
        each!(self, slot => AddressSpace::cpu(slot))
    }

    #[inline(always)]
    fn cpu_mut(&mut self) -> &mut Cpu {
        each!(self, slot => AddressSpace::cpu_mut(slot))
    }
}

#[cfg(target_arch = "x86_64")]
impl AddressSpace for slot::Slot {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        slot::USABLE
    }

    fn place(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        let (range, rights, source) = (mapping.range.clone(), mapping.rights, mapping.source());
        match mapping.backing {
            super::Backing::File(_) | super::Backing::SharedFile { .. } => {
                self.map_any_file(range, rights, source)
            }
            _ => self.map(range, rights, source),
        }
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        self.protect(range, rights)
    }

    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.set_locked(range, is_locked)
    }

    fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.set_undumped(range, is_undumped)
    }

    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.read(address, into)
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.write(address, bytes)
    }

    #[inline(always)]
    fn cpu(&self) -> &Cpu {
        self.cpu()
    }

    #[inline(always)]
    fn cpu_mut(&mut self) -> &mut Cpu {
        self.cpu_mut()
    }
}
