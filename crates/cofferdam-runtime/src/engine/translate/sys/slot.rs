//! A slot: a guest's 4 GiB of address space, and what the gate keeps beside it.
//!
//! ```text
//!                                        base, a multiple of 4 GiB
//!                                         v
//!   | guard | private stack | Context     | guest memory                      | guard |
//!             512 KiB         4 KiB         the first and last MiB stay empty
//! ```
//!
//! The whole range stays reserved until the slot is dropped, so no other mapping can land in it.
//! No reference ever points into guest memory, and a copy that faults is an error.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_os::cpu::Features;
use cofferdam_os::pages::Pages;
use cofferdam_os::pages::Source;
use cofferdam_os::thread;
use cofferdam_translate::{ALIGNMENT_CHECK, Cells, FAR_OFFSET, Reason};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::code::CodeMemory;
use super::context::{Caught, Context, Cpu, reg};
pub(crate) use super::gate::TRAMPOLINES;
use super::gate::{self, Routine};
use crate::arch::{Registers, Returned};

pub(crate) const SLOT_BYTES: usize = 1 << 32;

/// The guest addresses that can be mapped. Small and slightly negative pointers always fault.
pub(crate) const USABLE: Range<u64> = TRAMPOLINES.end as u64..SLOT_BYTES as u64 - (1 << 20);

/// Larger than the reach of any probe of the private stack.
pub(crate) const GUARD: usize = 256 << 10;
const _: () = assert!(GUARD > cofferdam_translate::STACK_RESERVE as usize);
const PRIVATE_STACK: usize = 512 << 10;
const CONTEXT: usize = -Cells::OFFSET as usize;
const BELOW: usize = GUARD + PRIVATE_STACK + CONTEXT;

/// The status flags, direction, and the bit that detects `cpuid`.
pub(crate) const GUEST_FLAGS: u64 = 0x20_0cd5;

/// Which multiples of 4 GiB are slots, so that a signal handler can tell without a lock.
static SLOTS: [AtomicBool; 1 << 15] = [const { AtomicBool::new(false) }; 1 << 15];

/// The context of the slot whose guest memory holds `address`.
pub(crate) fn context_of_memory(address: usize) -> Option<*mut Context> {
    let is_slot = SLOTS.get(address / SLOT_BYTES)?.load(Ordering::Acquire);
    is_slot.then(|| std::ptr::with_exposed_provenance_mut(address - address % SLOT_BYTES - CONTEXT))
}

/// The context of the slot whose private stack holds `address`.
pub(crate) fn context_of_stack(address: usize) -> Option<*mut Context> {
    let above = address.checked_add(BELOW)?;
    context_of_memory(above).filter(|_| above % SLOT_BYTES < BELOW)
}

/// Why a guest left. Except after a signal, its stack pointer is in `r11`.
#[derive(Clone, Copy, Debug)]
pub enum Left {
    /// It reached this address in [`TRAMPOLINES`].
    Trampoline(u32),
    /// A direct branch to this address has no translation to go to.
    Unlinked(u32),
    /// The table has nothing for this address.
    Missed(u32),
    Exit(Reason, u32),
    Signal(Caught),
}

#[derive(Debug)]
pub struct Slot {
    pages: Pages,
    features: Features,
    /// Where the guest's return addresses are noted, if they are checked.
    shadow: Option<Pages>,
    /// Keeps alive the code that the context points to.
    code: [Arc<CodeMemory>; 2],
    /// Even reading writes the context.
    _not_sync: PhantomData<Cell<()>>,
}

