//! The host's side of host calls.

use cofferdam::Domain;
use cofferdam::embed::REFUSED;

use super::Record;
use crate::last_error::Part;
use crate::status::{AnyError, Failure, Result};
use crate::sys;
use crate::sys::activation::{self, Activation};
use crate::sys::host_call::{ERROR_SERVICE, Request};

/// Serves one request. An error ends the guest's call.
pub fn answer(domain: &mut Domain, service: u64, args: [u64; 5]) -> Result<u64, AnyError> {
    let Some(record) = Record::of(domain).filter(|_| service >= ERROR_SERVICE) else {
        return Ok(REFUSED);
    };
    record.settle(domain);
    let answer = activation::enter(domain, &record, |guest| match service {
        ERROR_SERVICE => describe_failure(guest, args),
        _ => Ok(serve(guest, service, args[0])),
    });
    record.settle(domain);
    answer.map_err(Failure::into_any)
}

/// Runs the function that the guest has called, and returns its status.
fn serve(guest: &Activation, service: u64, address: u64) -> u64 {
    let mut request = Request::new();
    let served = guest.read(address, 1).and_then(|bytes| {
        request.bytes = bytes[0];
        sys::serve(guest, service, &mut request)
    });
    let Err(failure) = served else { return 0 };
    guest.record().handles().made.failure.insert(failure).status.0 as u64
}

/// Returns the length of a part of the guest's latest failure, and copies it in if it fits.
fn describe_failure(guest: &Activation, [part, index, address, space, _]: [u64; 5]) -> Result<u64> {
    let (failure, part) =
        (guest.record().handles().made.failure.clone(), Part::ALL.get(part as usize));
    let Some(bytes) = failure.and_then(|failure| part?.of(&failure, index as usize)) else {
        return Ok(REFUSED);
    };
    if bytes.len() as u64 <= space {
        guest.write(address, &bytes)?;
    }
    Ok(bytes.len() as u64)
}
