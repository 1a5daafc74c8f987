//! The methods of a domain that only `#[sandbox]` needs.

use cofferdam_runtime::elf::Import;

use super::Domain;
use crate::value::{Epoch, Typed};
use crate::{Error, ErrorKind, Ptr, Result, Signature};

impl Domain {
    /// Calls the guest's copy of the function that the host has at `address`, in the image's file.
    #[inline(always)]
    pub(crate) fn call_own<S: Signature>(
        &mut self,
        address: usize,
        args: S::Args,
    ) -> Result<S::Output> {
        // A rollback may bring another load of the image, at other addresses.
        self.make_ready()?;
        let host_bias = self.lifecycle.library().host_file.as_ref().map_or(0, |file| file.bias);
        let state = self.lifecycle.state();
        let offset = address.wrapping_sub(host_bias) as u64;
        let (address, epoch) = state.in_image(state.runtime.own_bias.wrapping_add(offset));
        self.call_at(Ptr::new(address, epoch), Typed::<S>(args))
    }

    /// Allocates bytes in the guest, and does not clear them.
    pub(crate) fn reserve(&mut self, length: usize) -> Result<Ptr<u8>> {
        let ptr = self.call_import::<fn(usize) -> Ptr<u8>>(Import::Malloc, (length,))?;
        self.allocated(ptr, length)
    }

    /// Like [`copy_out`](Self::copy_out), into an empty buffer that may have the capacity already.
    #[inline]
    pub(crate) fn copy_into(
        &self,
        buffer: &mut Vec<u8>,
        ptr: Ptr<u8>,
        length: usize,
    ) -> Result<()> {
        if length > buffer.capacity() {
            return self.copy_out(ptr, length).map(|bytes| *buffer = bytes);
        }
        buffer.resize(length, 0);
        self.read_into(ptr, buffer)
    }

    /// An error with the guest's present backtrace, for a panic that may yet end the call.
    pub(crate) fn panic_report(&mut self, message: u64, length: u64) -> Error {
        self.monitor.ended_by_guest(ErrorKind::Panic, message, length)
    }

    /// Changes at each rollback.
    pub(crate) fn epoch(&self) -> Epoch {
        self.lifecycle.epoch()
    }

    /// Takes a new domain's set-up out of its counters, since no user has made that call.
    pub(crate) fn discount_set_up(&mut self) {
        let stats = self.lifecycle.stats();
        [&stats.calls, &stats.rollbacks, &stats.nanoseconds].iter().for_each(|it| it.set(0));
    }

    /// Counts the latest failure under the kind that its caller is given.
    pub(crate) fn recount_failure(&mut self, counted: ErrorKind, given: ErrorKind) {
        let failures = &self.lifecycle.stats().failures;
        if counted != given {
            failures[counted as usize].set(failures[counted as usize].get().saturating_sub(1));
            failures[given as usize].add(1);
        }
    }

    /// Lets the host reach a private domain's memory for good. No user has a handle to the domain.
    pub(crate) fn disclose(&mut self) {
        self.grants.set_closed(false);
    }

    /// Makes sure that the guest is stopped, so that the host can use a Region that it may write.
    pub(crate) fn hold_still(&mut self) {
        self.monitor.hold_still();
    }
}
