//! Domains: their handles and their settings.

use std::ffi::c_uint;
use std::sync::{Mutex, PoisonError};

use cofferdam::embed::PolicyExt;
use cofferdam::{Access, Domain};

use super::image::CImage;
use super::{duration, lines, policy};
use crate::caller::Caller;
use crate::nesting::{CDomain, Flags, Record};
use crate::signature::Signature;
use crate::status::Result;
use crate::sys::activation::{self, Activation};
use crate::sys::{Out, Text};
use crate::table::{Handle, Table};
use crate::value::{CFunction, CPtr};

/// The mutex is never locked. It only tells the compiler that the table may be shared.
pub static TABLE: Table<Mutex<CDomain>> = Table::new(b'D', "domain");

/// Runs `body` on one of the caller's domains, even one that is waiting for a callback on this
/// thread.
#[inline(always)]
pub fn with<R>(
    caller: Caller,
    handle: Handle,
    body: impl FnOnce(&mut Domain, &Record) -> Result<R>,
) -> Result<R> {
    activation::find(
        |waiting| is_named(waiting, caller, handle),
        |waiting| match (waiting, caller) {
            (None, Caller::Host) => TABLE.with_mut(handle, |owned| {
                owned.get_mut().unwrap_or_else(PoisonError::into_inner).run(body)
            }),
            (None, Caller::Guest(parent)) => with_child(parent.record(), handle, body),
            (Some(waiting), _) => {
                let record = waiting.record();
                waiting.borrow(|domain| record.run(domain, |domain| body(domain, record)))
            }
        },
    )
}

#[inline]
fn is_named(waiting: &Activation, caller: Caller, handle: Handle) -> bool {
    waiting.record().handle() == handle && waiting.record().is_made_by(caller)
}

#[inline(never)]
pub fn with_child<R>(
    parent: &Record,
    handle: Handle,
    body: impl FnOnce(&mut Domain, &Record) -> Result<R>,
) -> Result<R> {
    let mut child = take_child(parent, handle)?;
    let outcome = child.run(body);
    parent.handles().made.children.insert(handle, Some(child));
    outcome
}

fn take_child(parent: &Record, handle: Handle) -> Result<CDomain> {
    let mut handles = parent.handles();
    let entry = handles.made.children.get_mut(&handle).ok_or_else(|| TABLE.bad(handle))?;
    entry.take().ok_or_else(|| TABLE.busy())
}

pub fn publish(caller: Caller, to: Out<Handle>, owned: CDomain) -> Result {
    let record = owned.record.clone();
    match caller {
        Caller::Host => record.set_handle(TABLE.insert(Mutex::new(owned))?),
        Caller::Guest(guest) => {
            guest.record().handles().made.children.insert(record.handle(), Some(owned));
        }
    }
    to.write(record.handle())
}

pub fn remove(caller: Caller, handle: Handle) -> Result<CDomain> {
    let Caller::Guest(guest) = caller else {
        return Ok(TABLE.remove(handle)?.into_inner().unwrap_or_else(PoisonError::into_inner));
    };
    let child = take_child(guest.record(), handle)?;
    guest.record().handles().made.children.remove(&handle);
    Ok(child)
}

pub fn new(caller: Caller, image: Handle, flags: c_uint, domain: Out<Handle>) -> Result {
    let (image, flags) = (caller.get::<CImage>(image)?, Flags::new(flags)?);
    publish(caller, domain, CDomain::new(caller, image.image.spawn()?, &image, flags)?)
}

pub fn free(caller: Caller, domain: Handle) -> Result {
    remove(caller, domain).map(drop)
}

pub fn set_flags(caller: Caller, domain: Handle, flags: c_uint) -> Result {
    with(caller, domain, |domain, record| {
        record.set_flags(domain, Flags::new(flags)?);
        Ok(())
    })
}

pub fn set_timeout(caller: Caller, domain: Handle, seconds: f64) -> Result {
    let timeout = (seconds != f64::INFINITY).then(|| duration(seconds)).transpose()?;
    with(caller, domain, |domain, _| {
        domain.set_timeout(timeout);
        Ok(())
    })
}

pub fn timeout(caller: Caller, domain: Handle, seconds: Out<f64>) -> Result {
    let timeout = with(caller, domain, |domain, _| Ok(domain.timeout()))?;
    seconds.write(timeout.map_or(f64::INFINITY, |timeout| timeout.as_secs_f64()))
}

pub fn set_memory_limit(caller: Caller, domain: Handle, bytes: u64) -> Result {
    with(caller, domain, |domain, record| {
        record.account.set_limit(bytes);
        domain.set_memory_limit(bytes);
        Ok(())
    })
}

pub fn set_pinned(caller: Caller, domain: Handle, pinned: u8) -> Result {
    caller.host_only("pin a domain")?;
    with(caller, domain, |domain, _| Ok(domain.set_pinned(pinned != 0)?))
}

pub fn engine(caller: Caller, domain: Handle, name: Out<u64>) -> Result {
    caller.give_text(name, with(caller, domain, |domain, _| Ok(domain.engine()))?.name().as_bytes())
}

pub fn give_image(caller: Caller, domain: Handle, image: Handle) -> Result {
    let given = caller.get::<CImage>(image)?;
    with(caller, domain, |_, record| {
        given.policy.check_within(&record.image.policy).map_err(policy::excessive)?;
        record.handles().given.insert(image, (given, Access::None));
        Ok(())
    })
}

pub fn refusals(caller: Caller, domain: Handle, text: Out<u64>) -> Result {
    let refusals = with(caller, domain, |domain, _| Ok(lines(domain.refusals())))?;
    caller.give_text(text, refusals.as_bytes())
}

pub fn function(
    caller: Caller,
    domain: Handle,
    name: Text,
    signature: Text,
    function: Out<CFunction>,
) -> Result {
    let (name, signature) = (name.name()?, Signature::read(caller, signature)?);
    let code = with(caller, domain, |domain, _| Ok(domain.function::<fn()>(&name)?))?;
    function.write(signature.function(code.as_ptr()))
}

pub fn variable(caller: Caller, domain: Handle, name: Text, ptr: Out<CPtr>) -> Result {
    let name = name.name()?;
    ptr.write(with(caller, domain, |domain, _| Ok(domain.variable::<u8>(&name)?))?.into())
}
