//! The host's threads: readying one to run guests, and interrupting it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{mem, ptr};

use super::fork;
use super::signals::{HANDLED, INTERRUPT, INTERRUPT_TAG};

thread_local! {
    static PREPARED: Cell<bool> = const { Cell::new(false) };
    /// The fork generation, and this thread's id in it.
    static ID: Cell<(u32, i32)> = const { Cell::new((u32::MAX, 0)) };
    static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// Unblocks our signals, once: a fault whose signal is blocked kills the process.
#[inline(always)]
pub fn prepare() {
    if !PREPARED.get() {
        unblock();
    }
}

#[cold]
pub fn unblock() {
    // SAFETY: the set is initialised before use.
    unsafe {
        let mut set = mem::zeroed();
        HANDLED.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
    // The first thread's bounds come from /proc, which a `chroot` may take away.
    stack_left();
    PREPARED.set(true);
}

/// Runs `spawn` with every signal blocked, so that the new thread takes none of the host's.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are initialised before use.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let spawned = spawn();
    // SAFETY: the set is the one that was just read.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    spawned
}

/// This thread's id, without a system call.
#[inline]
pub fn id() -> i32 {
    if ID.get().0 != fork::generation() {
        ID.set((fork::generation(), rustix::thread::gettid().as_raw_nonzero().get()));
    }
    ID.get().1
}

/// Stops the guest that a thread of this process is running, or the system call that it is in.
pub fn interrupt(thread: i32) {
    send_tagged(thread, INTERRUPT);
}

/// Sends a signal that our handlers know for our own.
pub fn send_tagged(thread: i32, signal: i32) {
    // A `siginfo_t` for `SI_QUEUE`: number, errno, code, padding, sender, value.
    let mut info = [0usize; 16];
    info[..4].copy_from_slice(&[signal as usize, libc::SI_QUEUE as u32 as usize, 0, INTERRUPT_TAG]);
    // SAFETY: the kernel only reads the 128 bytes. A failure is made up for by the next try.
    unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, signal, &info) };
}

/// Sends this thread a signal that stops the process, and returns once it has been continued.
pub fn raise(signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(signal) };
}

/// The process's group and session. Either is 0 if its leader is in an outer namespace.
pub fn group_and_session() -> [u64; 2] {
    // SAFETY: they take no pointer, and cannot fail for the caller itself.
    unsafe { [libc::getpgid(0), libc::getsid(0)].map(|id| id as u64) }
}

/// The room left on this thread's stack. `None` on a coroutine's stack, whose size is unknown.
pub fn stack_left() -> Option<usize> {
    let (stack, here) = (own_stack(), stack_pointer());
    stack.contains(&here).then(|| here - stack.start)
}

/// No coroutine's is larger than a thread's usually is.
const LARGEST_STACK: usize = 8 << 20;

/// A place on a stack, which may be a coroutine's.
#[derive(Clone, Copy, Debug)]
pub struct StackPosition(usize);

impl StackPosition {
    /// The caller's.
    #[inline(always)]
    pub fn here() -> Self {
        Self(stack_pointer())
    }

    /// Whether the caller runs within this frame, and not in another coroutine while that waits.
    #[inline(never)]
    pub fn encloses_caller(self) -> bool {
        let (stack, here) = (own_stack(), stack_pointer());
        match (stack.contains(&self.0), stack.contains(&here)) {
            (true, true) => here < self.0,
            (is_on_own_stack, true) | (is_on_own_stack @ true, false) => is_on_own_stack,
            (false, false) => {
                self.0.wrapping_sub(here) < LARGEST_STACK
                    && (stack.is_empty() || self.is_reached_by_unwinding())
            }
        }
    }

    /// Nothing else tells where a coroutine's stack ends.
    fn is_reached_by_unwinding(self) -> bool {
        type Visitor = unsafe extern "C" fn(*mut c_void, *mut [usize; 2]) -> c_int;
        unsafe extern "C" {
            fn _Unwind_Backtrace(visit: Visitor, argument: *mut [usize; 2]) -> c_int;
            fn _Unwind_GetCFA(context: *mut c_void) -> usize;
        }
        unsafe extern "C" fn visit(
            context: *mut c_void,
            sought_and_reached: *mut [usize; 2],
        ) -> c_int {
            // SAFETY: the unwinder passes its context, and the pointer that it was given.
            let ([sought, reached], top) =
                unsafe { (&mut *sought_and_reached, _Unwind_GetCFA(context)) };
            *reached = top;
            // Anything but zero ends the walk.
            (top >= *sought).into()
        }
        let mut sought_and_reached = [self.0, 0];
        // SAFETY: the pointer is to a local, and the walk only reads this thread's live frames.
        unsafe { _Unwind_Backtrace(visit, &mut sought_and_reached) };
        sought_and_reached[1] >= self.0
    }
}

fn own_stack() -> Range<usize> {
    let (start, end) = STACK.get().unwrap_or_else(|| {
        let Range { start, end } = stack_bounds();
        STACK.set(Some((start, end)));
        (start, end)
    });
    start..end
}

#[inline(always)]
fn stack_pointer() -> usize {
    let here: usize;
    // SAFETY: it only reads a register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, rsp", out(reg) here, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mov {}, sp", out(reg) here, options(nomem, nostack, preserves_flags));
    };
    here
}

fn stack_bounds() -> Range<usize> {
    let (mut start, mut size) = (ptr::null_mut(), 0);
    // SAFETY: the attributes are used only if they were filled in, and are then destroyed.
    unsafe {
        let mut attributes = mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    start.addr()..start.addr() + size
}
