//! What a guest has been refused.

use rustix::io::Errno;

use super::Monitor;
use super::syscall::Reply;
use crate::Refusal;

impl Monitor {
    pub fn refusals(&self) -> &[Refusal] {
        self.record.refusals()
    }

    pub(super) fn refuse_process(&mut self) -> Reply {
        self.record.refuse(Refusal::Process);
        Err(Errno::PERM.into())
    }
}
