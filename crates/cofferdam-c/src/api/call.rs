//! Calls. For the host, one takes no lock but the domain's, and allocates nothing.

use cofferdam::dynamic::{Type, Value};

use super::domain;
use crate::caller::Caller;
use crate::nesting::Flags;
use crate::signature::Signature;
use crate::status::{Failure, Result, invalid};
use crate::sys::{Nullable, Required, Text, loan};
use crate::table::Handle;
use crate::value::{CFunction, CPtr, CValue, Span, with_room};

#[inline(always)]
pub fn call(
    caller: Caller,
    domain: Handle,
    function: Required<CFunction>,
    args: Nullable<CValue>,
    count: usize,
    result: Nullable<CValue>,
) -> Result {
    let CFunction { code, signature } = caller.read(function)?;
    let (signature, code) = (Signature::numbered(signature)?, code.get()?);
    let types = signature.prototype.arguments();
    if count != types.len() {
        return Err(invalid(format!("the signature has {} arguments, not {count}", types.len())));
    }
    let args = caller.slice(args, count)?;
    let copies = check(caller, &args, types)?;
    let destination = match signature.result_room {
        0 => Nullable::from_caller(0),
        size => room_for_result(caller, result, size)?,
    };

    let mut copies = copies.iter();
    let mut bytes = |Span { data, size }| match caller {
        Caller::Host => data.slice_in_host(size).unwrap_or_default(),
        Caller::Guest(_) => copies.next().map_or(&[][..], Vec::as_slice),
    };
    let values = args.iter().map(|arg| arg.get(&mut bytes));
    with_room(signature.result_room, |room| {
        let output = domain::with(caller, domain, |domain, record| {
            let output = domain.call_dynamic(code, &signature.prototype, values, room);
            record.after_call(domain);
            output.map_err(|error| failed(error.into(), record.has(Flags::ESCALATE)))
        })?;
        if result.is_null() {
            return Ok(());
        } else if let Value::Bytes(bytes) = output {
            caller.write_bytes(destination, bytes)?;
        }
        caller.write(result, CValue::new(output, destination.address()))
    })
}

/// Checks the arguments, and returns copies of those that are bytes in a guest.
#[inline(always)]
fn check(caller: Caller, args: &[CValue], types: &[Type]) -> Result<Vec<Vec<u8>>> {
    let mut copies = Vec::new();
    for (arg, expected) in args.iter().zip(types) {
        arg.check()?;
        let Some(Span { data, size }) = arg.span() else { continue };
        if size != expected.size() {
            return Err(invalid(format!("the signature has {expected:?}, but got {size} bytes")));
        }
        let bytes = caller.bytes(data, size)?;
        if let Caller::Guest(_) = caller {
            copies.push(bytes.into_owned());
        }
    }
    Ok(copies)
}

fn room_for_result(
    caller: Caller,
    result: Nullable<CValue>,
    needed: usize,
) -> Result<Nullable<u8>> {
    if result.is_null() {
        return Ok(result.cast());
    }
    match caller.read(result)?.span() {
        Some(Span { data, size }) if size >= needed && !data.is_null() => Ok(data),
        _ => Err(invalid(format!(
            "the result is {needed} bytes: first set it to cofferdam_bytes(room, {needed})"
        ))),
    }
}

/// Sends a failure further up, if the domain asks for that and there is a call around this one.
#[cold]
fn failed(failure: Failure, escalates: bool) -> Failure {
    if escalates && failure.error.kind().ends_call() {
        loan::find(loan::Loan::encloses_caller, |around| {
            around.map(|around| around.doom(failure.clone()))
        });
    }
    failure
}

pub fn function_at(
    caller: Caller,
    code: CPtr,
    signature: Text,
    function: Required<CFunction>,
) -> Result {
    caller.write(function, Signature::read(caller, signature)?.function(code.get()?))
}
