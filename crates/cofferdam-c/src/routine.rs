//! Functions that C gives us to call: callbacks, set-ups and makers of domains.

use std::sync::{Arc, Weak};

use cofferdam::embed::DomainExt;
use cofferdam::{Domain, Function};

use crate::caller::Caller;
use crate::last_error;
use crate::nesting::{Charge, Record};
use crate::status::{Failure, Result, Status};
use crate::sys::Code;
use crate::sys::loan::{self, Loan};

/// About what the host spends on keeping one.
const COST: u64 = 256;

/// It runs where it came from: in the host, or in the guest that gave it.
pub struct Routine {
    code: Code,
    pub context: u64,
    author: Option<Weak<Record>>,
    _charge: Option<Charge>,
}

impl Routine {
    pub fn new(caller: Caller, code: Code, context: u64) -> Result<Self> {
        let author = match caller {
            Caller::Host => None,
            Caller::Guest(loan) => Some(Arc::downgrade(loan.record())),
        };
        Ok(Self { code, context, author, _charge: caller.charge(COST, 0)? })
    }

    /// Runs it on `block`, which it may change. `prepare` is told where the routine will see the
    /// block, fills it in, and returns the arguments.
    #[inline]
    pub fn run(
        &self,
        block: &mut [u8],
        prepare: impl FnOnce(&mut [u8], u64) -> [u64; 4],
    ) -> Result {
        self.as_author(|author| match author {
            Caller::Host => match self.code.call_in_host(block, prepare) {
                Status::OK => Ok(()),
                status => Err(passed_on(status, last_error::take())),
            },
            Caller::Guest(loan) => self.run_in_guest(loan, block, prepare),
        })
    }

    /// Acts for whoever gave the routine. If that is a guest, it is waiting in a host call, since
    /// nobody else can use its children.
    #[inline]
    pub fn as_author<R>(&self, body: impl FnOnce(Caller) -> Result<R>) -> Result<R> {
        let Some(author) = &self.author else { return body(Caller::Host) };
        let absent = || Status::UNAVAILABLE.because("the guest that made it is not running");
        loan::find(
            |loan| Weak::as_ptr(author) == Arc::as_ptr(loan.record()),
            |loan| body(Caller::Guest(loan.ok_or_else(absent)?)),
        )
    }

    fn run_in_guest(
        &self,
        loan: &Loan,
        block: &mut [u8],
        prepare: impl FnOnce(&mut [u8], u64) -> [u64; 4],
    ) -> Result {
        let run = |guest: &mut Domain| {
            let copy = guest.alloc::<u8>(block.len())?;
            let args = prepare(block, guest.address(copy)?);
            guest.disclosing(|guest| guest.write_slice(copy, block))?;
            let code = Function::from_ptr(guest.pointer(self.code.address()));
            let status = guest.call::<fn(u64, u64, u64, u64) -> i32>(&code, args.into())?;
            guest.disclosing(|guest| guest.read_into(copy, block))?;
            guest.free(copy)?;
            Ok(Status(status))
        };
        match loan.borrow(|guest| loan.record().run(guest, run)) {
            Ok(Status::OK) => Ok(()),
            Ok(status) => Err(passed_on(status, loan.record().holdings().made.failure.take())),
            Err(failure) => {
                loan.doom(failure);
                Err(Status::CALLBACK_FAILED.because("the guest that serves it has failed"))
            }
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
