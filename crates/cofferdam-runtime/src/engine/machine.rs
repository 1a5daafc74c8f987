//! A guest process as the layers above see it, whichever engine runs it.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::backend::{Backend, Context};
use super::dispatch::{AnyBackend, dispatch};
use super::errors::no_room;
use super::layout::{MOST_ADDRESSES, TRAMPOLINE_BYTES, TRAMPOLINE_STRIDE};
use super::{Capabilities, EngineState, Exit, Roots, Runner, Translations};
use crate::arch::{Cpu, Registers, Returned};
use crate::memory::{BadAddress, Denied, GuestMemory, Mapping, MemoryManager, Outline};
use crate::report::Module;
use crate::{Engine, Error, Policy, Result};

/// A guest's memory and registers, and the means to run it.
///
/// A machine that has been left to [`rest`](Self::rest) can only be asked about its mappings and
/// copy bytes. Call [`wake`](Self::wake) before anything else.
pub struct Machine {
    pub memory: Memory,
    /// The guest has left its checkpoint's engine, for want of addresses.
    has_moved: bool,
}

/// The part of a machine that reaches only its memory.
///
/// Changes to the mappings go to the [`MemoryManager`] that this dereferences to. Copies are
/// frequent, so this type's own [`GuestMemory`] methods make them without a virtual call.
pub struct Memory {
    backend: AnyBackend,
}

impl Machine {
    /// The index of the last trampoline, through which Cofferdam's own code in a guest calls the host.
    pub const HOST_CALL: usize = (TRAMPOLINE_BYTES / TRAMPOLINE_STRIDE - 2) as usize;
    pub const MAX_CALLBACKS: usize = Self::HOST_CALL;

    /// No engine has an address beyond this.
    pub const MOST_ADDRESSES: u64 = MOST_ADDRESSES;

    /// A machine with nothing mapped, on the engine that the policy chooses.
    pub fn new(policy: &Policy) -> Result<Self> {
        AnyBackend::new(policy).map(Self::around)
    }

    /// A machine that starts from a checkpoint. It may be resting.
    pub fn thaw(state: &Arc<EngineState>, policy: &Arc<Policy>) -> Result<Self> {
        AnyBackend::thaw(state, policy).map(Self::around)
    }

    /// A machine with nothing mapped, for another process of a domain.
    pub fn with_translations(policy: &Policy, translations: &Translations) -> Result<Self> {
        AnyBackend::with_translations(policy, translations).map(Self::around)
    }

    fn around(backend: AnyBackend) -> Self {
        Self { memory: Memory { backend }, has_moved: false }
    }

    /// Moves the guest to an engine with more addresses, unless `must_stop` says that the call is
    /// about to end. Returns false if there is none that it may use.
    pub fn enlarge(
        &mut self,
        policy: &Policy,
        mut must_stop: impl FnMut(&mut Self) -> bool,
    ) -> Result<bool, Denied> {
        let Some(backend) = self.backend().larger(policy) else { return Ok(false) };
        let (mut larger, outline) = (Self::around(backend), self.memory.outline()?);
        larger.memory.succeed(&self.memory)?;
        larger.memory.take_on(&outline, |address, into| match must_stop(self) {
            true => Err(Errno::NOMEM),
            false => self.memory.read_pages(address, into),
        })?;
        larger.cpu_mut().clone_from(self.cpu());
        *self = Self { has_moved: true, ..larger };
        Ok(true)
    }

    /// True if the machine can return to `state`, and should. One that has moved goes back.
    #[inline]
    pub fn suits(&self, state: &EngineState) -> bool {
        let wanted = state.capabilities().engine;
        !(self.has_moved || wanted == Engine::Process) || wanted == self.capabilities().engine
    }

    /// Becomes a new machine that starts from `state`, with the same Regions and limits.
    #[cold]
    pub fn start_over(&mut self, state: &Arc<EngineState>, policy: &Arc<Policy>) -> Result<()> {
        let mut fresh = Self::thaw(state, policy)?;
        fresh.wake()?;
        let no_room = |_| no_room("map a Region", std::io::ErrorKind::OutOfMemory);
        fresh.memory.succeed(&self.memory).map_err(no_room)?;
        *self = fresh;
        Ok(())
    }

