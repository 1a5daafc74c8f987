//! A job, as the worker that runs it and the task that awaits it see it.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{mem, panic, thread};

use cofferdam_os::fork::{self, Mutex};

use super::Lease;
use super::places::{Place, Places, Ticket};
use crate::{Canceller, Domain, Error, ErrorKind, Result};

type Output = Box<dyn Any + Send>;
type Work = Box<dyn FnOnce(&mut Domain) -> Result<Output> + Send>;

/// What the work returned, or its panic.
type Outcome = thread::Result<Result<Output>>;

/// The work, the outcome and the waker are the user's code, so none is dropped under the lock.
pub(super) struct Job(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    /// Until it starts or is cancelled.
    work: Option<Work>,
    /// Only while the job has the domain, so that no cancellation reaches the next user.
    canceller: Option<Canceller>,
    outcome: Option<Outcome>,
    waker: Option<Waker>,
}

impl Job {
    pub fn run(&self, place: Place) -> Result<Output> {
        struct Running<'a>(&'a Job);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.0.lock().canceller = None;
            }
        }

        let mut lease = Lease::new(place)?;
        let canceller = lease.canceller()?;
        let _until_the_lease_ends = Running(self);
        let work = {
            let mut progress = self.0.lock();
            progress.canceller = Some(canceller);
            progress.work.take()
        };
        work.ok_or_else(|| Error::new(ErrorKind::Cancelled, "the job was cancelled"))?(&mut lease)
    }

    pub fn finish(&self, outcome: Outcome) {
        let mut progress = self.0.lock();
        progress.outcome = Some(outcome);
        let waker = progress.waker.take();
        drop(progress);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Waits for a job, and cancels it when dropped.
pub(super) struct Submitted {
    places: Arc<Places>,
    job: Arc<Job>,
    ticket: Ticket,
    fork_generation: u32,
}

impl Submitted {
    pub fn new(places: Arc<Places>, work: Work) -> Self {
        let job = Arc::new(Job(Mutex::new(Progress { work: Some(work), ..Progress::default() })));
        let ticket = places.submit(job.clone());
        Self { places, job, ticket, fork_generation: fork::generation() }
    }
}

impl Future for Submitted {
    type Output = Result<Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut waker = Some(context.waker().clone());
        let outcome = {
            let mut progress = self.job.0.lock();
            mem::swap(&mut progress.waker, &mut waker);
            progress.outcome.take()
        };
        match outcome {
            Some(Ok(result)) => Poll::Ready(result),
            Some(Err(panic)) => panic::resume_unwind(panic),
            None if self.fork_generation == fork::generation() => Poll::Pending,
            None => {
                let message = "the process has forked, and the job is the parent's: run it again";
                Poll::Ready(Err(Error::new(ErrorKind::Cancelled, message)))
            }
        }
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        self.places.leave_queue(self.ticket);
        let _dropped_unlocked = {
            let mut progress = self.job.0.lock();
            if let Some(canceller) = &progress.canceller {
                canceller.cancel_all();
            }
            (progress.work.take(), progress.waker.take())
        };
    }
}
