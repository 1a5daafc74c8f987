//! A session: the time for which one thread holds a library's domain. No Python code runs during it,
//! except in callbacks.

use std::sync::atomic::Ordering::Relaxed;

use cofferdam::{Access, Domain};
use pyo3::prelude::*;

use crate::block::{self, LiveBlock, Role};
use crate::error::{Failure, Result};
use crate::handle::{self, Handles};
use crate::library::{self, CheckpointState, Library, State, epoch_of};
use crate::sync::SyncedView;
use crate::sys::domain_lock::DomainGuard;
use crate::transfer::Work;
use crate::{immutable, lock};

pub struct Session<'a, 'py> {
    pub py: Python<'py>,
    pub library: &'a Library,
    pub guard: DomainGuard<'a, State>,
    /// The blocks that the call's arguments lead to.
    pub reached: &'a [LiveBlock],
    /// Where the session's own blocks start in [`State::working`].
    pub base: usize,
    /// Why the guest may crash, if it has been given a pointer that it must not follow.
    pub hint: Option<&'static str>,
    /// The bytes of strings that the session has copied out.
    pub text_copied: usize,
    /// True if the guest may have written to its copies since they were last fetched.
    pub has_run: bool,
    afterwards: Option<Box<Afterwards>>,
}

/// What must wait until Python code can run.
#[derive(Default)]
pub struct Afterwards {
    /// An object, the offset of a pointer in it, and what that keeps alive.
    pub keeps: Vec<(Py<PyAny>, usize, Py<PyAny>)>,
    pub work: Vec<Work>,
    pub views: Vec<SyncedView>,
}

impl Afterwards {
    #[inline(never)]
    fn finish(self, py: Python<'_>) -> Result<()> {
        let mut keeps = self.keeps.into_iter();
        keeps.try_for_each(|(holder, offset, target)| block::keep(holder.bind(py), offset, target))
    }
}

impl Library {
    #[inline(always)]
    pub fn session<R>(
        &self,
        py: Python<'_>,
        reached: &[LiveBlock],
        body: impl FnOnce(&mut Session) -> Result<R>,
    ) -> Result<R> {
        crate::sys::finalization::guard_thread();
        if self.needs_set_up.load(Relaxed) {
            self.set_up_again(py)?;
        }
        let mut guard = self.domain_lock.acquire(py, || self.restart())?;
        let base = guard.parts().1.working.len();
        let (hint, text_copied, afterwards) = Default::default();
        let has_run = guard.is_nested();
        let mut session = Session {
            py,
            library: self,
            guard,
            reached,
            base,
            hint,
            text_copied,
            has_run,
            afterwards,
        };
        let mut result = session.run(body);
        if result.is_err() {
            result = result.map_err(|failure| session.explain_and_recover(failure));
        }
        if session.state().holders_are_stale {
            session.publish_holders();
        }
        let afterwards = session.afterwards.take();
        drop(session);
        if let Some(afterwards) = afterwards {
            afterwards.finish(py)?;
        }
        result
    }
}

impl Session<'_, '_> {
    #[inline(always)]
    fn run<R>(&mut self, body: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        while let Some(block) = self.library.next_released() {
            self.free(block)?;
        }
        let result = body(self)?;
        if self.state().working.len() > self.base {
            self.settle()?;
        }
        Ok(result)
    }

    /// Within a callback, the blocks that have been reached join those of the call around it.
    fn settle(&mut self) -> Result<()> {
        if !self.guard.is_nested() {
            return self.write_back(self.base);
        }
        self.send_pending()?;
        let (base, state) = (self.base, self.state());
        let repeats: Vec<_> = state.working.extract_if(base.., |work| work.is_repeat).collect();
        state.sent = state.working.len();
        self.afterwards().work.extend(repeats);
        Ok(())
    }

    #[inline]
    pub fn domain(&mut self) -> &mut Domain {
        self.guard.parts().0
    }

    #[inline]
    pub fn state(&mut self) -> &mut State {
        self.guard.parts().1
    }

    pub fn afterwards(&mut self) -> &mut Afterwards {
        self.afterwards.get_or_insert_default()
    }

    #[inline]
    pub fn address_of(&mut self, handle: u64) -> Result<u64> {
        self.state().address_of(handle).ok_or_else(|| handle::unusable(handle))
    }

    #[inline]
    pub fn handle_of(&mut self, address: u64) -> u64 {
        let library = self.library;
        self.state().handle_of(address, library)
    }

    /// A handle that outlasts rollbacks.
    pub fn lasting_handle(&mut self, address: u64) -> u64 {
        let library = self.library;
        let symbols = &mut self.state().symbols;
        symbols.known(address).unwrap_or_else(|| symbols.add(address, &library.this))
    }

