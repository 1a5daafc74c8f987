//! Policies.

use std::ffi::{OsStr, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;

use cofferdam::embed::{Interface, Mutex};
use cofferdam::{OverBudget, Policy};

use super::duration;
use crate::caller::{Caller, shared};
use crate::nesting::Charge;
use crate::status::{Failure, Result, Status, invalid};
use crate::sys::{self, Required, Text};
use crate::table::Handle;

pub struct CPolicy {
    /// A guest's is never more than its own.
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

fn bounded(caller: Caller, policy: Policy) -> Result<Policy> {
    match caller {
        Caller::Host => Ok(policy),
        Caller::Guest(loan) => within(policy, &loan.record().image.policy),
    }
}

/// Cuts a child's limits down to its parent's, and refuses grants that the parent has not.
pub fn within(child: Policy, parent: &Policy) -> Result<Policy> {
    child.within(parent).map_err(excessive)
}

pub fn excessive(why: String) -> Failure {
    Status::DENIED.because(format!("a guest's child can have no more than the guest: {why}"))
}

fn publish(caller: Caller, to: Required<Handle>, policy: Policy) -> Result {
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

pub fn new(caller: Caller, policy: Required<Handle>) -> Result {
    publish(caller, policy, current(caller, Handle::NULL)?)
}

pub fn load(caller: Caller, policy: Handle, path: Text) -> Result {
    caller.host_only("read a policy file")?;
    let path = caller.path(path)?;
    try_to_change(caller, policy, |policy| Ok(policy.with_file(path)?))
}

pub fn parse(caller: Caller, toml: Text, policy: Required<Handle>) -> Result {
    // It can ask for the host's environment.
    caller.host_only("parse a policy")?;
    let toml = caller.text(toml)?;
    let toml = str::from_utf8(&toml).map_err(|_| invalid("the policy is not UTF-8"))?;
    publish(caller, policy, Policy::from_toml(toml)?)
}

pub fn engine(caller: Caller, policy: Handle, name: Text) -> Result {
    let engine = caller.name(name)?.parse()?;
    change(caller, policy, |policy| policy.engine(engine))
}

pub fn read(caller: Caller, policy: Handle, path: Text) -> Result {
    let path = caller.path(path)?;
    change(caller, policy, |policy| policy.read(path))
}

pub fn write(caller: Caller, policy: Handle, path: Text) -> Result {
    let path = caller.path(path)?;
    change(caller, policy, |policy| policy.write(path))
}

pub fn hide(caller: Caller, policy: Handle, path: Text) -> Result {
    let path = caller.path(path)?;
    change(caller, policy, |policy| policy.hide(path))
}

pub fn preset(caller: Caller, policy: Handle, name: Text) -> Result {
    let preset = caller.name(name)?.parse()?;
    change(caller, policy, |policy| policy.preset(preset))
}

pub fn discard_output(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::discard_output)
}

pub fn env(caller: Caller, policy: Handle, name: Text, value: Text) -> Result {
    let (name, value) = (caller.path(name)?, caller.text(value)?);
    change(caller, policy, |policy| policy.env(name, OsStr::from_bytes(&value)))
}

pub fn scratch_directory(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::scratch_directory)
}

pub fn descriptor(caller: Caller, policy: Handle, number: c_int, fd: c_int) -> Result {
    caller.host_only("give a descriptor")?;
    let number = u16::try_from(number)
        .map_err(|_| invalid(format!("a guest's descriptors are 0 to 65535, not {number}")))?;
    let file = sys::duplicate(fd)?;
    change(caller, policy, |policy| policy.descriptor(number, file))
}

pub fn allow_all(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::and_all_files_and_network)
}

pub fn private(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::private)
}

pub fn allow_swap(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::allow_swap)
}

pub fn check_return_addresses(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::check_return_addresses)
}

pub fn strict_inspection(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::strict_inspection)
}

pub fn allow_reading_host(caller: Caller, policy: Handle) -> Result {
    change(caller, policy, Policy::dangerously_allow_reading_host_memory)
}

pub fn timeout(caller: Caller, policy: Handle, seconds: f64) -> Result {
    let timeout = duration(seconds)?;
    change(caller, policy, |policy| policy.timeout(timeout))
}

pub fn memory(caller: Caller, policy: Handle, bytes: u64) -> Result {
    change(caller, policy, |policy| policy.memory(bytes))
}

pub fn stack(caller: Caller, policy: Handle, bytes: u64) -> Result {
    change(caller, policy, |policy| policy.stack(bytes))
}

pub fn max_mappings(caller: Caller, policy: Handle, count: usize) -> Result {
    change(caller, policy, |policy| policy.max_mappings(count))
}

pub fn max_descriptors(caller: Caller, policy: Handle, count: usize) -> Result {
    change(caller, policy, |policy| policy.max_descriptors(count))
}

pub fn max_threads(caller: Caller, policy: Handle, count: usize) -> Result {
    change(caller, policy, |policy| policy.max_threads(count))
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
