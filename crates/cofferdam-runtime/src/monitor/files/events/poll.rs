//! `poll` and `select`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::Description;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::{Reply, Stall, Wait, read_timespec};

const READABLE: PollFlags = PollFlags::IN.union(PollFlags::RDNORM);
const WRITABLE: PollFlags = PollFlags::OUT.union(PollFlags::WRNORM);

/// For each of the three sets of `select`: what it asks for, and what else makes it ready.
const SELECT_SETS: [(PollFlags, PollFlags); 3] = [
    (READABLE, PollFlags::HUP.union(PollFlags::ERR)),
    (WRITABLE, PollFlags::ERR),
    (PollFlags::PRI, PollFlags::empty()),
];

/// How long a call may wait, in the form that the guest gave.
#[derive(Clone, Copy)]
pub enum Timeout {
    Milliseconds(i32),
    Timespec(u64),
    Timeval(u64),
}

/// The signal mask to wait with, in the form that the guest gave.
#[derive(Clone, Copy)]
pub enum Mask {
    Unchanged,
    /// An address and a size.
    At(u64, u64),
    /// The address of an address and a size, as `pselect6` has no registers left.
    Indirect(u64),
}

/// `struct pollfd`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Entry {
    fd: i32,
    wanted: u16,
    ready: u16,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn poll(&mut self, address: u64, count: u32, timeout: Timeout, mask: Mask) -> Reply {
        let wait = self.prepare_wait(timeout, mask)?;
        self.store_time_left(timeout, &wait);
        if count as usize > self.descriptor_limit().max(self.table().end()) {
            return Err(Errno::INVAL.into());
        }
        let mut entries = vec![Entry::default(); count as usize];
        if count > 0 {
            self.memory.read(address, bytemuck::cast_slice_mut(&mut entries))?;
        }
        self.poll_now(&mut entries)?;
        let ready = entries.iter().filter(|entry| entry.ready != 0).count();
        if ready == 0 && !is_over(&wait) {
            return Err(self.wait_for(&entries, wait));
        }
        if count > 0 {
            self.memory.write(address, bytemuck::cast_slice(&entries))?;
        }
        Ok(ready as u64)
    }

    pub fn select(&mut self, count: i32, sets: [u64; 3], timeout: Timeout, mask: Mask) -> Reply {
        let wait = self.prepare_wait(timeout, mask)?;
        self.store_time_left(timeout, &wait);
        let count = usize::try_from(count).map_err(|_| Errno::INVAL)?;
        let count = count.min(self.table().end().next_multiple_of(64));
        let mut bits = [(); 3].map(|()| vec![0u8; count.div_ceil(64) * 8]);
        for (&address, bits) in sets.iter().zip(&mut bits).filter(|set| *set.0 != 0 && count > 0) {
            self.memory.read(address, bits)?;
        }

        let mut entries = Vec::new();
        for fd in 0..count {
            let asked =
                bits.iter().zip(SELECT_SETS).filter(|set| set.0[fd / 8] >> (fd % 8) & 1 != 0);
            let wanted = asked.fold(0, |wanted, (_, (events, _))| wanted | events.bits());
            if wanted != 0 {
                self.table().usable(fd as i32)?;
                entries.push(Entry { fd: fd as i32, wanted, ready: 0 });
            }
        }
        self.poll_now(&mut entries)?;

        let mut ready = 0;
        for (bits, (events, also)) in bits.iter_mut().zip(SELECT_SETS) {
            bits.fill(0);
            for entry in entries.iter().filter(|entry| entry.wanted & events.bits() != 0) {
                if entry.ready & (events | also).bits() != 0 {
                    bits[entry.fd as usize / 8] |= 1 << (entry.fd % 8);
                    ready += 1;
                }
            }
        }
        if ready == 0 && !is_over(&wait) {
            // A hang-up that no set cares about would end every wait at once.
            entries.retain(|entry| entry.ready == 0);
            return Err(self.wait_for(&entries, wait));
        }
        for (&address, bits) in sets.iter().zip(&bits).filter(|set| *set.0 != 0 && count > 0) {
            self.memory.write(address, bits)?;
        }
        Ok(ready)
    }

    fn poll_now(&self, entries: &mut [Entry]) -> Result<(), Errno> {
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        for entry in entries {
            let wanted = PollFlags::from_bits_truncate(entry.wanted);
            match self.table().usable(entry.fd).map(Description::host) {
                _ if entry.fd < 0 => entry.ready = 0,
                Err(_) => entry.ready = PollFlags::NVAL.bits(),
                Ok(None) => entry.ready = (wanted & (READABLE | WRITABLE)).bits(),
                Ok(Some(host)) => {
                    asked.push(PollFd::new(&host.fd, wanted));
                    answers.push(&mut entry.ready);
                }
            }
        }
        if !asked.is_empty() {
            rustix::event::poll(&mut asked, Some(&Timespec::default()))?;
        }
        for (answer, polled) in answers.into_iter().zip(asked) {
            *answer = polled.revents().bits();
        }
        Ok(())
    }

    fn wait_for(&self, entries: &[Entry], wait: Wait) -> Stall {
        let descriptors = entries.iter().filter_map(|entry| {
            let host = self.table().usable(entry.fd).ok()?.host()?;
            Some((Arc::clone(&host.fd), PollFlags::from_bits_truncate(entry.wanted)))
        });
        Wait { descriptors: descriptors.collect(), ..wait }.into()
    }

    /// The wait that a call would make, but for its descriptors.
    pub fn prepare_wait(&mut self, timeout: Timeout, mask: Mask) -> Result<Wait, Stall> {
        let timeout = match timeout {
            Timeout::Milliseconds(count) => count.try_into().ok().map(Duration::from_millis),
            Timeout::Timespec(0) | Timeout::Timeval(0) => None,
            Timeout::Timespec(address) => Some(read_timespec(self.memory, address)?),
            Timeout::Timeval(address) => match self.memory.read_value::<[i64; 2]>(address)? {
                [seconds @ 0..=i64::MAX, micros @ 0..=i64::MAX] => {
                    Some(Duration::from_secs(seconds as u64) + Duration::from_micros(micros as u64))
                }
                _ => return Err(Errno::INVAL.into()),
            },
        };
        let mask = match mask {
            Mask::Unchanged | Mask::Indirect(0) => [0, 0],
            Mask::At(address, size) => [address, size],
            Mask::Indirect(address) => self.memory.read_value(address)?,
        };
        let mask = match mask {
            [0, _] => None,
            [address, 8] => Some(self.memory.read_value(address)?),
            _ => return Err(Errno::INVAL.into()),
        };
        let until = timeout.and_then(|timeout| self.call.after(timeout));
        Ok(Wait { until, mask, ..Wait::default() })
    }

    /// Updates the guest's timeout. Each attempt does, since a signal may make it the last.
    fn store_time_left(&mut self, timeout: Timeout, wait: &Wait) {
        let Some(until) = wait.until else { return };
        let left = until.saturating_duration_since(Instant::now());
        let (address, fraction) = match timeout {
            Timeout::Milliseconds(_) => return,
            Timeout::Timespec(address) => (address, left.subsec_nanos()),
            Timeout::Timeval(address) => (address, left.subsec_micros()),
        };
        // As on Linux, a timeout in read-only memory is no error.
        let _ = self.memory.write_value(address, &[left.as_secs(), fraction.into()]);
    }
}

pub fn is_over(wait: &Wait) -> bool {
    wait.until.is_some_and(|until| until <= Instant::now())
}
