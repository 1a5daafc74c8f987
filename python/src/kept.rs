//! The buffers that a guest may have kept the address of.
//!
//! Each buffer that a guest has been given is kept in step around every later call. That would make
//! calls ever slower. So once the work has cost as much as a [`search`] of the guest's memory, one
//! is made, and the buffers that nothing there points to are left alone until they are passed
//! again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::block::{Block, Role};
use crate::error::Result;
use crate::library::State;
use crate::search::Target;
use crate::session::Session;
use crate::transfer::{InUse, Work};
use crate::{lock, search, sync};

/// Costs are counted in bytes compared. This is the fixed cost of syncing one block.
const OVERHEAD: u64 = 1 << 10;

/// No search is cheaper than this, so until then its price is not worked out.
const CHEAPEST_SEARCH: u64 = 256 << 10;

/// Around callbacks, an argument up to this size is always kept in step, and larger ones are until
/// that has taken this many bytes in one call.
const ALWAYS_IN_STEP: u64 = 4 << 10;
const CALLBACK_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub struct Entry {
    pub block: Arc<Block>,
    /// Keeps a slice registered after its object has died.
    _keeper: Arc<()>,
    /// The number of the last outermost call that the block was passed to.
    pub passed_in: u64,
}

#[derive(Clone, Default)]
pub struct Kept {
    pub entries: Vec<Entry>,
    /// The cost, since the last search, of blocks that calls did not ask for.
    debt: u64,
    /// The estimated cost of a search. One is due when the debt passes this.
    price: u64,
}

impl Session<'_, '_> {
    /// Notes that the guest has the address of `block`, which has a copy.
    #[cold]
    pub fn keep(&mut self, block: &Arc<Block>) {
        let (is_nested, state) = (self.guard.is_nested(), self.state());
        let (copies, passed_in) = (&mut state.copies, if is_nested { 0 } else { state.calls });
        state.holders_are_stale = true;
        let Some(copy) = copies.get(block.id).filter(|copy| !copy.is_kept) else { return };
        copy.is_kept = true;
        if let Some(parent) = &block.parent {
            // A slice that is made again for each call takes the place of the last.
            let is_covered = |Entry { block: other, .. }: &mut Entry| {
                other.parent.as_ref().is_some_and(|it| it.id == parent.id)
                    && (block.start <= other.start && other.end() <= block.end())
                    && block.is_writable >= other.is_writable
            };
            let recent = copies.kept.entries.len().saturating_sub(64)..;
            let covered: Vec<_> = copies.kept.entries.extract_if(recent, is_covered).collect();
            covered.iter().for_each(|entry| self.unkeep(entry));
            // Only a search lets a slice's copy be freed, so the next search is brought forward.
            self.state().copies.kept.debt += 2 * block.len as u64;
        }
        let (block, _keeper) = (block.clone(), block.keepers.clone());
        let entry = Entry { block, _keeper, passed_in };
        self.state().copies.kept.entries.push(entry);
    }

    fn unkeep(&mut self, entry: &Entry) {
        self.state().holders_are_stale = true;
        if let Some(copy) = self.state().copies.get(entry.block.id) {
            (copy.is_kept, copy.is_in_step) = (false, false);
        }
    }

    /// Keeps `block` in step for as long as it lives, whatever a search finds.
    pub fn share(&mut self, block: &Arc<Block>) {
        let shared = &mut self.state().shared;
        if matches!(block.role, Role::Data) && shared.iter().all(|other| other.id != block.id) {
            shared.push(block.clone());
        }
    }

    /// Has the shared and the kept blocks join those that a call's arguments lead to.
    #[inline(always)]
    pub fn place_kept(&mut self) -> Result<()> {
        let state = self.state();
        if state.copies.kept.entries.is_empty() && state.shared.is_empty() {
            return Ok(());
        }
        self.place_all_kept()
    }

    fn place_all_kept(&mut self) -> Result<()> {
        if self.guard.is_nested() {
            return self.place_within_call();
        }
        let mut index = 0;
        while index < self.state().copies.kept.entries.len() {
            let (reached, state) = (self.reached, self.state());
            let block = &state.copies.kept.entries[index].block;
            let is_passed = match block.role {
                Role::Constant => reached.iter().take(8).any(|it| Arc::ptr_eq(&it.block, block)),
                _ => state.copies.is_in_use(block.id),
            };
            if is_passed {
                state.copies.kept.entries[index].passed_in = state.calls;
            }
            index += usize::from(is_passed || self.place_entry(index)?);
        }
        self.place_shared()
    }

