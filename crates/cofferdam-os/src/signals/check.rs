//! Noticing that the host has blocked our signals, or put a handler of its own in front of ours.
//!
//! A check takes system calls that cost as much as a hundred short calls into a domain. So each
//! thread has a budget of checks. It checks before every call while the budget lasts, and then only
//! every few milliseconds, for as long as it stays that busy.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::install;
use crate::thread;

/// A budget gains one use in each of its intervals, and holds at most `BURST`.
const BURST: u32 = 256;
const CHECK_INTERVAL: Duration = Duration::from_micros(250);
/// Under the keys engine a check also reads all 64 signals' actions, which can take 50 µs.
const WRAP_INTERVAL: Duration = Duration::from_millis(5);

/// How often a busy thread checks. It counts calls, since even the clock costs too much.
const BUSY_PERIOD: Duration = Duration::from_millis(4);
const MAX_SKIPPED: u32 = 8191;

/// A leaky bucket, kept as the time at which it will be full again.
struct Budget(Cell<Option<Instant>>);

impl Budget {
    fn spend(&self, now: Instant, interval: Duration) -> bool {
        let full_at = self.0.get().map_or(now, |at| at.max(now)) + interval;
        let is_affordable = full_at <= now + interval * BURST;
        if is_affordable {
            self.0.set(Some(full_at));
        }
        is_affordable
    }
}

thread_local! {
    /// The calls left before the next check.
    static SKIP: Cell<u32> = const { Cell::new(0) };
    /// When the last check was, and how many calls it chose to skip.
    static LAST: Cell<Option<(Instant, u32)>> = const { Cell::new(None) };
    static CHECKS: Budget = const { Budget(Cell::new(None)) };
    static WRAPS: Budget = const { Budget(Cell::new(None)) };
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
    SKIP.set(calls_to_skip(now));
    LAST.set(Some((now, SKIP.get())));

    thread::unblock();
    let outcome = match install::is_in_front() {
        false => install::put_in_front(),
        true if WRAPS.with(|budget| budget.spend(now, WRAP_INTERVAL)) => install::wrap_installed(),
        true => Ok(()),
    };
    if let Err(cause) = outcome {
        tracing::error!(%cause, "cannot install signal handlers again");
    }
}

fn calls_to_skip(now: Instant) -> u32 {
    let is_affordable = CHECKS.with(|budget| budget.spend(now, CHECK_INTERVAL));
    let Some((then, skipped)) = LAST.get() else { return 0 };
    let time_per_call = (now - then) / (skipped.saturating_sub(SKIP.get()) + 1);
    if is_affordable && skipped == 0 || time_per_call >= CHECK_INTERVAL {
        return 0;
    }
    (BUSY_PERIOD.div_duration_f32(time_per_call) as u32).min(MAX_SKIPPED)
}
