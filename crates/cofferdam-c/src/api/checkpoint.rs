//! Checkpoints and set-ups.

use std::ffi::c_uint;
use std::sync::Arc;

use cofferdam::embed::DomainExt;
use cofferdam::{Checkpoint, Domain};

use super::domain;
use super::image::CImage;
use crate::caller::{Caller, shared};
use crate::nesting::{Charge, Flags, Held, Record};
use crate::routine::Routine;
use crate::status::{Failure, Result, invalid};
use crate::sys::{Code, Nullable, Required, loan};
use crate::table::Handle;
use crate::value::{CPtr, with_room};

pub struct CCheckpoint {
    checkpoint: Checkpoint,
    image: Arc<CImage>,
    /// Shared with the domains that roll back to it.
    charge: Option<Arc<Charge>>,
}

shared!(CCheckpoint, b'C', "checkpoint");

/// Has `freeze` take a checkpoint, and gives the caller a handle to it if it wants one.
fn keep(
    caller: Caller,
    domain: Handle,
    to: Nullable<Handle>,
    freeze: impl FnOnce(&mut Domain, &Record) -> Result<Checkpoint>,
) -> Result {
    let kept = domain::with(caller, domain, |domain, record| {
        let reserved = caller.charge(domain.memory(), 1)?;
        let checkpoint = freeze(domain, record)?;
        // A set-up may have made it larger, and it is too late to refuse.
        let charge = reserved.map(|charge| Arc::new(charge.grown_to(domain.memory())));
        record.holdings().checkpoint.clone_from(&charge);
        Ok(CCheckpoint { checkpoint, image: record.image.clone(), charge })
    })?;
    if to.is_null() { Ok(()) } else { caller.publish(to, kept) }
}

pub fn take(caller: Caller, domain: Handle, checkpoint: Nullable<Handle>) -> Result {
    keep(caller, domain, checkpoint, |domain, _| Ok(domain.checkpoint()?))
}

pub fn rollback(caller: Caller, domain: Handle) -> Result {
    domain::with(caller, domain, |domain, _| Ok(domain.rollback()?))
}

pub fn set_up(
    caller: Caller,
    domain: Handle,
    set_up: Code,
    context: u64,
    checkpoint: Nullable<Handle>,
) -> Result {
    let routine = Routine::new(caller, set_up, context)?;
    keep(caller, domain, checkpoint, |domain, record| {
        let image = record.image.clone();
        Ok(domain
            .set_up(move |domain| run(&routine, &image, domain).map_err(Failure::into_error))?)
    })
}

fn run(routine: &Routine, image: &Arc<CImage>, domain: &mut Domain) -> Result<CPtr> {
    // After a reload, a checkpoint repeats its set-ups in a domain that it has yet to return.
    let record = match Record::of(domain) {
        Some(record) => record,
        None => routine.as_author(|author| Record::attach(author, domain, image))?,
    };
    let args = |_: &mut [u8], output| [record.handle().0, output, routine.context, 0];
    with_room(size_of::<CPtr>(), |output| {
        record.run(domain, |domain| loan::lend(domain, &record, |_| routine.run(output, args)))?;
        Ok(bytemuck::pod_read_unaligned(output))
    })
}

pub fn set_up_output(caller: Caller, domain: Handle, output: Required<CPtr>) -> Result {
    let latest = domain::with(caller, domain, |domain, _| {
        domain.set_up_output().copied().map_err(|_| invalid("the domain has had no set-up"))
    })?;
    caller.write(output, latest)
}

pub fn spawn(
    caller: Caller,
    checkpoint: Handle,
    flags: c_uint,
    domain: Required<Handle>,
) -> Result {
    let (from, flags) = (caller.get::<CCheckpoint>(checkpoint)?, Flags::new(flags)?);
    let held = Held::new(caller, from.checkpoint.spawn()?, &from.image, flags)?;
    held.record.holdings().checkpoint.clone_from(&from.charge);
    domain::publish(caller, domain, held)
}
