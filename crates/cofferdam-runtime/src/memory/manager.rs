//! The changes that a guest may make to its mappings, and their limits.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_options::Interface;
use cofferdam_os::fork;
use cofferdam_os::lane::Brake;
use rustix::io::Errno;

use super::copy_on_write::{CopyOnWrite, NOBODY};
use super::in_place::Contents;
use super::installed::LateFiles;
use super::ranges::{Ranges, overlap};
use super::reclaim::Scope;
use super::snapshot::ZEROS;
use super::splits::Splits;
use super::table::{LookupHints, Table};
use super::watch::CodeChanges;
use super::working_set::WorkingSet;
use super::{AddressSpace, Backing, BadAddress, GuestMemory, MappedIn, Mapping, Rights, Snapshot};
use crate::report::Module;
use crate::{Error, ErrorKind, Policy};

/// A slot has room for so few ranges of this size that their number needs no other bound.
const LARGE: u64 = 1 << 20;

/// Why a mapping was not changed.
#[derive(Clone, Copy, Debug)]
pub enum Denied {
    MemoryLimit,
    MappingLimit,
    /// The process has few mappings left, and they are the host's.
    HostsReserve,
    /// There is no such room in the slot.
    Full,
    System(Errno),
}

impl From<Errno> for Denied {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

/// A guest's mappings, together with the address space that holds them.
///
/// An engine owns one over its own kind of slot. Code that serves every engine borrows that with
/// the slot's type erased, which is the default.
pub struct MemoryManager<S: ?Sized = dyn AddressSpace> {
    pub(super) table: Arc<Table>,
    pub(super) hints: LookupHints,
    /// What a rollback returns to. There is none while a library is loading.
    pub(super) snapshot: Option<Arc<Snapshot>>,
    pub(super) working: WorkingSet,
    /// `None` if first writes are signals. It is dropped before the slot, whose pages it may discard.
    pub(super) kernel: Option<Box<CopyOnWrite>>,
    /// The serial number of the thread that last ran the guest, or wrote to its memory.
    pub(super) writer: u64,
    /// The jobs of the lanes that may be running the guest.
    pub(super) lanes: Vec<Brake>,
    pub(super) reprotected: Ranges,
    /// The working set may have pages at which nothing is mapped.
    pub(super) may_keep_unmapped: bool,
    pub(super) remapped: Ranges,
    /// Code whose next change the engine wants to hear of.
    pub(super) watched: Ranges,
    /// Pages that were watched until something was about to change them.
    pub(super) disturbed: Ranges,
    pub(super) late_files: LateFiles,
    pub(super) splits: Splits,
    pub(super) regions: Arc<[Mapping]>,
    /// The generation in which the Regions were mapped. A forked child has its own copies of them.
    pub(super) fork_generation: u32,
    pub(super) charged: u64,
    /// Some mapping may be unreserved, so the guest must run only while the monitor is watching.
    pub(crate) has_unreserved: bool,
    /// The other bytes that the host holds for the guest, which count toward the limit too.
    pub held: u64,
    /// The bytes that the domain's other processes have, which count too.
    pub(crate) elsewhere: u64,
    pub(crate) code_changes: CodeChanges,
    /// The kernel has had no room for some change.
    pub(crate) ran_short: bool,
    /// The latest write has failed, since its page could not be kept out of swap.
    pub(super) could_not_lock: bool,
    pub memory_limit: u64,
    pub(super) mapping_limit: usize,
    pub(super) is_private: bool,
    /// Code from files is execute-only.
    pub hides_code: bool,
    pub(crate) space: S,
}

impl<S: AddressSpace> MemoryManager<S> {
    /// `space` must have nothing mapped.
    pub fn new(space: S, policy: &Policy) -> Self {
        let (mapping_limit, is_private) = (policy.max_mappings, policy.is_private);
        let empty = Self::with_table(space, Arc::default(), policy.memory);
        Self { mapping_limit, is_private, hides_code: policy.hides_code, ..empty }
    }

    pub(super) fn with_table(space: S, table: Arc<Table>, memory_limit: u64) -> Self {
        Self {
            table,
            hints: LookupHints::default(),
            snapshot: None,
            working: WorkingSet::default(),
            kernel: None,
            writer: NOBODY,
            lanes: Vec::new(),
            reprotected: Ranges::default(),
            may_keep_unmapped: false,
            remapped: Ranges::default(),
            watched: Ranges::default(),
            disturbed: Ranges::default(),
            late_files: LateFiles::default(),
            splits: Splits::new(space.mapped_in()),
            regions: Arc::default(),
            fork_generation: fork::generation(),
            charged: 0,
            has_unreserved: false,
            held: 0,
            elsewhere: 0,
            code_changes: CodeChanges::default(),
            ran_short: false,
            could_not_lock: false,
            memory_limit,
            mapping_limit: 0,
            is_private: false,
            hides_code: false,
            space,
        }
    }
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// What `mapping` takes of the memory limit.
    pub fn cost_of(&self, mapping: &Mapping) -> u64 {
        mapping.cost(self.space.mapped_in())
    }

