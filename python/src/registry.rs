//! Finding blocks by object or by address, and noticing that their objects have died.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::block::{Block, LiveBlock, Role};
use crate::sys::gil::GilCell;
use crate::sys::memory::Memory;

/// Blocks from this size up are worth looking at on every call.
const LARGE: usize = 64 << 10;

#[derive(Default)]
struct Registry {
    /// By the object's `id`, and whether the block stands for the object itself.
    by_owner: FxHashMap<(usize, bool), Arc<Block>>,
    /// By size class, start and id. Blocks can overlap, and the class bounds how far back to look.
    by_address: BTreeMap<(u32, u64, u64), Arc<Block>>,
    /// A bit for each class that has been used.
    classes: u64,
    /// The small blocks and the large, in the order in which sweeps will visit them.
    queues: [VecDeque<Arc<Block>>; 2],
}

static REGISTRY: LazyLock<GilCell<Registry>> = LazyLock::new(GilCell::default);
static HAS_LARGE: AtomicBool = AtomicBool::new(false);

fn owner_key(block: &Block) -> (usize, bool) {
    (block.identity, matches!(block.role, Role::Object))
}

/// Each class is 16 times as large as the last.
fn address_key(block: &Block) -> (u32, u64, u64) {
    ((block.len | 16).ilog2() / 4 + 1, block.start, block.id)
}

pub fn add(py: Python<'_>, block: &Arc<Block>) {
    let is_large = block.len >= LARGE || matches!(block.role, Role::Region(_));
    // Looking at two for each that is added keeps the dead from outnumbering the living.
    sweep(py, is_large, if is_large { usize::MAX } else { 2 });
    let mut registry = REGISTRY.borrow(py);
    let replaced = registry.by_owner.insert(owner_key(block), block.clone());
    registry.by_address.insert(address_key(block), block.clone());
    registry.classes |= 1 << address_key(block).0;
    registry.queues[usize::from(is_large)].push_back(block.clone());
    drop(registry);
    if is_large {
        HAS_LARGE.store(true, Relaxed);
    }
    // A slice may be in use after its object has died, and its `id` gone to another.
    replaced.filter(|block| block.parent.is_none()).inspect(|block| block.mark_dead());
}

#[inline]
pub fn owned_by(object: &Bound<'_, PyAny>, is_identity: bool) -> Option<LiveBlock> {
    let (py, key) = (object.py(), (object.as_ptr().addr(), is_identity));
    let block = REGISTRY.borrow(py).by_owner.get(&key).cloned()?;
    if matches!(block.role, Role::Constant) {
        // A constant is pinned, so no other object can have its `id`, and its bytes cannot have
        // moved.
        return Some(LiveBlock { block, memory: Memory::of(object).ok()? });
    } else if block.parent.is_some() && !block.owner(py)?.is(object) {
        return None;
    }
    block.upgrade(py)
}

/// The block that stands for the object with this `id`.
pub fn with_identity(py: Python<'_>, id: u64) -> Option<LiveBlock> {
    let block = REGISTRY.borrow(py).by_owner.get(&(id as usize, true)).cloned();
    block?.upgrade(py)
}

/// The block that reaches furthest beyond `address`. A block that ends there counts too.
pub fn containing(py: Python<'_>, address: u64) -> Option<LiveBlock> {
    let mut found = SmallVec::<[Arc<Block>; 4]>::new();
    let registry = REGISTRY.borrow(py);
    for class in (0..16).filter(|class| registry.classes >> class & 1 == 1) {
        let earliest = address.saturating_sub(1 << (4 * class));
        let near = registry.by_address.range((class, earliest, 0)..=(class, address, u64::MAX));
        let reaches = |block: &&Arc<Block>| block.end() >= address && block.is_named.load(Relaxed);
        found.extend(near.map(|(_, block)| block).filter(reaches).cloned());
    }
    drop(registry);
    found.sort_unstable_by_key(|block| (block.end(), block.is_whole, block.start == address));
    found.iter().rev().find_map(|block| block.upgrade(py))
}

/// Looks at a few of the large blocks, so that a dead one does not long hold a guest's memory.
#[inline]
pub fn sweep_some(py: Python<'_>) {
    if HAS_LARGE.load(Relaxed) {
        sweep(py, true, 4);
    }
}

#[pyfunction]
pub fn sweep_all(py: Python<'_>) {
    sweep(py, true, usize::MAX);
    sweep(py, false, usize::MAX);
}

pub fn sweep(py: Python<'_>, large: bool, count: usize) {
    let mut dead = SmallVec::<[Arc<Block>; 4]>::new();
    let mut guard = REGISTRY.borrow(py);
    let Registry { by_owner, by_address, queues, .. } = &mut *guard;
    let queue = &mut queues[usize::from(large)];
    for _ in 0..count.min(queue.len()) {
        let Some(block) = queue.pop_front() else { break };
        if !block.is_dead(py) {
            queue.push_back(block);
            continue;
        }
        by_address.remove(&address_key(&block));
        if by_owner.get(&owner_key(&block)).is_some_and(|known| known.id == block.id) {
            by_owner.remove(&owner_key(&block));
        }
        dead.push(block);
    }
    HAS_LARGE.store(!queues[1].is_empty(), Relaxed);
    drop(guard);
    dead.iter().for_each(|block| block.mark_dead());
}
