//! Futexes: among the guest's own threads, and with other processes in memory that they share.

use std::time::Instant;

use cofferdam_os::shared::futex::SharedWord;
use libc::{
    FUTEX_CMP_REQUEUE, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_REQUEUE, FUTEX_TRYLOCK_PI,
    FUTEX_UNLOCK_PI, FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_WAKE, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP,
};
use rustix::io::Errno;

use super::{RunState, Saved, Thread, ThreadGroup, Threads};
use crate::engine::{Machine, Memory};
use crate::memory::GuestMemory;
use crate::monitor::family::Family;
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, Stall, Syscall, Wait, read_timespec};
use crate::monitor::time::clocks::{has_passed, instant_of};

// The parts of the word of a robust or priority-inheriting mutex.
pub(super) const HAS_WAITERS: u32 = 1 << 31;
pub(super) const OWNER_DIED: u32 = 1 << 30;
pub(super) const OWNER: u32 = OWNER_DIED - 1;

const ANY: u32 = u32::MAX;

fn command(call: &Syscall) -> i32 {
    call.args[1] as i32 & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME)
}

/// True unless the call changes a word, which the monitor cannot do atomically.
pub fn only_reads(call: &Syscall) -> bool {
    let waits_or_wakes = [FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_WAKE, FUTEX_WAKE_BITSET];
    waits_or_wakes.contains(&command(call))
}

pub fn futex(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    family: Option<&mut Family>,
    record: &mut Record,
    call: &mut Syscall,
) -> Reply {
    let [address, operation, value, count, second, last] = call.args;
    let (command, value, count, last) = (command(call), value as u32, count as u32, last as u32);
    let bits = if matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET) { last } else { ANY };
    let has_second = matches!(command, FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP);
    if address % 4 != 0 || bits == 0 || (has_second && second % 4 != 0) {
        return Err(Errno::INVAL.into());
    }
    let is_private = operation as i32 & libc::FUTEX_PRIVATE_FLAG != 0;
    let shared =
        |address| if is_private { Ok(None) } else { shared_word(&machine.memory, address) };
    let (word, second_word) = (shared(address)?, if has_second { shared(second)? } else { None });
    match command {
        FUTEX_WAIT | FUTEX_WAIT_BITSET => wait(machine, group, call, word, bits),
        FUTEX_WAKE | FUTEX_WAKE_BITSET => {
            let (mut woken, count) = (0, value.max(1));
            if let Some(family) = family.filter(|_| word.is_some())
                && let Some(place) = Place::of(&machine.memory, address)
            {
                for process in family.others_mut() {
                    woken += process.threads.wake_at(place, count - woken, bits);
                }
            }
            Ok(match count - woken {
                0 => woken.into(),
                left => u64::from(woken) + group.threads.wake_everywhere(address, word, left, bits),
            })
        }
        FUTEX_CMP_REQUEUE if machine.memory.read_value::<u32>(address)? != last => {
            Err(Errno::AGAIN.into())
        }
        // Every waiter must expect to be woken for no reason, so none need be moved.
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE if word.is_some() || second_word.is_some() => {
            Ok(group.threads.wake_everywhere(address, word, value.saturating_add(count), ANY))
        }
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let woken = group.threads.wake(address, value, ANY);
            let moved = group.threads.requeue(address, second, count);
            Ok(woken + moved)
        }
        FUTEX_WAKE_OP if second_word.is_some() => {
            record.unsupported("FUTEX_WAKE_OP in memory that is shared", Errno::NOSYS)
        }
        FUTEX_WAKE_OP => {
            let also = if operate(&mut machine.memory, second, last)? { count.max(1) } else { 0 };
            Ok(group.threads.wake_everywhere(address, word, value, ANY)
                + group.threads.wake(second, also, ANY))
        }
        // The kernel would look for the owner among its own threads.
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_TRYLOCK_PI | FUTEX_UNLOCK_PI if word.is_some() => {
            record.unsupported("priority inheritance between processes", Errno::NOSYS)
        }
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_TRYLOCK_PI => lock_inheriting(machine, group, call),
        FUTEX_UNLOCK_PI => unlock_inheriting(machine, group, address),
        _ => record.unsupported("requeueing to a priority-inheriting futex", Errno::NOSYS),
    }
}

