//! The system calls that start and end threads.

use rustix::io::Errno;

use super::{RunState, Saved, Thread, ThreadGroup, Threads, fresh_id, robust};
use crate::arch::{linux, reg};
use crate::engine::{Machine, Memory};
use crate::memory::{GuestMemory, Mapping, PAGE, Rights};
use crate::monitor::ending::Ending;
use crate::monitor::family::Fork;
use crate::monitor::mappings::{find_room, note_denial};
use crate::monitor::record::Record;
use crate::monitor::signals::ThreadSignals;
use crate::monitor::syscall::{Reply, Stall};
use crate::{Policy, Refusal};

/// What a new thread must share with the others. The monitor cannot separate any of these.
const SHARED: i32 =
    libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
const OPTIONAL: i32 = libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_SETTID
    | libc::CLONE_CHILD_CLEARTID
    | libc::CLONE_SYSVSEM
    | libc::CLONE_DETACHED
    | libc::CSIGNAL;

pub fn clone(
    machine: &mut Machine,
    group: &mut ThreadGroup,
    record: &mut Record,
    policy: &Policy,
    arguments: [u64; 6],
) -> Reply {
    let [flags, stack, parent_id, child_id, tls] = linux::clone_arguments(arguments);
    let (has, threads) = (|flag: i32| flags & flag as u64 != 0, &mut group.threads);
    if !has(libc::CLONE_THREAD) {
        return Err(Stall::Fork(Fork { flags: flags as i32, stack, parent_id, child_id, tls }));
    }
    if flags as i32 & !OPTIONAL != SHARED {
        return record.unsupported("a thread that shares less than others do", Errno::INVAL);
    }
    if threads.len() >= policy.max_threads {
        record.refuse(Refusal::Limit("max_threads"));
        return Err(Errno::AGAIN.into());
    }
    group.limits.admit_task(threads.len())?;
    let id = loop {
        let id = fresh_id();
        if threads.find(id).is_none() {
            break id;
        }
    };
    for (flag, address) in
        [(libc::CLONE_PARENT_SETTID, parent_id), (libc::CLONE_CHILD_SETTID, child_id)]
    {
        if has(flag) {
            machine.memory.write_value(address, &id)?;
        }
    }
    let mut new_shelf = || {
        let page = find_room(&machine.memory, &group.layout, 0, PAGE, u64::MAX)?;
        machine.memory.map(Mapping::zeros(page.clone(), Rights::READ | Rights::WRITE))?;
        Ok(page.start)
    };
    let mut new_shelf = || {
        policy.is_private.then(&mut new_shelf).transpose().map_err(|why| note_denial(record, why))
    };
    if threads.running().shelf.is_none() {
        threads.running_mut().shelf = new_shelf()?;
    }
    let shelf = new_shelf()?;
    let mut cpu = machine.cpu().clone();
    (cpu.general[reg::RESULT], cpu.general[reg::SP]) = (0, stack);
    if has(libc::CLONE_SETTLS) {
        cpu.thread_pointer = tls;
    }
    let parent = threads.running();
    threads.all.push(Thread {
        id,
        name: parent.name,
        cpu: Some(Saved::new(&cpu, shelf, &mut machine.memory)?),
        shelf,
        forbidden_cpus: parent.forbidden_cpus,
        signals: ThreadSignals::blocking(parent.signals.blocked()),
        clear_on_exit: if has(libc::CLONE_CHILD_CLEARTID) { child_id } else { 0 },
        ..Thread::default()
    });
    group.request_rearm();
    Ok(id.into())
}

/// Ends the running thread, and with the last thread the process.
pub fn exit(memory: &mut Memory, threads: &mut Threads, status: i32) -> Reply {
    if threads.len() == 1 {
        return Err(Ending::Exited(status).into());
    }
    robust::abandon(memory, threads, threads.running);
    threads.set_state(RunState::Gone);
    let address = threads.running().clear_on_exit;
    if memory.write_value(address, &0u32).is_ok() {
        threads.wake(address, 1, u32::MAX);
    }
    Err(Stall::NoResult)
}

pub fn set_tid_address(threads: &mut Threads, address: u64) -> Reply {
    threads.running_mut().clear_on_exit = address;
    Ok(threads.running_id().into())
}
