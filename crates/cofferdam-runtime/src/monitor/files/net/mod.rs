//! Sockets.

pub mod addresses;
pub mod ancillary;
pub mod messages;
pub mod nscd;
pub mod own_paths;
pub mod sockets;
