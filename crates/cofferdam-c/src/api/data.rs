//! Moving data in and out of a domain.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use cofferdam::Domain;
use cofferdam::embed::DomainExt;

use super::domain;
use crate::caller::Caller;
use crate::status::{Result, Status};
use crate::sys::{Nullable, Required, Text};
use crate::table::Handle;
use crate::value::{CPtr, not_the_domains};

/// No domain holds more.
const MAX_BYTES: usize = 4 << 30;

/// `cofferdam_kept`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Kept {
    from: CPtr,
    size: usize,
    to: Nullable<u8>,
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

pub fn alloc(caller: Caller, domain: Handle, size: usize, ptr: Required<CPtr>) -> Result {
    caller.write(ptr, with(caller, domain, |domain| domain.alloc::<u8>(size))?.into())
}

pub fn copy_in(
    caller: Caller,
    domain: Handle,
    data: Nullable<u8>,
    size: usize,
    ptr: Required<CPtr>,
) -> Result {
    let data = caller.bytes(data, size)?;
    caller.write(ptr, with(caller, domain, |domain| domain.copy_in(&data))?.into())
}

pub fn copy_in_string(caller: Caller, domain: Handle, text: Text, ptr: Required<CPtr>) -> Result {
    let size = caller.text(text)?.len() + 1;
    copy_in(caller, domain, text.cast(), size, ptr)
}

pub fn free(caller: Caller, domain: Handle, ptr: CPtr) -> Result {
    let ptr = ptr.get::<u8>()?;
    with(caller, domain, |domain| domain.free(ptr))
}

pub fn read(caller: Caller, domain: Handle, from: CPtr, to: Nullable<u8>, size: usize) -> Result {
    let from = from.get()?;
    caller.fill(to, size, |room| with(caller, domain, |domain| domain.read_into(from, room)))
}

pub fn write(caller: Caller, domain: Handle, to: CPtr, from: Nullable<u8>, size: usize) -> Result {
    let (to, bytes) = (to.get()?, caller.bytes(from, size)?);
    with(caller, domain, |domain| domain.write_slice(to, &bytes))
}

/// A copy in the caller's heap. The size may be one that the guest chose.
fn duplicate(caller: Caller, domain: Handle, from: CPtr, size: usize) -> Result<Nullable<u8>> {
    let from = from.get()?;
    if size > MAX_BYTES {
        return Err(Status::BAD_POINTER.because(format!("no domain holds {size} bytes")));
    }
    caller.allocate(size, |room| with(caller, domain, |domain| domain.read_into(from, room)))
}

pub fn copy_out(
    caller: Caller,
    domain: Handle,
    from: CPtr,
    size: usize,
    copy: Required<Nullable<u8>>,
) -> Result {
    caller.write(copy, duplicate(caller, domain, from, size)?)
}

pub fn copy_out_string(
    caller: Caller,
    domain: Handle,
    from: CPtr,
    copy: Required<Nullable<u8>>,
) -> Result {
    let from = from.get()?;
    caller.give_text(copy, with(caller, domain, |domain| domain.read_c_string(from))?.as_bytes())
}

pub fn free_keeping(caller: Caller, domain: Handle, kept: Nullable<Kept>, count: usize) -> Result {
    let mut wanted = caller.slice(kept, count)?.into_owned();
    wanted.iter_mut().for_each(|kept| kept.to = Nullable::zeroed());
    let copied = wanted.iter_mut().try_for_each(|kept| {
        if !kept.from.get::<u8>()?.is_null() {
            kept.to = duplicate(caller, domain, kept.from, kept.size)?;
        }
        Ok(())
    });
    if let Err(failure) = copied.and_then(|()| domain::free(caller, domain)) {
        wanted.iter().filter(|kept| !kept.to.is_null()).for_each(|kept| caller.release(kept.to));
        return Err(failure);
    }
    caller.write_bytes(kept.cast(), bytemuck::cast_slice(&wanted))
}

pub fn from_address(caller: Caller, domain: Handle, address: u64, ptr: Required<CPtr>) -> Result {
    let found = domain::with(caller, domain, |domain, _| match address {
        1.. if !domain.spans(address) => Err(not_the_domains(address)),
        _ => Ok(domain.pointer::<u8>(address)),
    })?;
    caller.write(ptr, found.into())
}

pub fn to_address(caller: Caller, domain: Handle, ptr: CPtr, address: Required<u64>) -> Result {
    let ptr = ptr.get::<u8>()?;
    caller.write(address, domain::with(caller, domain, |domain, _| Ok(domain.address(ptr)?))?)
}

pub fn get_errno(caller: Caller, domain: Handle, value: Required<c_int>) -> Result {
    caller.write(value, with(caller, domain, Domain::errno)?)
}

pub fn set_errno(caller: Caller, domain: Handle, value: c_int) -> Result {
    with(caller, domain, |domain| domain.set_errno(value))
}
