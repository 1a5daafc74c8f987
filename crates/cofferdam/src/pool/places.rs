//! Who has a place in the pool, and who is next.
//!
//! A place is the right to one domain, which may not have been made yet. One that is given up goes
//! straight to the first in the queue, so nobody can slip in between.
//!
//! No domain is dropped, and no code of the user's runs, while the lock is held.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use cofferdam_os::fork::{self, Guard, Mutex};

use super::job::Job;
use super::member::Member;
use super::worker::Worker;
use crate::Result;

type Spawn = Box<dyn Fn() -> Result<Member> + Send + Sync>;

/// Orders the queue.
pub(super) type Ticket = u64;

pub(super) struct Places {
    pub capacity: usize,
    spawn: Spawn,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fork_generation: u32,
    taken: usize,
    /// The last to be used comes first, since the CPU's caches may still hold it.
    #[expect(clippy::vec_box, reason = "a domain is large, and moves in and out with each lease")]
    idle: Vec<Box<Member>>,
    /// A worker is either here or in a [`Place`], so there are no more workers than places.
    resting: Vec<Worker>,
    queue: BTreeMap<Ticket, Waiter>,
    last_ticket: Ticket,
}

enum Waiter {
    Thread(SyncSender<Place>),
    Job(Arc<Job>),
}

/// Dropping it passes it on, with what it holds.
pub(super) struct Place {
    places: Arc<Places>,
    fork_generation: u32,
    pub member: Option<Box<Member>>,
    pub worker: Option<Worker>,
}

impl Places {
    pub fn new(capacity: usize, spawn: Spawn) -> Self {
        Self { capacity, spawn, state: Mutex::default() }
    }

    /// How many places are taken, and how many users wait for one.
    pub fn load(&self) -> (usize, usize) {
        let state = self.lock();
        (state.taken, state.queue.len())
    }

    pub fn take_free(self: &Arc<Self>) -> Option<Place> {
        self.take(&mut self.lock())
    }

    pub fn wait_for_one(self: &Arc<Self>) -> Place {
        let mut state = self.lock();
        if let Some(place) = self.take(&mut state) {
            return place;
        }
        let (sender, receiver) = sync_channel(1);
        state.enqueue(Waiter::Thread(sender));
        drop(state);
        receiver.recv().expect("a thread leaves the queue only with a place")
    }

    pub fn submit(self: &Arc<Self>, job: Arc<Job>) -> Ticket {
        let mut state = self.lock();
        let (ticket, free) = (state.enqueue(Waiter::Job(job)), self.take(&mut state));
        drop(state);
        // Passing it on is what starts the job.
        drop(free);
        ticket
    }

    pub fn leave_queue(&self, ticket: Ticket) {
        let _dropped_unlocked = self.lock().queue.remove(&ticket);
    }

    fn take(self: &Arc<Self>, state: &mut State) -> Option<Place> {
        (state.taken < self.capacity).then(|| {
            state.taken += 1;
            self.place(state.idle.pop())
        })
    }

    fn place(self: &Arc<Self>, member: Option<Box<Member>>) -> Place {
        Place { places: self.clone(), fork_generation: fork::generation(), member, worker: None }
    }

    fn pass_on(self: &Arc<Self>, member: Option<Box<Member>>, mut worker: Option<Worker>) {
        loop {
            let mut state = self.lock();
            state.resting.extend(worker.take());
            let Some((_, waiter)) = state.queue.pop_first() else {
                state.taken -= 1;
                return state.idle.extend(member);
            };
            match waiter {
                Waiter::Thread(thread) => {
                    drop(state);
                    return drop(thread.send(self.place(member)));
                }
                Waiter::Job(job) => {
                    let resting = state.resting.pop();
                    drop(state);
                    match resting.map_or_else(Worker::start, Ok) {
                        Ok(worker) => return worker.assign(job, self.place(member)),
                        Err(error) => job.finish(Ok(Err(error))),
                    }
                }
            }
        }
    }

    fn lock(&self) -> Guard<'_, State> {
        let mut state = self.state.lock();
        if state.fork_generation != fork::generation() {
            // The other threads are gone, perhaps with the locks of their channels held.
            mem::forget((mem::take(&mut state.resting), mem::take(&mut state.queue)));
            (state.taken, state.fork_generation) = (0, fork::generation());
        }
        state
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        // In a forked child, this forgets the workers that must not be dropped.
        self.lock();
    }
}

impl State {
    fn enqueue(&mut self, waiter: Waiter) -> Ticket {
        self.last_ticket += 1;
        self.queue.insert(self.last_ticket, waiter);
        self.last_ticket
    }
}

impl Place {
    /// Makes its domain, if it has none that will do.
    pub fn fill(&mut self) -> Result<()> {
        self.member.take_if(|member| member.is_outdated());
        if self.member.is_none() {
            self.member = Some(Box::new((self.places.spawn)()?));
        }
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // A forked child has written off the places that were taken.
        if self.fork_generation == fork::generation() {
            self.places.pass_on(self.member.take(), self.worker.take());
        }
    }
}
