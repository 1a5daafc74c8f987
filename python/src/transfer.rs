//! Copying blocks into a guest before a call, and back after it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::{Access, Ptr};
use rustc_hash::FxHashMap;

use crate::block::{Block, LiveBlock, Role};
use crate::error::{Result, bad_pointer, unsupported};
use crate::layout::{Kind, PointerField, set_word, word_at};
use crate::library::{Grant, State};
use crate::session::Session;
use crate::{callback, lock, sync, sys, text};

/// A block that a call in progress uses.
pub struct Work {
    pub live: LiveBlock,
    /// True if the block is listed earlier too, perhaps by a call around this one.
    pub is_repeat: bool,
}

/// What a block held before the guest's writes were shown to a callback.
pub struct Original {
    block: Arc<Block>,
    bytes: Arc<Vec<u8>>,
    is_changed: bool,
}

/// What to do with a block that a call in progress uses already.
#[derive(Clone, Copy, PartialEq)]
pub enum InUse {
    Leave,
    BringInStep,
}

impl Session<'_, '_> {
    /// The guest's address for `block`. Its bytes follow with [`send_pending`](Self::send_pending).
    #[inline]
    pub fn place(&mut self, block: &Arc<Block>, if_in_use: InUse) -> Result<u64> {
        let copy = self.state().copies.get(block.id);
        match (&block.role, copy.map(|copy| (copy.address, copy.is_in_use, copy.is_kept))) {
            (Role::Data, Some((address, true, _))) if if_in_use == InUse::Leave => Ok(address),
            (Role::Data, _) => self.enlist(block),
            (Role::Constant, Some((address, _, false))) => {
                self.keep(block);
                Ok(address)
            }
            (_, Some((address, ..))) => Ok(address),
            (_, None) => self.place_anew(block),
        }
    }

    fn live(&self, block: &Arc<Block>) -> Result<LiveBlock> {
        block
            .upgrade(self.py)
            .ok_or_else(|| bad_pointer("a buffer was resized while it was in use"))
    }

    fn allocate(&mut self, block: &Arc<Block>) -> Result<u64> {
        block.add_holder(&self.library.this);
        let (domain, state) = self.guard.parts();
        state.copies.allocate(domain, block)
    }

    fn enlist(&mut self, block: &Arc<Block>) -> Result<u64> {
        let live = self.live(block)?;
        if self.state().copies.get(block.id).is_none() {
            self.allocate(block)?;
        }
        let state = self.state();
        let copy = state.copies.get(block.id).expect("it has been allocated");
        let is_repeat = std::mem::replace(&mut copy.is_in_use, true);
        state.working.push(Work { live, is_repeat });
        let address = copy.address;
        if !copy.is_kept {
            // Meanwhile, an overlapping slice may have changed the guest's bytes.
            if !is_repeat && block.root().has_slices.load(Relaxed) && !block.has_pointers() {
                copy.baseline = None;
            }
            self.keep(block);
        }
        Ok(address)
    }

    fn place_anew(&mut self, block: &Arc<Block>) -> Result<u64> {
        match &block.role {
            Role::Alias(handle) => self.address_of(*handle),
            Role::Region(region) => {
                let known = self.state().grants.iter().find(|grant| grant.block.id == block.id);
                match known {
                    Some(grant) => Ok(grant.address),
                    None => self.grant(block, region),
                }
            }
            Role::Callback(signature) => {
                let library = self.library;
                let address = callback::register(self.domain(), library, block, signature)?;
                block.add_holder(&library.this);
                self.state().copies.insert(block, address);
                Ok(address)
            }
            Role::Constant | Role::Object | Role::Data => {
                let (live, address) = (self.live(block)?, self.allocate(block)?);
                self.domain().write_slice(Ptr::at(address), live.memory.bytes())?;
                if matches!(block.role, Role::Constant) {
                    self.keep(block);
                }
                Ok(address)
            }
        }
    }

    /// Fails if two slices of a huge buffer lie in different arenas, and so at the wrong distance.
    pub fn check_distances(&mut self) -> Result<()> {
        let mut shifts = FxHashMap::default();
        for LiveBlock { block, .. } in self.reached {
            if block.root().has_slices.load(Relaxed)
                && let Some(copy) = self.state().copies.get(block.id)
                && let shift = copy.address.wrapping_sub(block.start)
                && *shifts.entry(block.root().id).or_insert(shift) != shift
            {
                return Err(unsupported(
                    "two slices of one buffer cannot keep their distance, since the library has no \
                     room for what lies between them: pass a copy of one, or use a cofferdam.Region",
                ));
            }
        }
        Ok(())
    }