    /// The bytes that count toward the memory limit, with those written to unreserved mappings.
    pub fn bytes_in_use(&self) -> u64 {
        self.memory.charged().max(self.memory_elsewhere())
    }

    /// The translations of the files that are mapped now.
    pub fn translations(&mut self) -> Result<Translations> {
        dispatch!(self.backend_mut(), it => it.translations())
    }

    /// True if the machine could have been made [with](Self::with_translations) these.
    pub fn has(&self, translations: &Translations) -> bool {
        dispatch!(self.backend(), it => it.has(translations))
    }

    /// Lets the child of a `fork` return from its parent's calls, if returns are checked.
    pub(crate) fn inherit_return_addresses(
        &mut self,
        parent: &Self,
        outline: &Outline,
    ) -> Result<()> {
        self.backend_mut().inherit_return_addresses(parent.backend(), outline)
    }

    #[inline(always)]
    fn backend(&self) -> &AnyBackend {
        &self.memory.backend
    }

    #[inline(always)]
    fn backend_mut(&mut self) -> &mut AnyBackend {
        &mut self.memory.backend
    }

    pub fn capabilities(&self) -> Capabilities {
        dispatch!(self.backend(), it => it.capabilities(), Idle(idle) => idle.capabilities())
    }

    /// Gets a resting machine its slot back.
    #[inline(always)]
    pub fn wake(&mut self) -> Result<()> {
        self.backend_mut().wake()
    }

    /// Says that no call is in progress, so that a borrowed slot can go to another domain.
    #[inline(always)]
    pub fn rest(&mut self) {
        self.backend_mut().rest();
    }

    /// Offers the slot to the next domain that starts from `state`. The machine must not run again.
    pub fn retire(&mut self, state: &EngineState) {
        self.backend_mut().retire(state);
    }

    /// Takes a checkpoint, leaving out the `dead` part of the stack. `visit` sees each page that is
    /// saved, unless it is all zeros.
    pub fn freeze(
        &mut self,
        dead: Range<u64>,
        mut visit: impl FnMut(u64, &[u8]),
    ) -> Result<EngineState> {
        dispatch!(self.backend_mut(), it => it.freeze(dead, &mut visit))
    }

    /// Like [`freeze`](Self::freeze), at the cost of what has changed since `last`. This spoils
    /// `last`, unless it `is_shared`. `None` means that only `freeze` can do it.
    pub fn freeze_changes(
        &mut self,
        last: &EngineState,
        dead: &Range<u64>,
        is_shared: bool,
        mut visit: impl FnMut(u64, &[u8]),
    ) -> Result<Option<EngineState>> {
        dispatch!(self.backend_mut(), it => it.freeze_changes(last, (dead, is_shared), &mut visit))
    }

    /// Adopts the state that [`freeze_changes`](Self::freeze_changes) has just returned.
    pub fn go_on_from_changes(&mut self, state: &Arc<EngineState>) -> Result<()> {
        dispatch!(self.backend_mut(), it => it.go_on_from_changes(state))
    }

    /// Switches to another checkpoint.
    pub fn restore(&mut self, state: &Arc<EngineState>) -> Result<()> {
        self.wake()?;
        dispatch!(self.backend_mut(), it => it.restore(state))
    }

    /// Returns to `state`, which must be the checkpoint that was last thawed or restored.
    #[inline]
    pub fn roll_back(&mut self, state: &EngineState) -> Result<()> {
        self.wake()?;
        dispatch!(self.backend_mut(), it => it.roll_back(state))
    }

    /// Gives a forked host its own copy of all that it would otherwise share with its parent.
    pub fn adopt_after_fork(&mut self) -> Result<()> {
        // An idle domain handles the fork when it next takes a slot.
        dispatch!(self.backend_mut(), it => it.after_host_fork(), Idle(_) => Ok(()))
    }

