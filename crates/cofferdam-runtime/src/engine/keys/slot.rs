//! The keys engine's address space. No page becomes executable without being inspected.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::locked::lock_reclaiming;
use rustix::io::Errno;

use super::inspect::{self, Hazard};
use super::sys::{self, Exposure, Reservation, Support};
use crate::memory::{
    AddressSpace, Backing, HostSlot, MappedIn, Mapping, PAGE, Ranges, Rights, page_down,
};
use crate::{Error, ErrorKind, Policy, Result};

/// The byte that makes `ud2` after `0f`.
const TRAP: u8 = 0x0b;

const SCAN_BYTES: u64 = 64 << 10;

pub(in crate::engine) struct KeyedSlot {
    pub(super) raw: sys::Slot,
    support: &'static Support,
    exposure: Exposure,
    is_strict: bool,
    /// The first code that inspection could not make harmless. Only strict inspection clears it, so
    /// otherwise a domain warns once.
    finding: Option<String>,
    /// The pages that have been written, if those are to stay out of swap.
    locked: Option<Ranges>,
}

impl KeyedSlot {
    /// A slot in `reservation`, which no other slot may be using, or else in a new one.
    pub(super) fn new(
        support: &'static Support,
        reservation: Option<&Arc<Reservation>>,
        policy: &Policy,
    ) -> Result<Self> {
        let reservation = reservation.cloned().map_or_else(|| Reservation::anywhere(support), Ok);
        let exposure =
            Exposure { reads_host: policy.reads_host_memory, is_private: policy.is_private };
        let raw =
            reservation.and_then(|reservation| sys::Slot::new(support, &reservation, exposure));
        let raw = raw.map_err(|cause| super::no_room("reserve a domain", cause))?;
        let (is_strict, locked) =
            (policy.strict_inspection, policy.locks_writes().then(Ranges::default));
        Ok(Self { raw, support, exposure, is_strict, finding: None, locked })
    }

    /// Locks the written pages again. A forked child inherits no lock.
    pub(super) fn lock_again(&mut self) -> Result<(), Errno> {
        let mut ranges = self.locked.iter().flat_map(Ranges::all);
        ranges.try_for_each(|range| lock_reclaiming(|| self.raw.set_locked(range.clone(), true)))
    }

    /// The rights that pages get until their first write, at which they may have to be locked.
    fn initial_rights(&self, rights: Rights) -> Rights {
        if self.locked.is_some() { rights - Rights::WRITE } else { rights }
    }

    /// Moves to an empty slot in `reservation`, keeping only the Regions.
    pub(super) fn move_to(&mut self, reservation: &Arc<Reservation>) -> Result<()> {
        let raw = sys::Slot::new(self.support, reservation, self.exposure);
        let raw = raw.map_err(|cause| super::no_room("reserve a domain", cause))?;
        std::mem::replace(&mut self.raw, raw).hand_over(&mut self.raw);
        self.locked.iter_mut().for_each(Ranges::clear);
        Ok(())
    }

    pub(super) fn lowest_reservation(&self) -> Option<Arc<Reservation>> {
        Reservation::lowest(self.support).ok()
    }

