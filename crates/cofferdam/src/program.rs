//! Whole programs in a domain.

use std::ffi::OsString;
use std::sync::Arc;

use cofferdam_os::error::blame_refusal;
use cofferdam_runtime::loader::{Binary, script};
use cofferdam_runtime::monitor::alarm::Alarm;
use cofferdam_runtime::monitor::{Monitor, Role, Stop};
use cofferdam_runtime::policy::Inherited;

use crate::{Error, ErrorKind, Policy, Refusal, Result};

/// An unmodified program or `#!` script, to be run in a domain on the calling thread.
///
/// The program and the libraries that it links need no grant, and nor do files that it makes in
/// `/tmp` and removes again. It may start processes, and run any program that it can read.
///
/// ```
/// # use cofferdam::{Policy, Program};
/// let outcome = Program::new("test").args(["2", "-gt", "3"]).run(&Policy::new())?;
/// assert_eq!(outcome.status, 1);
/// # Ok::<(), cofferdam::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Program {
    args: Vec<OsString>,
    alarm: Option<Arc<Alarm>>,
    role: Role,
}

impl Program {
    /// A program by its path, or by a name to find on the host's `PATH`.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self { args: vec![program.into()], alarm: None, role: Role::Program }
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Lets the program stand for this whole process, as it does under `cofferdam run`. This is for
    /// a host that has no other work.
    ///
    /// The standard streams are then the program's, to read and to close. It can stop the process,
    /// lower its priority and change its group, and its record locks are the process's.
    pub fn take_over_process(mut self) -> Self {
        self.role = Role::Owner;
        self
    }

    /// A handle through which other threads can send the program signals.
    pub fn signaller(&mut self) -> Result<Signaller> {
        Ok(Signaller(self.alarm.get_or_insert_with(Alarm::new).clone()))
    }

    /// Runs the program until it exits. Any other ending is an error, and so is an exit after a
    /// [refusal](ErrorKind::Refused) that could have changed its work. The policy's timeout covers
    /// the whole run, and its [descriptors](Policy::descriptor) give the standard streams.
    pub fn run(self, policy: &Policy) -> Result<Outcome> {
        if self.role == Role::Owner {
            cofferdam_runtime::memory::installed::note_owner(policy);
        }
        let command = script::resolve(self.args)?;
        let binary = Binary::open(&command.binary)?;
        let policy = Inherited::now(policy).add_to(policy);
        let policy = Arc::new(command.scripts.into_iter().fold(policy, Policy::read));
        let real_path = std::fs::canonicalize(&command.binary).unwrap_or(command.binary.clone());
        let mut monitor = Monitor::new(&policy, self.role, Some(&real_path))?;
        if let Some(alarm) = self.alarm {
            monitor.control_mut().adopt_alarm(alarm);
        }
        let ending = match monitor.start_program(&binary, &command.binary, &command.args, &policy) {
            Ok(()) => run_to_end(&mut monitor),
            Err(error) => error,
        };
        monitor.abandon_shared_mutexes();
        let ending = blame_refusal(monitor.dump_core(ending, false));
        match (ending.kind(), ending.exit_status()) {
            (ErrorKind::Exited, Some(status)) => {
                let child_reports = ending.child_reports().to_vec();
                Ok(Outcome { status, refusals: ending.refusals().to_vec(), child_reports })
            }
            _ => Err(ending),
        }
    }
}

/// The result of a [`Program`] that has exited.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The exit status, from 0 to 255.
    pub status: i32,
    /// What the program was recently refused and could do without, oldest first.
    pub refusals: Vec<Refusal>,
    /// The reports of its child processes that crashed, or were ended with it: the first 16.
    pub child_reports: Vec<Arc<Error>>,
}

fn run_to_end(monitor: &mut Monitor) -> Error {
    match monitor.refusing_host_calls(Monitor::resume) {
        Ok(Stop::Returned | Stop::Callback(_)) => monitor.bad_jump(),
        Err(ending) => ending,
    }
}

/// Sends signals to a running [`Program`].
#[derive(Clone, Debug)]
pub struct Signaller(Arc<Alarm>);

impl Signaller {
    /// Makes a signal, from 1 to 64, pending for the program. Other numbers are ignored.
    ///
    /// A signal handler may call this.
    pub fn send(&self, signal: i32) {
        self.post(signal, false);
    }

    /// Like [`send`](Self::send), for each of the program's processes that is in the foreground, as
    /// a terminal does at Ctrl-C.
    pub fn send_to_foreground(&self, signal: i32) {
        self.post(signal, true);
    }

    fn post(&self, signal: i32, is_from_terminal: bool) {
        if (1..=64).contains(&signal) {
            self.0.send(1 << (signal - 1), is_from_terminal);
        }
    }
}