    /// Replaces the dynamic loader's complaint about a file with the host's shortage that caused it.
    pub fn cause_of_failed_load(&mut self, error: Error) -> Error {
        let error = self.memory.take_lock_failure().unwrap_or(error);
        let cause = std::io::ErrorKind::OutOfMemory;
        if self.memory.ran_short { no_room("map a library", cause) } else { error }
    }

    /// The files that the guest has mapped as code.
    pub fn modules(&self) -> Arc<[Module]> {
        dispatch!(self.backend(), it => it.backend.modules(), Idle(idle) => idle.memory.modules())
    }

    /// Tells the engine that the stack is not the one that the last exit left.
    pub fn switched_stack(&mut self) {
        dispatch!(self.backend_mut(), it => it.thread.switched_stack());
    }

    /// Tells the engine that the monitor has put a return address on top of the stack.
    pub fn trust_return_address(&mut self) {
        dispatch!(self.backend_mut(), it => it.backend.trust_return_address(&mut it.thread));
    }

    /// A clock that runs while the guest does.
    pub fn cpu_time(&self) -> Duration {
        dispatch!(
            self.backend(),
            it => it.backend.cpu_time(),
            Idle(_) => super::backend::thread_cpu_time()
        )
    }

    /// Says which program or library is about to be loaded, which names its stored translations.
    pub fn name_guest(&mut self, name: &OsStr) {
        dispatch!(self.backend_mut(), it => it.backend.name_guest(name));
    }

    /// Readies code ahead of its first call.
    pub fn prepare(&mut self, roots: &Roots) -> Result<()> {
        dispatch!(self.backend_mut(), it => it.backend.prepare(&mut it.thread, roots))
    }

    /// The time that has gone into readying the code of files to run, since this was last called.
    pub fn take_preparation_time(&mut self) -> Duration {
        dispatch!(
            self.backend_mut(),
            it => it.backend.take_preparation_time(),
            Idle(_) => Duration::ZERO
        )
    }

    /// The guest's bytes that do not count as the host's resident memory.
    pub fn memory_elsewhere(&self) -> u64 {
        dispatch!(self.backend(), it => it.backend.memory_elsewhere(), Idle(_) => 0)
    }

    /// Ends the guest's child process, if it has one. The next has the calling thread's priority.
    pub fn release_process(&mut self) {
        dispatch!(self.backend_mut(), it => it.backend.release_process(), Idle(_) => ());
    }

    /// Stops the guest for certain, before the host borrows memory that the guest may write.
    pub fn hold_still(&mut self) {
        dispatch!(self.backend_mut(), it => it.backend.hold_still(), Idle(_) => ());
    }

