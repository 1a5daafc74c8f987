//! The pages that a domain keeps its own copies of between rollbacks.
//!
//! Comparing a page and copying it back costs a thirtieth of faulting it in again. So a page stays
//! until several rollbacks in a row have found it unchanged.

use std::ops::Range;

use super::snapshot::ZEROS;
use super::{PAGE, Snapshot};

/// For this many rollbacks after a page was found changed, it is taken to have changed again.
const FRESH_FOR: u32 = 4;

/// How many rollbacks may find a page unchanged before it is given up.
const LEAST_PATIENCE: u32 = 4;
const MOST_PATIENCE: u32 = 256;

/// A page that is written again this soon after it was given up would have been cheaper to keep.
const REGRET_WITHIN: u32 = 32;

/// Giving up fewer pages saves less than finding them again costs, so they wait for longer.
const WORTH_GIVING_UP: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub page: u64,
    /// The value of the clock when the page was last found changed.
    changed_at: u32,
    /// One of the page's lines that differed then.
    pub changed_line: u8,
    /// True if the snapshot has only zeros here. `None` until that is asked.
    is_saved_as_zeros: Option<bool>,
}

pub(super) struct WorkingSet {
    /// In ascending order.
    entries: Vec<Entry>,
    /// Counts rollbacks.
    clock: u32,
    patience: u32,
    /// When pages were last given up, and how many must come back for that to be regretted.
    given_up: (u32, usize),
}

impl Default for WorkingSet {
    fn default() -> Self {
        Self { entries: Vec::new(), clock: 0, patience: LEAST_PATIENCE, given_up: (0, 0) }
    }
}

impl WorkingSet {
    #[inline]
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.entries.len() as u64 * PAGE
    }

    pub fn contains(&self, page: u64) -> bool {
        self.entries.binary_search_by_key(&page, |entry| entry.page).is_ok()
    }

    /// The indices of the entries in `range`.
    #[inline]
    pub fn span(&self, range: &Range<u64>) -> Range<usize> {
        let start = self.entries.partition_point(|entry| entry.page < range.start);
        start..start + self.entries[start..].partition_point(|entry| entry.page < range.end)
    }

    pub fn bytes_in(&self, range: &Range<u64>) -> u64 {
        self.span(range).len() as u64 * PAGE
    }

    #[inline]
    pub fn is_fresh(&self, index: usize) -> bool {
        self.clock.wrapping_sub(self.entries[index].changed_at) < FRESH_FOR
    }

    #[inline]
    pub fn note_change(&mut self, index: usize, line: u8) {
        let entry = &mut self.entries[index];
        (entry.changed_at, entry.changed_line) = (self.clock, line);
    }

    /// Hears that a commit has changed what the snapshot has for a page.
    pub fn note_saved(&mut self, page: u64) {
        let span = self.span(&(page..page + PAGE));
        self.entries[span].iter_mut().for_each(|entry| entry.is_saved_as_zeros = None);
    }

    /// What `snapshot`, which must be the same each time, has for a page. `None` stands for zeros.
    #[inline]
    pub fn saved_data<'a>(&mut self, index: usize, snapshot: &'a Snapshot) -> Option<&'a [u8]> {
        let Entry { page, is_saved_as_zeros, .. } = &mut self.entries[index];
        let is_zeros = *is_saved_as_zeros.get_or_insert_with(|| snapshot.page(*page) == ZEROS);
        (!is_zeros).then(|| snapshot.page(*page))
    }

    /// Adds the pages of `runs`. Returns `false` if it had them all.
    pub fn add(&mut self, runs: impl IntoIterator<Item = Range<u64>>) -> bool {
        let partly_known = runs.into_iter().filter(|run| self.bytes_in(run) < run.end - run.start);
        let pages = partly_known.flat_map(|run| run.step_by(PAGE as usize));
        let new = Vec::from_iter(pages.filter(|&page| !self.contains(page)));
        if new.is_empty() {
            return false;
        }
        let changed_at = self.clock;
        let entry = |&page| Entry { page, changed_at, changed_line: 0, is_saved_as_zeros: None };
        self.entries.extend(new.iter().map(entry));
        self.entries.sort_by_key(|entry| entry.page);
        self.entries.dedup_by_key(|entry| entry.page);

        let (when, to_regret) = &mut self.given_up;
        if *to_regret > 0 && self.clock.wrapping_sub(*when) <= REGRET_WITHIN {
            *to_regret = to_regret.saturating_sub(new.len());
            if *to_regret == 0 {
                self.patience = MOST_PATIENCE.min(2 * self.patience);
            }
        }
        true
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.entries.drain(self.span(range));
        self.trim();
    }

    /// Removes the pages that `is_taken` picks, and returns their runs.
    pub fn take(&mut self, mut is_taken: impl FnMut(&Entry) -> bool) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        for Entry { page, .. } in self.entries.extract_if(.., |entry| is_taken(entry)) {
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += PAGE,
                _ => runs.push(page..page + PAGE),
            }
        }
        self.trim();
        runs
    }

    fn trim(&mut self) {
        self.entries.shrink_to(2 * self.entries.len().max(WORTH_GIVING_UP));
    }

    /// Counts a rollback. Returns `true` if it is time to call [`take_stale`](Self::take_stale).
    #[inline]
    pub fn tick(&mut self) -> bool {
        self.clock = self.clock.wrapping_add(1);
        let is_large = self.entries.len() >= WORTH_GIVING_UP;
        self.clock.is_multiple_of(if is_large { LEAST_PATIENCE } else { MOST_PATIENCE })
    }

    /// Removes the pages that have stayed unchanged for long, and returns their runs.
    #[cold]
    pub fn take_stale(&mut self) -> Vec<Range<u64>> {
        let (clock, patience) = (self.clock, self.patience);
        let is_stale = |entry: &Entry| clock.wrapping_sub(entry.changed_at) >= FRESH_FOR + patience;
        let count = self.entries.iter().filter(|entry| is_stale(entry)).count();
        if clock.is_multiple_of(MOST_PATIENCE) {
            self.patience = LEAST_PATIENCE.max(patience - patience / 4);
        } else if count < WORTH_GIVING_UP {
            return Vec::new();
        }
        if count >= WORTH_GIVING_UP {
            self.given_up = (clock, count / 2);
        }
        self.take(is_stale)
    }
}
