//! Resource limits. They are the guest's own, and the monitor enforces them.

use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

use crate::arch::reg;
use crate::engine::Machine;
use crate::loader::STACK_RESERVE;
use crate::memory::{Denied, GuestMemory, Mapping, Rights, page_down, page_up};
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, put};
use crate::monitor::threads::ThreadGroup;
use crate::monitor::time::timers::limit_cpu_time;
use crate::{Policy, Refusal};

const NONE: u64 = libc::RLIM_INFINITY;

/// Linux's own default ceiling. It bounds the table, whatever the policy says.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// What Linux gives an ordinary user. A privileged host could lock any amount.
const MAX_LOCKED: u64 = 8 << 20;

const MAX_QUEUED_SIGNALS: u64 = 4096;

/// The soft and the hard limit of each resource.
#[derive(Clone)]
pub(in crate::monitor) struct Limits(Arc<[[u64; 2]; 16]>);

impl Limits {
    pub fn new(policy: &Policy) -> Self {
        let hosts = |resource| {
            let limit = getrlimit(resource);
            [limit.current, limit.maximum].map(|limit| limit.unwrap_or(NONE))
        };
        let mut all = [[NONE; 2]; 16];
        for (resource, limits) in [
            (libc::RLIMIT_AS, hosts(Resource::As)),
            (libc::RLIMIT_CPU, hosts(Resource::Cpu)),
            (libc::RLIMIT_DATA, hosts(Resource::Data)),
            (libc::RLIMIT_FSIZE, hosts(Resource::Fsize)),
            (
                libc::RLIMIT_STACK,
                [policy.stack, policy.stack.saturating_add(STACK_RESERVE)].map(page_up),
            ),
            (libc::RLIMIT_CORE, [0, hosts(Resource::Core)[1]]),
            (libc::RLIMIT_NPROC, hosts(Resource::Nproc)),
            (libc::RLIMIT_NOFILE, [MAX_DESCRIPTORS.min(policy.max_descriptors as u64); 2]),
            (libc::RLIMIT_MEMLOCK, [MAX_LOCKED.min(hosts(Resource::Memlock)[0]); 2]),
            (libc::RLIMIT_SIGPENDING, [MAX_QUEUED_SIGNALS; 2]),
            (libc::RLIMIT_MSGQUEUE, hosts(Resource::Msgqueue)),
            (libc::RLIMIT_NICE, [0; 2]),
            (libc::RLIMIT_RTPRIO, [0; 2]),
        ] {
            all[resource as usize] = limits;
        }
        Self(Arc::new(all))
    }

    /// The limit that is in force.
    pub fn of(&self, resource: u32) -> u64 {
        self.0[resource as usize][0]
    }

    /// Checks `RLIMIT_NPROC` for one more thread or process. Linux does not hold root to it.
    pub fn admit_task(&self, present: usize) -> Result<(), Errno> {
        let is_over = present as u64 >= self.of(libc::RLIMIT_NPROC);
        if is_over && !rustix::process::getuid().is_root() { Err(Errno::AGAIN) } else { Ok(()) }
    }

    pub fn all(&self) -> &[[u64; 2]; 16] {
        &self.0
    }
}

pub fn prlimit(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    [id, resource, new, old]: [u64; 4],
) -> Reply {
    if group.is_called(id) {
        return exchange_limit(machine, group, record, resource as u32, new, old);
    }
    match Pid::from_raw((id as i32).max(0)).map(test_kill_process) {
        None | Some(Err(Errno::SRCH)) => Err(Errno::SRCH.into()),
        _ => record.unsupported("another process's limits", Errno::PERM),
    }
}

fn exchange_limit(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    resource: u32,
    new: u64,
    old: u64,
) -> Reply {
    let before = *group.limits.0.get(resource as usize).ok_or(Errno::INVAL)?;
    if new != 0 {
        let [soft, hard]: [u64; 2] = machine.memory.read_value(new)?;
        match resource {
            _ if soft > hard => Err(Errno::INVAL.into()),
            libc::RLIMIT_STACK if hard > before[1] => past_policy(record, "stack"),
            libc::RLIMIT_NOFILE if hard > before[1] => past_policy(record, "max_descriptors"),
            _ if hard > before[1] => record.unsupported("raising a hard limit", Errno::PERM),
            libc::RLIMIT_STACK => resize_stack(machine, group, record, soft),
            libc::RLIMIT_CPU => limit_cpu_time(machine, group, [soft, hard]),
            _ => Ok(0),
        }?;
        Arc::make_mut(&mut group.limits.0)[resource as usize] = [soft, hard];
    }
    put(&mut machine.memory, old, &before)
}

fn past_policy(record: &mut Record, limit: &'static str) -> Reply {
    record.refuse(Refusal::Limit(limit));
    Err(Errno::PERM.into())
}

/// Moves the low end of the first thread's stack. What is in use stays, as under Linux.
fn resize_stack(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    size: u64,
) -> Reply {
    let (stack, threads) = (group.layout.stack.clone(), &group.threads);
    let cpu = threads.first().saved_cpu().unwrap_or(machine.cpu());
    let sp = Some(cpu.general[reg::SP]).filter(|sp| stack.contains(sp));
    let in_use =
        sp.map_or(stack.start, |sp| page_down(sp).saturating_sub(64 << 10).max(stack.start));
    let start = page_down(stack.end.saturating_sub(size)).min(in_use);
    let memory = &mut machine.memory;
    let rights = memory.table().at(stack.end - 1).map_or(Rights::WRITE, |top| top.rights);
    let moved = match start < stack.start {
        true => memory.protect(start..stack.start, rights),
        false => memory.map(Mapping::zeros(stack.start..start, Rights::empty())),
    };
    match moved {
        Ok(()) => group.layout.stack.start = start,
        Err(Denied::MemoryLimit) => return past_policy(record, "memory"),
        Err(_) => return past_policy(record, "stack"),
    }
    Ok(0)
}
