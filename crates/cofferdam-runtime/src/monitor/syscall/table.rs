//! The table of system calls. A call that is not here fails with `ENOSYS`, and reports list it.
//!
//! To add a call, write its handler beside its kin, and give it a row:
//!
//! ```text
//! SYS_name | SYS_alias  holds [0]  lacks "what is not offered"  => handler(a, b),
//! ```
//!
//! `a` to `f` are the arguments. `holds` is for a file call that can wait: it names the arguments
//! that are descriptors. `lacks` is the support note, from which docs/linux.md is generated. A call
//! that some CPU lacks needs a placeholder in that CPU's `arch::linux`.

// The kernel's own spelling of the calls is the one that readers will search for.
#![allow(non_upper_case_globals)]

use rustix::fs::{fdatasync, fsync, syncfs};
use rustix::io::Errno;

use super::{Reply, Stall, Syscall, Wait, put};
use crate::Policy;
use crate::arch::linux::*;
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::monitor::ending::Ending;
use crate::monitor::family::{self, Family, Fork, handles, kill, wait};
use crate::monitor::files::arguments::Subject::Descriptor;
use crate::monitor::files::arguments::Timeout::{Milliseconds, Timespec, Timeval};
use crate::monitor::files::arguments::*;
use crate::monitor::files::{Files, Request};
use crate::monitor::mappings::MemoryCall;
use crate::monitor::signals::{self, Faults};
use crate::monitor::system::identity::{self, get_ids, groups, set_ids, users};
use crate::monitor::system::{self, limits, scheduling};
use crate::monitor::threads::{self, ThreadGroup, futex, robust};
use crate::monitor::time::{clocks, timers, usage};
use crate::monitor::{CallControl, Record, Scheduler, exec};

const SYS_fchmodat2: i64 = 452;

/// All that a handler could borrow. Each section of the table takes only its own parts.
pub(super) struct Kernel<'a> {
    pub machine: &'a mut Machine,
    pub files: &'a mut Files,
    pub group: &'a mut ThreadGroup,
    pub faults: &'a mut Faults,
    /// Made at the first need.
    pub family: &'a mut Option<Box<Family>>,
    pub scheduler: &'a mut Scheduler,
    pub control: &'a mut CallControl,
    pub record: &'a mut Record,
    pub policy: &'a Policy,
    /// The dynamic loader is still loading the image or the program.
    pub is_loading: bool,
}

/// Expands the table into `match` expressions, so that dispatch takes constant time.
macro_rules! system_calls {
    (
        |$kernel:ident, $call:ident, $args:pat_param|
        $(
            let $parts:pat = $borrow:expr;
            { $($($name:ident)|+ $(lacks $note:literal)? => $handler:expr,)* }
        )*
        |$request:ident, $fd:ident| {
            $(
                $($file_name:ident)|+ $(holds [$($held:literal),+])?
                $(lacks $file_note:literal)? => $file_handler:expr,
            )*
        }
    ) => {
        #[allow(unused_variables, unused_mut, reason = "no row uses all of its section's parts")]
        pub(super) fn serve($kernel: Kernel<'_>, $call: &mut Syscall) -> Reply {
            let $args = $call.args;
            match $call.number {
                $($($($name)|+ => {
                    let $parts = $borrow;
                    $handler
                })*)*
                $($($file_name)|+)|* => serve_file_call($kernel, $call),
                _ => not_offered($kernel.record, $call),
            }
        }

        impl<M: GuestMemory> Request<'_, M> {
            pub(in crate::monitor) fn dispatch(&mut self) -> Reply {
                let ($args, $fd, $request) = (self.call.args, self.call.args[0] as i32, self);
                match $request.call.number {
                    $($($file_name)|+ => $file_handler,)*
                    _ => not_offered($request.record, $request.call),
                }
            }
        }

        impl Syscall {
            pub(super) fn is_about_files(&self) -> bool {
                matches!(self.number, $($($file_name)|+)|*)
            }

            /// The arguments whose files the call must hold on to while it waits.
            pub(in crate::monitor) fn held_arguments(&self) -> &'static [usize] {
                match self.number {
                    $($($file_name)|+ => &[$($($held),+)?],)*
                    _ => &[],
                }
            }
        }

        /// The calls of each row, and its support note if it has one.
        #[cfg(test)]
        pub(super) const ROWS: &[(&[&str], &[&str])] = &[
            $($((&[$(stringify!($name)),+], &[$($note)?]),)*)*
            $((&[$(stringify!($file_name)),+], &[$($file_note)?]),)*
        ];
    };
}

