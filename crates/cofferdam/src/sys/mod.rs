//! All of this crate's `unsafe` code.
#![allow(unsafe_code)]

pub(crate) mod cast;
pub(crate) mod guest;
pub(crate) mod spot;
