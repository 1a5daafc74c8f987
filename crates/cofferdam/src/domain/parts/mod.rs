//! What a [`Domain`](super::Domain) holds beside its monitor.
//!
//! Each part keeps its fields private and knows nothing of the others. The methods of `Domain`
//! coordinate them. Each has a `Saved` type, for the state that a pool puts back between users.

pub(super) mod callbacks;
pub(super) mod grants;
pub(super) mod lifecycle;
pub(super) mod stopwatch;
