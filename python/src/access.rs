//! Reading and writing guest memory through handles.

use std::sync::atomic::Ordering::Relaxed;

use cofferdam::Ptr;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::block::{self, LiveBlock};
use crate::error::{Result, unsupported};
use crate::gather::Gather;
use crate::layout::{Kind, Layout, PointerField, WORD, set_word};
use crate::session::Session;
use crate::sync::SyncedView;
use crate::sys::memory::Memory;
use crate::{handle, imported, registry};

/// Runs `body` with the guest's address for `len` bytes, after sending the host's writes to them.
fn at<R>(
    py: Python<'_>,
    (handle, len): (u64, usize),
    reached: &[LiveBlock],
    body: impl FnOnce(&mut Session, u64) -> Result<R>,
) -> PyResult<R> {
    Ok(handle::library_of(handle)?.session(py, reached, |session| {
        let address = session.address_of(handle)?;
        session.send_views(address, len)?;
        body(session, address)
    })?)
}

fn copy_out(session: &mut Session, address: u64, len: usize) -> Result<Vec<u8>> {
    Ok(session.domain().copy_out(Ptr::at(address), len)?)
}

fn copy_in(session: &mut Session, address: u64, bytes: &[u8]) -> Result<()> {
    session.domain().write_slice(Ptr::at(address), bytes)?;
    session.state().has_changes = true;
    session.fetch_views(address, bytes.len());
    session.reach(address).map(drop)
}