    /// The guest addresses that can be mapped.
    #[inline]
    pub fn usable(&self) -> Range<u64> {
        self.space.usable()
    }

    /// The sealed files that are mapped as code, and have never been writable.
    pub fn modules(&self) -> Arc<[Module]> {
        let mappings = self.table.all().iter();
        let code =
            mappings.filter(|mapping| mapping.pristine && mapping.rights.contains(Rights::EXEC));
        code.filter_map(|mapping| {
            let Backing::Sealed(file) = &mapping.backing else { return None };
            let (range, file_offset) = (mapping.range.clone(), mapping.offset);
            Some(Module {
                range,
                file_offset,
                path: file.path.clone(),
                changed: file.changed,
                bytes: file.clone(),
            })
        })
        .collect()
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The mappings that a snapshot holds.
    pub(super) fn table_without_regions(&self) -> Table {
        let mut table = (*self.table).clone();
        self.regions.iter().for_each(|region| table.replace(&region.range, []));
        table
    }

    pub fn has_regions(&self) -> bool {
        !self.regions.is_empty()
    }

    pub fn region_at(&self, address: u64) -> Option<&Range<u64>> {
        self.regions.iter().map(|region| &region.range).find(|range| range.contains(&address))
    }

    /// The bytes that count toward the memory limit.
    #[inline]
    pub fn charged(&self) -> u64 {
        self.charged
    }

    /// Hears that a lane is running the guest, which must not go on through a change of mappings.
    pub(crate) fn admit_lane(&mut self, job: Brake) {
        self.lanes.retain(|job| !job.is_done());
        self.lanes.push(job);
    }

    /// Returns once no lane runs the guest. The monitor then finds their threads paused.
    pub(crate) fn halt_lanes(&mut self) {
        self.lanes.iter().for_each(Brake::recall);
        self.lanes.drain(..).for_each(|job| job.halt());
    }

    /// Replaces whatever is in the mapping's range.
    pub fn map(&mut self, mut mapping: Mapping) -> Result<(), Denied> {
        self.hide_code(&mut mapping);
        let (range, room) = (mapping.range.clone(), self.room());
        if let (Backing::Sealed(file), Some(_)) = (&mapping.backing, &self.snapshot) {
            self.late_files.keep(file, room);
        }
        // Where the kernel tracks writes, only new pages can be huge ones.
        let is_fresh = self.table.overlapping(&range).is_empty() && self.kernel.is_none();
        self.change(&range, vec![mapping], Some(Contents::Zeroed), |space, new| {
            match new[0].backing {
                // What is not mapped holds inaccessible zeros already.
                Backing::Zeros if is_fresh && !new[0].traits.is_undumped => {
                    space.protect(range.clone(), new[0].rights)
                }
                _ => space.place(&new[0]),
            }
        })?;
        self.lock_within(&range)
    }

    pub fn unmap(&mut self, range: Range<u64>) -> Result<(), Denied> {
        let nothing = Mapping::zeros(range.clone(), Rights::empty());
        self.change(&range, Vec::new(), Some(Contents::Zeroed), |space, _| space.place(&nothing))?;
        self.splits.join(&range);
        Ok(())
    }

    pub fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        parts.iter_mut().for_each(|part| part.set_rights(rights));
        parts.iter_mut().for_each(|part| self.hide_code(part));
        self.change(&range, parts, Some(Contents::Kept), |space, new| {
            new.chunk_by(|one, next| one.rights == next.rights).try_for_each(|run| {
                space.protect(run[0].range.start..run[run.len() - 1].range.end, run[0].rights)
            })
        })?;
        self.lock_within(&range)
    }

    /// Forgets what was written to the private pages in `range`.
    pub fn discard(&mut self, range: Range<u64>) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        let is_anonymous = |part: &Mapping| matches!(part.backing, Backing::Zeros);
        // Fresh pages amid a snapshot's would each cost a kernel mapping, so write zeros instead.
        if self.splits.are_many()
            && range.end - range.start < LARGE
            && parts.iter().all(|part| is_anonymous(part) && part.rights.contains(Rights::WRITE))
            && self.snapshot.as_ref().is_some_and(|it| it.parts_from_files(&range).next().is_some())
        {
            let zero = |page| self.write(page, &ZEROS).map_err(|_| Errno::FAULT.into());
            return range.step_by(ZEROS.len()).try_for_each(zero);
        }
        for part in parts.iter_mut().filter(|part| is_anonymous(part)) {
            part.pristine = !part.rights.contains(Rights::WRITE);
        }
        self.change(&range, parts, Some(Contents::Zeroed), |space, parts| {
            parts.iter().try_for_each(|part| space.place(part))
        })?;
        self.lock_within(&range)
    }

