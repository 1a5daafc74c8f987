//! Guests that use the API themselves.
//!
//! A guest's handles are in its own [`Record`], not in the host's tables. So it can name nothing
//! else, and forgetting them at a rollback frees its children, and theirs.

mod account;
mod handles;
mod host_call;
mod record;

pub use self::account::{Charge, Quota};
pub use self::record::{CDomain, Flags, Record};
