//! Host calls: a callback that every guest has, for Cofferdam's own code inside it.
//!
//! A host call is the number of a service and five arguments. Anything in the guest can make one,
//! so each service must be safe to give to a hostile guest.

use super::{Monitor, Stop};
use crate::arch::Returned;
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::{Error, ErrorKind, Result};

/// The answer when the host does not offer a service.
pub const REFUSED: u64 = u64::MAX;

// The services that end the call. They take the address and the length of a message.
pub const FAIL: u64 = 0;
pub const PANIC: u64 = 1;

const MAX_MESSAGE: u64 = 16 << 10;

impl Monitor {
    /// The service and the arguments of the pending host call. Fails if that service ends the call.
    pub fn take_host_call(&mut self) -> Result<(u64, [u64; 5])> {
        let registers = self.cpu().arguments().integer;
        let (service, args) = (registers[0], std::array::from_fn(|index| registers[index + 1]));
        match service {
            FAIL => Err(self.ended_by_guest(ErrorKind::Failed, args[0], args[1])),
            PANIC => Err(self.ended_by_guest(ErrorKind::Panic, args[0], args[1])),
            _ => Ok((service, args)),
        }
    }

    pub fn set_host_call_result(&mut self, answer: u64) {
        self.cpu_mut().set_result(&Returned { integer: [answer, 0], ..Returned::default() });
    }

    /// Runs a guest that has no domain to serve it, and refuses each of its host calls.
    pub fn refusing_host_calls(
        &mut self,
        run: impl FnOnce(&mut Self) -> Result<Stop>,
    ) -> Result<Stop> {
        let caller = self.thread();
        let mut stop = run(self)?;
        while stop == Stop::Callback(Machine::HOST_CALL) {
            self.take_host_call()?;
            self.set_host_call_result(REFUSED);
            stop = self.answer(caller)?;
        }
        Ok(stop)
    }

    /// The error for an ending whose message is in the guest's memory.
    pub fn ended_by_guest(&mut self, kind: ErrorKind, address: u64, length: u64) -> Error {
        let mut message = vec![0; length.min(MAX_MESSAGE) as usize];
        if self.memory().read(address, &mut message).is_err() {
            message = b"its message cannot be read".into();
        }
        self.ended(kind, String::from_utf8_lossy(&message).into_owned())
    }
}
