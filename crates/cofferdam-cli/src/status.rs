//! The exit status for each way in which a run can fail.

use cofferdam::{Error, ErrorKind};
use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSYS, SIGTRAP};

const TIMED_OUT: u8 = 124;
pub const OUR_ERROR: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const FAULTS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

pub fn of(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::Timeout => TIMED_OUT,
        ErrorKind::Refused => {
            error.exit_status().filter(|&it| it != 0).map_or(OUR_ERROR, |it| it as u8)
        }
        ErrorKind::BadFile => CANNOT_RUN,
        ErrorKind::NotFound => NOT_FOUND,
        ErrorKind::OutOfMemory => killed_by(SIGKILL),
        _ => error.signal().map_or(OUR_ERROR, killed_by),
    }
}

/// False for an exit, a broken pipe or a Ctrl-C, which are ordinary ways to end.
pub fn needs_report(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Refused => error.exit_status().is_none(),
        ErrorKind::Killed => error.signal().is_some_and(|signal| FAULTS.contains(&signal)),
        _ => true,
    }
}

fn killed_by(signal: i32) -> u8 {
    128 + signal as u8
}
