//! Letting the kernel track first writes, with no signal and no split mapping.
//!
//! The snapshot is mapped privately and writable, so a written page is one that the process has its
//! own copy of. A scan finds those. It is skipped only if a single thread can have written since the
//! last one, and that thread has taken no page fault.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::pagemap::Pagemap;
use cofferdam_os::{fork, thread};
use rustix::io::Errno;

use super::ranges::overlap;
use super::reclaim::{Reclaimer, Scope, WORTH_RECLAIMING};
use super::working_set::Entry;
use super::{AddressSpace, HostSlot, Mapping, MemoryManager, PAGE, page_down};

/// In place of a thread's serial number: no thread has written since the last rollback.
pub(super) const NOBODY: u64 = 0;

/// A domain that was rolled back longer ago than this gains little from keeping unmapped pages.
const CYCLE: Duration = Duration::from_secs(1);

/// After a scan that found nothing, this many rollbacks leave the counting to the next call.
const LATE_COUNTS: u32 = 64;

pub(super) struct CopyOnWrite {
    pub slot: Arc<dyn HostSlot>,
    pagemap: &'static Pagemap,
    /// The writer's page faults, as of a moment when the working set had every written page.
    faults: Option<u64>,
    /// A forked child counts from zero again.
    fork_generation: u32,
    late_counts: u32,
    rolled_back_at: Option<Instant>,
    reclaimer: Reclaimer,
}

impl CopyOnWrite {
    pub fn new(slot: Arc<dyn HostSlot>) -> Option<Box<Self>> {
        Some(Box::new(Self {
            slot,
            pagemap: Pagemap::get()?,
            faults: None,
            fork_generation: fork::generation(),
            late_counts: 0,
            rolled_back_at: None,
            reclaimer: Reclaimer::default(),
        }))
    }

    /// True if the domain is rolled back often.
    pub fn is_cycling(&self) -> bool {
        self.rolled_back_at.is_some_and(|time| time.elapsed() < CYCLE)
    }

    /// Says whether `writer` may have written a new page, given this thread's count of `faults`.
    #[inline]
    fn needs_scan(&self, writer: u64, faults: Option<u64>) -> bool {
        writer != thread::serial()
            || faults.is_none()
            || faults != self.faults
            || self.fork_generation != fork::generation()
            || self.pagemap.is_defeated()
    }
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Hears that this thread is about to run the guest. Every entry must come after this.
    #[inline(always)]
    pub fn note_writer(&mut self) {
        if self.writer != thread::serial() {
            self.change_writer();
        }
    }

    #[cold]
    fn change_writer(&mut self) {
        let previous = std::mem::replace(&mut self.writer, thread::serial());
        let Some(kernel) = &mut self.kernel else { return };
        kernel.faults = if previous == NOBODY { kernel.pagemap.faults() } else { None };
        self.narrow_offer(Some(Scope::Unmapped));
    }

    /// Hears that another thread is about to run the guest, whose faults this one's count leaves out.
    pub(crate) fn note_other_writer(&mut self) {
        self.note_writer();
        self.kernel.iter_mut().for_each(|kernel| kernel.faults = None);
    }

    /// Hears that the host is about to write `length` bytes at `address`.
    #[inline(always)]
    pub(super) fn note_host_write(&mut self, address: u64, length: usize) {
        if self.writer != thread::serial() && !self.is_known_write(address, length) {
            self.change_writer();
        }
    }

    /// True if the write stays in one page of the working set, so that no scan need find it.
    fn is_known_write(&mut self, address: u64, length: usize) -> bool {
        let page = page_down(address);
        address + length as u64 <= page + PAGE
            && self.working.contains(page)
            && self.kernel.as_mut().is_some_and(|kernel| kernel.reclaimer.keep(page))
    }

    /// Completes the working set. If the kernel cannot say, all of the slot counts as remapped.
    #[inline]
    pub(super) fn find_written_pages(&mut self) {
        self.narrow_offer(None);
        let Some(kernel) = self.kernel.as_mut().filter(|_| self.writer != NOBODY) else { return };
        let faults = kernel.pagemap.faults();
        let needs_scan = kernel.needs_scan(self.writer, faults);
        (kernel.faults, kernel.fork_generation) = (faults, fork::generation());
        self.writer = thread::serial();
        if needs_scan {
            match (self.scan(self.usable()), &mut self.kernel) {
                // The faults were the host's own, or the domain is moving between threads.
                (Ok(false), Some(kernel)) => kernel.late_counts = LATE_COUNTS,
                (Ok(_), _) => {}
                (Err(_), _) => self.stop_kernel_tracking(),
            }
        }
    }

