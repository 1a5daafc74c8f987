//! Pools. A guest must not block the thread that called it, so they are the host's alone.

use cofferdam::Pool;

use super::domain;
use crate::caller::{Caller, shared};
use crate::nesting::CDomain;
use crate::routine::Routine;
use crate::status::{Failure, Result, Status};
use crate::sys::{Function, Maker, Out};
use crate::table::Handle;
use crate::value::with_scratch;

shared!(Pool, b'L', "pool");

pub fn new(caller: Caller, capacity: usize, make: Function<Maker>, pool: Out<Handle>) -> Result {
    let maker = maker(caller, make)?;
    let spawn =
        move || run(&maker).and_then(CDomain::into_reset_domain).map_err(Failure::into_error);
    caller.publish(pool, Pool::new(capacity, spawn)?)
}

pub fn new_keeping_state(
    caller: Caller,
    capacity: usize,
    make: Function<Maker>,
    pool: Out<Handle>,
) -> Result {
    let maker = maker(caller, make)?;
    let spawn = move || run(&maker).and_then(CDomain::into_domain).map_err(Failure::into_error);
    caller.publish(pool, Pool::keeping_state(capacity, spawn)?)
}

fn maker(caller: Caller, make: Function<Maker>) -> Result<Routine<Maker>> {
    caller.host_only("make a pool")?;
    Routine::new(caller, make)
}

fn run(maker: &Routine<Maker>) -> Result<CDomain> {
    with_scratch(size_of::<Handle>(), |handle| {
        let outcome = maker.run(&(), handle);
        // A maker that fails halfway may have made a domain, which is ours to free.
        let made = domain::remove(Caller::Host, bytemuck::pod_read_unaligned(handle));
        outcome.and(made)
    })
}

pub fn lease(caller: Caller, pool: Handle, domain: Out<Handle>) -> Result {
    domain::publish(caller, domain, CDomain::leased(caller.get::<Pool>(pool)?.lease()?))
}

pub fn try_lease(caller: Caller, pool: Handle, domain: Out<Handle>) -> Result {
    let lease = caller.get::<Pool>(pool)?.try_lease()?;
    let lease =
        lease.ok_or_else(|| Status::BUSY.because("all of the pool's domains are in use"))?;
    domain::publish(caller, domain, CDomain::leased(lease))
}
