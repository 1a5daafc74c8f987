//! The calls that move bytes to and from files.

pub mod buffers;
pub mod splice;
pub mod storage;
pub mod transfer;
