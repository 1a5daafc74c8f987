//! The boundary with C. All of the crate's `unsafe` code is below this module.
//!
//! It rests on one promise, which any C library asks for: each pointer and function that the *host*
//! passes is null or is what the header says. Each exported function takes that promise in
//! [`Parameter::check`], which makes the types that safe code uses. A guest promises nothing, and its
//! pointers are only ever given to its `Domain` to copy through.
#![allow(unsafe_code)]

pub mod activation;
mod arguments;
mod exports;
mod function;
pub mod host_call;
mod memory;
mod parameter;
mod system;
pub mod vault;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::arguments::{Arguments, ResultOut};
pub use self::exports::serve;
pub use self::function::{
    Body, BytesUser, Callback, Convention, DomainUser, Function, HostFunction, Invocation, Maker,
};
pub use self::memory::{Allocation, Argv, In, MAX_BYTES, Out, Slice, SliceMut, Text};
pub use self::parameter::Address;
use self::parameter::Parameter;
pub use self::system::{duplicate, keep_loaded};
use crate::last_error;
use crate::status::{Failure, Result, Status};

/// Runs the body of an exported function. A failure or a panic becomes the thread's latest.
#[inline(always)]
pub fn boundary(body: impl FnOnce() -> Result) -> Status {
    unsafe extern "C" {
        fn pthread_setcancelstate(new: i32, old: *mut i32) -> i32;
    }
    const DISABLED: i32 = 1;
    // A cancellation unwinds the thread's stack, which aborts the process if it meets our frames.
    let mut state = DISABLED;
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(DISABLED, &mut state) };
    let outcome = catch_unwind(AssertUnwindSafe(body));
    // SAFETY: as above. A deferred cancellation waits for the caller's next cancellation point.
    unsafe { pthread_setcancelstate(state, &mut state) };
    match outcome {
        Ok(Ok(())) => Status::OK,
        Ok(Err(failure)) => last_error::set(failure),
        Err(panic) => last_error::set(panicked(&*panic)),
    }
}

#[cold]
fn panicked(panic: &(dyn std::any::Any + Send)) -> Failure {
    let message = cofferdam::embed::panic_message(panic);
    Status::INTERNAL.because(format!("a bug in Cofferdam, which should be reported: {message}"))
}
