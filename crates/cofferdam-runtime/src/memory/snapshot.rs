//! A frozen copy of a domain's memory, which any number of slots can map.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use cofferdam_os::locked::Locks;
use cofferdam_os::sealed::{SealedBytes, check_file_size, memory_file};
use rustix::io::Errno;

use super::ledger::Ledger;
use super::ranges::overlap;
use super::table::Table;
use super::{AddressSpace, Backing, Bounce, Mapping, MemoryManager, PAGE, Rights, SealedFile};

pub(super) static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];

/// A shorter run of zeros is left as a hole in the file, and not given a mapping of its own.
const WORTHWHILE_GAP: u64 = 1 << 20;

const COPY_BYTES: u64 = 256 << 10;

#[derive(Debug)]
pub struct Snapshot {
    /// The mappings as the guest sees them.
    pub(super) table: Arc<Table>,
    /// The mappings that give a slot those contents, with nothing private writable.
    pub(super) contents: Table,
    pub has_locked_memory: bool,
    _locks: Option<Locks>,
    /// A commit's ledger, and the version of it that this needs.
    ledger: Option<(Arc<Ledger>, u64)>,
}

impl Snapshot {
    /// Copies all that the guest has written, except in `dead`, which is taken to hold zeros.
    ///
    /// The runs of pages that need saving go into one sparse file, each after the last.
    pub fn take(
        memory: &mut MemoryManager,
        dead: Range<u64>,
        visit: &mut dyn FnMut(u64, &[u8]),
    ) -> io::Result<Self> {
        let table = memory.table_without_regions();
        let (file, mut saved) = (memory_file("snapshot")?, Vec::new());
        for mapping in table.all() {
            if !mapping.pristine && !mapping.backing.is_shared() && !mapping.traits.wiped_in_copies
            {
                let live =
                    [0..dead.start, dead.end..u64::MAX].map(|side| overlap(&mapping.range, &side));
                let live = match mapping.traits.is_unreserved {
                    true => join_neighbours(memory.written_pages(mapping)?),
                    false => live.into(),
                };
                for range in live.into_iter().filter(|range| !range.is_empty()) {
                    check_file_size(length_of(&saved) + (range.end - range.start))?;
                    save(&mut memory.space, &mapping.part(&range), &file, &mut saved, visit)?;
                }
            }
        }
        file.set_len(length_of(&saved))?;
        let _locks =
            memory.space.locked_bytes().map(|_| Locks::on_data(file.as_fd())).transpose()?;
        let contents =
            if memory.is_private { SealedBytes::unseen(file) } else { SealedBytes::new(file) }?;
        contents.keep_out_of_core_dumps()?;
        let file = Backing::Sealed(SealedFile::around(contents, "snapshot".as_ref()));

        let mut contents = Table::default();
        table
            .all()
            .iter()
            .for_each(|each| contents.push(clean_piece(each, &each.backing, each.offset)));
        for run @ Run { range, .. } in &saved {
            let parts = table.parts(range);
            contents.replace(
                range,
                parts.iter().map(|part| clean_piece(part, &file, run.offset_of(part.range.start))),
            );
        }
        let has_locked_memory = table.locked().next().is_some();
        Ok(Self { table: Arc::new(table), contents, has_locked_memory, _locks, ledger: None })
    }

    pub(super) fn of_commit(
        table: Table,
        contents: Table,
        ledger: Arc<Ledger>,
        version: u64,
    ) -> Self {
        let (table, ledger) = (Arc::new(table), Some((ledger, version)));
        Self { table, contents, has_locked_memory: false, _locks: None, ledger }
    }

    pub(super) fn ledger(&self) -> Option<&Arc<Ledger>> {
        self.ledger.as_ref().map(|(ledger, _)| ledger)
    }

    /// False once a later commit has begun to overwrite some of the pages.
    pub(super) fn is_whole(&self) -> bool {
        self.ledger.as_ref().is_none_or(|(ledger, version)| ledger.version() == *version)
    }

    /// Maps a piece of the contents. Only an engine that runs code natively needs its executable
    /// parts mapped apart, and the others are spared the extra mappings.
    pub(super) fn place(
        &self,
        piece: &Mapping,
        space: &mut (impl AddressSpace + ?Sized),
    ) -> Result<(), Errno> {
        if !space.runs_natively() {
            return space.place(piece);
        }
        self.table.overlapping(&piece.range).iter().try_for_each(|original| {
            let rights = piece.rights | original.rights & Rights::EXEC;
            space.place(&Mapping { rights, ..piece.part(&original.range) })
        })
    }

