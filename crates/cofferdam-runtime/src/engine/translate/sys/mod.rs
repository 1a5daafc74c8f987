//! The translate engine's raw parts: the slot, the gate, code memory and its share of signals.
#![allow(unsafe_code)]

pub(crate) mod code;
pub(crate) mod context;
pub(crate) mod gate;
mod signals;
pub(crate) mod slot;

const _: () = assert!(cofferdam_translate::XSAVE_COMPONENTS == cofferdam_os::cpu::XSAVE_COMPONENTS);
