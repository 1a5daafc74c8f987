//! Noticing that the host has blocked our signals, or put a handler of its own in front of ours.
//!
//! A check takes system calls that cost as much as a hundred short calls into a domain. So each
//! thread has a budget of checks. It checks before every call while the budget lasts, and then only
//! every few milliseconds, for as long as it stays that busy.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::install;
use crate::thread;

/// A budget gains one use in each of its intervals, and holds at most its burst.
const BURST: u32 = 256;
const CHECK_INTERVAL: Duration = Duration::from_micros(250);
/// Under the keys engine a check also reads all 64 signals' actions, which can take 50 µs.
const WRAP_INTERVAL: Duration = Duration::from_millis(5);
/// Threads share that budget, or a server with many would pay at every call. Each also has a small
/// one of its own, which busier threads cannot use up.
const OWN_WRAPS: u32 = 4;
const OWN_WRAP_INTERVAL: Duration = Duration::from_secs(1);
static SHARED_WRAPS: Mutex<Budget> = Mutex::new(Budget(Cell::new(None)));

/// How often a busy thread checks.
const BUSY_PERIOD: Duration = Duration::from_millis(4);
/// Calls this close together cannot each afford the clock, so `STRIDE` of them go without.
const TIGHT_LOOP: Duration = Duration::from_micros(2);
const STRIDE: u32 = 63;

/// A leaky bucket, kept as the time at which it will be full again.
struct Budget(Cell<Option<Instant>>);

impl Budget {
    fn spend(&self, now: Instant, interval: Duration, burst: u32) -> bool {
        let full_at = self.0.get().map_or(now, |at| at.max(now)) + interval;
        let is_affordable = full_at <= now + interval * burst;
        if is_affordable {
            self.0.set(Some(full_at));
        }
        is_affordable
    }
}

/// The time since a busy thread's last check.
#[derive(Clone, Copy)]
struct Busy {
    since: Instant,
    calls: u32,
    stride: u32,
}

thread_local! {
    /// The calls left before the next look at the clock.
    static SKIP: Cell<u32> = const { Cell::new(0) };
    static BUSY: Cell<Option<Busy>> = const { Cell::new(None) };
    static CHECKS: Budget = const { Budget(Cell::new(None)) };
    static WRAPS: Budget = const { Budget(Cell::new(None)) };
}

/// Checks, unless this thread is busy and has just done so.
#[inline(always)]
pub fn when_due() {
    match SKIP.get().checked_sub(1) {
        Some(left) => SKIP.set(left),
        None => look_at_clock(),
    }
}

#[cold]
fn look_at_clock() {
    let now = Instant::now();
    let is_busy = match BUSY.get() {
        None => !CHECKS.with(|budget| budget.spend(now, CHECK_INTERVAL, BURST)),
        Some(Busy { since, calls, stride }) => {
            let (elapsed, calls) = (now - since, calls + stride + 1);
            if elapsed < BUSY_PERIOD {
                let stride = if elapsed < TIGHT_LOOP * calls { STRIDE } else { 0 };
                SKIP.set(stride);
                return BUSY.set(Some(Busy { since, calls, stride }));
            }
            elapsed < CHECK_INTERVAL * calls
        }
    };
    check(now);
    BUSY.set(is_busy.then(|| Busy { since: Instant::now(), calls: 0, stride: 0 }));
}

/// Unblocks our signals, and installs our handler again if the host has replaced it.
#[cold]
pub fn now() {
    SKIP.set(0);
    BUSY.set(None);
    check(Instant::now());
}

fn can_afford_wrapping(now: Instant) -> bool {
    WRAPS.with(|own| own.spend(now, OWN_WRAP_INTERVAL, OWN_WRAPS))
        || SHARED_WRAPS.try_lock().is_ok_and(|shared| shared.spend(now, WRAP_INTERVAL, BURST))
}

fn check(now: Instant) {
    if !install::is_installed() {
        return;
    }
    thread::unblock();
    let outcome = match install::is_in_front() {
        false => install::put_in_front(),
        true if can_afford_wrapping(now) => install::wrap_installed(),
        true => Ok(()),
    };
    if let Err(cause) = outcome {
        tracing::error!(%cause, "cannot install signal handlers again");
    }
}