    /// Grants a Region with the rights that the host has chosen, or else all.
    pub fn grant(&mut self, block: &Arc<Block>, region: &cofferdam::Region) -> Result<u64> {
        let access = lock(&self.library.rights).get(&block.id).copied();
        self.domain().grant(region, access.unwrap_or(Access::ReadWrite))?;
        let address = self.domain().address(region.ptr())?;
        block.add_holder(&self.library.this);
        block.written_from.store(self.lasting_handle(address), Relaxed);
        let grants = &mut self.state().grants;
        grants.retain(|grant| grant.block.id != block.id);
        grants.push(Grant { block: block.clone(), address });
        Ok(address)
    }

    /// Brings views and blocks in step, as a callback starts or ends.
    pub fn sync_for_callback(&mut self) -> Result<()> {
        self.send_pending()?;
        self.send_views(0, usize::MAX)?;
        let base = self.state().working.len();
        self.place_within_call()?;
        self.send_pending()?;
        let State { working, copies, originals, .. } = self.state();
        for block in working[base..].iter().map(|work| &work.live.block) {
            // An old pointer might by then lead to an object that has died.
            if !originals.contains_key(&block.id)
                && !block.has_pointers()
                && let Some(bytes) = copies.get(block.id).and_then(|copy| copy.baseline.clone())
            {
                originals
                    .insert(block.id, Original { block: block.clone(), bytes, is_changed: false });
            }
        }
        self.write_back(base)?;
        self.fetch_views(0, usize::MAX);
        Ok(())
    }

    /// Takes back what a call that has failed wrote to the host's blocks for its callbacks.
    #[cold]
    pub fn restore_originals(&mut self) {
        let (py, state) = (self.py, self.state());
        for (_, Original { block, bytes, is_changed }) in state.originals.drain() {
            if let Some(mut live) =
                block.upgrade(py).filter(|_| is_changed && !block.has_pointers())
            {
                live.memory.bytes_mut().copy_from_slice(&bytes);
            }
        }
    }

    /// Sends the blocks that have been placed, and those that they point to.
    #[inline(always)]
    pub fn send_pending(&mut self) -> Result<()> {
        loop {
            let state = self.state();
            let index = state.sent;
            if index == state.working.len() {
                return Ok(());
            }
            state.sent += 1;
            self.send(index)?;
        }
    }

    fn send(&mut self, index: usize) -> Result<()> {
        let block = self.state().working[index].live.block.clone();
        if self.has_run && block.root().has_slices.load(Relaxed) {
            self.fetch_overlapping(&block)?;
        }
        let (fields, mut translated) = (block.fields(), None);
        if !fields.is_empty() {
            let mut bytes = self.state().working[index].live.memory.bytes().to_vec();
            let baseline = self.state().copies.get(block.id).and_then(|copy| copy.baseline.clone());
            for &PointerField { offset, kind } in fields.iter() {
                let (word, last) = (word_at(&bytes, offset), baseline.as_ref());
                // Where one block ends and another starts, only the field's last value tells which
                // is meant.
                let word = match last.map(|baseline| word_at(baseline, offset)) {
                    Some(last) if self.in_copy(last) == Some(word) => self.reach(last)?,
                    _ => self.field_to_guest(word, kind)?,
                };
                set_word(&mut bytes, offset, word);
            }
            translated = Some(bytes);
        }
        let (domain, state) = self.guard.parts();
        // A constant's copy has the bytes of its slices already, and may be sealed.
        let constant = block.parent.as_ref().filter(|it| matches!(it.role, Role::Constant));
        let whole =
            constant.and_then(|parent| Some((state.copies.get(parent.id)?.address, parent)));
        let place = whole.map(|(address, parent)| address + (block.start - parent.start));
        let Some(copy) = state.copies.get(block.id) else { return Ok(()) };
        let bytes = translated.as_deref().unwrap_or(state.working[index].live.memory.bytes());
        if let Some(baseline) = &mut copy.baseline {
            let baseline = Arc::<Vec<u8>>::make_mut(baseline);
            return sync::send(domain, copy.address, bytes, baseline).map(drop);
        }
        if place != Some(copy.address) {
            domain.write_slice(Ptr::at(copy.address), bytes)?;
        }
        copy.baseline = Some(Arc::new(bytes.to_vec()));
        Ok(())
    }

    /// Fetches what the guest has written through other slices, which sending `block` whole would
    /// undo.
    #[cold]
    fn fetch_overlapping(&mut self, block: &Block) -> Result<()> {
        if self.state().copies.get(block.id).is_some_and(|copy| copy.baseline.is_none()) {
            for index in 0..self.state().working.len() {
                let other = &self.state().working[index].live.block;
                if other.start < block.end() && block.start < other.end() {
                    self.fetch(index)?;
                }
            }
        }
        Ok(())
    }

    /// Writes back the blocks from `base` on, and any that the guest has pointed them to.
    #[inline(always)]
    pub fn write_back(&mut self, base: usize) -> Result<()> {
        if self.state().working.len() > base { self.fetch_all(base) } else { Ok(()) }
    }

