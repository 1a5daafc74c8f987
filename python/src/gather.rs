//! Finding the blocks that some arguments lead to, while Python code can still run.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PySet;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::block::{Block, Lease, Role};
use crate::error::Result;
use crate::layout::{Kind, Slot, word_at};
use crate::{handle, imported, registry, text};

#[derive(Default)]
pub struct Gather<'py> {
    pub leases: SmallVec<[Lease; 3]>,
    /// What conversions have made, which must outlive the call.
    pub temporaries: SmallVec<[Bound<'py, PyAny>; 2]>,
    /// The blocks that pointers have led to.
    followed: FxHashSet<u64>,
    /// The containers that have been searched for owners.
    searched: Option<Bound<'py, PySet>>,
}

impl<'py> Gather<'py> {
    #[inline]
    pub fn add(&mut self, lease: Lease) -> usize {
        self.leases.push(lease);
        self.leases.len() - 1
    }

    /// Adds the block that `address` leads to, which `source` may be keeping alive.
    pub fn follow(&mut self, address: u64, kind: Kind, source: &Bound<'py, PyAny>) -> Result<()> {
        let py = source.py();
        if handle::is_sentinel(address) || handle::is(address) || text::original(address).is_some()
        {
            return Ok(());
        }
        let lease = if kind == Kind::Object {
            let object = imported!(py, "cofferdam._owners", "object_at").call1((address,))?;
            Some(Lease::of_identity(&object))
        } else {
            self.find(address, source)?
        };
        self.leases.extend(lease.filter(|lease| self.followed.insert(lease.block.id)));
        Ok(())
    }

    /// The block at `address`. If there is any doubt, what `source` keeps alive is looked at first.
    pub fn find(&mut self, address: u64, source: &Bound<'py, PyAny>) -> Result<Option<Lease>> {
        let py = source.py();
        let is_inside = |lease: &Lease| address < lease.block.end() || address == lease.block.start;
        let mut found = registry::containing(py, address);
        if !source.is_none() && !found.as_ref().is_some_and(|it| it.block.is_whole && is_inside(it))
        {
            let searched = self.searched.take().map_or_else(|| PySet::empty(py), Ok)?;
            let kept = imported!(py, "cofferdam._owners", "kept_by").call1((source, &searched))?;
            self.searched = Some(searched);
            for owner in kept.try_iter()? {
                // One that is unfit only matters if it is pointed to, and is then an unknown address.
                let _ = Lease::of(&owner?);
            }
            found = registry::containing(py, address);
        }
        Ok(found.filter(|lease| lease.block.claims(address)))
    }

    pub fn follow_all(
        &mut self,
        bytes: &[u8],
        slots: &[Slot],
        source: &Bound<'py, PyAny>,
    ) -> Result<()> {
        slots
            .iter()
            .try_for_each(|slot| self.follow(word_at(bytes, slot.offset), slot.kind, source))
    }

    /// Makes known what the host has pointed the fields of these blocks to.
    #[cold]
    pub fn discover(py: Python<'py>, holders: &[Arc<Block>]) -> Result<()> {
        let mut gather = Self::default();
        for Lease { block, memory } in holders.iter().filter_map(|block| block.lease(py)) {
            let (bytes, owner) = (memory.bytes().to_vec(), memory.owner().bind(py));
            // A field that is no longer in use may hold the address of an object that has died.
            for slot in block.slots().iter().filter(|slot| slot.kind != Kind::Object) {
                gather.follow(word_at(&bytes, slot.offset), slot.kind, owner)?;
            }
        }
        gather.finish(py)
    }

    /// Adds all that the blocks so far point to, at any depth.
    #[inline]
    pub fn finish(&mut self, py: Python<'py>) -> Result<()> {
        let mut index = 0;
        while let Some(Lease { block, memory }) = self.leases.get(index) {
            index += 1;
            let slots = matches!(block.role, Role::Data).then(|| block.slots());
            if let Some(slots) = slots.filter(|slots| !slots.is_empty()) {
                let (bytes, owner) = (memory.bytes().to_vec(), memory.owner().bind(py).clone());
                self.follow_all(&bytes, &slots, &owner)?;
            }
        }
        Ok(())
    }
}
