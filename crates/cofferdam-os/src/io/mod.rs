//! The system calls on files, sockets and terminals that `rustix` cannot make safely.

pub mod socket;
pub mod terminal;

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr;

use rustix::fs::{Access, Mode};
use rustix::io::{Errno, Result};

/// Turns a C function's negative result into its `errno`.
pub fn checked(result: impl Into<i64>) -> Result<usize> {
    usize::try_from(result.into())
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Runs a call that may raise `SIGPIPE` or `SIGXFSZ`, and keeps that signal from the host.
pub fn without_signals<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut previous = signal_set(&[]);
    let both = signal_set(&[libc::SIGPIPE, libc::SIGXFSZ]);
    // SAFETY: both pointers lead to initialised sets.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &both, &mut previous) };

    // A signal that is already pending is the host's own, and ours would merge with it.
    let mut pending = signal_set(&[]);
    if contains(&previous, libc::SIGPIPE) || contains(&previous, libc::SIGXFSZ) {
        // SAFETY: the pointer leads to a set that may be written.
        unsafe { libc::sigpending(&mut pending) };
    }

    let result = call();
    let raised = match result {
        Err(Errno::PIPE) => Some(libc::SIGPIPE),
        Err(Errno::FBIG) => Some(libc::SIGXFSZ),
        _ => None,
    };
    if let Some(signal) = raised.filter(|&signal| !contains(&pending, signal)) {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the timeout are initialised, and the details may be null.
        unsafe { libc::sigtimedwait(&signal_set(&[signal]), ptr::null_mut(), &at_once) };
    }
    // SAFETY: `previous` is initialised, and the old mask may be null.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    result
}

/// Gives this thread a root, a working directory and a umask of its own.
fn unshare_root() -> Result<()> {
    // SAFETY: descriptors stay shared; only the root, working directory and umask are copied.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: a `sigset_t` is an array of integers, and all zeros is the empty set.
    let mut set = unsafe { MaybeUninit::zeroed().assume_init() };
    for &signal in signals {
        // SAFETY: `set` is initialised, and the function checks the number.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

fn contains(set: &libc::sigset_t, signal: i32) -> bool {
    // SAFETY: `set` is initialised, and the function checks the number.
    unsafe { libc::sigismember(set, signal) == 1 }
}

/// Fills `into` with `linux_dirent64` records, and returns their length.
pub fn read_directory(directory: BorrowedFd, into: &mut [u8]) -> Result<usize> {
    let length = u32::try_from(into.len()).unwrap_or(u32::MAX);
    // SAFETY: the kernel writes at most `length` bytes, and `into` has that many.
    checked(unsafe {
        libc::syscall(libc::SYS_getdents64, directory.as_raw_fd(), into.as_mut_ptr(), length)
    })
}

/// An `fchmod` that also takes an `O_PATH` descriptor. Needs Linux 6.6.
pub fn change_mode(file: BorrowedFd, mode: Mode) -> Result<()> {
    const FCHMODAT2: libc::c_long = 452;
    // SAFETY: the only pointer leads to a static C string.
    checked(unsafe {
        libc::syscall(FCHMODAT2, file.as_raw_fd(), c"".as_ptr(), mode.bits(), libc::AT_EMPTY_PATH)
    })
    .map(drop)
}

/// Checks that the host has this access to a descriptor's file.
pub fn check_access(file: BorrowedFd, access: Access) -> Result<()> {
    let flags = libc::AT_EMPTY_PATH | libc::AT_EACCESS;
    // SAFETY: the only pointer leads to a static C string.
    checked(unsafe {
        libc::syscall(libc::SYS_faccessat2, file.as_raw_fd(), c"".as_ptr(), access.bits(), flags)
    })
    .map(drop)
}

/// Makes one of the commands of `fcntl` that take, release or test a record lock.
pub fn lock(file: BorrowedFd, command: i32, lock: &mut libc::flock) -> Result<()> {
    use libc::{F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_SETLK, F_SETLKW};
    assert!(matches!(command, F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK));
    // SAFETY: each of these commands reads one `flock`, and may write it.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, ptr::from_mut(lock)) }).map(drop)
}

/// Closes a file, and reports a delayed write that failed, as NFS and quotas can cause.
pub fn close(file: OwnedFd) -> Result<()> {
    // SAFETY: the descriptor is ours to close, and Linux frees it whatever the result.
    match checked(unsafe { libc::close(file.into_raw_fd()) }) {
        Err(Errno::INTR) => Ok(()),
        closed => closed.map(drop),
    }
}

/// The process's umask. Reading it changes it, so a new thread reads its own unshared copy.
pub fn umask_of_a_copy() -> Option<u32> {
    let read = || unshare_root().ok().map(|()| rustix::process::umask(Mode::empty()).bits());
    crate::thread::without_signals(|| std::thread::Builder::new().spawn(read)).ok()?.join().ok()?
}

/// Flushes the host's C `stdout`, so that a guest's output comes after it. The descriptor must be
/// able to take a whole buffer.
pub fn flush_hosts_output() {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
        fn ftrylockfile(stream: *mut libc::FILE) -> libc::c_int;
        fn __fpending(stream: *mut libc::FILE) -> usize;
        fn funlockfile(stream: *mut libc::FILE);
    }
    // SAFETY: glibc never frees its standard output, even once that is closed.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            if __fpending(stdout) > 0 {
                // A failure is left in the stream, for the host to find.
                let _ = without_signals(|| checked(libc::fflush(stdout)));
            }
            funlockfile(stdout);
        }
    }
}
