//! Makes a system call for the running thread, and acts on the handler's reply.

use rustix::io::Errno;

use super::table::{self, Kernel};
use super::{Stall, Syscall, Wait};
use crate::arch::linux::SYSCALL_BYTES;
use crate::arch::{Cpu, reg};
use crate::monitor::process::Parts;
use crate::monitor::threads::{BlockedCall, RunState};
use crate::monitor::time::clocks;
use crate::monitor::{Monitor, signals};
use crate::{Error, Refusal, Result};

impl Monitor {
    /// Makes the running thread's call, which gets a result, blocks the thread or ends the run.
    pub(in crate::monitor) fn attempt(&mut self, mut call: Syscall) -> Result<()> {
        if self.has_threads_away() {
            self.clear_lanes_for(&call);
        }
        self.process.note_side_effect();
        let is_loading = self.process.dynamic_loader().is_some();
        let Self { process, family, scheduler, control, record, policy, .. } = self;
        let Parts { machine, files, group, faults } = process.parts();
        faults.note_call(call.number);
        if let Some(family) = family.as_ref().filter(|_| group.kin.has_company) {
            machine.memory.elsewhere = family.spaces.bytes_elsewhere();
        }
        let kernel = Kernel {
            machine,
            files,
            group,
            faults,
            family,
            scheduler,
            control,
            record,
            policy,
            is_loading,
        };
        let reply = match table::serve(kernel, &mut call) {
            Err(Stall::Fork(fork)) => self.fork(fork, &mut call)?,
            reply => reply,
        };
        let (Parts { machine, group, .. }, record) = (self.process.parts(), &self.record);
        match reply {
            Ok(value) => finish(machine.cpu_mut(), Ok(value)),
            // The loader would go on searching, and blame the file for what the host lacks.
            Err(Stall::Failed(errno @ (Errno::MFILE | Errno::NFILE | Errno::FBIG)))
                if call.from_loader
                    && record.refusals().last() != Some(&Refusal::Limit("max_descriptors")) =>
            {
                return Err(Error::system("open a file for the dynamic loader", errno));
            }
            Err(Stall::Failed(errno)) => finish(machine.cpu_mut(), Err(errno)),
            Err(Stall::BrokenPipe) => {
                group.raise_here(libc::SIGPIPE);
                finish(machine.cpu_mut(), Err(Errno::PIPE));
            }
            Err(Stall::Wait(wait)) => {
                let mut call = Syscall { has_waited: true, ..call };
                if self.policy.is_private {
                    call.forget_arguments();
                }
                group.threads.set_state(RunState::Blocked(Box::new(BlockedCall { call, wait })));
            }
            Err(Stall::NoResult | Stall::Fork(_)) => {}
            Err(Stall::Exec(successor)) => self.replace_program(*successor)?,
            Err(Stall::End(ending)) => self.end_process(ending)?,
        }
        Ok(())
    }

    /// Makes a blocked call again. If it would still block, a pending signal interrupts it.
    pub(in crate::monitor) fn retry(&mut self, mut call: Syscall, wait: &Wait) -> Result<()> {
        call.recall_arguments(self.cpu());
        self.attempt(call)?;
        let Parts { machine, group, .. } = self.process.parts();
        let thread = group.threads.running();
        let (RunState::Blocked(blocked), Some(signal)) =
            (thread.state(), group.interrupting_signal(thread, wait.mask))
        else {
            return Ok(());
        };
        let BlockedCall { call, wait } = &**blocked;
        if wait.uninterruptible {
            return Ok(());
        }
        let mask = wait.mask.unwrap_or(thread.signals.blocked());
        // With no handler, the call goes on waiting unless the signal ends the guest.
        if group.signals.has_handler(signal) {
            let cpu = machine.cpu_mut();
            if call.messages > 0 {
                finish(cpu, Ok(call.messages.into()));
            } else if call.transferred > 0 {
                finish(cpu, Ok(call.transferred));
            } else if wait.always_restarts
                || (wait.restartable && group.signals.restarts_calls(signal))
            {
                cpu.ip = cpu.ip.wrapping_sub(SYSCALL_BYTES);
            } else {
                let mut call = call.clone();
                call.recall_arguments(cpu);
                finish(cpu, Err(Errno::INTR));
                clocks::report_time_left(&mut machine.memory, &call, wait);
            }
            group.threads.set_state(RunState::Ready);
        }
        signals::deliver(machine, group, signal, mask).or_else(|ending| self.end_process(ending))
    }
}

fn finish(cpu: &mut Cpu, result: Result<u64, Errno>) {
    let failure = |errno: Errno| -i64::from(errno.raw_os_error()) as u64;
    cpu.general[reg::RESULT] = result.unwrap_or_else(failure);
}
