//! Resource limits. They are the guest's own, and the monitor enforces them.

use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

use crate::arch::{linux, reg};
use crate::memory::{Denied, GuestMemory, Mapping, Rights, page_down, page_up};
use crate::monitor::Monitor;
use crate::monitor::syscall::{Reply, Syscall};
use crate::{Policy, Refusal};

const NONE: u64 = libc::RLIM_INFINITY;

/// By how much a guest can extend its stack.
pub(crate) const STACK_RESERVE: u64 = 120 << 20;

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

    pub fn all(&self) -> &[[u64; 2]; 16] {
        &self.0
    }
}

impl Monitor {
    pub(super) fn serve_limits(&mut self, call: &Syscall) -> Option<Reply> {
        let [a, b, c, d, ..] = call.args;
        Some(match call.number {
            linux::SYS_getrlimit => self.exchange_limit(a as u32, 0, b),
            linux::SYS_setrlimit => self.exchange_limit(a as u32, b, 0),
            linux::SYS_prlimit64 if self.process.is_called(a) => {
                self.exchange_limit(b as u32, c, d)
            }
            linux::SYS_prlimit64 => match Pid::from_raw((a as i32).max(0)).map(test_kill_process) {
                None | Some(Err(Errno::SRCH)) => Err(Errno::SRCH.into()),
                _ => self.unsupported("another process's limits", Errno::PERM),
            },
            _ => return None,
        })
    }

    fn exchange_limit(&mut self, resource: u32, new: u64, old: u64) -> Reply {
        let before = *self.process.limits.0.get(resource as usize).ok_or(Errno::INVAL)?;
        if new != 0 {
            let [soft, hard]: [u64; 2] = self.machine.memory.read_value(new)?;
            match resource {
                _ if soft > hard => Err(Errno::INVAL.into()),
                libc::RLIMIT_STACK if hard > before[1] => self.past_policy("stack"),
                libc::RLIMIT_NOFILE if hard > before[1] => self.past_policy("max_descriptors"),
                _ if hard > before[1] => self.unsupported("raising a hard limit", Errno::PERM),
                libc::RLIMIT_STACK => self.resize_stack(soft),
                libc::RLIMIT_CPU => self.limit_cpu_time([soft, hard]),
                _ => Ok(0),
            }?;
            Arc::make_mut(&mut self.process.limits.0)[resource as usize] = [soft, hard];
        }
        self.put(old, &before)
    }

    fn past_policy(&mut self, limit: &'static str) -> Reply {
        self.record.refuse(Refusal::Limit(limit));
        Err(Errno::PERM.into())
    }

    /// Moves the low end of the first thread's stack. What is in use stays, as under Linux.
    fn resize_stack(&mut self, size: u64) -> Reply {
        let (stack, threads) = (self.process.layout.stack.clone(), &self.process.threads);
        let cpu = threads.all[0].cpu.as_deref().unwrap_or(self.machine.cpu());
        let sp = Some(cpu.general[reg::SP]).filter(|sp| stack.contains(sp));
        let in_use =
            sp.map_or(stack.start, |sp| page_down(sp).saturating_sub(64 << 10).max(stack.start));
        let start = page_down(stack.end.saturating_sub(size)).min(in_use);
        let memory = &mut self.machine.memory;
        let rights = memory.table().at(stack.end - 1).map_or(Rights::WRITE, |top| top.rights);
        let moved = match start < stack.start {
            true => memory.protect(start..stack.start, rights),
            false => memory.map(Mapping::zeros(stack.start..start, Rights::empty())),
        };
        match moved {
            Ok(()) => self.process.layout.stack.start = start,
            Err(Denied::MemoryLimit) => return self.past_policy("memory"),
            Err(_) => return self.past_policy("stack"),
        }
        Ok(0)
    }

    /// Checks `RLIMIT_AS` and `RLIMIT_DATA`, for this many more bytes of mappings.
    pub(in crate::monitor) fn check_memory_limits(
        &self,
        more: u64,
        is_data: bool,
    ) -> Result<(), Errno> {
        let (limits, layout, memory) =
            (&self.process.limits, &self.process.layout, &self.machine.memory);
        let mapped = || memory.table().all().iter().map(Mapping::len).sum::<u64>();
        let data = || memory.charged();
        // Linux counts only the part of the stack that has been used, which is seldom much.
        let passes = |resource, used: &dyn Fn() -> u64, stack_start| {
            let limit = limits.of(resource);
            limit != NONE
                && used().saturating_sub(layout.stack.end - stack_start).saturating_add(more)
                    > limit
        };
        match passes(libc::RLIMIT_AS, &mapped, layout.stack_reserve)
            || (is_data && passes(libc::RLIMIT_DATA, &data, layout.stack.start))
        {
            true => Err(Errno::NOMEM),
            false => Ok(()),
        }
    }
}