system_calls! {
    |k, call, [a, b, c, d, e, f]|

    // Memory
    let mut mm = MemoryCall {
        machine: k.machine, files: k.files, group: k.group, record: k.record, control: k.control,
        policy: k.policy,
        is_loading: k.is_loading,
    };
    {
        SYS_brk => mm.charged(|mm| Ok(mm.brk(a))),
        SYS_mmap lacks "huge pages, running shared code, growth with `MAP_GROWSDOWN`"
            => mm.charged(|mm| mm.mmap(call.args)),
        SYS_munmap => mm.charged(|mm| mm.munmap(a, b).and(Ok(0))),
        SYS_mprotect => mm.charged(|mm| mm.mprotect(a, b, c).and(Ok(0))),
        SYS_mremap => mm.charged(|mm| mm.mremap(call.args)),
        SYS_madvise => mm.uncharged(|mm| mm.madvise(a, b, c as i32)),
        SYS_msync => mm.uncharged(|mm| mm.msync(a, b, c as i32)),
        SYS_mincore lacks "reporting absent pages" => mm.uncharged(|mm| mm.mincore(a, b, c)),
        SYS_mlock => mm.uncharged(|mm| mm.mlock(a, b, true)),
        SYS_mlock2 => mm.uncharged(|mm| mm.mlock2(a, b, c as u32)),
        SYS_munlock => mm.uncharged(|mm| mm.mlock(a, b, false)),
        // The stack alone would pass the limit.
        SYS_mlockall lacks "everything"
            => mm.record.unsupported("locking all memory", Errno::NOMEM),
        SYS_munlockall => mm.uncharged(MemoryCall::munlockall),
    }

    // Processes and threads
    let Kernel { machine, files, group, family, record, policy, .. } = k;
    {
        SYS_fork => Err(Stall::Fork(Fork::plain())),
        SYS_vfork => Err(Stall::Fork(Fork::borrowing())),
        SYS_clone lacks "namespaces, and sharing other than a thread's or that of `vfork`"
            => threads::calls::clone(machine, group, record, policy, call.args),
        SYS_execve lacks "replacing a library" => {
            let memory = &mut machine.memory;
            exec::execve(Request { files, call, group, memory, record }, AT_FDCWD, [a, b, c], 0)
        },
        SYS_execveat => {
            let request = Request { files, call, group, memory: &mut machine.memory, record };
            exec::execve(request, a as i32, [b, c, d], e as i32)
        },
        SYS_exit => threads::calls::exit(&mut machine.memory, &mut group.threads, a as i32),
        SYS_exit_group => Err(Ending::Exited(a as i32).into()),
        SYS_set_tid_address => threads::calls::set_tid_address(&mut group.threads, a),
        SYS_set_robust_list => robust::set_list(&mut group.threads, a, b),
        SYS_get_robust_list => match a as u32 {
            0 => robust::get_list(&mut machine.memory, &group.threads, [b, c]),
            _ => not_offered(record, call),
        },
        SYS_futex lacks "priority inheritance and `FUTEX_WAKE_OP` between processes"
            => futex::futex(machine, group, family.as_deref_mut(), record, call),
        SYS_arch_prctl => system::arch_prctl(machine, record, call),
        SYS_prctl lacks "rare options"
            => system::prctl(&mut machine.memory, group, record, a as i32, b),
        SYS_membarrier => system::membarrier(record, a as i32),
        // The C library tries these as a matter of course, so reports do not list them.
        SYS_rseq | SYS_clone3 lacks "everything" => Err(Errno::NOSYS.into()),
    }

    // Signals
    let Kernel { machine, group, faults, record, .. } = k;
    {
        SYS_rt_sigaction => signals::calls::sigaction(&mut machine.memory, group, call.args),
        SYS_rt_sigprocmask => {
            let thread = &mut group.threads.running_mut().signals;
            signals::calls::sigprocmask(&mut machine.memory, thread, faults, call.args)
        },
        SYS_rt_sigreturn
            => signals::calls::sigreturn(machine, &mut group.threads.running_mut().signals, faults),
        SYS_sigaltstack
            => signals::calls::sigaltstack(machine, &mut group.threads.running_mut().signals, a, b),
        SYS_rt_sigpending => put(&mut machine.memory, a, &group.pending_here()),
        SYS_rt_sigsuspend => signals::calls::sigsuspend(&machine.memory, a),
        SYS_rt_sigtimedwait => signals::calls::sigtimedwait(&mut machine.memory, group, call),
        SYS_pause => Err(Wait::default().into()),
    }
    let mut send = |to, signal, info| {
        let family = k.family.get_or_insert_default();
        kill::send(&k.machine.memory, family, k.group, k.record, to, signal, info)
    };
    {
        SYS_kill lacks "signalling outside the domain" => send((a as i32, None), b, None),
        SYS_rt_sigqueueinfo => send((a as i32, None), b, Some(c)),
        SYS_tkill => send((a as i32, Some(a as u32)), b, None),
        SYS_tgkill => send((a as i32, Some(b as u32)), c, None),
        SYS_rt_tgsigqueueinfo => send((a as i32, Some(b as u32)), c, Some(d)),
    }

    // Children, process groups and sessions
    let (family, group, record) = (k.family.get_or_insert_default(), k.group, k.record); {
        SYS_wait4 => wait::wait4(&mut k.machine.memory, family, group, call.args),
        SYS_getpgrp => Ok(group.kin.group_and_session()[0].into()),
        SYS_getpgid => Ok(family::groups::group_and_session(family, group, record, a)?[0].into()),
        SYS_getsid => Ok(family::groups::group_and_session(family, group, record, a)?[1].into()),
        SYS_setpgid => family::groups::setpgid(family, group, record, a, b as i32),
        SYS_setsid => family::groups::setsid(family, group, record),
    }
    let (family, request) = {
        let Kernel { machine, files, group, family, record, .. } = k;
        let memory = &mut machine.memory;
        (family.get_or_insert_default(), Request { files, call, group, memory, record })
    };
    {
        SYS_waitid => handles::waitid(request, family),
        SYS_pidfd_open lacks "processes outside the domain"
            => handles::open(request, family, a, b as i32),
        SYS_pidfd_send_signal => handles::send_signal(request, family),
    }

    // Time, resources and limits
    let Kernel { machine, group, record, scheduler, .. } = k;
    {
        SYS_clock_gettime => clocks::clock_gettime(machine, group, a as i32, b),
        SYS_clock_getres => clocks::clock_getres(&mut machine.memory, a as i32, b),
        SYS_gettimeofday => clocks::gettimeofday(&mut machine.memory, a, b),
        SYS_time => clocks::time(&mut machine.memory, a),
        SYS_nanosleep
            => clocks::nanosleep(machine, group, record, scheduler, call, (CLOCK_MONOTONIC, 0), a),
        SYS_clock_nanosleep lacks "CPU clocks"
            => clocks::nanosleep(machine, group, record, scheduler, call, (a as i32, b as i32), c),
        SYS_alarm => timers::alarm(machine, group, a as u32),
        SYS_getitimer => timers::getitimer(machine, group, a, b),
        SYS_setitimer => timers::setitimer(machine, group, a, b, c),
        SYS_timer_create lacks "one thread's CPU clock"
            => timers::timer_create(machine, group, record, a as i32, b, c),
        SYS_timer_settime => timers::timer_settime(machine, group, a, b as i32, c, d),
        SYS_timer_gettime => timers::timer_gettime(machine, group, a, b),
        SYS_timer_getoverrun => timers::timer_getoverrun(&group.timers, a),
        SYS_timer_delete => timers::timer_delete(&mut group.timers, a),
        SYS_getrusage => usage::getrusage(machine, group, a as i32, b),
        SYS_times => usage::times(machine, group, a),
        SYS_getrlimit => limits::prlimit(machine, group, record, [0, a, 0, b]),
        SYS_setrlimit lacks "raising a hard limit"
            => limits::prlimit(machine, group, record, [0, a, b, 0]),
        SYS_prlimit64 => limits::prlimit(machine, group, record, [a, b, c, d]),
        SYS_sched_yield => {
            scheduler.yield_now();
            Ok(0)
        },
        SYS_getpriority => {
            scheduling::check_own_process(group, record, a as u32, b)?;
            scheduling::get_niceness()
        },
        SYS_setpriority lacks "raising a priority" => {
            scheduling::check_own_process(group, record, a as u32, b)?;
            scheduling::set_niceness(machine, group, record, c as i32)
        },
    }

    // Scheduling parameters, of the guest's own process only
    let (memory, group, record) = {
        scheduling::check_own(k.group, k.record, a)?;
        (&mut k.machine.memory, k.group, k.record)
    };
    {
        SYS_sched_getaffinity => scheduling::get_affinity(memory, group, a, [b, c]),
        SYS_sched_setaffinity => scheduling::set_affinity(memory, group, record, a, [b, c]),
        SYS_sched_getparam => put(memory, b, &0u32),
        SYS_sched_setparam => scheduling::set_scheduler(memory, record, SCHED_OTHER, b),
        SYS_sched_getscheduler => Ok(SCHED_OTHER as u64),
        // The length of a turn.
        SYS_sched_rr_get_interval => put(memory, b, &[0u64, 5_000_000]),
        SYS_sched_setscheduler lacks "other policies"
            => scheduling::set_scheduler(memory, record, b as i32, c),
    }

    // Ids, and facts about the machine
    let (memory, group, record) = (&mut k.machine.memory, k.group, k.record);
    {
        SYS_getpid => Ok(group.id().into()),
        SYS_gettid => Ok(group.running_tid().into()),
        SYS_getppid => Ok(group.kin.parent().into()),
        SYS_getuid => Ok(users()[0].into()),
        SYS_geteuid => Ok(users()[1].into()),
        SYS_getgid => Ok(groups()[0].into()),
        SYS_getegid => Ok(groups()[1].into()),
        SYS_getresuid => get_ids(memory, [a, b, c], users()),
        SYS_getresgid => get_ids(memory, [a, b, c], groups()),
        SYS_setuid lacks "changing the user or group" => set_ids(record, &[a], users()),
        SYS_setreuid => set_ids(record, &[a, b], users()),
        SYS_setresuid => set_ids(record, &[a, b, c], users()),
        SYS_setgid lacks "changing the user or group" => set_ids(record, &[a], groups()),
        SYS_setregid => set_ids(record, &[a, b], groups()),
        SYS_setresgid => set_ids(record, &[a, b, c], groups()),
        SYS_getgroups => identity::getgroups(memory, a as i32, b),
        SYS_setgroups => record.unsupported("changing the user or group", Errno::PERM),
        SYS_getcpu => put(memory, a, &scheduling::present_cpu(group)).and(put(memory, b, &0u32)),
        SYS_sched_get_priority_min => Ok(scheduling::priorities(a as i32)?[0]),
        SYS_sched_get_priority_max => Ok(scheduling::priorities(a as i32)?[1]),
        SYS_getrandom => system::getrandom(memory, call),
        SYS_sysinfo => usage::sysinfo(memory, a),
        SYS_uname => put(memory, a, &system::uname()),
        // These calls have a row only so that the manual names them.
        SYS_capget | SYS_capset | SYS_personality | SYS_shmget | SYS_semget | SYS_msgget
            | SYS_openat2 | SYS_io_setup | SYS_io_uring_setup lacks "everything"
            => not_offered(record, call),
    }

    |r, fd| {
        // Reading and writing
        SYS_read holds [0] => r.read(fd, &Buffers::One([b, c]), None),
        SYS_write holds [0] => r.write(fd, &Buffers::One([b, c]), None),
        SYS_pread64 holds [0] => r.read(fd, &Buffers::One([b, c]), Some(d)),
        SYS_pwrite64 holds [0] => r.write(fd, &Buffers::One([b, c]), Some(d)),
        SYS_readv holds [0] => r.read(fd, &Buffers::vectored(r.memory, b, c)?, None),
        SYS_writev holds [0] => r.write(fd, &Buffers::vectored(r.memory, b, c)?, None),
        SYS_preadv holds [0] => r.read(fd, &Buffers::vectored(r.memory, b, c)?, Some(d)),
        SYS_pwritev holds [0] => r.write(fd, &Buffers::vectored(r.memory, b, c)?, Some(d)),
        SYS_preadv2 holds [0] lacks "flags" => r.transfer_v2(Self::read, fd, [b, c, d, f]),
        SYS_pwritev2 holds [0] lacks "flags" => r.transfer_v2(Self::write, fd, [b, c, d, f]),
        SYS_lseek => r.seek(fd, b as i64, c as i32),
        SYS_fsync => r.synchronise(fd, fsync),
        SYS_fdatasync => r.synchronise(fd, fdatasync),
        SYS_syncfs => r.synchronise(fd, syncfs),
        SYS_sync_file_range => r.synchronise_range(fd, d as i32),
        SYS_sync => r.synchronise_all(),
        SYS_fadvise64 => r.advise(fd, [b, c], d as i32),
        SYS_readahead => r.advise(fd, [b, c], POSIX_FADV_WILLNEED),
        SYS_sendfile holds [0, 1] => r.send_file(fd, b as i32, c, d),
        SYS_copy_file_range => r.copy_file_range(r.call.args),
        SYS_splice holds [0, 2] => r.splice(r.call.args),
        SYS_tee holds [0, 1] => r.tee(fd, b as i32, c, d),
        SYS_vmsplice holds [0] => r.splice_memory(fd, &Buffers::vectored(r.memory, b, c)?, d),

        // Descriptors
        SYS_close => r.close(fd),
        SYS_close_range => r.close_range(a as u32, b as u32, c as u32),
        SYS_dup => r.duplicate(fd, 0, false),
        SYS_dup2 => if fd == b as i32 {
            Ok(r.table().get(fd).and(Ok(fd as u64))?)
        } else {
            r.duplicate_onto(fd, b as i32, 0)
        },
        SYS_dup3 => r.duplicate_onto(fd, b as i32, c as i32),
        SYS_fcntl holds [0] lacks "leases" => r.control(fd, b as i32, c),
        SYS_ioctl lacks "device requests, except a terminal's; typing into a terminal"
            => r.control_device(fd, b as u32, c),
        SYS_flock holds [0] => r.lock_file(fd, b as i32),
        SYS_pipe => r.make_pipe(a, 0),
        SYS_pipe2 => r.make_pipe(a, b as i32),
        SYS_eventfd => r.make_event(a as u32, 0),
        SYS_eventfd2 => r.make_event(a as u32, b as i32),
        SYS_memfd_create => r.make_memory_file(a, b as u32),
        SYS_timerfd_create lacks "alarms that wake the machine" => r.make_timer(fd, b as i32),
        SYS_timerfd_settime => r.exchange_timer(fd, Some((c, b as u32)), d),
        SYS_timerfd_gettime => r.exchange_timer(fd, None, b),
        SYS_signalfd => r.make_signalfd(fd, [b, c], 0),
        SYS_signalfd4 => r.make_signalfd(fd, [b, c], d as i32),
        SYS_inotify_init => r.make_inotify(0),
        SYS_inotify_init1 => r.make_inotify(a as i32),
        SYS_inotify_add_watch => r.add_watch(fd, b, c as u32),
        SYS_inotify_rm_watch => r.remove_watch(fd, b as i32),

        // Paths
        SYS_open => r.open(here(a), b as i32, c as u32),
        SYS_openat => r.open(at(a, b), c as i32, d as u32),
        SYS_creat => r.open(here(a), O_CREAT | O_WRONLY | O_TRUNC, b as u32),
        SYS_mkdir => r.make_directory(here(a), b as u32),
        SYS_mkdirat => r.make_directory(at(a, b), c as u32),
        SYS_mknod => r.make_node(here(a), b as u32),
        SYS_mknodat => r.make_node(at(a, b), c as u32),
        SYS_symlink => r.make_symlink(a, here(b)),
        SYS_symlinkat => r.make_symlink(a, at(b, c)),
        SYS_link => r.make_link(here(a), here(b), 0),
        SYS_linkat => r.make_link(at(a, b), at(c, d), e as i32),
        SYS_unlink => r.remove(here(a), 0),
        SYS_rmdir => r.remove(here(a), AT_REMOVEDIR),
        SYS_unlinkat => r.remove(at(a, b), c as i32),
        SYS_rename => r.rename(here(a), here(b), 0),
        SYS_renameat => r.rename(at(a, b), at(c, d), 0),
        SYS_renameat2 => r.rename(at(a, b), at(c, d), e as i32),
        SYS_getcwd => r.working_directory(a, b),
        SYS_chdir => r.change_directory(followed(a)),
        SYS_fchdir => r.change_directory(Descriptor(fd)),

        // Status and listings
        SYS_stat => r.stat(followed(a), b),
        SYS_lstat => r.stat(unfollowed(a), b),
        SYS_fstat => r.stat(Descriptor(fd), b),
        SYS_newfstatat => r.stat(flagged(a, b, d, STAT_HINTS)?, c),
        SYS_statx => r.statx(flagged(a, b, c, STAT_HINTS)?, d as u32, e),
        SYS_statfs => r.stat_file_system(followed(a), b),
        SYS_fstatfs => r.stat_file_system(Descriptor(fd), b),
        SYS_access => r.check_access(followed(a), b as i32),
        SYS_faccessat => r.check_access(Subject::Path(at(a, b), 0), c as i32),
        SYS_faccessat2 => r.check_access(flagged(a, b, d, AT_EACCESS)?, c as i32),
        SYS_readlink => r.read_link(here(a), b, c as i32),
        SYS_readlinkat => r.read_link(at(a, b), c, d as i32),
        SYS_getdents64 => r.list_directory(fd, b, c as u32),

        // Attributes
        SYS_umask => r.set_umask(a as u32),
        SYS_chmod => r.change_mode(followed(a), b as u32),
        SYS_fchmod => r.change_mode(Descriptor(fd), b as u32),
        SYS_fchmodat => r.change_mode(Subject::Path(at(a, b), 0), c as u32),
        SYS_fchmodat2 => r.change_mode(flagged(a, b, d, 0)?, c as u32),
        SYS_chown => r.change_owner(followed(a), b as u32, c as u32),
        SYS_lchown => r.change_owner(unfollowed(a), b as u32, c as u32),
        SYS_fchown => r.change_owner(Descriptor(fd), b as u32, c as u32),
        SYS_fchownat => r.change_owner(flagged(a, b, e, 0)?, c as u32, d as u32),
        SYS_utime => r.change_times(followed(a), b, TimeFormat::Seconds),
        SYS_utimes => r.change_times(followed(a), b, TimeFormat::Microseconds),
        SYS_futimesat => r.change_times(path_or_descriptor(a, b, 0)?, c, TimeFormat::Microseconds),
        SYS_utimensat => r.change_times(path_or_descriptor(a, b, d)?, c, TimeFormat::Nanoseconds),
        SYS_truncate => r.truncate_path(here(a), b),
        SYS_ftruncate => r.truncate(fd, b),
        SYS_fallocate holds [0] => r.allocate(fd, b as u32, c, d),
        SYS_getxattr => r.get_attribute(followed(a), b, c, d),
        SYS_lgetxattr => r.get_attribute(unfollowed(a), b, c, d),
        SYS_fgetxattr => r.get_attribute(Descriptor(fd), b, c, d),
        SYS_listxattr => r.list_attributes(followed(a), b, c),
        SYS_llistxattr => r.list_attributes(unfollowed(a), b, c),
        SYS_flistxattr => r.list_attributes(Descriptor(fd), b, c),
        SYS_setxattr lacks "privileged attributes" => r.set_attribute(followed(a), [b, c, d, e]),
        SYS_lsetxattr => r.set_attribute(unfollowed(a), [b, c, d, e]),
        SYS_fsetxattr => r.set_attribute(Descriptor(fd), [b, c, d, e]),
        SYS_removexattr => r.remove_attribute(followed(a), b),
        SYS_lremovexattr => r.remove_attribute(unfollowed(a), b),
        SYS_fremovexattr => r.remove_attribute(Descriptor(fd), b),

        // Waiting for descriptors
        SYS_poll => r.poll(a, b as u32, Milliseconds(c as i32), Mask::Unchanged),
        SYS_ppoll => r.poll(a, b as u32, Timespec(c), Mask::At(d, e)),
        SYS_select => r.select(a as i32, [b, c, d], Timeval(e), Mask::Unchanged),
        SYS_pselect6 => r.select(a as i32, [b, c, d], Timespec(e), Mask::Indirect(f)),
        SYS_epoll_create => if a as i32 > 0 { r.make_epoll(0) } else { Err(Errno::INVAL.into()) },
        SYS_epoll_create1 => r.make_epoll(a as i32),
        SYS_epoll_ctl => r.control_epoll(fd, b as i32, c as i32, d),
        SYS_epoll_wait holds [0]
            => r.wait_on_epoll(fd, (b, c as i32), Milliseconds(d as i32), Mask::Unchanged),
        SYS_epoll_pwait holds [0]
            => r.wait_on_epoll(fd, (b, c as i32), Milliseconds(d as i32), Mask::At(e, f)),
        SYS_epoll_pwait2 holds [0]
            => r.wait_on_epoll(fd, (b, c as i32), Timespec(d), Mask::At(e, f)),

        // Sockets
        SYS_socket lacks "raw and netlink sockets" => r.make_socket(a as i32, b as i32, c as i32),
        SYS_socketpair => r.make_socket_pair(a as i32, b as i32, c as i32, d),
        SYS_bind lacks "paths outside the guest's own `/tmp`, unless it has the network"
            => r.bind(fd, b, c as u32),
        SYS_listen => r.listen(fd, b as i32),
        SYS_connect holds [0] => r.connect(fd, b, c as u32),
        SYS_accept holds [0] => r.accept(fd, AddressOut(b, c), 0),
        SYS_accept4 holds [0] => r.accept(fd, AddressOut(b, c), d as i32),
        SYS_shutdown => r.shut_down(fd, b as i32),
        SYS_getsockname => r.own_address(fd, AddressOut(b, c)),
        SYS_getpeername => r.peer_address(fd, AddressOut(b, c)),
        SYS_getsockopt => r.get_option(fd, (b as i32, c as i32), d, e),
        SYS_setsockopt => r.set_option(fd, (b as i32, c as i32), d, e as u32),
        SYS_sendto holds [0]
            => r.send_to(fd, &Buffers::One([b, c]), d as i32, (e, f as u32), Controls::default()),
        SYS_sendmsg holds [0] => r.send_message(fd, b, c as i32),
        SYS_sendmmsg holds [0] => r.send_messages(fd, b, c as u32, d as i32),
        SYS_recvfrom holds [0]
            => r.receive_from(fd, &Buffers::One([b, c]), d as i32, AddressOut(e, f)),
        SYS_recvmsg holds [0] => r.receive_message(fd, b, c as i32),
        SYS_recvmmsg holds [0] => r.receive_messages(fd, b, c as u32, d as i32, e),
    }
}

fn serve_file_call(kernel: Kernel<'_>, call: &mut Syscall) -> Reply {
    let Kernel { machine, files, group, record, .. } = kernel;
    // A file in `/proc` shows figures that only the machine can give.
    if files.is_generated(call.args[0] as i32) {
        usage::measure(machine, group);
    }
    Request { files, call, group, memory: &mut machine.memory, record }.serve()
}

fn not_offered(record: &mut Record, call: &Syscall) -> Reply {
    let what = match syscalls::Sysno::new(call.number as usize) {
        Some(known) => format!("the system call {known}"),
        None => "a system call that Linux does not have".into(),
    };
    record.unsupported(what, Errno::NOSYS)
}
