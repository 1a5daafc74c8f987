//! The calls that wait for descriptors, and the descriptors that report events.

pub mod epoll;
pub mod poll;
pub mod signals;
pub mod sources;
