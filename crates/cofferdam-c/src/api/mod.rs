//! The body of each exported function. `cofferdam.h` says what they do.

pub mod call;
pub mod callback;
pub mod canceller;
pub mod checkpoint;
pub mod data;
pub mod domain;
pub mod failure;
pub mod image;
pub mod isolate;
pub mod metrics;
pub mod policy;
pub mod pool;
pub mod program;
pub mod region;
pub mod seal;
pub mod shadow_stack;
pub mod stack;
pub mod vault;

use std::time::Duration;

use cofferdam::Refusal;

use crate::caller::Caller;
use crate::status::{Result, invalid};

pub fn reinstall_signal_handlers(caller: Caller) -> Result {
    caller.host_only("install signal handlers")?;
    Ok(cofferdam::reinstall_signal_handlers()?)
}

fn duration(seconds: f64) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0);
    duration.ok_or_else(|| invalid(format!("{seconds} is not a number of seconds above zero")))
}

fn lines(refusals: &[Refusal]) -> String {
    refusals.iter().map(|refusal| format!("{refusal}\n")).collect()
}