    fn fetch_all(&mut self, base: usize) -> Result<()> {
        let mut index = base;
        while index < self.state().working.len() {
            self.send_pending()?;
            self.fetch(index)?;
            index += 1;
        }
        for index in base..index {
            if !self.state().working[index].live.block.is_writable && !self.guard.is_nested() {
                self.check_read_only(index)?;
            }
        }
        self.drop_work(base);
        Ok(())
    }

    #[inline(always)]
    pub fn drop_work(&mut self, base: usize) {
        if self.state().working.len() > base {
            self.drop_some_work(base);
        }
    }

    fn drop_some_work(&mut self, base: usize) {
        while self.state().working.len() > base {
            let state = self.state();
            let Some(work) = state.working.pop() else { break };
            state.sent = state.sent.min(state.working.len());
            if let Some(copy) = state.copies.get(work.live.block.id) {
                copy.is_in_use &= work.is_repeat;
                copy.is_in_step &= work.is_repeat;
            }
            // The last reference would run the object's `__del__`.
            if sys::references(work.live.memory.owner().bind(self.py)) <= 2 {
                self.afterwards().work.push(work);
            }
        }
    }

    fn fetch(&mut self, index: usize) -> Result<()> {
        let (domain, state) = self.guard.parts();
        let LiveBlock { block, memory } = &mut state.working[index].live;
        let Some(copy) = state.copies.get(block.id).filter(|_| block.is_writable) else {
            return Ok(());
        };
        let (address, fields, block) = (copy.address, block.fields(), block.clone());
        let Some(baseline) = &mut copy.baseline else { return Ok(()) };
        let outcome = if fields.is_empty() {
            sync::fetch(domain, address, memory.bytes_mut(), Arc::<Vec<u8>>::make_mut(baseline))
        } else {
            let baseline = baseline.clone();
            self.fetch_with_pointers(index, address, &fields, baseline)
        };
        if !matches!(outcome, Ok(false)) {
            block.written_from.store(self.handle_of(address), Relaxed);
            if let Some(parent) = &block.parent {
                let start = address.wrapping_sub(block.start - parent.start);
                parent.written_from.store(self.handle_of(start), Relaxed);
            }
            if let Some(original) = self.state().originals.get_mut(&block.id) {
                original.is_changed = true;
            }
        }
        outcome.map(drop)
    }

    fn fetch_with_pointers(
        &mut self,
        index: usize,
        address: u64,
        fields: &[PointerField],
        baseline: Arc<Vec<u8>>,
    ) -> Result<bool> {
        let fresh = self.domain().copy_out(Ptr::<u8>::at(address), baseline.len())?;
        let py = self.py;
        let holder = self.state().working[index].live.memory.owner().clone_ref(py);
        let mut pointers = Vec::new();
        for &field in fields {
            let word = word_at(&fresh, field.offset);
            let held = word_at(self.state().working[index].live.memory.bytes(), field.offset);
            if word != word_at(&baseline, field.offset)
                || self.text_has_changed(field.kind, word, held)
            {
                pointers.push((field.offset, self.field_to_host(word, field, &holder)?));
            }
        }
        let has_changed = fresh != *baseline;
        let state = self.state();
        let LiveBlock { block, memory } = &mut state.working[index].live;
        let Some(copy) = state.copies.get(block.id) else { return Ok(false) };
        copy.baseline = None;
        let mut baseline = Arc::unwrap_or_clone(baseline);
        // With the guest's pointers already in the baseline, the merge carries none of them over.
        fields
            .iter()
            .for_each(|field| set_word(&mut baseline, field.offset, word_at(&fresh, field.offset)));
        sync::merge_changes(&fresh, &baseline, memory.bytes_mut());
        pointers.into_iter().for_each(|(offset, word)| set_word(memory.bytes_mut(), offset, word));
        copy.baseline = Some(Arc::new(fresh));
        Ok(has_changed)
    }

    /// True if the host must get a new copy of a string, though the guest's pointer is as it was.
    fn text_has_changed(&mut self, kind: Kind, address: u64, held: u64) -> bool {
        let Kind::Text(width) = kind else { return false };
        if let Some(handle) = text::original(held) {
            return self.state().address_of(handle) == Some(address)
                && self.read_text(address, width).is_ok_and(|text| !text::is_copy(held, &text));
        }
        // The guest may have overwritten the NUL at the end of the host's own buffer.
        let capacity = match self.state().copies.at(address) {
            Some((block, offset)) if block.is_writable && block.start + offset as u64 == held => {
                block.len - offset
            }
            _ => return false,
        };
        !self.read_text(address, width).is_ok_and(|text| text.len() + width <= capacity)
    }
}
