//! A call that waits keeps the files that it began with, even if another thread closes their
//! descriptors and the numbers go to other files.

// The kernel's own spelling of the calls is the one that readers will search for.
#![allow(non_upper_case_globals)]

use std::fmt;

use super::Files;
use super::description::Description;
use super::table::DescriptionId;
use crate::arch::linux::*;
use crate::monitor::syscall::{Reply, Stall, Syscall};

/// The file that one of a call's arguments led to.
#[derive(Clone)]
pub(in crate::monitor) struct Pin {
    argument: usize,
    id: DescriptionId,
    description: Description,
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pin").field(&self.argument).finish()
    }
}

/// Which arguments are descriptors, in the calls that can wait on theirs.
fn descriptor_arguments(number: i64) -> &'static [usize] {
    match number {
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_write | SYS_writev
        | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg
        | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_accept | SYS_accept4 | SYS_connect
        | SYS_vmsplice | SYS_fallocate | SYS_flock | SYS_fcntl | SYS_epoll_pwait => &[0],
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => &[0],
        SYS_sendfile | SYS_tee => &[0, 1],
        SYS_splice => &[0, 2],
        _ => &[],
    }
}

impl Files {
    /// Has `serve` answer the call. A file that has lost its number gets a spare one meanwhile.
    pub(super) fn with_pins(
        &mut self,
        call: &mut Syscall,
        serve: impl FnOnce(&mut Self, &mut Syscall) -> Option<Reply>,
    ) -> Option<Reply> {
        let (args, mut lent) = (call.args, Vec::new());
        for Pin { argument, id, description } in std::mem::take(&mut call.pins) {
            if self.state.table.slot(args[argument] as i32).map(|slot| slot.id) != Ok(id) {
                let spare = self.state.table.end().max(1 << 10);
                self.state_mut().table.reinstall(spare, id, description);
                call.args[argument] = spare as u64;
                lent.push(spare as i32);
            }
        }
        let reply = serve(self, call);
        if matches!(reply, Some(Err(Stall::Wait(_)))) {
            let pin = |&argument: &usize| {
                let (table, fd) = (&self.state.table, call.args[argument] as i32);
                Some(Pin {
                    argument,
                    id: table.slot(fd).ok()?.id,
                    description: table.get(fd).ok()?.clone(),
                })
            };
            call.pins = descriptor_arguments(call.number).iter().filter_map(pin).collect();
        }
        call.args = args;
        for spare in lent {
            let table = &mut self.state_mut().table;
            let closed = table.remove(spare);
            table.shrink();
            closed.inspect(|closed| self.locks.release_on_close(closed, &self.state.table));
        }
        reply
    }
}
