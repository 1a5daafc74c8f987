//! Calls from the host to the guest.

use std::ffi::c_void;

use cofferdam_os::error::blame_refusal;
use cofferdam_runtime::arch::{RED_ZONE, RETURN_ADDRESS_BYTES, reg};
use cofferdam_runtime::arch::{Registers, Returned};
use cofferdam_runtime::elf::Import;
use cofferdam_runtime::memory::{BadAddress, GuestMemory};
use cofferdam_runtime::monitor::{Deadline, Stop, ThreadId};

use super::{Domain, Health};
use crate::image::Name;
use crate::value::{Call, Epoch, Typed};
use crate::{Error, ErrorKind, Function, Ptr, Result, Signature};

/// Stack arguments up to this size need no allocation.
const SMALL_STACK: usize = 256;

impl Domain {
    /// Calls a function with a tuple of arguments.
    ///
    /// If the guest fails in any way, the error says how, and the domain has been rolled back to
    /// its checkpoint: every pointer that was made since then is stale.
    #[inline]
    pub fn call<S: Signature>(
        &mut self,
        function: &Function<S>,
        args: S::Args,
    ) -> Result<S::Output> {
        self.call_at(function.as_ptr(), Typed::<S>(args))
    }

    #[inline(always)]
    pub(super) fn call_at<C: Call>(&mut self, code: Ptr<c_void>, call: C) -> Result<C::Output> {
        self.lifecycle.library().budget.admit()?;
        self.make_ready()?;
        if !self.lifecycle.host().stamp.is_current() {
            self.follow_host()?;
        }
        let address = self.address_of(code.address(), code.epoch())?;
        let is_fast = call.stack_bytes() == 0
            && !call.returns_x87()
            && !self.callbacks.is_running()
            && self.monitor.has_fast_path(self.lifecycle.settings().timeout);
        // A callback's calls are part of the call around them.
        let is_timed = !self.callbacks.is_running() && self.lifecycle.stopwatch().start();
        let output = if is_fast {
            self.invoke_fast(address, call)
        } else {
            self.invoke(address, call, true)
        };
        if is_timed {
            self.publish_time();
        }
        let output = output?;
        if self.lifecycle.settings().is_transient && !self.callbacks.is_running() {
            self.lifecycle.spend();
        }
        Ok(output)
    }

    #[cold]
    fn publish_time(&mut self) {
        let nanoseconds = self.lifecycle.stopwatch().stop();
        self.lifecycle.stats().nanoseconds.add(nanoseconds);
    }

    /// Calls the guest's C library on the host's behalf. This does not count as a call, and does
    /// not spend a transient domain.
    pub(super) fn call_import<S: Signature>(
        &mut self,
        import: Import,
        args: S::Args,
    ) -> Result<S::Output> {
        self.lifecycle.check_health()?;
        self.lifecycle.note_change();
        self.invoke(self.lifecycle.runtime().import(import), Typed::<S>(args), false)
    }

    /// The fast path: the arguments fit in registers, and the monitor acts only if the guest does
    /// something other than return.
    #[inline(always)]
    fn invoke_fast<C: Call>(&mut self, address: u64, mut call: C) -> Result<C::Output> {
        let (top, mut registers) = (self.lifecycle.runtime().stack, Registers::default());
        call.pack(&self.lifecycle.provenance(), top, &mut registers, &mut [])?;
        self.lifecycle.stats().calls.add(1);
        let (timeout, sp) = (self.lifecycle.settings().timeout, top - RETURN_ADDRESS_BYTES);
        let returned = self.monitor.call_fast(timeout, address, &registers, sp);
        let returned = match returned {
            Some(returned) => returned,
            None => self.finish_fast_call().map_err(|error| self.fail(error))?,
        };
        Ok(call.unpack(&returned, &[], &self.lifecycle.provenance()))
    }

    #[cold]
    fn finish_fast_call(&mut self) -> Result<Returned> {
        let caller = self.monitor.thread();
        let stop = self.monitor.take_over()?;
        self.go_on(stop, caller)?;
        let returned = self.monitor.cpu_mut().take_result(false);
        if self.monitor.needs_slow_path() {
            self.finish_call(self.lifecycle.runtime().stack)?;
        }
        self.publish_figures();
        Ok(returned)
    }

    #[inline(always)]
    fn invoke<C: Call>(&mut self, address: u64, call: C, counts: bool) -> Result<C::Output> {
        match self.grants.is_private() {
            true => self.invoke_privately(address, call, counts),
            false => self.invoke_in_full(address, call, counts),
        }
    }

