//! The domains whose callbacks this thread is in.
//!
//! A domain is borrowed for the whole of a call, and a callback borrows it in turn. C code has only
//! the handle, so the callback leaves its borrow here, where the handle finds it. Callbacks that
//! switch coroutines end in any order.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cofferdam::Domain;
use cofferdam::embed::DomainExt;
use cofferdam::embed::StackMark;

use crate::nesting::Record;
use crate::status::{Failure, Result, Status};

thread_local! {
    static INNERMOST: Cell<*const Loan> = const { Cell::new(ptr::null()) };
}

/// It lives in a frame of [`lend`], and is only ever seen by reference from deeper ones.
pub struct Loan {
    record: NonNull<Arc<Record>>,
    /// `None` while it is borrowed.
    domain: Cell<Option<NonNull<Domain>>>,
    /// A failure that ends the call, whatever the borrower returns.
    doom: Cell<Option<Failure>>,
    frame: StackMark,
    outer: Cell<*const Loan>,
}

/// Lends `domain` for as long as `body` runs.
#[inline]
pub fn lend<R>(
    domain: &mut Domain,
    record: &Arc<Record>,
    body: impl FnOnce(&Loan) -> Result<R>,
) -> Result<R> {
    let loan = Loan {
        record: record.into(),
        domain: Some(domain.into()).into(),
        doom: None.into(),
        frame: StackMark::here(),
        outer: INNERMOST.get().into(),
    };
    INNERMOST.set(&raw const loan);
    let outcome = body(&loan);
    loan.doom.take().map_or(outcome, Err)
}

/// Shows `body` the innermost loan that passes `test`.
#[inline]
pub fn find<R>(test: impl Fn(&Loan) -> bool, body: impl FnOnce(Option<&Loan>) -> R) -> R {
    body(chain().find(|loan| test(loan)))
}

/// Innermost first.
#[inline]
fn chain<'a>() -> impl Iterator<Item = &'a Loan> {
    // SAFETY: a loan leaves the chain before its frame ends, which it cannot do while borrowed.
    let at = |loan: *const Loan| unsafe { loan.as_ref() };
    std::iter::successors(at(INNERMOST.get()), move |loan| at(loan.outer.get()))
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        if ptr::eq(INNERMOST.get(), self) && self.domain.get().is_some() {
            return INNERMOST.set(self.outer.get());
        }
        let inner = chain().find(|loan| ptr::eq(loan.outer.get(), self));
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

impl Loan {
    #[inline]
    pub fn record(&self) -> &Arc<Record> {
        // SAFETY: `lend` holds the borrow.
        unsafe { self.record.as_ref() }
    }

    /// Whether the caller is within its callback, and not in another coroutine.
    pub fn encloses_caller(&self) -> bool {
        self.frame.encloses_caller()
    }

    #[inline]
    pub fn borrow<R>(&self, body: impl FnOnce(&mut Domain) -> Result<R>) -> Result<R> {
        let busy = || Status::BUSY.because("the domain is in use by a call in progress");
        let mut domain = self.domain.take().ok_or_else(busy)?;
        // SAFETY: `lend` holds the exclusive borrow, and the pointer is out of its cell meanwhile.
        let outcome = body(unsafe { domain.as_mut() });
        self.domain.set(Some(domain));
        outcome
    }

    /// Borrows it for the memory that the guest has named in a request, even if it is private.
    #[inline]
    pub fn as_asked<R>(&self, body: impl FnOnce(&mut Domain) -> Result<R>) -> Result<R> {
        self.borrow(|guest| guest.disclosing(body))
    }

    /// The first failure is the one that is kept.
    #[cold]
    pub fn doom(&self, failure: Failure) {
        self.doom.set(self.doom.take().or(Some(failure)));
    }
}
