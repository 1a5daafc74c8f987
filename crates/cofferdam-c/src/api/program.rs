//! Whole programs.

use std::ffi::c_int;

use cofferdam::embed::Mutex;
use cofferdam::{Program, Signaller};

use super::{lines, policy};
use crate::caller::{Caller, shared};
use crate::status::{Result, invalid};
use crate::sys::{Argv, Out};
use crate::table::Handle;

pub struct CProgram {
    /// `None` once the program has started.
    program: Mutex<Option<Program>>,
    signaller: Signaller,
    refusals: Mutex<String>,
}

shared!(CProgram, b'G', "program");

pub fn new(caller: Caller, argv: Argv, to: Out<Handle>) -> Result {
    caller.host_only("run a program")?;
    let args = argv.get()?;
    let (name, args) = args.split_first().ok_or_else(|| invalid("`argv` names no program"))?;
    let mut program = Program::new(name).args(args);
    let signaller = program.signaller()?;
    caller.publish(
        to,
        CProgram { program: Mutex::new(Some(program)), signaller, refusals: Mutex::default() },
    )
}

pub fn run(caller: Caller, program: Handle, policy: Handle, exit_status: Out<c_int>) -> Result {
    let (object, policy) = (caller.get::<CProgram>(program)?, policy::current(caller, policy)?);
    let program = object.program.lock().take();
    let ending = program.ok_or_else(|| invalid("the program has run: make another"))?.run(&policy);
    *object.refusals.lock() =
        lines(ending.as_ref().map_or_else(|it| it.refusals(), |it| &it.refusals));
    exit_status.write(ending?.status)
}

pub fn signal(caller: Caller, program: Handle, signal: c_int) -> Result {
    if !(1..=64).contains(&signal) {
        return Err(invalid(format!("signals are 1 to 64, not {signal}")));
    }
    caller.get::<CProgram>(program).map(|program| program.signaller.send(signal))
}

pub fn refusals(caller: Caller, program: Handle, text: Out<u64>) -> Result {
    let refusals = caller.get::<CProgram>(program)?.refusals.lock().clone();
    caller.give_text(text, refusals.as_bytes())
}
