//! Where a running thread has its context page and its private stack.
//!
//! Translated code finds its cells at a fixed distance below `gs`, so a slot has room for just one
//! thread's. A lane has its own in its annex, and runs a twin of the code that looks there.

use std::ops::Range;

use cofferdam_os::lane::Annex;

use super::context::Context;
use super::gate::{self, Gate};
use super::slot::{self, BELOW, CONTEXT, GUARD};

/// Where a lane's context is, from its thread pointer. The rest of the annex is its private stack.
pub(super) const LANE_CONTEXT: usize = Annex::OFFSETS.end - CONTEXT;
const _: () = assert!(Annex::GUARD >= GUARD && LANE_CONTEXT - Annex::OFFSETS.start >= 2 * GUARD);

/// Each method takes the slot's base.
///
/// # Safety
/// The context's page and the stack from there down to the guard are writable, and are where the
/// gate and the code look for them.
pub unsafe trait Seat {
    const IS_LANE: bool;
    const GATE: &Gate = if Self::IS_LANE { &gate::ON_LANES } else { &gate::AT_HOME };

    fn context(&self, base: usize) -> usize;

    fn guard(&self, base: usize) -> Range<usize>;
}

/// The seat of whichever thread has made the call.
pub struct Home;

// SAFETY: this is how a slot is laid out.
unsafe impl Seat for Home {
    const IS_LANE: bool = false;

    #[inline(always)]
    fn context(&self, base: usize) -> usize {
        base - CONTEXT
    }

    fn guard(&self, base: usize) -> Range<usize> {
        base - BELOW..base - BELOW + GUARD
    }
}

pub struct OnLane<'a>(pub(super) &'a mut Annex);

// SAFETY: an annex is writable down to its guard, and cannot leave the thread whose `fs` finds it.
unsafe impl Seat for OnLane<'_> {
    const IS_LANE: bool = true;

    fn context(&self, _: usize) -> usize {
        self.0.thread_pointer() + LANE_CONTEXT
    }

    fn guard(&self, _: usize) -> Range<usize> {
        self.0.guard()
    }
}

/// The context whose private stack holds `address`, and its gate. Async-signal-safe.
pub(super) fn of_stack(address: usize) -> Option<(*mut Context, &'static Gate)> {
    slot::context_of_stack(address).map(|context| (context, Home::GATE)).or_else(|| {
        let context = Annex::owner_of(address)? + LANE_CONTEXT;
        Some((std::ptr::with_exposed_provenance_mut(context), OnLane::GATE))
    })
}
