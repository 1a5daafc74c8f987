//! The domains that are waiting on this thread for a callback or a host call to return.
//!
//! A domain is borrowed for the whole of a call, and a callback reborrows it. C code has only the
//! handle, so the callback leaves its borrow here, where the handle finds it. Callbacks that switch
//! coroutines end in any order.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cofferdam::Domain;
use cofferdam::embed::StackMark;

use crate::nesting::Record;
use crate::status::{Failure, Result, Status};

thread_local! {
    static INNERMOST: Cell<*const Activation> = const { Cell::new(ptr::null()) };
}

/// A domain that has called out to the host. It lives in a frame of [`enter`], and only deeper frames
/// see it, by reference.
pub struct Activation {
    record: NonNull<Arc<Record>>,
    /// `None` while the domain is borrowed.
    domain: Cell<Option<NonNull<Domain>>>,
    /// A failure that ends the call, whatever the borrower returns.
    failure: Cell<Option<Failure>>,
    frame: StackMark,
    outer: Cell<*const Activation>,
}

/// Makes `domain` available through its handle while `body` runs.
#[inline]
pub fn enter<R>(
    domain: &mut Domain,
    record: &Arc<Record>,
    body: impl FnOnce(&Activation) -> Result<R>,
) -> Result<R> {
    let activation = Activation {
        record: record.into(),
        domain: Some(domain.into()).into(),
        failure: None.into(),
        frame: StackMark::here(),
        outer: INNERMOST.get().into(),
    };
    INNERMOST.set(&raw const activation);
    let outcome = body(&activation);
    activation.failure.take().map_or(outcome, Err)
}

/// Shows `body` the innermost activation that passes `test`.
#[inline]
pub fn find<R>(
    test: impl Fn(&Activation) -> bool,
    body: impl FnOnce(Option<&Activation>) -> R,
) -> R {
    body(chain().find(|activation| test(activation)))
}

/// Innermost first.
#[inline]
fn chain<'a>() -> impl Iterator<Item = &'a Activation> {
    // SAFETY: an activation leaves the chain before its frame ends, which it cannot do while
    // borrowed.
    let at = |activation: *const Activation| unsafe { activation.as_ref() };
    std::iter::successors(at(INNERMOST.get()), move |activation| at(activation.outer.get()))
}

impl Drop for Activation {
    #[inline]
    fn drop(&mut self) {
        if ptr::eq(INNERMOST.get(), self) && self.domain.get().is_some() {
            return INNERMOST.set(self.outer.get());
        }
        let inner = chain().find(|activation| ptr::eq(activation.outer.get(), self));
        match inner.filter(|_| self.domain.get().is_some()) {
            Some(inner) => inner.outer.set(self.outer.get()),
            None if std::thread::panicking() => INNERMOST.set(self.outer.get()),
            None => {
                eprintln!(
                    "cofferdam: a callback must return on the thread that it began on, and after \
                     the calls that it has made in its own domain"
                );
                std::process::abort();
            }
        }
    }
}

impl Activation {
    #[inline]
    pub fn record(&self) -> &Arc<Record> {
        // SAFETY: `enter` holds the borrow.
        unsafe { self.record.as_ref() }
    }

    /// True if the running code is beneath this activation, and not in another coroutine.
    pub fn encloses_caller(&self) -> bool {
        self.frame.encloses_caller()
    }

    #[inline]
    pub fn borrow<R>(&self, body: impl FnOnce(&mut Domain) -> Result<R>) -> Result<R> {
        let busy = || Status::BUSY.because("the domain is in use by a call in progress");
        let mut domain = self.domain.take().ok_or_else(busy)?;
        // SAFETY: `enter` holds the exclusive borrow, and the pointer is out of its cell meanwhile.
        let outcome = body(unsafe { domain.as_mut() });
        self.domain.set(Some(domain));
        outcome
    }

    /// Fails the domain's call once the host returns to it. Only the first failure is kept.
    #[cold]
    pub fn fail_call(&self, failure: Failure) {
        self.failure.set(self.failure.take().or(Some(failure)));
    }
}
