//! The ids of the process, its group and session, its user and its groups.

use cofferdam_os::thread::group_and_session;
use rustix::io::Errno;
use rustix::process::{self, Pid};

use crate::memory::GuestMemory;
use crate::monitor::Role;
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, put};
use crate::monitor::threads::ThreadGroup;

/// Fails unless `id` means the guest's own process.
fn check_own(group: &mut ThreadGroup, record: &mut Record, id: u64) -> Result<(), Errno> {
    match group.is_called(id) {
        true => Ok(()),
        false => record.unsupported("another process's group or session", Errno::PERM),
    }
}

pub fn getpgid(group: &mut ThreadGroup, record: &mut Record, id: u64) -> Reply {
    check_own(group, record, id)?;
    Ok(group_and_session()[0])
}

pub fn getsid(group: &mut ThreadGroup, record: &mut Record, id: u64) -> Reply {
    check_own(group, record, id)?;
    Ok(group_and_session()[1])
}

pub fn setpgid(group: &mut ThreadGroup, record: &mut Record, id: u64, wanted: i32) -> Reply {
    check_own(group, record, id)?;
    let wanted = if wanted == 0 { group.id() as i32 } else { wanted };
    match group.role() {
        _ if wanted < 0 => Err(Errno::INVAL.into()),
        _ if wanted as u64 == group_and_session()[0] => Ok(0),
        Role::Owner => Ok(process::setpgid(None, Pid::from_raw(wanted)).map(|()| 0)?),
        _ => record.unsupported("changing the host's process group", Errno::PERM),
    }
}

pub fn setsid(role: Role, record: &mut Record) -> Reply {
    match role {
        Role::Owner => Ok(Pid::as_raw(Some(process::setsid()?)) as u64),
        _ => record.unsupported("changing the host's session", Errno::PERM),
    }
}

/// The host's real and effective user ids.
pub fn users() -> [u32; 2] {
    [process::getuid().as_raw(), process::geteuid().as_raw()]
}

/// The host's real and effective group ids.
pub fn groups() -> [u32; 2] {
    [process::getgid().as_raw(), process::getegid().as_raw()]
}

/// Stores the real, effective and saved ids.
pub fn get_ids(
    memory: &mut impl GuestMemory,
    addresses: [u64; 3],
    [real, effective]: [u32; 2],
) -> Reply {
    let mut ids = addresses.into_iter().zip([real, effective, effective]);
    ids.try_fold(0, |_, (address, id)| put(memory, address, &id))
}

/// Accepts only the present id. Many programs set that, and give up if they cannot.
pub fn set_ids(record: &mut Record, wanted: &[u64], [_, effective]: [u32; 2]) -> Reply {
    const UNCHANGED: u32 = u32::MAX;
    match wanted.iter().all(|&id| [effective, UNCHANGED].contains(&(id as u32))) {
        true => Ok(0),
        false => record.unsupported("changing the user or group", Errno::PERM),
    }
}

pub fn getgroups(memory: &mut impl GuestMemory, room: i32, address: u64) -> Reply {
    let groups: Vec<u32> = process::getgroups()?.iter().map(|group| group.as_raw()).collect();
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => memory.write(address, bytemuck::cast_slice(&groups))?,
        _ => return Err(Errno::INVAL.into()),
    }
    Ok(groups.len() as u64)
}
