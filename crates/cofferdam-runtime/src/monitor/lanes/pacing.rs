//! Deciding whether lanes pay. A thread that is soon back, for a system call or a translation, has
//! cost the calling thread more than taking turns would.

use crate::monitor::alarm::Time;

/// What sending a thread out and taking it back costs, with the interrupt.
const ROUND_TRIP: i64 = 20_000;

/// How much of a gain is remembered, and how much of a loss is borne.
const MOST_CREDIT: i64 = 2_000_000;
const MOST_DEBT: i64 = 400_000;

/// The first rest, and the longest.
const RESTS: [Time; 2] = [500_000, 16_000_000];

#[derive(Default)]
pub(super) struct Pacing {
    credit: i64,
    last_rest: Time,
    rest_ends: Time,
}

impl Pacing {
    /// Hears that a thread has come back after running for `length`.
    pub fn note_trip(&mut self, length: Time, now: Time) {
        self.credit = MOST_CREDIT.min(self.credit + length as i64 - ROUND_TRIP);
        if self.credit == MOST_CREDIT {
            self.last_rest = 0;
        } else if self.credit < -MOST_DEBT {
            self.last_rest = (2 * self.last_rest).clamp(RESTS[0], RESTS[1]);
            (self.credit, self.rest_ends) = (0, now + self.last_rest);
        }
    }

    /// Hears that the host has no room for another lane.
    pub fn note_shortage(&mut self, now: Time) {
        self.rest_ends = now + 8 * RESTS[1];
    }

    /// No thread is to be sent out before this time.
    pub fn rest_ends(&self) -> Time {
        self.rest_ends
    }
}
