//! Callbacks.

use cofferdam::Domain;
use cofferdam::dynamic::Value;

use super::domain;
use crate::caller::Caller;
use crate::nesting::Record;
use crate::routine::Routine;
use crate::signature::Signature;
use crate::status::{Failure, Result, Status};
use crate::sys::{Callback, Function, In, Invocation, Out, Text, activation};
use crate::table::Handle;
use crate::value::{CFunction, with_scratch};

pub fn new(
    caller: Caller,
    domain: Handle,
    signature: Text,
    callback: Function<Callback>,
    function: Out<CFunction>,
) -> Result {
    let signature = Signature::read(caller, signature)?;
    let routine = Routine::new(caller, callback)?;
    let code = domain::with(caller, domain, |domain, _| {
        Ok(domain.callback_dynamic(&signature.prototype, move |domain, args, buffer| {
            run(&routine, signature, domain, args, buffer).map_err(Failure::into_any)
        })?)
    })?;
    function.write(signature.function(code))
}

fn run<'b>(
    routine: &Routine<Callback>,
    signature: &Signature,
    domain: &mut Domain,
    args: &[Value],
    buffer: &'b mut [u8],
) -> Result<Value<'b>> {
    let record = Record::of(domain).expect("callbacks are made only in domains from C");
    let call = Invocation { domain: record.handle(), signature, args, result_size: buffer.len() };
    with_scratch(call.block_size(), |block| {
        let address = record.run(domain, |domain| {
            activation::enter(domain, &record, |_| routine.run(&call, block))
        })?;
        call.result(block, address, buffer)
    })
}

pub fn free(caller: Caller, domain: Handle, function: In<CFunction>) -> Result {
    let callback = cofferdam::Function::<fn()>::from_ptr(function.read()?.code.get()?);
    domain::with(caller, domain, |domain, _| Ok(domain.forget_callback(callback)?))
}

pub fn error(_: Caller, message: Text) -> Result {
    const MAX_MESSAGE: usize = 16 << 10;
    let message = message.get()?;
    let message = &message.to_bytes()[..message.count_bytes().min(MAX_MESSAGE)];
    Err(Status::CALLBACK_FAILED.because(String::from_utf8_lossy(message)))
}