    /// Readies an empty machine for a program that cannot move, or says why it cannot be.
    pub fn offer_low_addresses(&mut self) -> Result<(), &'static str> {
        dispatch!(self.backend_mut(), it => it.backend.offer_low_addresses())
    }

    pub fn set_pinned(&mut self, is_pinned: bool) -> Result<()> {
        dispatch!(self.backend_mut(), it => it.backend.set_pinned(is_pinned), Idle(_) => Ok(()))
    }

    /// Leaves nothing of a private guest's registers where the host could read it. While a callback
    /// is in progress, those that the calling convention passes or keeps must stay.
    #[inline(always)]
    pub fn cover_tracks(&mut self, is_in_callback: bool) {
        let gate_sp =
            dispatch!(self.backend_mut(), it => it.backend.forget_registers(&mut it.thread));
        if gate_sp.is_none() {
            self.cpu_mut().forget_unpassed();
        }
        if !is_in_callback {
            self.cpu_mut().forget_passed();
        }
        cofferdam_os::scrub::wipe_traces(gate_sp);
    }

    /// The registers of the guest thread that ran last, or is to run next.
    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        dispatch!(self.backend(), it => it.thread.cpu())
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        dispatch!(self.backend_mut(), it => it.thread.cpu_mut())
    }

    /// The address of the first trampoline, to which calls return.
    #[inline]
    pub fn return_address(&self) -> u64 {
        self.memory.usable().start - TRAMPOLINE_BYTES
    }

    #[inline]
    pub fn callback_address(&self, index: usize) -> u64 {
        self.return_address() + (index as u64 + 1) * TRAMPOLINE_STRIDE
    }

    /// Calls a function. `sp` is where its return address goes.
    #[inline(always)]
    pub fn call(&mut self, function: u64, arguments: &Registers, sp: u64) -> Exit {
        dispatch!(self.backend_mut(), it => it.backend.call(&mut it.thread, function, arguments, sp))
    }

    /// True if [`call_fast`](Self::call_fast) may be used, with no waking before or resting after.
    #[inline(always)]
    pub fn has_fast_path(&self) -> bool {
        dispatch!(self.backend(), it => it.backend.has_fast_path(&it.thread), Idle(_) => false)
    }

    /// Calls a function by the fast path. `None` means that the guest has done something other than
    /// return, and [`fast_call_exit`](Self::fast_call_exit) says what.
    #[inline(always)]
    pub fn call_fast(&mut self, function: u64, arguments: &Registers, sp: u64) -> Option<Returned> {
        dispatch!(
            self.backend_mut(),
            it => it.backend.call_fast(&mut it.thread, function, arguments, sp),
            Idle(_) => None
        )
    }

    pub fn fast_call_exit(&mut self) -> Exit {
        dispatch!(self.backend_mut(), it => it.backend.fast_call_exit(&mut it.thread))
    }

    /// Returns from a callback, whose result is in the [`Cpu`].
    #[inline(always)]
    pub fn answer(&mut self) -> Exit {
        dispatch!(self.backend_mut(), it => it.backend.answer(&mut it.thread))
    }

    /// The means to run another thread in parallel, or `None` if it must wait for the calling thread.
    /// `number` is from 1 to 63, and is no other live runner's.
    pub(crate) fn runner(&mut self, cpu: &Cpu, number: usize) -> Result<Option<Runner>> {
        dispatch!(self.backend_mut(), it => it.backend.runner(&mut it.thread, cpu, number))
    }

    /// Goes on from the state in the [`Cpu`].
    pub fn resume(&mut self) -> Exit {
        dispatch!(self.backend_mut(), it => it.backend.resume(&mut it.thread))
    }
}

impl Memory {
    /// The guest addresses that can be mapped.
    #[inline]
    pub fn usable(&self) -> Range<u64> {
        dispatch!(&self.backend, it => it.backend.memory().usable(), Idle(it) => it.memory.usable())
    }
}

impl Deref for Memory {
    type Target = MemoryManager;

    #[inline(always)]
    fn deref(&self) -> &MemoryManager {
        dispatch!(&self.backend, it => it.backend.memory(), Idle(idle) => &idle.memory)
    }
}

impl DerefMut for Memory {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut MemoryManager {
        dispatch!(&mut self.backend, it => it.backend.memory_mut(), Idle(idle) => &mut idle.memory)
    }
}

impl GuestMemory for Memory {
    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), BadAddress> {
        dispatch!(
            &self.backend,
            it => it.backend.memory().read(address, into),
            Idle(idle) => AnyBackend::read_idle(idle, address, into)
        )
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        dispatch!(
            &mut self.backend,
            it => it.backend.memory_mut().write(address, bytes),
            Idle(_) => self.backend.write_idle(address, bytes)
        )
    }

    fn take_lock_failure(&mut self) -> Option<Error> {
        (**self).take_lock_failure()
    }

    #[inline]
    fn check_writable(&self, address: u64, length: u64) -> Result<(), BadAddress> {
        (**self).check_writable(address, length)
    }

    fn mappings(&self) -> &[Mapping] {
        (**self).mappings()
    }

    fn limit(&self) -> u64 {
        (**self).limit()
    }

    fn room(&self) -> u64 {
        (**self).room()
    }
}
