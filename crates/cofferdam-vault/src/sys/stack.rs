//! Running on a stack that is inside a vault.

use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use cofferdam_os::io::checked;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::scrub::{SignalStack, clear_registers, wipe, wipe_signal_stack};
use cofferdam_os::signals;

use super::{Handle, VaultConfig, VaultError, WRITABLE, cpu};
use crate::Technique;

const SIGNAL_STACK_BYTES: usize = 256 << 10;

pub(crate) struct Stack(pub Handle);

impl Stack {
    pub fn new(config: VaultConfig, length: usize) -> Result<Self, VaultError> {
        // Handlers need another stack: under keys they cannot use this one, nor after an overflow.
        signals::prefer_alternate_stack()?;
        Handle::stack(config, length).map(Self)
    }

    pub fn run<R>(&mut self, body: impl FnOnce() -> R) -> Result<R, VaultError> {
        let (vault, config) = (&*self.0, self.0.config());
        OwnSignalStack::install_if_missing()?;
        // Pinning leaves keys for the scopes and calls that `body` may wait for.
        let needs_key = config.technique == Technique::Keys;
        if needs_key && !vault.scoped.set_pinned(true) {
            return Err(VaultError::NoKey);
        }
        let _pin = needs_key.then(|| Finally(|| _ = vault.scoped.set_pinned(false)));
        let _scope = vault.scope(true)?;
        let (bottom, length) = (vault.bytes().cast::<u8>().as_ptr(), vault.bytes().len());
        let blocked = block_signals();
        let _afterwards = Finally(|| {
            clear_registers();
            // SAFETY: the vault is open, and the thread has left it.
            unsafe { wipe(bottom, length) };
            wipe_signal_stack();
            // SAFETY: only signals that `block_signals` blocked are unblocked.
            unsafe { signals::change_mask(libc::SIG_UNBLOCK, blocked) };
        });
        // SAFETY: the vault is open, has a guard page below it, and is borrowed mutably.
        Ok(unsafe { run_at(bottom.add(length), body) })
    }
}

/// Runs `body` on another stack, and leaves nothing of it in the registers.
///
/// # Safety
/// Below `top`, which is aligned to 16 bytes, is unused writable memory: either enough of it, or
/// with a guard page under it.
pub(super) unsafe fn run_at<R, F: FnOnce() -> R>(top: *mut u8, body: F) -> R {
    type Job<F, R> = (Option<F>, Option<std::thread::Result<R>>);
    unsafe extern "C" fn start<R, F: FnOnce() -> R>(job: *mut c_void) {
        // SAFETY: the pointer is to `job` below, which nothing else uses meanwhile.
        let (body, outcome) = unsafe { &mut *job.cast::<Job<F, R>>() };
        *outcome = body.take().map(|body| catch_unwind(AssertUnwindSafe(body)));
    }
    let mut job: Job<F, R> = (Some(body), None);
    // SAFETY: the caller vouches for the stack, and `start` does not unwind.
    unsafe { cpu::call_on((&raw mut job).cast(), start::<R, F>, top) };
    clear_registers();
    job.1.expect("the job has run").unwrap_or_else(|panic| resume_unwind(panic))
}

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Blocks all signals but faults, our interrupt and the C library's own two. Returns those that
/// were not blocked before.
fn block_signals() -> u64 {
    let needed = signals::HANDLED.into_iter().chain([libc::SIGSYS, 32, 33]);
    let others = needed.fold(u64::MAX, |set, signal| set & !(1 << (signal - 1)));
    // SAFETY: the call unblocks nothing.
    others & !unsafe { signals::change_mask(libc::SIG_BLOCK, others) }
}

/// An alternate signal stack that a thread was given because it had none.
struct OwnSignalStack(Pages);

impl OwnSignalStack {
    /// Gives this thread an alternate stack for the rest of its life, if it has none.
    fn install_if_missing() -> Result<(), VaultError> {
        thread_local!(static OWN: RefCell<Option<OwnSignalStack>> = const { RefCell::new(None) });
        if !matches!(SignalStack::current(), SignalStack::None) {
            return Ok(());
        }
        let pages = Pages::new(SIGNAL_STACK_BYTES, WRITABLE, Source::Zeros)?;
        pages.keep_out_of_core_dumps()?;
        let stack =
            libc::stack_t { ss_sp: pages.pointer(0..0).cast(), ss_flags: 0, ss_size: pages.len() };
        // SAFETY: nothing refers to the pages, and `drop` unregisters them before they are
        // unmapped.
        unsafe {
            pages.protect(0..rustix::param::page_size(), rustix::mm::ProtFlags::empty())?;
            let kept = OWN.try_with(|own| own.replace(Some(OwnSignalStack(pages))));
            kept.map_err(|_| rustix::io::Errno::SRCH)?;
            checked(libc::sigaltstack(&stack, ptr::null_mut()))?;
        }
        Ok(())
    }
}

impl Drop for OwnSignalStack {
    fn drop(&mut self) {
        let own_top = self.0.pointer(self.0.len()..self.0.len());
        if matches!(SignalStack::current(), SignalStack::Idle { top, .. } if top == own_top) {
            let none =
                libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
            // SAFETY: no handler is running on the stack.
            unsafe { libc::sigaltstack(&none, ptr::null_mut()) };
        }
    }
}
