//! Moving data in and out of a domain.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use cofferdam::Domain;
use cofferdam::embed::DomainExt;

use super::domain;
use crate::caller::Caller;
use crate::status::{Result, Status};
use crate::sys::{Allocation, MAX_BYTES, Out, Slice, SliceMut, Text};
use crate::table::Handle;
use crate::value::{CPtr, not_the_domains};

/// `cofferdam_kept`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Kept {
    from: CPtr,
    size: usize,
    to: u64,
}

/// Lends `body` a domain whose memory the caller may reach.
#[inline]
fn with<R>(
    caller: Caller,
    domain: Handle,
    body: impl FnOnce(&mut Domain) -> cofferdam::Result<R>,
) -> Result<R> {
    domain::with(caller, domain, |domain, _| Ok(body(domain)?))
}

pub fn alloc(caller: Caller, domain: Handle, size: usize, ptr: Out<CPtr>) -> Result {
    ptr.write(with(caller, domain, |domain| domain.alloc::<u8>(size))?.into())
}

pub fn copy_in(caller: Caller, domain: Handle, data: Slice<u8>, ptr: Out<CPtr>) -> Result {
    let data = data.get()?;
    ptr.write(with(caller, domain, |domain| domain.copy_in(&data))?.into())
}

pub fn copy_in_string(caller: Caller, domain: Handle, text: Text, ptr: Out<CPtr>) -> Result {
    let text = text.get()?;
    ptr.write(with(caller, domain, |domain| domain.copy_in(text.to_bytes_with_nul()))?.into())
}

pub fn free(caller: Caller, domain: Handle, ptr: CPtr) -> Result {
    let ptr = ptr.get::<u8>()?;
    with(caller, domain, |domain| domain.free(ptr))
}

pub fn read(caller: Caller, domain: Handle, from: CPtr, mut to: SliceMut<u8>) -> Result {
    let from = from.get()?;
    to.fill(|to| with(caller, domain, |domain| domain.read_into(from, to)))
}

pub fn write(caller: Caller, domain: Handle, to: CPtr, from: Slice<u8>) -> Result {
    let (to, bytes) = (to.get()?, from.get()?);
    with(caller, domain, |domain| domain.write_slice(to, &bytes))
}

/// A copy in the caller's heap. The guest may have chosen the size.
fn duplicate(caller: Caller, domain: Handle, from: CPtr, size: usize) -> Result<Allocation> {
    let from = from.get()?;
    if size > MAX_BYTES {
        return Err(Status::BAD_POINTER.because(format!("no domain holds {size} bytes")));
    }
    Allocation::new(caller, size, |to| with(caller, domain, |domain| domain.read_into(from, to)))
}

pub fn copy_out(caller: Caller, domain: Handle, from: CPtr, size: usize, copy: Out<u64>) -> Result {
    copy.write(duplicate(caller, domain, from, size)?.leak())
}

pub fn copy_out_string(caller: Caller, domain: Handle, from: CPtr, copy: Out<u64>) -> Result {
    let from = from.get()?;
    caller.give_text(copy, with(caller, domain, |domain| domain.read_c_string(from))?.as_bytes())
}

pub fn free_keeping(caller: Caller, domain: Handle, mut kept: SliceMut<Kept>) -> Result {
    let mut wanted = kept.get()?.into_owned();
    let copy = |kept: &Kept| match kept.from.get::<u8>()?.is_null() {
        true => Ok(None),
        false => duplicate(caller, domain, kept.from, kept.size).map(Some),
    };
    let copies = wanted.iter().map(copy).collect::<Result<Vec<_>>>()?;
    domain::free(caller, domain)?;
    for (kept, copy) in wanted.iter_mut().zip(copies) {
        kept.to = copy.map_or(0, Allocation::leak);
    }
    kept.write(&wanted)
}

pub fn from_address(caller: Caller, domain: Handle, address: u64, ptr: Out<CPtr>) -> Result {
    let found = domain::with(caller, domain, |domain, _| match address {
        1.. if !domain.spans(address) => Err(not_the_domains(address)),
        _ => Ok(domain.pointer::<u8>(address)),
    })?;
    ptr.write(found.into())
}

pub fn to_address(caller: Caller, domain: Handle, ptr: CPtr, address: Out<u64>) -> Result {
    let ptr = ptr.get::<u8>()?;
    address.write(domain::with(caller, domain, |domain, _| Ok(domain.address(ptr)?))?)
}

pub fn get_errno(caller: Caller, domain: Handle, value: Out<c_int>) -> Result {
    value.write(with(caller, domain, Domain::errno)?)
}

pub fn set_errno(caller: Caller, domain: Handle, value: c_int) -> Result {
    with(caller, domain, |domain| domain.set_errno(value))
}
