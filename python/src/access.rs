//! Reading and writing guest memory through handles.

use std::sync::atomic::Ordering::Relaxed;

use cofferdam::Ptr;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::block::{self, Lease};
use crate::error::{Result, unsupported};
use crate::gather::Gather;
use crate::layout::{Kind, Layout, Slot, WORD, set_word};
use crate::mirror::Mirror;
use crate::session::Session;
use crate::sys::memory::Memory;
use crate::{handle, imported, registry};

/// Runs `body` with the guest's address for `len` bytes, which no mirror has newer contents for.
fn at<R>(
    py: Python<'_>,
    (handle, len): (u64, usize),
    reached: &[Lease],
    body: impl FnOnce(&mut Session, u64) -> Result<R>,
) -> PyResult<R> {
    Ok(handle::library_of(handle)?.session(py, reached, |session| {
        let address = session.address_of(handle)?;
        session.send_mirrors(address, len)?;
        body(session, address)
    })?)
}

fn copy_out(session: &mut Session, address: u64, len: usize) -> Result<Vec<u8>> {
    Ok(session.domain().copy_out(Ptr::at(address), len)?)
}

fn copy_in(session: &mut Session, address: u64, bytes: &[u8]) -> Result<()> {
    session.domain().write_slice(Ptr::at(address), bytes)?;
    session.state().has_changes = true;
    session.fetch_mirrors(address, bytes.len());
    session.reach(address).map(drop)
}

#[pyfunction]
pub fn read(py: Python<'_>, handle: u64, len: usize) -> PyResult<Bound<'_, PyBytes>> {
    let bytes = at(py, (handle, len), &[], |session, address| copy_out(session, address, len))?;
    Ok(PyBytes::new(py, &bytes))
}

/// Without its NUL.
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
    let Layout { size, slots, .. } = layout.get();
    at(object.py(), (handle, *size), &[], |session, address| {
        let mut bytes = copy_out(session, address, *size)?;
        // Neither of these can be trusted to be what it says, until it is asked for by itself.
        let is_doubtful = |slot: &&Slot| {
            slot.kind == Kind::Ambiguous || slot.kind == Kind::Object && layout.get().code != b'O'
        };
        slots.iter().filter(is_doubtful).for_each(|slot| set_word(&mut bytes, slot.offset, 0));
        session.fill(&mut memory, 0, slots, &bytes)
    })
}

/// Writes a ctypes object's value to `handle`.
#[pyfunction]
pub fn store(handle: u64, object: &Bound<'_, PyAny>) -> PyResult<()> {
    let layout = Layout::required(&object.get_type())?;
    let bytes = Memory::of(object)?.bytes()[..layout.get().size].to_vec();
    store_bytes(handle, bytes, &layout.get().slots, object)
}

/// No argument will lead to what they point to, so that is shared from now on.
fn store_bytes(
    handle: u64,
    mut bytes: Vec<u8>,
    slots: &[Slot],
    owner: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let mut gather = Gather::default();
    gather.follow_all(&bytes, slots, owner)?;
    gather.finish(owner.py())?;
    at(owner.py(), (handle, bytes.len()), &gather.leases, |session, address| {
        session.fields_to_guest(&mut bytes, slots)?;
        gather.leases.iter().for_each(|lease| session.share(&lease.block));
        copy_in(session, address, &bytes)
    })
}

/// Some bytes of a block, and the pointers among them.
struct Part {
    lease: Lease,
    start: usize,
    slots: Vec<Slot>,
}

impl Part {
    fn at(py: Python<'_>, address: u64, len: usize) -> Option<Self> {
        let lease = registry::containing(py, address)
            .filter(|it| it.block.end() - address >= len as u64)?;
        let (start, slots) = ((address - lease.block.start) as usize, lease.block.slots());
        let touched =
            slots.iter().filter(|slot| slot.offset + WORD > start && slot.offset < start + len);
        let slots = touched.map(|slot| Slot { offset: slot.offset.wrapping_sub(start), ..*slot });
        Some(Self { start, slots: slots.collect(), lease })
    }

    fn splits_a_pointer(&self, len: usize) -> bool {
        self.slots.iter().any(|slot| slot.offset.saturating_add(WORD) > len)
    }
}

/// Does a `memmove` that takes pointers across the boundary. Returns `false` for any other.
#[pyfunction]
pub fn copy_with_pointers(py: Python<'_>, to: u64, source: u64, len: usize) -> PyResult<bool> {
    let split = || unsupported("that would copy part of a pointer: copy whole fields");
    let origin = Part::at(py, source, len);
    if handle::is(to) {
        let Some(origin) = origin.filter(|part| !part.slots.is_empty()) else { return Ok(false) };
        if origin.splits_a_pointer(len) {
            return Err(split().into());
        }
        let Part { lease: Lease { memory, .. }, start, slots } = origin;
        let bytes = memory.bytes()[start..start + len].to_vec();
        return store_bytes(to, bytes, &slots, memory.owner().bind(py)).and(Ok(true));
    }
    let Some(mut target) = Part::at(py, to, len).filter(|part| !part.slots.is_empty()) else {
        return Ok(false);
    };
    let handle = match origin {
        _ if handle::is(source) => source,
        Some(Part { lease: Lease { block, .. }, start, .. })
            if block.written_from.load(Relaxed) != 0 =>
        {
            if !target.splits_a_pointer(len) && block.admit(start, &target.slots) {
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
        session.fill(&mut target.lease.memory, target.start, &target.slots, &bytes)
    })?;
    Ok(true)
}

/// Keeps a ctypes object that has no pointers in step with the memory at `handle`.
#[pyfunction]
pub fn mirror(handle: u64, object: &Bound<'_, PyAny>) -> PyResult<()> {
    block::alias(object, handle)?;
    let mut memory = Memory::of(object)?;
    at(object.py(), (handle, memory.len()), &[], |session, address| {
        let agreed = copy_out(session, address, memory.len())?;
        memory.bytes_mut().copy_from_slice(&agreed);
        session.state().mirrors.push(Mirror { memory, handle, address, agreed });
        Ok(())
    })
}
