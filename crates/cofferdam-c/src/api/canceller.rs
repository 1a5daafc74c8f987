//! Ending a call from another thread.

use cofferdam::Canceller;

use super::domain;
use crate::caller::{Caller, shared};
use crate::status::Result;
use crate::sys::Out;
use crate::table::Handle;

shared!(Canceller, b'X', "canceller");

pub fn new(caller: Caller, domain: Handle, canceller: Out<Handle>) -> Result {
    // A guest could never cancel: none of its threads runs while its child does.
    caller.host_only("cancel calls")?;
    caller.publish(canceller, domain::with(caller, domain, |domain, _| Ok(domain.canceller()?))?)
}

pub fn cancel(caller: Caller, canceller: Handle) -> Result {
    caller.get::<Canceller>(canceller).map(|canceller| canceller.cancel())
}

pub fn cancel_all(caller: Caller, canceller: Handle) -> Result {
    caller.get::<Canceller>(canceller).map(|canceller| canceller.cancel_all())
}

pub fn withdraw(caller: Caller, canceller: Handle) -> Result {
    caller.get::<Canceller>(canceller).map(|canceller| canceller.withdraw())
}
