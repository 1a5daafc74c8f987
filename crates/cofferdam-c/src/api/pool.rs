//! Pools. A guest has one core and must not block it, so they are the host's alone.

use cofferdam::Pool;

use super::domain;
use crate::caller::{Caller, shared};
use crate::nesting::Held;
use crate::routine::Routine;
use crate::status::{Failure, Result, Status};
use crate::sys::{Code, Required};
use crate::table::Handle;
use crate::value::with_room;

shared!(Pool, b'L', "pool");

pub fn new(
    caller: Caller,
    capacity: usize,
    make: Code,
    context: u64,
    pool: Required<Handle>,
) -> Result {
    let maker = maker(caller, make, context)?;
    let spawn = move || run(&maker).and_then(Held::into_reset_domain).map_err(Failure::into_error);
    caller.publish(pool, Pool::new(capacity, spawn)?)
}

pub fn new_keeping_state(
    caller: Caller,
    capacity: usize,
    make: Code,
    context: u64,
    pool: Required<Handle>,
) -> Result {
    let maker = maker(caller, make, context)?;
    let spawn = move || run(&maker).and_then(Held::into_domain).map_err(Failure::into_error);
    caller.publish(pool, Pool::keeping_state(capacity, spawn)?)
}

fn maker(caller: Caller, make: Code, context: u64) -> Result<Routine> {
    caller.host_only("make a pool")?;
    Routine::new(caller, make, context)
}

fn run(maker: &Routine) -> Result<Held> {
    with_room(size_of::<Handle>(), |made| {
        let outcome = maker.run(made, |_, address| [address, maker.context, 0, 0]);
        // One that fails halfway leaves us its domain all the same.
        let held = domain::remove(Caller::Host, bytemuck::pod_read_unaligned(made));
        outcome.and(held)
    })
}

pub fn lease(caller: Caller, pool: Handle, domain: Required<Handle>) -> Result {
    domain::publish(caller, domain, Held::leased(caller.get::<Pool>(pool)?.lease()?))
}

pub fn try_lease(caller: Caller, pool: Handle, domain: Required<Handle>) -> Result {
    let lease = caller.get::<Pool>(pool)?.try_lease()?;
    let lease =
        lease.ok_or_else(|| Status::BUSY.because("all of the pool's domains are in use"))?;
    domain::publish(caller, domain, Held::leased(lease))
}