impl Slot {
    pub fn new(features: Features, code: &Arc<CodeMemory>) -> io::Result<Self> {
        super::signals::install()?;
        let pages = Pages::new(BELOW + 2 * SLOT_BYTES + GUARD, ProtFlags::empty(), Source::Zeros)?;
        let base = (pages.address() + BELOW).next_multiple_of(SLOT_BYTES);
        let start = base - BELOW - pages.address();
        let pages = pages.trim(start..start + BELOW + SLOT_BYTES + GUARD);
        let return_address = BELOW + TRAMPOLINES.start as usize;
        // SAFETY: the pages are new.
        unsafe {
            pages.protect(GUARD..BELOW, ProtFlags::READ | ProtFlags::WRITE)?;
            // Unwinders read the code at the last return address, looking for a signal's frame.
            pages.protect(return_address..return_address + 4096, ProtFlags::READ)?;
        }
        SLOTS.get(base / SLOT_BYTES).ok_or(Errno::NOMEM)?.store(true, Ordering::Release);

        let unused = [code.clone(), code.clone()];
        let mut slot = Self { pages, features, shadow: None, code: unused, _not_sync: PhantomData };
        let routine = |routine| gate::address(routine) as u64;
        let context = slot.context_mut();
        context.cells = Cells {
            slot: base as u64,
            last_address: u32::MAX.into(),
            far_offset: FAR_OFFSET,
            exit: routine(gate::cofferdam_exit),
            link: routine(gate::cofferdam_link),
            look_up: routine(gate::cofferdam_look_up),
            claim_x87: routine(gate::cofferdam_claim_x87),
            note_return: routine(gate::cofferdam_exit),
            check_return: routine(gate::cofferdam_exit),
            ..Cells::default()
        };
        // The x87 is saved apart, and only when it is used.
        context.components = features.components & !1;
        (context.has_avx, context.has_avx_512) = (features.has_avx(), features.has_avx_512());
        context.cpu = Cpu::new();
        slot.attach(code);
        Ok(slot)
    }

    /// Gives the slot an empty shadow, in place of any that it has.
    pub fn renew_shadow(&mut self) -> Result<(), Errno> {
        let shadow =
            Pages::new(SLOT_BYTES + CONTEXT, ProtFlags::READ | ProtFlags::WRITE, Source::Zeros)?;
        shadow.keep_out_of_core_dumps()?;
        let context = self.context_mut();
        context.shadow = shadow.address();
        context.cells.note_return = gate::address(gate::cofferdam_note_return) as u64;
        context.cells.check_return = gate::address(gate::cofferdam_check_return) as u64;
        self.shadow = Some(shadow);
        Ok(())
    }

    #[inline(always)]
    pub fn has_shadow(&self) -> bool {
        self.shadow.is_some()
    }

    /// The return address that belongs at `sp`, if one does.
    pub fn noted_return(&self, sp: u32) -> Option<u64> {
        // SAFETY: the word is in the shadow, and the guest is not running.
        Some(unsafe { self.shadow_of(sp)?.read_unaligned() }).filter(|&word| word != 0)
    }

    pub fn note_return(&mut self, sp: u32, address: u64) {
        if let Some(word) = self.shadow_of(sp) {
            // SAFETY: the word is in the shadow, and the guest is not running.
            unsafe { word.write_unaligned(address) };
        }
    }

    fn shadow_of(&self, sp: u32) -> Option<*mut u64> {
        Some(self.shadow.as_ref()?.pointer(sp as usize..sp as usize + 8).cast())
    }

    /// Has the guest run `code`, and that beneath it. Call it too when code has been withdrawn.
    pub fn attach(&mut self, code: &Arc<CodeMemory>) {
        let beneath = code.beneath().unwrap_or(code);
        self.code = [beneath.clone(), code.clone()];
        let context = self.context_mut();
        context.cells.table = code.table() as u64;
        context.code = [beneath.address(0), code.address(0)];
        context.resume_ip = gate::address(gate::cofferdam_look_up);
        self.forget_returns();
    }