    /// Places the kept blocks for a callback, or for a call that a callback makes. The large
    /// arguments of a call with many callbacks fall behind, or sorting an array would take
    /// quadratic time.
    pub fn place_within_call(&mut self) -> Result<()> {
        let mut index = 0;
        while let Some(entry) = self.state().copies.kept.entries.get(index).cloned() {
            let (state, len) = (self.state(), entry.block.len as u64);
            let is_passed = entry.passed_in == state.calls;
            let is_data = matches!(entry.block.role, Role::Data);
            let is_rationed = is_passed && is_data && len > ALWAYS_IN_STEP;
            state.callback_bytes += if is_rationed { len } else { 0 };
            let is_in_step = !is_rationed || state.callback_bytes <= CALLBACK_BYTES;
            if let Some(copy) = state.copies.get(entry.block.id) {
                copy.is_in_step = is_in_step;
            }
            if is_passed && is_in_step && is_data && entry.block.upgrade(self.py).is_some() {
                self.place(&entry.block, InUse::BringInStep)?;
            }
            index += usize::from(is_passed || self.place_entry(index)?);
        }
        self.place_shared()
    }

    /// Places a block that the call has not asked for. Removes it instead, if it has died.
    fn place_entry(&mut self, index: usize) -> Result<bool> {
        let (py, has_run, is_nested) = (self.py, self.has_run, self.guard.is_nested());
        let (domain, State { copies, .. }) = self.guard.parts();
        let block = copies.kept.entries[index].block.clone();
        let (is_constant, fields) = (matches!(block.role, Role::Constant), block.fields().len());
        let copy = copies.get(block.id).map(|copy| &*copy);
        let cost = copy.map_or(0, |it| block.len as u64 - (it.sealed.end - it.sealed.start));
        // Most have not changed, and around an outermost call only one side can have.
        let baseline =
            copy.and_then(|it| it.baseline.as_ref()).filter(|_| fields == 0 && !is_nested);
        let mut is_unchanged = is_constant;
        if let (true, Some(copy), Some(baseline)) = (has_run, copy, baseline) {
            is_unchanged = sync::holds(domain, copy.address, baseline)?;
        }
        if has_run && !is_nested && is_unchanged {
            return Ok(true);
        }
        let Some(live) =
            (copy.is_some() && !block.is_dead(py)).then(|| block.upgrade(py)).flatten()
        else {
            let entry = copies.kept.entries.swap_remove(index);
            self.unkeep(&entry);
            return Ok(false);
        };
        is_unchanged |=
            !has_run && baseline.is_some_and(|baseline| **baseline == live.memory.bytes());
        copies.kept.debt += OVERHEAD * (1 + fields as u64) + cost;
        if !is_unchanged {
            self.place(&block, InUse::BringInStep)?;
        }
        Ok(true)
    }

    #[inline]
    fn place_shared(&mut self) -> Result<()> {
        let py = self.py;
        if !self.state().shared.is_empty() {
            self.state().shared.retain(|block| block.upgrade(py).is_some());
            for block in self.state().shared.clone() {
                self.place(&block, InUse::BringInStep)?;
            }
        }
        Ok(())
    }

    /// Searches the guest, if that is due. It runs when the guest has returned, or has just called
    /// back.
    #[inline]
    pub fn review_kept(&mut self) -> Result<()> {
        let kept = &self.state().copies.kept;
        if kept.debt > kept.price.max(CHEAPEST_SEARCH) {
            self.search_if_due()?;
        }
        Ok(())
    }

    #[cold]
    fn search_if_due(&mut self) -> Result<()> {
        let is_nested = self.guard.is_nested();
        let (domain, state) = self.guard.parts();
        let ranges = search::ranges(domain, &state.copies);
        state.copies.kept.price = search::price(&ranges, &state.copies);
        if state.copies.kept.debt < state.copies.kept.price {
            return Ok(());
        }
        let mut entries = std::mem::take(&mut state.copies.kept).entries;
        let targets = entries.iter().map(|it| state.copies.get(it.block.id).map(Target::of));
        let targets = targets.collect();
        let mut found = search::pointed_to(domain, &state.copies, &ranges, targets).into_iter();
        let is_unneeded = |entry: &mut Entry| {
            // Within a call, arguments and constants still have to be attended to at its end.
            let is_awaited = entry.passed_in == state.calls || !entry.block.is_writable;
            !(found.next() == Some(true) || (is_nested && is_awaited))
        };
        let unneeded: Vec<_> = entries.extract_if(.., is_unneeded).collect();
        state.copies.kept.entries = entries;
        unneeded.iter().for_each(|entry| self.unkeep(entry));
        // The guest may have written to them before it let go.
        if is_nested {
            let (py, state) = (self.py, self.state());
            let base = state.working.len();
            for live in unneeded.iter().filter_map(|entry| entry.block.upgrade(py)) {
                if let Some(copy) = state.copies.get(live.block.id) {
                    let is_repeat = std::mem::replace(&mut copy.is_in_use, true);
                    state.working.push(Work { live, is_repeat });
                }
            }
            self.write_back(base)?;
        }
        Ok(())
    }

    /// Tells the next call which kept blocks hold pointers, which it must follow before it locks
    /// the domain.
    #[cold]
    pub fn publish_holders(&mut self) {
        let (library, state) = (self.library, self.state());
        let blocks = state.copies.kept.entries.iter().map(|entry| &entry.block);
        let holders: Vec<_> = blocks.filter(|block| block.has_pointers()).cloned().collect();
        library.has_holders.store(!holders.is_empty(), Relaxed);
        *lock(&library.holders) = holders;
        state.holders_are_stale = false;
    }
}
