//! The host's own functions in a guest, and that code's way back to the host.

use std::sync::Arc;

use super::Domain;
use super::callback::Callback;
use crate::image::in_guest;
use crate::memory::Rights;
use crate::monitor::host_call::REFUSED;
use crate::value::Typed;
use crate::{Error, ErrorKind, Function, Ptr, Result, Signature};

impl Domain {
    /// Like [`Image::own_function`](crate::Image::own_function), but for this domain alone: the
    /// result goes stale as any of its pointers does.
    pub fn own_function<S: Signature>(&mut self, address: usize) -> Result<Function<S>> {
        self.make_ready()?;
        Ok(Function::new(self.own_function_address(address)?, self.epoch))
    }

    /// Calls the guest's copy of a function in the image's own file.
    #[inline(always)]
    pub(crate) fn call_own<S: Signature>(
        &mut self,
        address: usize,
        args: S::Args,
    ) -> Result<S::Output> {
        // A rollback may bring another load of the image, at other addresses.
        self.make_ready()?;
        let host_bias = self.library.host_file.as_ref().map_or(0, |file| file.bias);
        let own_bias = self.base.runtime.own_bias.wrapping_sub(self.base.shift);
        let address = own_bias.wrapping_add(address.wrapping_sub(host_bias) as u64);
        self.call_at(Ptr::new(address, self.base.epochs[0]), Typed::<S>(args))
    }

    /// An error with the guest's present state, for a panic that may yet end the call.
    pub(crate) fn panic_report(&mut self, message: u64, length: u64) -> Error {
        self.monitor.ended_by_guest(ErrorKind::Panic, message, length)
    }

    /// The handler for the pending host call. Fails if that host call ends the call.
    pub(super) fn host_call_handler(&mut self) -> Result<Callback> {
        self.monitor.take_host_call()?;
        Ok(self.host_calls.clone().unwrap_or_else(|| {
            Arc::new(|domain| {
                domain.monitor.set_host_call_result(REFUSED);
                Ok(())
            })
        }))
    }

    pub(crate) fn own_function_address(&mut self, address: usize) -> Result<u64> {
        let memory = self.monitor.memory();
        let found = match &self.library.host_file {
            Some(file) if file.span.contains(&address) => {
                Some(self.base.runtime.own_bias.wrapping_add((address - file.bias) as u64))
            }
            _ => in_guest(&memory.modules(), address),
        };
        found.filter(|&found| memory.check(found, 1, Rights::EXEC).is_ok()).ok_or_else(|| {
            let message = format!(
                "the host's address {address:#x} is not code that {} has or links: make an image \
                 of the file that holds the function, with `Image::containing`",
                self.library.name.display()
            );
            Error::new(ErrorKind::MissingSymbol, message)
        })
    }
}
