//! A call that waits keeps the files that it began with, even if another thread closes their
//! descriptors and the numbers go to other files.

use std::fmt;

use rustix::io::Errno;

use super::description::Description;
use super::table::DescriptionId;
use crate::memory::GuestMemory;
use crate::monitor::files::Files;
use crate::monitor::files::request::{Request, again_at_once};
use crate::monitor::syscall::{Reply, Stall};

/// The open file that one of a waiting call's arguments led to.
#[derive(Clone)]
pub struct HeldFile {
    argument: usize,
    id: DescriptionId,
    description: Description,
}

impl fmt::Debug for HeldFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HeldFile").field(&self.argument).finish()
    }
}

impl<M: GuestMemory> Request<'_, M> {
    /// Answers the call. A held file that has lost its number gets a spare one meanwhile.
    pub fn serve(mut self) -> Reply {
        let (args, mut lent) = (self.call.args, Vec::new());
        for HeldFile { argument, id, description } in std::mem::take(&mut self.call.held) {
            if self.table().entry(args[argument] as i32).map(|entry| entry.id) != Ok(id) {
                let spare = self.table().end().max(1 << 10);
                self.table_mut().reinstall(spare, id, description);
                self.call.args[argument] = spare as u64;
                lent.push(spare as i32);
            }
        }
        let reply = match self.dispatch() {
            // The signal was the host's or the watchdog's, so the guest must not hear of it.
            Err(Stall::Failed(Errno::INTR)) => Err(again_at_once()),
            reply => reply,
        };
        if matches!(reply, Err(Stall::Wait(_))) {
            let hold = |&argument: &usize| {
                let (table, fd) = (self.table(), self.call.args[argument] as i32);
                let (id, description) = (table.entry(fd).ok()?.id, table.get(fd).ok()?.clone());
                Some(HeldFile { argument, id, description })
            };
            self.call.held = self.call.held_arguments().iter().filter_map(hold).collect();
        }
        self.call.args = args;
        for spare in lent {
            let closed = self.table_mut().remove(spare);
            self.table_mut().shrink();
            let Files { locks, state, .. } = self.files;
            closed.inspect(|closed| locks.release_on_close(closed, &state.table));
        }
        reply
    }
}
