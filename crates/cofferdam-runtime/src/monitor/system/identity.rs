//! The ids of the user and the groups.

use rustix::io::Errno;
use rustix::process;

use crate::memory::GuestMemory;
use crate::monitor::record::Record;
use crate::monitor::syscall::{Reply, put};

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
