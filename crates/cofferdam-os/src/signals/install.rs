//! Putting our handler in front of the host's, and remembering the handlers that it displaces.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering};
use std::{io, mem, ptr};

use libc::sigaction;

use super::handler::ENTRIES;
use super::{HANDLED, WRAPPERS};
use crate::fork;

/// A handler that ours was put in front of. Never freed.
pub(super) struct Displaced {
    pub action: sigaction,
    /// The handler has `SA_RESETHAND`, and has run.
    pub spent: AtomicBool,
    /// The thread on which the handler is handling a fault, or zero.
    pub busy_on: AtomicI32,
}

/// For each signal, the handler behind each entry point.
static DISPLACED: [[AtomicPtr<Displaced>; ENTRIES.len()]; HANDLED.len()] =
    [const { [const { AtomicPtr::new(ptr::null_mut()) }; ENTRIES.len()] }; HANDLED.len()];

/// Held while actions are changed.
static INSTALLER: fork::Mutex<Installer> =
    fork::Mutex::new(Installer { next_entry: [0; HANDLED.len()], interrupters: 0 });

struct Installer {
    next_entry: [usize; HANDLED.len()],
    interrupters: usize,
}

static INSTALLED: AtomicBool = AtomicBool::new(false);
static PREFERS_ALTERNATE_STACK: AtomicBool = AtomicBool::new(false);

/// Indices into [`HANDLED`]: the faults, which we always handle, and [`INTERRUPT`].
const FAULTS: Range<usize> = 0..HANDLED.len() - 1;
const INTERRUPTS: usize = FAULTS.end;

/// Installs our handler for faults, once.
pub fn install() -> io::Result<()> {
    if !is_installed() {
        put_in_front()?;
        INSTALLED.store(true, Ordering::Release);
    }
    Ok(())
}

pub(super) fn is_installed() -> bool {
    INSTALLED.load(Ordering::Acquire)
}

/// Installs our handler for faults again, in front of any that the host has installed since.
pub fn put_in_front() -> io::Result<()> {
    let mut installer = INSTALLER.lock();
    FAULTS.into_iter().try_for_each(|index| installer.put_in_front(index))?;
    wrap_installed()
}

pub(super) fn wrap_installed() -> io::Result<()> {
    WRAPPERS.iter().try_for_each(|wrapper| (wrapper.wrap_installed)())
}

fn wrap(action: &mut sigaction) {
    WRAPPERS.iter().for_each(|wrapper| (wrapper.wrap)(action));
}

pub(super) fn is_in_front() -> bool {
    let is_ours = |&signal| set_action(signal, None).is_ok_and(|it| entry_of(&it).is_some());
    HANDLED[FAULTS].iter().all(is_ours)
}

/// Keeps our handler installed for [`INTERRUPT`](super::INTERRUPT). At other times it is withdrawn, because with any
/// handler the host's own `SIGURG`, otherwise ignored, would fail its system calls with `EINTR`.
#[derive(Debug)]
pub struct Interrupter(());

impl Interrupter {
    pub fn new() -> io::Result<Self> {
        let mut installer = INSTALLER.lock();
        installer.put_in_front(INTERRUPTS)?;
        installer.interrupters += 1;
        Ok(Self(()))
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        let mut installer = INSTALLER.lock();
        installer.interrupters -= 1;
        if installer.interrupters == 0 {
            let _ours_passes_it_on = installer.withdraw(INTERRUPTS);
        }
    }
}

