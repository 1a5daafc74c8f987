//! The unsafe code that any guest may run. The pool and `#[sandbox]` each have a `sys` of their own.
#![allow(unsafe_code)]

pub(crate) mod guest;
