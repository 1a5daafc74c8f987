//! Objects: values that each live in a domain of their own, behind a handle in the host.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use cofferdam_os::fork;

use super::declaration::Declaration;
use super::inside::order;
use super::instance::{Instance, Reply};
use super::request::Request;
use super::stream::Stream;
use crate::guest::is_guest;
use crate::{Error, ErrorKind, Result};

/// How long the destructor of an object with no timeout may take.
const TIME_TO_DROP: Duration = Duration::from_secs(5);

thread_local! {
    /// In a guest, the object. Every call enters on the same thread, so it need not be `Send`.
    static OBJECT: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// The host's half of an object.
pub struct Handle {
    /// The declaration of the `impl` block, whose entry drops the object.
    block: &'static Declaration,
    has_destructor: bool,
    state: Mutex<State>,
    /// While `state` is locked, the [`this_thread`] of its holder.
    holder: AtomicU64,
}

enum State {
    /// No constructor has been called yet.
    New,
    Live(Box<Instance>),
    /// This method has failed in this way, and the domain has gone.
    Lost(&'static str, ErrorKind),
}

impl Handle {
    pub fn new<T>(block: &'static Declaration) -> Self {
        let has_destructor = std::mem::needs_drop::<T>();
        Self { block, has_destructor, state: Mutex::new(State::New), holder: 0.into() }
    }

    /// Calls a constructor or a method.
    pub fn call(
        &self,
        function: &'static Declaration,
        mut request: Request<'_>,
        streams: &mut [Stream<'_>],
    ) -> Result<Reply> {
        if is_guest() {
            let message = "a guest cannot make a sandboxed object: make it in the host";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        request.check()?;
        let mut state = self.lock()?;
        self.holder.store(this_thread(), Relaxed);
        let reply = state.call(function, &request, streams);
        self.holder.store(0, Relaxed);
        request.recycle();
        reply
    }

    /// Waits for the call in progress, unless that could never end.
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => return Ok(state),
            Err(TryLockError::Poisoned(state)) => return Ok(state.into_inner()),
            Err(TryLockError::WouldBlock) => {}
        }
        match (self.holder.load(Relaxed), this_thread()) {
            (holder, me) if holder == me => {
                let message = "the object is in a call that waits for this one: use another object";
                Err(Error::new(ErrorKind::Deadlock, message))
            }
            (holder @ 1.., me) if holder >> 48 != me >> 48 => Err(lost("at a fork during a call")),
            _ => Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

impl State {
    fn call(
        &mut self,
        function: &'static Declaration,
        request: &Request<'_>,
        streams: &mut [Stream<'_>],
    ) -> Result<Reply> {
        match self {
            Self::New => *self = Self::Live(Box::new(function.group().own_instance()?)),
            Self::Live(instance) if instance.is_blamed() => {
                return Err(lost("when a method sent a bad reply"));
            }
            _ => {}
        }
        let instance = match self {
            Self::Live(instance) => instance,
            Self::Lost(name, kind) => {
                return Err(lost(format_args!("when {name} failed ({kind})")));
            }
            Self::New => unreachable!("it has just been given an instance"),
        };
        let epoch = instance.domain.epoch();
        let reply = instance.call_with_streams(function, request, streams);
        // An error from before the guest ran, such as a spent fault budget, costs no state.
        let is_intact = instance.domain.epoch() == epoch && instance.edition.is_some();
        if let Some(error) = reply.as_ref().err().filter(|_| !is_intact) {
            *self = Self::Lost(function.name(), error.kind());
        }
        reply
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Ok(State::Live(instance)) = self.state.get_mut()
            && self.has_destructor
            && !instance.is_blamed()
        {
            let timeout = instance.timeout_of(self.block).or(Some(TIME_TO_DROP));
            // A failure has no caller to go to. It is counted, and is a `tracing` event.
            let _ =
                instance.call_within(timeout, self.block, &Request::default(), order::FROM_HOST);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.state.try_lock().as_deref() {
            Ok(State::Live(instance)) if !instance.is_blamed() => "live",
            Err(TryLockError::WouldBlock) => "busy",
            _ => "lost",
        })
    }
}

#[cold]
fn lost(when: impl fmt::Display) -> Error {
    let message = format!("the object's state was lost {when}: make a new one");
    Error::new(ErrorKind::Unavailable, message)
}

/// Identifies the thread by an address of its own, with the process's fork generation above that.
fn this_thread() -> u64 {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr() as u64) | u64::from(fork::generation()) << 48
}

/// Keeps what a constructor has made.
pub fn keep_object<T: 'static>(object: T) {
    OBJECT.set(Some(Box::new(object)));
}

pub fn with_object<T: 'static, R>(method: impl FnOnce(&mut T) -> R) -> R {
    OBJECT.with_borrow_mut(|object| {
        method(object.as_mut().and_then(|it| it.downcast_mut()).expect("a handle has an object"))
    })
}

pub fn take_object<T: 'static>() -> T {
    *OBJECT.take().and_then(|it| it.downcast().ok()).expect("a handle has an object")
}

pub fn drop_object() {
    drop(OBJECT.take());
}

/// Keeps a method from running on a value that the host has made for itself.
#[inline]
#[track_caller]
pub fn require_domain(method: &str) {
    assert!(
        is_guest(),
        "{method} runs only in a domain: make the object with a constructor of its `#[sandbox]` block"
    );
}
