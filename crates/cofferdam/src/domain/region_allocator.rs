//! A Region's allocator, as functions that a guest can call.

use std::ffi::c_void;

use super::Domain;
use crate::{Error, ErrorKind, Function, Ptr, Region, Result};

/// `realloc` copies this many bytes at a time, which bounds the host's buffer.
const PIECE_BYTES: usize = 64 << 10;

type Block = Ptr<c_void>;

/// C's allocation functions for one [`Region`], from [`Domain::region_allocator`].
///
/// They are [callbacks](Domain::callback), so they go stale at a rollback unless a checkpoint holds
/// them. A full Region gives null. A pointer that is not a block's ends the call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RegionAllocator {
    /// `void *malloc(size_t size)`
    pub malloc: Function<fn(usize) -> Block>,
    /// `void *realloc(void *block, size_t size)`
    pub realloc: Function<fn(Block, usize) -> Block>,
    /// `void free(void *block)`
    pub free: Function<fn(Block)>,
}

impl Domain {
    /// Makes functions with which the guest takes [blocks](Region::alloc) of a Region, so that what
    /// it builds there outlives its rollback. They work while the domain may write the Region.
    pub fn region_allocator(&mut self, region: &Region) -> Result<RegionAllocator> {
        self.check_writer(region)?;
        let [for_malloc, for_realloc, for_free] = [(); 3].map(|()| region.clone());
        Ok(RegionAllocator {
            malloc: self.callback::<fn(usize) -> Block>(move |guest, (size,)| {
                Ok(guest.reallocate(&for_malloc, Ptr::null(), size)?)
            })?,
            realloc: self.callback::<fn(Block, usize) -> Block>(move |guest, (old, size)| {
                Ok(guest.reallocate(&for_realloc, old, size)?)
            })?,
            free: self.callback::<fn(Block)>(move |guest, (block,)| {
                guest.check_writer(&for_free)?;
                Ok(for_free.free(block)?)
            })?,
        })
    }

    fn reallocate(&mut self, region: &Region, old: Block, size: usize) -> Result<Block> {
        self.check_writer(region)?;
        let kept = if old.is_null() { 0 } else { region.block(old)?.len() };
        if !old.is_null() && size <= kept {
            return Ok(old);
        }
        let Some(new) = region.take_block(size) else { return Ok(Ptr::null()) };
        let copied = (0..kept).step_by(PIECE_BYTES).try_for_each(|done| {
            let piece = self.copy_out(old.cast::<u8>().add(done), PIECE_BYTES.min(kept - done))?;
            self.write_slice(new.add(done), &piece)
        });
        match copied.and_then(|()| region.free(old)) {
            Ok(()) => Ok(new.cast()),
            Err(error) => region.free(new).and(Err(error)),
        }
    }

    fn check_writer(&mut self, region: &Region) -> Result<()> {
        let message = "only a domain that may write a Region can allocate there: grant it \
                       `Access::ReadWrite`";
        let claim = self.grants.claim(region);
        claim.map(drop).ok_or_else(|| Error::new(ErrorKind::InvalidInput, message))
    }
}
