//! Vaults.

use std::cell::RefCell;
use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cofferdam::{Domain, Ptr, Technique, Vault, VaultBuilder};

use super::{domain, region};
use crate::caller::{Caller, shared};
use crate::nesting::Record;
use crate::routine::Routine;
use crate::status::{Failure, Result, invalid};
use crate::sys::{self, Code, Nullable, Pointer, Required, Text, loan};
use crate::table::Handle;
use crate::value::{CPtr, Span, with_room};

const INTEGRITY_ONLY: c_uint = 1;
const ALLOW_SWAP: c_uint = 2;

shared!(Vault, b'V', "vault");

/// `cofferdam_vault_state`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    bytes: Span,
    technique: Nullable<u8>,
    access: c_uint,
    padding: c_uint,
}

pub fn technique(caller: Caller, name: Nullable<u8>) -> Result<Technique> {
    if name.is_null() { Ok(Technique::Auto) } else { Ok(caller.name(name.cast())?.parse()?) }
}

pub fn builder(
    caller: Caller,
    name: Text,
    how: Nullable<u8>,
    flags: c_uint,
) -> Result<VaultBuilder> {
    caller.host_only("make a vault")?;
    if flags & !(INTEGRITY_ONLY | ALLOW_SWAP) != 0 {
        return Err(invalid(format!("{flags:#x} has bits that are not a vault's flags")));
    }
    let builder = Vault::builder(&caller.name(name)?).technique(technique(caller, how)?);
    let builder = if flags & INTEGRITY_ONLY == 0 { builder } else { builder.integrity_only() };
    Ok(if flags & ALLOW_SWAP == 0 { builder } else { builder.allow_swap() })
}

pub fn make(
    caller: Caller,
    name: Text,
    size: usize,
    technique: Nullable<u8>,
    flags: c_uint,
    vault: Required<Handle>,
) -> Result {
    caller.publish(vault, builder(caller, name, technique, flags)?.bytes(size)?)
}

pub fn from_file(
    caller: Caller,
    name: Text,
    path: Text,
    technique: Nullable<u8>,
    flags: c_uint,
    vault: Required<Handle>,
) -> Result {
    caller.publish(vault, builder(caller, name, technique, flags)?.file(caller.path(path)?)?)
}

pub fn adopt(
    caller: Caller,
    name: Text,
    pages: Span,
    access: c_uint,
    technique: Nullable<u8>,
    flags: c_uint,
    vault: Required<Handle>,
) -> Result {
    let builder = builder(caller, name, technique, flags)?;
    caller.publish(vault, sys::adopt(&builder, pages, region::access(access)?)?)
}

#[inline]
pub fn with(caller: Caller, vault: Handle, writable: c_int, user: Code, context: u64) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    let Span { data, size } = span(&vault);
    Ok(vault
        .with_raw(writable != 0, || user.run_in_host([data.address(), size as u64, context]))?)
}

thread_local! {
    /// This thread's scopes, which it can still close once another has freed the vault's handle.
    static OPEN: RefCell<Vec<(Handle, Arc<Vault>)>> = const { RefCell::new(Vec::new()) };
}

pub fn open(caller: Caller, handle: Handle, writable: c_int) -> Result {
    let vault = caller.get::<Vault>(handle)?;
    vault.open_raw(writable != 0)?;
    let _ = OPEN.try_with(|open| open.borrow_mut().push((handle, vault)));
    Ok(())
}

fn take_scope(handle: Handle) -> Option<Arc<Vault>> {
    let take = |open: &RefCell<Vec<(Handle, _)>>| {
        let mut open = open.borrow_mut();
        let index = open.iter().rposition(|(other, _)| *other == handle)?;
        Some(open.remove(index).1)
    };
    OPEN.try_with(take).ok()?
}

pub fn close(caller: Caller, handle: Handle) -> Result {
    caller.host_only("close a vault")?;
    let Some(vault) = take_scope(handle) else {
        let advice = "close it on the thread that did (in Go, see runtime.LockOSThread)";
        return caller
            .get::<Vault>(handle)?
            .close_raw()
            .map_err(|it| invalid(format!("{it}: {advice}")));
    };
    Ok(vault.close_raw()?)
}

pub fn free(handle: Handle) -> Result {
    while let Some(vault) = take_scope(handle) {
        vault.close_raw()?;
    }
    Caller::Host.free::<Vault>(handle)
}

pub fn query(caller: Caller, vault: Handle, state: Required<State>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    let name = match vault.technique() {
        Technique::Keys => c"keys",
        Technique::Cipher => c"cipher",
        _ => c"pages",
    };
    let technique = Pointer::from_caller(name.as_ptr().expose_provenance() as u64);
    let access = region::number_of(vault.access());
    caller.write(state, State { bytes: span(&vault), technique, access, padding: 0 })
}

pub fn set_pinned(caller: Caller, vault: Handle, pinned: u8) -> Result {
    Ok(caller.get::<Vault>(vault)?.set_pinned(pinned != 0)?)
}

pub fn alloc(caller: Caller, vault: Handle, size: usize, block: Required<Nullable<u8>>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    caller.write(block, span(&vault).data.add(vault.alloc(size)?.start))
}

pub fn release(caller: Caller, vault: Handle, block: Required<u8>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    let offset = block.address().wrapping_sub(span(&vault).data.address());
    Ok(sys::alias(&vault).free(offset as usize)?)
}

pub fn grant(
    caller: Caller,
    domain: Handle,
    vault: Handle,
    writable: c_int,
    user: Code,
    context: u64,
) -> Result {
    let (vault, routine) = (caller.get::<Vault>(vault)?, Routine::new(caller, user, context)?);
    domain::with(caller, domain, |domain, _| {
        let scope =
            |domain: &mut _, bytes| run(&routine, domain, bytes).map_err(Failure::into_error);
        match writable {
            0 => Ok(domain.with_vault(&vault, scope)?),
            _ => Ok(domain.with_vault_mut(&mut sys::alias(&vault), scope)?),
        }
    })
}

fn run(routine: &Routine, domain: &mut Domain, bytes: Ptr<u8>) -> Result {
    let record = Record::of(domain).expect("each domain that C has a handle to has a record");
    let args = |block: &mut [u8], address| {
        block.copy_from_slice(bytemuck::bytes_of(&CPtr::from(bytes)));
        [record.handle().0, address, routine.context, 0]
    };
    with_room(size_of::<CPtr>(), |block| loan::lend(domain, &record, |_| routine.run(block, args)))
}

fn span(vault: &Vault) -> Span {
    let data = Pointer::from_caller(vault.as_ptr().cast::<u8>().expose_provenance() as u64);
    Span { data, size: vault.len() }
}