#[pyfunction]
pub fn read(py: Python<'_>, handle: u64, len: usize) -> PyResult<Bound<'_, PyBytes>> {
    let bytes = at(py, (handle, len), &[], |session, address| copy_out(session, address, len))?;
    Ok(PyBytes::new(py, &bytes))
}

/// The string at `handle`, without its NUL.
#[pyfunction]
pub fn read_text(py: Python<'_>, handle: u64, width: usize) -> PyResult<Bound<'_, PyBytes>> {
    let read = |session: &mut Session, address| session.read_text(address, width.max(1));
    Ok(PyBytes::new(py, &at(py, (handle, usize::MAX), &[], read)?))
}

/// The value of a `c_char_p`, or of a `c_wchar_p`.
pub fn string(py: Python<'_>, handle: u64, is_wide: bool) -> PyResult<Bound<'_, PyAny>> {
    let text = read_text(py, handle, if is_wide { size_of::<libc::wchar_t>() } else { 1 })?;
    if is_wide {
        return imported!(py, "cofferdam._views", "decode_wide").call1((text,));
    }
    Ok(text.into_any())
}

#[pyfunction]
pub fn write(py: Python<'_>, handle: u64, bytes: &[u8]) -> PyResult<()> {
    at(py, (handle, bytes.len()), &[], |session, address| copy_in(session, address, bytes))
}

/// Gives a ctypes object the value at `handle`. Where a pointer overlaps something else, it is zero.
#[pyfunction]
pub fn load(handle: u64, object: &Bound<'_, PyAny>) -> PyResult<()> {
    let (layout, mut memory) = (Layout::required(&object.get_type())?, Memory::of(object)?);
    let Layout { size, fields, .. } = layout.get();
    at(object.py(), (handle, *size), &[], |session, address| {
        let mut bytes = copy_out(session, address, *size)?;
        // A pointer in a union, or a `py_object` field, is zeroed: it may hold anything until the
        // user asks for that field alone.
        let is_doubtful = |field: &&PointerField| {
            field.kind == Kind::Ambiguous || field.kind == Kind::Object && layout.get().code != b'O'
        };
        fields.iter().filter(is_doubtful).for_each(|field| set_word(&mut bytes, field.offset, 0));
        session.fill(&mut memory, 0, fields, &bytes)
    })
}

/// Writes a ctypes object's value to `handle`.
#[pyfunction]
pub fn store(handle: u64, object: &Bound<'_, PyAny>) -> PyResult<()> {
    let layout = Layout::required(&object.get_type())?;
    let bytes = Memory::of(object)?.bytes()[..layout.get().size].to_vec();
    store_bytes(handle, bytes, &layout.get().fields, object)
}

/// Writes `bytes` to `handle`. No argument will lead to the blocks that they point to, so those are
/// shared from now on.
fn store_bytes(
    handle: u64,
    mut bytes: Vec<u8>,
    fields: &[PointerField],
    owner: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let mut gather = Gather::default();
    gather.follow_all(&bytes, fields, owner)?;
    gather.finish(owner.py())?;
    at(owner.py(), (handle, bytes.len()), &gather.blocks, |session, address| {
        session.fields_to_guest(&mut bytes, fields)?;
        gather.blocks.iter().for_each(|live| session.share(&live.block));
        copy_in(session, address, &bytes)
    })
}

/// Some bytes of a block, and the pointers among them.
struct Part {
    live: LiveBlock,
    start: usize,
    fields: Vec<PointerField>,
}

impl Part {
    fn at(py: Python<'_>, address: u64, len: usize) -> Option<Self> {
        let live = registry::containing(py, address)
            .filter(|it| it.block.end() - address >= len as u64)?;
        let (start, fields) = ((address - live.block.start) as usize, live.block.fields());
        let touched =
            fields.iter().filter(|field| field.offset + WORD > start && field.offset < start + len);
        let fields = touched
            .map(|field| PointerField { offset: field.offset.wrapping_sub(start), ..*field });
        Some(Self { start, fields: fields.collect(), live })
    }

    fn splits_a_pointer(&self, len: usize) -> bool {
        self.fields.iter().any(|field| field.offset.saturating_add(WORD) > len)
    }
}

/// Does a `memmove` that takes pointers across the boundary. Returns `false`, and does nothing, for
/// any other `memmove`.
#[pyfunction]
pub fn copy_with_pointers(py: Python<'_>, to: u64, source: u64, len: usize) -> PyResult<bool> {
    let split = || unsupported("that would copy part of a pointer: copy whole fields");
    let origin = Part::at(py, source, len);
    if handle::is(to) {
        let Some(origin) = origin.filter(|part| !part.fields.is_empty()) else { return Ok(false) };
        if origin.splits_a_pointer(len) {
            return Err(split().into());
        }
        let Part { live: LiveBlock { memory, .. }, start, fields } = origin;
        let bytes = memory.bytes()[start..start + len].to_vec();
        return store_bytes(to, bytes, &fields, memory.owner().bind(py)).and(Ok(true));
    }
    let Some(mut target) = Part::at(py, to, len).filter(|part| !part.fields.is_empty()) else {
        return Ok(false);
    };
    let handle = match origin {
        _ if handle::is(source) => source,
        Some(Part { live: LiveBlock { block, .. }, start, .. })
            if block.written_from.load(Relaxed) != 0 =>
        {
            if !target.splits_a_pointer(len) && block.admit(start, &target.fields) {
                return Ok(false);
            }
            block.written_from.load(Relaxed) + start as u64
        }
        _ => return Ok(false),
    };
    if target.splits_a_pointer(len) {
        return Err(split().into());
    }
    at(py, (handle, len), &[], |session, address| {
        let bytes = copy_out(session, address, len)?;
        session.fill(&mut target.live.memory, target.start, &target.fields, &bytes)
    })?;
    Ok(true)
}

/// Keeps a ctypes object that has no pointers in step with the memory at `handle`.
#[pyfunction]
pub fn sync_view(handle: u64, object: &Bound<'_, PyAny>) -> PyResult<()> {
    block::alias(object, handle)?;
    let mut memory = Memory::of(object)?;
    at(object.py(), (handle, memory.len()), &[], |session, address| {
        let baseline = copy_out(session, address, memory.len())?;
        memory.bytes_mut().copy_from_slice(&baseline);
        session.state().views.push(SyncedView { memory, handle, address, baseline });
        Ok(())
    })
}
