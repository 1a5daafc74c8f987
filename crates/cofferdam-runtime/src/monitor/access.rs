//! What code outside the monitor may do with the guest's machine.

use std::sync::Arc;

use super::Monitor;
use crate::arch::Cpu;
use crate::arch::{Registers, Returned};
use crate::memory::MemoryManager;
use crate::report::Module;
use crate::{Engine, Error, Result};

impl Monitor {
    #[inline(always)]
    pub fn memory(&self) -> &MemoryManager {
        &self.machine.memory
    }

    #[inline(always)]
    pub fn memory_mut(&mut self) -> &mut MemoryManager {
        &mut self.machine.memory
    }

    /// The registers of the guest thread that ran last.
    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        self.machine.cpu()
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        self.machine.cpu_mut()
    }

    /// Tells the engine that the host has changed the stack pointer or the instruction pointer.
    pub fn switched_stack(&mut self) {
        self.machine.switched_stack();
    }

    pub fn modules(&mut self) -> Arc<[Module]> {
        self.machine.modules()
    }

    /// The lowest address that the guest can name: that of the trampoline to which calls return.
    pub fn return_address(&self) -> u64 {
        self.machine.return_address()
    }

    pub fn callback_address(&self, index: usize) -> u64 {
        self.machine.callback_address(index)
    }

    pub fn engine(&self) -> Engine {
        self.machine.engine()
    }

    /// True if the guest's addresses are also the host's.
    pub fn has_real_addresses(&self) -> bool {
        self.machine.has_real_addresses()
    }

    /// Gives a parked guest a slot, so that its memory can be reached.
    #[inline(always)]
    pub fn wake(&mut self) -> Result<()> {
        self.machine.wake()
    }

    /// Lets the guest be parked until the next [`wake`](Self::wake).
    #[inline(always)]
    pub fn rest(&mut self) {
        self.machine.rest();
    }

    /// Makes sure that the guest is stopped, before the host borrows memory that it may write.
    pub fn hold_still(&mut self) {
        self.machine.hold_still();
    }

    pub fn set_pinned(&mut self, pinned: bool) -> Result<()> {
        self.machine.set_pinned(pinned)
    }

    /// Wipes a private guest's registers from the host's memory.
    #[inline(always)]
    pub fn cover_tracks(&mut self, is_in_callback: bool) {
        self.machine.cover_tracks(is_in_callback);
    }

    /// Replaces the dynamic loader's complaint with the host's shortage that caused it, if any.
    pub fn cause_of_failed_load(&mut self, error: Error) -> Error {
        self.machine.cause_of_failed_load(error)
    }

    /// Calls a function by the [fast path](Self::has_fast_path). If the guest does anything but
    /// return, this gives `None`, and [`take_over`](Self::take_over) must follow.
    #[inline(always)]
    pub fn call_fast(&mut self, function: u64, arguments: &Registers, sp: u64) -> Option<Returned> {
        self.machine.call_fast(function, arguments, sp)
    }

    /// Ends the dynamic loader's right to open libraries without a grant.
    pub fn finish_loading(&mut self) {
        self.loader = None;
    }
}
