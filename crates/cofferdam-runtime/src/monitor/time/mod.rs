//! Clocks, timers, and the accounting of CPU time.

pub(super) mod clocks;
pub(super) mod timers;
pub(super) mod usage;
