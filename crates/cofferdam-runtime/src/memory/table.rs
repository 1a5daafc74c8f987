//! What is mapped where. Pure bookkeeping: nothing here touches a slot.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::pages::Source;
use cofferdam_os::shared::SharedMemory;

use super::ranges::{gaps, overlap};
use super::{BadAddress, MappedIn, PAGE, SealedFile};

/// What may be done with a page. Any right implies reading, unless the page is execute-only.
pub type Rights = rustix::mm::ProtFlags;

/// Where a mapping's pages come from.
#[derive(Clone, Debug)]
pub enum Backing {
    Zeros,
    Sealed(Arc<SealedFile>),
    /// A private mapping of a file that can change.
    File(Arc<Descriptor>),
    SharedFile {
        file: Arc<Descriptor>,
        may_write: bool,
    },
    Region(Arc<SharedMemory>),
}

impl Backing {
    /// True if writes go somewhere that a rollback does not reach.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::SharedFile { .. } | Self::Region(_))
    }

    /// True for a Region of which this forked process could not be given a copy.
    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Region(memory) if memory.is_lost())
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Zeros, Self::Zeros) => true,
            (Self::Sealed(a), Self::Sealed(b)) => Arc::ptr_eq(a, b),
            (Self::Region(a), Self::Region(b)) => Arc::ptr_eq(a, b),
            (Self::File(a), Self::File(b)) => Arc::ptr_eq(a, b),
            (Self::SharedFile { file: a, .. }, Self::SharedFile { file: b, .. }) => {
                Arc::ptr_eq(a, b)
            }
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub range: Range<u64>,
    pub rights: Rights,
    pub backing: Backing,
    /// The offset in the backing of the first page.
    pub offset: u64,
    /// The mapping has never been writable, so it holds just what its backing does.
    pub pristine: bool,
    pub traits: Traits,
}

/// What the guest has asked of a mapping, beyond its rights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traits {
    /// Every copy of the domain finds the pages zeroed (`MADV_WIPEONFORK`).
    pub wiped_in_copies: bool,
    /// The pages are kept out of swap (`mlock`).
    pub is_locked: bool,
    /// The pages are kept out of core dumps (`MADV_DONTDUMP`).
    pub is_undumped: bool,
    /// Only the pages that have been written count toward the memory limit, and the monitor sees
    /// to that.
    pub is_unreserved: bool,
    /// The child of a `fork` has nothing mapped there (`MADV_DONTFORK`).
    pub is_kept_from_children: bool,
    /// `MAP_SHARED` memory. If it is anonymous, no other process maps it until a `fork`.
    pub was_mapped_shared: bool,
}

impl Mapping {
    pub fn new(range: Range<u64>, rights: Rights, backing: Backing, offset: u64) -> Self {
        let (pristine, traits) = (true, Traits::default());
        let mut mapping = Self { range, rights, backing, offset, pristine, traits };
        mapping.set_rights(rights);
        mapping
    }

    pub fn zeros(range: Range<u64>, rights: Rights) -> Self {
        Self::new(range, rights, Backing::Zeros, 0)
    }

    pub fn set_rights(&mut self, rights: Rights) {
        self.rights = if rights.is_empty() { rights } else { rights | Rights::READ };
        self.pristine &= !rights.contains(Rights::WRITE);
    }

    /// The part of the mapping that lies in `range`.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let range = overlap(&self.range, range);
        Self { offset: self.offset + (range.start - self.range.start), range, ..self.clone() }
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn looks_shared(&self) -> bool {
        self.traits.was_mapped_shared || self.backing.is_shared()
    }

    /// True if the mapping is private, writable and not code.
    pub fn is_data(&self) -> bool {
        self.rights == Rights::READ | Rights::WRITE && !self.backing.is_shared()
    }

    pub fn is_private_and_anonymous(&self) -> bool {
        matches!(self.backing, Backing::Zeros) && !self.looks_shared()
    }

    /// The bytes that count toward the memory limit: all that may have been written.
    pub fn charge(&self) -> u64 {
        let is_free = self.pristine || self.backing.is_shared() || self.traits.is_unreserved;
        if is_free { 0 } else { self.len() }
    }

