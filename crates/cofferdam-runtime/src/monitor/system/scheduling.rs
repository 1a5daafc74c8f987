//! Priorities and CPUs. The guest's CPUs count from 0, and all of its threads have the host's priority.

use rustix::io::Errno;
use rustix::process::{getpriority_process, setpriority_process};

use crate::Refusal;
use crate::engine::Machine;
use crate::memory::GuestMemory;
use crate::monitor::Role;
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, put};
use crate::monitor::threads::{Thread, ThreadGroup};

/// `getpriority` gives this less the niceness, so as never to be negative.
const NICENESS_BIAS: i32 = 20;

const OTHERS: &str = "other processes' priorities";

/// Fails unless `id` means the guest's own process.
pub fn check_own(group: &mut ThreadGroup, record: &mut Record, id: u64) -> Result<(), Errno> {
    if group.is_called(id) { Ok(()) } else { record.unsupported(OTHERS, Errno::PERM) }
}

/// Like [`check_own`], for the calls that can also name a process group or a user.
pub fn check_own_process(
    group: &mut ThreadGroup,
    record: &mut Record,
    which: u32,
    id: u64,
) -> Result<(), Errno> {
    match which {
        libc::PRIO_PROCESS => check_own(group, record, id),
        _ => record.unsupported(OTHERS, Errno::PERM),
    }
}

pub fn get_niceness() -> Reply {
    Ok((NICENESS_BIAS - getpriority_process(None)?) as u64)
}

fn thread_named(group: &mut ThreadGroup, id: u64) -> Result<&mut Thread, Errno> {
    let id = if id as u32 == 0 { group.threads.running_id() } else { id as u32 };
    group.thread_called(id).ok_or(Errno::SRCH)
}

/// Any CPU that the thread may use is as true as another, so each thread keeps to one.
pub fn present_cpu(group: &ThreadGroup) -> u32 {
    let (thread, threads) = (group.threads.running(), &group.threads);
    let allowed = (0..group.cpus).filter(|cpu| group.affinity_of(thread) >> cpu & 1 != 0);
    allowed.cycle().nth(threads.iter().take_while(|it| it.id() != thread.id()).count()).unwrap_or(0)
}

pub fn get_affinity(
    memory: &mut impl GuestMemory,
    group: &mut ThreadGroup,
    id: u64,
    [size, mask]: [u64; 2],
) -> Reply {
    if size < 8 || !size.is_multiple_of(8) {
        return Err(Errno::INVAL.into());
    }
    let cpus = group.all_cpus() & !thread_named(group, id)?.forbidden_cpus;
    put(memory, mask, &cpus).and(Ok(8))
}

pub fn set_niceness(
    machine: &mut Machine,
    group: &ThreadGroup,
    record: &mut Record,
    wanted: i32,
) -> Reply {
    let (present, wanted) = (getpriority_process(None)?, wanted.clamp(-20, 19));
    if wanted < present {
        return record.unsupported("raising the priority", Errno::ACCESS);
    }
    if wanted > present {
        if group.role() != Role::Owner {
            return record.unsupported("changing the host's priority", Errno::PERM);
        }
        if group.threads.len() > 1 {
            return record
                .unsupported("changing the priority of one thread of several", Errno::PERM);
        }
        setpriority_process(None, wanted)?;
        machine.release_process();
    }
    Ok(0)
}

pub fn set_affinity(
    memory: &impl GuestMemory,
    group: &mut ThreadGroup,
    record: &mut Record,
    id: u64,
    [size, mask]: [u64; 2],
) -> Reply {
    let mut bytes = [0; 8];
    memory.read(mask, &mut bytes[..size.min(8) as usize])?;
    let wanted = u64::from_le_bytes(bytes);
    if wanted & group.all_cpus() == 0 {
        record.refuse(Refusal::Limit("cpus"));
        return Err(Errno::INVAL.into());
    }
    thread_named(group, id)?.forbidden_cpus = !wanted;
    Ok(0)
}

pub fn set_scheduler(
    memory: &impl GuestMemory,
    record: &mut Record,
    policy: i32,
    parameters: u64,
) -> Reply {
    let policy = policy & !libc::SCHED_RESET_ON_FORK;
    let [lowest, highest] = priorities(policy)?;
    let priority: u32 = memory.read_value(parameters)?;
    match policy {
        _ if !(lowest..=highest).contains(&priority.into()) => Err(Errno::INVAL.into()),
        libc::SCHED_OTHER => Ok(0),
        _ => record.unsupported("another policy of scheduling", Errno::PERM),
    }
}

/// The lowest and the highest priority of a scheduling policy.
pub fn priorities(policy: i32) -> Result<[u64; 2], Errno> {
    match policy {
        libc::SCHED_FIFO | libc::SCHED_RR => Ok([1, 99]),
        libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE | libc::SCHED_DEADLINE => {
            Ok([0, 0])
        }
        _ => Err(Errno::INVAL),
    }
}