    pub fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        parts.iter_mut().for_each(|part| part.traits.is_locked = is_locked);
        self.change(&range, parts, None, |space, _| space.set_locked(range.clone(), is_locked))?;
        self.lock_within(&range)
    }

    pub fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        parts.iter_mut().for_each(|part| part.traits.is_undumped = is_undumped);
        self.change(&range, parts, None, |space, _| space.set_undumped(range.clone(), is_undumped))
    }

    /// Locks what the table says is locked, after a rollback or a fork has undone that.
    pub fn lock_again(&mut self) -> Result<(), Errno> {
        self.lock_within(&self.usable()).map_err(|_| Errno::NOMEM)
    }

    fn lock_within(&mut self, range: &Range<u64>) -> Result<(), Denied> {
        let locked = self.table.overlapping(range).iter().filter(|it| it.traits.is_locked);
        for part in locked.map(|mapping| mapping.part(range)).collect::<Vec<_>>() {
            // An engine may move a page at its first write, which would leave the lock behind.
            if part.rights.contains(Rights::WRITE) {
                self.allow_writes(part.range.clone())?;
            }
            self.space.set_locked(part.range, true)?;
        }
        Ok(())
    }

    pub fn set_wiped_in_copies(&mut self, range: Range<u64>, wiped: bool) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        parts.iter_mut().for_each(|part| part.traits.wiped_in_copies = wiped);
        self.change(&range, parts, None, |_, _| Ok(()))
    }

    pub fn set_kept_from_children(&mut self, range: Range<u64>, kept: bool) -> Result<(), Denied> {
        let mut parts = self.mapped_parts(&range)?;
        parts.iter_mut().for_each(|part| part.traits.is_kept_from_children = kept);
        self.change(&range, parts, None, |_, _| Ok(()))
    }

    /// Adds a Region, changes the rights to it or, given no rights, takes it away.
    pub fn grant(&mut self, region: Mapping) -> Result<(), Denied> {
        let range = region.range.clone();
        let granted = self.regions.iter().position(|other| other.range == range);
        let is_free = |table: &Table| table.overlapping(&range).is_empty();
        let has_room =
            is_free(&self.table) && self.snapshot.iter().all(|saved| is_free(&saved.table));
        if granted.is_none() && !has_room {
            return if region.rights.is_empty() { Ok(()) } else { Err(Denied::Full) };
        }
        let kept = Some(region).filter(|region| !region.rights.is_empty());
        self.forget_changes(&range);
        self.space
            .place(kept.as_ref().unwrap_or(&Mapping::zeros(range.clone(), Rights::empty())))?;
        self.splits.cut(&range);
        Arc::make_mut(&mut self.table).replace(&range, kept.clone());
        let others = self.regions.iter().filter(|other| other.range != range);
        self.regions = others.cloned().chain(kept).collect();
        if self.start_kernel_tracking(&overlap(&range, &self.usable())).is_err() {
            self.stop_kernel_tracking();
        }
        self.offer(Scope::Unmapped);
        Ok(())
    }

    /// In a forked host, wipes `MADV_WIPEONFORK` pages and maps the child's own copies of Regions.
    pub fn after_host_fork(&mut self) -> Result<(), Denied> {
        let wiped = self.table.all().iter().filter(|mapping| mapping.traits.wiped_in_copies);
        for range in wiped.map(|mapping| mapping.range.clone()).collect::<Vec<_>>() {
            self.discard(range)?;
        }
        self.regions.iter().try_for_each(|region| self.space.place(region))?;
        self.fork_generation = fork::generation();
        Ok(())
    }

    /// The Region in `range`, if the slot still maps a fork's parent's copy of it.
    #[inline]
    fn inherited_region(&self, address: u64, length: usize) -> Option<&Mapping> {
        if self.fork_generation == fork::generation() {
            return None;
        }
        self.regions
            .iter()
            .find(|region| !overlap(&region.range, &(address..address + length as u64)).is_empty())
    }

    /// The mappings in `range`, which must have no gap.
    pub fn mapped_parts(&self, range: &Range<u64>) -> Result<Vec<Mapping>, Errno> {
        match self.table.first_without(range.clone(), Rights::empty()) {
            None => Ok(self.table.parts(range)),
            Some(_) => Err(Errno::NOMEM),
        }
    }

    /// Checks that `range` may become `new`, has `apply` make it so, and updates the table. A change
    /// that says what becomes of the `contents` may be made in place instead.
    fn change(
        &mut self,
        range: &Range<u64>,
        mut new: Vec<Mapping>,
        contents: Option<Contents>,
        apply: impl FnOnce(&mut S, &[Mapping]) -> Result<(), Errno>,
    ) -> Result<(), Denied> {
        if range.is_empty() {
            return Ok(());
        }
        if range.start < self.usable().start || range.end > self.usable().end {
            return Err(Denied::Full);
        }
        let old = self.table.parts(range);
        if old.iter().any(|mapping| matches!(mapping.backing, Backing::Region(_))) {
            return Err(Errno::PERM.into());
        }
        let mapped_in = self.space.mapped_in();
        for mapping in new.iter_mut().filter(|it| matches!(it.backing, Backing::File(_))) {
            // A child runs such code from a copy, which is as much memory as if it were written.
            mapping.pristine &=
                mapped_in != MappedIn::Child || !mapping.rights.contains(Rights::EXEC);
        }
        let charge = |all: &[Mapping]| all.iter().map(|it| it.cost(mapped_in)).sum::<u64>();
        let charged = self.charged + charge(&new) - charge(&old);
        if charged.saturating_sub(self.charged) > self.room().saturating_sub(self.held) {
            return Err(Denied::MemoryLimit);
        }
        // At the limit, only a change that splits nothing is sure to add no mapping.
        let cuts = |at| self.table.at(at).is_some_and(|mapping| mapping.range.start != at);
        let added = new.len() + usize::from(cuts(range.start)) + usize::from(cuts(range.end));
        if added > old.len() && self.table.all().len() + added - old.len() > self.mapping_limit {
            return Err(Denied::MappingLimit);
        }
        if added > old.len() && !self.splits.may_grow() {
            self.ran_short = true;
            return Err(Denied::HostsReserve);
        }

        self.halt_lanes();
        self.narrow_offer(None);
        self.splits.cut(range);
        let in_place = contents.map(|it| self.change_in_place(range, (&old, &new), it));
        if in_place != Some(Ok(true)) {
            self.mark_remapped(range.clone());
            let applied = in_place.transpose().and_then(|_| apply(&mut self.space, &new));
            applied.inspect_err(|&errno| self.ran_short |= errno == Errno::NOMEM)?;
        }
        self.code_changes.layout |=
            old.iter().chain(&new).any(|each| each.rights.contains(Rights::EXEC));
        self.has_unreserved |= new.iter().any(|each| each.traits.is_unreserved);
        Arc::make_mut(&mut self.table).replace(range, new);
        self.charged = charged;
        self.fit_unmapped_to_limit();
        self.offer(Scope::Unmapped);
        Ok(())
    }

    /// Checks that the guest has `rights` to `length` bytes at `address`.
    #[inline]
    pub fn check(&self, address: u64, length: u64, rights: Rights) -> Result<(), BadAddress> {
        let end = address.checked_add(length).ok_or(BadAddress(address))?;
        self.table.check(address..end, rights, &self.hints)
    }
}

