//! The table of descriptors, the open files behind them, and the calls that configure those.

pub mod description;
pub mod fcntl;
pub mod held;
pub mod ioctl;
pub mod kernel_memory;
pub mod locks;
pub mod offsets;
mod pseudo_terminals;
pub mod table;