    #[inline(never)]
    fn invoke_privately<C: Call>(
        &mut self,
        address: u64,
        call: C,
        counts: bool,
    ) -> Result<C::Output> {
        let output = self.invoke_in_full(address, call, counts);
        self.monitor.cover_tracks(self.callbacks.is_running());
        output
    }

    #[inline(never)]
    fn invoke_in_full<C: Call>(
        &mut self,
        address: u64,
        mut call: C,
        counts: bool,
    ) -> Result<C::Output> {
        self.monitor.wake()?;
        let top = match self.callbacks.depth() {
            0 => self.lifecycle.runtime().stack,
            _ => self.monitor.cpu().general[reg::SP].wrapping_sub(RED_ZONE) & !15,
        };
        let stack_address = top.wrapping_sub(call.stack_bytes() as u64);
        with_zeros(
            call.stack_bytes(),
            #[inline(always)]
            |stack| {
                let mut registers = Registers::default();
                call.pack(&self.lifecycle.provenance(), stack_address, &mut registers, stack)?;
                if counts {
                    self.lifecycle.stats().calls.add(1);
                }
                if call.stack_bytes() > 0 {
                    self.monitor
                        .memory_mut()
                        .write(stack_address, stack)
                        .map_err(|at| self.no_stack(at))?;
                }
                let sp = stack_address.wrapping_sub(RETURN_ADDRESS_BYTES);
                let returned = match self.callbacks.depth() {
                    0 => self.run_outermost(address, &registers, sp, call.returns_x87()),
                    // A copy, so that the usual path can keep the arguments in registers.
                    _ => self.run_nested(address, &{ registers }, sp, call.returns_x87()),
                };
                let returned = match returned {
                    Ok(returned) => returned,
                    Err(error) => return Err(self.fail(error)),
                };
                self.publish_figures();
                if call.returns_in_memory() {
                    self.monitor
                        .memory()
                        .read(stack_address, stack)
                        .map_err(|at| self.no_stack(at))?;
                }
                self.rest();
                Ok(call.unpack(&returned, stack, &self.lifecycle.provenance()))
            },
        )
    }

    #[inline(always)]
    fn run_outermost(
        &mut self,
        address: u64,
        registers: &Registers,
        sp: u64,
        x87: bool,
    ) -> Result<Returned> {
        self.monitor.begin(Deadline::after(self.lifecycle.settings().timeout))?;
        self.monitor.notice_fork()?;
        if self.monitor.needs_slow_path() {
            self.prepare_call(sp)?;
        }
        self.run(address, registers, sp)?;
        let returned = self.monitor.cpu_mut().take_result(x87);
        if self.monitor.needs_slow_path() {
            self.finish_call(sp)?;
        }
        Ok(returned)
    }

    #[cold]
    fn prepare_call(&mut self, sp: u64) -> Result<()> {
        self.monitor.prepare_call()?;
        self.run_fork_handlers(sp)
    }

    fn run_fork_handlers(&mut self, sp: u64) -> Result<()> {
        let mut handlers = self.monitor.take_fork_handlers().into_iter();
        handlers.try_for_each(|handler| self.run(handler, &Registers::default(), sp))
    }

    /// Runs the guest's fork handlers before a callback that has forked returns to it.
    #[cold]
    pub(super) fn run_fork_handlers_in_callback(&mut self) -> Result<()> {
        let answer = self.monitor.cpu().clone();
        let top = answer.general[reg::SP].wrapping_sub(RED_ZONE) & !15;
        for handler in self.monitor.take_fork_handlers() {
            let sp = top.wrapping_sub(RETURN_ADDRESS_BYTES);
            self.run_nested(handler, &Registers::default(), sp, false)?;
            self.monitor.cpu_mut().clone_from(&answer);
        }
        Ok(())
    }

    /// Makes a call from a callback, below the frames of the guest thread that called back.
    #[cold]
    fn run_nested(
        &mut self,
        address: u64,
        registers: &Registers,
        sp: u64,
        x87: bool,
    ) -> Result<Returned> {
        let cpu = self.monitor.cpu();
        let outer = (cpu.general, cpu.ip);
        if self.monitor.is_fresh_copy()? {
            self.run_fork_handlers(sp)?;
        }
        self.run(address, registers, sp)?;
        if self.monitor.cpu().general[reg::SP] > sp.wrapping_add(RETURN_ADDRESS_BYTES) {
            let detail =
                "a longjmp or an exception cannot pass through a callback: return an error from it";
            return Err(self.monitor.ended(ErrorKind::BadJump, detail.into()));
        }
        let returned = self.monitor.cpu_mut().take_result(x87);
        let cpu = self.monitor.cpu_mut();
        (cpu.general, cpu.ip) = outer;
        self.monitor.switched_stack();
        Ok(returned)
    }

