//! Regions, and each domain's rights to them.

use std::ffi::c_uint;
use std::sync::Arc;

use cofferdam::{Access, Domain, Ptr, Region};

use super::domain;
use crate::caller::{Caller, shared};
use crate::nesting::{Charge, Record};
use crate::status::{Result, Status, invalid};
use crate::sys::{Address, MAX_BYTES, Out};
use crate::table::Handle;
use crate::value::{CPtr, Span};

/// In the order of `cofferdam_access`, from least to most.
const ACCESSES: [Access; 3] = [Access::None, Access::Read, Access::ReadWrite];

pub struct CRegion {
    pub region: Region,
    _charge: Option<Charge>,
}

shared!(CRegion, b'R', "region");

pub fn access(number: c_uint) -> Result<Access> {
    let found = ACCESSES.get(number as usize).copied();
    found.ok_or_else(|| invalid(format!("{number} is not a cofferdam_access")))
}

pub fn number_of(access: Access) -> c_uint {
    ACCESSES.iter().take_while(|&&other| other != access).count() as c_uint
}

fn exceeds(wanted: Access, held: Access) -> bool {
    number_of(wanted) > number_of(held)
}

pub fn new(caller: Caller, size: usize, to: Out<Handle>) -> Result {
    if size > MAX_BYTES {
        return Err(invalid(format!("a region of {size} bytes would not fit in a domain")));
    }
    let (_charge, region) = (caller.charge(size as u64, 1)?, Region::new(size)?);
    if let Caller::Guest(guest) = caller {
        guest.borrow(|domain| Ok(domain.grant(&region, Access::ReadWrite)?))?;
    }
    caller.publish(to, CRegion { region, _charge })
}

pub fn free(caller: Caller, region: Handle) -> Result {
    if let Caller::Guest(guest) = caller
        && guest.record().handles().made.objects.contains_key(&region)
    {
        let made = caller.get::<CRegion>(region)?;
        guest.borrow(|domain| Ok(domain.grant(&made.region, Access::None)?))?;
    }
    caller.free::<CRegion>(region)
}

pub fn ptr(caller: Caller, region: Handle, ptr: Out<CPtr>) -> Result {
    ptr.write(caller.get::<CRegion>(region)?.region.ptr().into())
}

pub fn span(caller: Caller, region: Handle, span: Out<Span>) -> Result {
    let region = &caller.get::<CRegion>(region)?.region;
    span.write(Span { address: start(caller, region)?, size: region.len() })
}

/// Where the caller sees a region.
fn start(caller: Caller, region: &Region) -> Result<u64> {
    cofferdam::embed::check_contents(region)?;
    Ok(match caller {
        Caller::Host => region.as_host_ptr().expose_provenance() as u64,
        Caller::Guest(_) => region.ptr().address(),
    })
}

/// A region whose blocks the caller may take and give back.
fn writable(caller: Caller, handle: Handle) -> Result<Arc<CRegion>> {
    let region = caller.get::<CRegion>(handle)?;
    match caller {
        Caller::Guest(guest) if guest.record().handles().rights(handle) != Access::ReadWrite => {
            Err(Status::DENIED.because("a guest that may only read a region cannot allocate there"))
        }
        _ => Ok(region),
    }
}

pub fn alloc(caller: Caller, region: Handle, size: usize, block: Out<u64>) -> Result {
    let region = &writable(caller, region)?.region;
    let (start, taken) = (start(caller, region)?, region.alloc::<u8>(size)?);
    block.write(start + (taken.address() - region.ptr().address())).inspect_err(|_| {
        // Only a guest can have given it back meanwhile.
        let _ = region.free(taken);
    })
}

pub fn release(caller: Caller, region: Handle, block: Option<Address>) -> Result {
    let region = &writable(caller, region)?.region;
    let Some(block) = block else { return Ok(()) };
    let offset = block.get().wrapping_sub(start(caller, region)?);
    if offset >= region.len() as u64 {
        return Err(Status::BAD_POINTER.because(format!(
            "{:#x} is not in the region: pass an address from cofferdam_region_alloc or \
             cofferdam_region_block",
            block.get()
        )));
    }
    Ok(region.free(region.ptr().add(offset as usize))?)
}

pub fn release_all(caller: Caller, region: Handle) -> Result {
    writable(caller, region).map(|it| it.region.free_all())
}

pub fn block(caller: Caller, region: Handle, address: u64, block: Out<Span>) -> Result {
    let region = &caller.get::<CRegion>(region)?.region;
    let found = region.block(Ptr::<u8>::at(address))?;
    block.write(Span { address: start(caller, region)? + found.start as u64, size: found.len() })
}

pub fn grant(caller: Caller, domain: Handle, handle: Handle, access: c_uint) -> Result {
    let region = caller.get::<CRegion>(handle)?;
    let access = self::access(access)?;
    if let Caller::Guest(guest) = caller
        && exceeds(access, guest.record().handles().rights(handle))
    {
        return Err(Status::DENIED
            .because("a guest that may only read a region cannot let a child write it"));
    }
    domain::with(caller, domain, |domain, record| {
        set_rights(domain, record, handle, &region, access)
    })
}

/// Sets a domain's access to a region. Its descendants lose any access that it loses, and first.
fn set_rights(
    domain: &mut Domain,
    record: &Record,
    handle: Handle,
    region: &Arc<CRegion>,
    access: Access,
) -> Result {
    if exceeds(record.handles().rights(handle), access) {
        let children: Vec<_> = record.handles().made.children.keys().copied().collect();
        for child in children {
            domain::with_child(record, child, |domain, record| {
                let has_more = exceeds(record.handles().rights(handle), access);
                if has_more { set_rights(domain, record, handle, region, access) } else { Ok(()) }
            })?;
        }
    }
    domain.grant(&region.region, access)?;
    match access {
        Access::None => record.handles().given.remove(&handle),
        _ => record.handles().given.insert(handle, (region.clone(), access)),
    };
    Ok(())
}
