//! Ending a call before its deadline.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::monitor::Heartbeat;
use cofferdam_runtime::monitor::alarm::Alarm;

use super::Domain;
use crate::Result;

impl Domain {
    /// A handle through which another thread can end a call.
    pub fn canceller(&mut self) -> Result<Canceller> {
        self.lifecycle.note_canceller();
        Ok(Canceller(self.monitor.control_mut().alarm().clone()))
    }

    /// Has calls stop about once a `period` to run `goes_on`, on the calling thread. If it returns
    /// `false`, the call fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    ///
    /// An interpreter runs its signal handlers there. `goes_on` may use other domains.
    pub fn set_heartbeat(&mut self, period: Duration, goes_on: fn() -> bool) -> Result<()> {
        self.monitor.control_mut().set_heartbeat(Heartbeat::every(period, goes_on));
        Ok(())
    }

    /// Puts the domain out of reach of the [`Canceller`]s that it has given out.
    pub(crate) fn disown_cancellers(&mut self) {
        if self.lifecycle.take_has_given_canceller() {
            let alarm = self.monitor.control_mut().alarm();
            match Arc::strong_count(alarm) {
                1 => alarm.forget_cancellation(),
                _ => self.monitor.control_mut().adopt_alarm(Alarm::new()),
            }
        }
    }
}

/// Ends a [`Domain`]'s call from another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<Alarm>);

impl Canceller {
    /// Makes the call in progress, or else the next one, fail with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    ///
    /// Calls that its callbacks make, in any domain, fail too. Host code is not interrupted.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Makes the call in progress fail, and every later one, until [`withdraw`](Self::withdraw).
    pub fn cancel_all(&self) {
        self.0.cancel_all();
    }

    /// Takes back a cancellation that no call has met yet.
    pub fn withdraw(&self) {
        self.0.forget_cancellation();
    }
}
