//! Failures that outlast the thread's next one, for languages whose errors are values.

use crate::caller::{Caller, shared};
use crate::last_error;
use crate::status::{Failure, Result, invalid};
use crate::sys::Out;
use crate::table::Handle;

shared!(Failure, b'F', "failure");

pub fn keep(caller: Caller, failure: Out<Handle>) -> Result {
    caller.host_only("keep a failure")?;
    let latest = last_error::latest().ok_or_else(|| invalid("this thread has had no failure"))?;
    caller.publish(failure, latest)
}

pub fn recall(caller: Caller, failure: Handle) -> Result {
    Err(Failure::clone(&*caller.get::<Failure>(failure)?))
}
