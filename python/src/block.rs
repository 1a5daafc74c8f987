//! Blocks: the host's objects that a guest can be given pointers to.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyWeakrefReference};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::callback::Signature;
use crate::error::{Result, unsupported};
use crate::layout::{Kind, Layout, PointerField, PointerFields, WORD};
use crate::library::Library;
use crate::region::Region;
use crate::sys::memory::Memory;
use crate::{imported, lock, registry, sys};

static NO_POINTERS: LazyLock<PointerFields> = LazyLock::new(PointerFields::default);

pub enum Role {
    /// Bytes that never change, and so are copied once.
    Constant,
    /// Bytes that are copied in and, if they are writable, back.
    Data,
    Region(cofferdam::Region),
    /// The host's view of the guest memory that this handle leads to.
    Alias(u64),
    /// A Python function, known by the address of ctypes' code for it.
    Callback(Arc<Signature>),
    /// What a `py_object` holds, known by its `id`.
    Object,
}

/// A slice whose object has died stays registered until this many more blocks have been made, since
/// `array[2:].ctypes.data` outlives it.
const SLICE_GRACE: u64 = 64;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// All of one object's memory. A block does not keep its object alive.
pub struct Block {
    pub id: u64,
    pub start: u64,
    pub len: usize,
    pub role: Role,
    pub is_writable: bool,
    /// True unless the block is part of a larger buffer.
    pub is_whole: bool,
    /// The buffer that the block is a slice of, which keeps the slice's bytes alive.
    pub parent: Option<Arc<Block>>,
    /// True once the block itself has been passed, and not only slices. Only then can an address
    /// find it.
    pub is_named: AtomicBool,
    pub has_slices: AtomicBool,
    /// Each list of blocks that a guest may have kept has a reference to this.
    pub keepers: Arc<()>,
    /// The object's `id`.
    pub identity: usize,
    /// True once a guest has given the host a pointer to just past the block's end.
    pub end_is_known: AtomicBool,
    /// The handle of the guest's copy that was last written back to the block, or zero.
    pub written_from: AtomicU64,
    inner: Mutex<Inner>,
}

struct Inner {
    owner: Owner,
    fields: PointerFields,
    /// The libraries that have a copy.
    holders: SmallVec<[Weak<Library>; 1]>,
    /// What the block's pointer fields point to, if the owner has no `__dict__` to keep that in.
    kept: FxHashMap<usize, Py<PyAny>>,
}

enum Owner {
    Weak(Py<PyWeakrefReference>),
    /// Some objects, such as `bytes`, have no weak references. They are dead once this is the last.
    Pinned(Py<PyAny>),
    Dead,
}

/// A block, with its object held alive and in place.
pub struct LiveBlock {
    pub block: Arc<Block>,
    pub memory: Memory,
}

impl Block {
    fn register(
        py: Python<'_>,
        memory: Memory,
        role: Role,
        fields: &PointerFields,
        is_whole: bool,
    ) -> LiveBlock {
        Self::register_in(None, py, memory, role, fields, is_whole)
    }

