//! What a guest sees of the CPU, where an engine has to work to make that the native answer.
#![cfg(target_arch = "x86_64")]

mod addresses;
mod flags;
