//! Running a guest until it returns or calls back, and handling its other exits on the way.

use std::time::Duration;

use super::alarm;
use super::ending::Ending;
use super::process::Parts;
use super::syscall::Syscall;
use super::threads::{RunState, ThreadId};
use super::time::timers;
use super::{Deadline, Monitor, Role, host_call, signals};
use crate::arch::{Registers, Returned};
use crate::engine::{Exit, Fault, Machine};
use crate::memory::GuestMemory;
use crate::{Error, Refusal, Result};

/// Why the guest needs the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Returned,
    Callback(usize),
}

impl Monitor {
    /// True if the fast path applies: there is no enclosing call, pending work or unhandled fork, and
    /// nothing can fall due but what is the call's own.
    #[inline(always)]
    pub fn has_fast_path(&self, timeout: Option<Duration>) -> bool {
        let life = self.process.life();
        self.control.is_quiet(timeout.is_some())
            && (!self.control.has_alarm() || !self.has_own_interrupts())
            && !life.needs_slow_path()
            && !life.has_host_forked()
            && self.process.machine().has_fast_path()
    }

    #[inline(always)]
    fn has_own_interrupts(&self) -> bool {
        self.process.group().needs_alarm() || self.process.files().has_signal_descriptors()
    }

    /// Calls a function by the fast path. If the guest does anything but return, this gives `None`,
    /// and [`take_over`](Self::take_over) must follow.
    #[inline(always)]
    pub fn call_fast(
        &mut self,
        timeout: Option<Duration>,
        function: u64,
        arguments: &Registers,
        sp: u64,
    ) -> Option<Returned> {
        self.control.begin_quietly(timeout);
        let returned = self.process.machine_mut().call_fast(function, arguments, sp)?;
        self.control.disarm();
        Some(returned)
    }

    /// Finishes a call that has left the fast path.
    pub fn take_over(&mut self) -> Result<Stop> {
        if !self.control.has_alarm() {
            self.control.begin(Deadline::NONE);
        }
        self.record.set_starved(false);
        let exit = self.process.machine_mut().fast_call_exit();
        self.go_on_from_exit(exit, self.thread())
    }

    /// Starts the clock for a call that no other call in this domain encloses.
    #[inline(always)]
    pub fn begin(&mut self, deadline: Deadline) -> Result<()> {
        self.control.begin(deadline);
        self.record.set_starved(false);
        Ok(())
    }

    /// Calls a function. `sp` is where its return address goes.
    #[inline(always)]
    pub fn call(&mut self, function: u64, arguments: &Registers, sp: u64) -> Result<Stop> {
        self.enter(
            self.thread(),
            #[inline(always)]
            |machine| machine.call(function, arguments, sp),
        )
    }

    /// Returns from a callback, within the call that the thread `caller` made.
    #[inline(always)]
    pub fn answer(&mut self, caller: ThreadId) -> Result<Stop> {
        self.enter(
            caller,
            #[inline(always)]
            |machine| machine.answer(),
        )
    }

    /// Runs from the present registers.
    pub fn resume(&mut self) -> Result<Stop> {
        self.enter(self.thread(), Machine::resume)
    }

    /// Runs the guest. The alarm is armed only until this returns, so no host code is interrupted.
    #[inline(always)]
    fn enter(&mut self, caller: ThreadId, run: impl FnOnce(&mut Machine) -> Exit) -> Result<Stop> {
        self.notice_fork()?;
        if self.control.has_alarm() {
            self.arm_and_check()?;
        }
        let exit = run(self.process.machine_mut());
        self.go_on_from_exit(exit, caller)
    }

    #[inline(always)]
    fn go_on_from_exit(&mut self, exit: Exit, caller: ThreadId) -> Result<Stop> {
        let stop = match exit {
            Exit::Returned if self.thread() == caller => Ok(Stop::Returned),
            Exit::Callback(index) => Ok(Stop::Callback(index)),
            exit => self.serve_until_stop(exit, caller).map_err(|error| self.give_up(error)),
        };
        if self.lanes.is_some() {
            self.release_lanes();
        }
        self.control.disarm();
        stop
    }

    #[cold]
    fn give_up(&mut self, error: Error) -> Error {
        // A failure leaves only memory that is about to be rolled back.
        let _ = self.return_to_first();
        self.process.faults_mut().first_cause(error)
    }

    #[inline(never)]
    fn arm_and_check(&mut self) -> Result<()> {
        self.arm();
        self.check_alarm()
            .and_then(|()| self.check_unreserved_memory())
            .inspect_err(|_| self.control.disarm())?;
        // A thread that has a signal or a fault to take gets its turn later.
        self.send_threads();
        self.listen_to_lanes();
        Ok(())
    }