    fn register_in(
        parent: Option<Arc<Self>>,
        py: Python<'_>,
        memory: Memory,
        role: Role,
        fields: &PointerFields,
        is_whole: bool,
    ) -> LiveBlock {
        let object = memory.owner().bind(py);
        let weak = (!matches!(role, Role::Constant)).then(|| PyWeakrefReference::new(object));
        let owner = match weak {
            Some(Ok(weak)) => Owner::Weak(weak.unbind()),
            _ => Owner::Pinned(object.clone().unbind()),
        };
        let (holders, kept, end_is_known, written_from) = Default::default();
        let block = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            start: memory.start(),
            len: memory.len(),
            role,
            is_writable: memory.is_writable(),
            is_whole,
            parent,
            is_named: AtomicBool::new(true),
            has_slices: AtomicBool::new(false),
            keepers: Arc::default(),
            identity: object.as_ptr().addr(),
            end_is_known,
            written_from,
            inner: Mutex::new(Inner { owner, fields: fields.clone(), holders, kept }),
        });
        registry::add(py, &block);
        LiveBlock { block, memory }
    }

    /// The address that Python code is given for the block.
    pub fn public_start(&self) -> u64 {
        if let Role::Alias(handle) = self.role { handle } else { self.start }
    }

    pub fn end(&self) -> u64 {
        self.start + self.len as u64
    }

    /// The parent of a slice, or else the block itself.
    #[inline]
    pub fn root(&self) -> &Self {
        self.parent.as_deref().unwrap_or(self)
    }

    /// True if the block has no pointers, so that part of it can be copied without the rest.
    fn is_plain(&self) -> bool {
        matches!(self.role, Role::Data | Role::Constant) && !self.has_pointers()
    }

    pub fn has_pointers(&self) -> bool {
        matches!(self.role, Role::Data) && !lock(&self.inner).fields.is_empty()
    }

    /// True if a pointer to `address` is surely meant for this block, and not for a neighbour.
    pub fn claims(&self, address: u64) -> bool {
        address < self.end() || address == self.start || self.end_is_known.load(Relaxed)
    }

    pub fn fields(&self) -> PointerFields {
        lock(&self.inner).fields.clone()
    }

    pub fn owner<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        match &lock(&self.inner).owner {
            Owner::Weak(weak) => weak.bind(py).upgrade(),
            Owner::Pinned(object) => Some(object.bind(py).clone()),
            Owner::Dead => None,
        }
    }

    /// Holds the object alive. `None` if it has died, or its memory has moved.
    pub fn upgrade(self: &Arc<Self>, py: Python<'_>) -> Option<LiveBlock> {
        if let Some(parent) = &self.parent {
            let whole =
                parent.upgrade(py).filter(|_| !self.is_marked_dead() && parent.is_plain())?.memory;
            let memory = whole.part(self.start, self.len, self.is_writable)?;
            return Some(LiveBlock { block: self.clone(), memory });
        }
        let owner = self.owner(py)?;
        let memory = match self.role {
            Role::Callback(_) | Role::Object => Memory::empty(&owner, self.start as usize),
            _ => Memory::of(&owner).ok()?,
        };
        let is_same = (memory.start(), memory.len(), memory.is_writable())
            == (self.start, self.len, self.is_writable);
        is_same.then(|| LiveBlock { block: self.clone(), memory })
    }

    fn is_marked_dead(&self) -> bool {
        matches!(lock(&self.inner).owner, Owner::Dead)
    }

    pub fn is_dead(&self, py: Python<'_>) -> bool {
        let Some(parent) = &self.parent else { return self.has_lost_owner(py) };
        let is_awaited = !self.is_given() && NEXT_ID.load(Relaxed) - self.id < SLICE_GRACE;
        let is_wanted = is_awaited || Arc::strong_count(&self.keepers) > 1;
        self.is_marked_dead() || parent.is_dead(py) || (!is_wanted && self.has_lost_owner(py))
    }

    fn has_lost_owner(&self, py: Python<'_>) -> bool {
        match &lock(&self.inner).owner {
            Owner::Weak(weak) => weak.bind(py).upgrade().is_none(),
            Owner::Pinned(object) => sys::references(object.bind(py)) == 1,
            Owner::Dead => true,
        }
    }

    /// Lets go of the object, which may run Python code, and has the copies freed.
    pub fn mark_dead(&self) {
        let (_owner, _kept, holders) = {
            let Inner { owner, kept, holders, .. } = &mut *lock(&self.inner);
            (std::mem::replace(owner, Owner::Dead), std::mem::take(kept), std::mem::take(holders))
        };
        holders.iter().filter_map(Weak::upgrade).for_each(|library| library.release(self.id));
    }

    pub fn add_holder(&self, library: &Weak<Library>) {
        let holders = &mut lock(&self.inner).holders;
        holders.retain(|other| other.strong_count() > 0 && !other.ptr_eq(library));
        holders.push(library.clone());
    }

    /// True if any guest has been given the block.
    pub fn is_given(&self) -> bool {
        !lock(&self.inner).holders.is_empty()
    }

    /// Adds the pointer fields of a type that is to be read at `offset`, as after a cast.
    ///
    /// Returns `false` if it is too late, because a guest may have chosen the bytes under them.
    pub fn admit(&self, offset: usize, wanted: &[PointerField]) -> bool {
        let fields = &mut lock(&self.inner).fields;
        for field in
            wanted.iter().map(|field| PointerField { offset: offset + field.offset, ..*field })
        {
            let first = fields.partition_point(|other| other.offset + WORD <= field.offset);
            let end = fields.partition_point(|other| other.offset < field.offset + WORD);
            let overlapping = &fields[first..end];
            let serves = |other: &PointerField| {
                other.offset == field.offset && other.kind.serves_as(field.kind)
            };
            if overlapping.iter().any(serves) || field.offset + WORD > self.len {
                continue;
            } else if self.written_from.load(Relaxed) != 0 || matches!(self.role, Role::Region(_)) {
                return false;
            }
            let fields = Arc::make_mut(fields);
            fields.insert(end, field);
            if first < end {
                fields[first..=end].iter_mut().for_each(|field| field.kind = Kind::Ambiguous);
                fields[first..=end].sort_by_key(|field| field.offset);
            }
        }
        true
    }
}

