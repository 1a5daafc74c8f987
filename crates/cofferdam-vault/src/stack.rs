//! Stacks inside vaults.

use std::fmt;
use std::thread::JoinHandle;

use cofferdam_os::pkey;

use super::explain;
use crate::sys::Stack;
use crate::{Error, Result};

/// A stack inside a vault, so that what the compiler spills stays off ordinary stacks.
///
/// Make one with [`VaultBuilder::stack`](crate::VaultBuilder::stack).
pub struct VaultStack(pub(super) Stack);

impl VaultStack {
    /// Runs `body` on the stack, then wipes the stack and the registers. What `body` captures,
    /// returns or allocates is in ordinary memory.
    ///
    /// Signals other than faults are blocked meanwhile. An overflow stops the process. Under keys
    /// no other thread can read the stack, and it is an error if no key can be spared.
    pub fn run<R>(&mut self, body: impl FnOnce() -> R) -> Result<R> {
        self.0.run(body).map_err(|error| explain("run on", &self.0.0.config().label, error))
    }

    /// Starts a thread that [`run`](Self::run)s `body`, and inherits none of the caller's scopes.
    pub fn spawn<R: Send + 'static>(
        mut self,
        body: impl FnOnce() -> R + Send + 'static,
    ) -> Result<JoinHandle<Result<R>>> {
        let thread =
            pkey::spawn_outside_scopes(std::thread::Builder::new(), move || self.run(body));
        thread.map_err(|cause| Error::system("start a thread", cause))
    }
}

impl fmt::Debug for VaultStack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.0.0.config().label;
        f.debug_struct("VaultStack").field("name", &format_args!("{name}")).finish_non_exhaustive()
    }
}
