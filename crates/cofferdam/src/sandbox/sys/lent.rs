//! Lending a call's streams to the handler of its host calls, which can borrow nothing itself.

use std::cell::Cell;
use std::ptr::NonNull;

use crate::sandbox::service::Services;
use crate::sandbox::stream::Streams;

/// The instance whose call it is, and its streams.
type Loan = Option<(*const Services, NonNull<Streams<'static, 'static>>)>;

thread_local! {
    /// The innermost loan on this thread. It is empty while the streams are in use.
    static LOAN: Cell<Loan> = const { Cell::new(None) };
}

/// Puts a loan back, even if a stream panics.
struct Restore(Loan);

impl Drop for Restore {
    fn drop(&mut self) {
        LOAN.set(self.0);
    }
}

/// Lets [`borrow`] find `streams` while `call` runs.
pub fn lend<R>(to: &Services, streams: &mut Streams<'_, '_>, call: impl FnOnce() -> R) -> R {
    let _outer = Restore(LOAN.replace(Some((to, NonNull::from(streams).cast()))));
    call()
}

/// Runs `body` on the streams that have been lent to `services`, if there are any.
pub fn borrow<R>(services: &Services, body: impl FnOnce(&mut Streams<'_, '_>) -> R) -> Option<R> {
    let loan = Restore(LOAN.take());
    let (_, mut streams) = loan.0.filter(|&(owner, _)| std::ptr::eq(owner, services))?;
    // SAFETY: `lend` holds the exclusive borrow further up this thread's stack, and the loan is out
    // of `LOAN` until `body` returns. `body` takes any lifetimes, so it can keep or store nothing.
    Some(body(unsafe { streams.as_mut() }))
}
