//! A child process that holds nothing but a guest, and the few lines of assembly that drive it.
//!
//! ```text
//!                         1 MiB          16 TiB
//!   | .. | stub | trampolines | guest memory | .. | steps | .. | mailbox | signal stack |
//! ```
//!
//! The stub has no judgement of its own, and no secret: the guest can read it, jump into it and
//! write the mailbox. What confines the child is its seccomp [`filter`].
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
pub(crate) mod cpu;
mod filter;
mod handle;
mod listener;
pub(crate) mod mailbox;
mod set_up;
mod spawn;
mod step;
mod window;

pub(crate) use self::handle::Process;
pub(crate) use self::listener::{Listener, Request};
pub(crate) use self::set_up::{Launch, leftovers};
pub(crate) use self::step::Step;
pub(crate) use self::window::{Windows, check_mappable};
use crate::engine::layout::{TRAMPOLINE_STRIDE, TRAMPOLINES};

/// A multiple of the page size on every CPU.
const LARGEST_PAGE: u64 = 1 << 16;

const STEPS_ADDRESS: u64 = crate::engine::layout::MOST_ADDRESSES + (4 << 30);
const MAILBOX_ADDRESS: u64 = STEPS_ADDRESS + (4 << 30);

/// Stops a running guest. It is the one signal that a host which has since dropped root may still
/// send, and it also undoes a `SIGSTOP` from outside.
const INTERRUPT: i32 = libc::SIGCONT;

/// The stub's code, as it lies in the child. It ends with the trampolines.
struct Stub {
    bytes: &'static [u8],
    entry: u64,
    handler: u64,
    /// Returns from a signal's handler.
    restorer: u64,
    /// Just after the system call that takes a [`Step`].
    after_step: u64,
    /// Just after the system call in which it parks, if this CPU's stub can park and reset itself.
    after_park: Option<u64>,
}

/// True if a child can be parked and reset. No signal may end its wait, which takes Linux 5.19.
pub(crate) fn can_reset() -> bool {
    cpu::stub().after_park.is_some() && filter::holds_through_signals()
}

impl Stub {
    fn start(&self) -> u64 {
        TRAMPOLINES.end - self.bytes.len() as u64
    }
}

/// Why a signal's handler ran, by the child's own account.
pub(crate) enum Signal {
    Syscall,
    /// A system call in the convention of another CPU.
    ForeignSyscall,
    /// An interrupt, or a signal that some other process sent.
    Sent,
    Fault {
        signal: i32,
        code: i32,
        access: Option<(Access, u64)>,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
    Execute,
}

impl Signal {
    /// Reads the head of a `siginfo_t`. Only the CPU's own frame tells what `access` failed.
    fn new(info: [u64; 4], access: Option<Access>) -> Self {
        let (signal, code, address) = (info[0] as i32, info[1] as i32, info[2]);
        match signal {
            _ if signal == INTERRUPT || code <= 0 => Self::Sent,
            libc::SIGSYS if (info[3] >> 32) as u32 == cpu::AUDIT_ARCH => Self::Syscall,
            libc::SIGSYS => Self::ForeignSyscall,
            libc::SIGILL | libc::SIGTRAP | libc::SIGFPE => {
                Self::Fault { signal, code, access: None }
            }
            _ => Self::Fault {
                signal: if signal == libc::SIGBUS { signal } else { libc::SIGSEGV },
                code,
                access: access.map(|access| (access, address)),
            },
        }
    }
}
