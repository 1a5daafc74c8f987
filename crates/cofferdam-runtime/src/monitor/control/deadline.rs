//! The time by which a call must end.

use std::time::Duration;

use super::alarm::{self, NEVER, Time};

#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    at: Time,
    /// The timeout in nanoseconds, for the report.
    length: Time,
}

impl Deadline {
    pub const NONE: Self = Self { at: NEVER, length: 0 };
    /// Counts as set, and never passes.
    pub(super) const DISTANT: Self = Self { at: NEVER - 1, length: 0 };

    #[inline(always)]
    pub fn after(timeout: Option<Duration>) -> Self {
        let start = |timeout: Duration| Self {
            at: alarm::roughly_after(timeout),
            length: timeout.as_nanos() as Time,
        };
        timeout.map_or(Self::NONE, start)
    }

    pub fn at(self) -> Time {
        self.at
    }

    pub fn timeout(self) -> Duration {
        Duration::from_nanos(self.length)
    }

    #[inline(always)]
    pub(super) fn or_sooner(self, other: Self) -> Self {
        if other.at < self.at { other } else { self }
    }

    #[inline(always)]
    pub(super) fn is_set(self) -> bool {
        self.at != NEVER
    }

    pub(super) fn later_by(self, time: Time) -> Self {
        Self { at: self.at.saturating_add(time).min(self.at.max(Self::DISTANT.at)), ..self }
    }
}
