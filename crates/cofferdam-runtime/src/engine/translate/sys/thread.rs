//! Running a guest thread in a slot: its context page, its private stack, and the ways in.

use std::sync::Arc;

use cofferdam_os::cpu::Features;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::thread;
use cofferdam_translate::{ALIGNMENT_CHECK, Cells, FAR_OFFSET, Reason};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::code::CodeMemory;
use super::context::Context;
use super::gate::{self, Routine};
use super::slot::{BELOW, CONTEXT, GUARD, SlotPages};
use crate::arch::{Cpu, Registers, Returned, reg};
use crate::engine::backend;
use crate::engine::layout::SLOT_BYTES;
use crate::engine::sys::{Caught, GUEST_FLAGS};

/// Why a guest left. Except after a signal, its stack pointer is in `r11`.
#[derive(Clone, Copy, Debug)]
pub enum Left {
    /// The guest reached this trampoline.
    Trampoline(u32),
    /// A direct branch to this address has no translation to go to.
    Unlinked(u32),
    /// The look-up table has nothing for this address.
    Missed(u32),
    Exit(Reason, u32),
    Signal(Caught),
}

/// The sole owner of a slot's context page and private stack.
///
/// Translated code finds the context at a fixed distance below `gs`, so a slot has just one.
pub struct GuestThread {
    /// The slot's base.
    base: usize,
    slot: Arc<SlotPages>,
    features: Features,
    /// A word for each guest address, holding the return address that belongs there.
    shadow: Option<Pages>,
    /// Keeps alive the code that the context points to.
    code: [Arc<CodeMemory>; 2],
}

impl GuestThread {
    /// # Safety
    /// No other `GuestThread` has these pages, and the signal handlers are installed.
    pub(super) unsafe fn new(
        slot: Arc<SlotPages>,
        features: Features,
        code: &Arc<CodeMemory>,
    ) -> Self {
        let base = slot.base();
        let mut thread =
            Self { base, slot, features, shadow: None, code: [code.clone(), code.clone()] };
        let routine = |routine| gate::address(routine) as u64;
        let context = thread.context_mut();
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
        thread.attach(code);
        thread
    }

    /// Gives the thread an empty shadow, in place of any that it has.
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

    /// Has the thread run `code`, and the code beneath that. Must also follow a withdrawal of code.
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

    /// The CPU's general registers, and the cells of those that the stack pointer displaces.
    #[inline(always)]
    pub fn registers(&mut self) -> (&mut [u64; 16], &mut [u64; 16]) {
        let context = self.context_mut();
        (&mut context.cpu.general, &mut context.cells.displaced)
    }

    /// The word in the private stack's red zone at `offset` from its pointer.
    pub fn spilled(&self, offset: i32) -> u64 {
        let at = self.context().private_sp.wrapping_add_signed(offset as isize)
            - self.slot.pages.address();
        assert!((GUARD..BELOW - CONTEXT).contains(&at));
        // SAFETY: the word is in the private stack, and the guest is not running.
        unsafe { self.slot.pages.pointer(at..at + 8).cast::<u64>().read_unaligned() }
    }

    /// The guest address that a host address stands for. The guard above counts as past the end.
    pub fn guest_address(&self, address: usize) -> Option<u64> {
        address.checked_sub(self.base).filter(|&at| at < SLOT_BYTES + GUARD).map(|at| at as u64)
    }

    pub fn is_private_guard(&self, address: usize) -> bool {
        address.wrapping_sub(self.slot.pages.address()) < GUARD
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
        gate::set_gs(self.base, self.features.writes_gs);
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

    /// The trampoline through which the guest left, if it left that way.
    #[inline(always)]
    pub fn trampoline(&self) -> Option<u32> {
        let context = self.context();
        (context.caught.signal == 0 && context.cells.reason == gate::TRAMPOLINE)
            .then_some(context.cells.target)
    }

    /// Why the guest left. This clears a caught signal, so call it once for each exit.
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

    #[inline(always)]
    fn context_pointer(&self) -> *mut Context {
        std::ptr::with_exposed_provenance_mut(self.base - CONTEXT)
    }

    #[inline(always)]
    fn context(&self) -> &Context {
        // SAFETY: the page is mapped, only `self` reaches the context, and zeros are a valid one.
        unsafe { &*self.context_pointer() }
    }

    #[inline(always)]
    fn context_mut(&mut self) -> &mut Context {
        // SAFETY: as above, and the gate and the handler write it only within methods of `self`.
        unsafe { &mut *self.context_pointer() }
    }
}

impl backend::Context for GuestThread {
    #[inline(always)]
    fn cpu(&self) -> &Cpu {
        &self.context().cpu
    }

    #[inline(always)]
    fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.context_mut().cpu
    }

    fn switched_stack(&mut self) {
        self.forget_returns();
    }
}