    fn free(&mut self, block: u64) -> Result<()> {
        let (domain, state) = self.guard.parts();
        if let Some(index) = state.grants.iter().position(|grant| grant.block.id == block)
            && let Role::Region(region) = &state.grants.swap_remove(index).block.role
        {
            lock(&self.library.rights).remove(&block);
            domain.grant(region, Access::None)?;
        }
        state.copies.free(domain, block)
    }

    pub fn checkpoint(&mut self, is_set_up: bool) -> Result<()> {
        self.send_views(0, usize::MAX)?;
        let (domain, state) = self.guard.parts();
        let checkpoint = Some(domain.checkpoint()?);
        state.saved_handles.absorb(&mut state.handles);
        state.epoch = epoch_of(domain);
        state.copies.note_checkpoint();
        let (copies, cookies) = (state.copies.clone(), state.cookies.clone());
        let handles = state.saved_handles.clone();
        let mut saved = lock(&self.library.saved);
        let has_changes =
            (std::mem::take(&mut state.has_changes) | saved.has_changes) && !is_set_up;
        *saved = CheckpointState { checkpoint, has_changes, copies, cookies, handles };
        Ok(())
    }

    #[cold]
    fn explain_and_recover(&mut self, failure: Failure) -> Failure {
        let is_sealed = failure.written_address().is_some_and(|address| self.is_sealed(address));
        let failure =
            failure.with_hint(if is_sealed { Some(immutable::ADVICE) } else { self.hint });
        if self.recover() { failure.with_lost_state() } else { failure }
    }

    /// Writes nothing back, and follows the domain if it has been rolled back. True if that has
    /// undone anything that earlier calls did.
    #[cold]
    pub fn recover(&mut self) -> bool {
        let is_nested = self.guard.is_nested();
        if !is_nested {
            self.restore_originals();
        }
        self.drop_work(self.base);
        let (py, library) = (self.py, self.library);
        let (domain, state) = self.guard.parts();
        let reloads = library.image.counters().reloads;
        // A checkpoint does not survive a reload, but `init` can make it again in a new domain.
        if reloads != state.reloads
            && !is_nested
            && library.set_up.get().is_some()
            && let Ok(fresh) = library::spawn(&library.image, None)
        {
            *domain = fresh;
            state.grants.clear();
        } else if state.epoch == epoch_of(domain) {
            return false;
        }
        let (mut saved, mut has_lost) = (lock(&library.saved), state.has_changes);
        if std::mem::replace(&mut state.reloads, reloads) != reloads {
            has_lost |= saved.has_changes;
            library.needs_set_up.store(true, Relaxed);
            (*saved, state.symbols) = (CheckpointState::default(), Handles::default());
        }
        state.return_to(&saved, domain);
        drop(saved);
        let dead = state.copies.all().map(|copy| &copy.block).filter(|block| block.is_dead(py));
        dead.for_each(|block| library.release(block.id));

        let (good, stale) = std::mem::take(&mut state.views)
            .into_iter()
            .partition(|view| state.address_of(view.handle).is_some());
        state.views = good;
        self.afterwards().views.extend::<Vec<_>>(stale);
        self.fetch_views(0, usize::MAX);
        has_lost
    }

    /// Gives the guest what the host has written to views of these bytes.
    #[inline]
    pub fn send_views(&mut self, address: u64, len: usize) -> Result<()> {
        if self.state().views.is_empty() { Ok(()) } else { self.flush_views(address, len) }
    }

    /// Sends the synced views of these bytes. A view that nobody else holds is sent for the last
    /// time.
    fn flush_views(&mut self, address: u64, len: usize) -> Result<()> {
        let (py, mut outcome) = (self.py, Ok(()));
        let (domain, state) = self.guard.parts();
        let is_finished = |view: &mut SyncedView| {
            let is_last = view.is_abandoned(py);
            let sent = (is_last || view.overlaps(address, len)).then(|| view.send(domain));
            match sent {
                Some(Err(error)) => {
                    outcome = Err(error);
                    true
                }
                Some(Ok(true)) => {
                    state.has_changes = true;
                    is_last
                }
                _ => is_last,
            }
        };
        let finished: Vec<_> = state.views.extract_if(.., is_finished).collect();
        if !finished.is_empty() {
            self.afterwards().views.extend(finished);
        }
        outcome
    }

    #[inline]
    pub fn fetch_views(&mut self, address: u64, len: usize) {
        let (domain, state) = self.guard.parts();
        let affected = state.views.iter_mut().filter(|view| view.overlaps(address, len));
        affected.for_each(|view| view.fetch(domain));
    }
}