impl Installer {
    fn put_in_front(&mut self, index: usize) -> io::Result<()> {
        let mut action = set_action(HANDLED[index], None)?;
        loop {
            if let Some(entry) = entry_of(&action) {
                self.next_entry[index] = entry + 1;
                return Ok(());
            }
            let entry = self.next_entry[index].min(ENTRIES.len() - 1);
            let is_known = displaced(index, entry).is_some_and(|known| {
                is_same(&known.action, &action) && !known.spent.load(Ordering::Relaxed)
            });
            if !is_known {
                let new = Box::new(Displaced { action, spent: false.into(), busy_on: 0.into() });
                DISPLACED[index][entry].store(Box::into_raw(new), Ordering::Release);
            }
            let ours = our_action(&action, entry);
            let replaced = set_action(HANDLED[index], Some(&ours))?;
            // Another host thread may have changed the action meanwhile.
            let is_settled = is_same(&replaced, &action) || entry_of(&replaced).is_some();
            action = if is_settled { ours } else { replaced };
        }
    }

    fn withdraw(&mut self, index: usize) -> io::Result<()> {
        let Some(entry) = entry_of(&set_action(HANDLED[index], None)?) else { return Ok(()) };
        let Some(Displaced { action, spent, .. }) = displaced(index, entry) else { return Ok(()) };
        let handler =
            if spent.load(Ordering::Relaxed) { libc::SIG_DFL } else { action.sa_sigaction };
        let mut hosts = sigaction { sa_sigaction: handler, ..*action };
        wrap(&mut hosts);
        let replaced = set_action(HANDLED[index], Some(&hosts))?;
        match entry_of(&replaced) {
            Some(_) => self.next_entry[index] = entry,
            None => _ = set_action(HANDLED[index], Some(&replaced))?,
        }
        Ok(())
    }
}

fn entry_of(action: &sigaction) -> Option<usize> {
    let handler = WRAPPERS.iter().fold(action.sa_sigaction, |it, wrapper| (wrapper.unwrap)(it));
    ENTRIES.iter().position(|&entry| entry as usize == handler)
}

fn is_same(a: &sigaction, b: &sigaction) -> bool {
    let parts = |it: &sigaction| (it.sa_sigaction, it.sa_flags, first_word(&it.sa_mask));
    parts(a) == parts(b)
}

/// Linux uses only the first word of a `sigset_t`.
pub(super) fn first_word(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is an array of words.
    unsafe { *ptr::from_ref(set).cast() }
}

pub(super) fn displaced(index: usize, entry: usize) -> Option<&'static Displaced> {
    // SAFETY: each pointer is null, or leads to a `Displaced` that is never freed.
    unsafe { DISPLACED[index][entry].load(Ordering::Acquire).as_ref() }
}

/// From now on, our handler runs on a thread's alternate stack if it has one.
pub fn prefer_alternate_stack() -> io::Result<()> {
    let _guard = INSTALLER.lock();
    if PREFERS_ALTERNATE_STACK.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    for signal in HANDLED {
        let action = set_action(signal, None)?;
        if let Some(entry) = entry_of(&action) {
            set_action(signal, Some(&our_action(&action, entry)))?;
        }
    }
    Ok(())
}

pub(super) fn our_action(displaced: &sigaction, entry: usize) -> sigaction {
    // SAFETY: zeros are a valid `sigaction`.
    let mut ours: sigaction = unsafe { mem::zeroed() };
    ours.sa_sigaction = ENTRIES[entry] as usize;
    // The displaced handler is to run on the stack that it would have had.
    ours.sa_flags = libc::SA_SIGINFO | displaced.sa_flags & libc::SA_ONSTACK;
    if PREFERS_ALTERNATE_STACK.load(Ordering::Relaxed) {
        ours.sa_flags |= libc::SA_ONSTACK;
    }
    // A handler of the host's that interrupted ours would run on a signal stack too small for it.
    // SAFETY: the set is a local.
    unsafe { libc::sigfillset(&mut ours.sa_mask) };
    wrap(&mut ours);
    ours
}

pub(super) fn set_action(signal: c_int, new: Option<&sigaction>) -> io::Result<sigaction> {
    // SAFETY: zeros are a valid `sigaction`; we set only our own handler, or the host's again.
    unsafe {
        let mut old = mem::zeroed();
        match sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) {
            0 => Ok(old),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
