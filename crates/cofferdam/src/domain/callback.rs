//! Calls from the guest to the host.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cofferdam_os::{signals, thread};
use cofferdam_runtime::arch::Returned;
use cofferdam_runtime::arch::{RETURN_ADDRESS_BYTES, reg};
use cofferdam_runtime::engine::Machine;
use cofferdam_runtime::engine::Memory;
use cofferdam_runtime::monitor::host_call::REFUSED;
use cofferdam_runtime::monitor::{ForGuest, Stop, ThreadId};

use super::Domain;
use super::call::with_zeros;
use super::data::write_bytes;
use super::parts::callbacks::{AnyError, Callback};
use crate::value::Provenance;
use crate::{Error, ErrorKind, Function, Ptr, Result, Signature};

/// The host stack that a callback must have, so that a recursing guest cannot overflow it.
/// Unoptimised, reporting a failure or starting a domain takes up to 100 KiB.
const HOST_STACK_NEEDED: usize = if cfg!(debug_assertions) { 160 << 10 } else { 48 << 10 };

/// The limit on nesting where the stack's size is unknown, as on a coroutine's.
const MAX_DEPTH_ON_UNKNOWN_STACK: u32 = 16;

impl Domain {
    /// Makes a C function pointer that runs `body` in the host.
    ///
    /// `body` gets the domain, to read its arguments and to make calls of its own, in this domain
    /// or another. If it returns an error or panics, the guest's call ends with
    /// [`ErrorKind::Callback`]. Like any pointer, the callback goes stale at a rollback unless a
    /// checkpoint holds it.
    ///
    /// ```
    /// # use cofferdam::{Function, Image, Ptr};
    /// type Compare = fn(Ptr<i32>, Ptr<i32>) -> i32;
    /// let libc = Image::open("libc.so.6")?;
    /// let qsort = libc.function::<fn(Ptr<i32>, usize, usize, Function<Compare>)>("qsort")?;
    ///
    /// let mut domain = libc.spawn()?;
    /// let ascending = domain.callback::<Compare>(|guest, (a, b)| {
    ///     Ok(guest.read(a)?.cmp(&guest.read(b)?) as i32)
    /// })?;
    /// let numbers = domain.copy_in(&[3, 1, 2])?;
    /// domain.call(&qsort, (numbers, 3, 4, ascending))?;
    /// assert_eq!(domain.copy_out(numbers, 3)?, [1, 2, 3]);
    /// # Ok::<(), cofferdam::Error>(())
    /// ```
    pub fn callback<S: Signature>(
        &mut self,
        body: impl Fn(&mut Domain, S::Args) -> Result<S::Output, AnyError> + Send + Sync + 'static,
    ) -> Result<Function<S>> {
        let callback = Arc::new(move |domain: &mut Domain| domain.run_callback::<S>(&body));
        self.add_callback(callback).map(Function::from_ptr)
    }

    pub(super) fn add_callback(&mut self, callback: Callback) -> Result<Ptr<c_void>> {
        self.make_ready()?;
        let index = self.callbacks.add(callback)?;
        Ok(Ptr::new(self.monitor.callback_address(index), self.lifecycle.epoch()))
    }

    /// Drops a callback that the guest no longer needs. A later one may get its address.
    pub fn forget_callback<S: Signature>(&mut self, callback: Function<S>) -> Result<()> {
        self.lifecycle.provenance().locate(callback.epoch(), callback.address())?;
        self.lifecycle.note_change();
        let is_its_index = |index| self.monitor.callback_address(index) == callback.address();
        self.callbacks.remove(is_its_index).map(drop).ok_or_else(|| {
            Error::new(ErrorKind::BadPointer, "that is not one of this domain's callbacks")
        })
    }

    #[inline(always)]
    fn run_callback<S: Signature>(
        &mut self,
        body: &impl Fn(&mut Domain, S::Args) -> Result<S::Output, AnyError>,
    ) -> Result<(), AnyError> {
        let registers = self.monitor.cpu().arguments();
        let args = with_zeros(S::ARGUMENT_BYTES, |stack| {
            self.read_stack_arguments(stack)?;
            S::receive(&registers, stack, &self.lifecycle.provenance(), |at, into| {
                self.read_bytes(at, into)
            })
        })?;
        let output = body(self, args)?;
        Ok(self.answer(|provenance, memory| {
            S::answer(output, &registers, provenance, |at, bytes| write_bytes(memory, at, bytes))
        })?)
    }

    #[inline(always)]
    pub(super) fn read_stack_arguments(&self, stack: &mut [u8]) -> Result<()> {
        if stack.is_empty() {
            return Ok(());
        }
        let sp = self.monitor.cpu().general[reg::SP];
        self.read_bytes(sp.wrapping_add(RETURN_ADDRESS_BYTES), stack)
    }

