//! What a library would have had from sharing its host's C library: the same time zone and locale,
//! and streams that are written out in the end.

use std::sync::Arc;
use std::time::Duration;

use super::{Domain, Health};
use crate::Result;
use crate::elf::Import;
use crate::image::Argument;
use crate::monitor::Deadline;
use crate::policy::HostState;

/// How long a guest with no timeout may take over its exit handlers.
const TIME_TO_EXIT: Duration = Duration::from_secs(5);

impl Domain {
    #[cold]
    pub(super) fn follow_host(&mut self) -> Result<()> {
        if self.depth > 0 {
            return Ok(());
        }
        let (old, mut new) = (self.host.inherited.clone(), HostState::now(&self.library.policy));
        if new.inherited == old {
            new.inherited = old;
        } else {
            self.monitor.wake()?;
            self.monitor.begin(Deadline::after(self.timeout))?;
            let followed = self.base.runtime.inherit(&mut self.monitor, &old, &new.inherited);
            followed.map_err(|error| self.fail(error))?;
        }
        self.host = Arc::new(new);
        Ok(())
    }

    /// Comes after an outermost call that has returned. What that left on the stack is above `top`.
    #[cold]
    pub(super) fn finish_call(&mut self, top: u64) -> Result<()> {
        let has_streams = self.base.runtime.flush(&mut self.monitor, top)?;
        self.monitor.finish_call(has_streams)
    }

    /// Runs the guest's exit handlers and destructors, if it may have buffered output of its own.
    /// The domain then needs a rollback.
    pub(super) fn run_exit_handlers(&mut self) {
        let is_writing = self.monitor.needs_slow_path() || self.monitor.is_writing_a_file();
        if !is_writing
            || self.health != Health::Ready
            || self.depth > 0
            || self.tally.calls.is_zero()
        {
            return;
        }
        self.health = Health::Spent;
        crate::sys::signal_check::now();
        let (monitor, runtime) = (&mut self.monitor, self.base.runtime);
        // It ends as an exit, and nobody is left to hear of any other ending.
        let _ = monitor.wake().and_then(|()| {
            monitor.begin(Deadline::after(self.timeout.or(Some(TIME_TO_EXIT))))?;
            if runtime.flush(monitor, runtime.stack)? || monitor.is_writing_a_file() {
                runtime.call(monitor, Import::Exit, &[Argument::Word(0)])?;
            }
            Ok(())
        });
    }
}
