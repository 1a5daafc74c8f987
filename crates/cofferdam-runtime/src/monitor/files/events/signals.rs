//! Where descriptors meet signals: `signalfd`, and `SIGIO` from a descriptor with `O_ASYNC`.
//!
//! The kernel would send such signals to the host. So the monitor watches those descriptors in an
//! `epoll` instance, and the scheduler checks that at every turn.

use cofferdam_os::descriptor::Descriptor;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::Files;
use crate::monitor::files::descriptors::description::{Description, Host, Kind, Object};
use crate::monitor::files::descriptors::fcntl::status_flags;
use crate::monitor::files::io::buffers::Buffers;
use crate::monitor::files::request::{Request, only};
use crate::monitor::signals::Cause;
use crate::monitor::signals::{UNSTOPPABLE, valid};
use crate::monitor::syscall::{Reply, Wait};
use crate::monitor::threads::ThreadGroup;

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;
pub const COMMANDS: [i32; 6] =
    [libc::F_SETOWN, libc::F_GETOWN, F_SETSIG, F_GETSIG, F_SETOWN_EX, F_GETOWN_EX];

// The kinds of owner.
const THREAD: i32 = 0;
const PROCESS: i32 = 1;

// The codes of `SIGIO`.
const POLL_IN: i32 = 1;
const POLL_OUT: i32 = 2;

/// The size of a `struct signalfd_siginfo`.
const RECORD: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Notice {
    /// The owner's kind and id.
    owner: Option<[i32; 2]>,
    /// Zero for a `SIGIO` with no details.
    signal: i32,
}

impl Files {
    pub(in crate::monitor) fn has_signal_descriptors(&self) -> bool {
        self.has_signalfd || self.asynchronous.is_some()
    }

    /// The wait that wakes a sleeping guest for `SIGIO`.
    pub(in crate::monitor) fn signalling_descriptors(&self) -> Option<Wait> {
        let epoll = self.asynchronous.clone()?;
        Some(Wait { descriptors: vec![(epoll, PollFlags::IN)], ..Wait::default() })
    }

    /// Sends the signals that descriptors have to send, and readies each `signalfd` that has some.
    pub(in crate::monitor) fn exchange_signals(&self, group: &mut ThreadGroup) {
        self.send_notices(group, None);
        let threads = group.threads.iter();
        let pending = threads.flat_map(|it| group.waiting_for(it)).fold(0, |all, set| all | set);
        for host in self.state.table.iter().filter_map(|(_, open)| open.host()) {
            // A failure means that the count was right already.
            let _ = match host.kind {
                Kind::Signals(wanted) if wanted & pending != 0 => {
                    rustix::io::write(&host.fd, &1u64.to_ne_bytes())
                }
                Kind::Signals(_) => rustix::io::read(&host.fd, &mut [0; 8]),
                _ => continue,
            };
        }
    }

