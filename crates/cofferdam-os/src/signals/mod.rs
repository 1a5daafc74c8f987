//! The signal handler. It claims what a guest caused, and passes everything else on.

pub mod check;
pub mod timer;

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering};
use std::{io, mem, ptr};

use libc::{mcontext_t, sigaction, siginfo_t, ucontext_t};

use crate::hooks::Hooks;
use crate::{fork, pkey};

/// Deals with a fault or an interrupt if an engine's guest caused it, and says whether it did.
///
/// # Safety
/// The state is that of this thread where the signal stopped it.
pub type Claim = unsafe fn(c_int, &siginfo_t, &mut mcontext_t) -> bool;

pub static CLAIMS: Hooks<Claim> = Hooks::new();

/// Each returns true if a fault at this address must end the process, once it has said why.
pub static FATAL_ADDRESSES: Hooks<fn(usize) -> bool> = Hooks::new();

/// An engine under which every signal handler must be entered through a stub.
pub struct Wrapper {
    /// Puts the stub in front of an action's handler. It is async-signal-safe.
    pub wrap: fn(&mut sigaction),
    /// The handler that an address stands for.
    pub unwrap: fn(usize) -> usize,
    /// Wraps every handler that is installed.
    pub wrap_installed: fn() -> io::Result<()>,
}

pub static WRAPPERS: Hooks<Wrapper> = Hooks::new();

/// Stops a running guest. It is ignored by default, so a stray one does no harm.
pub const INTERRUPT: c_int = libc::SIGURG;

/// The value that tells our interrupts from the host's own.
pub const INTERRUPT_TAG: usize = 0xc0ff_e2da;

pub const HANDLED: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, INTERRUPT];

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Our handler has an entry for each time that it is put in front. So a host that has saved one, to
/// chain to or to put back, reaches the handlers that were behind it then.
const ENTRIES: [Handler; 8] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
];

/// A handler that ours was put in front of. Never freed.
struct Displaced {
    action: sigaction,
    /// A one-shot handler has had its shot.
    spent: AtomicBool,
    /// The thread that it is handling a fault on, or zero.
    busy_on: AtomicI32,
}

/// For each signal, what is behind each entry.
static DISPLACED: [[AtomicPtr<Displaced>; ENTRIES.len()]; HANDLED.len()] =
    [const { [const { AtomicPtr::new(ptr::null_mut()) }; ENTRIES.len()] }; HANDLED.len()];

/// Held while actions are changed.
static STATE: fork::Mutex<State> =
    fork::Mutex::new(State { next_entry: [0; HANDLED.len()], interrupters: 0 });

struct State {
    next_entry: [usize; HANDLED.len()],
    interrupters: usize,
}

static INSTALLED: AtomicBool = AtomicBool::new(false);
static PREFERS_ALTERNATE_STACK: AtomicBool = AtomicBool::new(false);

/// The signals that are ours all the time, and the place of [`INTERRUPT`] after them.
const FAULTS: Range<usize> = 0..HANDLED.len() - 1;
const INTERRUPTS: usize = FAULTS.end;

pub fn install() -> io::Result<()> {
    if !is_installed() {
        put_in_front()?;
        INSTALLED.store(true, Ordering::Release);
    }
    Ok(())
}

pub fn is_installed() -> bool {
    INSTALLED.load(Ordering::Acquire)
}

pub fn put_in_front() -> io::Result<()> {
    let mut state = STATE.lock();
    FAULTS.into_iter().try_for_each(|index| state.put_in_front(index))?;
    wrap_installed()
}

pub fn wrap_installed() -> io::Result<()> {
    WRAPPERS.iter().try_for_each(|wrapper| (wrapper.wrap_installed)())
}

fn wrap(action: &mut sigaction) {
    WRAPPERS.iter().for_each(|wrapper| (wrapper.wrap)(action));
}

pub fn is_in_front() -> bool {
    let is_ours = |&signal| set_action(signal, None).is_ok_and(|it| entry_of(&it).is_some());
    HANDLED[FAULTS].iter().all(is_ours)
}

/// Our handler has [`INTERRUPT`] only while one of these lives. Any handler would have the host's
/// own, which is otherwise ignored, end its system calls with `EINTR`.
#[derive(Debug)]
pub struct Interrupter(());

impl Interrupter {
    pub fn new() -> io::Result<Self> {
        let mut state = STATE.lock();
        state.put_in_front(INTERRUPTS)?;
        state.interrupters += 1;
        Ok(Self(()))
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        state.interrupters -= 1;
        if state.interrupters == 0 {
            let _ours_passes_it_on = state.withdraw(INTERRUPTS);
        }
    }
}

impl State {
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
            // Another thread of the host's may have changed it meanwhile.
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

/// Linux uses only this much of a set.
fn first_word(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is an array of words.
    unsafe { *ptr::from_ref(set).cast() }
}

fn displaced(index: usize, entry: usize) -> Option<&'static Displaced> {
    // SAFETY: they are never freed.
    unsafe { DISPLACED[index][entry].load(Ordering::Acquire).as_ref() }
}

