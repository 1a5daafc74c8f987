//! Policies.

use std::ffi::{OsStr, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;

use cofferdam::embed::{Interface, Key, Mutex, PolicyExt, Value};
use cofferdam::{OverBudget, Policy};

use super::duration;
use crate::caller::{Caller, shared};
use crate::nesting::Charge;
use crate::status::{Failure, Result, Status, invalid};
use crate::sys::{self, Out, Text};
use crate::table::Handle;

pub struct CPolicy {
    /// A policy that a guest has made never grants more than the guest has.
    policy: Mutex<Policy>,
    _charge: Option<Charge>,
}

shared!(CPolicy, b'P', "policy");

/// The policy as it is now. NULL is the default one.
pub fn current(caller: Caller, policy: Handle) -> Result<Policy> {
    Interface::C.adopt();
    match policy {
        Handle::NULL => bounded(caller, Policy::new()),
        _ => Ok(caller.get::<CPolicy>(policy)?.policy.lock().clone()),
    }
}

/// Lowers the limits of a guest's policy to the guest's own, and refuses grants that it lacks.
fn bounded(caller: Caller, policy: Policy) -> Result<Policy> {
    match caller {
        Caller::Host => Ok(policy),
        Caller::Guest(guest) => policy.within(&guest.record().image.policy).map_err(excessive),
    }
}

pub fn excessive(why: String) -> Failure {
    Status::DENIED.because(format!("a guest's child can have no more than the guest: {why}"))
}

fn publish(caller: Caller, to: Out<Handle>, policy: Policy) -> Result {
    caller.publish(to, CPolicy { policy: Mutex::new(policy), _charge: caller.charge(0, 1)? })
}

/// A change that fails leaves the policy as it was.
fn change(caller: Caller, policy: Handle, edit: impl FnOnce(Policy) -> Policy) -> Result {
    try_to_change(caller, policy, |policy| Ok(edit(policy)))
}

fn try_to_change(
    caller: Caller,
    policy: Handle,
    edit: impl FnOnce(Policy) -> Result<Policy>,
) -> Result {
    let object = caller.get::<CPolicy>(policy)?;
    let mut policy = object.policy.lock();
    *policy = bounded(caller, edit(policy.clone())?)?;
    Ok(())
}

pub fn new(caller: Caller, policy: Out<Handle>) -> Result {
    publish(caller, policy, current(caller, Handle::NULL)?)
}

pub fn load(caller: Caller, policy: Handle, path: Text) -> Result {
    caller.host_only("read a policy file")?;
    let path = path.path()?;
    try_to_change(caller, policy, |policy| Ok(policy.with_file(path)?))
}

pub fn parse(caller: Caller, toml: Text, policy: Out<Handle>) -> Result {
    // With `pass_env`, the text could ask for the host's environment.
    caller.host_only("parse a policy")?;
    let toml = toml.get()?;
    let toml = toml.to_str().map_err(|_| invalid("the policy is not UTF-8"))?;
    publish(caller, policy, Policy::from_toml(toml)?)
}

fn set(caller: Caller, policy: Handle, key: Key, value: Value) -> Result {
    try_to_change(caller, policy, |policy| policy.set(key, value).map_err(invalid))
}

pub fn flag(caller: Caller, policy: Handle, key: Key) -> Result {
    set(caller, policy, key, Value::On)
}

/// Sets an option that is a path or a name.
pub fn text(caller: Caller, policy: Handle, text: Text, key: Key) -> Result {
    set(caller, policy, key, key.spec().kind.parse(text.path()?).map_err(invalid)?)
}

pub fn core_directory(caller: Caller, policy: Handle, path: Text) -> Result {
    caller.host_only("choose where core files go")?;
    text(caller, policy, path, Key::CoreDirectory)
}

pub fn limit<T>(caller: Caller, policy: Handle, limit: T, set: fn(Policy, T) -> Policy) -> Result {
    change(caller, policy, |policy| set(policy, limit))
}

pub fn env(caller: Caller, policy: Handle, name: Text, value: Text) -> Result {
    let (name, value) = (name.path()?, value.get()?);
    change(caller, policy, |policy| policy.env(name, OsStr::from_bytes(value.to_bytes())))
}

pub fn descriptor(caller: Caller, policy: Handle, number: c_int, fd: c_int) -> Result {
    caller.host_only("give a descriptor")?;
    let number = u16::try_from(number)
        .map_err(|_| invalid(format!("a guest's descriptors are 0 to 65535, not {number}")))?;
    let file = sys::duplicate(fd)?;
    change(caller, policy, |policy| policy.descriptor(number, file))
}

pub fn timeout(caller: Caller, policy: Handle, seconds: f64) -> Result {
    let timeout = duration(seconds)?;
    change(caller, policy, |policy| policy.timeout(timeout))
}

pub fn fault_budget(
    caller: Caller,
    policy: Handle,
    faults: usize,
    seconds: f64,
    then: c_uint,
) -> Result {
    let period = duration(seconds)?;
    let then = match then {
        1 => OverBudget::Reload,
        2 => OverBudget::Refuse,
        _ => return Err(invalid("`then` must be COFFERDAM_RELOAD or COFFERDAM_REFUSE")),
    };
    change(caller, policy, |policy| policy.fault_budget(faults, period, then))
}
