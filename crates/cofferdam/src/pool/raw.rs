//! The generic pool behind both [`Pool`](super::Pool) and `#[sandbox]`.
//!
//! **Fast path.** Each thread has a cell, which it shares with few other threads or none. It takes
//! an idle item from there, and puts it back, with one atomic swap each.
//!
//! **Slow path.** A thread whose cell is empty takes the lock and looks in every cell. If no item is
//! idle and none may be made, it joins the queue. The fast path is closed while the queue has a
//! waiter, so threads and jobs are served in the order in which they came.
//!
//! No item is dropped, and no code of the user's runs, while the lock is held.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::executor::Executor;
use super::job::Job;
use super::sys::AtomicBox;

use crate::{Canceller, Result};
use cofferdam_os::fork::{self, Guard, Mutex};

const MAX_CELLS: usize = 64;

/// The value of [`RawPool::open_in`] that closes the fast path. No process has this generation.
const CLOSED: u32 = u32::MAX;

thread_local! {
    /// Chooses the thread's cell. It is zero until the thread first takes a slow path.
    static THREAD_NUMBER: Cell<u32> = const { Cell::new(0) };
}

/// A handle to whatever contains a pool. It says how the pool's items are made and reused.
pub(crate) trait Owner: Clone + Send + 'static {
    type Item: Send;

    fn pool(&self) -> &RawPool<Self>;

    fn make(&self) -> Result<Self::Item>;

    /// False if an idle item must be replaced before it is used.
    fn is_current(&self, item: &Self::Item) -> bool;

    /// Readies an item for its next user, after a job or at [`Permit::recycle`]. Returns false if
    /// the item must be dropped.
    fn recycle(&self, item: &mut Self::Item) -> bool;

    /// What ends a job's calls when its future is dropped. With `None`, the job runs to its end.
    fn canceller(&self, item: &mut Self::Item) -> Result<Option<Canceller>>;

    /// Blocks a queued thread until its permit comes.
    fn wait(&self, permit: &Receiver<Permit<Self>>) -> Result<Permit<Self>> {
        Ok(receive(permit))
    }
}

/// Waits for a permit, for as long as that takes.
pub(crate) fn receive<O: Owner>(permit: &Receiver<Permit<O>>) -> Permit<O> {
    permit.recv().expect("the pool removes a waiter only to give it a permit")
}

pub(crate) struct RawPool<O: Owner> {
    /// Idle items. The number of cells is a power of two.
    cells: Box<[AtomicBox<O::Item>]>,
    /// The fork generation in which the fast path is open, or [`CLOSED`]. So one comparison finds
    /// both a queue and a fork that `state` has yet to handle.
    open_in: AtomicU32,
    capacity: AtomicUsize,
    state: Mutex<State<O>>,
    pub(super) executor: Executor,
}

struct State<O: Owner> {
    fork_generation: u32,
    /// The number of permits plus the number of idle items.
    size: usize,
    /// Idle items that another has displaced from their cell.
    overflow: Vec<Box<O::Item>>,
    /// Each waiter, with its thread's cell.
    queue: BTreeMap<Ticket, (Waiter<O>, u32)>,
    last_ticket: Ticket,
}

/// A waiter's position in the queue.
pub(super) type Ticket = u64;

pub(super) enum Waiter<O: Owner> {
    Thread(SyncSender<Permit<O>>),
    Job(Job<O>),
}

impl<O: Owner> RawPool<O> {
    pub fn new(capacity: usize, executor: Executor) -> Self {
        let cells = (0..capacity.min(MAX_CELLS).next_power_of_two()).map(|_| AtomicBox::empty());
        let (overflow, queue) = Default::default();
        Self {
            cells: cells.collect(),
            open_in: CLOSED.into(),
            capacity: capacity.into(),
            state: Mutex::new(State {
                fork_generation: 0,
                size: 0,
                overflow,
                queue,
                last_ticket: 0,
            }),
            executor,
        }
    }

