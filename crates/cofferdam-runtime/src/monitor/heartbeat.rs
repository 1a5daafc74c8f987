//! Giving the host's thread a moment of its own during long calls.

use std::time::Duration;

use super::Monitor;
use super::alarm::{self, NEVER, Time};
use crate::Result;

/// Any faster, and a guest would make no progress.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Heartbeat {
    /// It runs on from call to call, so that no call has to read the clock.
    pub due: Time,
    period: Duration,
    goes_on: fn() -> bool,
}

impl Heartbeat {
    pub const NONE: Self = Self { due: NEVER, period: Duration::MAX, goes_on: || true };
}

impl Monitor {
    pub fn set_heartbeat(&mut self, period: Duration, goes_on: fn() -> bool) -> Result<()> {
        self.alarm();
        let period = period.max(SHORTEST_PERIOD);
        self.heartbeat = Heartbeat { due: alarm::after(period), period, goes_on };
        Ok(())
    }

    /// Leaves the alarm disarmed, since host code is never interrupted.
    #[cold]
    pub(super) fn beat(&mut self) -> Result<()> {
        self.alarm().disarm();
        let goes_on = (self.heartbeat.goes_on)();
        drop(cofferdam_os::descriptor::NoHostCode::enter());
        self.heartbeat.due = alarm::after(self.heartbeat.period);
        self.notice_fork()?;
        if goes_on { Ok(()) } else { Err(self.cancelled()) }
    }
}
