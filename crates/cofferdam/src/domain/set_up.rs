//! Checkpoints that can be made again, after the fault budget has had the image reloaded.

use std::any::{Any, type_name};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::monitor::Enclosure;

use super::callback::panic_message;
use super::{Checkpoint, Domain};
use crate::image::LoadLease;
use crate::{Error, ErrorKind, Result};

type Output = Arc<dyn Any + Send + Sync>;

type Body = dyn Fn(&mut Domain) -> Result<Output> + Send + Sync;

/// One use of [`Domain::set_up`].
#[derive(Clone)]
pub(super) struct Step {
    body: Arc<Body>,
    /// The domain's timeout during the first run. A later one, for requests, may be far too short.
    timeout: Option<Duration>,
}

/// The set-ups that have led from the image to a checkpoint, oldest first.
#[derive(Clone)]
pub(super) struct SetUps {
    /// `None` if a plain checkpoint came in between, so that the steps alone do not make the state.
    steps: Option<Arc<[Step]>>,
    outputs: Arc<[Output]>,
}

impl SetUps {
    pub fn none() -> Self {
        Self { steps: Some(Arc::default()), outputs: Arc::default() }
    }

    pub fn steps(&self) -> Option<&Arc<[Step]>> {
        self.steps.as_ref()
    }

    /// The same outputs, for a checkpoint that cannot be made again.
    pub fn unrepeatable(&self) -> Self {
        Self { steps: None, outputs: self.outputs.clone() }
    }
}

impl Domain {
    /// Rolls back, runs `set_up`, and takes a checkpoint. An error or a panic rolls back instead.
    ///
    /// Unlike a plain [`checkpoint`](Self::checkpoint), this one can be made again: when a
    /// [fault budget](crate::Policy::fault_budget) reloads the image, `set_up` runs once more in
    /// each domain that comes from it. Pointers from its earlier run are then stale, so return
    /// the ones that you need, and ask [`set_up_output`](Self::set_up_output) for them.
    pub fn set_up<T: Any + Send + Sync>(
        &mut self,
        set_up: impl Fn(&mut Domain) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Checkpoint> {
        if self.lifecycle.is_in_transaction() {
            self.check_may_save("run a set-up")?;
        }
        self.rollback()?;
        let body = Arc::new(move |domain: &mut Domain| Ok(Arc::new(set_up(domain)?) as Output));
        self.take_step(Step { body, timeout: self.lifecycle.settings().timeout })
    }

    /// What the latest [`set_up`](Self::set_up) that returns a `T` returned, for this domain.
    ///
    /// A reload takes effect at a rollback, so ask again for each request, and in a transient
    /// domain after the arguments have been copied in.
    pub fn set_up_output<T: Any>(&self) -> Result<&T> {
        let outputs = &self.lifecycle.checkpoint().set_ups.outputs;
        outputs.iter().rev().find_map(|output| output.downcast_ref()).ok_or_else(|| {
            let message = format!(
                "no set-up of this domain has returned a `{}`: ask for the type that it returns",
                type_name::<T>()
            );
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    /// Makes the checkpoint again, from the image's latest load.
    #[cold]
    pub(super) fn rebuild(&mut self) -> Result<()> {
        let Checkpoint { library, set_ups, .. } = self.lifecycle.checkpoint();
        let steps = set_ups.steps.clone().ok_or_else(unrepeatable)?;
        let (state, load_lease) = library.loaded_state()?;
        let old = self.lifecycle.switch_to(Checkpoint::of_load(library, state));
        // If this fails part of the way, the domain may be in the slot of either load.
        self.lifecycle.discard_load();
        load_lease.into_iter().for_each(LoadLease::discard);
        // An enclosing call's deadline may be the very thing that has just run out.
        let (timeout, _apart) = (self.lifecycle.settings().timeout, Enclosure::none());
        let transaction = self.lifecycle.swap_transaction(None);
        let rebuilt = self.reset().and_then(|()| {
            steps.iter().try_for_each(|step| {
                self.set_timeout(step.timeout);
                self.take_step(step.clone()).map(drop)
            })
        });
        self.set_timeout(timeout);
        self.lifecycle.swap_transaction(transaction);
        rebuilt.inspect_err(|_| drop(self.lifecycle.switch_to(old)))
    }

    fn take_step(&mut self, step: Step) -> Result<Checkpoint> {
        // The body may take checkpoints of its own, which this one replaces.
        let before = self.lifecycle.checkpoint().clone();
        let was_transient = mem::take(&mut self.lifecycle.settings_mut().is_transient);
        let output = catch_unwind(AssertUnwindSafe(|| (step.body)(self))).unwrap_or_else(|panic| {
            let message = format!("the set-up panicked: {}", panic_message(&*panic));
            Err(Error::new(ErrorKind::Callback, message))
        });
        self.set_transient(was_transient);
        let steps = before.set_ups.steps().map(|steps| appended(steps, step));
        let frozen = output.and_then(|output| {
            let outputs = appended(&self.lifecycle.checkpoint().set_ups.outputs, output);
            self.freeze(SetUps { steps, outputs })
        });
        frozen.inspect_err(|_| {
            // Undoes the half-done set-up. If that fails too, the domain refuses calls.
            self.lifecycle.switch_to(before);
            let _ = self.reset();
        })
    }
}

fn appended<T: Clone>(items: &[T], last: T) -> Arc<[T]> {
    items.iter().cloned().chain([last]).collect()
}

pub(super) fn unrepeatable() -> Error {
    let message = "the fault budget has had the image loaded again, and this domain's checkpoint \
                   cannot be made again: spawn a new domain, and use `set_up` instead of `checkpoint`";
    Error::new(ErrorKind::Unavailable, message)
}
