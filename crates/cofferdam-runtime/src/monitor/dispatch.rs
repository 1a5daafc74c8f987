//! Sends each system call to the part that answers it, and gives the guest the result.

use std::borrow::Cow;

use bytemuck::Pod;
use rustix::io::Errno;

use super::Monitor;
use super::syscall::{Reply, Stall, Syscall, Wait};
use super::threads::State;
use crate::arch::linux::SYSCALL_BYTES;
use crate::arch::reg;
use crate::engine::Fault;
use crate::memory::{BadAddress, GuestMemory};
use crate::{Error, ErrorKind, Refusal, Result};

impl Monitor {
    /// Makes the running thread's call, which either gets a result or blocks the thread.
    pub(super) fn attempt(&mut self, mut call: Syscall) -> Result<()> {
        (self.touched, self.has_chores) = (true, true);
        self.faults.note_call(call.number);
        let is_last = |monitor: &Self| monitor.process.threads.len() == 1;
        match call.number {
            libc::SYS_exit if !is_last(self) => self.exit_thread(),
            libc::SYS_exit | libc::SYS_exit_group => return Err(self.exited(call.args[0] as i32)),
            libc::SYS_rt_sigreturn => self.sigreturn().map_err(|BadAddress(address)| {
                self.crashed(Fault { kind: ErrorKind::BadRead, ..Fault::write(address) })
            })?,
            libc::SYS_execve => match self.find_successor(&mut call) {
                Ok(successor) => self.replace_program(successor)?,
                Err(stall) => self.stall(call, stall)?,
            },
            _ => match self.reply(&mut call) {
                Ok(value) => self.finish(Ok(value)),
                Err(stall) => self.stall(call, stall)?,
            },
        }
        Ok(())
    }

    /// Makes a blocked call again. If it would still block, a pending signal interrupts it.
    pub(super) fn retry(&mut self, call: Syscall, wait: &Wait) -> Result<()> {
        self.attempt(call)?;
        let thread = &self.process.threads.all[self.process.threads.current];
        let (State::Blocked(blocked), Some(signal)) =
            (&thread.state, self.process.interrupting_signal(thread, wait.mask))
        else {
            return Ok(());
        };
        let (call, wait) = (**blocked).clone();
        if wait.uninterruptible {
            return Ok(());
        }
        let mask = wait.mask.unwrap_or(thread.blocked_signals);
        if !self.process.signals.has_handler(signal) {
            // Unless it ends the guest, the call goes on waiting.
            return self.deliver(signal, mask);
        }
        if call.messages > 0 {
            self.finish(Ok(call.messages.into()));
        } else if call.transferred > 0 {
            self.finish(Ok(call.transferred));
        } else if wait.always_restarts
            || (wait.restartable && self.process.signals.action(signal).has(libc::SA_RESTART))
        {
            let cpu = self.machine.cpu_mut();
            cpu.ip = cpu.ip.wrapping_sub(SYSCALL_BYTES);
        } else {
            self.report_time_left(&call, &wait);
            self.finish(Err(Errno::INTR));
        }
        self.thread_mut().state = State::Ready;
        self.deliver(signal, mask)
    }

    fn reply(&mut self, call: &mut Syscall) -> Reply {
        match call.number {
            libc::SYS_futex => self.futex(call),
            libc::SYS_clone => self.clone(call.args),
            number => (self.serve_mappings(call))
                .or_else(|| self.serve_advice(call))
                .or_else(|| self.serve_clocks(call))
                .or_else(|| self.serve_timers(call))
                .or_else(|| self.serve_signals(call))
                .or_else(|| self.serve_system(call))
                .or_else(|| self.serve_files(call))
                .unwrap_or_else(|| {
                    let what = match syscalls::Sysno::new(number as usize) {
                        Some(known) => format!("the system call {known}"),
                        None => "a system call that Linux does not have".into(),
                    };
                    self.unsupported(what, Errno::NOSYS)
                }),
        }
    }

    fn serve_files(&mut self, call: &mut Syscall) -> Option<Reply> {
        if self.files.is_generated(call.args[0] as i32) {
            self.measure_usage();
        }
        let (process, memory) = (&mut self.process, &mut self.machine.memory);
        self.files.serve(call, process, memory, &mut self.record)
    }

    fn stall(&mut self, call: Syscall, stall: Stall) -> Result<()> {
        match stall {
            // The loader would go on searching, and blame the file for what the host lacks.
            Stall::Failed(errno @ (Errno::MFILE | Errno::NFILE | Errno::FBIG))
                if call.from_loader
                    && self.record.refusals().last()
                        != Some(&Refusal::Limit("max_descriptors")) =>
            {
                return Err(Error::system("open a file for the dynamic loader", errno));
            }
            Stall::Failed(errno) => self.finish(Err(errno)),
            Stall::BrokenPipe => {
                self.process.raise_here(libc::SIGPIPE);
                self.finish(Err(Errno::PIPE));
            }
            Stall::Wait(wait) => {
                let call = Syscall { has_waited: true, ..call };
                self.thread_mut().state = State::Blocked(Box::new((call, wait)));
            }
        }
        Ok(())
    }

    fn finish(&mut self, result: Result<u64, Errno>) {
        let failure = |errno: Errno| -i64::from(errno.raw_os_error()) as u64;
        self.machine.cpu_mut().general[reg::RESULT] = result.unwrap_or_else(failure);
    }

    /// Writes a result that the guest may have declined with a null pointer.
    pub(super) fn put<T: Pod>(&mut self, address: u64, value: &T) -> Reply {
        if address != 0 {
            self.machine.memory.write_value(address, value)?;
        }
        Ok(0)
    }

    pub(super) fn unsupported(
        &mut self,
        what: impl Into<Cow<'static, str>>,
        errno: Errno,
    ) -> Reply {
        self.record.refuse(Refusal::Unsupported(what.into()));
        Err(errno.into())
    }
}
