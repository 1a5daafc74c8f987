//! The `ioctl` requests that a guest may make of a terminal. None of them can inject input.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::io::checked;

const TERMIOS: usize = 36;
const WINDOW_SIZE: usize = 8;
const INT: usize = 4;

/// What a request takes: a number, or a structure of this size that has no pointers.
#[derive(Clone, Copy)]
pub enum Passing {
    Number,
    In(usize),
    Out(usize),
}

#[derive(Clone, Copy)]
pub struct TerminalRequest {
    number: libc::Ioctl,
    /// Private, since it decides whether the kernel gets a number or a pointer.
    passing: Passing,
}

impl TerminalRequest {
    pub const MAX_SIZE: usize = 44;

    pub fn new(number: u32) -> Option<Self> {
        use libc::*;
        let number = number as Ioctl;
        let passing = match number {
            TCGETS => Passing::Out(TERMIOS),
            TCGETS2 => Passing::Out(Self::MAX_SIZE),
            TIOCGWINSZ => Passing::Out(WINDOW_SIZE),
            TIOCGPGRP | TIOCGSID | TIOCOUTQ | TIOCMGET | TIOCGPTN | TIOCGETD => Passing::Out(INT),
            TCSETS | TCSETSW | TCSETSF => Passing::In(TERMIOS),
            TCSETS2 | TCSETSW2 | TCSETSF2 => Passing::In(Self::MAX_SIZE),
            TIOCSWINSZ => Passing::In(WINDOW_SIZE),
            TIOCSPGRP | TIOCSPTLCK | TIOCMSET | TIOCMBIS | TIOCMBIC | TIOCPKT => Passing::In(INT),
            TCFLSH | TCSBRK | TCSBRKP | TCXONC => Passing::Number,
            _ => return None,
        };
        Some(Self { number, passing })
    }

    pub fn passing(self) -> Passing {
        self.passing
    }

    pub fn make(
        self,
        terminal: BorrowedFd,
        state: &mut [u8; Self::MAX_SIZE],
        number: u32,
    ) -> Result<()> {
        if !rustix::termios::isatty(terminal) {
            return Err(Errno::NOTTY);
        }
        let argument = match self.passing {
            Passing::Number => number as usize,
            Passing::In(_) | Passing::Out(_) => state.as_mut_ptr().expose_provenance(),
        };
        // SAFETY: on a terminal, each request that `new` accepts takes a number, or touches at most
        // `MAX_SIZE` bytes.
        checked(unsafe { libc::ioctl(terminal.as_raw_fd(), self.number, argument) }).map(drop)
    }
}

/// Opens the other end of a pseudo-terminal. It does not block, or become the controlling terminal.
pub fn open_peer(master: BorrowedFd, flags: OFlags) -> Result<OwnedFd> {
    if !rustix::termios::isatty(master) {
        return Err(Errno::NOTTY);
    }
    let flags = flags | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    // SAFETY: on a terminal, this request takes a number.
    let peer = unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits() as usize) };
    // SAFETY: its result is a new descriptor.
    checked(peer).map(|_| unsafe { OwnedFd::from_raw_fd(peer) })
}

/// The bytes written to a socket that its peer has not received yet.
pub fn unsent_bytes(socket: BorrowedFd) -> Result<u64> {
    rustix::net::sockopt::socket_type(socket)?;
    let mut count: libc::c_int = 0;
    // SAFETY: on a socket, this request writes one `int`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) })?;
    Ok(count as u64)
}
