//! Where copies lie in a guest. A buffer has one *arena*, and each slice of it has its own place
//! there, so slices keep their distance and overlap.

use std::ops::Range;

use cofferdam::embed::DomainExt;
use cofferdam::{Access, Domain, Ptr};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::block::Block;
use crate::error::Result;

/// A copy is aligned as its original is, up to this.
const ALIGNMENT: usize = 64;

/// Allocations of up to 4 KiB are rounded up to a power of two, and some are kept for reuse.
const SPARE_CLASSES: usize = 13;
const MAX_SPARES: usize = 16;

/// A larger buffer's arena is address space, which gets memory in pieces of this size as its slices
/// need them. So a slice costs what it holds, and not what its buffer does.
const PIECE: u64 = 64 << 10;

/// How much of a guest's 4 GiB one such arena may take, and all of them.
const MAX_SPARSE: u64 = 1 << 30;
const MAX_ALL_SPARSE: u64 = 2 << 30;

/// Past those limits, an arena reaches this far to each side of its first slice.
const MARGIN: u64 = 32 << 20;

#[derive(Clone)]
struct Arena {
    /// The host's addresses that the arena stands for.
    host: Range<u64>,
    /// The guest's address for the first of those.
    address: u64,
    allocation: u64,
    copies: usize,
    /// For a sparse arena, how many copies use each piece.
    pieces: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct Arenas {
    by_root: FxHashMap<u64, SmallVec<[Arena; 1]>>,
    spares: [Vec<u64>; SPARE_CLASSES],
    sparse_bytes: u64,
}

fn spare_class(len: usize) -> usize {
    (len + ALIGNMENT).next_power_of_two().ilog2() as usize
}

impl Arena {
    fn holds(&self, block: &Block) -> bool {
        self.host.start <= block.start && block.end() <= self.host.end
    }

    fn address_of(&self, block: &Block) -> u64 {
        self.address.wrapping_add(block.start - self.host.start)
    }

    fn pieces_of(&self, block: &Block) -> Range<usize> {
        let offset = self.address_of(block).wrapping_sub(self.allocation);
        let end = (offset + block.len as u64).div_ceil(PIECE) as usize;
        (offset / PIECE) as usize..end.min(self.pieces.len())
    }

    /// Sets the rights to those of these pieces that no copy uses.
    fn protect_unused(&self, domain: &mut Domain, pieces: Range<usize>, to: Access) -> Result<()> {
        let mut start = self.allocation + pieces.start as u64 * PIECE;
        for run in self.pieces[pieces].chunk_by(|a, b| (*a == 0) == (*b == 0)) {
            let end = start + run.len() as u64 * PIECE;
            if run[0] == 0 {
                domain.protect_pages(start..end, to)?;
            }
            start = end;
        }
        Ok(())
    }

    fn sparse_bytes(&self) -> u64 {
        self.pieces.len() as u64 * PIECE
    }
}

impl Arenas {
    /// Allocates a copy of `block`, and returns its address.
    pub fn allocate(&mut self, domain: &mut Domain, block: &Block) -> Result<u64> {
        let root = block.root().id;
        if !self.by_root.get(&root).is_some_and(|arenas| arenas.iter().any(|it| it.holds(block))) {
            let arena = self.build(domain, block)?;
            self.by_root.entry(root).or_default().push(arena);
        }
        // The newest arena is the likeliest to hold the block's neighbours too.
        let arenas = self.by_root.entry(root).or_default();
        let arena = arenas.iter_mut().rfind(|arena| arena.holds(block)).expect("it has been built");
        let (address, mut opened) = (arena.address_of(block), Ok(()));
        arena.copies += 1;
        if !arena.pieces.is_empty() {
            let pieces = arena.pieces_of(block);
            opened = arena.protect_unused(domain, pieces.clone(), Access::ReadWrite);
            arena.pieces[pieces].iter_mut().for_each(|count| *count += 1);
        }
        if opened.is_err() {
            self.free(domain, block, address)?;
        }
        opened.and(Ok(address))
    }

    fn build(&mut self, domain: &mut Domain, block: &Block) -> Result<Arena> {
        let root = block.root();
        if root.len == block.len || root.len as u64 <= PIECE {
            return self.build_on_heap(domain, root);
        }
        let near = block.start.saturating_sub(MARGIN).max(root.start)
            ..(block.end() + MARGIN).min(root.end());
        for host in [root.start..root.end(), near] {
            let padding = host.start % ALIGNMENT as u64;
            let bytes = (padding + host.end - host.start + 1).next_multiple_of(PIECE);
            if bytes <= MAX_SPARSE
                && self.sparse_bytes + bytes <= MAX_ALL_SPARSE
                && let Ok(allocation) = domain.reserve_pages(bytes)
            {
                self.sparse_bytes += bytes;
                let (address, pieces) = (allocation + padding, vec![0; (bytes / PIECE) as usize]);
                return Ok(Arena { host, address, allocation, copies: 0, pieces });
            }
        }
        self.build_on_heap(domain, block)
    }

    fn build_on_heap(&mut self, domain: &mut Domain, block: &Block) -> Result<Arena> {
        let class = spare_class(block.len);
        let allocation = match self.spares.get_mut(class).map(Vec::pop) {
            Some(Some(spare)) => spare,
            Some(None) => domain.alloc::<u8>(1 << class)?.address(),
            None => domain.alloc::<u8>(block.len + ALIGNMENT)?.address(),
        };
        let padding = block.start.wrapping_sub(allocation) % ALIGNMENT as u64;
        let (host, address) = (block.start..block.end(), allocation.wrapping_add(padding));
        Ok(Arena { host, address, allocation, copies: 0, pieces: Vec::new() })
    }

    /// Frees the copy of `block` at `address`, and its arena if that has no other copy.
    pub fn free(&mut self, domain: &mut Domain, block: &Block, address: u64) -> Result<()> {
        let root = block.root().id;
        let Some(arenas) = self.by_root.get_mut(&root) else { return Ok(()) };
        let is_it = |arena: &Arena| arena.holds(block) && arena.address_of(block) == address;
        let Some(index) = arenas.iter().position(is_it) else { return Ok(()) };
        let arena = &mut arenas[index];
        arena.copies -= 1;
        if arena.copies > 0 {
            if arena.pieces.is_empty() {
                return Ok(());
            }
            let pieces = arena.pieces_of(block);
            arena.pieces[pieces.clone()].iter_mut().for_each(|count| *count -= 1);
            return arena.protect_unused(domain, pieces, Access::None);
        }
        let arena = arenas.remove(index);
        if arenas.is_empty() {
            self.by_root.remove(&root);
        }
        if !arena.pieces.is_empty() {
            self.sparse_bytes -= arena.sparse_bytes();
            return Ok(
                domain.release_pages(arena.allocation..arena.allocation + arena.sparse_bytes())?
            );
        }
        match self.spares.get_mut(spare_class((arena.host.end - arena.host.start) as usize)) {
            Some(spares) if spares.len() < MAX_SPARES => spares.push(arena.allocation),
            _ => domain.free(Ptr::<u8>::at(arena.allocation))?,
        }
        Ok(())
    }
}