    /// Empties the private stack. Returns are still right, only looked up and not predicted.
    pub fn forget_returns(&mut self) {
        let sentinel =
            self.context_pointer().cast::<usize>().wrapping_byte_offset(gate::PRIVATE_TOP - 8);
        // SAFETY: that is the first word of the private stack, and the guest is not running.
        unsafe { sentinel.write(gate::address(gate::cofferdam_sentinel)) };
        self.context_mut().private_sp = sentinel.addr();
    }

    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        &self.context().cpu
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.context_mut().cpu
    }

    /// The CPU's general registers, and the cells of those that the stack pointer displaces.
    #[inline(always)]
    pub fn registers(&mut self) -> (&mut [u64; 16], &mut [u64; 16]) {
        let context = self.context_mut();
        (&mut context.cpu.general, &mut context.cells.displaced)
    }

    /// The word in the private stack's red zone at `offset` from its pointer.
    pub fn spilled(&self, offset: i32) -> u64 {
        let at =
            self.context().private_sp.wrapping_add_signed(offset as isize) - self.pages.address();
        assert!((GUARD..BELOW - CONTEXT).contains(&at));
        // SAFETY: the word is in the private stack, and the guest is not running.
        unsafe { self.pages.pointer(at..at + 8).cast::<u64>().read_unaligned() }
    }

    /// The guest address that a host address stands for. The guard above counts as past the end.
    pub fn guest_address(&self, address: usize) -> Option<u64> {
        address.checked_sub(self.base()).filter(|&at| at < SLOT_BYTES + GUARD).map(|at| at as u64)
    }

    pub fn is_private_guard(&self, address: usize) -> bool {
        address.wrapping_sub(self.pages.address()) < GUARD
    }

    /// Calls `target`. `sp` is where its return address goes. Gives the results, which are in the
    /// [`Cpu`] too, if that is all that made the guest leave.
    #[inline(always)]
    pub fn call(&mut self, target: u32, arguments: &Registers, sp: u64) -> Option<Returned> {
        self.select();
        let context = self.context_mut();
        (context.x87_claimed, context.cells.displaced[reg::R11]) = (0, 0);
        context.cells.alignment_check = 0;
        // SAFETY: as in `enter`.
        unsafe { gate::call(self.context_pointer(), target, arguments, sp) }
    }

    /// Returns from a callback.
    #[inline(always)]
    pub fn answer(&mut self) {
        self.context_mut().x87_claimed = 0;
        self.enter(gate::cofferdam_answer);
    }

    /// Goes on at a guest address, with every register.
    pub fn resume(&mut self, target: u32) {
        let context = self.context_mut();
        (context.cells.target, context.x87_claimed) = (target, 0);
        context.resume_ip = gate::address(gate::cofferdam_look_up);
        self.retry(false);
    }

    /// Goes on at `offset` in `code`, where a translation expects the standard frame.
    pub fn jump(&mut self, code: &Arc<CodeMemory>, offset: u32) {
        assert!(self.code.iter().any(|attached| Arc::ptr_eq(attached, code)));
        let context = self.context_mut();
        (context.resume_ip, context.x87_claimed) = (code.entry(offset), 0);
        self.retry(false);
    }

    /// Goes on at the very instruction that a signal stopped, and for only that one if `step`.
    pub fn retry(&mut self, step: bool) {
        let Context { cells, cpu: Cpu { flags, .. }, .. } = self.context_mut();
        cells.alignment_check = *flags as u32 & ALIGNMENT_CHECK;
        *flags = *flags & GUEST_FLAGS | if step { gate::TRAP_FLAG } else { 0 };
        self.enter(gate::cofferdam_resume);
    }

    #[inline(always)]
    fn select(&mut self) {
        thread::prepare();
        gate::select_slot(self.base(), self.features.writes_gs);
        let context = self.context_mut();
        context.cells.thread_pointer = context.cpu.thread_pointer;
    }

    #[inline(always)]
    fn enter(&mut self, entry: Routine) {
        self.select();
        // SAFETY: `gs` is set and the handlers are installed. The context leads only to the code
        // that `self.code` keeps alive, since `attach` drops every pointer to any other.
        unsafe { gate::enter(self.context_pointer(), entry) };
    }

    /// The address in [`TRAMPOLINES`] through which the guest left, if it left that way.
    #[inline(always)]
    pub fn trampoline(&self) -> Option<u32> {
        let context = self.context();
        (context.caught.signal == 0 && context.cells.reason == gate::TRAMPOLINE)
            .then_some(context.cells.target)
    }

    /// Why the guest left. Ask once.
    pub fn left(&mut self) -> Left {
        let context = self.context_mut();
        let target = context.cells.target;
        context.cpu.flags |= u64::from(context.cells.alignment_check & ALIGNMENT_CHECK);
        if context.caught.signal != 0 {
            context.resume_ip = context.caught.ip;
            return Left::Signal(std::mem::take(&mut context.caught));
        }
        match context.cells.reason {
            gate::TRAMPOLINE => Left::Trampoline(target),
            gate::UNLINKED => Left::Unlinked(target),
            gate::MISSED => Left::Missed(target),
            reason => Left::Exit(Reason::from_cell(reason), target),
        }
    }

    pub fn map(
        &mut self,
        range: Range<u64>,
        protection: ProtFlags,
        source: Source<'_>,
    ) -> Result<(), Errno> {
        // A writable mapping can be refused after the old pages are gone, which leaves a hole.
        // SAFETY: no reference points into guest memory.
        unsafe {
            self.pages.replace(offsets(range.clone()), protection & ProtFlags::READ, source)
        }?;
        if protection.contains(ProtFlags::WRITE) { self.protect(range, protection) } else { Ok(()) }
    }

    /// Like `map`, for a file whose file system may refuse. Nothing changes if it does.
    pub fn map_any_file(
        &mut self,
        range: Range<u64>,
        protection: ProtFlags,
        source: Source<'_>,
    ) -> Result<(), Errno> {
        let range = offsets(range);
        let pages = Pages::new(range.len(), never_executable(protection), source)?;
        // SAFETY: no reference points into guest memory.
        unsafe { self.pages.adopt(range.start, pages) }
    }

    pub fn protect(&mut self, range: Range<u64>, protection: ProtFlags) -> Result<(), Errno> {
        // SAFETY: no reference points into guest memory.
        unsafe { self.pages.protect(offsets(range), never_executable(protection)) }
    }

    pub fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.pages.set_locked(offsets(range), is_locked)
    }

    pub fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.pages.set_undumped(offsets(range), is_undumped)
    }

    #[must_use]
    #[inline]
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let from = self.pointer(address, into.len());
        // SAFETY: one range is in the slot, where no slice can be, and `Slot` is not `Sync`.
        unsafe { self.context().rescue.copy(into.as_mut_ptr(), from, into.len()) }
    }

    #[must_use]
    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let to = self.pointer(address, bytes.len());
        // SAFETY: one range is in the slot, where no slice can be, and `self` is borrowed mutably.
        unsafe { self.context().rescue.copy(to, bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    fn pointer(&self, address: u64, length: usize) -> *mut u8 {
        thread::prepare();
        self.pages.pointer(offsets(address..address.saturating_add(length as u64)))
    }

    #[inline(always)]
    fn base(&self) -> usize {
        self.pages.address() + BELOW
    }

    #[inline(always)]
    fn context_pointer(&self) -> *mut Context {
        std::ptr::with_exposed_provenance_mut(self.base() - CONTEXT)
    }

    #[inline(always)]
    fn context(&self) -> &Context {
        // SAFETY: the page is mapped, and zeros are a valid context. A copy through `&self` writes
        // only atomic fields.
        unsafe { &*self.context_pointer() }
    }

    #[inline(always)]
    fn context_mut(&mut self) -> &mut Context {
        // SAFETY: as above, and the gate and the handler write it only within methods of `self`.
        unsafe { &mut *self.context_pointer() }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        SLOTS[self.base() / SLOT_BYTES].store(false, Ordering::Release);
    }
}

#[inline]
fn offsets(range: Range<u64>) -> Range<usize> {
    assert!(USABLE.start <= range.start && range.end <= USABLE.end);
    BELOW + range.start as usize..BELOW + range.end as usize
}

/// Only translations run.
fn never_executable(protection: ProtFlags) -> ProtFlags {
    protection & (ProtFlags::READ | ProtFlags::WRITE)
}
