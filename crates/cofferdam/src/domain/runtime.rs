//! Keeping the guest's C library in step with the host's: the same time zone and locale, and
//! streams that are flushed. Natively, a library gets these by sharing one C library with its host.

use std::time::Duration;

use cofferdam_os::signals;
use cofferdam_runtime::elf::Import;
use cofferdam_runtime::monitor::Deadline;
use cofferdam_runtime::policy::HostState;

use super::{Domain, Health};
use crate::Result;
use crate::image::Argument;

/// How long a guest with no timeout may take over its exit handlers.
const TIME_TO_EXIT: Duration = Duration::from_secs(5);

impl Domain {
    /// Gives the guest the host's present time zone and locale.
    #[cold]
    pub(super) fn follow_host(&mut self) -> Result<()> {
        if self.callbacks.is_running() {
            return Ok(());
        }
        let (old, mut new) = (
            self.lifecycle.host().inherited.clone(),
            HostState::now(&self.lifecycle.library().policy),
        );
        if new.inherited == old {
            new.inherited = old;
        } else {
            self.monitor.wake()?;
            self.monitor.begin(Deadline::after(self.lifecycle.settings().timeout))?;
            let followed =
                self.lifecycle.runtime().inherit(&mut self.monitor, &old, &new.inherited);
            followed.map_err(|error| self.fail(error))?;
        }
        self.lifecycle.set_host(new);
        Ok(())
    }

    /// Flushes the guest's streams and checks its refusals, after an outermost call has returned.
    /// The stack above `top` may hold that call's result.
    #[cold]
    pub(super) fn finish_call(&mut self, top: u64) -> Result<()> {
        let has_streams = self.lifecycle.runtime().flush(&mut self.monitor, top)?;
        self.monitor.finish_call(has_streams)
    }

    /// Runs the guest's exit handlers and destructors, if it may have buffered output of its own.
    /// The domain then needs a rollback.
    pub(super) fn run_exit_handlers(&mut self) {
        let is_writing = self.monitor.needs_slow_path() || self.monitor.is_writing_a_file();
        if !is_writing
            || self.lifecycle.health() != Health::Ready
            || self.callbacks.is_running()
            || self.lifecycle.stats().calls.get() == 0
        {
            return;
        }
        self.lifecycle.spend();
        signals::check::now();
        let (monitor, runtime) = (&mut self.monitor, self.lifecycle.runtime());
        // Success ends as an exit, which is an error too. No caller is left to report a failure to.
        let _ = monitor.wake().and_then(|()| {
            monitor
                .begin(Deadline::after(self.lifecycle.settings().timeout.or(Some(TIME_TO_EXIT))))?;
            if runtime.flush(monitor, runtime.stack)? || monitor.is_writing_a_file() {
                runtime.call(monitor, Import::Exit, &[Argument::Word(0)])?;
            }
            Ok(())
        });
    }
}
