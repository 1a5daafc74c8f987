//! The boundary with C. All of the crate's `unsafe` code is below this module.
//!
//! It rests on one promise, which any C library asks for: each pointer, function and descriptor
//! that the *host* passes is null or is what the header says. A guest promises nothing, and its
//! pointers are only ever given to its `Domain` to copy through.
#![allow(unsafe_code)]

mod exports;
pub mod host_call;
pub mod loan;
mod pointer;
mod system;
mod vault;

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;

pub use self::exports::serve;
pub use self::pointer::{Code, Nullable, Pointer, Required, Text};
pub use self::system::{allocate, duplicate, keep_loaded, release};
pub use self::vault::{adopt, alias};
use crate::last_error;
use crate::status::{Failure, Result, Status};
use crate::table::Handle;
use crate::value::{CPtr, Span};

/// The type of a parameter of an exported function.
pub trait Parameter: Pod {
    /// Refuses what no function could use, before any has had an effect.
    #[inline(always)]
    fn check(self, _name: &'static str) -> Result {
        Ok(())
    }
}

impl Parameter for u8 {}
impl Parameter for i32 {}
impl Parameter for u32 {}
impl Parameter for u64 {}
impl Parameter for usize {}
impl Parameter for f64 {}
impl Parameter for Handle {}
impl Parameter for CPtr {}
impl Parameter for Span {}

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
