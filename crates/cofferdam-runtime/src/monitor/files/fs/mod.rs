//! The calls that open, examine and change files and directories.

pub mod attributes;
pub mod entries;
pub mod exec;
pub mod listing;
pub mod open;
pub mod status;
pub mod umask;
pub mod xattrs;