    /// Gives the guest a callback's result, which `lay_out` puts in registers or in memory.
    #[inline(always)]
    pub(super) fn answer(
        &mut self,
        lay_out: impl FnOnce(&Provenance, &mut Memory) -> Result<Returned>,
    ) -> Result<()> {
        let provenance = self.lifecycle.provenance();
        let returned = lay_out(&provenance, self.monitor.memory_mut())?;
        self.monitor.cpu_mut().set_result(&returned);
        Ok(())
    }

    /// Wipes what a private guest has left on the host's stack. This must be inlined, so that all
    /// the frames that ran the guest are below the stack pointer.
    #[inline(always)]
    pub(super) fn before_callback(&mut self) {
        if self.grants.is_private() {
            self.monitor.cover_tracks(true);
        }
    }

    /// Answers callbacks, starting with number `index`, until the call that `caller` made returns.
    #[inline(never)]
    pub(super) fn serve_callbacks(&mut self, mut index: usize, caller: ThreadId) -> Result<()> {
        if thread::stack_left()
            .map_or(self.callbacks.depth() >= MAX_DEPTH_ON_UNKNOWN_STACK, |left| {
                left < HOST_STACK_NEEDED
            })
        {
            let detail = "callbacks are nested too deeply for the host thread's stack";
            return Err(self.monitor.ended(ErrorKind::StackOverflow, detail.into()));
        }
        // The epoch identifies the domain: no other has it, and no rollback ends it during a call.
        let (identity, mut enclosure) = (self.lifecycle.epoch(), self.monitor.enclose());
        // This reference keeps each callback alive while it runs, with no count per callback.
        let mut callbacks = self.callbacks.table().clone();
        loop {
            if !Arc::ptr_eq(&callbacks, self.callbacks.table()) {
                callbacks = self.callbacks.table().clone();
            }
            let host_call_handler;
            let callback = match callbacks.get(index) {
                Some(Some(callback)) => callback,
                _ if index == Machine::HOST_CALL => {
                    host_call_handler = self.host_call_handler()?;
                    &host_call_handler
                }
                _ => return Err(self.monitor.bad_jump()),
            };
            self.callbacks.enter();
            let for_guest = (index == Machine::HOST_CALL).then(ForGuest::start);
            let outcome = catch_unwind(AssertUnwindSafe(|| callback(self)));
            if let Some(for_guest) = for_guest {
                self.monitor.inherit_refusals(for_guest.finish());
            }
            if identity != self.lifecycle.epoch() {
                return Err(Error::new(
                    ErrorKind::Callback,
                    "a callback replaced the domain that called it",
                ));
            }
            self.callbacks.leave();
            self.monitor.control_mut().leave(&enclosure);
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(error)) => return Err(self.callback_failed(error)),
                Err(panic) => return Err(self.callback_panicked(&*panic)),
            }
            self.lifecycle.check_health()?;
            signals::check::when_due();
            if self.monitor.is_fresh_copy()? {
                self.run_fork_handlers_in_callback()?;
            }
            match self.monitor.answer(caller)? {
                Stop::Returned => return Ok(()),
                Stop::Callback(next) => index = next,
            }
            self.monitor.enclose_again(&mut enclosure);
            self.before_callback();
        }
    }

    /// The handler for the pending host call. Fails if that host call ends the call.
    fn host_call_handler(&mut self) -> Result<Callback> {
        self.monitor.take_host_call()?;
        Ok(self.callbacks.host_call_handler().cloned().unwrap_or_else(|| {
            Arc::new(|domain| {
                domain.monitor.set_host_call_result(REFUSED);
                Ok(())
            })
        }))
    }

    #[cold]
    fn callback_failed(&mut self, error: AnyError) -> Error {
        match (error.downcast::<Error>(), self.lifecycle.check_health()) {
            // The guest itself failed, in a nested call, and the callback has only passed that on.
            (Ok(error), Err(doom)) if error.kind() == doom.kind() => *error,
            // An error that has come up through other domains is not wrapped again at each.
            (Ok(error), _) if error.kind() == ErrorKind::Callback => *error,
            (Ok(error), _) => {
                self.monitor.ended(ErrorKind::Callback, error.to_string()).with_source(error)
            }
            (Err(error), _) => {
                self.monitor.ended(ErrorKind::Callback, error.to_string()).with_source(error)
            }
        }
    }

    #[cold]
    fn callback_panicked(&mut self, panic: &(dyn Any + Send)) -> Error {
        self.monitor.ended(ErrorKind::Callback, format!("it panicked: {}", panic_message(panic)))
    }
}

/// The text of a panic's payload, or "no message" if it has none.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref().copied()).unwrap_or("no message")
}
