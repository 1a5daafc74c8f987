//! Stacks inside vaults, and threads that run on them.

use std::ffi::c_uint;
use std::thread::JoinHandle;

use cofferdam::VaultStack;

use super::vault;
use crate::caller::Caller;
use crate::status::{Result, Status};
use crate::sys::{Body, Function, Out, Text};
use crate::table::{Handle, Table};

static STACKS: Table<VaultStack> = Table::new(b'K', "stack");
static THREADS: Table<JoinHandle<cofferdam::Result<()>>> = Table::new(b'T', "thread");

pub fn new(
    caller: Caller,
    name: Text,
    size: usize,
    technique: Option<Text>,
    flags: c_uint,
    stack: Out<Handle>,
) -> Result {
    let made = vault::builder(caller, name, technique, flags)?.stack(size)?;
    stack.write(STACKS.insert(made)?)
}

pub fn free(caller: Caller, stack: Handle) -> Result {
    caller.host_only("use a stack")?;
    STACKS.remove(stack).map(drop)
}

pub fn run(_: Caller, stack: Handle, body: Function<Body>) -> Result {
    let body = body.host_only("use a stack")?;
    STACKS.with_mut(stack, |stack| Ok(stack.run(|| body.call())?))
}

pub fn spawn(_: Caller, stack: Handle, body: Function<Body>, thread: Out<Handle>) -> Result {
    let body = body.host_only("use a stack")?;
    let started = STACKS.remove(stack)?.spawn(move || body.call())?;
    thread.write(THREADS.insert(started)?)
}

pub fn join(caller: Caller, thread: Handle) -> Result {
    caller.host_only("use a stack")?;
    let outcome = THREADS.remove(thread)?.join();
    Ok(outcome.map_err(|_| Status::INTERNAL.because("the thread has panicked"))??)
}
