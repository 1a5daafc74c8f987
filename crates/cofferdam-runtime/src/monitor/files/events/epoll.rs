//! `epoll`, on an instance of the host's that only this guest uses.

use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::poll::{Mask, Timeout, is_over};
use crate::arch::linux::GuestEvent;
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Description, Kind};
use crate::monitor::files::request::{Request, only};
use crate::monitor::syscall::{Reply, Wait};

/// The most that one call reports. The others stay ready for the next.
const MAX_EVENTS: usize = 1024;

const MAX_DUPLICATES: usize = 16;

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_epoll(&mut self, flags: i32) -> Reply {
        only(flags, libc::EPOLL_CLOEXEC)?;
        let instance = epoll::create(CreateFlags::CLOEXEC)?;
        self.install(Description::made(instance, Kind::Epoll, OFlags::RDWR), flags)
    }

    pub fn control_epoll(&mut self, epoll: i32, operation: i32, fd: i32, event: u64) -> Reply {
        let (instance, watched) = (&self.of_kind(epoll, Kind::Epoll)?.fd, &self.watched_as(fd)?);
        if operation == libc::EPOLL_CTL_DEL {
            epoll::delete(instance, watched)?;
            return Ok(0);
        }
        let event: GuestEvent = self.memory.read_value(event)?;
        // `WAKEUP` would keep the machine awake, and `EXCLUSIVE` would take wake-ups from the host.
        let flags = EventFlags::from_bits_truncate(event.flags)
            .difference(EventFlags::WAKEUP | EventFlags::EXCLUSIVE);
        let data = EventData::new_u64(event.data);
        match operation {
            libc::EPOLL_CTL_ADD => epoll::add(instance, watched, data, flags),
            libc::EPOLL_CTL_MOD => epoll::modify(instance, watched, data, flags),
            _ => Err(Errno::INVAL),
        }?;
        Ok(0)
    }

    pub fn wait_on_epoll(
        &mut self,
        epoll: i32,
        (into, capacity): (u64, i32),
        timeout: Timeout,
        mask: Mask,
    ) -> Reply {
        let wait = self.prepare_wait(timeout, mask)?;
        let capacity = usize::try_from(capacity).map_err(|_| Errno::INVAL)?.min(MAX_EVENTS);
        let instance = self.of_kind(epoll, Kind::Epoll)?.fd;
        self.memory.check_writable(into, (capacity * size_of::<GuestEvent>()) as u64)?;

        let blank = epoll::Event { flags: EventFlags::empty(), data: EventData::new_u64(0) };
        let mut events = vec![blank; capacity];
        let count = epoll::wait(&instance, &mut events[..], Some(&Timespec::default()))?;
        if count == 0 && !is_over(&wait) {
            return Err(Wait { descriptors: vec![(instance, PollFlags::IN)], ..wait }.into());
        }
        let events: Vec<_> = events[..count]
            .iter()
            .map(|&epoll::Event { flags, data }| GuestEvent::new(flags.bits(), data.u64()))
            .collect();
        self.memory.write(into, bytemuck::cast_slice(&events))?;
        Ok(count as u64)
    }

    /// The host descriptor that stands for `fd` in `epoll`. The kernel tells duplicates apart by
    /// number, so each of the guest's needs its own.
    fn watched_as(&mut self, fd: i32) -> Result<Arc<Descriptor>, Errno> {
        let open = self.table().usable(fd)?;
        if let Some((_, known)) = open.watched_as.iter().find(|(number, _)| *number == fd) {
            return Ok(Arc::clone(known));
        }
        let file = open.behind()?.ok_or(Errno::PERM)?.fd;
        let own = match open.watched_as.len() {
            0 => file,
            1..MAX_DUPLICATES => Descriptor::shared(rustix::io::fcntl_dupfd_cloexec(file, 0)?),
            _ => {
                return Err(
                    self.unsupported("watching over 16 duplicates of a descriptor", Errno::NOSPC)
                );
            }
        };
        self.table_mut().get_mut(fd)?.watched_as.push((fd, Arc::clone(&own)));
        Ok(own)
    }
}