    /// Starts with a lower capacity, until [`set_capacity`](Self::set_capacity).
    pub fn starting_at(self, capacity: usize) -> Self {
        Self { capacity: capacity.into(), ..self }
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn set_capacity(&self, owner: &O, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
        self.serve_queue(owner, self.lock());
    }

    /// The number of permits, and the number of waiters.
    pub fn load(&self) -> (usize, usize) {
        let state = self.lock();
        let idle = state.overflow.len() + self.cells.iter().filter(|it| !it.is_empty()).count();
        (state.size.saturating_sub(idle), state.queue.len())
    }

    /// Drops all idle items.
    pub fn clear(&self, owner: &O) {
        let mut state = self.lock();
        let idle: Vec<_> = state.overflow.drain(..).chain(self.take_from_cells()).collect();
        state.size -= idle.len();
        self.serve_queue(owner, state);
    }

    /// Takes a permit, and waits if there is none. The permit has an item.
    #[inline(always)]
    pub fn acquire(&self, owner: &O) -> Result<Permit<O>> {
        match self.take_fast(owner) {
            Some(permit) if permit.is_filled() => Ok(permit),
            other => self.acquire_slowly(owner, other),
        }
    }

    #[cold]
    fn acquire_slowly(&self, owner: &O, outdated: Option<Permit<O>>) -> Result<Permit<O>> {
        let mut permit = match outdated.or_else(|| self.take_slowly(owner)) {
            Some(permit) => permit,
            None => {
                let (sender, receiver) = sync_channel(1);
                let ticket = self.enqueue(owner, Waiter::Thread(sender));
                owner.wait(&receiver).inspect_err(|_| self.leave_queue(owner, ticket))?
            }
        };
        permit.fill()?;
        Ok(permit)
    }

    /// Takes an idle item out of the pool for good, if there is one.
    pub fn take_idle(&self, owner: &O) -> Option<O::Item> {
        self.take_slowly(owner)?.into_item()
    }

    /// Takes a permit if that needs no waiting. The permit has an item.
    pub fn try_acquire(&self, owner: &O) -> Result<Option<Permit<O>>> {
        let mut permit = self.take_fast(owner).or_else(|| self.take_slowly(owner));
        permit.as_mut().map(Permit::fill).transpose()?;
        Ok(permit)
    }

    #[inline(always)]
    fn take_fast(&self, owner: &O) -> Option<Permit<O>> {
        let (fork_generation, cell) = (fork::generation(), THREAD_NUMBER.get());
        if self.open_in.load(Relaxed) != fork_generation {
            return None;
        }
        let item = Some(self.cell(cell).replace(None)?);
        Some(Permit { owner: owner.clone(), item, fork_generation, cell })
    }

    fn take_slowly(&self, owner: &O) -> Option<Permit<O>> {
        let mut state = self.lock();
        if !state.queue.is_empty() {
            return None;
        }
        // With the fast path closed, no item can slip from a cell ahead of the search to one behind.
        self.open_in.store(CLOSED, SeqCst);
        let permit = self.take(owner, &mut state, thread_number());
        self.open_in.store(state.fork_generation, SeqCst);
        permit
    }

    /// A permit with an idle item, or else an empty one if the pool may grow.
    fn take(&self, owner: &O, state: &mut State<O>, cell: u32) -> Option<Permit<O>> {
        let item = state.overflow.pop().or_else(|| self.take_from_cells().next());
        if item.is_none() {
            state.size = Some(state.size + 1).filter(|&size| size <= self.capacity())?;
        }
        Some(Permit { owner: owner.clone(), item, fork_generation: state.fork_generation, cell })
    }

    /// Joins the queue. The waiter may have been served by the time that this returns.
    pub(super) fn enqueue(&self, owner: &O, waiter: Waiter<O>) -> Ticket {
        let mut state = self.lock();
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        state.queue.insert(ticket, (waiter, thread_number()));
        // Either the search that follows finds a returned item, or the thread that returns the item
        // sees this store, and serves the queue itself.
        self.open_in.store(CLOSED, SeqCst);
        self.serve_queue(owner, state);
        ticket
    }

    pub(super) fn leave_queue(&self, owner: &O, ticket: Ticket) {
        let mut state = self.lock();
        let _dropped_unlocked = state.queue.remove(&ticket);
        self.serve_queue(owner, state);
    }

    /// Hands out permits while there are any, and opens the fast path if that empties the queue.
    fn serve_queue<'a>(&'a self, owner: &O, mut state: Guard<'a, State<O>>) {
        while let Some((_, &(_, cell))) = state.queue.first_key_value() {
            let Some(permit) = self.take(owner, &mut state, cell) else { return };
            let (_, (waiter, _)) = state.queue.pop_first().expect("the lock is still held");
            drop(state);
            let unused = match waiter {
                Waiter::Thread(thread) => thread.send(permit).err().map(|unsent| unsent.0),
                Waiter::Job(job) => self.executor.start(job, permit),
            };
            state = self.lock();
            // Dropping the permit as it is would recurse, once for each waiter that fails.
            if let Some(mut permit) = unused {
                state.put_back(permit.item.take());
                permit.fork_generation = CLOSED;
            }
        }
        self.open_in.store(state.fork_generation, SeqCst);
    }

