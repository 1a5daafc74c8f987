//! A function of the host's that runs at intervals during long calls, and can cancel them.

use std::time::Duration;

use super::CallControl;
use super::alarm::{self, NEVER, Time};

/// With a shorter period, the guest would make no progress.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Heartbeat {
    /// The next beat. It carries over from call to call, so that no call has to read the clock.
    due: Time,
    period: Duration,
    goes_on: fn() -> bool,
}

impl Heartbeat {
    pub(super) const NONE: Self = Self { due: NEVER, period: Duration::MAX, goes_on: || true };

    pub fn every(period: Duration, goes_on: fn() -> bool) -> Self {
        let period = period.max(SHORTEST_PERIOD);
        Self { due: alarm::after(period), period, goes_on }
    }

    pub fn due(self) -> Time {
        self.due
    }
}

impl CallControl {
    pub fn heartbeat(&self) -> Heartbeat {
        self.heartbeat
    }

    #[inline]
    pub fn set_heartbeat(&mut self, heartbeat: Heartbeat) {
        if heartbeat.due != NEVER {
            self.alarm();
        }
        self.heartbeat = heartbeat;
    }

    /// Runs the host's function, and returns false if that cancels the call. Leaves the alarm
    /// disarmed, since host code is never interrupted.
    #[cold]
    pub(in crate::monitor) fn beat(&mut self) -> bool {
        self.disarm();
        let goes_on = (self.heartbeat.goes_on)();
        // The host's function may have closed descriptors of ours.
        drop(cofferdam_os::descriptor::NoHostCode::enter());
        self.heartbeat.due = alarm::after(self.heartbeat.period);
        goes_on
    }
}
