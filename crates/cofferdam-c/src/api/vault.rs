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
use crate::sys::{self, Address, BytesUser, DomainUser, Function, Out, Text, activation};
use crate::table::Handle;
use crate::value::{CPtr, Span, with_scratch};

const INTEGRITY_ONLY: c_uint = 1;
const ALLOW_SWAP: c_uint = 2;
const EXECUTE_ONLY: c_uint = 4;

shared!(Vault, b'V', "vault");

/// `cofferdam_vault_state`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    bytes: Span,
    /// The address of a static string.
    technique: u64,
    access: c_uint,
    has_key: c_int,
}

pub fn technique(name: Option<Text>) -> Result<Technique> {
    name.map_or(Ok(Technique::Auto), |name| Ok(name.name()?.parse()?))
}

pub fn builder(
    caller: Caller,
    name: Text,
    how: Option<Text>,
    flags: c_uint,
) -> Result<VaultBuilder> {
    caller.host_only("make a vault")?;
    if flags & !(INTEGRITY_ONLY | ALLOW_SWAP | EXECUTE_ONLY) != 0 {
        return Err(invalid(format!("{flags:#x} has bits that are not a vault's flags")));
    }
    let builder = Vault::builder(&name.name()?).technique(technique(how)?);
    let builder = if flags & INTEGRITY_ONLY == 0 { builder } else { builder.integrity_only() };
    let builder = if flags & EXECUTE_ONLY == 0 { builder } else { builder.execute_only() };
    Ok(if flags & ALLOW_SWAP == 0 { builder } else { builder.allow_swap() })
}

pub fn make(
    caller: Caller,
    name: Text,
    size: usize,
    technique: Option<Text>,
    flags: c_uint,
    vault: Out<Handle>,
) -> Result {
    caller.publish(vault, builder(caller, name, technique, flags)?.bytes(size)?)
}

pub fn from_file(
    caller: Caller,
    name: Text,
    path: Text,
    technique: Option<Text>,
    flags: c_uint,
    vault: Out<Handle>,
) -> Result {
    caller.publish(vault, builder(caller, name, technique, flags)?.file(path.path()?)?)
}

pub fn adopt(
    caller: Caller,
    name: Text,
    pages: sys::vault::Pages,
    access: c_uint,
    technique: Option<Text>,
    flags: c_uint,
    vault: Out<Handle>,
) -> Result {
    let builder = builder(caller, name, technique, flags)?;
    caller.publish(vault, pages.adopt(&builder, region::access(access)?)?)
}

#[inline]
pub fn with(caller: Caller, vault: Handle, writable: c_int, user: Function<BytesUser>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    sys::vault::with_open(&vault, writable != 0, &user.host_only("open a vault")?)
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
    let kept = take_scope(handle);
    let vault = caller.get::<Vault>(handle).or_else(|freed| kept.ok_or(freed))?;
    let advice = "close it on the thread that did (in Go, see runtime.LockOSThread)";
    vault.close_raw().map_err(|it| invalid(format!("{it}: {advice}")))
}

pub fn free(handle: Handle) -> Result {
    while let Some(vault) = take_scope(handle) {
        vault.close_raw()?;
    }
    Caller::Host.free::<Vault>(handle)
}

pub fn query(caller: Caller, vault: Handle, state: Out<State>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    let name = match vault.technique() {
        Technique::Keys => c"keys",
        Technique::Cipher => c"cipher",
        _ => c"pages",
    };
    let technique = name.as_ptr().expose_provenance() as u64;
    let access = region::number_of(vault.access());
    state.write(State { bytes: span(&vault), technique, access, has_key: vault.has_key().into() })
}

pub fn set_pinned(caller: Caller, vault: Handle, pinned: u8) -> Result {
    Ok(caller.get::<Vault>(vault)?.set_pinned(pinned != 0)?)
}

pub fn alloc(caller: Caller, vault: Handle, size: usize, block: Out<u64>) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    block.write(span(&vault).address + vault.alloc(size)?.start as u64)
}

pub fn release(caller: Caller, vault: Handle, block: Address) -> Result {
    let vault = caller.get::<Vault>(vault)?;
    sys::vault::free_block(&vault, block.get().wrapping_sub(span(&vault).address) as usize)
}

pub fn grant(
    caller: Caller,
    domain: Handle,
    vault: Handle,
    writable: c_int,
    user: Function<DomainUser>,
) -> Result {
    let (vault, routine) = (caller.get::<Vault>(vault)?, Routine::new(caller, user)?);
    domain::with(caller, domain, |domain, _| {
        let scope =
            |domain: &mut _, bytes| run(&routine, domain, bytes).map_err(Failure::into_error);
        match writable {
            0 => Ok(domain.with_vault(&vault, scope)?),
            _ => sys::vault::grant_writable(domain, &vault, scope),
        }
    })
}

fn run(routine: &Routine<DomainUser>, domain: &mut Domain, bytes: Ptr<u8>) -> Result {
    let record = Record::of(domain).expect("each domain that C has a handle to has a record");
    let input = (record.handle(), bytes.into());
    with_scratch(size_of::<CPtr>(), |block| {
        activation::enter(domain, &record, |_| routine.run(&input, block).map(drop))
    })
}

fn span(vault: &Vault) -> Span {
    Span { address: vault.as_ptr().cast::<u8>().expose_provenance() as u64, size: vault.len() }
}
