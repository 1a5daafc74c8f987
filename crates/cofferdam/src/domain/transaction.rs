//! Transactions: keeping what a guest has done, at the cost of the pages that it wrote.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::{Checkpoint, Domain, Health};
use crate::{Error, ErrorKind, Result};

impl Domain {
    /// Runs `body`, and [commits](Self::commit) if it returns `Ok`. An error, a panic or a commit
    /// that fails puts the domain back as it was before `body`.
    ///
    /// Calls within `body` see each other's effects, even in a transient domain.
    ///
    /// ```
    /// # use cofferdam::{Image, Ptr};
    /// let libc = Image::open("libc.so.6")?;
    /// let strlen = libc.function::<fn(Ptr<u8>) -> usize>("strlen")?;
    /// let mut domain = libc.spawn()?;
    ///
    /// let kept = domain.transaction(|domain| domain.copy_in_c_string("kept"))?;
    /// assert!(domain.transaction(|domain| domain.call(&strlen, (Ptr::null(),))).is_err());
    /// assert_eq!(domain.call(&strlen, (kept,))?, 4);
    /// # Ok::<(), cofferdam::Error>(())
    /// ```
    pub fn transaction<T, E: From<Error>>(
        &mut self,
        body: impl FnOnce(&mut Domain) -> Result<T, E>,
    ) -> Result<T, E> {
        self.check_may_save("begin a transaction")?;
        self.recover()?;
        if self.lifecycle.has_changed() {
            self.commit()?;
        }
        let was_transient = std::mem::take(&mut self.lifecycle.settings_mut().is_transient);
        self.lifecycle.begin_transaction();
        let outcome = catch_unwind(AssertUnwindSafe(|| body(self)));
        let is_whole = self.lifecycle.end_transaction();
        self.set_transient(was_transient);
        let outcome = outcome.unwrap_or_else(|panic| {
            self.abandon_transaction();
            resume_unwind(panic)
        });
        let kept = outcome.and_then(|output| {
            if is_whole { self.commit() } else { Err(interrupted()) }?;
            Ok(output)
        });
        kept.inspect_err(|_| self.abandon_transaction())
    }

    /// Makes the present state the one that rollbacks return to, as a
    /// [`checkpoint`](Self::checkpoint) does, but in time for the pages that have been written since
    /// the last commit or rollback. No other domain can be spawned from it.
    ///
    /// After a transient domain's call, this keeps what the call did.
    pub fn commit(&mut self) -> Result<()> {
        self.check_may_save("commit")?;
        let set_ups = self.lifecycle.checkpoint().set_ups.unrepeatable();
        let (stack, is_shared) = (self.lifecycle.runtime().stack, self.lifecycle.is_state_shared());
        let last = &self.lifecycle.state().monitor;
        let Some(saved) = self.monitor.save_changes(last, stack, is_shared)? else {
            let saved = self.monitor.save(stack)?;
            return self.go_on_from(saved, set_ups).map(drop);
        };
        let state = Arc::new(self.lifecycle.successor(saved));
        let (library, callbacks) =
            (self.lifecycle.library().clone(), self.callbacks.table().clone());
        self.lifecycle.advance_to(Checkpoint { library, state, callbacks, set_ups });
        if self.monitor.go_on_from_changes(&self.lifecycle.state().monitor).is_err() {
            // The state has been saved, so it is not lost if all of it can be mapped again.
            return self.reset();
        }
        self.start_epoch_after_saving();
        Ok(())
    }

    fn abandon_transaction(&mut self) {
        // A call that has failed has rolled back already. If this fails, the domain refuses calls.
        if self.lifecycle.has_changed() && self.lifecycle.health() != Health::Broken {
            let _ = self.reset();
        }
    }
}

fn interrupted() -> Error {
    let message = "the domain was rolled back in the midst of a transaction, so none of it is kept: \
                   return the error of the call that failed";
    Error::new(ErrorKind::InvalidInput, message)
}
