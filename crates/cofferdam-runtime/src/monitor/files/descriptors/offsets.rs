//! The positions of files that have been written, which a rollback leaves where they are.
//!
//! What was written stays in the file, and the checkpoint's position would lead over it.

use std::sync::Arc;

use cofferdam_os::fork;
use rustix::fs::OFlags;

use super::description::Description;
use crate::monitor::files::Files;

impl Description {
    /// True if writes go to the end. Natively a fork's two sides share a position, and here each
    /// has its own. So a position that has always been at the end appends after a fork.
    pub fn appends(&self) -> bool {
        self.flags.contains(OFlags::APPEND)
            || self.at_end_since.is_some_and(|it| it != fork::count())
    }
}

impl Files {
    /// Sets the position of a descriptor that has just been written up to there.
    pub(in crate::monitor::files) fn advance_past_write(
        &mut self,
        fd: i32,
        offset: u64,
    ) -> rustix::io::Result<()> {
        self.state_mut().table.get_mut(fd)?.offset = offset;
        let id = self.state.table.entry(fd)?.id;
        if self.origin.as_ref().is_some_and(|origin| origin.table.is_open(id)) {
            self.written.entry(id).and_modify(|end| *end = offset.max(*end)).or_insert(offset);
        }
        Ok(())
    }

    pub fn roll_back(&mut self, checkpoint: &Self) {
        let old = std::mem::replace(self, checkpoint.instantiate());
        if old.origin.is_some_and(|origin| Arc::ptr_eq(&origin, &self.state)) {
            for (&id, &end) in &old.written {
                let Some(open) = self.state_mut().table.description_mut(id) else { continue };
                let status = open.host().and_then(|host| rustix::fs::fstat(&host.fd).ok());
                let end = end.max(open.offset);
                open.offset = status.map_or(end, |status| end.min(status.st_size as u64));
            }
            self.written = old.written;
        }
    }
}
