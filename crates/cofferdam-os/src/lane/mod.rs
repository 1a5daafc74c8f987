//! Lanes: host threads of ours, on which guest threads run beside the thread that made the call.
//!
//! A lane does one *job* at a time. When the job is done it rings until the result is collected,
//! since an interrupt is lost if it comes just before the caller enters a guest. Idle lanes wait in
//! a pool for the whole process.

mod thread;
mod word;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::{Duration, Instant};

pub use self::thread::Annex;
use self::word::Word;
use crate::fork::{self, Mutex};
use crate::signals::Interrupter;
use crate::thread::Scheduling;

/// How long each side spins for the other. Waking a thread costs about as much.
const SPIN: Duration = Duration::from_micros(60);

/// The first and the longest wait for the answer to an interrupt, before it is sent again.
const RETRIES: [Duration; 2] = [Duration::from_micros(30), Duration::from_millis(1)];

/// How long a lane waits in the pool before its thread ends.
const IDLE_LIFE: Duration = Duration::from_secs(10);

// The states of a job.
const POSTED: u32 = 0;
const RUNNING: u32 = 1;
const DONE: u32 = 2;
const COLLECTED: u32 = 3;

static IDLE: Mutex<Vec<Arc<Worker>>> = Mutex::new(Vec::new());

/// Tells the thread that has posted a job to collect it. It may be called many times.
pub type Bell = Arc<dyn Fn() + Send + Sync>;

struct Worker {
    thread: AtomicI32,
    fork_generation: u32,
    scheduling: Scheduling,
    next: Mutex<Option<Arc<Progress>>>,
    /// Counts the jobs that have been posted.
    posts: Word,
}

type Work = Box<dyn FnOnce(&mut Turn<'_>) + Send>;

struct Progress {
    worker: Arc<Worker>,
    work: Mutex<Option<Work>>,
    state: Word,
    is_recalled: AtomicBool,
    bell: Bell,
}

/// What a job has of its lane.
pub struct Turn<'a> {
    progress: &'a Progress,
    annex: Option<&'a mut Annex>,
}

impl Turn<'_> {
    /// True once the job is to end. Interrupts come until it has.
    pub fn is_recalled(&self) -> bool {
        self.progress.is_recalled.load(SeqCst)
    }

    /// `None` if the C library has not put the thread pointer where one would fit.
    pub fn annex(&mut self) -> Option<&mut Annex> {
        self.annex.as_deref_mut()
    }
}

/// The use of an idle lane.
pub struct Lane(Arc<Worker>);

impl Lane {
    /// A lane with this thread's priority and CPUs.
    pub fn take() -> io::Result<Self> {
        let (scheduling, fork_generation) = (Scheduling::of_this_thread(), fork::generation());
        let mut idle = IDLE.lock();
        idle.retain(|worker| worker.fork_generation == fork_generation);
        if let Some(index) = idle.iter().rposition(|worker| worker.scheduling == scheduling) {
            return Ok(Self(idle.remove(index)));
        }
        drop(idle);
        let (thread, next, posts) = Default::default();
        let worker = Arc::new(Worker { thread, fork_generation, scheduling, next, posts });
        let theirs = worker.clone();
        thread::spawn(Box::new(move |annex| theirs.serve(annex)))?;
        Ok(Self(worker))
    }

    /// Starts `work`. Hold an [`Interrupter`] until the job has been collected.
    pub fn post<T: Send + 'static>(
        self,
        bell: Bell,
        work: impl FnOnce(&mut Turn<'_>) -> T + Send + 'static,
    ) -> Job<T> {
        let result = Arc::new(Mutex::new(None));
        let theirs = result.clone();
        let work: Work = Box::new(move |turn| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(turn)));
            *theirs.lock() = Some(outcome);
        });
        let (worker, work) = (self.0.clone(), Mutex::new(Some(work)));
        let (state, is_recalled) = Default::default();
        let progress = Arc::new(Progress { worker, work, state, is_recalled, bell });
        *self.0.next.lock() = Some(progress.clone());
        self.0.posts.set(self.0.posts.get().wrapping_add(1));
        Job { posted: Posted(Brake(progress)), result, lane: self }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        IDLE.lock().push(self.0.clone());
    }
}

impl Worker {
    fn serve(&self, mut annex: Option<Annex>) {
        self.thread.store(crate::thread::id(), SeqCst);
        loop {
            let since = Instant::now();
            let posts = self.posts.get();
            let Some(progress) = self.next.lock().take() else {
                self.posts.wait_while(posts, SPIN, IDLE_LIFE);
                let is_this = |other: &mut Arc<Self>| std::ptr::eq(&**other, self);
                if since.elapsed() >= IDLE_LIFE && IDLE.lock().extract_if(.., is_this).count() > 0 {
                    return;
                }
                continue;
            };
            if progress.state.change(POSTED, RUNNING) {
                let work = progress.work.lock().take();
                let mut turn = Turn { progress: &progress, annex: annex.as_mut() };
                work.into_iter().for_each(|work| work(&mut turn));
                progress.state.set(DONE);
            }
            progress.repeat_while(DONE, |_| (progress.bell)());
        }
    }
}

impl Progress {
    /// Calls `interrupt` at growing intervals, and tells it whether they have reached the longest.
    fn repeat_while(&self, state: u32, mut interrupt: impl FnMut(bool)) {
        let [mut wait, longest] = RETRIES;
        while self.state.get() == state {
            interrupt(wait == longest);
            let spin = if wait <= SPIN { wait } else { Duration::ZERO };
            self.state.wait_while(state, spin, wait - spin);
            wait = longest.min(2 * wait);
        }
    }
}

/// A job that is running, or is done and not yet collected. Dropping it halts it.
pub struct Job<T> {
    posted: Posted,
    result: Arc<Mutex<Option<std::thread::Result<T>>>>,
    lane: Lane,
}

struct Posted(Brake);

impl Drop for Posted {
    fn drop(&mut self) {
        self.0.halt();
        self.0.0.state.set(COLLECTED);
    }
}

impl<T> Job<T> {
    pub fn brake(&self) -> &Brake {
        &self.posted.0
    }

    /// Halts the job. It has no result if it had not begun.
    pub fn collect(self) -> (Lane, Option<T>) {
        drop(self.posted);
        let result = self.result.lock().take();
        (self.lane, result.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))))
    }
}

/// The means to end a job.
#[derive(Clone)]
pub struct Brake(Arc<Progress>);

impl Brake {
    pub fn is_done(&self) -> bool {
        self.0.state.get() >= DONE || self.0.worker.fork_generation != fork::generation()
    }

    /// Asks the job to end, so that several can do so at once.
    pub fn recall(&self) {
        let Progress { worker, work, state, is_recalled, .. } = &*self.0;
        if self.is_done() || is_recalled.swap(true, SeqCst) {
            return;
        }
        if state.change(POSTED, DONE) {
            let unstarted = work.lock().take();
            drop(unstarted);
        } else {
            crate::thread::interrupt(worker.thread.load(SeqCst));
        }
    }

    /// Returns once the job has ended, and has dropped all that it held.
    pub fn halt(&self) {
        if self.is_done() {
            return;
        }
        self.recall();
        self.0.state.wait_while(RUNNING, RETRIES[0], Duration::ZERO);
        let mut in_front = None;
        self.0.repeat_while(RUNNING, |is_late| {
            if is_late {
                // The host may have installed a handler of its own.
                in_front = Some(Interrupter::new());
            }
            crate::thread::interrupt(self.0.worker.thread.load(SeqCst));
        });
    }
}