    /// Completes the working set within `range`.
    pub(super) fn find_written_pages_in(&mut self, range: &Range<u64>) -> Result<(), Errno> {
        let kernel = self.kernel.as_ref().ok_or(Errno::NOSYS)?;
        if self.writer != NOBODY && kernel.needs_scan(self.writer, kernel.pagemap.faults()) {
            self.scan(range.clone())?;
        }
        Ok(())
    }

    /// Returns `true` if it found a page that the working set lacked.
    #[cold]
    fn scan(&mut self, within: Range<u64>) -> Result<bool, Errno> {
        let kernel = self.kernel.as_ref().filter(|it| !it.pagemap.is_defeated());
        let (kernel, mut runs) = (kernel.ok_or(Errno::NOSYS)?, Vec::new());
        let mappings = self.table.overlapping(&within).iter().filter(|mapping| {
            mapping.is_data() || mapping.charge() > 0 && self.reprotected.overlaps(&mapping.range)
        });
        let ranges = mappings.map(|mapping| overlap(&mapping.range, &within));
        let ranges = ranges.flat_map(|range| self.remapped.gaps(range));
        let base = kernel.slot.base() as u64;
        kernel.pagemap.scan(
            ranges.map(|range| (base + range.start) as usize..(base + range.end) as usize),
            |run| runs.push(run.start as u64 - base..run.end as u64 - base),
        )?;
        Ok(self.working.add(runs))
    }

    /// Goes back to tracking by faults, from the next rollback on.
    #[cold]
    pub fn stop_kernel_tracking(&mut self) {
        self.mark_remapped(self.usable());
        self.kernel = None;
    }

    /// Makes the data in `range` writable, once that has been mapped from the snapshot.
    pub(super) fn start_kernel_tracking(&mut self, range: &Range<u64>) -> Result<(), Errno> {
        let Some(kernel) = self.kernel.as_ref().filter(|_| !range.is_empty()) else {
            return Ok(());
        };
        // Pages that the kernel joins into a huge one could be written with no fault.
        kernel.slot.forbid_huge_pages(range.clone())?;
        let joins = |one: &Mapping, next: &Mapping| {
            one.is_data() && next.is_data() && one.range.end == next.range.start
        };
        for run in self.table.overlapping(range).chunk_by(joins).filter(|run| run[0].is_data()) {
            let part = overlap(&(run[0].range.start..run[run.len() - 1].range.end), range);
            self.splits.cut(&part);
            self.space.protect(part, run[0].rights)?;
        }
        Ok(())
    }

    /// Hears that a rollback is complete. `was_used` is false if it only ends a restore.
    #[inline]
    pub(super) fn begin_cycle(&mut self, was_used: bool) {
        let Some(kernel) = &mut self.kernel else { return };
        if was_used {
            kernel.rolled_back_at = Some(Instant::now());
        }
        if kernel.late_counts > 0 || self.working.bytes() >= WORTH_RECLAIMING {
            kernel.late_counts = kernel.late_counts.saturating_sub(1);
            self.writer = NOBODY;
            self.offer(Scope::All);
        }
    }

    pub(super) fn offer(&mut self, scope: Scope) {
        if let (Some(kernel), Some(snapshot)) = (&mut self.kernel, &self.snapshot)
            && self.working.bytes() >= WORTH_RECLAIMING
        {
            kernel.reclaimer.offer(scope, &kernel.slot, &self.table, snapshot);
        }
    }

    /// Leaves at most `scope` on offer, and forgets the pages that may have been taken.
    #[inline]
    pub(super) fn narrow_offer(&mut self, scope: Option<Scope>) {
        if let Some(kernel) = &mut self.kernel
            && kernel.reclaimer.narrow(scope)
        {
            // The next scan finds the data that is left. Other mapped pages were not on offer.
            let (now, then) = (&self.table, self.snapshot.as_ref().map(|it| &it.table));
            self.working.take(|&Entry { page, .. }| match now.at(page) {
                Some(mapping) => mapping.is_data(),
                None => then.is_some_and(|table| table.at(page).is_none()),
            });
            (self.writer, kernel.faults) = (thread::serial(), None);
        }
    }
}
