//! Process groups and sessions. The first process has the host's, and those of the others exist only
//! in the monitor.

use rustix::io::Errno;
use rustix::process::{self, Pid};

use super::{Family, Ids, Kin};
use crate::monitor::Role;
use crate::monitor::record::Record;
use crate::monitor::syscall::Reply;
use crate::monitor::threads::ThreadGroup;

/// The process group and the session of the process with this id, or of the caller.
pub fn group_and_session(
    family: &mut Family,
    caller: &mut ThreadGroup,
    record: &mut Record,
    id: u64,
) -> Result<[u32; 2], Errno> {
    let id = if id as u32 == 0 { caller.id() } else { id as u32 };
    let zombie = family.zombies.iter().find(|zombie| zombie.id == id).map(|zombie| zombie.kin);
    match zombie.or_else(|| family.find(caller, id).map(|process| process.kin)) {
        Some(kin) => Ok(kin.group_and_session()),
        None if family.has_had(id) => Err(Errno::SRCH),
        None => {
            record.unsupported("the group or session of a process outside the domain", Errno::PERM)
        }
    }
}

pub fn setpgid(
    family: &mut Family,
    caller: &mut ThreadGroup,
    record: &mut Record,
    id: u64,
    wanted: i32,
) -> Reply {
    let (own, [_, session]) = (caller.id(), caller.kin.group_and_session());
    let id = if caller.is_called(id) { own } else { id as u32 };
    let wanted = if wanted == 0 { id } else { u32::try_from(wanted).map_err(|_| Errno::INVAL)? };
    let exists = family.any_kin(caller, |kin| kin.group_and_session() == [wanted, session]);
    if id == own && caller.kin.is_first() {
        return match caller.role() {
            _ if wanted == caller.kin.group_and_session()[0] => Ok(0),
            Role::Owner => Ok(process::setpgid(None, Pid::from_raw(wanted as i32)).map(|()| 0)?),
            _ => record.unsupported("changing the host's process group", Errno::PERM),
        };
    }
    let zombie = family.zombies.iter().position(|zombie| zombie.id == id);
    let kin = match zombie {
        Some(index) => &mut family.zombies[index].kin,
        None => &mut family.find(caller, id).ok_or(Errno::SRCH)?.kin,
    };
    match &mut kin.ids {
        Some(ids) if id != own && ids.parent != own => Err(Errno::SRCH),
        Some(ids) if ids.session != session || ids.session == id => Err(Errno::PERM),
        Some(_) if id != own && kin.has_run_program => Err(Errno::ACCESS),
        Some(_) if wanted != id && !exists => Err(Errno::PERM),
        Some(ids) => {
            ids.group = wanted;
            Ok(())
        }
        None => Err(Errno::SRCH),
    }?;
    Ok(0)
}

pub fn setsid(family: &mut Family, caller: &mut ThreadGroup, record: &mut Record) -> Reply {
    let own = caller.id();
    match (caller.kin.ids, caller.role()) {
        (None, Role::Owner) => Ok(Pid::as_raw(Some(process::setsid()?)) as u64),
        (None, _) => record.unsupported("changing the host's session", Errno::PERM),
        _ if family.any_kin(caller, |kin| kin.group_and_session()[0] == own) => {
            Err(Errno::PERM.into())
        }
        (Some(ids), _) => {
            caller.kin.ids = Some(Ids { group: own, session: own, ..ids });
            Ok(own.into())
        }
    }
}

impl Family {
    /// True if `test` holds for some process, even one that has ended.
    fn any_kin(&mut self, current: &mut ThreadGroup, test: impl Fn(&Kin) -> bool) -> bool {
        self.zombies.iter().any(|zombie| test(&zombie.kin))
            || self.living(current).any(|process| test(&process.kin))
    }
}
