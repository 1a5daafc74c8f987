//! Functions that C gives us to call: callbacks, set-ups and makers of domains.

use std::sync::{Arc, Weak};

use cofferdam::Domain;
use cofferdam::embed::DomainExt;

use crate::caller::Caller;
use crate::last_error;
use crate::nesting::{Charge, Record};
use crate::status::{Failure, Result, Status};
use crate::sys::activation::{self, Activation};
use crate::sys::{Convention, Function};

/// About how many bytes the host spends on keeping a routine.
const COST: u64 = 256;

/// A function that runs where it came from: in the host, or in the guest that gave it.
pub struct Routine<T> {
    function: Function<T>,
    /// The guest that gave it.
    author: Option<Weak<Record>>,
    _charge: Option<Charge>,
}

impl<T: Convention> Routine<T> {
    pub fn new(caller: Caller, function: Function<T>) -> Result<Self> {
        let author = match caller {
            Caller::Host => None,
            Caller::Guest(guest) => Some(Arc::downgrade(guest.record())),
        };
        Ok(Self { function, author, _charge: caller.charge(COST, 0)? })
    }

    /// Runs the function on `block`, which it may change. Returns the address at which it saw that.
    #[inline]
    pub fn run(&self, input: &T::Input<'_>, block: &mut [u8]) -> Result<u64> {
        match self.function {
            Function::Host(ref function) => match function.call_with(input, block) {
                Status::OK => Ok(block.as_ptr().addr() as u64),
                status => Err(passed_on(status, last_error::take())),
            },
            Function::Guest { code, context } => self.as_author(|author| match author {
                Caller::Guest(guest) => run_in_guest::<T>(guest, code, context, input, block),
                Caller::Host => unreachable!("a guest's function has an author"),
            }),
        }
    }

    /// Acts for whoever gave the routine. A guest that did is waiting in a host call, since nobody
    /// else can use its children.
    pub fn as_author<R>(&self, body: impl FnOnce(Caller) -> Result<R>) -> Result<R> {
        let Some(author) = &self.author else { return body(Caller::Host) };
        let absent = || Status::UNAVAILABLE.because("the guest that made it is not running");
        activation::find(
            |guest| Weak::as_ptr(author) == Arc::as_ptr(guest.record()),
            |guest| body(Caller::Guest(guest.ok_or_else(absent)?)),
        )
    }
}

/// Copies `block` into the guest, calls the function there, and copies the block back.
fn run_in_guest<T: Convention>(
    guest: &Activation,
    code: u64,
    context: u64,
    input: &T::Input<'_>,
    block: &mut [u8],
) -> Result<u64> {
    let run = |domain: &mut Domain| {
        let copy = domain.alloc::<u8>(block.len())?;
        let address = domain.address(copy)?;
        let args = T::encode(input, block, address, context);
        domain.disclosing(|domain| domain.write_slice(copy, block))?;
        let code = cofferdam::Function::from_ptr(domain.pointer(code));
        let status = domain.call::<fn(u64, u64, u64, u64) -> i32>(&code, args.into())?;
        domain.disclosing(|domain| domain.read_into(copy, block))?;
        domain.free(copy)?;
        Ok((Status(status), address))
    };
    match guest.borrow(|domain| guest.record().run(domain, run)) {
        Ok((Status::OK, address)) => Ok(address),
        Ok((status, _)) => Err(passed_on(status, guest.record().handles().made.failure.take())),
        Err(failure) => {
            guest.fail_call(failure);
            Err(Status::CALLBACK_FAILED.because("the guest that serves it has failed"))
        }
    }
}

/// The failure that a routine means by returning `status`.
#[cold]
fn passed_on(status: Status, latest: Option<Failure>) -> Failure {
    latest.filter(|latest| latest.status == status).unwrap_or_else(|| {
        let name = status.name().to_string_lossy();
        Status::CALLBACK_FAILED.because(format!("it returned {}, {name}", status.0))
    })
}