/// The futex as the kernel knows it, if other processes or domains can reach it.
pub(super) fn shared_word(memory: &Memory, address: u64) -> Result<Option<SharedWord>, Errno> {
    let mapping = memory.table().at(address).ok_or(Errno::FAULT)?;
    let file = mapping.source().file().filter(|_| mapping.backing.is_shared());
    let offset = mapping.offset + (address - mapping.range.start);
    file.map(|file| SharedWord::new(file, offset)).transpose()
}

/// Where a futex in a shared mapping is, whichever address a process has it at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    device: u64,
    inode: u64,
    offset: u64,
}

impl Place {
    fn of(memory: &Memory, address: u64) -> Option<Self> {
        let mapping = memory.table().at(address)?;
        let status = rustix::fs::fstat(mapping.source().file()?).ok()?;
        let offset = mapping.offset + (address - mapping.range.start);
        Some(Self { device: status.st_dev, inode: status.st_ino, offset })
    }
}

/// When the call's timeout ends.
fn futex_deadline(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    call: &mut Syscall,
) -> Result<Option<Instant>, Stall> {
    let [_, operation, _, timeout, ..] = call.args;
    if timeout == 0 {
        return Ok(None);
    }
    let time = read_timespec(&machine.memory, timeout)?;
    Ok(match command(call) {
        FUTEX_WAIT => call.after(time),
        FUTEX_LOCK_PI => instant_of(machine, group, libc::CLOCK_REALTIME, time)?,
        _ if operation as i32 & libc::FUTEX_CLOCK_REALTIME != 0 => {
            instant_of(machine, group, libc::CLOCK_REALTIME, time)?
        }
        _ => instant_of(machine, group, libc::CLOCK_MONOTONIC, time)?,
    })
}

fn wait(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    call: &mut Syscall,
    shared: Option<SharedWord>,
    bits: u32,
) -> Reply {
    let (until, [address, _, value, timeout, ..]) =
        (futex_deadline(machine, group, call)?, call.args);
    if (!call.has_waited || shared.is_some())
        && machine.memory.read_value::<u32>(address)? != value as u32
    {
        // Another process has changed the word, and then found nobody to wake.
        return if call.has_waited { Ok(0) } else { Err(Errno::AGAIN.into()) };
    }
    if has_passed(until) {
        return Err(Errno::TIMEDOUT.into());
    }
    let (futex, restartable) = (Some((address, bits)), timeout == 0);
    let wait = match shared {
        None => Wait { until, ..Wait::default() },
        // While other threads need their turns, the word can only be polled.
        Some(_) if group.threads.len() > 1 || !group.may_wait_in_kernel() => {
            Wait { futex_place: Place::of(&machine.memory, address), ..Wait::a_little() }
        }
        Some(word) => match word.wait(value as u32, bits, until) {
            Err(Errno::INTR | Errno::TIMEDOUT) => Wait::a_moment(),
            woken => return Ok(woken.map(|()| 0)?),
        },
    };
    Err(Wait { futex, restartable, ..wait }.into())
}

/// Changes a word as `FUTEX_WAKE_OP` encodes it, and says whether its old value passes the test.
fn operate(memory: &mut impl GuestMemory, address: u64, encoded: u32) -> Result<bool, Stall> {
    let encoded = encoded as i32;
    let (operation, test) = (encoded >> 28 & 15, encoded >> 24 & 15);
    let (operand, compared) = (encoded << 8 >> 20, encoded << 20 >> 20);
    let is_shift = operation & libc::FUTEX_OP_OPARG_SHIFT != 0;
    let operand = if is_shift { 1 << (operand & 31) } else { operand };
    let old: i32 = memory.read_value(address)?;
    let new = match operation & !libc::FUTEX_OP_OPARG_SHIFT {
        libc::FUTEX_OP_SET => operand,
        libc::FUTEX_OP_ADD => old.wrapping_add(operand),
        libc::FUTEX_OP_OR => old | operand,
        libc::FUTEX_OP_ANDN => old & !operand,
        libc::FUTEX_OP_XOR => old ^ operand,
        _ => return Err(Errno::NOSYS.into()),
    };
    memory.write_value(address, &new)?;
    Ok(match test {
        libc::FUTEX_OP_CMP_EQ => old == compared,
        libc::FUTEX_OP_CMP_NE => old != compared,
        libc::FUTEX_OP_CMP_LT => old < compared,
        libc::FUTEX_OP_CMP_LE => old <= compared,
        libc::FUTEX_OP_CMP_GT => old > compared,
        libc::FUTEX_OP_CMP_GE => old >= compared,
        _ => return Err(Errno::NOSYS.into()),
    })
}

