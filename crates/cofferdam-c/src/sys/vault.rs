//! The uses of a vault for which the host's C code answers.

use std::ptr::{self, NonNull};

use cofferdam::{Access, Domain, Ptr, Vault, VaultBuilder};

use super::{BytesUser, HostFunction, Parameter};
use crate::caller::Caller;
use crate::status::{Result, invalid};
use crate::value::Span;

/// A `cofferdam_span` of pages that the host gives to a vault. A guest's gives nothing.
pub struct Pages(Option<NonNull<[u8]>>);

impl Parameter for Pages {
    type Raw = Span;
    type Checked<'a> = Self;

    unsafe fn check(caller: Caller, span: &Span, (): (), _: &'static str) -> Result<Self> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut(span.address as usize));
        let start = start.filter(|_| matches!(caller, Caller::Host));
        Ok(Self(start.map(|start| NonNull::slice_from_raw_parts(start, span.size))))
    }
}

impl Pages {
    pub fn adopt(self, builder: &VaultBuilder, access: Access) -> Result<Vault> {
        let pages = self.0.ok_or_else(|| invalid("the memory to adopt is NULL"))?;
        // SAFETY: the promise of `check`: the header asks the host for what `adopt` asks.
        Ok(unsafe { builder.adopt(pages, access) }?)
    }
}

/// Opens the vault while the host's function runs.
#[inline]
pub fn with_open(vault: &Vault, is_writable: bool, user: &HostFunction<BytesUser>) -> Result {
    // SAFETY: the bytes are the vault's, which is open meanwhile.
    let call = || unsafe { user.call(vault.as_ptr().cast(), vault.len()) };
    Ok(vault.with_raw(is_writable, call)?)
}

/// Wipes and frees the block at `offset`.
pub fn free_block(vault: &Vault, offset: usize) -> Result {
    // SAFETY: only C reaches the bytes of a vault that has a handle, and the header leaves races on
    // them to the host, as for any other memory.
    Ok(unsafe { vault.alias() }.free(offset)?)
}

/// Lets a domain write to the vault while `scope` runs.
pub fn grant_writable(
    domain: &mut Domain,
    vault: &Vault,
    scope: impl FnOnce(&mut Domain, Ptr<u8>) -> cofferdam::Result<()>,
) -> Result {
    // SAFETY: as in `free_block`.
    Ok(domain.with_vault_mut(&mut unsafe { vault.alias() }, scope)?)
}