impl<S: AddressSpace + ?Sized> GuestMemory for MemoryManager<S> {
    fn mappings(&self) -> &[Mapping] {
        self.table.all()
    }

    fn limit(&self) -> u64 {
        self.memory_limit
    }

    fn room(&self) -> u64 {
        super::limit_in_force(self.memory_limit).saturating_sub(self.charged + self.elsewhere)
    }

    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), BadAddress> {
        self.check(address, into.len() as u64, Rights::READ)?;
        if let Some(region) = self.inherited_region(address, into.len()) {
            return region.copy_through_file(address, into.len(), |file, at| {
                rustix::io::pread(file, into, at)
            });
        }
        if into.is_empty() || self.space.read(address, into) {
            Ok(())
        } else {
            Err(BadAddress(address))
        }
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.check_writable(address, bytes.len() as u64)?;
        if let Some(region) = self.inherited_region(address, bytes.len()) {
            return region.copy_through_file(address, bytes.len(), |file, at| {
                rustix::io::pwrite(file, bytes, at)
            });
        }
        self.note_host_write(address, bytes.len());
        let written = bytes.is_empty()
            || self.space.write(address, bytes)
            || (self.allow_writes(address..address + bytes.len() as u64).is_ok()
                && self.space.write(address, bytes));
        if written { Ok(()) } else { Err(BadAddress(address)) }
    }

    fn take_lock_failure(&mut self) -> Option<Error> {
        std::mem::take(&mut self.could_not_lock).then(cannot_lock)
    }

    #[inline]
    fn check_writable(&self, address: u64, length: u64) -> Result<(), BadAddress> {
        self.check(address, length, Rights::WRITE)
    }
}

/// The error for a private domain whose pages could not be kept out of swap.
pub(crate) fn cannot_lock() -> Error {
    let message = format!(
        "cannot keep the private domain's memory out of swap: raise `ulimit -l`, drop some private \
         domains, or use {}",
        Interface::current().option("allow_swap")
    );
    Error::new(ErrorKind::System, message)
}