    /// The parts of `range` that are mapped from the snapshot's own file, or from a library.
    pub(super) fn parts_from_files(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let pieces = self.contents.overlapping(range).iter();
        let from_files = pieces.filter(|it| matches!(it.backing, Backing::Sealed(_)));
        from_files.map(|piece| overlap(&piece.range, range))
    }

    /// The parts of `within` that neither the snapshot nor `table` maps.
    pub(super) fn unmapped_in_both(
        &self,
        table: &Table,
        within: Range<u64>,
    ) -> impl Iterator<Item = Range<u64>> {
        table.gaps(within).flat_map(|gap| self.table.gaps(gap))
    }

    /// What a writable page held when the snapshot was taken.
    #[inline]
    pub(super) fn page(&self, page: u64) -> &[u8] {
        self.bytes(page, PAGE as usize).unwrap_or(&ZEROS)
    }

    /// The bytes at `address`, if they were saved or come from a sealed file.
    #[inline]
    pub fn bytes(&self, address: u64, length: usize) -> Option<&[u8]> {
        let piece = self.contents.at(address)?;
        let Backing::Sealed(file) = &piece.backing else { return None };
        file.bytes().get((piece.offset + (address - piece.range.start)) as usize..)?.get(..length)
    }
}

/// The piece of a snapshot's contents that gives a slot `mapping`, from `backing`.
pub(super) fn clean_piece(mapping: &Mapping, backing: &Backing, offset: u64) -> Mapping {
    let kept = if backing.is_shared() { Rights::all() } else { Rights::READ };
    let mut piece =
        Mapping::new(mapping.range.clone(), mapping.rights & kept, backing.clone(), offset);
    piece.traits.is_undumped = mapping.traits.is_undumped;
    piece
}

/// A range of saved addresses, and its offset in the snapshot's file.
struct Run {
    range: Range<u64>,
    offset: u64,
}

impl Run {
    fn offset_of(&self, address: u64) -> u64 {
        self.offset + (address - self.range.start)
    }
}

/// Joins the runs that have no worthwhile gap between them.
fn join_neighbours(mut runs: Vec<Range<u64>>) -> Vec<Range<u64>> {
    runs.dedup_by(|next, last| {
        let is_near = next.start < last.end + WORTHWHILE_GAP;
        last.end = if is_near { next.end } else { last.end };
        is_near
    });
    runs
}

fn length_of(saved: &[Run]) -> u64 {
    saved.last().map_or(0, |last| last.offset_of(last.range.end))
}

/// Writes the mapping's pages that are not all zeros, and adds their runs to `saved`.
fn save(
    space: &mut dyn AddressSpace,
    mapping: &Mapping,
    file: &File,
    saved: &mut Vec<Run>,
    visit: &mut dyn FnMut(u64, &[u8]),
) -> io::Result<()> {
    let is_sparse = matches!(mapping.backing, Backing::Zeros) && mapping.len() > WORTHWHILE_GAP;
    let first = saved.len();
    if !is_sparse {
        saved.push(Run { range: mapping.range.clone(), offset: length_of(saved) });
    }
    for_each_page(space, mapping, |page, bytes| {
        if bytes != ZEROS {
            visit(page, bytes);
            match saved[first..].last_mut() {
                Some(Run { range, .. }) if page < range.end + WORTHWHILE_GAP => {
                    range.end = range.end.max(page + PAGE)
                }
                _ => saved.push(Run { range: page..page + PAGE, offset: length_of(saved) }),
            }
            file.write_all_at(bytes, saved[saved.len() - 1].offset_of(page))?;
        }
        Ok(())
    })
}

/// Reads a whole mapping, even one that the guest has made inaccessible.
pub(super) fn for_each_page<E: From<Errno>>(
    space: &mut (impl AddressSpace + ?Sized),
    mapping: &Mapping,
    mut visit: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let range = mapping.range.clone();
    if mapping.rights.is_empty() {
        space.protect(range.clone(), Rights::READ)?;
    }
    let mut buffer = Bounce::new(COPY_BYTES.min(mapping.len()) as usize);
    let visited = range.clone().step_by(COPY_BYTES as usize).try_for_each(|start| {
        let buffer = &mut buffer[..COPY_BYTES.min(range.end - start) as usize];
        // The read fails if a mapped file is shorter than its mapping.
        space.read(start, buffer).then_some(()).ok_or(Errno::FAULT)?;
        let mut pages = (start..).step_by(PAGE as usize).zip(buffer.chunks(PAGE as usize));
        pages.try_for_each(|(page, bytes)| visit(page, bytes))
    });
    if mapping.rights.is_empty() {
        space.protect(range, Rights::empty())?;
    }
    visited
}
