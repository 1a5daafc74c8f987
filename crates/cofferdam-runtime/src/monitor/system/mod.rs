//! Questions about the process and the machine, and requests that concern only the guest.

mod exec;
mod identity;
mod limits;
mod scheduling;
mod usage;

use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

pub(super) use self::limits::Limits;
pub(crate) use self::limits::STACK_RESERVE;
pub(super) use self::usage::{Usage, memory_figures, ticks};
use super::syscall::{Reply, Syscall, Wait};
use super::threads::Name;
use super::{Monitor, Role};
use crate::arch::linux;
use crate::memory::{Bounce, GuestMemory};

const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;

/// A longer `getrandom` lets the scheduler run after each piece of this size.
const RANDOM_PIECE: u64 = 1 << 20;

const ROBUST_LIST_BYTES: u64 = 24;

/// The commands of `membarrier` that concern only the caller's own threads.
const BARRIERS: i32 = libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED
    | libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED
    | libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE
    | libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE;

impl Monitor {
    pub(super) fn serve_system(&mut self, call: &mut Syscall) -> Option<Reply> {
        let [a, b, c, ..] = call.args;
        Some(match call.number {
            linux::SYS_set_tid_address => {
                self.thread_mut().clear_on_exit = a;
                Ok(self.thread().into())
            }
            linux::SYS_set_robust_list if b != ROBUST_LIST_BYTES => Err(Errno::INVAL.into()),
            linux::SYS_set_robust_list => {
                self.thread_mut().robust_list = a;
                Ok(0)
            }
            linux::SYS_get_robust_list if a as u32 == 0 => {
                let head = self.thread_mut().robust_list;
                self.put(b, &head).and(self.put(c, &ROBUST_LIST_BYTES))
            }
            linux::SYS_arch_prctl if a == ARCH_SET_FS => {
                self.machine.cpu_mut().thread_pointer = b;
                Ok(0)
            }
            linux::SYS_arch_prctl if a == ARCH_GET_FS => {
                self.put(b, &{ self.machine.cpu().thread_pointer })
            }
            linux::SYS_prctl => self.prctl(a as i32, b),
            // Threads take turns, so each has passed a barrier before another runs.
            linux::SYS_membarrier => match a as i32 {
                libc::MEMBARRIER_CMD_QUERY => Ok(BARRIERS as u64),
                command if command.count_ones() == 1 && command & BARRIERS != 0 => Ok(0),
                _ => self.unsupported("a barrier in other processes", Errno::INVAL),
            },

            linux::SYS_getrandom => self.getrandom(call),
            linux::SYS_uname => self.put(a, &uname()),

            // The C library tries these at every start, and does without.
            linux::SYS_rseq | linux::SYS_clone3 => Err(Errno::NOSYS.into()),
            linux::SYS_arch_prctl if call.from_loader => Err(Errno::INVAL.into()),
            linux::SYS_arch_prctl => self.unsupported("that request of arch_prctl", Errno::INVAL),

            linux::SYS_wait4 | linux::SYS_waitid => Err(Errno::CHILD.into()),
            linux::SYS_fork | linux::SYS_vfork => self.refuse_process(),
            _ => {
                return (self.serve_identity(call))
                    .or_else(|| self.serve_limits(call))
                    .or_else(|| self.serve_usage(call))
                    .or_else(|| self.serve_scheduling(call));
            }
        })
    }

    fn prctl(&mut self, option: i32, value: u64) -> Reply {
        use rustix::process::{self, DumpableBehavior, Signal};
        let is_owner = self.process.role == Role::Owner;
        match option {
            libc::PR_SET_NAME => {
                let byte = |index| self.machine.memory.read_value::<u8>(value.wrapping_add(index));
                let bytes = (0..15).map(byte).take_while(|byte| *byte != Ok(0));
                self.thread_mut().name = Name::new(&bytes.collect::<Result<Vec<_>, _>>()?);
                Ok(0)
            }
            libc::PR_GET_NAME => self.put(value, &{ self.process.threads.running().name.0 }),
            // No guest gains privileges by running a program.
            libc::PR_SET_NO_NEW_PRIVS if value == 1 => Ok(0),
            libc::PR_GET_NO_NEW_PRIVS => Ok(1),
            libc::PR_GET_DUMPABLE => Ok(process::dumpable_behavior()? as u64),
            libc::PR_SET_DUMPABLE if value == process::dumpable_behavior()? as u64 => Ok(0),
            libc::PR_SET_DUMPABLE if is_owner && value <= 1 => {
                process::set_dumpable_behavior(DumpableBehavior::try_from(value as i32)?)?;
                Ok(0)
            }
            libc::PR_GET_PDEATHSIG => {
                self.put(value, &process::parent_process_death_signal()?.map_or(0, Signal::as_raw))
            }
            libc::PR_SET_PDEATHSIG if is_owner => {
                let signal =
                    (value != 0).then(|| Signal::from_named_raw(value as i32).ok_or(Errno::INVAL));
                process::set_parent_process_death_signal(signal.transpose()?)?;
                Ok(0)
            }
            libc::PR_CAPBSET_READ => {
                let bit =
                    1u64.checked_shl(value.try_into().unwrap_or(u32::MAX)).ok_or(Errno::INVAL)?;
                let capability = rustix::thread::CapabilitySet::from_bits_retain(bit);
                Ok(rustix::thread::capability_is_in_bounding_set(capability)?.into())
            }
            _ => self.unsupported("that option of prctl", Errno::INVAL),
        }
    }

    fn getrandom(&mut self, call: &mut Syscall) -> Reply {
        let [address, length, flags, ..] = call.args;
        let flags = GetRandomFlags::from_bits_retain(flags as u32);
        let (done, length) = (call.transferred, length.min(i32::MAX as u64));
        let mut bytes = Bounce::new((length - done).min(RANDOM_PIECE) as usize);
        let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], flags))?;
        self.machine.memory.write(address.wrapping_add(done), &bytes[..filled])?;
        call.transferred += filled as u64;
        if call.transferred < length { Err(Wait::a_moment().into()) } else { Ok(length) }
    }
}

fn uname() -> [[u8; 65]; 6] {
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
