//! The door: a callback that every guest has, for Cofferdam's own code inside it.
//!
//! A knock is the number of a service and five arguments. Anything in the guest can knock, so a
//! service must be one that a hostile guest may have.

use super::{Monitor, Stop};
use crate::arch::Returned;
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::{Error, ErrorKind, Result};

/// The entry of the auxiliary vector that holds the door's address.
pub const AT_HOST_CALL: u64 = cofferdam_os::host::start::AT_HOST_CALL;

/// The answer when the host does not offer a service.
pub const REFUSED: u64 = u64::MAX;

/// These end the call. They take the address and the length of a message.
pub const FAIL: u64 = 0;
pub const PANIC: u64 = 1;

const MAX_MESSAGE: u64 = 16 << 10;

impl Monitor {
    /// The service and the arguments of the knock that has just come, unless it ends the call.
    pub fn take_host_call(&mut self) -> Result<(u64, [u64; 5])> {
        let registers = self.machine.arguments().integer;
        let (service, args) = (registers[0], std::array::from_fn(|index| registers[index + 1]));
        match service {
            FAIL => Err(self.ended_by_guest(ErrorKind::Failed, args[0], args[1])),
            PANIC => Err(self.ended_by_guest(ErrorKind::Panic, args[0], args[1])),
            _ => Ok((service, args)),
        }
    }

    pub fn set_host_call_result(&mut self, answer: u64) {
        self.machine.set_result(&Returned { integer: [answer, 0], ..Returned::default() });
    }

    /// Goes on past any knocks, refusing them, for a guest that is not a domain yet or never is.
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

    /// An ending with a message that is in the guest's memory.
    pub fn ended_by_guest(&mut self, kind: ErrorKind, address: u64, length: u64) -> Error {
        let mut message = vec![0; length.min(MAX_MESSAGE) as usize];
        if self.machine.memory.read(address, &mut message).is_err() {
            message = b"its message cannot be read".into();
        }
        self.ended(kind, String::from_utf8_lossy(&message).into_owned())
    }
}
