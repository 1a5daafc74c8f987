//! Calls from one sandboxed function to another's domain. The host makes them on the guest's
//! behalf, and passes the bytes along unread.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::PoisonError;
use std::thread::{self, ThreadId};
use std::time::Duration;

use cofferdam_os::fork::{self, Mutex};
use cofferdam_runtime::monitor::Enclosure;
use cofferdam_runtime::monitor::host_call::REFUSED;
use rustc_hash::FxBuildHasher;

use super::declaration::Declaration;
use super::group::{Group, is_called};
use super::instance::{Contents, Reply, bad_reply};
use super::request::Request;
use super::service;
use super::template::Settings;
use super::wire::{Decoder, Encoder};
use crate::sys::guest;
use crate::{Domain, Error, ErrorKind, Ptr, Result};

const MAX_DEPTH: usize = 32;

/// How often a nested call that waits for an instance looks at its deadline.
const POLL: Duration = Duration::from_millis(2);

/// The last byte of an outcome. Before it comes the reply or the error.
const RETURNED: u8 = 0;
const FAILED: u8 = 1;

thread_local! {
    /// The groups in whose instances this thread has calls waiting in a host call.
    static HELD: RefCell<Vec<&'static Group>> = const { RefCell::new(Vec::new()) };
}

/// The threads that hold instances, and wait for another.
static WAITERS: Mutex<Vec<Waiter>> = Mutex::new(Vec::new());

