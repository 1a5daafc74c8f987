//! The guest's half of a call.

use std::any::Any;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use cofferdam_os::fork::OnceLock;
use cofferdam_runtime::monitor::host_call::PANIC;

use super::declaration::Declaration;
use super::request::Arguments;
use super::sys::{self, Inbox};
use super::wire::{Encoder, Spare};
use super::{records, service};
use crate::domain::panic_message;
use crate::sys::guest;

/// Flags in the word that comes with each call. Its low half holds the host's log levels.
pub(super) mod order {
    /// Prepare the domain, instead of running the function.
    pub const START: u64 = 1 << 32;
    /// The caller is the host itself, and not another guest.
    pub const FROM_HOST: u64 = 1 << 33;
}

const HEAP_AHEAD: usize = 1 << 20;
const REPLY_AHEAD: usize = 4 << 10;

/// A function of the group whose domain this is.
static LEADER: OnceLock<&'static Declaration> = OnceLock::new();

/// Where the reply is in the guest's memory.
#[repr(C)]
pub struct Outbox {
    pub(super) address: u64,
    pub(super) length: u64,
}

pub(super) fn leader() -> Option<&'static Declaration> {
    LEADER.get().copied()
}

/// Has `body` turn the arguments into a reply. A panic ends the call.
#[inline(always)]
pub fn serve(
    function: &'static Declaration,
    mut inbox: Inbox,
    orders: u64,
    body: impl FnOnce(&mut Arguments<'_>, &mut Encoder),
) -> Outbox {
    records::send_only(orders as u32);
    let is_from_host = orders & order::FROM_HOST != 0;
    let mut reply = Encoder { bytes: Vec::new(), sends_parcels: is_from_host };
    let run = AssertUnwindSafe(|| match orders & order::START {
        0 => body(&mut Arguments { rest: inbox.bytes(), is_from_host }, &mut reply),
        _ => start(function),
    });
    if let Err(payload) = panic::catch_unwind(run) {
        end_in_panic(&*payload);
    }
    // A rollback would lose an unfinished line. A failure is ignored, as it is at a native exit.
    let _ = std::io::Write::flush(&mut std::io::stdout());
    let (address, length) = (reply.bytes.as_ptr().expose_provenance(), reply.bytes.len());
    if length > 0 {
        Spare::Outgoing.keep(reply.bytes);
    }
    Outbox { address: address as u64, length: length as u64 }
}

#[cold]
fn start(leader: &'static Declaration) {
    LEADER.get_or_init(|| leader);
    panic::set_hook(Box::new(announce));
    Spare::Outgoing.keep(Vec::with_capacity(REPLY_AHEAD));
    if let Some(init) = leader.options.init {
        init();
    }
    sys::keep_heap(HEAP_AHEAD);
}

/// The guest's panic hook. It only informs the host, since the body may yet catch the panic.
fn announce(panic: &PanicHookInfo<'_>) {
    const AFTERMATH: [&str; 2] =
        ["panic in a function that cannot unwind", "panic in a destructor during cleanup"];
    let message = panic_message(panic.payload());
    if !AFTERMATH.contains(&message) {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        let location = [location.as_ptr().expose_provenance() as u64, location.len() as u64];
        guest::tell(service::PANICKING, message.as_bytes(), location);
    }
}

#[cold]
fn end_in_panic(payload: &(dyn Any + Send)) -> ! {
    guest::tell(PANIC, panic_message(payload).as_bytes(), [0; 2]);
    std::process::abort()
}

/// What an `init` function may return.
#[diagnostic::on_unimplemented(
    message = "an `init` function cannot return `{Self}`",
    note = "keep what it makes in a static, and return `()` or `Result<(), E>`"
)]
pub trait Initialised {
    fn check(self);
}

impl Initialised for () {
    fn check(self) {}
}

impl<E: Display> Initialised for Result<(), E> {
    fn check(self) {
        self.unwrap_or_else(|error| crate::guest::fail(error));
    }
}

pub fn initialise<T: Initialised>(init: impl FnOnce() -> T) {
    init().check();
}

/// Runs the body of an `async` function to its end.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), std::pin::pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
