//! What only a pool of plain numbers can show quickly. `tests/host` covers the public pool.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use super::{Executor, JobHandle, Owner, Permit, RawPool};
use crate::{Canceller, Error, ErrorKind, Result};

const LONG: Duration = Duration::from_secs(60);

/// Each item is the number of items that were made before it.
struct Numbers {
    pool: RawPool<Arc<Self>>,
    made: AtomicUsize,
    patience: Duration,
}

impl Owner for Arc<Numbers> {
    type Item = usize;

    fn pool(&self) -> &RawPool<Self> {
        &self.pool
    }

    fn make(&self) -> Result<usize> {
        Ok(self.made.fetch_add(1, SeqCst))
    }

    fn is_current(&self, _: &usize) -> bool {
        true
    }

    fn recycle(&self, _: &mut usize) -> bool {
        true
    }

    fn canceller(&self, _: &mut usize) -> Result<Option<Canceller>> {
        Ok(None)
    }

    fn wait(&self, permit: &Receiver<Permit<Self>>) -> Result<Permit<Self>> {
        permit.recv_timeout(self.patience).map_err(|_| Error::new(ErrorKind::Timeout, "gave up"))
    }
}

fn numbers(capacity: usize, patience: Duration) -> Arc<Numbers> {
    let pool = RawPool::new(capacity, Executor::new("numbers", Duration::from_millis(1)));
    Arc::new(Numbers { pool, made: 0.into(), patience })
}

#[test]
fn waiters_that_give_up_at_any_moment_lose_no_item() {
    let owner = numbers(2, Duration::from_micros(20));
    let use_or_give_up = || owner.pool.acquire(&owner).map(|_held| thread::yield_now());
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| (0..500).for_each(|_| drop(use_or_give_up())));
        }
    });
    assert_eq!(owner.pool.load(), (0, 0));
    let held = [(); 2].map(|()| owner.pool.acquire(&owner).unwrap());
    assert_eq!(held[0].item() + held[1].item(), 1);
    assert_eq!(use_or_give_up().unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(owner.pool.load(), (2, 0));
}

#[test]
fn a_higher_capacity_serves_the_queue() {
    let owner = numbers(1, LONG);
    let _held = owner.pool.acquire(&owner).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| *owner.pool.acquire(&owner).unwrap().item());
        while owner.pool.load() != (1, 1) {
            thread::yield_now();
        }
        owner.pool.set_capacity(&owner, 2);
        assert_eq!(waiter.join().unwrap(), 1);
    });
}

#[test]
fn an_idle_worker_ends_and_the_next_job_gets_another() {
    thread_local!(static WITNESS: OnceCell<Sender<usize>> = const { OnceCell::new() });
    let owner = numbers(1, LONG);
    for _ in 0..2 {
        let (sender, receiver) = channel();
        let _job = JobHandle::submit(owner.clone(), move |turn| {
            let item = *turn.begin()?;
            WITNESS.with(|witness| witness.get_or_init(|| sender).send(item).unwrap());
            Ok(())
        });
        assert_eq!(receiver.recv_timeout(LONG), Ok(0));
        assert_eq!(receiver.recv_timeout(LONG), Err(RecvTimeoutError::Disconnected));
    }
}
