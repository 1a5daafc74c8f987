//! The threads that run a pool's jobs.
//!
//! A job gets a thread only once it has a permit, and that thread counts as idle before the permit
//! is released. So a pool never has more threads at work than its capacity, and needs no queue here.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::job::Job;
use super::raw::{Owner, Permit};
use crate::{Error, Result};
use cofferdam_os::fork::{self, Guard, Mutex};

pub(crate) struct Executor {
    thread_name: &'static str,
    /// A thread that has had no job for this long ends.
    idle_timeout: Duration,
    idle: Arc<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    workers: Vec<Worker>,
    fork_generation: u32,
}

/// The only way to reach a worker thread, which ends when this is dropped.
struct Worker {
    thread: ThreadId,
    tasks: SyncSender<Box<dyn FnOnce() + Send>>,
}

/// A job's permit and thread. On drop, the item is recycled and both are released.
pub(super) struct Assignment<O: Owner> {
    pub permit: Permit<O>,
    worker: Option<Worker>,
}

impl Executor {
    pub fn new(thread_name: &'static str, idle_timeout: Duration) -> Self {
        Self { thread_name, idle_timeout, idle: Arc::default() }
    }

    /// Runs `job` on a worker. If no thread can be started, fails the job and returns the permit.
    pub(super) fn start<O: Owner>(&self, job: Job<O>, permit: Permit<O>) -> Option<Permit<O>> {
        let idle = self.lock().workers.pop();
        let worker = match idle.map_or_else(|| self.start_worker(), Ok) {
            Ok(worker) => worker,
            Err(error) => {
                // The job wakes its task, and the waker's panic is not the concern of this thread.
                let _ = catch_unwind(AssertUnwindSafe(|| job(Err(error))));
                return Some(permit);
            }
        };
        let tasks = worker.tasks.clone();
        let assignment = Assignment { permit, worker: Some(worker) };
        let sent = tasks.send(Box::new(move || job(Ok(assignment))));
        assert!(sent.is_ok(), "a worker thread outlives its handle");
        None
    }

    fn start_worker(&self) -> Result<Worker> {
        let (tasks, inbox) = sync_channel::<Box<dyn FnOnce() + Send>>(1);
        let (idle, idle_timeout) = (Arc::downgrade(&self.idle), self.idle_timeout);
        let work = move || {
            loop {
                match inbox.recv_timeout(idle_timeout) {
                    // The next task may be here already, so not even a waker's panic ends the thread.
                    Ok(task) => drop(catch_unwind(AssertUnwindSafe(task))),
                    // This closes the channel, unless a job has just claimed the worker.
                    Err(RecvTimeoutError::Timeout) => {
                        let (Some(idle), me) = (idle.upgrade(), thread::current().id()) else {
                            continue;
                        };
                        idle.lock().workers.retain(|worker| worker.thread != me);
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        let started = thread::Builder::new().name(self.thread_name.into()).spawn(work);
        let handle = started.map_err(|cause| Error::system("start a thread for the job", cause))?;
        Ok(Worker { thread: handle.thread().id(), tasks })
    }

    /// In a forked child, this first forgets the parent's workers.
    fn lock(&self) -> Guard<'_, Idle> {
        let mut idle = self.idle.lock();
        if idle.fork_generation != fork::generation() {
            // Their threads are gone, perhaps with the locks of their channels held.
            mem::forget(mem::take(&mut idle.workers));
            idle.fork_generation = fork::generation();
        }
        idle
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // In a forked child, this forgets the workers that must not be dropped.
        self.lock();
    }
}

impl<O: Owner> Drop for Assignment<O> {
    fn drop(&mut self) {
        self.permit.recycle();
        // If the job has forked and this is the child, the thread ends, and the child with it.
        if self.permit.is_counted() {
            self.permit.owner().pool().executor.lock().workers.extend(self.worker.take());
        }
    }
}
