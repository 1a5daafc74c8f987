//! Jobs: work that waits in a pool's queue, runs on its executor, and is awaited as a future.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;

use super::executor::Assignment;
use super::raw::{Owner, Ticket, Waiter};
use crate::{Canceller, Error, ErrorKind, Result};
use cofferdam_os::fork::{self, Mutex};

/// Does the work and wakes the task that awaits it, or fails that task if there is no thread.
pub(super) type Job<O> = Box<dyn FnOnce(Result<Assignment<O>>) + Send>;

/// What the work returned, or its panic.
type Outcome<T> = thread::Result<Result<T>>;

/// What a job shares with its future. The outcome and the waker are the user's, so neither is
/// dropped under the lock.
struct Progress<T> {
    is_abandoned: bool,
    /// Set only while the job has the item, so that no cancellation reaches the next user.
    canceller: Option<Canceller>,
    outcome: Option<Outcome<T>>,
    waker: Option<Waker>,
}

/// A job's turn on its worker thread.
pub(crate) struct Turn<'a, O: Owner, T> {
    assignment: Assignment<O>,
    progress: &'a Mutex<Progress<T>>,
}

impl<O: Owner, T> Turn<'_, O, T> {
    /// Gives the job its item, which may have to be made. Fails if the future has been dropped.
    pub fn begin(&mut self) -> Result<&mut O::Item> {
        let permit = &mut self.assignment.permit;
        permit.fill()?;
        let canceller = permit.owner().clone().canceller(permit.item_mut())?;
        let mut progress = self.progress.lock();
        if progress.is_abandoned {
            return Err(Error::new(ErrorKind::Cancelled, "the job was cancelled"));
        }
        progress.canceller = canceller;
        Ok(permit.item_mut())
    }
}

impl<O: Owner, T> Drop for Turn<'_, O, T> {
    fn drop(&mut self) {
        self.progress.lock().canceller = None;
    }
}

/// The future of a job. Dropping it cancels the job.
pub(crate) struct JobHandle<O: Owner, T> {
    owner: O,
    ticket: Ticket,
    progress: Arc<Mutex<Progress<T>>>,
    fork_generation: u32,
}

impl<O: Owner, T: Send + 'static> JobHandle<O, T> {
    /// Puts `work` in the queue of `owner`'s pool.
    pub fn submit(
        owner: O,
        work: impl FnOnce(&mut Turn<'_, O, T>) -> Result<T> + Send + 'static,
    ) -> Self {
        let progress =
            Progress { is_abandoned: false, canceller: None, outcome: None, waker: None };
        let progress = Arc::new(Mutex::new(progress));
        let shared = progress.clone();
        let job = move |assignment: Result<Assignment<O>>| {
            // The turn ends first, so the task that wakes finds the permit free.
            let run = || work(&mut Turn { assignment: assignment?, progress: &shared });
            let outcome = catch_unwind(AssertUnwindSafe(run));
            let mut progress = shared.lock();
            progress.outcome = Some(outcome);
            let waker = progress.waker.take();
            drop(progress);
            waker.into_iter().for_each(Waker::wake);
        };
        let ticket = owner.pool().enqueue(&owner, Waiter::Job(Box::new(job)));
        Self { owner, ticket, progress, fork_generation: fork::generation() }
    }
}

impl<O: Owner, T> Future for JobHandle<O, T> {
    type Output = Outcome<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome<T>> {
        if self.fork_generation != fork::generation() {
            let message = "the process has forked, and the job is the parent's: run it again";
            return Poll::Ready(Ok(Err(Error::new(ErrorKind::Cancelled, message))));
        }
        let (waker, mut progress) = (context.waker().clone(), self.progress.lock());
        let (outcome, _old_waker) = (progress.outcome.take(), progress.waker.replace(waker));
        drop(progress);
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<O: Owner, T> Drop for JobHandle<O, T> {
    fn drop(&mut self) {
        let mut progress = self.progress.lock();
        progress.is_abandoned = true;
        progress.canceller.iter().for_each(Canceller::cancel_all);
        let _waker = progress.waker.take();
        drop(progress);
        self.owner.pool().leave_queue(&self.owner, self.ticket);
    }
}
