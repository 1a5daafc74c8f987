//! Deciding whether ctypes may follow a pointer, or whether the guest's memory is meant.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::Ptr;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::block::{self, Block, LiveBlock, Role};
use crate::error::{Result, bad_pointer, unsupported};
use crate::gather::Gather;
use crate::layout::Layout;
use crate::library::Library;
use crate::pointers::text_length;
use crate::{callback, handle, registry, sys, text};

/// Where the `size` bytes at `offset` from `address` are: a handle, or zero if they are the host's
/// and ctypes may use them as a `class`. `source` is the pointer object, if there is one.
#[pyfunction]
#[pyo3(signature = (address, offset, size, class, source, writing = false))]
pub fn locate(
    address: u64,
    offset: i128,
    size: usize,
    class: Option<&Bound<'_, PyType>>,
    source: &Bound<'_, PyAny>,
    writing: bool,
) -> PyResult<u64> {
    let live = match target_of(address, source)? {
        Target::Unknown => return Ok(0),
        Target::Guest(handle) => return Ok(moved(handle, offset)?),
        Target::Host(live) => live,
    };
    let (py, block) = (source.py(), &live.block);
    let start = i128::from(address - block.start).saturating_add(offset);
    if start < 0 || start.saturating_add(size as i128) > block.len as i128 {
        if !block.is_given() {
            return Ok(0);
        }
        let len = block.len;
        let message =
            format!("cannot use {size} bytes at offset {start} of an object of {len} bytes");
        return Err(bad_pointer(message).into());
    } else if let Some(handle) = copy_in_use(py, block)? {
        return Ok(moved(handle, start)?);
    } else if writing && !block.is_writable && block.is_given() {
        return Err(
            unsupported("that pointer leads to read-only bytes: use create_string_buffer").into()
        );
    }
    let Some(layout) = class.map(Layout::required).transpose()? else { return Ok(0) };
    let (step, fields) = (layout.get().size.max(1), &layout.get().fields);
    if fields.is_empty()
        || (0..size).step_by(step).all(|at| block.admit(start as usize + at, fields))
    {
        return Ok(0);
    }
    // The host's bytes hold the guest's own addresses, which mean something only in its copy.
    match block.written_from.load(Relaxed) {
        0 => Err(block::pointers_in_raw_memory().into()),
        handle => Ok(moved(handle, start)?),
    }
}

/// Like [`locate`], for a string that ends with a NUL.
#[pyfunction]
pub fn locate_text(address: u64, width: usize, source: &Bound<'_, PyAny>) -> PyResult<u64> {
    if text::original(address).is_some() {
        return Ok(0);
    }
    let LiveBlock { block, memory } = match target_of(address, source)? {
        Target::Guest(handle) => return Ok(handle),
        Target::Host(live) if live.block.is_given() => live,
        _ => return Ok(0),
    };
    let start = address - block.start;
    if let Some(handle) = copy_in_use(source.py(), &block)? {
        return Ok(handle + start);
    }
    let message = "the string has no NUL before the end of its buffer: read it with a length";
    text_length(&memory.bytes()[start as usize..], width).ok_or_else(|| bad_pointer(message))?;
    Ok(0)
}

/// What a guest could have meant by `address`: "data", "callback", "object", or "" for nothing.
#[pyfunction]
pub fn role_at(py: Python<'_>, address: u64) -> &'static str {
    let live = registry::containing(py, address);
    match live.filter(|live| live.block.claims(address) && live.block.is_given()) {
        _ if text::original(address).is_some() => "data",
        None => "",
        Some(live) => match live.block.role {
            Role::Callback(_) => "callback",
            Role::Object => "object",
            _ => "data",
        },
    }
}

enum Target {
    Unknown,
    Guest(u64),
    Host(LiveBlock),
}

fn target_of(address: u64, source: &Bound<'_, PyAny>) -> Result<Target> {
    if address == 0 {
        return Ok(Target::Unknown);
    } else if handle::is_sentinel(address) {
        return Err(handle::unusable(address));
    } else if let Some(handle) =
        handle::is(address).then_some(address).or_else(|| text::original(address))
    {
        return Ok(Target::Guest(handle));
    }
    let mut found = registry::containing(source.py(), address);
    if found.as_ref().is_some_and(|live| !live.block.is_whole || address == live.block.end()) {
        found = Gather::default().find(address, source)?;
    }
    let Some(live) = found else { return of_integer(source.py(), address) };
    Ok(match live.block.role {
        Role::Alias(handle) => Target::Guest(handle + (address - live.block.start)),
        _ => Target::Host(live),
    })
}

/// Some bindings declare a pointer as `c_long` or `c_size_t`, and so hold the guest's own address.
fn of_integer(py: Python<'_>, address: u64) -> Result<Target> {
    // Under keys that is a real address, below the place where Linux starts a PIE and its heap.
    const HOSTS_FROM: u64 = 0x5555_0000_0000;
    if address >= HOSTS_FROM {
        return Ok(Target::Unknown);
    }
    let is_relative = address <= u32::MAX.into() && !sys::is_mapped(address);
    let handle_in = |library: &Arc<Library>| {
        if !is_relative && library.image.engine() != cofferdam::Engine::Keys {
            return None;
        }
        let handle = library.session(py, &[], |session| {
            session.domain().read(Ptr::<u8>::at(address))?;
            session.reach(address)?;
            Ok(session.handle_of(address))
        });
        handle.ok()
    };
    match Library::all().iter().filter_map(handle_in).collect::<Vec<_>>()[..] {
        [] => Ok(Target::Unknown),
        [handle] => Ok(Target::Guest(handle)),
        _ => Err(bad_pointer(format!(
            "more than one CDLL has memory at {address:#x}: declare the result or the field that it \
             came from as a pointer, such as c_void_p"
        ))),
    }
}

fn moved(handle: u64, offset: i128) -> Result<u64> {
    let low = u32::try_from(i128::from(handle as u32).saturating_add(offset));
    let low = low.map_err(|_| bad_pointer("that is outside the library's memory"))?;
    Ok(handle >> 32 << 32 | u64::from(low))
}

/// In a callback, a large block that the guest is working on may be up to date only in the guest.
fn copy_in_use(py: Python<'_>, block: &Block) -> Result<Option<u64>> {
    for library in callback::callers().iter().filter(|_| block.is_writable) {
        let handle = library.session(py, &[], |session| {
            let state = session.state();
            let is_shared = state.shared.iter().any(|shared| shared.id == block.id);
            let copy = state
                .copies
                .get(block.id)
                .filter(|copy| copy.is_in_use && !copy.is_in_step && !is_shared);
            let address = copy.map(|copy| copy.address);
            Ok(address.map(|address| session.handle_of(address)))
        })?;
        if handle.is_some() {
            return Ok(handle);
        }
    }
    Ok(None)
}
