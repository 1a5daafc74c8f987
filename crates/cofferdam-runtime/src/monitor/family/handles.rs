//! Descriptors that stand for a domain's processes: `pidfd_open` and the calls that take its result.

use rustix::io::Errno;

use super::{Family, kill, wait};
use crate::memory::GuestMemory;
use crate::monitor::files::Request;
use crate::monitor::syscall::{Reply, Stall};

pub fn open(
    mut request: Request<'_, impl GuestMemory>,
    family: &mut Family,
    id: u64,
    flags: i32,
) -> Reply {
    if flags & !libc::O_NONBLOCK != 0 || id as i32 <= 0 {
        return Err(Errno::INVAL.into());
    }
    let (id, caller) = (id as u32, &mut *request.group);
    let has_ended = match family.find(caller, id).map(|process| process.id() == id) {
        Some(true) => false,
        Some(false) => return Err(Errno::INVAL.into()),
        None if family.zombies.iter().any(|zombie| zombie.id == id) => true,
        None if family.has_had(id) => return Err(Errno::SRCH.into()),
        None => {
            return request
                .record
                .unsupported("a handle on a process outside the domain", Errno::PERM);
        }
    };
    let event = request.prepare_process_handle(has_ended)?;
    request.install_process_handle(event, id, flags)
}

pub fn send_signal(request: Request<'_, impl GuestMemory>, family: &mut Family) -> Reply {
    let [fd, signal, info, flags, ..] = request.call.args;
    if flags as u32 != 0 {
        return request.record.unsupported("flags of pidfd_send_signal", Errno::INVAL);
    }
    let (id, _) = request.files.process_behind(fd as i32)?;
    let Request { memory, group, record, .. } = request;
    kill::send(
        memory,
        family,
        group,
        record,
        (id as i32, None),
        signal,
        (info != 0).then_some(info),
    )
}

/// `waitid`, which may name the child by a descriptor.
pub fn waitid(request: Request<'_, impl GuestMemory>, family: &mut Family) -> Reply {
    let (mut args, mut blocks) = (request.call.args, true);
    if args[0] as u32 == libc::P_PIDFD {
        let id;
        (id, blocks) = request.files.process_behind(args[1] as i32)?;
        (args[0], args[1]) = (libc::P_PID.into(), id.into());
    }
    match wait::waitid(request.memory, family, request.group, args) {
        Err(Stall::Wait(_)) if !blocks => Err(Errno::AGAIN.into()),
        reply => reply,
    }
}