    #[inline(always)]
    fn release(&self, owner: &O, item: Option<Box<O::Item>>, cell: u32) {
        let is_lost = item.is_none();
        let displaced = item.and_then(|item| self.cell(cell).replace(Some(item)));
        if is_lost || displaced.is_some() || self.open_in.load(SeqCst) == CLOSED {
            self.release_slowly(owner, is_lost, displaced);
        }
    }

    #[cold]
    fn release_slowly(&self, owner: &O, is_lost: bool, displaced: Option<Box<O::Item>>) {
        let mut state = self.lock();
        if is_lost || displaced.is_some() {
            state.put_back(displaced);
        }
        self.serve_queue(owner, state);
    }

    #[inline(always)]
    fn cell(&self, number: u32) -> &AtomicBox<O::Item> {
        &self.cells[number as usize & (self.cells.len() - 1)]
    }

    fn take_from_cells(&self) -> impl Iterator<Item = Box<O::Item>> {
        self.cells.iter().filter(|cell| !cell.is_empty()).filter_map(|cell| cell.replace(None))
    }

    /// In a forked child, this first writes off the parent's permits and waiters.
    fn lock(&self) -> Guard<'_, State<O>> {
        let mut state = self.state.lock();
        if state.fork_generation != fork::generation() {
            // The other threads are gone, perhaps with the locks of their channels held.
            mem::forget(mem::take(&mut state.queue));
            state.overflow.extend(self.take_from_cells());
            (state.size, state.fork_generation) = (state.overflow.len(), fork::generation());
        }
        state
    }
}

impl<O: Owner> State<O> {
    /// Takes back an item, or with `None` the right to make one.
    fn put_back(&mut self, item: Option<Box<O::Item>>) {
        match item {
            Some(item) => self.overflow.push(item),
            None => self.size -= 1,
        }
    }
}

fn thread_number() -> u32 {
    static THREADS: AtomicU32 = AtomicU32::new(1);
    if THREAD_NUMBER.get() == 0 {
        THREAD_NUMBER.set(THREADS.fetch_add(1, Relaxed));
    }
    THREAD_NUMBER.get()
}

/// A permit for one item, which may not have been made yet. On drop, both go to the next waiter.
pub(crate) struct Permit<O: Owner> {
    owner: O,
    item: Option<Box<O::Item>>,
    /// The pool counts the permit only in the process that has this generation.
    fork_generation: u32,
    /// The cell of the thread that asked for the permit, to which the item returns.
    cell: u32,
}

impl<O: Owner> Permit<O> {
    pub(super) fn owner(&self) -> &O {
        &self.owner
    }

    #[inline(always)]
    pub fn item(&self) -> &O::Item {
        self.item.as_ref().expect("a permit is filled before its user gets it")
    }

    #[inline(always)]
    pub fn item_mut(&mut self) -> &mut O::Item {
        self.item.as_mut().expect("a permit is filled before its user gets it")
    }

    #[inline(always)]
    fn is_filled(&self) -> bool {
        self.item.as_ref().is_some_and(|item| self.owner.is_current(item))
    }

    /// Keeps the item, if it is current. The pool may then make another.
    pub fn into_item(mut self) -> Option<O::Item> {
        self.item.take().filter(|item| self.owner.is_current(item)).map(|item| *item)
    }

    /// Makes an item, unless the permit has one that is current.
    pub(super) fn fill(&mut self) -> Result<()> {
        if !self.is_filled() {
            self.item = None;
            self.item = Some(Box::new(self.owner.make()?));
        }
        Ok(())
    }

    /// Readies the item for its next user, or drops it.
    pub(super) fn recycle(&mut self) {
        // A rollback may repeat the user's set-up, whose panic must not escape while unwinding.
        self.item.take_if(|item| {
            !catch_unwind(AssertUnwindSafe(|| self.owner.recycle(item))).unwrap_or(false)
        });
    }

    /// False in a child that was forked while the permit was held.
    #[inline(always)]
    pub(super) fn is_counted(&self) -> bool {
        self.fork_generation == fork::generation()
    }
}

impl<O: Owner> Drop for Permit<O> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_counted() {
            self.owner.pool().release(&self.owner, self.item.take(), self.cell);
        }
    }
}
