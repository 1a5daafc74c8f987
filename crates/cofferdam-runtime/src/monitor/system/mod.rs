//! System calls about the process and the machine: ids, limits, priorities and the like.

pub(super) mod identity;
pub(super) mod limits;
pub(super) mod scheduling;

use rustix::io::Errno;
use rustix::rand::GetRandomFlags;

pub(super) use self::limits::Limits;
use super::syscall::{Reply, Syscall, Wait, put};
use super::threads::{ThreadGroup, ThreadName};
use super::{Record, Role};
use crate::engine::Machine;
use crate::memory::{Bounce, GuestMemory};

const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;

/// A longer `getrandom` lets the scheduler run after each piece of this size.
const RANDOM_PIECE: u64 = 1 << 20;

/// The commands of `membarrier` that concern only the caller's own threads.
const BARRIERS: i32 = libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED
    | libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED
    | libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE
    | libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE;

pub(super) fn arch_prctl(machine: &mut Machine, record: &mut Record, call: &Syscall) -> Reply {
    let ([request, argument, ..], present) = (call.args, machine.cpu().thread_pointer);
    match request {
        ARCH_SET_FS => {
            machine.cpu_mut().thread_pointer = argument;
            Ok(0)
        }
        ARCH_GET_FS => put(&mut machine.memory, argument, &present),
        // The dynamic loader probes for features at every start, which is not worth a report.
        _ if call.from_loader => Err(Errno::INVAL.into()),
        _ => record.unsupported("that request of arch_prctl", Errno::INVAL),
    }
}

/// Does nothing: the other threads have been recalled, and so each has passed a barrier.
pub(super) fn membarrier(record: &mut Record, command: i32) -> Reply {
    match command {
        libc::MEMBARRIER_CMD_QUERY => Ok(BARRIERS as u64),
        _ if command.count_ones() == 1 && command & BARRIERS != 0 => Ok(0),
        _ => record.unsupported("a barrier in other processes", Errno::INVAL),
    }
}

pub(super) fn prctl(
    memory: &mut impl GuestMemory,
    group: &mut ThreadGroup,
    record: &mut Record,
    option: i32,
    value: u64,
) -> Reply {
    use rustix::process::{self, DumpableBehavior, Signal};
    let is_owner = group.role() == Role::Owner;
    match option {
        libc::PR_SET_NAME => {
            let byte = |index| memory.read_value::<u8>(value.wrapping_add(index));
            let bytes = (0..15).map(byte).take_while(|byte| *byte != Ok(0));
            group.threads.running_mut().name =
                ThreadName::new(&bytes.collect::<Result<Vec<_>, _>>()?);
            Ok(0)
        }
        libc::PR_GET_NAME => put(memory, value, &group.threads.running().name.0),
        // No guest gains privileges by running a program.
        libc::PR_SET_NO_NEW_PRIVS if value == 1 => Ok(0),
        libc::PR_GET_NO_NEW_PRIVS => Ok(1),
        libc::PR_GET_DUMPABLE => Ok(process::dumpable_behavior()? as u64),
        libc::PR_SET_DUMPABLE if value == process::dumpable_behavior()? as u64 => Ok(0),
        libc::PR_SET_DUMPABLE if is_owner && value <= 1 => {
            process::set_dumpable_behavior(DumpableBehavior::try_from(value as i32)?)?;
            Ok(0)
        }
        libc::PR_GET_PDEATHSIG if !group.kin.is_first() => {
            put(memory, value, &group.kin.death_signal)
        }
        libc::PR_SET_PDEATHSIG if !group.kin.is_first() => {
            group.kin.death_signal = if value == 0 { 0 } else { super::signals::valid(value)? };
            Ok(0)
        }
        libc::PR_GET_PDEATHSIG => {
            put(memory, value, &process::parent_process_death_signal()?.map_or(0, Signal::as_raw))
        }
        libc::PR_SET_PDEATHSIG if is_owner => {
            let signal =
                (value != 0).then(|| Signal::from_named_raw(value as i32).ok_or(Errno::INVAL));
            process::set_parent_process_death_signal(signal.transpose()?)?;
            Ok(0)
        }
        libc::PR_CAPBSET_READ => {
            let bit = 1u64.checked_shl(value.try_into().unwrap_or(u32::MAX)).ok_or(Errno::INVAL)?;
            let capability = rustix::thread::CapabilitySet::from_bits_retain(bit);
            Ok(rustix::thread::capability_is_in_bounding_set(capability)?.into())
        }
        _ => record.unsupported("that option of prctl", Errno::INVAL),
    }
}

pub(super) fn getrandom(memory: &mut impl GuestMemory, call: &mut Syscall) -> Reply {
    let [address, length, flags, ..] = call.args;
    let flags = GetRandomFlags::from_bits_retain(flags as u32);
    let (done, length) = (call.transferred, length.min(i32::MAX as u64));
    let mut bytes = Bounce::new((length - done).min(RANDOM_PIECE) as usize);
    let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))?;
    memory.write(address.wrapping_add(done), &bytes[..filled])?;
    call.transferred += filled as u64;
    if call.transferred < length { Err(Wait::a_moment().into()) } else { Ok(length) }
}

pub(super) fn uname() -> [[u8; 65]; 6] {
    let host = rustix::system::uname();
    [
        host.sysname(),
        host.nodename(),
        host.release(),
        host.version(),
        host.machine(),
        host.domainname(),
    ]
    .map(|text| {
        let mut field = [0; 65];
        field.iter_mut().zip(text.to_bytes()).take(64).for_each(|(to, from)| *to = *from);
        field
    })
}
