//! Waiting for an instance in a nested call. Unlike any other wait, this one can be part of a
//! deadlock, and is subject to its callers' deadlines.

use std::cell::RefCell;
use std::sync::mpsc::Receiver;
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::group::Group;
use crate::pool::{self, Permit};
use crate::{Error, ErrorKind, Result};
use cofferdam_os::fork::{self, Mutex};
use cofferdam_runtime::monitor::Enclosure;

/// How often a waiter looks for a deadlock and at its deadline.
const POLL: Duration = Duration::from_millis(2);

thread_local! {
    /// The groups of which this thread holds an instance that is waiting in a host call.
    static HELD: RefCell<Vec<&'static Group>> = const { RefCell::new(Vec::new()) };
}

/// The threads that hold instances, and wait for another.
static WAITERS: Mutex<Vec<Waiter>> = Mutex::new(Vec::new());

struct Waiter {
    thread: ThreadId,
    fork_generation: u32,
    holds: Vec<&'static Group>,
    wants: &'static Group,
}

/// The number of instances that this thread holds.
pub(super) fn depth() -> usize {
    HELD.with_borrow(Vec::len)
}

/// Runs host code that may make sandboxed calls, while an instance of `group` waits for it.
pub(super) fn holding<T>(group: &'static Group, body: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            HELD.with_borrow_mut(Vec::pop);
        }
    }
    let _leave = HELD.try_with(|held| held.borrow_mut().push(group)).ok().map(|()| Leave);
    body()
}

/// Waits for a permit from the pool of `wants`.
pub(super) fn wait(
    wants: &'static Group,
    permit: &Receiver<Permit<&'static Group>>,
) -> Result<Permit<&'static Group>> {
    let holds = HELD.try_with(|held| held.borrow().clone()).unwrap_or_default();
    if holds.is_empty() {
        return Ok(pool::receive(permit));
    }
    let me = thread::current().id();
    WAITERS.lock().push(Waiter { thread: me, fork_generation: fork::generation(), holds, wants });
    let outcome = loop {
        if let Err(deadlock) = check_for_deadlock(me) {
            break Err(deadlock);
        } else if let Ok(permit) = permit.recv_timeout(POLL) {
            break Ok(permit);
        } else if let Some(kind) = Enclosure::ending() {
            break Err(Error::new(kind, format!("{kind} while it waited for its domain")));
        }
    };
    WAITERS.lock().retain(|waiter| waiter.thread != me);
    outcome
}

fn check_for_deadlock(me: ThreadId) -> Result<()> {
    let mut waiters = WAITERS.lock();
    waiters.retain(|waiter| waiter.fork_generation == fork::generation());
    if !is_stuck(&waiters, me) {
        return Ok(());
    }
    // Leaving under the same lock spares the others in the cycle.
    waiters.retain(|waiter| waiter.thread != me);
    let message = "every instance of its domain is in a call that waits for this one: have the \
                   functions share a domain, or call in one direction only";
    Err(Error::new(ErrorKind::Deadlock, message))
}

/// Sets aside each waiter for which an instance may yet be freed. Those that remain are stuck.
fn is_stuck(waiters: &[Waiter], me: ThreadId) -> bool {
    let mut stuck: Vec<_> = waiters.iter().collect();
    loop {
        let held = |group| {
            stuck.iter().flat_map(|it| &it.holds).filter(|it| std::ptr::eq(**it, group)).count()
        };
        match stuck.iter().position(|waiter| held(waiter.wants) < waiter.wants.capacity()) {
            Some(index) => drop(stuck.swap_remove(index)),
            None => return stuck.iter().any(|waiter| waiter.thread == me),
        }
    }
}
