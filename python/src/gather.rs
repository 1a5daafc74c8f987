//! Finding the blocks that some arguments lead to, while Python code can still run.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PySet;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::block::{Block, LiveBlock, Role};
use crate::error::Result;
use crate::layout::{Kind, PointerField, word_at};
use crate::{handle, imported, registry, text};

#[derive(Default)]
pub struct Gather<'py> {
    pub blocks: SmallVec<[LiveBlock; 3]>,
    /// What conversions have made, which must outlive the call.
    pub temporaries: SmallVec<[Bound<'py, PyAny>; 2]>,
    /// The blocks that pointers have led to.
    followed: FxHashSet<u64>,
    /// The containers that have been searched for owners.
    searched: Option<Bound<'py, PySet>>,
}

impl<'py> Gather<'py> {
    #[inline]
    pub fn add(&mut self, live: LiveBlock) -> usize {
        self.blocks.push(live);
        self.blocks.len() - 1
    }

    /// Adds the block that `address` leads to, which `source` may be keeping alive.
    pub fn follow(&mut self, address: u64, kind: Kind, source: &Bound<'py, PyAny>) -> Result<()> {
        let py = source.py();
        if handle::is_sentinel(address) || handle::is(address) || text::original(address).is_some()
        {
            return Ok(());
        }
        let live = if kind == Kind::Object {
            let object = imported!(py, "cofferdam._owners", "object_at").call1((address,))?;
            Some(LiveBlock::of_identity(&object))
        } else {
            self.find(address, source)?
        };
        self.blocks.extend(live.filter(|live| self.followed.insert(live.block.id)));
        Ok(())
    }

    /// The block at `address`. If there is any doubt, what `source` keeps alive is looked at first.
    pub fn find(&mut self, address: u64, source: &Bound<'py, PyAny>) -> Result<Option<LiveBlock>> {
        let py = source.py();
        let is_inside =
            |live: &LiveBlock| address < live.block.end() || address == live.block.start;
        let mut found = registry::containing(py, address);
        if !source.is_none() && !found.as_ref().is_some_and(|it| it.block.is_whole && is_inside(it))
        {
            let searched = self.searched.take().map_or_else(|| PySet::empty(py), Ok)?;
            let kept = imported!(py, "cofferdam._owners", "kept_by").call1((source, &searched))?;
            self.searched = Some(searched);
            for owner in kept.try_iter()? {
                // An owner that cannot be copied only matters if it is pointed to, and is then an
                // unknown address.
                let _ = LiveBlock::of(&owner?);
            }
            found = registry::containing(py, address);
        }
        Ok(found.filter(|live| live.block.claims(address)))
    }

    pub fn follow_all(
        &mut self,
        bytes: &[u8],
        fields: &[PointerField],
        source: &Bound<'py, PyAny>,
    ) -> Result<()> {
        fields
            .iter()
            .try_for_each(|field| self.follow(word_at(bytes, field.offset), field.kind, source))
    }

    /// Registers the blocks that the host has pointed these blocks' fields to.
    #[cold]
    pub fn discover(py: Python<'py>, holders: &[Arc<Block>]) -> Result<()> {
        let mut gather = Self::default();
        for LiveBlock { block, memory } in holders.iter().filter_map(|block| block.upgrade(py)) {
            let (bytes, owner) = (memory.bytes().to_vec(), memory.owner().bind(py));
            // A field that is no longer in use may hold the address of an object that has died.
            for field in block.fields().iter().filter(|field| field.kind != Kind::Object) {
                gather.follow(word_at(&bytes, field.offset), field.kind, owner)?;
            }
        }
        gather.finish(py)
    }

    /// Adds all that the blocks so far point to, at any depth.
    #[inline]
    pub fn finish(&mut self, py: Python<'py>) -> Result<()> {
        let mut index = 0;
        while let Some(LiveBlock { block, memory }) = self.blocks.get(index) {
            index += 1;
            let fields = matches!(block.role, Role::Data).then(|| block.fields());
            if let Some(fields) = fields.filter(|fields| !fields.is_empty()) {
                let (bytes, owner) = (memory.bytes().to_vec(), memory.owner().bind(py).clone());
                self.follow_all(&bytes, &fields, &owner)?;
            }
        }
        Ok(())
    }
}
