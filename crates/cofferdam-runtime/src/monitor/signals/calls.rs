//! The system calls that send, block, await and handle signals.

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process, test_kill_process_group};

use super::{UNSTOPPABLE, bit, valid};
use crate::arch::linux;
use crate::memory::GuestMemory;
use crate::monitor::Monitor;
use crate::monitor::clocks::has_passed;
use crate::monitor::process::MADE_UP_IDS;
use crate::monitor::signal_frame::Cause;
use crate::monitor::syscall::{Reply, Syscall, Wait, read_timespec};

impl Monitor {
    pub(in crate::monitor) fn serve_signals(&mut self, call: &mut Syscall) -> Option<Reply> {
        let [a, b, c, d, ..] = call.args;
        Some(match call.number {
            linux::SYS_rt_sigaction | linux::SYS_rt_sigprocmask | linux::SYS_rt_sigtimedwait
                if d != size_of::<u64>() as u64 =>
            {
                Err(Errno::INVAL.into())
            }
            linux::SYS_rt_sigaction => self.sigaction(a, b, c),
            linux::SYS_rt_sigprocmask => self.sigprocmask(a as i32, b, c),
            linux::SYS_rt_sigpending => self.put(a, &self.process.pending_here()),
            linux::SYS_rt_sigsuspend => self.sigsuspend(a),
            linux::SYS_rt_sigtimedwait => self.sigtimedwait(call),
            linux::SYS_pause => Err(Wait::default().into()),
            linux::SYS_sigaltstack => self.sigaltstack(a, b),
            linux::SYS_kill => self.send(a as i32, None, b, None),
            linux::SYS_rt_sigqueueinfo => self.send(a as i32, None, b, Some(c)),
            linux::SYS_tkill => self.send(a as i32, Some(a as u32), b, None),
            linux::SYS_tgkill => self.send(a as i32, Some(b as u32), c, None),
            linux::SYS_rt_tgsigqueueinfo => self.send(a as i32, Some(b as u32), c, Some(d)),
            _ => return None,
        })
    }

    fn sigaction(&mut self, signal: u64, new: u64, old: u64) -> Reply {
        let signal = valid(signal)?;
        let before = self.process.signals.action(signal);
        if new != 0 {
            if UNSTOPPABLE & bit(signal) != 0 {
                return Err(Errno::INVAL.into());
            }
            *self.process.signals.action_mut(signal) = self.machine.memory.read_value(new)?;
            if self.process.signals.ignores(signal) {
                self.process.discard_signals(bit(signal));
                self.process.signals.timers.discard(signal);
                self.arm();
            }
        }
        self.put(old, &before)
    }

    fn sigprocmask(&mut self, how: i32, new: u64, old: u64) -> Reply {
        let before = self.thread_mut().blocked_signals;
        if new != 0 {
            let set: u64 = self.machine.memory.read_value(new)?;
            let blocked = match how {
                libc::SIG_BLOCK => before | set,
                libc::SIG_UNBLOCK => before & !set,
                libc::SIG_SETMASK => set,
                _ => return Err(Errno::INVAL.into()),
            };
            self.thread_mut().blocked_signals = blocked & !UNSTOPPABLE;
            self.faults.note_mask(|signal| how == libc::SIG_SETMASK && blocked & bit(signal) == 0);
        }
        self.put(old, &before)
    }

    fn sigsuspend(&mut self, mask: u64) -> Reply {
        Err(Wait { mask: Some(self.machine.memory.read_value(mask)?), ..Wait::default() }.into())
    }

    fn sigtimedwait(&mut self, call: &mut Syscall) -> Reply {
        let ([set, info, timeout, ..], memory) = (call.args, &self.machine.memory);
        let set = memory.read_value::<u64>(set)? & !UNSTOPPABLE;
        let until = if timeout == 0 { None } else { call.after(read_timespec(memory, timeout)?) };
        match self.accept_signal(set) {
            Some(cause) => self.put(info, &cause.info()).and(Ok(cause.signal as u64)),
            None if has_passed(until) => Err(Errno::AGAIN.into()),
            None => {
                let mask = Some(self.thread_mut().blocked_signals & !set);
                Err(Wait { mask, until, ..Wait::default() }.into())
            }
        }
    }

    /// `info` is the address of a `siginfo_t`. Signal 0 only asks whether the target exists.
    fn send(&mut self, process: i32, thread: Option<u32>, signal: u64, info: Option<u64>) -> Reply {
        let signal = (signal as i32 != 0).then(|| valid(signal)).transpose()?;
        let own_group = -(cofferdam_os::thread::group_and_session()[0] as i32);
        if process != own_group && !self.process.is_called(process as u64) {
            return self.send_outside(process, signal.is_some());
        }
        if thread.is_some_and(|id| self.process.thread_called(id).is_none()) {
            return Err(Errno::SRCH.into());
        }
        let Some(signal) = signal else { return Ok(0) };
        let code = if thread.is_some() { libc::SI_TKILL } else { libc::SI_USER };
        let mut cause = Cause::from_process(signal, code, self.process.id());
        if let Some(address) = info {
            let [_, code, detail, value]: [u64; 4] = self.machine.memory.read_value(address)?;
            cause = Cause { code: code as i32, detail, value, ..cause };
        }
        self.process.raise(cause, thread)?;
        Ok(0)
    }

    /// Whether a process exists is told truly, since lock files rest on that.
    fn send_outside(&mut self, process: i32, has_signal: bool) -> Reply {
        let id = process.unsigned_abs();
        let found = match i32::try_from(id).ok().and_then(Pid::from_raw) {
            // It may be another domain's, whose life the kernel knows nothing of.
            _ if MADE_UP_IDS.contains(&id) || process == -1 => Err(Errno::PERM),
            Some(id) if process > 0 => test_kill_process(id),
            Some(id) => test_kill_process_group(id),
            None => Err(Errno::SRCH),
        };
        match found {
            Ok(()) | Err(Errno::PERM) if has_signal => {
                self.unsupported("signalling another process", Errno::PERM)
            }
            found => Ok(found.map(|()| 0)?),
        }
    }
}