    /// The most that the kernel's page tables can take for the part beyond 4 GiB, unless the pages
    /// themselves are charged. Reading fills those too.
    fn far_page_tables(&self) -> u64 {
        const ENTRY_BYTES: u64 = 8;
        let is_free = self.charge() > 0 || (self.pristine && self.rights.is_empty());
        let far = self.range.end.saturating_sub(self.range.start.max(1 << 32));
        if is_free { 0 } else { far / PAGE * ENTRY_BYTES }
    }

    /// All that the mapping takes of the memory limit. Only a child has more addresses than a slot.
    pub(super) fn cost(&self, mapped_in: MappedIn) -> u64 {
        self.charge() + if mapped_in == MappedIn::Child { self.far_page_tables() } else { 0 }
    }

    pub fn source(&self) -> Source<'_> {
        match &self.backing {
            Backing::Zeros => Source::Zeros,
            Backing::Sealed(file) => Source::Private(file.as_fd(), self.offset),
            Backing::File(file) => Source::Private(file.as_fd(), self.offset),
            Backing::SharedFile { file, .. } => Source::Shared(file.as_fd(), self.offset),
            Backing::Region(memory) => Source::Shared(memory.as_fd(), self.offset),
        }
    }

    /// Has `copy` read or write a Region by its descriptor and an offset, and not through a slot.
    #[cold]
    pub(super) fn copy_through_file(
        &self,
        address: u64,
        length: usize,
        copy: impl FnOnce(BorrowedFd<'_>, u64) -> rustix::io::Result<usize>,
    ) -> Result<(), BadAddress> {
        match (&self.backing, address.checked_sub(self.range.start)) {
            (Backing::Region(memory), Some(at))
                if !memory.is_lost() && copy(memory.as_fd(), at) == Ok(length) =>
            {
                Ok(())
            }
            _ => Err(BadAddress(address)),
        }
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (&self.range, self.rights, self.pristine) == (&other.range, other.rights, other.pristine)
            && self.traits == other.traits
            && self.backing.is(&other.backing)
            && (matches!(self.backing, Backing::Zeros) || self.offset == other.offset)
    }

    fn continues(&self, before: &Self) -> bool {
        let is_zeros = matches!(self.backing, Backing::Zeros);
        before.range.end == self.range.start
            && (before.rights, before.pristine) == (self.rights, self.pristine)
            && before.traits == self.traits
            && before.backing.is(&self.backing)
            && (is_zeros || before.offset + before.len() == self.offset)
    }
}

/// Mappings in ascending order. Neighbours are merged where they can be.
#[derive(Clone, Debug, Default)]
pub struct Table(Vec<Mapping>);

/// For some stretches of addresses, the index of the mapping that was last found there. Each is
/// checked before use, so the table may change under it.
#[derive(Default)]
pub(super) struct LookupHints([Cell<u32>; 16]);

impl LookupHints {
    #[inline]
    fn near(&self, address: u64) -> &Cell<u32> {
        let stretch = (address >> 20).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.0[(stretch >> (u64::BITS - self.0.len().ilog2())) as usize]
    }
}

impl Table {
    pub fn all(&self) -> &[Mapping] {
        &self.0
    }

    pub fn locked(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().filter(|mapping| mapping.traits.is_locked).map(|it| it.range.clone())
    }

    /// True if some pages must not be copied to the host's heap.
    pub fn has_secrets(&self) -> bool {
        self.0.iter().any(|mapping| mapping.traits.is_locked || mapping.traits.is_undumped)
    }

    pub(super) fn cost(&self, mapped_in: MappedIn) -> u64 {
        self.0.iter().map(|mapping| mapping.cost(mapped_in)).sum()
    }

    #[inline]
    pub fn at(&self, address: u64) -> Option<&Mapping> {
        self.0.get(self.index_from(address)).filter(|mapping| mapping.range.start <= address)
    }

    /// The mapping at `address`, or else the next one.
    #[inline]
    pub fn at_or_above(&self, address: u64) -> Option<&Mapping> {
        self.0.get(self.index_from(address))
    }

    /// The parts of `within` at which nothing is mapped.
    pub fn gaps(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        gaps(self.overlapping(&within).iter().map(|mapping| mapping.range.clone()), within)
    }

