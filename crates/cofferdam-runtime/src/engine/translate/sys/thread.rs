//! Running a guest thread in a slot: its context page, its private stack, and the ways in.

use std::io;
use std::sync::Arc;

use cofferdam_os::cpu::Features;
use cofferdam_os::lane::Annex;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::thread;
use cofferdam_translate::{ALIGNMENT_CHECK, Cells, Reason};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::code::CodeMemory;
use super::context::Context;
use super::gate::{self, Routine};
use super::seat::{Home, OnLane, Seat};
use super::slot::{CONTEXT, GUARD, SlotPages};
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

/// The sole owner of a context page and its private stack.
pub struct GuestThread<S: Seat = Home> {
    seat: S,
    /// The slot's base.
    base: usize,
    slot: Arc<SlotPages>,
    features: Features,
    /// A word for each guest address, holding the return address that belongs there.
    shadow: Option<Arc<Pages>>,
    /// Keeps alive the code that the context points to.
    code: [Arc<CodeMemory>; 2],
}

/// What a lane needs to run a slot's code.
pub struct Pass {
    slot: Arc<SlotPages>,
    features: Features,
    shadow: Option<Arc<Pages>>,
    twin: Arc<CodeMemory>,
}

impl Pass {
    pub fn thread<'a>(&self, annex: &'a mut Annex) -> GuestThread<OnLane<'a>> {
        // SAFETY: the annex is borrowed mutably, and the slot's first thread has the handlers.
        let mut thread = unsafe {
            GuestThread::new(OnLane(annex), self.slot.clone(), self.features, &self.twin)
        };
        // This context cannot tell whether the thread has used it in another.
        thread.context_mut().cells.uses_mxcsr = 1;
        self.shadow.iter().for_each(|shadow| thread.use_shadow(shadow.clone()));
        thread
    }
}

/// Only the calling thread starts calls, and returns from callbacks.
impl GuestThread {
    /// Lets a lane run the code that this thread is attached to.
    pub fn pass(&self) -> io::Result<Pass> {
        let (slot, shadow) = (self.slot.clone(), self.shadow.clone());
        Ok(Pass { slot, features: self.features, shadow, twin: self.code[1].twin()? })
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
}

impl<S: Seat> GuestThread<S> {
    /// # Safety
    /// No other `GuestThread` has this seat, and the signal handlers are installed.
    pub(super) unsafe fn new(
        seat: S,
        slot: Arc<SlotPages>,
        features: Features,
        code: &Arc<CodeMemory>,
    ) -> Self {
        let (base, both) = (slot.base(), [code.clone(), code.clone()]);
        let mut thread = Self { seat, base, slot, features, shadow: None, code: both };
        let routine = |routine| gate::address(routine) as u64;
        let address = thread.context_pointer().addr();
        let context = thread.context_mut();
        (context.address, context.shadow, context.caught) = (address, 0, Caught::default());
        context.cells = Cells {
            slot: base as u64,
            last_address: u32::MAX.into(),
            exit: routine(S::GATE.exit),
            link: routine(S::GATE.link),
            look_up: routine(S::GATE.look_up),
            claim_x87: routine(S::GATE.claim_x87),
            note_return: routine(S::GATE.exit),
            check_return: routine(S::GATE.exit),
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
        self.use_shadow(Arc::new(shadow));
        Ok(())
    }

    fn use_shadow(&mut self, shadow: Arc<Pages>) {
        let context = self.context_mut();
        context.shadow = shadow.address();
        context.cells.note_return = gate::address(S::GATE.note_return) as u64;
        context.cells.check_return = gate::address(S::GATE.check_return) as u64;
        self.shadow = Some(shadow);
    }

    #[inline(always)]
    pub fn has_shadow(&self) -> bool {
        self.shadow.is_some()
    }

    /// The return address that belongs at `sp`, if one does.
    pub fn noted_return(&self, sp: u32) -> Option<u64> {
        // SAFETY: the word is in the shadow. It is copied as bytes, which a lane may be writing.
        let bytes = unsafe { self.shadow_of(sp)?.read_volatile() };
        Some(u64::from_ne_bytes(bytes)).filter(|&word| word != 0)
    }

    pub fn note_return(&mut self, sp: u32, address: u64) {
        if let Some(word) = self.shadow_of(sp) {
            // SAFETY: as above.
            unsafe { word.write_volatile(address.to_ne_bytes()) };
        }
    }

    fn shadow_of(&self, sp: u32) -> Option<*mut [u8; 8]> {
        Some(self.shadow.as_ref()?.pointer(sp as usize..sp as usize + 8).cast())
    }

    /// Has the thread run `code`, and the code beneath that. Must also follow a withdrawal of code.
    pub fn attach(&mut self, code: &Arc<CodeMemory>) {
        assert_eq!(code.is_twin(), S::IS_LANE);
        let beneath = code.beneath().unwrap_or(code);
        self.code = [beneath.clone(), code.clone()];
        let context = self.context_mut();
        context.cells.table = code.table() as u64;
        context.code = [beneath.address(0), code.address(0)];
        context.resume_ip = gate::address(S::GATE.look_up);
        self.forget_returns();
    }

    /// Empties the private stack. Returns are still right, only looked up and not predicted.
    pub fn forget_returns(&mut self) {
        let sentinel =
            self.context_pointer().cast::<usize>().wrapping_byte_offset(gate::PRIVATE_TOP - 8);
        // SAFETY: that is the first word of the private stack, and the guest is not running.
        unsafe { sentinel.write(gate::address(S::GATE.sentinel)) };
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
        let at = self.context().private_sp.wrapping_add_signed(offset as isize);
        assert!((self.seat.guard(self.base).end..self.context_pointer().addr() - 8).contains(&at));
        // SAFETY: the word is in the private stack, and this thread's guest is not running.
        unsafe { std::ptr::with_exposed_provenance::<u64>(at).read_unaligned() }
    }

    /// The address that has the same mark as one in the code that this thread runs.
    pub fn in_original(&self, address: usize) -> usize {
        self.code.iter().find_map(|code| code.in_original(address)).unwrap_or(address)
    }

    /// The guest address that a host address stands for. The guard above counts as past the end.
    pub fn guest_address(&self, address: usize) -> Option<u64> {
        address.checked_sub(self.base).filter(|&at| at < SLOT_BYTES + GUARD).map(|at| at as u64)
    }

    pub fn is_private_guard(&self, address: usize) -> bool {
        self.seat.guard(self.base).contains(&address)
    }

    /// Goes on at a guest address, with every register.
    pub fn resume(&mut self, target: u32) {
        let context = self.context_mut();
        (context.cells.target, context.x87_claimed) = (target, 0);
        context.resume_ip = gate::address(S::GATE.look_up);
        self.retry(false);
    }

    /// Like [`jump`](Self::jump), in the code of files.
    pub fn jump_in_files(&mut self, offset: u32) {
        self.jump(&self.code[0].clone(), offset);
    }

    /// Goes on at `offset` in `code`. The registers must be in the frame that is expected there.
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
        self.enter(S::GATE.resume);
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
        std::ptr::with_exposed_provenance_mut(self.seat.context(self.base))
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

impl<S: Seat> backend::Context for GuestThread<S> {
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