/// From now on, our handler runs on a thread's alternate stack if it has one.
pub fn prefer_alternate_stack() -> io::Result<()> {
    let _guard = STATE.lock();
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

fn our_action(displaced: &sigaction, entry: usize) -> sigaction {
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

fn set_action(signal: c_int, new: Option<&sigaction>) -> io::Result<sigaction> {
    // SAFETY: zeros are a valid `sigaction`; we set only our own handler, or the host's again.
    unsafe {
        let mut old = mem::zeroed();
        match sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) {
            0 => Ok(old),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

unsafe extern "C" fn enter<const ENTRY: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    frame: *mut c_void,
) {
    // SAFETY: it is called as a handler.
    unsafe { handle(signal, info, frame, ENTRY) }
}

unsafe fn handle(signal: c_int, info: *mut siginfo_t, frame: *mut c_void, entry: usize) {
    // SAFETY: the kernel, or a handler that chains to ours, passes a signal's details and frame.
    unsafe {
        let frame = frame.cast::<ucontext_t>();
        if signal == INTERRUPT {
            // One of ours loses its tag if it cannot be queued, or merges with one of the host's.
            // So each stops the guest, which does no harm.
            if !is_tagged(&*info) {
                pass_on(signal, info, frame, entry);
            }
            claim(signal, &*info, &mut (*frame).uc_mcontext);
        } else if signal == libc::SIGSEGV && pkey::let_read(info, frame) {
            // The read is tried again.
        } else if (*info).si_code <= 0 {
            pass_on(signal, info, frame, entry);
        } else if !claim(signal, &*info, &mut (*frame).uc_mcontext) {
            let address = (*info).si_addr().addr();
            match signal == libc::SIGSEGV && FATAL_ADDRESSES.iter().any(|it| it(address)) {
                // No other handler may let the process go on, nor may a scope that opens meanwhile.
                true => die(signal, true),
                false => pass_on(signal, info, frame, entry),
            }
        }
    }
}

/// # Safety
/// As for [`Claim`].
unsafe fn claim(signal: c_int, info: &siginfo_t, state: &mut mcontext_t) -> bool {
    // SAFETY: passed on to the caller.
    CLAIMS.iter().any(|claim| unsafe { claim(signal, info, state) })
}

pub fn is_tagged(info: &siginfo_t) -> bool {
    // SAFETY: it is a plain word, whichever variant the kernel filled in.
    matches!(info.si_code, libc::SI_QUEUE | libc::SI_TIMER)
        && unsafe { info.si_value() }.sival_ptr.addr() == INTERRUPT_TAG
}

/// Does what would have happened without our handler.
///
/// # Safety
/// The arguments are those of a signal handler.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, frame: *mut ucontext_t, entry: usize) {
    let Some(index) = HANDLED.iter().position(|&handled| handled == signal) else { return };
    // SAFETY: the handlers are called as their flags say.
    unsafe {
        // A handler that we displaced may chain back to us. The frame's `uc_link`, which the
        // kernel clears and ignores, remembers how far down the chain this signal has come.
        let tried = (*frame).uc_link;
        let mut next = match tried.addr().checked_sub(1) {
            None => Some(entry),
            Some(tried) => tried.checked_sub(1).map(|older| older.min(entry)),
        };
        // One that came after ours may instead put ours back, and raise the signal again.
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        while let Some(entry @ 1..) = next
            && (*info).si_code == libc::SI_TKILL
            && displaced(index, entry)
                .is_some_and(|it| it.busy_on.load(Ordering::Relaxed) == thread)
        {
            next = Some(entry - 1);
        }
        let node = next.and_then(|entry| displaced(index, entry)).filter(|node| {
            !node.spent.fetch_or(node.action.sa_flags & libc::SA_RESETHAND != 0, Ordering::Relaxed)
        });
        let was_sent = (*info).si_code <= 0;
        match node.map(|node| (node, node.action.sa_sigaction)) {
            None | Some((_, libc::SIG_DFL | libc::SIG_IGN)) if signal == INTERRUPT => {}
            Some((_, libc::SIG_IGN)) if was_sent => {}
            None | Some((_, libc::SIG_DFL | libc::SIG_IGN)) => die(signal, was_sent),
            Some((node, handler)) => {
                let mask = set_mask(mask_for(&node.action, signal, frame));
                (*frame).uc_link = ptr::without_provenance_mut(next.map_or(0, |entry| entry + 1));
                // One without `SA_SIGINFO` ignores the other two arguments.
                let handler: unsafe extern "C" fn(c_int, *mut siginfo_t, *mut ucontext_t) =
                    mem::transmute(handler);
                node.busy_on.store(if was_sent { 0 } else { thread }, Ordering::Relaxed);
                handler(signal, info, frame);
                node.busy_on.store(0, Ordering::Relaxed);
                (*frame).uc_link = tried;
                if was_sent {
                    stay_in_front(signal, node, entry);
                }
                set_mask(mask);
            }
        }
    }
}

// What needs room is kept out of `pass_on`, which may be several deep on a small signal stack.

#[inline(never)]
fn die(signal: c_int, was_sent: bool) {
    // SAFETY: the default action is always valid.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        // A fault comes again by itself, with its details intact for the core dump.
        if was_sent || signal == libc::SIGTRAP {
            libc::raise(signal);
        }
    }
}

/// A handler that resets the action expects a fault to come again, and a sent signal will not.
#[inline(never)]
fn stay_in_front(signal: c_int, handler: &Displaced, entry: usize) {
    if set_action(signal, None).is_ok_and(|now| now.sa_sigaction == libc::SIG_DFL) {
        handler.spent.store(true, Ordering::Relaxed);
        let _ = set_action(signal, Some(&our_action(&handler.action, entry)));
    }
}

/// The mask that the kernel would have given a handler.
///
/// # Safety
/// `frame` is a signal's.
unsafe fn mask_for(action: &sigaction, signal: c_int, frame: *const ucontext_t) -> u64 {
    let own = u64::from(action.sa_flags & libc::SA_NODEFER == 0) << (signal - 1);
    // SAFETY: the frame's set is at least a word long.
    own | first_word(&action.sa_mask) | unsafe { *(&raw const (*frame).uc_sigmask).cast::<u64>() }
}

/// Returns the mask before.
pub fn set_mask(new: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets are locals, of the size that is given.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &new, &mut old, 8usize) };
    old
}
