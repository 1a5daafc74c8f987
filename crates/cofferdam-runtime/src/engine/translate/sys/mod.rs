//! The translate engine's raw parts: the slot, the gate, code memory and its share of signals.
#![allow(unsafe_code)]

pub(crate) mod code;
mod context;
mod gate;
mod seat;
mod signals;
mod slot;
mod thread;

pub(super) use self::gate::TRAMPOLINES;
pub(super) use self::seat::Seat;
pub(super) use self::slot::Slot;
pub(super) use self::thread::{GuestThread, Left, Pass};

const _: () = assert!(cofferdam_translate::XSAVE_COMPONENTS == cofferdam_os::cpu::XSAVE_COMPONENTS);
