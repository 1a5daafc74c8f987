//! The pages of a slot or a Region, which all move from one key to the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cofferdam_os::fork::Mutex;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::pkey::{self, Key, KeyKind, Keyed};
use rustix::io::Result;
use rustix::mm::ProtFlags;

pub(super) type Owner = pkey::KeyOwner<KeyedPages>;

/// Pages that are never accessible under key 0, not even for a moment.
#[derive(Debug)]
pub(super) struct KeyedPages {
    pages: Pages,
    /// The pages' key while they have none of their own.
    idle_key: Key,
    /// The PKRU bits of the idle key and of the latest own key. Each page has one of the two.
    key_bits: AtomicU32,
    layout: Mutex<Layout>,
}

/// The pages' protection, which the kernel needs to be told again with each change of key.
#[derive(Debug)]
struct Layout {
    /// The key for new pages.
    key: Key,
    is_dumped: bool,
    /// The accessible pages, as the end and the protection for each start. Neighbours differ.
    runs: BTreeMap<usize, (usize, ProtFlags)>,
}

impl Keyed for KeyedPages {
    fn rekey(&self, key: Option<Key>) -> Result<()> {
        let (mut layout, own) = (self.layout.lock(), key);
        let key = own.unwrap_or(self.idle_key);
        if own.is_some() {
            self.key_bits.store(self.idle_key.bits() | key.bits(), Relaxed);
        }
        layout.key = key;
        let mut runs = layout.runs.iter();
        runs.try_for_each(|(&start, &(end, protection))| self.set(start..end, protection, key))
    }
}

impl KeyedPages {
    /// Takes pages that are inaccessible. No reference may ever point into them.
    pub fn owner(pages: Pages, idle_key: Key) -> Arc<Owner> {
        let layout = Mutex::new(Layout { key: idle_key, is_dumped: true, runs: BTreeMap::new() });
        Owner::new(
            Self { pages, idle_key, key_bits: idle_key.bits().into(), layout },
            KeyKind::Secret,
        )
    }

    pub fn range(&self) -> Range<usize> {
        self.pages.address()..self.pages.address() + self.pages.len()
    }

    /// The keys to open in order to reach the pages without holding their key. Another thread can
    /// take that key away meanwhile, but only a call gives them a new one.
    #[inline(always)]
    pub fn key_bits(&self) -> u32 {
        self.key_bits.load(Relaxed)
    }

    /// Keeps all the pages out of core dumps, including those that are mapped later.
    pub fn keep_out_of_core_dumps(&self) -> Result<()> {
        self.layout.lock().is_dumped = false;
        self.pages.keep_out_of_core_dumps()
    }

    pub fn protect(&self, range: Range<usize>, protection: ProtFlags) -> Result<()> {
        let mut layout = self.layout.lock();
        self.set(range.clone(), protection, layout.key)?;
        layout.note(range, protection);
        Ok(())
    }

    pub fn discard(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: no reference points into the pages.
        unsafe { self.pages.discard(self.offsets(&range)) }
    }

    pub fn forbid_huge_pages(&self, range: Range<usize>) -> Result<()> {
        self.pages.forbid_huge_pages(self.offsets(&range))
    }

    pub fn set_locked(&self, range: Range<usize>, is_locked: bool) -> Result<()> {
        self.pages.set_locked(self.offsets(&range), is_locked)
    }

    /// This cannot undo [`keep_out_of_core_dumps`](Self::keep_out_of_core_dumps).
    pub fn set_undumped(&self, range: Range<usize>, is_undumped: bool) -> Result<()> {
        self.pages.set_undumped(self.offsets(&range), is_undumped || !self.layout.lock().is_dumped)
    }

    pub fn map(&self, range: Range<usize>, protection: ProtFlags, source: Source) -> Result<()> {
        let mut layout = self.layout.lock();
        // SAFETY: no reference points into the pages.
        unsafe { self.pages.replace(self.offsets(&range), ProtFlags::empty(), source) }?;
        layout.note(range.clone(), ProtFlags::empty());
        if !layout.is_dumped {
            self.pages.keep_part_out_of_core_dumps(self.offsets(&range))?;
        }
        if !protection.is_empty() {
            self.set(range.clone(), protection, layout.key)?;
            layout.note(range, protection);
        }
        Ok(())
    }

    /// Like `map`, for a file whose file system may refuse. Nothing changes if it does.
    pub fn map_any_file(
        &self,
        range: Range<usize>,
        protection: ProtFlags,
        source: Source,
    ) -> Result<()> {
        let pages = Pages::new(range.len(), ProtFlags::empty(), source)?;
        let mut layout = self.layout.lock();
        if !layout.is_dumped {
            pages.keep_out_of_core_dumps()?;
        }
        // SAFETY: no reference points into either.
        unsafe {
            pages.protect_with_key(0..range.len(), protection, layout.key.number())?;
            self.pages.adopt(self.offsets(&range).start, pages)?;
        }
        layout.note(range, protection);
        Ok(())
    }

    /// Maps pages that keep `key` whatever becomes of the rest.
    pub fn map_apart(
        &self,
        range: Range<usize>,
        protection: ProtFlags,
        source: Source,
        key: Key,
    ) -> Result<()> {
        self.map(range.clone(), ProtFlags::empty(), source)?;
        self.set(range, protection, key)
    }

    fn set(&self, range: Range<usize>, protection: ProtFlags, key: Key) -> Result<()> {
        // Keys do not govern running code, and no guest can read under the idle one.
        let key = if protection == ProtFlags::EXEC { self.idle_key } else { key };
        // SAFETY: no reference points into the pages.
        unsafe { self.pages.protect_with_key(self.offsets(&range), protection, key.number()) }
    }

    fn offsets(&self, range: &Range<usize>) -> Range<usize> {
        range.start.wrapping_sub(self.pages.address())..range.end.wrapping_sub(self.pages.address())
    }
}

impl Layout {
    fn note(&mut self, range: Range<usize>, protection: ProtFlags) {
        let before = self.runs.range(..=range.end).rev().map(|(&start, &run)| (start, run));
        let touched: Vec<_> = before.take_while(|(_, (end, _))| *end >= range.start).collect();
        let mut merged = range.clone();
        for (start, (end, old)) in touched {
            self.runs.remove(&start);
            if old == protection {
                merged = merged.start.min(start)..merged.end.max(end);
                continue;
            }
            let outside = [(start, range.start), (range.end, end)];
            let outside = outside.into_iter().filter(|(start, end)| start < end);
            self.runs.extend(outside.map(|(start, end)| (start, (end, old))));
        }
        if !protection.is_empty() {
            self.runs.insert(merged.start, (merged.end, protection));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_follow_every_change_and_stay_merged() {
        let protections = [ProtFlags::empty(), ProtFlags::READ, ProtFlags::READ | ProtFlags::WRITE];
        let mut layout = Layout { key: Key::HOST, is_dumped: true, runs: BTreeMap::new() };
        let mut model = [ProtFlags::empty(); 24];
        for step in 0..5000usize {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
            let start = random % model.len();
            let range = start..model.len().min(start + 1 + (random >> 8) % 6);
            let protection = protections[(random >> 16) % protections.len()];
            model[range.clone()].fill(protection);
            layout.note(range, protection);

            let mut end = 0;
            let runs = model.chunk_by(|a, b| a == b).map(|run| {
                end += run.len();
                (end - run.len(), (end, run[0]))
            });
            let expected = runs.filter(|(_, (_, protection))| !protection.is_empty()).collect();
            assert_eq!(layout.runs, expected);
        }
    }
}