/// Locks a priority-inheriting futex. All threads have one priority, so none is inherited.
fn lock_inheriting(machine: &mut Machine, group: &mut ThreadGroup, call: &mut Syscall) -> Reply {
    let (address, own) = (call.args[0], group.threads.running_id());
    let word: u32 = machine.memory.read_value(address)?;
    if word & OWNER == 0 {
        let waiters = group.threads.waiters(address, ANY).next().map_or(0, |_| HAS_WAITERS);
        machine.memory.write_value(address, &(own | waiters | word & OWNER_DIED))?;
        return Ok(0);
    }
    match group.thread_called(word & OWNER).ok_or(Errno::SRCH)?.id {
        // The last owner has handed it over.
        owner if owner == own && call.has_waited => return Ok(0),
        owner if owner == own => return Err(Errno::DEADLK.into()),
        _ if command(call) == FUTEX_TRYLOCK_PI => return Err(Errno::AGAIN.into()),
        _ => {}
    }
    let until = futex_deadline(machine, group, call)?;
    if has_passed(until) {
        return Err(Errno::TIMEDOUT.into());
    }
    machine.memory.write_value(address, &(word | HAS_WAITERS))?;
    let futex = Some((address, ANY));
    Err(Wait { futex, until, always_restarts: true, ..Wait::default() }.into())
}

fn unlock_inheriting(machine: &mut Machine, group: &mut ThreadGroup, address: u64) -> Reply {
    let (word, own) = (machine.memory.read_value::<u32>(address)?, group.threads.running_id());
    if group.thread_called(word & OWNER).is_none_or(|owner| owner.id != own) {
        return Err(Errno::PERM.into());
    }
    let heir =
        group.threads.waiters(address, ANY).next().map_or(0, |thread| thread.id | HAS_WAITERS);
    machine.memory.write_value(address, &heir)?;
    group.threads.wake(address, 1, ANY);
    Ok(0)
}

// A futex has no queue: its waiters are the threads whose blocked calls name it.
impl Threads {
    /// Wakes the guest's own waiters first, and then those in other processes.
    pub(super) fn wake_everywhere(
        &mut self,
        address: u64,
        shared: Option<SharedWord>,
        count: u32,
        bits: u32,
    ) -> u64 {
        let here = self.wake(address, count.max(1), bits);
        let left = count.max(1) - here as u32;
        here + shared.filter(|_| left > 0).map_or(0, |word| word.wake(left, bits))
    }

    /// Wakes up to `count` of the guest's own waiters, and returns how many there were.
    pub(super) fn wake(&mut self, address: u64, count: u32, bits: u32) -> u64 {
        let mut woken = 0;
        for thread in self.waiters(address, bits).take(count as usize) {
            match &mut thread.state {
                RunState::Blocked(blocked)
                    if matches!(command(&blocked.call), FUTEX_LOCK_PI | FUTEX_LOCK_PI2) =>
                {
                    blocked.wait = Wait { uninterruptible: true, ..Wait::a_moment() };
                }
                state => {
                    *state = RunState::Ready;
                    thread.cpu.iter_mut().for_each(Saved::wake);
                }
            }
            woken += 1;
        }
        woken
    }

    /// Like [`wake`](Self::wake), for a futex that another of the domain's processes has named.
    fn wake_at(&mut self, place: Place, count: u32, bits: u32) -> u32 {
        let mut waits = self.iter().filter_map(Thread::wait);
        let futex = waits.find(|wait| wait.futex_place == Some(place)).and_then(|wait| wait.futex);
        futex.map_or(0, |(address, _)| self.wake(address, count, bits) as u32)
    }

    fn waiters(&mut self, address: u64, bits: u32) -> impl Iterator<Item = &mut Thread> {
        // Starting after the waker, so that no thread is always the last.
        let (before, after) = self.all.split_at_mut(self.running);
        after.iter_mut().chain(before).filter(move |thread| {
            let RunState::Blocked(blocked) = &thread.state else { return false };
            blocked.wait.futex.is_some_and(|futex| futex.0 == address && futex.1 & bits != 0)
        })
    }

    fn requeue(&mut self, from: u64, to: u64, count: u32) -> u64 {
        let mut moved = 0;
        for thread in self.waiters(from, ANY).take(count as usize) {
            if let RunState::Blocked(blocked) = &mut thread.state {
                blocked.call.args[0] = to;
                blocked.wait.futex = blocked.wait.futex.map(|(_, bits)| (to, bits));
                moved += 1;
            }
        }
        moved
    }
}
