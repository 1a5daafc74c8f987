//! Idle instances. A thread finds the one that it last used without a lock.
//!
//! Each thread has a spot, which it shares with few others or none. One that finds its spot empty
//! joins a queue, and at its head looks in all the spots. While anybody is in the queue, everybody
//! joins it, so callers are served in the order in which they came.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, Thread};

use cofferdam_os::fork::{self, Guard, Mutex};

use super::nesting::Wait;
use crate::Result;
use crate::sys::spot::Spot;

const MAX_SPOTS: usize = 64;

thread_local! {
    static THREAD_NUMBER: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct Shelf<T> {
    /// Their number is a power of two.
    spots: Box<[Spot<T>]>,
    has_queue: AtomicBool,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// The items that exist or are being made, in use or not.
    made: usize,
    /// Those whose spot has been taken by another.
    spare: Vec<Box<T>>,
    queue: VecDeque<Thread>,
    fork_generation: u32,
}

impl<T> Shelf<T> {
    pub fn new(capacity: usize) -> Self {
        let spots = (0..capacity.next_power_of_two().min(MAX_SPOTS)).map(|_| Spot::empty());
        let (spare, queue, fork_generation) = (Vec::new(), VecDeque::new(), fork::generation());
        let state = Mutex::new(State { made: 0, spare, queue, fork_generation });
        Self { spots: spots.collect(), has_queue: false.into(), state }
    }

    #[inline(always)]
    pub fn take_nearest(&self) -> Option<Box<T>> {
        if self.has_queue.load(Relaxed) { None } else { self.spot().replace(None) }
    }

    /// Waits for an item, or else for the right to make one.
    pub fn take(
        &self,
        capacity: impl Fn() -> usize,
        mut wait: Option<&mut Wait>,
    ) -> Result<Option<Box<T>>> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        if THREAD_NUMBER.get() == 0 {
            THREAD_NUMBER.set(THREADS.fetch_add(1, Relaxed) + 1);
        }
        let (me, mut state) = (thread::current(), self.lock());
        state.queue.push_back(me.clone());
        // Either we see an item in its spot, or the thread that puts it there sees this.
        self.has_queue.store(true, SeqCst);
        let taken = loop {
            if state.queue.front().is_some_and(|first| first.id() == me.id()) {
                if let Some(item) = state.spare.pop().or_else(|| self.empty_spots().next()) {
                    break Ok(Some(item));
                } else if state.made < capacity() {
                    state.made += 1;
                    break Ok(None);
                }
            }
            drop(state);
            let waited = wait.as_mut().map(|wait| wait.a_little()).unwrap_or_else(|| {
                thread::park();
                Ok(())
            });
            state = self.lock();
            if let Err(error) = waited {
                break Err(error);
            }
        };
        state.queue.retain(|other| other.id() != me.id());
        self.has_queue.store(!state.queue.is_empty(), SeqCst);
        state.wake_next();
        taken
    }

    /// Returns an item, or the right to have one.
    #[inline(always)]
    pub fn put_back(&self, item: Option<Box<T>>) {
        let is_lost = item.is_none();
        let displaced = item.and_then(|item| self.spot().replace(Some(item)));
        if is_lost || displaced.is_some() || self.has_queue.load(SeqCst) {
            self.put_back_slowly(is_lost, displaced);
        }
    }

    #[cold]
    fn put_back_slowly(&self, is_lost: bool, displaced: Option<Box<T>>) {
        let mut state = self.lock();
        state.made = state.made.saturating_sub(is_lost.into());
        state.spare.extend(displaced);
        state.wake_next();
    }

    /// Takes all idle items away.
    pub fn clear(&self) -> Vec<Box<T>> {
        let mut state = self.lock();
        let idle: Vec<_> = state.spare.drain(..).chain(self.empty_spots()).collect();
        state.made = state.made.saturating_sub(idle.len());
        state.wake_next();
        idle
    }

    pub fn wake_next(&self) {
        self.lock().wake_next();
    }

    #[inline(always)]
    fn spot(&self) -> &Spot<T> {
        &self.spots[THREAD_NUMBER.get() & (self.spots.len() - 1)]
    }

    fn empty_spots(&self) -> impl Iterator<Item = Box<T>> {
        self.spots.iter().filter_map(|spot| spot.replace(None))
    }

    /// In a forked child, first forgets the parent's other threads and what they were using.
    fn lock(&self) -> Guard<'_, State<T>> {
        let mut state = self.state.lock();
        if state.fork_generation != fork::generation() {
            state.spare.extend(self.empty_spots());
            (state.made, state.fork_generation) = (state.spare.len(), fork::generation());
            state.queue.clear();
            self.has_queue.store(false, SeqCst);
        }
        state
    }
}

impl<T> State<T> {
    fn wake_next(&self) {
        if let Some(next) = self.queue.front() {
            next.unpark();
        }
    }
}
