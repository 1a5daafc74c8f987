//! From a system call's number and registers to the function that answers it.

// The kernel's own spelling of the calls is the one that readers will search for.
#![allow(non_upper_case_globals)]

use rustix::io::Errno;

use super::addresses::AddressOut;
use super::attributes::TimeFormat;
use super::buffers::Buffers;
use super::controls::Controls;
use super::poll::{Mask, Timeout};
use super::request::Subject::{self, Descriptor};
use super::request::{At, Request, only};
use crate::arch::linux::*;
use crate::memory::GuestMemory;
use crate::monitor::syscall::Reply;

const SYS_fchmodat2: i64 = 452;

fn here(path: u64) -> At {
    At(AT_FDCWD, path)
}

fn at(directory: u64, path: u64) -> At {
    At(directory as i32, path)
}

fn followed(path: u64) -> Subject {
    Subject::Path(here(path), 0)
}

fn unfollowed(path: u64) -> Subject {
    Subject::Path(here(path), AT_SYMLINK_NOFOLLOW)
}

/// The subject of a call that takes the usual `AT_` flags, and `others` that change nothing here.
fn flagged(directory: u64, path: u64, flags: u64, others: i32) -> Result<Subject, Errno> {
    let flags = only(flags as i32, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH | others)?;
    Ok(Subject::Path(at(directory, path), flags))
}

