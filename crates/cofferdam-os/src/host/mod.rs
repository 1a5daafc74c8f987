//! Facts about the host process: how it started, what it has loaded, and its environment.

pub mod environment;
pub mod linker;
pub mod loaded;
pub mod start;
