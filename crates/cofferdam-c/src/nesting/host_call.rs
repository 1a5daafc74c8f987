//! The host's side of host calls.

use cofferdam::Domain;
use cofferdam::embed::REFUSED;

use super::Record;
use crate::caller::Caller;
use crate::last_error::Part;
use crate::status::{AnyError, Failure, Result};
use crate::sys::host_call::{ERROR_SERVICE, Request};
use crate::sys::loan::{self, Loan};
use crate::sys::{self, Nullable};

/// Serves one request. An error ends the guest's call.
pub fn answer(domain: &mut Domain, service: u64, args: [u64; 5]) -> Result<u64, AnyError> {
    let Some(record) = Record::of(domain).filter(|_| service >= ERROR_SERVICE) else {
        return Ok(REFUSED);
    };
    record.settle(domain);
    let answer = loan::lend(domain, &record, |loan| match service {
        ERROR_SERVICE => describe_failure(loan, args),
        _ => Ok(serve(loan, service, args[0])),
    });
    record.settle(domain);
    answer.map_err(Failure::into_any)
}

/// Returns the status.
fn serve(loan: &Loan, service: u64, address: u64) -> u64 {
    let (caller, mut request) = (Caller::Guest(loan), Request::new());
    let served = caller.read(Nullable::from_caller(address)).and_then(|bytes| {
        request.bytes = bytes;
        sys::serve(caller, service, &mut request)
    });
    let Err(failure) = served else { return 0 };
    loan.record().holdings().made.failure.insert(failure).status.0 as u64
}

/// Returns the length of a part of the guest's latest failure, and copies it in if it fits.
fn describe_failure(loan: &Loan, [part, index, address, room, _]: [u64; 5]) -> Result<u64> {
    let (failure, part) =
        (loan.record().holdings().made.failure.clone(), Part::ALL.get(part as usize));
    let Some(bytes) = failure.and_then(|failure| part?.of(&failure, index as usize)) else {
        return Ok(REFUSED);
    };
    if bytes.len() as u64 <= room {
        Caller::Guest(loan).write_bytes(Nullable::from_caller(address), &bytes)?;
    }
    Ok(bytes.len() as u64)
}