    fn send_notices(&self, group: &mut ThreadGroup, except: Option<i32>) {
        let Some(instance) = &self.asynchronous else { return };
        let mut events = Vec::with_capacity(self.state.table.end());
        let _ = epoll::wait(
            instance,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        for epoll::Event { flags, data } in events {
            let fd = data.u64() as i32;
            let open = self.state.table.get(fd).ok().filter(|it| it.flags.contains(OFlags::ASYNC));
            let Some(Notice { owner: Some([kind, id]), signal }) = open.map(|it| it.notice) else {
                continue;
            };
            if except == Some(fd) {
                continue;
            }
            let (plain, to) =
                (Cause::from_kernel(libc::SIGIO), (kind == THREAD).then_some(id as u32));
            let code = if flags == EventFlags::OUT { POLL_OUT } else { POLL_IN };
            let detailed =
                Cause { signal, code, detail: flags.bits().into(), value: fd as u64, ..plain };
            if signal == 0 || group.raise(detailed, to).is_err() {
                // If the owner has ended, nobody is told.
                let _ = group.raise(plain, to);
            }
        }
    }
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn set_asynchronous(&mut self, fd: i32, on: bool) -> Result<(), Errno> {
        let open = self.table().usable(fd)?.clone();
        let Some(host) = open.host().filter(|_| on != open.flags.contains(OFlags::ASYNC)) else {
            return Ok(());
        };
        let instance = match self.files.asynchronous.clone() {
            Some(instance) => instance,
            None => self
                .files
                .asynchronous
                .insert(Descriptor::shared(epoll::create(CreateFlags::CLOEXEC)?))
                .clone(),
        };
        let events =
            if open.readable() { EventFlags::IN | EventFlags::PRI } else { EventFlags::OUT };
        match on {
            true => epoll::add(
                &instance,
                &host.fd,
                EventData::new_u64(fd as u64),
                events | EventFlags::ET,
            ),
            false => epoll::delete(&instance, &host.fd),
        }
        // A file that cannot be polled never sends the signal under Linux either.
        .or_else(|errno| if errno == Errno::PERM { Ok(()) } else { Err(errno) })?;
        // Readiness from before this call sends no signal.
        self.files.send_notices(self.group, Some(fd));
        self.table_mut().get_mut(fd)?.flags.set(OFlags::ASYNC, on);
        Ok(())
    }

    pub fn control_notice(&mut self, fd: i32, command: i32, argument: u64) -> Reply {
        let mut notice = self.table().usable(fd)?.notice;
        match command {
            libc::F_GETOWN => return Ok(notice.owner.map_or(0, |[_, id]| id as u64)),
            F_GETSIG => return Ok(notice.signal as u64),
            F_GETOWN_EX => {
                self.memory.write_value(argument, &notice.owner.unwrap_or([PROCESS, 0]))?;
                return Ok(0);
            }
            F_SETSIG => notice.signal = if argument as i32 == 0 { 0 } else { valid(argument)? },
            F_SETOWN_EX => notice.owner = Some(self.memory.read_value(argument)?),
            _ => notice.owner = Some([PROCESS, argument as i32]),
        }
        notice.owner.take_if(|[_, id]| *id == 0);
        if notice.owner.is_some_and(|[kind, id]| {
            ![THREAD, PROCESS].contains(&kind) || !self.group.is_called(id as u64)
        }) {
            return Err(self.unsupported("signalling another process", Errno::PERM).into());
        }
        self.table_mut().get_mut(fd)?.notice = notice;
        Ok(0)
    }

    pub fn make_signalfd(&mut self, fd: i32, [mask, size]: [u64; 2], flags: i32) -> Reply {
        only(flags, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)?;
        if size != size_of::<u64>() as u64 {
            return Err(Errno::INVAL.into());
        }
        let kind = Kind::Signals(self.memory.read_value::<u64>(mask)? & !UNSTOPPABLE);
        if fd == -1 {
            let readiness =
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            self.files.has_signalfd = true;
            return self.install(
                Description::made(readiness, kind, status_flags(OFlags::RDONLY, flags)),
                flags,
            );
        }
        match &mut self.table_mut().get_mut(fd)?.object {
            Object::Host(Host { kind: old @ Kind::Signals(_), .. }) => *old = kind,
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(fd as u64)
    }

    pub fn read_signals(&mut self, open: &Description, wanted: u64, buffers: &Buffers) -> Reply {
        let (room, mut done) = (buffers.len() / RECORD as u64 * RECORD as u64, 0);
        buffers.check_writable(self.memory, 0, room as usize)?;
        while done < room
            && let Some(cause) = self.group.accept_signal(wanted)
        {
            buffers.scatter(self.memory, done, bytemuck::bytes_of(&record(cause)))?;
            done += RECORD as u64;
        }
        match (room, done) {
            (0, _) => Err(Errno::INVAL.into()),
            (_, 0) => Err(self.stall(open, PollFlags::IN, Errno::AGAIN)),
            _ => Ok(done),
        }
    }
}

fn record(cause: Cause) -> [u32; RECORD / 4] {
    let [detail, value] = [cause.detail, cause.value].map(bytemuck::cast::<_, [u32; 2]>);
    let mut words = [0; RECORD / 4];
    (words[0], words[2]) = (cause.signal as u32, cause.code as u32);
    match cause.code {
        // The timer and its overrun; the child, its user and its status; the descriptor and its
        // events; the sender and its user.
        libc::SI_TIMER => [words[6], words[8]] = detail,
        1.. if cause.signal == libc::SIGCHLD => {
            [words[3], words[4], words[10]] = [detail[0], detail[1], value[0]];
        }
        POLL_IN | POLL_OUT => [words[5], words[7]] = [value[0], detail[0]],
        _ => [words[3], words[4]] = detail,
    }
    if cause.code < 0 {
        [words[11], words[12], words[13]] = [value[0], value[0], value[1]];
    }
    words
}
