//! Calls. For the host, a call takes no lock but the domain's, and allocates nothing.

use super::domain;
use crate::caller::Caller;
use crate::nesting::Flags;
use crate::signature::Signature;
use crate::status::{Failure, Result};
use crate::sys::activation::{self, Activation};
use crate::sys::{Arguments, In, Out, ResultOut, Text};
use crate::table::Handle;
use crate::value::{CFunction, CPtr, with_scratch};

#[inline(always)]
pub fn call(
    caller: Caller,
    domain: Handle,
    function: In<CFunction>,
    args: Arguments,
    mut result: Option<ResultOut>,
) -> Result {
    let CFunction { code, signature } = function.read()?;
    let (signature, code) = (Signature::numbered(signature)?, code.get()?);
    let args = args.matching(signature.prototype.arguments())?;
    if let (Some(result), size @ 1..) = (&mut result, signature.result_size) {
        result.expect_bytes(size)?;
    }
    with_scratch(signature.result_size, |buffer| {
        let output = domain::with(caller, domain, |domain, record| {
            let output = domain.call_dynamic(code, &signature.prototype, args.values(), buffer);
            record.after_call(domain);
            output.map_err(|error| failed(error.into(), record.has(Flags::ESCALATE)))
        })?;
        result.map_or(Ok(()), |result| result.write(output))
    })
}

/// Fails the enclosing call too, if the domain escalates and there is such a call.
#[cold]
fn failed(failure: Failure, escalates: bool) -> Failure {
    if escalates && failure.error.kind().ends_call() {
        activation::find(Activation::encloses_caller, |enclosing| {
            enclosing.map(|enclosing| enclosing.fail_call(failure.clone()))
        });
    }
    failure
}

pub fn function_at(
    caller: Caller,
    code: CPtr,
    signature: Text,
    function: Out<CFunction>,
) -> Result {
    function.write(Signature::read(caller, signature)?.function(code.get()?))
}
