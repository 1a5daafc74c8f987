//! The options of a policy, as every interface reads and names them.
//!
//! [`TABLE`] is the one list of options. Policy files, the command line, `#[sandbox]`, Python's
//! reader and the nesting check are driven by it. Tests hold `Policy`'s methods, the C header and
//! the manual to it.
//!
//! This crate imports nothing, so any other may import it, the macros included.

mod interface;
mod preset;
pub mod quantity;
mod table;
mod value;

pub use interface::Interface;
pub use preset::Preset;
pub use table::{Key, Nesting, Spec, TABLE};
pub use value::{ENGINES, Kind, Value, choose};
