//! Running guest code natively, behind protection keys.
//!
//! | Pages | Key | The host may | A guest may |
//! |---|---|---|---|
//! | the host's own | 0, or one that it allocated | as before | nothing, or read key 0 |
//! | a slot or Region that has a key | that key | nothing, outside a copy | what it is granted |
//! | one that has lost its key | the idle key | nothing, outside a copy | nothing |
//! | the trampolines, and a thread's terms | the gate key | read and write | read |
//! | a signal stack, before Linux 6.12 | the stack key | read and write | read and write |
#![allow(unsafe_code)]

mod arena;
mod claim;
mod gate;
mod guest_thread;
mod pages;
mod region;
mod signals;
mod slot;
mod thread;
mod trampolines;
mod wrap;

use std::io;

use cofferdam_os::cpu::{self, Features};
use cofferdam_os::fork::{Mutex, OnceLock};
use cofferdam_os::pkey::{self, Key, KeyRights};

pub(crate) use self::arena::Reservation;
pub(crate) use self::guest_thread::GuestThread;
pub(crate) use self::slot::{Entrance, Entry, Exposure, Left, Slot};

/// What has been found out and set aside, once for the process.
#[derive(Debug)]
pub(crate) struct Support {
    features: Features,
    gate_key: Key,
    idle_key: Key,
    /// Older kernels write a signal's frame with the rights of the code that it interrupts.
    stack_key: Option<Key>,
    /// Slots lie below this address, and system calls from there on are the host's.
    arena_end: usize,
    /// The bits of the gate key and the stack key.
    open_to_host: u32,
}

impl Support {
    /// This thread's rights, once they include the keys that the host has open. Those start closed
    /// in a thread that is older than they are, and in a signal handler.
    #[inline(always)]
    fn host_rights(&self) -> KeyRights {
        // SAFETY: we have keys, and this only adds rights.
        unsafe {
            let found = KeyRights::current();
            let rights = found.opening(self.open_to_host);
            if rights != found {
                rights.apply();
            }
            rights
        }
    }
}

static SUPPORT: OnceLock<Support> = OnceLock::new();

/// Readies the process, or says what it lacks.
pub(crate) fn support() -> Result<&'static Support, String> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    // `arena::end` takes the dynamic loader's lock, which must not come after one of ours.
    let arena_end = SUPPORT.get().map_or_else(arena::end, |support| Some(support.arena_end));
    let _guard = ONE_AT_A_TIME.lock();
    if let Some(support) = SUPPORT.get() {
        return Ok(support);
    }
    let features = check_cpu()?;
    let arena_end = arena_end.ok_or(
        "the host's code lies at low addresses, where system calls would be taken for a guest's: \
         link it as PIE (in Go, with -buildmode=pie)",
    )?;
    thread::check_dispatch()
        .map_err(|cause| format!("it needs Syscall User Dispatch, from Linux 5.11 ({cause})"))?;
    thread::make_table().map_err(|cause| format!("no room for its table of threads ({cause})"))?;

    let needs_stack_key = kernel_version() < (6, 12);
    let keys = pkey::set_aside(2 + usize::from(needs_stack_key))
        .ok_or("it needs six protection keys, and the host or its vaults have left it fewer")?;
    let stack_key = keys.get(2).copied();
    wrap::open_at_entry(stack_key);
    let (gate_key, idle_key) = (keys[0], keys[1]);
    let open_to_host = gate_key.bits() | stack_key.map_or(0, Key::bits);
    let support = Support { features, gate_key, idle_key, stack_key, arena_end, open_to_host };
    signals::add_hooks();
    Ok(SUPPORT.get_or_init(|| support))
}

/// Puts our entry in front of every signal handler that lacks it. Returns `true` if there was any.
pub(crate) fn wrap_new_handlers() -> io::Result<bool> {
    cofferdam_os::signals::install()?;
    wrap::wrap_handlers()
}

fn check_cpu() -> Result<Features, &'static str> {
    pkey::check()?;
    let features = cpu::features()?;
    features.writes_gs.then_some(features).ok_or("the kernel does not allow `wrfsbase`")
}

fn kernel_version() -> (u32, u32) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