    /// The index of the first mapping that ends above `address`.
    #[inline]
    fn index_from(&self, address: u64) -> usize {
        self.0.partition_point(|mapping| mapping.range.end <= address)
    }

    /// Checks that all of `range` has `rights`. The host mostly returns to the same few mappings.
    #[inline]
    pub(super) fn check(
        &self,
        range: Range<u64>,
        rights: Rights,
        hints: &LookupHints,
    ) -> Result<(), BadAddress> {
        let hint = hints.near(range.start);
        let covers = |mapping: &Mapping| {
            (mapping.range.start <= range.start && range.end <= mapping.range.end)
                && mapping.rights.contains(rights)
        };
        if self.0.get(hint.get() as usize).is_some_and(covers) {
            return Ok(());
        }
        self.check_by_search(range, rights, hint)
    }

    #[inline(never)]
    fn check_by_search(
        &self,
        range: Range<u64>,
        rights: Rights,
        hint: &Cell<u32>,
    ) -> Result<(), BadAddress> {
        hint.set(self.index_from(range.start) as u32);
        self.first_without(range, rights).map_or(Ok(()), |at| Err(BadAddress(at)))
    }

    pub fn overlapping(&self, range: &Range<u64>) -> &[Mapping] {
        &self.0[self.span(range)]
    }

    /// The parts of the mappings that lie in `range`.
    pub fn parts(&self, range: &Range<u64>) -> Vec<Mapping> {
        self.overlapping(range).iter().map(|mapping| mapping.part(range)).collect()
    }

    /// `range` as a single mapping, if its parts differ in nothing that a guest can see.
    pub fn as_one(&self, range: &Range<u64>) -> Option<Mapping> {
        let (parts, mut merged) = (self.parts(range), Self::default());
        let pristine = parts.iter().all(|part| part.pristine);
        parts.into_iter().for_each(|part| merged.push(Mapping { pristine, ..part }));
        merged.0.pop().filter(|last| last.range == *range)
    }

    /// The first address in `range` that lacks `rights`, or is not mapped at all.
    #[inline]
    pub fn first_without(&self, range: Range<u64>, rights: Rights) -> Option<u64> {
        let mut next = range.start;
        while next < range.end {
            match self.at(next) {
                Some(mapping) if mapping.rights.contains(rights) => next = mapping.range.end,
                _ => return Some(next),
            }
        }
        None
    }

    /// The lowest address in `within` with `length` free bytes.
    pub fn find_free(&self, within: Range<u64>, length: u64, align: u64) -> Option<u64> {
        let mut start = within.start.next_multiple_of(align);
        for mapping in self.overlapping(&within) {
            if mapping.range.start.saturating_sub(start) >= length {
                break;
            }
            start = start.max(mapping.range.end.next_multiple_of(align));
        }
        (within.end.saturating_sub(start) >= length).then_some(start)
    }

    /// Makes `range` hold `mappings`, which ascend and lie in it, and nothing else.
    pub fn replace(&mut self, range: &Range<u64>, mappings: impl IntoIterator<Item = Mapping>) {
        let span = self.span(range);
        let span = span.start.saturating_sub(1)..self.0.len().min(span.end + 1);
        let outside = |side: Range<u64>| {
            let near = self.0[span.clone()].iter();
            near.map(move |old| (old, overlap(&old.range, &side)))
                .filter(|(_, part)| !part.is_empty())
                .map(|(old, part)| old.part(&part))
        };
        let mut merged = Self::default();
        outside(0..range.start)
            .chain(mappings)
            .chain(outside(range.end..u64::MAX))
            .for_each(|mapping| merged.push(mapping));
        self.0.splice(span, merged.0);
    }

    /// Adds a mapping above all the others.
    pub fn push(&mut self, mapping: Mapping) {
        match self.0.last_mut() {
            _ if mapping.range.is_empty() => {}
            Some(last) if mapping.continues(last) => last.range.end = mapping.range.end,
            _ => self.0.push(mapping),
        }
    }

    fn span(&self, range: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|mapping| mapping.range.end <= range.start);
        let count = self.0[first..].partition_point(|mapping| mapping.range.start < range.end);
        first..first + if range.is_empty() { 0 } else { count }
    }
}
