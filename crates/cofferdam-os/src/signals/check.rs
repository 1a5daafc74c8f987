//! Noticing that the host has blocked our signals, or put a handler of its own in front of ours.
//!
//! A check takes system calls that cost as much as a hundred short calls into a domain. So each
//! thread has a budget of checks. It checks before every call while the budget lasts, and then
//! backs off exponentially for as long as it stays that busy.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::install;
use crate::thread;

/// The budget gains one check per `INTERVAL`, and holds at most `BURST`.
const INTERVAL: Duration = Duration::from_micros(250);
const BURST: u32 = 256;

const MAX_SKIPPED: u32 = 8191;

thread_local! {
    /// The calls left before the next check, and the value that this count started from.
    static SKIP: Cell<u32> = const { Cell::new(0) };
    static SKIPPED: Cell<u32> = const { Cell::new(0) };
    /// When the budget will be full again.
    static FULL_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Checks, unless this thread is backing off.
#[inline(always)]
pub fn when_due() {
    match SKIP.get().checked_sub(1) {
        Some(left) => SKIP.set(left),
        None => now(),
    }
}

/// Unblocks our signals, and installs our handler again if the host has replaced it.
#[cold]
pub fn now() {
    if !install::is_installed() {
        return;
    }
    let now = Instant::now();
    let full_at = FULL_AT.get().map_or(now, |at| at.max(now)) + INTERVAL;
    let is_within_budget = full_at <= now + INTERVAL * BURST;
    if is_within_budget {
        FULL_AT.set(Some(full_at));
    }
    SKIPPED.set(match full_at <= now + INTERVAL * (BURST - 2) {
        true => 0,
        false if is_within_budget => SKIPPED.get(),
        false => (SKIPPED.get() * 2 + 1).min(MAX_SKIPPED),
    });
    SKIP.set(SKIPPED.get());

    thread::unblock();
    let outcome = match install::is_in_front() {
        false => install::put_in_front(),
        // Under the keys engine this reads every signal's action, so it needs budget.
        true if is_within_budget => install::wrap_installed(),
        true => Ok(()),
    };
    if let Err(cause) = outcome {
        tracing::error!(%cause, "cannot install signal handlers again");
    }
}
