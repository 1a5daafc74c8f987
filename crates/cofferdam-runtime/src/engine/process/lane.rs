//! A guest thread on a lane runs in a *sibling*: one more child, with a mailbox of its own and the
//! same mappings. No child has a private page, so they share all memory as threads do.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::descriptor::NoHostCode;
use cofferdam_os::fork::Mutex;
use cofferdam_os::lane::Turn;

use super::child::{Child, Lost};
use super::mirror::Mirror;
use super::sys::Signal;
use super::sys::mailbox::Mailbox;
use super::{Entry, cannot_make_memory, exchange};
use crate::arch::Cpu;
use crate::engine::lane::Run;
use crate::engine::{Fault, Halt};
use crate::memory::Mapping;
use crate::{Error, ErrorKind, Result};

/// Empty while the child is in use, since no lock may be held for that long, and once it is lost.
#[derive(Clone)]
pub(super) struct Sibling(Arc<Mutex<Option<State>>>);

struct State {
    child: Child,
    mirror: Mirror,
    /// Like the first child, it is then held whenever it claims to have stopped.
    has_unreserved: bool,
}

impl Sibling {
    pub fn start(mappings: &[Mapping], mirror: Mirror, has_unreserved: bool) -> Result<Self> {
        let mailbox =
            Mailbox::with_memory_file(Mailbox::BYTES, false).map_err(cannot_make_memory)?;
        let child = Child::start(&mailbox, mappings, false)?;
        Ok(Self(Arc::new(Mutex::new(Some(State { child, mirror, has_unreserved })))))
    }

    /// Returns `false` if the child is of no more use.
    pub fn remap(&self, pieces: &[(bool, Mapping)], has_unreserved: bool) -> bool {
        let change = |state: &mut State| {
            state.has_unreserved = has_unreserved;
            state.child.change(&state.mirror.changes_for(pieces))
        };
        self.using(change).is_ok()
    }

    fn using<T>(&self, action: impl FnOnce(&mut State) -> Result<T, Lost>) -> Result<T, Lost> {
        let _scope = NoHostCode::enter();
        let mut state = self.0.lock().take().ok_or(Lost::Died(None))?;
        state.child.release()?;
        let result = action(&mut state)?;
        if state.has_unreserved {
            state.child.hold()?;
        }
        *self.0.lock() = Some(state);
        Ok(result)
    }
}

impl Run for Sibling {
    fn run(&mut self, _: &mut Turn<'_>, cpu: &mut Cpu) -> Halt {
        match self.using(|state| exchange(&mut state.child, cpu, Entry::Resume)) {
            Ok(None) => Halt::at_trampoline(cpu, cpu.ip),
            Ok(Some(Signal::Sent)) => Halt::Paused,
            Ok(Some(Signal::Syscall)) => Halt::Syscall,
            Ok(Some(Signal::ForeignSyscall)) => {
                Halt::Syscall.rewind(cpu);
                Halt::Stuck
            }
            Ok(Some(Signal::Fault { signal: libc::SIGTRAP, code, .. })) => Halt::trapped(code),
            Ok(Some(Signal::Fault { .. })) => Halt::Stuck,
            // The registers are gone, so this is a fault that no handler can take.
            Err(lost) => {
                let detail = Some(Error::from(lost).to_string().into());
                let fault = Fault { detail, ..Fault::new(ErrorKind::Killed, libc::SIGKILL, 0) };
                Halt::Faulted(Box::new(|_, _| fault))
            }
        }
    }

    fn cpu_time(&self) -> Duration {
        self.0.lock().as_ref().map_or(Duration::ZERO, |state| state.child.cpu_time())
    }
}
