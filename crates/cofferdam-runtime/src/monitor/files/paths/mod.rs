//! Which file a path means, and whether the guest may reach it.

pub mod beneath;
pub mod denial;
pub mod distribution;
pub mod grants;
pub mod recorder;
pub mod routes;
pub mod scratch;
pub mod walk;
