//! Threads that Python ends as it shuts down.
//!
//! Before 3.14, a thread that asks for the GIL then gets `pthread_exit`. That unwinds its stack, and
//! aborts the process at the first Rust frame. So such a thread waits for the end, as in 3.14.

use std::ffi::{c_int, c_void};
use std::ptr;

/// glibc's `struct _pthread_cleanup_buffer`.
#[repr(C)]
struct Cleanup {
    routine: *mut c_void,
    argument: *mut c_void,
    cancel_type: c_int,
    previous: *mut Cleanup,
}

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut Cleanup,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Cleanup, execute: c_int);
}

/// A handler that is not on the stack, which glibc therefore runs before it unwinds any frame.
struct Handler(*mut Cleanup);

thread_local! {
    static HANDLER: Option<Handler> = Handler::push();
}

/// Installs this thread's handler. Call it before Python code can run with a frame of ours beneath
/// it.
#[inline]
pub fn guard_thread() {
    let _ = HANDLER.try_with(|_| ());
}

extern "C" fn wait_if_shutting_down(_: *mut c_void) {
    // SAFETY: neither needs the GIL, or has any other precondition.
    unsafe {
        while pyo3::ffi::Py_IsInitialized() == 0 {
            libc::pause();
        }
    }
}

impl Handler {
    fn push() -> Option<Self> {
        // SAFETY: zeros are a valid buffer, and it stays allocated until `drop` has popped it.
        unsafe {
            let handler = Self(Box::into_raw(Box::new(std::mem::zeroed())));
            _pthread_cleanup_push(handler.0, wait_if_shutting_down, ptr::null_mut());
            // A handler that is pushed inside another would outlive that one, so it is popped at
            // once.
            (*handler.0).previous.is_null().then_some(handler)
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: the buffer is the box that `push` made, and glibc forgets it here.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}