fn fail(errno: Errno) -> Reply {
    Err(errno.into())
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn dispatch(&mut self) -> Option<Reply> {
        self.transfer_call()
            .or_else(|| self.descriptor_call())
            .or_else(|| self.path_call())
            .or_else(|| self.status_call())
            .or_else(|| self.attribute_call())
            .or_else(|| self.waiting_call())
            .or_else(|| self.socket_call())
    }

    fn transfer_call(&mut self) -> Option<Reply> {
        let (number, [a, b, c, d, _, f]) = (self.call.number, self.call.args);
        let fd = a as i32;
        // The newest forms take -1 for the descriptor's own position.
        let optional = (d != u64::MAX).then_some(d);
        let mut vectored = |transfer: fn(&mut Self, i32, &Buffers, Option<u64>) -> Reply,
                            offset| {
            let buffers = Buffers::vectored(self.memory, b, c)?;
            transfer(self, fd, &buffers, offset)
        };
        Some(match number {
            SYS_readv => vectored(Self::read, None),
            SYS_writev => vectored(Self::write, None),
            SYS_preadv => vectored(Self::read, Some(d)),
            SYS_pwritev => vectored(Self::write, Some(d)),
            SYS_preadv2 | SYS_pwritev2 if f as i32 != 0 => {
                fail(self.unsupported("flags of preadv2 or pwritev2", Errno::OPNOTSUPP))
            }
            SYS_preadv2 => vectored(Self::read, optional),
            SYS_pwritev2 => vectored(Self::write, optional),
            SYS_read => self.read(fd, &Buffers::One([b, c]), None),
            SYS_write => self.write(fd, &Buffers::One([b, c]), None),
            SYS_pread64 => self.read(fd, &Buffers::One([b, c]), Some(d)),
            SYS_pwrite64 => self.write(fd, &Buffers::One([b, c]), Some(d)),
            SYS_lseek => self.seek(fd, b as i64, c as i32),
            SYS_fsync => self.synchronise(fd, rustix::fs::fsync),
            SYS_fdatasync => self.synchronise(fd, rustix::fs::fdatasync),
            SYS_syncfs => self.synchronise(fd, rustix::fs::syncfs),
            SYS_sync_file_range => self.synchronise_range(fd, d as i32),
            SYS_sync => self.synchronise_all(),
            SYS_fadvise64 => self.advise(fd, [b, c], d as i32),
            SYS_readahead => self.advise(fd, [b, c], POSIX_FADV_WILLNEED),
            SYS_sendfile => self.send_file(fd, b as i32, c, d),
            SYS_copy_file_range => self.copy_file_range(self.call.args),
            SYS_splice => self.splice(self.call.args),
            SYS_tee => self.tee(fd, b as i32, c, d),
            SYS_vmsplice => {
                Buffers::vectored(self.memory, b, c).and_then(|it| self.splice_memory(fd, &it, d))
            }
            _ => return None,
        })
    }

    fn descriptor_call(&mut self) -> Option<Reply> {
        let [a, b, c, d, ..] = self.call.args;
        let fd = a as i32;
        Some(match self.call.number {
            SYS_close => self.close(fd),
            SYS_close_range => self.close_range(a as u32, b as u32, c as u32),
            SYS_dup => self.duplicate(fd, 0, false),
            SYS_dup2 if fd == b as i32 => self.table().get(fd).map_or_else(fail, |_| Ok(fd as u64)),
            SYS_dup2 => self.duplicate_onto(fd, b as i32, 0),
            SYS_dup3 => self.duplicate_onto(fd, b as i32, c as i32),
            SYS_fcntl => self.control(fd, b as i32, c),
            SYS_ioctl => self.control_device(fd, b as u32, c),
            SYS_flock => self.lock_file(fd, b as i32),
            SYS_pipe => self.make_pipe(a, 0),
            SYS_pipe2 => self.make_pipe(a, b as i32),
            SYS_eventfd => self.make_event(a as u32, 0),
            SYS_eventfd2 => self.make_event(a as u32, b as i32),
            SYS_memfd_create => self.make_memory_file(a, b as u32),
            SYS_timerfd_create => self.make_timer(fd, b as i32),
            SYS_timerfd_settime => self.exchange_timer(fd, Some((c, b as u32)), d),
            SYS_timerfd_gettime => self.exchange_timer(fd, None, b),
            SYS_signalfd => self.make_signalfd(fd, [b, c], 0),
            SYS_signalfd4 => self.make_signalfd(fd, [b, c], d as i32),
            SYS_inotify_init => self.make_inotify(0),
            SYS_inotify_init1 => self.make_inotify(a as i32),
            SYS_inotify_add_watch => self.add_watch(fd, b, c as u32),
            SYS_inotify_rm_watch => self.remove_watch(fd, b as i32),
            _ => return None,
        })
    }

    fn path_call(&mut self) -> Option<Reply> {
        let [a, b, c, d, e, _] = self.call.args;
        Some(match self.call.number {
            SYS_open => self.open(here(a), b as i32, c as u32),
            SYS_openat => self.open(at(a, b), c as i32, d as u32),
            SYS_creat => self.open(here(a), O_CREAT | O_WRONLY | O_TRUNC, b as u32),
            SYS_mkdir => self.make_directory(here(a), b as u32),
            SYS_mkdirat => self.make_directory(at(a, b), c as u32),
            SYS_mknod => self.make_node(here(a), b as u32),
            SYS_mknodat => self.make_node(at(a, b), c as u32),
            SYS_symlink => self.make_symlink(a, here(b)),
            SYS_symlinkat => self.make_symlink(a, at(b, c)),
            SYS_link => self.make_link(here(a), here(b), 0),
            SYS_linkat => self.make_link(at(a, b), at(c, d), e as i32),
            SYS_unlink => self.remove(here(a), 0),
            SYS_rmdir => self.remove(here(a), AT_REMOVEDIR),
            SYS_unlinkat => self.remove(at(a, b), c as i32),
            SYS_rename => self.rename(here(a), here(b), 0),
            SYS_renameat => self.rename(at(a, b), at(c, d), 0),
            SYS_renameat2 => self.rename(at(a, b), at(c, d), e as i32),
            SYS_getcwd => self.working_directory(a, b),
            SYS_chdir => self.change_directory(followed(a)),
            SYS_fchdir => self.change_directory(Descriptor(a as i32)),
            _ => return None,
        })
    }

    fn status_call(&mut self) -> Option<Reply> {
        let [a, b, c, d, e, _] = self.call.args;
        let hints = AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE;
        Some(match self.call.number {
            SYS_stat => self.stat(followed(a), b),
            SYS_lstat => self.stat(unfollowed(a), b),
            SYS_fstat => self.stat(Descriptor(a as i32), b),
            SYS_newfstatat => flagged(a, b, d, hints).map_or_else(fail, |file| self.stat(file, c)),
            SYS_statx => {
                flagged(a, b, c, hints).map_or_else(fail, |file| self.statx(file, d as u32, e))
            }
            SYS_statfs => self.stat_file_system(followed(a), b),
            SYS_fstatfs => self.stat_file_system(Descriptor(a as i32), b),
            SYS_access => self.check_access(followed(a), b as i32),
            SYS_faccessat => self.check_access(Subject::Path(at(a, b), 0), c as i32),
            SYS_faccessat2 => flagged(a, b, d, AT_EACCESS)
                .map_or_else(fail, |file| self.check_access(file, c as i32)),
            SYS_readlink => self.read_link(here(a), b, c as i32),
            SYS_readlinkat => self.read_link(at(a, b), c, d as i32),
            SYS_getdents64 => self.list_directory(a as i32, b, c as u32),
            _ => return None,
        })
    }

    fn attribute_call(&mut self) -> Option<Reply> {
        use TimeFormat::{Microseconds, Nanoseconds, Seconds};
        let [a, b, c, d, e, _] = self.call.args;
        let fd = a as i32;
        Some(match self.call.number {
            SYS_umask => self.set_umask(a as u32),
            SYS_chmod => self.change_mode(followed(a), b as u32),
            SYS_fchmod => self.change_mode(Descriptor(fd), b as u32),
            SYS_fchmodat => self.change_mode(Subject::Path(at(a, b), 0), c as u32),
            SYS_fchmodat2 => {
                flagged(a, b, d, 0).map_or_else(fail, |file| self.change_mode(file, c as u32))
            }
            SYS_chown => self.change_owner(followed(a), b as u32, c as u32),
            SYS_lchown => self.change_owner(unfollowed(a), b as u32, c as u32),
            SYS_fchown => self.change_owner(Descriptor(fd), b as u32, c as u32),
            SYS_fchownat => flagged(a, b, e, 0)
                .map_or_else(fail, |file| self.change_owner(file, c as u32, d as u32)),
            SYS_utime => self.change_times(followed(a), b, Seconds),
            SYS_utimes => self.change_times(followed(a), b, Microseconds),
            SYS_futimesat if b == 0 => self.change_times(Descriptor(fd), c, Microseconds),
            SYS_futimesat => self.change_times(Subject::Path(at(a, b), 0), c, Microseconds),
            SYS_utimensat if b == 0 => self.change_times(Descriptor(fd), c, Nanoseconds),
            SYS_utimensat => flagged(a, b, d, 0)
                .map_or_else(fail, |file| self.change_times(file, c, Nanoseconds)),
            SYS_truncate => self.truncate_path(here(a), b),
            SYS_ftruncate => self.truncate(fd, b),
            SYS_fallocate => self.allocate(fd, b as u32, c, d),
            SYS_getxattr => self.get_attribute(followed(a), b, c, d),
            SYS_lgetxattr => self.get_attribute(unfollowed(a), b, c, d),
            SYS_fgetxattr => self.get_attribute(Descriptor(fd), b, c, d),
            SYS_listxattr => self.list_attributes(followed(a), b, c),
            SYS_llistxattr => self.list_attributes(unfollowed(a), b, c),
            SYS_flistxattr => self.list_attributes(Descriptor(fd), b, c),
            SYS_setxattr => self.set_attribute(followed(a), [b, c, d, e]),
            SYS_lsetxattr => self.set_attribute(unfollowed(a), [b, c, d, e]),
            SYS_fsetxattr => self.set_attribute(Descriptor(fd), [b, c, d, e]),
            SYS_removexattr => self.remove_attribute(followed(a), b),
            SYS_lremovexattr => self.remove_attribute(unfollowed(a), b),
            SYS_fremovexattr => self.remove_attribute(Descriptor(fd), b),
            _ => return None,
        })
    }

    fn waiting_call(&mut self) -> Option<Reply> {
        use Timeout::{Milliseconds, Timespec, Timeval};
        let [a, b, c, d, e, f] = self.call.args;
        let (fd, events) = (a as i32, (b, c as i32));
        Some(match self.call.number {
            SYS_poll => self.poll(a, b as u32, Milliseconds(c as i32), Mask::Unchanged),
            SYS_ppoll => self.poll(a, b as u32, Timespec(c), Mask::At(d, e)),
            SYS_select => self.select(a as i32, [b, c, d], Timeval(e), Mask::Unchanged),
            SYS_pselect6 => self.select(a as i32, [b, c, d], Timespec(e), Mask::Indirect(f)),
            SYS_epoll_create if a as i32 <= 0 => fail(Errno::INVAL),
            SYS_epoll_create => self.make_epoll(0),
            SYS_epoll_create1 => self.make_epoll(a as i32),
            SYS_epoll_ctl => self.control_epoll(fd, b as i32, c as i32, d),
            SYS_epoll_wait => {
                self.wait_on_epoll(fd, events, Milliseconds(d as i32), Mask::Unchanged)
            }
            SYS_epoll_pwait => {
                self.wait_on_epoll(fd, events, Milliseconds(d as i32), Mask::At(e, f))
            }
            SYS_epoll_pwait2 => self.wait_on_epoll(fd, events, Timespec(d), Mask::At(e, f)),
            _ => return None,
        })
    }

    fn socket_call(&mut self) -> Option<Reply> {
        let [a, b, c, d, e, f] = self.call.args;
        let fd = a as i32;
        Some(match self.call.number {
            SYS_socket => self.make_socket(a as i32, b as i32, c as i32),
            SYS_socketpair => self.make_socket_pair(a as i32, b as i32, c as i32, d),
            SYS_bind => self.bind(fd, b, c as u32),
            SYS_listen => self.listen(fd, b as i32),
            SYS_connect => self.connect(fd, b, c as u32),
            SYS_accept => self.accept(fd, AddressOut(b, c), 0),
            SYS_accept4 => self.accept(fd, AddressOut(b, c), d as i32),
            SYS_shutdown => self.shut_down(fd, b as i32),
            SYS_getsockname => self.own_address(fd, AddressOut(b, c)),
            SYS_getpeername => self.peer_address(fd, AddressOut(b, c)),
            SYS_getsockopt => self.get_option(fd, (b as i32, c as i32), d, e),
            SYS_setsockopt => self.set_option(fd, (b as i32, c as i32), d, e as u32),
            SYS_sendto => self.send_to(
                fd,
                &Buffers::One([b, c]),
                d as i32,
                (e, f as u32),
                Controls::default(),
            ),
            SYS_sendmsg => self.send_message(fd, b, c as i32),
            SYS_sendmmsg => self.send_messages(fd, b, c as u32, d as i32),
            SYS_recvfrom => {
                self.receive_from(fd, &Buffers::One([b, c]), d as i32, AddressOut(e, f))
            }
            SYS_recvmsg => self.receive_message(fd, b, c as i32),
            SYS_recvmmsg => self.receive_messages(fd, b, c as u32, d as i32, e),
            _ => return None,
        })
    }
}
