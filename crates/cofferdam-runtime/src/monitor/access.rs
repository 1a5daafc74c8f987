//! Accessors: all that code outside the monitor may ask of its parts.

use std::ops::Range;
use std::sync::Arc;

use super::threads::Thread;
use super::{CallControl, Enclosure, Monitor, ThreadId, mappings};
use crate::arch::Cpu;
use crate::engine::{Memory, Roots};
use crate::memory::Denied;
use crate::report::Module;
use crate::{Engine, Error, Result};

/// The machine.
impl Monitor {
    #[inline(always)]
    pub fn memory(&self) -> &Memory {
        &self.process.machine().memory
    }

    #[inline(always)]
    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.process.machine_mut().memory
    }

    /// The registers of the guest thread that ran last.
    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        self.process.machine().cpu()
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        self.process.machine_mut().cpu_mut()
    }

    /// Tells the engine that the host has changed the stack pointer or the instruction pointer.
    pub fn switched_stack(&mut self) {
        self.process.machine_mut().switched_stack();
    }

    pub fn modules(&mut self) -> Arc<[Module]> {
        self.process.machine_mut().modules()
    }

    /// Says which library is about to be loaded.
    pub fn name_guest(&mut self, name: &std::ffi::OsStr) {
        self.process.machine_mut().name_guest(name);
    }

    /// Readies code ahead of its first call. The guest must be awake.
    pub fn prepare_code(&mut self, roots: &Roots) -> Result<()> {
        self.process.machine_mut().prepare(roots)
    }

    /// The lowest address that the guest can name: that of the trampoline to which calls return.
    pub fn return_address(&self) -> u64 {
        self.process.machine().return_address()
    }

    pub fn callback_address(&self, index: usize) -> u64 {
        self.process.machine().callback_address(index)
    }

    pub fn engine(&self) -> Engine {
        self.process.machine().capabilities().engine
    }

    /// True if the guest's addresses are also the host's.
    pub fn has_real_addresses(&self) -> bool {
        self.process.machine().capabilities().has_real_addresses
    }

    /// Gives a parked guest a slot, so that its memory can be reached.
    #[inline(always)]
    pub fn wake(&mut self) -> Result<()> {
        self.process.machine_mut().wake()
    }

    /// Lets the guest be parked until the next [`wake`](Self::wake).
    #[inline(always)]
    pub fn rest(&mut self) {
        self.process.machine_mut().rest();
    }

    /// Makes sure that the guest is stopped, before the host borrows memory that it may write.
    pub fn hold_still(&mut self) {
        self.process.machine_mut().hold_still();
    }

    /// Ends the guest's child process, if it has one. The next call starts another.
    pub fn release_process(&mut self) {
        self.process.machine_mut().release_process();
    }

    pub fn set_pinned(&mut self, pinned: bool) -> Result<()> {
        self.process.machine_mut().set_pinned(pinned)
    }

    /// Wipes a private guest's registers from the host's memory.
    #[inline(always)]
    pub fn cover_tracks(&mut self, is_in_callback: bool) {
        self.process.machine_mut().cover_tracks(is_in_callback);
    }

    /// Replaces the dynamic loader's complaint with the host's shortage that caused it, if any.
    pub fn cause_of_failed_load(&mut self, error: Error) -> Error {
        self.process.machine_mut().cause_of_failed_load(error)
    }

    /// Finds free pages below `end`: at `hint` if possible, and otherwise as low as they can be.
    pub fn find_room(&self, hint: u64, length: u64, end: u64) -> Result<Range<u64>, Denied> {
        mappings::find_room(self.memory(), &self.process.group().layout, hint, length, end)
    }
}

/// Threads and files.
impl Monitor {
    /// The guest thread that ran last. A call runs on it, and only it can return from that call.
    #[inline(always)]
    pub fn thread(&self) -> ThreadId {
        self.process.group().threads.running_id()
    }

    /// The registers of all other threads.
    pub fn stopped_threads(&self) -> impl Iterator<Item = &Cpu> {
        self.process.group().threads.iter().filter_map(Thread::saved_cpu)
    }

    /// Releases the robust mutexes in shared memory, for a guest that has ended.
    pub fn abandon_shared_mutexes(&mut self) {
        self.drop_family();
        self.process.abandon_shared_mutexes();
    }

    /// True if a stream on this descriptor leads out of the domain, and so is worth flushing.
    pub fn is_output(&self, fd: i32) -> bool {
        self.process.files().is_output(fd)
    }

    /// True if the guest has a granted file open for writing.
    pub fn is_writing_a_file(&self) -> bool {
        self.process.files().is_writing_a_file()
    }
}

/// The work that precedes a call on the slow path.
impl Monitor {
    #[inline(always)]
    pub fn needs_slow_path(&self) -> bool {
        self.process.life().needs_slow_path()
    }

    /// Renews what a snapshot cannot hold.
    #[cold]
    pub fn prepare_call(&mut self) -> Result<()> {
        self.process.prepare_call()
    }

    /// Notes that the guest has memory that other domains or processes can reach.
    pub fn share_memory(&mut self) {
        self.process.life_mut().share_memory();
    }

    /// Looks for the C library's list of fork handlers, whose last entry has the marker. `near` is
    /// an address in the C library's data.
    pub fn find_fork_handlers(&mut self, near: u64) -> bool {
        self.process.find_fork_handlers(near)
    }

    /// True if the guest's fork handlers have yet to run for this life.
    #[inline(always)]
    pub fn is_fresh_copy(&mut self) -> Result<bool> {
        self.notice_fork().and(Ok(self.process.life().is_fresh_copy()))
    }

    /// The fork handlers that must run before any other function. They then count as run.
    #[cold]
    pub fn take_fork_handlers(&mut self) -> Vec<u64> {
        let life = self.process.life();
        let due = if life.is_fresh_copy() { life.fork_handlers(self.memory()) } else { Vec::new() };
        self.process.life_mut().set_fresh_copy(false);
        due
    }
}

/// Deadlines and cancellation.
impl Monitor {
    pub fn control(&self) -> &CallControl {
        &self.control
    }

    #[inline(always)]
    pub fn control_mut(&mut self) -> &mut CallControl {
        &mut self.control
    }

    /// Makes the call in progress enclose those that its callback makes.
    #[inline(always)]
    pub fn enclose(&mut self) -> Enclosure {
        self.control.enclose(self.process.machine_mut())
    }

    /// Updates `enclosure` for a later callback of the same call.
    #[inline(always)]
    pub fn enclose_again(&mut self, enclosure: &mut Enclosure) {
        self.control.enclose_again(self.process.machine_mut(), enclosure);
    }
}
