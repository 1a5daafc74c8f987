//! A guest's copies of the host's blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cofferdam::embed::DomainExt;
use cofferdam::{Access, Domain, Function, Ptr};
use rustc_hash::FxHashMap;

use crate::arena::Arenas;
use crate::block::{Block, Role};
use crate::error::Result;
use crate::kept::Kept;

#[derive(Clone)]
pub struct GuestCopy {
    pub block: Arc<Block>,
    pub address: u64,
    /// The bytes at the last sync, against which each side's changes are found. `None` until the
    /// first.
    pub baseline: Option<Arc<Vec<u8>>>,
    /// True if a call in progress will write the copy back.
    pub is_in_use: bool,
    /// True if the callback in progress sees the guest's latest writes in the host's block.
    pub is_in_step: bool,
    /// True if the block is in [`Copies::kept`].
    pub is_kept: bool,
    /// True if the copy was made before the last checkpoint.
    pub is_saved: bool,
    /// For a constant, how often it has been checked, and which of its pages are read-only.
    pub checks: u32,
    pub sealed: Range<u64>,
}

#[derive(Clone, Default)]
pub struct Copies {
    by_block: FxHashMap<u64, GuestCopy>,
    /// Keyed by address and block, since the copies of one buffer's slices can overlap.
    by_address: BTreeMap<(u64, u64), Arc<Block>>,
    arenas: Arenas,
    pub kept: Kept,
}

impl Copies {
    #[inline]
    pub fn get(&mut self, block: u64) -> Option<&mut GuestCopy> {
        self.by_block.get_mut(&block)
    }

    #[inline]
    pub fn is_in_use(&self, block: u64) -> bool {
        self.by_block.get(&block).is_some_and(|copy| copy.is_in_use)
    }

    pub fn note_checkpoint(&mut self) {
        self.by_block.values_mut().for_each(|copy| copy.is_saved = true);
    }

    pub fn all(&self) -> impl Iterator<Item = &GuestCopy> {
        self.by_block.values()
    }

    /// The block whose copy holds `address` or else ends there, and how far into it that is.
    #[inline]
    pub fn at(&self, address: u64) -> Option<(&Arc<Block>, usize)> {
        let mut below = self.by_address.range(..=(address, u64::MAX)).rev().peekable();
        let root = below.peek()?.1.root().id;
        let mut ending_there = None;
        for ((start, _), block) in below.take_while(|(_, block)| block.root().id == root) {
            let offset = (address - start) as usize;
            if offset < block.len {
                return Some((block, offset));
            } else if offset == block.len {
                ending_there = ending_there.or(Some((block, offset)));
            } else if offset as u64 > block.root().end() - block.start {
                break;
            }
        }
        ending_there
    }

    /// Allocates a copy of `block` in the guest, and returns its address.
    pub fn allocate(&mut self, domain: &mut Domain, block: &Arc<Block>) -> Result<u64> {
        let address = self.arenas.allocate(domain, block)?;
        self.by_address.insert((address, block.id), block.clone());
        self.insert(block, address);
        Ok(address)
    }

    /// Records a copy that [`at`](Self::at) does not find. A callback's address is never mapped back,
    /// since the host could then call it with any signature.
    pub fn insert(&mut self, block: &Arc<Block>, address: u64) {
        let (baseline, is_in_use, is_in_step, is_kept, is_saved, checks, sealed) =
            Default::default();
        let block = block.clone();
        let copy = GuestCopy {
            block,
            address,
            baseline,
            is_in_use,
            is_in_step,
            is_kept,
            is_saved,
            checks,
            sealed,
        };
        self.by_block.insert(copy.block.id, copy);
    }

    pub fn free(&mut self, domain: &mut Domain, block: u64) -> Result<()> {
        let Some(GuestCopy { block, address, sealed, .. }) = self.by_block.remove(&block) else {
            return Ok(());
        };
        if let Role::Callback(_) = block.role {
            return Ok(domain.forget_callback(Function::<fn()>::from_ptr(Ptr::at(address)))?);
        }
        self.by_address.remove(&(address, block.id));
        if !sealed.is_empty() {
            domain.protect_pages(sealed, Access::ReadWrite)?;
        }
        self.arenas.free(domain, &block, address)
    }
}
