//! Moving a domain's snapshot forward, at the cost of the pages that have changed.
//!
//! The new snapshot is the old one with some pieces from a [`Ledger`]. A changed page that the slot
//! maps from the ledger already is overwritten there. For any other, the chunk around it is copied to
//! the ledger and mapped from there, which bounds the number of pieces.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::descriptor::NoHostCode;
use cofferdam_os::pages::WRITABLE;
use rustix::io::Errno;

use super::ledger::{LEDGER_BYTES, Ledger};
use super::ranges::{gaps, overlap};
use super::snapshot::{ZEROS, clean_piece, for_each_page};
use super::{AddressSpace, Backing, Mapping, MemoryManager, PAGE, Rights, Snapshot, Table};

/// Pages move to the ledger this many bytes at a time.
const CHUNK: u64 = 1 << 20;

/// Sees each page that a commit saves, unless it is all zeros.
type Visit<'a> = &'a mut dyn FnMut(u64, &[u8]);

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// A snapshot of the present state, except for the `dead` part of the stack. `None` means that
    /// only [`Snapshot::take`] can make one.
    ///
    /// This spoils the last snapshot if that was a commit's, unless it `is_shared`.
    pub(crate) fn save_changes(
        &mut self,
        dead: &Range<u64>,
        is_shared: bool,
        visit: Visit,
    ) -> Option<Snapshot> {
        let (_scope, old) = (NoHostCode::enter(), self.snapshot.clone()?);
        let table = self.table_without_regions();
        self.find_written_pages();
        while let Some(range) = self.reprotected.pop() {
            self.mark_remapped(range);
        }
        if !self.can_save_changes(&old, &table) {
            return None;
        }
        let ledger = self.ledger_after(&old, is_shared)?;
        let changed = self.sort_out_changes(&old, &ledger, dead);
        let parts = self.parts_to_move(&table).ok()?;

        let version = ledger.begin_version();
        let written = self.overwrite(&changed, &ledger, visit).and_then(|()| {
            let contents = self.move_to_ledger(&old, &table, &parts, &ledger, (dead, visit))?;
            Ok(Snapshot::of_commit(table, contents, ledger, version))
        });
        // The slot is as it was, but until it is saved whole there is nothing to roll back to.
        written.inspect_err(|_| self.snapshot = None).ok()
    }

    /// Adopts the snapshot that [`save_changes`](Self::save_changes) has just made.
    pub(crate) fn go_on_from_changes(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Errno> {
        let _scope = NoHostCode::enter();
        self.snapshot = Some(snapshot.clone());
        // No snapshot has what these hold, and they lose it only at a rollback.
        let wiped = snapshot.table.all().iter().filter(|it| it.traits.wiped_in_copies);
        let mut spared = super::Ranges::default();
        wiped.for_each(|mapping| _ = self.remapped.move_to(&mapping.range, &mut spared));
        self.restore_mappings(&snapshot)?;
        self.remapped = spared;
        if self.working.tick() { self.give_up_stale_pages() } else { Ok(()) }
    }

    /// A ledger is not locked, and engines take the code in a snapshot never to change.
    fn can_save_changes(&self, old: &Snapshot, table: &Table) -> bool {
        let is_code = |it: &&Mapping| it.rights.contains(Rights::EXEC);
        let [code, old_code] = [table, &*old.table].map(|it| it.all().iter().filter(is_code));
        let is_touched = |it: &Mapping| {
            self.remapped.overlaps(&it.range) || self.working.bytes_in(&it.range) > 0
        };
        let is_unfit = |it: &Mapping| {
            it.traits.is_unreserved
                || is_code(&it) && is_touched(it)
                || it.range.end > self.usable().start + LEDGER_BYTES
                || it.traits.wiped_in_copies && old.parts_from_files(&it.range).next().is_some()
        };
        !(self.is_private || table.has_secrets() || old.table.has_secrets())
            && code.clone().count() == old_code.clone().count()
            && code.zip(old_code).all(|(new, old)| new.is_same_as(old))
            && !table.all().iter().filter(|it| is_own(it)).any(is_unfit)
    }

    /// The last commit's ledger, or else a new one to which all of that one's pages are to move.
    fn ledger_after(&mut self, old: &Snapshot, is_shared: bool) -> Option<Arc<Ledger>> {
        // The host may have lowered the limit since, and a write past it would be fatal.
        cofferdam_os::sealed::check_file_size(LEDGER_BYTES).ok()?;
        if let Some(last) = old.ledger().filter(|it| !is_shared && it.may_change()) {
            return Some(last.clone());
        }
        let ledger = Ledger::new(self.usable().start).ok()?;
        let is_outdated = |piece: &&Mapping| old.ledger().is_some_and(|it| it.backs(piece));
        for piece in old.contents.all().iter().filter(is_outdated) {
            self.mark_remapped(piece.range.clone());
        }
        Some(Arc::new(ledger))
    }

    /// Returns the changed pages that are mapped from the ledger, and marks the chunks around the
    /// other ones as remapped.
    fn sort_out_changes(&mut self, old: &Snapshot, ledger: &Ledger, dead: &Range<u64>) -> Vec<u64> {
        let (table, mut in_ledger, mut chunks) = (self.table.clone(), Vec::new(), Vec::new());
        for index in 0..self.working.entries().len() {
            let page = self.working.entries()[index].page;
            let is_open = |it: &&Mapping| is_own(it) && it.rights.contains(WRITABLE);
            let Some(mapping) = table.at(page).filter(is_open) else { continue };
            if mapping.traits.wiped_in_copies {
                // It must stay in the working set, for the next rollback to wipe.
                self.working.note_change(index, 0);
            } else if dead.contains(&page) || self.remapped.overlaps(&(page..page + PAGE)) {
                continue;
            } else if self.has_changed(index, old.page(page)) {
                match old.contents.at(page).is_some_and(|piece| ledger.backs(piece)) {
                    true => in_ledger.push(page),
                    false => chunks.push(chunks_around(&(page..page + PAGE), mapping)),
                }
            }
        }
        chunks.dedup();
        chunks.into_iter().for_each(|chunk| self.mark_remapped(chunk));
        in_ledger.retain(|&page| !self.remapped.overlaps(&(page..page + PAGE)));
        in_ledger
    }

    /// The remapped parts that may differ from what they were mapped from, in ascending order.
    fn parts_to_move(&mut self, table: &Table) -> Result<Vec<Mapping>, Errno> {
        let remapped = self.remapped.all().iter().flat_map(|range| table.parts(range));
        let remapped = remapped.filter(|it| is_own(it) && !it.traits.wiped_in_copies);
        let mut parts = Vec::new();
        for part in Vec::from_iter(remapped) {
            if let Backing::File(_) = part.backing {
                // The file can change, so all of it is saved. It may be shorter than its mapping.
                self.read_pages(part.range.end - PAGE, &mut [0; PAGE as usize])?;
                parts.push(part);
                continue;
            }
            let written = self.written_pages(&part)?;
            let chunks = written.iter().map(|run| chunks_around(run, &part));
            let joined = gaps(gaps(chunks, part.range.clone()), part.range.clone());
            for range in Vec::from_iter(joined) {
                if let Backing::Sealed(_) = part.backing {
                    // A chunk that passes the file's end must fail now, while the ledger is whole.
                    self.read_pages(range.end - PAGE, &mut [0; PAGE as usize])?;
                }
                parts.push(part.part(&range));
            }
        }
        Ok(parts)
    }

    fn overwrite(&mut self, pages: &[u64], ledger: &Ledger, visit: Visit) -> Result<(), Errno> {
        let mut bytes = [0; PAGE as usize];
        pages.iter().try_for_each(|&page| {
            self.space.read(page, &mut bytes).then_some(()).ok_or(Errno::FAULT)?;
            visit(page, &bytes);
            self.working.note_saved(page);
            ledger.write(page, &bytes)
        })
    }

    /// Copies `parts` to the ledger, and frees the rest of what is remapped. Returns the contents of
    /// the new snapshot.
    fn move_to_ledger(
        &mut self,
        old: &Snapshot,
        table: &Table,
        parts: &[Mapping],
        ledger: &Ledger,
        (dead, visit): (&Range<u64>, Visit),
    ) -> Result<Table, Errno> {
        let (mut contents, mut saved) = (old.contents.clone(), Vec::new());
        for range in self.remapped.all() {
            let pieces = table.parts(range);
            contents
                .replace(range, pieces.iter().map(|it| clean_piece(it, &it.backing, it.offset)));
        }
        for part in parts {
            contents.replace(&part.range, [ledger.piece_for(part)]);
            for_each_page::<Errno>(&mut self.space, part, |page, bytes| {
                if bytes == ZEROS || dead.contains(&page) {
                    return Ok(());
                }
                visit(page, bytes);
                saved.push(page);
                ledger.write(page, bytes)
            })?;
        }
        // This comes last, since the slot may still map the pages that it frees.
        let held = self.remapped.all().iter().flat_map(|range| old.contents.parts(range));
        for piece in held.filter(|piece| ledger.backs(piece)) {
            let later = &saved[saved.partition_point(|&page| page < piece.range.start)..];
            let kept = later.iter().take_while(|&&page| page < piece.range.end);
            let mut unused = gaps(kept.map(|&page| page..page + PAGE), piece.range.clone());
            unused.try_for_each(|range| ledger.clear(&range))?;
        }
        Ok(contents)
    }
}

/// True if the mapping may have pages that only this domain has.
fn is_own(mapping: &Mapping) -> bool {
    !mapping.pristine && !mapping.backing.is_shared()
}

fn chunks_around(range: &Range<u64>, within: &Mapping) -> Range<u64> {
    overlap(&(range.start - range.start % CHUNK..range.end.next_multiple_of(CHUNK)), &within.range)
}