/// The guest's half.
#[cold]
pub(super) fn call(function: &'static Declaration, request: Request<'_>) -> Result<Reply> {
    /// The host keeps one outcome at a time, and the guest may have threads.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let arguments = request.into_bytes("from another sandboxed function")?;
    let number = Declaration::all().position(|other| std::ptr::eq(other, function));
    let identity = [number.unwrap_or(usize::MAX) as u64, FxBuildHasher.hash_one(function.path)];

    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let length = guest::tell(service::CALL, &arguments, identity);
    if length == REFUSED {
        let message = "this domain cannot call sandboxed functions: call it from the host, or from \
                       another sandboxed function, and not from a constructor";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mut bytes = vec![0; length as usize];
    guest::ask(service::FETCH, &mut bytes);
    if bytes.pop() == Some(RETURNED) {
        return Ok(Reply(Some(Contents {
            bytes,
            parcels: vec![],
            limit: usize::MAX,
            sender: None,
        })));
    }
    Err(Decoder::only(&bytes, usize::MAX).unwrap_or_else(bad_reply))
}

/// The host's half. A failure is the caller's to handle, so it too is part of the outcome.
pub(super) fn serve(
    caller: &mut Domain,
    (group, settings): (&'static Group, &Settings),
    (address, length): (u64, usize),
    [number, hash]: [u64; 2],
) -> Vec<u8> {
    let call = || {
        let function = Declaration::all().nth(number as usize);
        let function =
            function.filter(|it| FxBuildHasher.hash_one(it.path) == hash).ok_or_else(|| {
                let message = "it is in another executable or shared object: call it from the host";
                Error::new(ErrorKind::Unsupported, message)
            })?;
        if HELD.with_borrow(Vec::len) >= MAX_DEPTH {
            let message =
                format!("domains can be nested {MAX_DEPTH} deep: have the functions share one");
            return Err(Error::new(ErrorKind::StackOverflow, message));
        }
        if length > settings.max_reply {
            let message = "the arguments are over the caller's `max_reply`: raise it";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let is_listed = check_permission((group, settings), function)?;
        let request = Request::of_bytes(caller.copy_out(Ptr::at(address), length)?);
        let mut lease = function.group().lease()?;
        let instance = lease.instance();
        let memory = cofferdam_runtime::policy::Settings::of(&instance.settings.policy).memory;
        if !is_listed {
            instance.domain.set_memory_limit(memory.min(caller.memory_limit()));
        }
        let reply = instance.call(function, &request, 0);
        instance.domain.set_memory_limit(memory);
        reply
    };
    let (mut outcome, ending) = match within(group, call) {
        Ok(Reply(contents)) => (contents.map(|it| it.bytes).unwrap_or_default(), RETURNED),
        Err(error) => {
            let mut encoder = Encoder::default();
            encoder.value(&error).expect("an error can always be written");
            (encoder.bytes, FAILED)
        }
    };
    outcome.push(ending);
    outcome
}

/// A hijacked guest can ask for any function with any arguments. So unless the source lists the
/// callee, it must have nothing that the caller lacks. Returns whether it is listed.
fn check_permission(
    (caller, settings): (&Group, &Settings),
    function: &'static Declaration,
) -> Result<bool> {
    let callee = function.group();
    let calls =
        |group: &Group| group.members.iter().flat_map(|it| it.options.calls).collect::<Vec<_>>();
    let listed = calls(caller);
    if listed.iter().any(|name| is_called(&callee.name, name) || is_called(function.path, name)) {
        return Ok(true);
    }
    let why = if callee.is_persistent {
        "keeps state".into()
    } else if let Err(lack) = callee.settings()?.policy.check_within(&settings.policy) {
        format!("has grants that the caller lacks ({lack})")
    } else if !calls(callee).iter().all(|name| listed.contains(name)) {
        "may call functions that the caller may not".into()
    } else {
        return Ok(false);
    };
    let (caller, name) = (&caller.name, function.name());
    let message =
        format!("it {why}, so {caller} must be allowed to call it: add `calls = \"{name}\"` there");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

/// Runs host code that may make sandboxed calls, while an instance of `group` waits for it.
pub(super) fn within<T>(group: &'static Group, body: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            HELD.with_borrow_mut(Vec::pop);
        }
    }
    let _leave = HELD.try_with(|held| held.borrow_mut().push(group)).ok().map(|()| Leave);
    body()
}

struct Waiter {
    thread: ThreadId,
    fork_generation: u32,
    holds: Vec<&'static Group>,
    wants: &'static Group,
}

/// A nested call's wait for an instance. Unlike any other, it can be part of a deadlock, and is
/// subject to a deadline.
pub(super) struct Wait(Option<Waiter>);

impl Wait {
    /// `None` if this is not a nested call.
    pub fn for_group(wants: &'static Group) -> Option<Self> {
        let holds = HELD.try_with(|held| held.borrow().clone()).ok().filter(|it| !it.is_empty())?;
        let (thread, fork_generation) = (thread::current().id(), fork::generation());
        Some(Self(Some(Waiter { thread, fork_generation, holds, wants })))
    }

    pub fn a_little(&mut self) -> Result<()> {
        let (me, mut waiters) = (thread::current().id(), WAITERS.lock());
        waiters.retain(|waiter| waiter.fork_generation == fork::generation());
        waiters.extend(self.0.take());
        if is_stuck(&waiters, me) {
            // Leaving under the same lock spares the others in the cycle.
            waiters.retain(|waiter| waiter.thread != me);
            let message = "every instance of its domain is in a call that waits for this one: have \
                           the functions share a domain, or call in one direction only";
            return Err(Error::new(ErrorKind::Deadlock, message));
        }
        drop(waiters);
        thread::park_timeout(POLL);
        Enclosure::ending().map_or(Ok(()), |kind| {
            Err(Error::new(kind, format!("{kind} while it waited for its domain")))
        })
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if self.0.is_none() {
            let me = thread::current().id();
            WAITERS.lock().retain(|waiter| waiter.thread != me);
        }
    }
}

/// Sets aside each waiter that some instance may yet be freed for, and sees who is left.
fn is_stuck(waiters: &[Waiter], me: ThreadId) -> bool {
    let mut stuck: Vec<_> = waiters.iter().collect();
    loop {
        let held = |group| {
            stuck.iter().flat_map(|it| &it.holds).filter(|it| std::ptr::eq(**it, group)).count()
        };
        match stuck.iter().position(|waiter| held(waiter.wants) < waiter.wants.capacity()) {
            Some(index) => drop(stuck.swap_remove(index)),
            None => return stuck.iter().any(|waiter| waiter.thread == me),
        }
    }
}
