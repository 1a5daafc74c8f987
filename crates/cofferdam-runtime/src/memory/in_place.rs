//! Changing anonymous mappings without replacing their pages.
//!
//! Every large `malloc` is a new mapping, and a call that is rolled back makes the same ones each
//! time. So while a domain is rolled back often, unmapping zeroes the written pages and closes them.
//! The next mapping there only opens them again, and takes no page fault.

use std::ops::Range;

use cofferdam_os::pages::WRITABLE;
use rustix::io::Errno;

use super::table::Traits;
use super::{AddressSpace, Backing, Mapping, MemoryManager, Rights, Snapshot, Table};

/// Zeroing more of the snapshot's own pages than this costs more than mapping them again.
const MAX_NEW_BYTES: u64 = 1 << 20;

/// What a change does to the bytes that are there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Kept,
    Zeroed,
}

fn is_plain(mapping: &Mapping) -> bool {
    matches!(mapping.backing, Backing::Zeros)
        && !mapping.rights.contains(Rights::EXEC)
        && mapping.traits == Traits::default()
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Turns the mappings `old` in `range` into `new`. Returns `false` if that must be done by
    /// replacing pages, and then has changed nothing.
    pub(super) fn change_in_place(
        &mut self,
        range: &Range<u64>,
        (old, new): (&[Mapping], &[Mapping]),
        contents: Contents,
    ) -> Result<bool, Errno> {
        let Some(snapshot) = self.snapshot.clone() else { return Ok(false) };
        if !self.kernel.as_ref().is_some_and(|kernel| kernel.is_cycling()) {
            if std::mem::take(&mut self.may_keep_unmapped) {
                self.release_unmapped();
            }
            return Ok(false);
        }
        let from_file = || snapshot.parts_from_files(range);
        let new_bytes = from_file().map(|it| it.end - it.start - self.working.bytes_in(&it));
        let mut written = old.iter().filter(|it| contents == Contents::Zeroed && !it.pristine);
        let is_possible =
            old.iter().chain(new).chain(snapshot.table.overlapping(range)).all(is_plain)
                && !self.remapped.overlaps(range)
                && self.reprotected.has_room()
                && (contents == Contents::Kept || new_bytes.sum::<u64>() <= MAX_NEW_BYTES);
        if !is_possible
            || written.clone().next().is_some() && self.find_written_pages_in(range).is_err()
        {
            return Ok(false);
        }

        self.will_change(range);
        self.reprotected.insert(range.clone());
        self.may_keep_unmapped = true;
        written.try_for_each(|part| {
            if !part.rights.contains(Rights::WRITE) {
                self.space.protect(part.range.clone(), WRITABLE)?;
            }
            self.working.add(snapshot.parts_from_files(&part.range));
            self.revert(self.working.span(&part.range), None)
        })?;
        if new.is_empty() && !old.is_empty() {
            self.space.protect(range.clone(), Rights::empty())?;
        }
        new.iter().try_for_each(|part| self.space.protect(part.range.clone(), part.rights))?;
        Ok(true)
    }

    /// Undoes every change that was made in place. The table must still be the guest's.
    pub(super) fn restore_in_place(&mut self, snapshot: &Snapshot) -> Result<(), Errno> {
        while let Some(range) = self.reprotected.pop() {
            self.will_change(&range);
            let mut start = range.start;
            while start < range.end {
                let [(now, end_now), (then, end_then)] =
                    [&*self.table, &*snapshot.table].map(|table| rights_from(table, start));
                let part = start..range.end.min(end_now).min(end_then);
                start = part.end;
                if now.is_some() || then.is_some() {
                    let [now, then] = [now, then].map(|it| it.unwrap_or(Rights::empty()));
                    self.restore_part(part, now, then, snapshot)?;
                }
            }
        }
        Ok(())
    }

    fn restore_part(
        &mut self,
        part: Range<u64>,
        mut now: Rights,
        then: Rights,
        snapshot: &Snapshot,
    ) -> Result<(), Errno> {
        // The rest of the rollback sees to the pages that stay writable.
        let span = if then == WRITABLE { 0..0 } else { self.working.span(&part) };
        if !span.is_empty() && now != WRITABLE {
            now = WRITABLE;
            self.space.protect(part.clone(), now)?;
        }
        self.revert(span, Some(snapshot))?;
        if now == then { Ok(()) } else { self.space.protect(part, then) }
    }

    /// Keeps the unmapped pages only if the memory limit has room for them too.
    pub(super) fn fit_unmapped_to_limit(&mut self) {
        let room = self.memory_limit.saturating_sub(self.charged + self.held);
        if self.working.bytes() > room
            && self.unmapped().iter().map(|range| self.working.bytes_in(range)).sum::<u64>() > room
        {
            self.release_unmapped();
        }
    }

    /// Gives the kernel the pages that were kept for later mappings.
    fn release_unmapped(&mut self) {
        for range in self.unmapped() {
            let kernel = self.kernel.as_ref().filter(|_| self.working.bytes_in(&range) > 0);
            if kernel.is_some_and(|kernel| kernel.slot.discard(range.clone()).is_ok()) {
                self.working.forget(&range);
            }
        }
    }

    fn unmapped(&self) -> Vec<Range<u64>> {
        let snapshot = self.snapshot.iter();
        snapshot.flat_map(|it| it.unmapped_in_both(&self.table, self.usable())).collect()
    }
}

/// The rights at `address`, if it is mapped, and the next address at which they may differ.
fn rights_from(table: &Table, address: u64) -> (Option<Rights>, u64) {
    match table.at_or_above(address) {
        Some(mapping) if mapping.range.start <= address => {
            (Some(mapping.rights), mapping.range.end)
        }
        next => (None, next.map_or(u64::MAX, |mapping| mapping.range.start)),
    }
}
