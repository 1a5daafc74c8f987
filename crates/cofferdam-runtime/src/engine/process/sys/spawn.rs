//! Starting a child from a program in memory, without copying the host.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use cofferdam_os::thread;

use super::handle::{Lifeline, Process};

const STACK_BYTES: usize = 32 << 10;
const F_SETSIG: c_int = 10;

/// What the child needs until `exec`. It shares the host's memory until then.
struct Orders<'a> {
    program: RawFd,
    lifeline: RawFd,
    inherited: &'a [RawFd],
    errno: c_int,
}

/// Runs `program` with every signal blocked and no environment. `inherited` includes the child's
/// end of the lifeline.
pub(super) fn spawn(
    program: BorrowedFd<'_>,
    (lifeline, childs_end): (Lifeline, RawFd),
    inherited: &[RawFd],
) -> io::Result<Process> {
    let mut orders =
        Orders { program: program.as_raw_fd(), lifeline: childs_end, inherited, errno: 0 };
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD;
    let (id, pidfd) = thread::without_signals(|| {
        let mut pidfd: c_int = -1;
        // SAFETY: this thread sleeps until the child has left the stack and the orders behind, and
        // no handler of the host's can run in the child. The new descriptor is ours alone.
        unsafe {
            match libc::clone(become_stub, top, flags, (&raw mut orders).cast(), &raw mut pidfd) {
                -1 => Err(io::Error::last_os_error()),
                _ if pidfd < 0 => Err(io::ErrorKind::Unsupported.into()),
                id => Ok((id, OwnedFd::from_raw_fd(pidfd))),
            }
        }
    })?;
    let process = Process { id, pidfd: pidfd.into(), lifeline };
    if orders.errno == 0 { Ok(process) } else { Err(io::Error::from_raw_os_error(orders.errno)) }
}

/// Makes only raw system calls, since any lock or allocation would be the host's.
extern "C" fn become_stub(orders: *mut c_void) -> c_int {
    // SAFETY: `spawn` lends us the orders, and the calls change only this new process.
    unsafe {
        let orders = &mut *orders.cast::<Orders<'_>>();
        let set = |fd: RawFd, what: c_int, value: i64| {
            libc::syscall(libc::SYS_fcntl, fd, what, value) == 0
        };
        // A group of its own keeps the terminal's signals away.
        let is_ready = libc::syscall(libc::SYS_setpgid, 0, 0) == 0
            && set(orders.lifeline, libc::F_SETOWN, libc::syscall(libc::SYS_getpid))
            && set(orders.lifeline, F_SETSIG, libc::SIGKILL.into())
            && set(orders.lifeline, libc::F_SETFL, libc::O_ASYNC.into())
            && orders.inherited.iter().all(|&fd| set(fd, libc::F_SETFD, 0))
            && libc::syscall(libc::SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64)
                == 0;
        if is_ready {
            let args = [c"cofferdam-guest".as_ptr(), ptr::null()];
            let (path, args, env) = (c"".as_ptr(), args.as_ptr(), args[1..].as_ptr());
            libc::syscall(libc::SYS_execveat, orders.program, path, args, env, libc::AT_EMPTY_PATH);
        }
        orders.errno = *libc::__errno_location();
    }
    1
}