    /// Fails if the policy is strict, and the guest has code that it does not allow.
    pub(super) fn check_code(&self) -> Result<()> {
        let Some(finding) = self.finding.as_ref().filter(|_| self.is_strict) else { return Ok(()) };
        let message = format!(
            "strict inspection refuses {finding}, through which a guest could open other keys: \
             use the translate or process engine, or do without {}",
            cofferdam_options::Interface::current().option("strict_inspection")
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Follows a rollback: the code in a checkpoint has passed inspection.
    pub(super) fn forget_finding(&mut self) {
        if self.is_strict {
            self.finding = None;
        }
    }

    fn report(&mut self, describe: impl FnOnce() -> String) {
        if self.finding.is_none() {
            let finding = self.finding.insert(describe());
            tracing::warn!(?finding, "guest code could be made to change its protection keys");
        }
    }

    fn inspect_new(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        let Mapping { range, rights, offset, .. } = mapping;
        match &mapping.backing {
            _ if rights.contains(Rights::WRITE) => self.inspect(range.clone(), *rights),
            Backing::Zeros => {}
            Backing::Sealed(file) => {
                for hazard in inspect::in_file(file, *offset..offset + mapping.len()).iter() {
                    if hazard.is_intended {
                        self.make_trap(range.start + hazard.offset, *rights)?;
                    } else {
                        let (path, at) = (file.path.display(), offset + hazard.offset);
                        self.report(|| format!("the bytes of `{}` at {path}+{at:#x}", hazard.name));
                    }
                }
                self.scan_edges(range);
            }
            _ => self.report(|| format!("the code at {:#x}, whose file can change", range.start)),
        }
        Ok(())
    }

    fn inspect(&mut self, range: Range<u64>, rights: Rights) {
        if rights.contains(Rights::WRITE) {
            self.report(|| format!("the writable code at {:#x}", range.start));
        }
        for start in range.clone().step_by(SCAN_BYTES as usize) {
            self.scan(start..range.end.min(start + SCAN_BYTES + inspect::LONGEST as u64));
        }
        self.scan_edges(&range);
    }

    /// Scans across both ends of `range`, since an instruction can span two mappings.
    fn scan_edges(&mut self, range: &Range<u64>) {
        let reach = inspect::LONGEST as u64 - 1;
        [range.start, range.end].into_iter().for_each(|edge| self.scan(edge - reach..edge + reach));
    }

    fn scan(&mut self, range: Range<u64>) {
        if self.finding.is_some() {
            return;
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        // A copy that fails may have stopped anywhere.
        let mut next = range.start;
        while next < range.end {
            let end = range.end.min(page_down(next) + PAGE);
            let _ = self
                .raw
                .read(next, &mut bytes[(next - range.start) as usize..][..(end - next) as usize]);
            next = end;
        }
        if let Some(Hazard { offset, name, .. }) = inspect::in_bytes(&bytes).next() {
            self.report(|| format!("the bytes of `{name}` at {:#x}", range.start + offset));
        }
    }

    fn make_trap(&mut self, address: u64, rights: Rights) -> Result<(), Errno> {
        let page = page_down(address + 1)..page_down(address + 1) + PAGE;
        self.raw.protect(page.clone(), Rights::READ | Rights::WRITE)?;
        self.raw.write(address + 1, &[TRAP]).then_some(()).ok_or(Errno::FAULT)?;
        self.raw.protect(page, rights)
    }
}

impl AddressSpace for KeyedSlot {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        self.raw.usable()
    }

    fn mapped_in(&self) -> MappedIn {
        MappedIn::Host
    }

    fn runs_natively(&self) -> bool {
        true
    }

    fn map(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        let (range, source) = (mapping.range.clone(), mapping.source());
        let is_shared = mapping.backing.is_shared();
        let rights = if is_shared { mapping.rights } else { self.initial_rights(mapping.rights) };
        match &mapping.backing {
            Backing::Region(memory) => self.raw.grant(range, rights, memory)?,
            // Only a Region can have been outside the slot.
            Backing::Zeros if !self.raw.holds(range.start) => self.raw.revoke(range.start),
            Backing::File(_) | Backing::SharedFile { .. } => {
                self.raw.map_any_file(range, rights, source)?
            }
            _ => self.raw.map(range, rights, source)?,
        }
        if let Some(locked) = &mut self.locked {
            locked.move_to(&mapping.range, &mut Ranges::default());
        }
        if rights.contains(Rights::EXEC) { self.inspect_new(mapping) } else { Ok(()) }
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        self.raw.protect(range.clone(), self.initial_rights(rights))?;
        if rights.contains(Rights::EXEC) && self.finding.is_none() {
            self.inspect(range, rights);
        }
        Ok(())
    }

    fn allow_writes(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        let Some(locked) = &mut self.locked else { return self.protect(range, rights) };
        lock_reclaiming(|| self.raw.set_locked(range.clone(), true))?;
        locked.insert(range.clone());
        self.raw.protect(range.clone(), rights)?;
        if rights.contains(Rights::EXEC) && self.finding.is_none() {
            self.inspect(range, rights);
        }
        Ok(())
    }

    fn locked_bytes(&self) -> Option<u64> {
        Some(self.locked.as_ref()?.all().iter().map(|range| range.end - range.start).sum())
    }

    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.raw.set_locked(range, is_locked)?;
        if is_locked { Ok(()) } else { self.lock_again() }
    }

    fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.raw.set_undumped(range, is_undumped)
    }

    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.raw.read(address, into)
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.raw.write(address, bytes)
    }

    #[inline]
    fn differs(&self, address: u64, saved: &[u8]) -> bool {
        !self.raw.is_equal(address, saved)
    }

    #[inline]
    fn put_back_zeros(&mut self, range: Range<u64>) -> bool {
        self.raw.zero(range.start, (range.end - range.start) as usize)
    }

    fn host_slot(&self) -> Option<Arc<dyn HostSlot>> {
        Some(self.raw.reservation().clone())
    }
}