    #[cold]
    fn serve_until_stop(&mut self, mut exit: Exit, caller: ThreadId) -> Result<Stop> {
        let _no_host_code = cofferdam_os::descriptor::NoHostCode::enter();
        loop {
            let is_first = self.process.group().kin.is_first();
            match exit {
                Exit::Returned if self.is_linking_unattended() => self.start_linked_program()?,
                Exit::Callback(Machine::HOST_CALL) if !is_first => match self.take_host_call() {
                    Ok(_) if self.control.is_about_to_end(self.process.machine_mut()) => {}
                    Ok(_) => {
                        self.set_host_call_result(host_call::REFUSED);
                        exit = self.process.machine_mut().answer();
                        continue;
                    }
                    Err(error) => self.fail_process(error)?,
                },
                Exit::Returned | Exit::Callback(_) if !is_first => {
                    let what = "returning to the host from a child process, or calling it back";
                    self.record.miss_grant(Refusal::Unsupported(what.into()));
                    self.end_process(Ending::Killed(libc::SIGKILL))?;
                }
                Exit::Returned if self.thread() == caller => return Ok(Stop::Returned),
                // Another thread's callback has made a call, which must finish first.
                Exit::Returned => self.process.parts().group.threads.set_state(RunState::Returned),
                Exit::Callback(index) => return Ok(Stop::Callback(index)),
                Exit::Syscall => self.system_call()?,
                Exit::Paused => self.control.excuse_preparation(self.process.machine_mut()),
                Exit::Fault(fault) => self.fault(*fault)?,
                Exit::Failed(error) => self.fail_process(error)?,
            }
            self.wipe_if_private();
            let goes_on = self.schedule(caller)?;
            self.wipe_if_private();
            let machine = self.process.machine_mut();
            // The guest must not go on from a system call that failed to lock a private page.
            machine.memory.take_lock_failure().map_or(Ok(()), Err)?;
            exit = if goes_on { machine.resume() } else { Exit::Returned };
        }
    }

    /// Registers that are left on the host's stack could reach the heap, as a value's padding.
    #[inline(always)]
    fn wipe_if_private(&self) {
        if self.policy.is_private {
            cofferdam_os::scrub::wipe_traces(None);
        }
    }

    pub(super) fn system_call(&mut self) -> Result<()> {
        let cpu = self.cpu();
        let (number, args) = cpu.system_call();
        let from_loader = self.process.dynamic_loader().is_some_and(|it| it.contains(&cpu.ip));
        self.attempt(Syscall::new(number.into(), args, from_loader))?;
        self.control.excuse_preparation(self.process.machine_mut());
        Ok(())
    }

    /// Starts the guest's handler for a fault, or else ends the process.
    pub(super) fn fault(&mut self, fault: Fault) -> Result<()> {
        let group = self.process.group();
        let is_library = group.role() == Role::Library;
        if !group.handles(fault.signal) || self.process.faults_mut().is_futile() {
            return self.end_process(Ending::Fault(fault));
        }
        let report = is_library.then(|| self.report(Ending::Fault(fault.clone())));
        let Parts { machine, group, faults, .. } = self.process.parts();
        if let Some(report) = report {
            faults.note_handling(report, machine.cpu());
        }
        let started = signals::start_fault_handler(machine, group, &fault);
        started.or_else(|_| self.end_process(Ending::Fault(fault)))
    }

    /// A guest with several threads or a running timer must be interrupted, even with no deadline.
    pub(super) fn create_alarm_if_needed(&mut self) {
        if self.process.group().needs_alarm() {
            self.control.alarm();
        }
    }

    /// Tells the watchdog when to interrupt the running guest.
    pub(super) fn arm(&mut self) {
        if self.control.has_alarm() {
            let (group, files) = (self.process.group(), self.process.files());
            let takes_turns = group.takes_turns() || files.signalling_descriptors().is_some();
            let turn_ends = self.scheduler.plan_turn(takes_turns);
            let timer = group.timers.next_due(false).min(group.timers.next_due(true));
            self.control.arm(turn_ends.min(timer));
        }
    }

    /// Acts on whatever has fallen due, or has been asked for by another thread.
    pub(super) fn check_alarm(&mut self) -> Result<()> {
        let Some(requests) = self.control.take_requests()? else { return Ok(()) };
        let threads = &self.process.group().threads;
        let is_crowded = threads.iter().any(|thread| threads.is_waiting_for_cpu(thread));
        self.recall_threads();
        if requests.is_cancelled {
            return Err(self.report(Ending::Cancelled));
        }
        let now = alarm::now();
        self.control.excuse_preparation(self.process.machine_mut());
        if now >= self.control.deadline().at() {
            return Err(self.report(Ending::TimedOut));
        }
        if now >= self.control.heartbeat().due() {
            let goes_on = self.control.beat();
            self.notice_fork()?;
            if !goes_on {
                return Err(self.report(Ending::Cancelled));
            }
        }
        let Parts { machine, group, .. } = self.process.parts();
        timers::catch_up(machine, group, now);
        self.raise_from_outside(&requests);
        self.scheduler.note_time(now, is_crowded);
        self.arm();
        Ok(())
    }
}
