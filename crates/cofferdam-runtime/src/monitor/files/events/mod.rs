//! The calls that wait for descriptors, and the descriptors that report events.

pub mod epoll;
pub mod poll;
mod processes;
pub mod signals;
pub mod sources;
