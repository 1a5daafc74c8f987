//! `async` calls. Each runs on a thread of its group's, so it works on any executor and blocks none.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use cofferdam_os::fork::{self, Mutex};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Span};

use super::declaration::Declaration;
use super::inside::order;
use super::instance::Reply;
use super::request::Request;
use crate::domain::panic_message;
use crate::{Canceller, Error, ErrorKind, Result};

/// A thread that has had no work for this long ends.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Workers(Mutex<Crew>);

#[derive(Default)]
struct Crew {
    queue: VecDeque<Job>,
    idle: Vec<Thread>,
    size: usize,
    fork_generation: u32,
}

struct Job {
    function: &'static Declaration,
    arguments: Vec<u8>,
    /// Where the caller's own events go, if any go anywhere.
    tracing: Option<(Dispatch, Span)>,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    is_abandoned: bool,
    /// Only while the job has the domain, so that no cancellation reaches the next.
    canceller: Option<Canceller>,
    reply: Option<Result<Reply>>,
    waker: Option<Waker>,
}

/// Waits for a call. Dropping it cancels one that has not started, or that is transient: to end a
/// persistent one would lose the state that other callers rely on.
pub(super) struct Submitted {
    workers: &'static Workers,
    progress: Arc<Mutex<Progress>>,
    fork_generation: u32,
}

impl Submitted {
    pub fn new(function: &'static Declaration, arguments: Vec<u8>) -> Result<Self> {
        let (group, progress) = (function.group(), Arc::<Mutex<Progress>>::default());
        let tracing = (LevelFilter::current() != LevelFilter::OFF)
            .then(|| (tracing::dispatcher::get_default(Dispatch::clone), Span::current()));
        let job = Job { function, arguments, tracing, progress: progress.clone() };
        let submitted =
            Self { workers: &group.workers, progress, fork_generation: fork::generation() };
        group.workers.assign(job, group.instances).and(Ok(submitted))
    }
}

impl Future for Submitted {
    type Output = Result<Reply>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Reply>> {
        if self.fork_generation != fork::generation() {
            let message = "the process has forked, and the call is the parent's: make it again";
            return Poll::Ready(Err(Error::new(ErrorKind::Cancelled, message)));
        }
        let (waker, mut progress) = (context.waker().clone(), self.progress.lock());
        let (reply, _old_waker) = (progress.reply.take(), progress.waker.replace(waker));
        drop(progress);
        reply.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        let mut crew = self.workers.0.lock();
        // The queue and this future are the only owners of a job that has not started.
        let is_it = |job: &Job| Arc::ptr_eq(&job.progress, &self.progress);
        let may_be_queued = Arc::strong_count(&self.progress) > 1;
        let index = may_be_queued.then(|| crew.queue.iter().position(is_it)).flatten();
        let _unstarted = index.and_then(|index| crew.queue.remove(index));
        drop(crew);
        let mut progress = self.progress.lock();
        progress.is_abandoned = true;
        progress.canceller.iter().for_each(Canceller::cancel_all);
    }
}

impl Workers {
    fn assign(&'static self, job: Job, limit: usize) -> Result<()> {
        let mut crew = self.0.lock();
        if crew.fork_generation != fork::generation() {
            let fresh = Crew { fork_generation: fork::generation(), ..Crew::default() };
            std::mem::forget(std::mem::replace(&mut *crew, fresh));
        }
        crew.queue.push_back(job);
        if let Some(worker) = crew.idle.pop() {
            worker.unpark();
        } else if crew.size < limit {
            match thread::Builder::new().name("cofferdam-call".into()).spawn(|| self.work()) {
                Ok(_) => crew.size += 1,
                Err(_) if crew.size > 0 => {}
                Err(cause) => return Err(Error::system("start a thread for the call", cause)),
            }
        }
        Ok(())
    }

    fn work(&self) {
        while let Some(job) = self.next_job() {
            // Not even a waker's panic may end a thread that the crew counts on.
            let _ = catch_unwind(AssertUnwindSafe(|| job.run()));
        }
    }

    fn next_job(&self) -> Option<Job> {
        let (me, mut crew) = (thread::current(), self.0.lock());
        let mut was_called = true;
        while was_called && crew.queue.is_empty() {
            crew.idle.push(me.clone());
            drop(crew);
            thread::park_timeout(PATIENCE);
            crew = self.0.lock();
            let place = crew.idle.iter().position(|idle| idle.id() == me.id());
            was_called = place.map(|place| crew.idle.remove(place)).is_none();
        }
        crew.size -= usize::from(crew.queue.is_empty());
        crew.queue.pop_front()
    }
}

impl Job {
    fn run(self) {
        let Self { function, arguments, tracing, progress } = self;
        let reply = catch_unwind(AssertUnwindSafe(|| {
            let _context = tracing.map(|(dispatch, span)| {
                (tracing::dispatcher::set_default(&dispatch), span.entered())
            });
            call(function, &Request::of_bytes(arguments), &progress)
        }));
        let reply = reply.unwrap_or_else(|panic| {
            let message = format!("the call's thread panicked: {}", panic_message(&*panic));
            Err(Error::new(ErrorKind::Callback, message))
        });
        let mut progress = progress.lock();
        progress.reply = Some(reply);
        let waker = progress.waker.take();
        drop(progress);
        waker.into_iter().for_each(Waker::wake);
    }
}

fn call(
    function: &'static Declaration,
    request: &Request<'_>,
    progress: &Mutex<Progress>,
) -> Result<Reply> {
    let mut lease = function.group().lease()?;
    let (instance, is_transient) = (lease.instance(), !function.group().is_persistent);
    let canceller = is_transient.then(|| instance.domain.canceller()).transpose()?;
    {
        let mut progress = progress.lock();
        if progress.is_abandoned {
            return Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"));
        }
        progress.canceller = canceller;
    }
    let reply = instance.call(function, request, order::FROM_HOST);
    progress.lock().canceller = None;
    instance.domain.disown_cancellers();
    if instance.domain.recover().is_err() {
        instance.edition = None;
    }
    reply
}
