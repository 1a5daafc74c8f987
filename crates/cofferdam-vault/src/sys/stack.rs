//! Running on a stack that is inside a vault.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::scrub::{SignalStack, clear_registers, wipe, wipe_signal_stack};
use cofferdam_os::signals;

use super::{Handle, Plan, Trouble, WRITABLE, checked, cpu};
use crate::Technique;

const SIGNAL_STACK_BYTES: usize = 256 << 10;

pub(crate) struct Stack(pub Handle);

impl Stack {
    pub fn new(plan: Plan, length: usize) -> Result<Self, Trouble> {
        // Under keys a handler cannot use the stack, and after an overflow there is none to use.
        signals::prefer_alternate_stack()?;
        Handle::stack(plan, length).map(Self)
    }

    pub fn run<R>(&mut self, body: impl FnOnce() -> R) -> Result<R, Trouble> {
        let (chamber, plan) = (&*self.0, self.0.plan());
        Provided::provide()?;
        // Pinning leaves keys for the scopes and calls that `body` may wait for.
        let needs_key = plan.technique == Technique::Keys;
        if needs_key && !chamber.tenancy.set_pinned(true) {
            return Err(Trouble::NoKey);
        }
        let _pin = needs_key.then(|| Finally(|| _ = chamber.tenancy.set_pinned(false)));
        let _scope = chamber.scope(true)?;
        let (bottom, length) = (chamber.bytes().cast::<u8>().as_ptr(), chamber.bytes().len());
        let blocked = block_signals();
        let _afterwards = Finally(|| {
            clear_registers();
            // SAFETY: the vault is open, and the thread has left it.
            unsafe { wipe(bottom, length) };
            wipe_signal_stack();
            change_mask(libc::SIG_UNBLOCK, blocked);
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
        // SAFETY: it is the job below, which nothing else uses meanwhile.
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

/// Blocks all but faults, our interrupt and the C library's own two. Returns the newly blocked.
fn block_signals() -> u64 {
    let needed = signals::HANDLED.into_iter().chain([libc::SIGSYS, 32, 33]);
    let others = needed.fold(u64::MAX, |set, signal| set & !(1 << (signal - 1)));
    others & !change_mask(libc::SIG_BLOCK, others)
}

fn change_mask(how: c_int, set: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: the kernel's sets are one word each, and both are locals.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &set, &mut before, size_of::<u64>()) };
    before
}

/// An alternate signal stack that a thread was given because it had none.
struct Provided(Pages);

impl Provided {
    /// Gives this thread one for the rest of its life, if it has none.
    fn provide() -> Result<(), Trouble> {
        thread_local!(static PROVIDED: RefCell<Option<Provided>> = const { RefCell::new(None) });
        if !matches!(SignalStack::current(), SignalStack::None) {
            return Ok(());
        }
        let pages = Pages::new(SIGNAL_STACK_BYTES, WRITABLE, Source::Zeros)?;
        pages.keep_out_of_core_dumps()?;
        let stack =
            libc::stack_t { ss_sp: pages.pointer(0..0).cast(), ss_flags: 0, ss_size: pages.len() };
        // SAFETY: nothing refers to the pages, and they are taken from signals before they go.
        unsafe {
            pages.protect(0..rustix::param::page_size(), rustix::mm::ProtFlags::empty())?;
            let kept = PROVIDED.try_with(|provided| provided.replace(Some(Provided(pages))));
            kept.map_err(|_| rustix::io::Errno::SRCH)?;
            checked(libc::sigaltstack(&stack, ptr::null_mut()).into())?;
        }
        Ok(())
    }
}

impl Drop for Provided {
    fn drop(&mut self) {
        let own_top = self.0.pointer(self.0.len()..self.0.len());
        if matches!(SignalStack::current(), SignalStack::Idle { top, .. } if top == own_top) {
            let none =
                libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
            // SAFETY: no handler is running on it.
            unsafe { libc::sigaltstack(&none, ptr::null_mut()) };
        }
    }
}
