//! Calls from one sandboxed function to another's domain. The host makes them on the guest's
//! behalf, and passes the bytes along unread.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use cofferdam_runtime::policy::PolicyExt;

use super::declaration::Declaration;
use super::group::{Group, is_called};
use super::instance::{Contents, Reply, bad_reply};
use super::request::Request;
use super::template::Settings;
use super::wire::{Decoder, Encoder};
use super::{deadlock, service};
use crate::sys::guest;
use crate::{Domain, Error, ErrorKind, Ptr, Result};
use cofferdam_runtime::monitor::host_call::REFUSED;

const MAX_DEPTH: usize = 32;

// The last byte of an outcome, which says whether a reply or an error comes before it.
const RETURNED: u8 = 0;
const FAILED: u8 = 1;

/// The guest's half of a nested call.
#[cold]
pub(super) fn call(function: &'static Declaration, request: Request<'_>) -> Result<Reply> {
    let arguments = request.into_bytes("from another sandboxed function")?;
    let number = Declaration::all().position(|other| std::ptr::eq(other, function));
    let identity = [number.unwrap_or(usize::MAX) as u64, FxBuildHasher.hash_one(function.path)];

    let _turn = service::turn();
    let length = guest::tell(service::CALL, &arguments, identity);
    if length == REFUSED {
        let message = "this domain cannot call sandboxed functions: call it from the host, or from \
                       another sandboxed function, and not from a constructor";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mut bytes = service::fetch(length);
    if bytes.pop() == Some(RETURNED) {
        return Ok(Reply(Some(Contents {
            bytes,
            parcels: vec![],
            limit: usize::MAX,
            sender: None,
        })));
    }
    Err(Decoder::only(&bytes, usize::MAX).unwrap_or_else(bad_reply))
}

/// The host's half of a nested call. The calling guest handles a failure, so that too is an outcome.
pub(super) fn serve(
    caller: &mut Domain,
    (group, settings): (&'static Group, &Settings),
    (address, length): (u64, usize),
    [number, hash]: [u64; 2],
) -> Vec<u8> {
    let call = || {
        let function = Declaration::all().nth(number as usize).filter(|it| it.block.is_none());
        let function =
            function.filter(|it| FxBuildHasher.hash_one(it.path) == hash).ok_or_else(|| {
                let message = "it is in another executable or shared object: call it from the host";
                Error::new(ErrorKind::Unsupported, message)
            })?;
        if deadlock::depth() >= MAX_DEPTH {
            let message =
                format!("domains can be nested {MAX_DEPTH} deep: have the functions share one");
            return Err(Error::new(ErrorKind::StackOverflow, message));
        }
        if length > settings.max_reply {
            let message = "the arguments are over the caller's `max_reply`: raise it";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let is_listed = check_permission((group, settings), function)?;
        let request = Request::of_bytes(caller.copy_out(Ptr::at(address), length)?);
        let mut lease = function.group().lease()?;
        let instance = lease.item_mut();
        let memory = instance.settings.policy.memory_limit();
        if !is_listed {
            instance.domain.set_memory_limit(memory.min(caller.memory_limit()));
        }
        let reply = instance.call(function, &request, 0);
        instance.domain.set_memory_limit(memory);
        reply
    };
    let (mut outcome, ending) = match deadlock::holding(group, call) {
        Ok(Reply(contents)) => (contents.map(|it| it.bytes).unwrap_or_default(), RETURNED),
        Err(error) => {
            let mut encoder = Encoder::default();
            encoder.value(&error).expect("an error can always be written");
            (encoder.bytes, FAILED)
        }
    };
    outcome.push(ending);
    outcome
}

/// A hijacked guest can ask for any function with any arguments. So a callee that the source
/// does not list must have nothing that the caller lacks. Returns true if the callee is listed.
fn check_permission(
    (caller, settings): (&Group, &Settings),
    function: &'static Declaration,
) -> Result<bool> {
    let callee = function.group();
    let calls =
        |group: &Group| group.members.iter().flat_map(|it| it.options.calls).collect::<Vec<_>>();
    let listed = calls(caller);
    if listed.iter().any(|name| is_called(&callee.name, name) || is_called(function.path, name)) {
        return Ok(true);
    }
    let why = if callee.is_persistent {
        "keeps state".into()
    } else if let Err(lack) = callee.settings()?.policy.check_within(&settings.policy) {
        format!("has grants that the caller lacks ({lack})")
    } else if !calls(callee).iter().all(|name| listed.contains(name)) {
        "may call functions that the caller may not".into()
    } else {
        return Ok(false);
    };
    let (caller, name) = (&caller.name, function.name());
    let message =
        format!("it {why}, so {caller} must be allowed to call it: add `calls = \"{name}\"` there");
    Err(Error::new(ErrorKind::InvalidInput, message))
}
