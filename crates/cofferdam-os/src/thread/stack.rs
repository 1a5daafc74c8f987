//! The bounds of this thread's stack, and positions on it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{mem, ptr};

thread_local! {
    static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// The bytes left on this thread's stack. `None` on a coroutine's stack, whose size is unknown.
pub fn stack_left() -> Option<usize> {
    let (stack, here) = (own_stack(), stack_pointer());
    stack.contains(&here).then(|| here - stack.start)
}

/// The assumed limit on a coroutine's stack: the usual size of a thread's.
const LARGEST_STACK: usize = 8 << 20;

/// A position on a thread's or a coroutine's stack.
#[derive(Clone, Copy, Debug)]
pub struct StackPosition(usize);

impl StackPosition {
    /// The caller's stack pointer.
    #[inline(always)]
    pub fn here() -> Self {
        Self(stack_pointer())
    }

    /// True if the caller runs inside the frame at this position, and not on another coroutine
    /// while that frame is suspended.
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

    /// Unwinds towards this position, since nothing else tells where a coroutine's stack ends.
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
    // SAFETY: the instruction only reads a register.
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