    #[inline(always)]
    fn run(&mut self, address: u64, registers: &Registers, sp: u64) -> Result<()> {
        let caller = self.monitor.thread();
        let stop = self.monitor.call(address, registers, sp)?;
        self.go_on(stop, caller)
    }

    #[inline(always)]
    fn go_on(&mut self, stop: Stop, caller: ThreadId) -> Result<()> {
        match stop {
            Stop::Returned => Ok(()),
            Stop::Callback(index) => {
                self.before_callback();
                self.serve_callbacks(index, caller)
            }
        }
    }

    #[inline(always)]
    fn address_of(&mut self, address: u64, epoch: Epoch) -> Result<u64> {
        // Most functions come from the image, whose epoch is the first.
        let state = self.lifecycle.state();
        if state.epochs.first().is_some_and(|image| image.first == epoch) {
            Ok(address.wrapping_add(state.shift))
        } else {
            self.locate_function(address, epoch)
        }
    }

    /// Checks a function pointer's epoch, and finds one from before a reload again by its name.
    #[cold]
    fn locate_function(&mut self, address: u64, epoch: Epoch) -> Result<u64> {
        if address == 0 {
            return Err(Error::new(ErrorKind::BadPointer, "cannot call a null function pointer"));
        }
        let key = (epoch, address);
        if let Some(moved) = self.lifecycle.moved_function(key) {
            return Ok(moved);
        }
        let Err(stale) = self.lifecycle.provenance().locate(epoch, address) else {
            return Ok(address);
        };
        let moved = match self.lifecycle.library().name_of(epoch, address).ok_or(stale)? {
            Name::Symbol(name) => self.function_address(&name)?,
            Name::HostAddress(address) => self.own_function_address(address)?,
        };
        self.lifecycle.note_moved_function(key, moved);
        Ok(moved)
    }

    #[cold]
    fn no_stack(&mut self, BadAddress(address): BadAddress) -> Error {
        if let Some(error) = self.monitor.memory_mut().take_lock_failure() {
            return self.fail(error);
        }
        let error = self
            .monitor
            .ended(ErrorKind::StackOverflow, format!("no room for arguments at {address:#x}"));
        self.fail(error)
    }

    /// Ends a call that has failed: rolls back, or leaves that to the outermost call.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        let library = self.lifecycle.library();
        let error = library.explain(error, self.lifecycle.runtime());
        // A callback that answers a crash with an error of its own must not hide it from the budget.
        let (cause, error) = match self.lifecycle.health() {
            Health::Doomed(first) => (first, error),
            _ => (error.kind(), self.monitor.dump_core(error, self.grants.has_vault_copy())),
        };
        if self.callbacks.is_running() {
            self.lifecycle.doom(cause);
            return error;
        }
        let error = blame_refusal(error);
        tracing::warn!(image = ?library.name, kind = ?error.kind(), %error, "guest call failed");
        self.lifecycle.stats().failures[error.kind() as usize].add(1);
        self.publish_figures();
        let is_deliberate = matches!(
            cause,
            ErrorKind::Cancelled | ErrorKind::Callback | ErrorKind::Failed | ErrorKind::Refused
        );
        if cause.ends_call() && !is_deliberate {
            library.charge_fault(self.lifecycle.stats());
        }
        if self.lifecycle.settings().defers_rollback {
            self.lifecycle.spend();
        } else if let Err(error) = self.reset() {
            let image = &self.lifecycle.library().name;
            tracing::error!(?image, %error, "rollback failed; the domain refuses calls");
        }
        error
    }
}

/// Gives `body` a zeroed buffer, which is on the stack if it is small.
#[inline(always)]
pub(super) fn with_zeros<R>(length: usize, body: impl FnOnce(&mut [u8]) -> R) -> R {
    let (mut small, mut large);
    body(match length {
        0 => &mut [],
        1..=SMALL_STACK => {
            small = [0; SMALL_STACK];
            &mut small[..length]
        }
        _ => {
            large = vec![0; length];
            &mut large
        }
    })
}
