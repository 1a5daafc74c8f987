//! The options of a policy, as every interface reads and names them.
//!
//! This crate imports nothing, so any other may import it, the macros included.

mod interface;
mod preset;
pub mod quantity;

pub use interface::Interface;
pub use preset::Preset;
