//! Checkpoints and set-ups.

use std::ffi::c_uint;
use std::sync::Arc;

use bytemuck::Zeroable;
use cofferdam::embed::DomainExt;
use cofferdam::{Checkpoint, Domain};

use super::domain;
use super::image::CImage;
use crate::caller::{Caller, shared};
use crate::nesting::{CDomain, Charge, Flags, Record};
use crate::routine::Routine;
use crate::status::{Failure, Result, invalid};
use crate::sys::{DomainUser, Function, Out, activation};
use crate::table::Handle;
use crate::value::{CPtr, with_scratch};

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
    to: Option<Out<Handle>>,
    freeze: impl FnOnce(&mut Domain, &Record) -> Result<Checkpoint>,
) -> Result {
    let kept = domain::with(caller, domain, |domain, record| {
        let reserved = caller.charge(domain.memory(), 1)?;
        let checkpoint = freeze(domain, record)?;
        // A set-up may have made the domain larger, but it is too late to refuse.
        let charge = reserved.map(|charge| Arc::new(charge.grown_to(domain.memory())));
        record.handles().checkpoint.clone_from(&charge);
        Ok(CCheckpoint { checkpoint, image: record.image.clone(), charge })
    })?;
    to.map_or(Ok(()), |to| caller.publish(to, kept))
}

pub fn take(caller: Caller, domain: Handle, checkpoint: Option<Out<Handle>>) -> Result {
    keep(caller, domain, checkpoint, |domain, _| Ok(domain.checkpoint()?))
}

pub fn commit(caller: Caller, domain: Handle) -> Result {
    domain::with(caller, domain, |domain, record| {
        // The committed pages are a second copy, as a checkpoint's are.
        let charge = caller.charge(domain.memory(), 1)?;
        domain.commit()?;
        record.handles().checkpoint = charge.map(Arc::new);
        Ok(())
    })
}

pub fn rollback(caller: Caller, domain: Handle) -> Result {
    domain::with(caller, domain, |domain, _| Ok(domain.rollback()?))
}

pub fn set_up(
    caller: Caller,
    domain: Handle,
    set_up: Function<DomainUser>,
    checkpoint: Option<Out<Handle>>,
) -> Result {
    let routine = Routine::new(caller, set_up)?;
    keep(caller, domain, checkpoint, |domain, record| {
        let image = record.image.clone();
        Ok(domain
            .set_up(move |domain| run(&routine, &image, domain).map_err(Failure::into_error))?)
    })
}

fn run(routine: &Routine<DomainUser>, image: &Arc<CImage>, domain: &mut Domain) -> Result<CPtr> {
    // After a reload, a checkpoint repeats its set-ups in a domain that it has yet to return.
    let record = match Record::of(domain) {
        Some(record) => record,
        None => routine.as_author(|author| Record::attach(author, domain, image))?,
    };
    let input = (record.handle(), CPtr::zeroed());
    with_scratch(size_of::<CPtr>(), |output| {
        record.run(domain, |domain| {
            activation::enter(domain, &record, |_| routine.run(&input, output))
        })?;
        Ok(bytemuck::pod_read_unaligned(output))
    })
}

pub fn set_up_output(caller: Caller, domain: Handle, output: Out<CPtr>) -> Result {
    let latest = domain::with(caller, domain, |domain, _| {
        domain.set_up_output().copied().map_err(|_| invalid("the domain has had no set-up"))
    })?;
    output.write(latest)
}

pub fn spawn(caller: Caller, checkpoint: Handle, flags: c_uint, domain: Out<Handle>) -> Result {
    let (from, flags) = (caller.get::<CCheckpoint>(checkpoint)?, Flags::new(flags)?);
    let owned = CDomain::new(caller, from.checkpoint.spawn()?, &from.image, flags)?;
    owned.record.handles().checkpoint.clone_from(&from.charge);
    domain::publish(caller, domain, owned)
}