impl LiveBlock {
    /// The block that holds the memory of `object`, which is a buffer, a string or a callback.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> Result<Self> {
        match registry::owned_by(object, false) {
            Some(live) => {
                live.block.is_named.store(true, Relaxed);
                Ok(live)
            }
            None => Self::of_new(object),
        }
    }

    /// Like [`of`](Self::of), for a buffer of which only a slice is wanted.
    fn of_root(object: &Bound<'_, PyAny>) -> Result<Self> {
        if let Some(live) = registry::owned_by(object, false) {
            return Ok(live);
        }
        let live = Self::of_new(object)?;
        if live.block.identity == object.as_ptr().addr() && live.block.is_plain() {
            live.block.is_named.store(false, Relaxed);
        }
        Ok(live)
    }

    fn of_new(object: &Bound<'_, PyAny>) -> Result<Self> {
        let py = object.py();
        if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyCapsule>() {
            return Ok(Block::register(
                py,
                Memory::of(object)?,
                Role::Constant,
                &NO_POINTERS,
                true,
            ));
        } else if let Ok(region) = object.cast::<Region>() {
            let role = Role::Region(region.get().0.clone());
            return Ok(Block::register(py, Memory::of(object)?, role, &NO_POINTERS, true));
        } else if object.is_instance(imported!(py, "cofferdam._owners", "Callback"))? {
            let memory = Memory::empty(object, object.getattr("address")?.extract()?);
            let role = Role::Callback(Arc::new(Signature::of(object)?));
            return Ok(Block::register(py, memory, role, &NO_POINTERS, true));
        }
        let layout = Layout::of(&object.get_type())?;
        let fields = layout.as_ref().map_or(&*NO_POINTERS, |layout| &layout.get().fields);
        if layout.is_some() && object.getattr(intern!(py, "_b_needsfree_"))?.is_truthy()? {
            return Ok(Block::register(py, Memory::of(object)?, Role::Data, fields, true));
        }
        Self::of_view(object, fields)
    }

    /// The block for an object that may be borrowing its memory from another.
    fn of_view(view: &Bound<'_, PyAny>, fields: &PointerFields) -> Result<Self> {
        let (py, memory) = (view.py(), Memory::of(view)?);
        let (owner, relation): (Bound<PyAny>, String) =
            imported!(py, "cofferdam._owners", "owner_of").call1((view,))?.extract()?;
        let end = memory.start() + memory.len() as u64;
        let outer = if relation == "part" {
            let root = Self::of_root(&owner)?;
            // A slice is copied alone, unless that would let a guest write over pointers in it.
            if root.block.is_plain() {
                let parent = root.block.parent.clone().unwrap_or(root.block);
                parent.has_slices.store(true, Relaxed);
                return Ok(Block::register_in(Some(parent), py, memory, Role::Data, fields, false));
            }
            Some(root)
        } else if !owner.is(view) {
            Some(Self::of(&owner)?)
        } else {
            registry::containing(py, memory.start())
                .filter(|outer| relation == "unknown" && outer.block.end() >= end)
        };
        let Some(outer) = outer else {
            return Ok(Block::register(py, memory, Role::Data, fields, relation == "whole"));
        };
        let is_alias = matches!(outer.block.role, Role::Alias(_));
        if is_alias || outer.block.admit((memory.start() - outer.block.start) as usize, fields) {
            return Ok(outer);
        }
        Err(pointers_in_raw_memory())
    }

    /// The block that stands for `object` itself.
    pub fn of_identity(object: &Bound<'_, PyAny>) -> Self {
        registry::owned_by(object, true).unwrap_or_else(|| {
            let memory = Memory::empty(object, object.as_ptr().addr());
            Block::register(object.py(), memory, Role::Object, &NO_POINTERS, true)
        })
    }
}

pub fn pointers_in_raw_memory() -> crate::error::Failure {
    unsupported(
        "a type with pointers cannot be laid over memory that a library writes as plain bytes: make \
         an instance of the type, or use cofferdam.new(lib, type)",
    )
}

/// Has `holder` keep `target` alive, since its pointer at `offset` leads there.
pub fn keep(holder: &Bound<'_, PyAny>, offset: usize, target: Py<PyAny>) -> Result<()> {
    let py = holder.py();
    if !imported!(py, "cofferdam._owners", "keep").call1((holder, offset, &target))?.is_truthy()? {
        let block = LiveBlock::of(holder)?.block;
        let _replaced = lock(&block.inner).kept.insert(offset, target);
    }
    Ok(())
}

/// Makes `view` stand for the guest memory that `handle` leads to.
#[pyfunction]
pub fn alias(view: &Bound<'_, PyAny>, handle: u64) -> PyResult<()> {
    Block::register(view.py(), Memory::of(view)?, Role::Alias(handle), &NO_POINTERS, true);
    Ok(())
}

/// Notes that the address of `object` may be used without it, and returns the one to use.
#[pyfunction]
pub fn expose(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    let (block, start) = (LiveBlock::of(object)?.block, Memory::of(object)?.start());
    Ok(block.public_start() + (start - block.start))
}

/// Where a buffer starts and ends.
#[pyfunction]
pub fn span(buffer: &Bound<'_, PyAny>) -> PyResult<(u64, u64)> {
    Memory::of(buffer).map(|memory| (memory.start(), memory.start() + memory.len() as u64))
}

/// Lets go of an object that is about to move its bytes.
#[pyfunction]
pub fn forget(object: &Bound<'_, PyAny>) {
    let known = registry::owned_by(object, false);
    known.filter(|it| matches!(it.block.role, Role::Data)).inspect(|it| it.block.mark_dead());
}
