//! Domains: their handles and their settings.

use std::ffi::c_uint;
use std::sync::{Mutex, PoisonError};

use cofferdam::{Access, Domain};

use super::image::CImage;
use super::{duration, lines, policy};
use crate::caller::Caller;
use crate::nesting::{Flags, Held, Record};
use crate::signature::Signature;
use crate::status::Result;
use crate::sys::loan::{self, Loan};
use crate::sys::{Nullable, Required, Text};
use crate::table::{Handle, Table};
use crate::value::{CFunction, CPtr};

/// The mutex is never locked. It only tells the compiler that the table may be shared.
pub static TABLE: Table<Mutex<Held>> = Table::new(b'D', "domain");

/// Lends `body` a domain of the caller's, which may be waiting for a callback on this thread.
#[inline(always)]
pub fn with<R>(
    caller: Caller,
    handle: Handle,
    body: impl FnOnce(&mut Domain, &Record) -> Result<R>,
) -> Result<R> {
    loan::find(
        |loan| is_named(loan, caller, handle),
        |loan| match (loan, caller) {
            (None, Caller::Host) => TABLE.with_mut(handle, |held| {
                held.get_mut().unwrap_or_else(PoisonError::into_inner).run(body)
            }),
            (None, Caller::Guest(parent)) => with_child(parent.record(), handle, body),
            (Some(loan), _) => {
                let record = loan.record();
                loan.borrow(|domain| record.run(domain, |domain| body(domain, record)))
            }
        },
    )
}

#[inline]
fn is_named(loan: &Loan, caller: Caller, handle: Handle) -> bool {
    loan.record().handle() == handle && loan.record().is_made_by(caller)
}

#[inline(never)]
pub fn with_child<R>(
    parent: &Record,
    handle: Handle,
    body: impl FnOnce(&mut Domain, &Record) -> Result<R>,
) -> Result<R> {
    let mut child = take_child(parent, handle)?;
    let outcome = child.run(body);
    parent.holdings().made.children.insert(handle, Some(child));
    outcome
}

fn take_child(parent: &Record, handle: Handle) -> Result<Held> {
    let mut holdings = parent.holdings();
    let place = holdings.made.children.get_mut(&handle).ok_or_else(|| TABLE.bad(handle))?;
    place.take().ok_or_else(|| TABLE.busy())
}

pub fn publish(caller: Caller, to: Required<Handle>, held: Held) -> Result {
    let record = held.record.clone();
    match caller {
        Caller::Host => record.set_handle(TABLE.insert(Mutex::new(held))?),
        Caller::Guest(loan) => {
            loan.record().holdings().made.children.insert(record.handle(), Some(held));
        }
    }
    caller.write(to, record.handle())
}

pub fn remove(caller: Caller, handle: Handle) -> Result<Held> {
    let Caller::Guest(loan) = caller else {
        return Ok(TABLE.remove(handle)?.into_inner().unwrap_or_else(PoisonError::into_inner));
    };
    let child = take_child(loan.record(), handle)?;
    loan.record().holdings().made.children.remove(&handle);
    Ok(child)
}

pub fn new(caller: Caller, image: Handle, flags: c_uint, domain: Required<Handle>) -> Result {
    let (image, flags) = (caller.get::<CImage>(image)?, Flags::new(flags)?);
    publish(caller, domain, Held::new(caller, image.image.spawn()?, &image, flags)?)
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

pub fn engine(caller: Caller, domain: Handle, name: Required<Nullable<u8>>) -> Result {
    caller.give_text(name, with(caller, domain, |domain, _| Ok(domain.engine()))?.name().as_bytes())
}

pub fn give_image(caller: Caller, domain: Handle, image: Handle) -> Result {
    let given = caller.get::<CImage>(image)?;
    with(caller, domain, |_, record| {
        given.policy.check_within(&record.image.policy).map_err(policy::excessive)?;
        record.holdings().given.insert(image, (given, Access::None));
        Ok(())
    })
}

pub fn refusals(caller: Caller, domain: Handle, text: Required<Nullable<u8>>) -> Result {
    let refusals = with(caller, domain, |domain, _| Ok(lines(domain.refusals())))?;
    caller.give_text(text, refusals.as_bytes())
}

pub fn function(
    caller: Caller,
    domain: Handle,
    name: Text,
    signature: Text,
    function: Required<CFunction>,
) -> Result {
    let (name, signature) = (caller.name(name)?, Signature::read(caller, signature)?);
    let code = with(caller, domain, |domain, _| Ok(domain.function::<fn()>(&name)?))?;
    caller.write(function, signature.function(code.as_ptr()))
}

pub fn variable(caller: Caller, domain: Handle, name: Text, ptr: Required<CPtr>) -> Result {
    let name = caller.name(name)?;
    caller.write(ptr, with(caller, domain, |domain, _| Ok(domain.variable::<u8>(&name)?))?.into())
}
