//! A lane's thread, whose stack is ours, so that we own the memory above its thread pointer.
//!
//! ```text
//!                              thread pointer
//!                                v
//!   | guard | stack, thread-locals | control block | guard | annex |
//! ```

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem, ptr};

use rustix::mm::ProtFlags;

use crate::fork::{self, Mutex};
use crate::pages::{Pages, Source, WRITABLE};

/// The host's thread-local variables come out of this too.
const STACK: Range<usize> = 64 << 10..2 << 20;

/// The most by which the thread pointer may lie below the stack's top.
const CONTROL_BLOCK: usize = 64 << 10;

/// The lanes' thread pointers, and then zeros.
static LANES: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; 1024];

/// The threads that are ending or have ended. Their memory is never freed, and goes to the next.
static ENDED: Mutex<Vec<Ended>> = Mutex::new(Vec::new());

struct Ended {
    thread: libc::pthread_t,
    fork_generation: u32,
    memory: usize,
}

/// Memory that code on a lane finds at a fixed distance from the thread pointer.
pub struct Annex {
    thread_pointer: usize,
    guard: Range<usize>,
    _on_its_thread: PhantomData<*const ()>,
}

impl Annex {
    pub const GUARD: usize = 256 << 10;

    /// The writable bytes, from the thread pointer. More of them lead down to the guard.
    pub const OFFSETS: Range<usize> = CONTROL_BLOCK + Self::GUARD..1 << 20;

    /// A multiple of 64.
    pub fn thread_pointer(&self) -> usize {
        self.thread_pointer
    }

    pub fn guard(&self) -> Range<usize> {
        self.guard.clone()
    }

    /// The thread pointer of the lane whose annex holds `address`. Async-signal-safe.
    pub fn owner_of(address: usize) -> Option<usize> {
        let mut lanes = LANES.iter().map(|lane| lane.load(SeqCst)).take_while(|&lane| lane != 0);
        lanes.find(|&lane| (CONTROL_BLOCK..Self::OFFSETS.end).contains(&address.wrapping_sub(lane)))
    }

    fn of_this_thread(top: usize) -> Option<Self> {
        // SAFETY: `pthread_self` has no preconditions. On x86-64 it gives the thread pointer.
        let thread_pointer = unsafe { libc::pthread_self() } as usize;
        let fits =
            top.wrapping_sub(thread_pointer) <= CONTROL_BLOCK && thread_pointer.is_multiple_of(64);
        let claim = |it: &AtomicUsize| {
            it.compare_exchange(0, thread_pointer, SeqCst, SeqCst)
                .err()
                .is_none_or(|it| it == thread_pointer)
        };
        let (guard, _on_its_thread) = (top..top + Self::GUARD, PhantomData);
        (fits && LANES.iter().any(claim)).then_some(Self { thread_pointer, guard, _on_its_thread })
    }
}

type Body = Box<dyn FnOnce(Option<Annex>) + Send>;

/// Starts a thread that takes none of the host's signals.
pub(super) fn spawn(body: Body) -> io::Result<()> {
    extern "C" fn start(orders: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` has given up this box. The name is a C string of under 16 bytes.
        let (thread, (body, memory)) = unsafe {
            libc::prctl(libc::PR_SET_NAME, c"cofferdam-lane".as_ptr());
            (libc::pthread_self(), *Box::from_raw(orders.cast::<(Body, usize)>()))
        };
        body(Annex::of_this_thread(memory + STACK.end));
        ENDED.lock().push(Ended { thread, fork_generation: fork::generation(), memory });
        ptr::null_mut()
    }

    let memory = find_memory()?;
    let stack = ptr::with_exposed_provenance_mut(memory + STACK.start);
    let orders = Box::into_raw(Box::new((body, memory)));
    // SAFETY: no thread has the stack. The attributes are initialised before use, and the orders are
    // freed by the thread, or here if there is none.
    unsafe {
        let (mut attributes, mut thread) = (mem::zeroed(), 0);
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstack(&mut attributes, stack, STACK.len());
        let create = || libc::pthread_create(&mut thread, &attributes, start, orders.cast());
        let errno = crate::thread::without_signals(create);
        libc::pthread_attr_destroy(&mut attributes);
        if errno != 0 {
            drop(Box::from_raw(orders));
            ENDED.lock().push(Ended { thread: 0, fork_generation: u32::MAX, memory });
            return Err(io::Error::from_raw_os_error(errno));
        }
    }
    Ok(())
}

/// The address of a stack and an annex that no thread has.
fn find_memory() -> io::Result<usize> {
    let ended = ENDED.lock().pop();
    if let Some(Ended { thread, fork_generation, memory }) = ended {
        if fork_generation == fork::generation() {
            // SAFETY: the thread is this process's, and only the taker of its entry joins it.
            unsafe { libc::pthread_join(thread, ptr::null_mut()) };
        }
        return Ok(memory);
    }
    let annex = STACK.end + Annex::GUARD..STACK.end + Annex::OFFSETS.end;
    let pages = Pages::new(annex.end, ProtFlags::empty(), Source::Zeros)?;
    // SAFETY: the pages are new.
    [STACK, annex].into_iter().try_for_each(|range| unsafe { pages.protect(range, WRITABLE) })?;
    Ok(mem::ManuallyDrop::new(pages).pointer(0..0).expose_provenance())
}
