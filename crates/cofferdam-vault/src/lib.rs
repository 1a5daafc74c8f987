//! Vaults: memory that is closed except inside a scope.
//!
//! [Cofferdam](https://docs.rs/cofferdam) exports them under its feature `vault`. Use that crate.

mod builder;
mod file;
mod sealed;
mod shadow_stack;
mod stack;
mod sys;
mod technique;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::blocks::Blocks;
use cofferdam_os::fork::Mutex;
use cofferdam_os::{Access, Error, ErrorKind, Result};

pub use self::builder::VaultBuilder;
pub use self::sealed::{Seal, Sealed};
pub use self::shadow_stack::ShadowStack;
pub use self::stack::VaultStack;
pub use self::technique::Technique;
use crate::sys::{Contents, VaultError};

/// Bytes or a value that the rest of the process cannot reach, except inside a scope.
///
/// ```
/// let mut key = cofferdam::Vault::new("session key", 32)?;
/// key.write(|bytes| bytes.fill(7))?;
/// assert_eq!(key.read(|bytes| bytes[0])?, 7);
/// # Ok::<(), cofferdam::Error>(())
/// ```
///
/// A scope is a closure, so it ends on a panic too, and its borrow can neither escape
///
/// ```compile_fail
/// # let key = cofferdam::Vault::new("key", 32).unwrap();
/// let escaped = key.read(|bytes| bytes);
/// ```
///
/// nor last across an `await`:
///
/// ```compile_fail
/// # let key = cofferdam::Vault::new("key", 32).unwrap();
/// let future = key.read(|bytes| async { std::future::ready(()).await; bytes[0] });
/// ```
///
/// A vault is wiped when it is dropped. A forked child gets a copy.
pub struct Vault<T: ?Sized = [u8]> {
    pub(crate) contents: Contents<T>,
    pub(crate) blocks: Arc<Mutex<Blocks>>,
}

impl Vault {
    /// A secret vault of zeros, which any thread can read while it is open.
    pub fn new(name: &str, length: usize) -> Result<Self> {
        Self::builder(name).bytes(length)
    }

    /// A builder for any other kind of vault. Messages call the vault by `name`, which is not
    /// secret.
    pub fn builder(name: &str) -> VaultBuilder {
        VaultBuilder::new(name)
    }

    /// The vault's size in bytes.
    pub fn len(&self) -> usize {
        self.contents.pointer().len()
    }

    /// True if the vault's size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sets aside a block of the vault, aligned to 16, so that many small secrets can share one
    /// vault. Blocks open and close together.
    pub fn alloc(&self, length: usize) -> Result<Range<usize>> {
        let label = self.label();
        if self.contents.handle.is_adopted() {
            let message = format!("the vault {label} is adopted memory, which is never wiped");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.blocks.lock().take(length, self.len()).ok_or_else(|| {
            let message = format!(
                "the vault {label} has no room for {length} bytes: free a block, or use another vault"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    /// Wipes the block from [`alloc`](Self::alloc) that starts at `start`, and gives it back.
    pub fn free(&mut self, start: usize) -> Result<()> {
        let block = self.blocks.lock().find(start, self.len()).ok_or_else(|| {
            let message = format!("no block of the vault {} starts at {start}", self.label());
            Error::new(ErrorKind::InvalidInput, message)
        })?;
        self.contents.wipe(block.clone()).map_err(|error| self.cannot("open", error))?;
        self.blocks.lock().give_back(block);
        Ok(())
    }
}

impl<T: ?Sized> Vault<T> {
    /// Opens the vault for reading while `scope` runs. Scopes nest, and threads can read at once.
    #[inline(always)]
    pub fn read<R>(&self, scope: impl FnOnce(&T) -> R) -> Result<R> {
        self.contents.read(scope).map_err(|error| self.cannot("open", error))
    }

    /// Opens the vault for reading and writing while `scope` runs.
    #[inline(always)]
    pub fn write<R>(&mut self, scope: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.contents.write(scope).map_err(|error| self.cannot("open", error))
    }

    /// The technique that protects the vault, which is never [`Technique::Auto`].
    pub fn technique(&self) -> Technique {
        self.contents.handle.config().technique
    }

    /// Pins or unpins the vault. A pinned vault is never parked and, under keys, keeps its own key.
    pub fn set_pinned(&self, pinned: bool) -> Result<()> {
        self.contents.handle.set_pinned(pinned).map_err(|error| self.cannot("pin", error))
    }

    /// True if the vault has a protection key at this moment, so that a scope need not take one
    /// from another. A scheduler can prefer the work whose vault has.
    pub fn has_key(&self) -> bool {
        self.contents.handle.has_key()
    }

    /// The access that this thread's open scopes give.
    pub fn access(&self) -> Access {
        match self.contents.handle.opened_here() {
            None => Access::None,
            Some(false) => Access::Read,
            Some(true) => Access::ReadWrite,
        }
    }

    /// The vault's address, which never changes, and which leads to the contents only during a
    /// scope.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.contents.pointer().as_ptr()
    }

    /// A scope for callers who use [`as_ptr`](Self::as_ptr), and prevent data races themselves.
    #[inline(always)]
    pub fn with_raw<R>(&self, writable: bool, scope: impl FnOnce() -> R) -> Result<R> {
        self.contents.handle.with(writable, scope).map_err(|error| self.cannot("open", error))
    }

    /// Like [`with_raw`](Self::with_raw), until this thread calls [`close_raw`](Self::close_raw),
    /// drops the vault or ends.
    pub fn open_raw(&self, writable: bool) -> Result<()> {
        self.contents.handle.open(writable).map_err(|error| self.cannot("open", error))
    }

    /// Undoes this thread's latest [`open_raw`](Self::open_raw) of this vault.
    pub fn close_raw(&self) -> Result<()> {
        if self.contents.handle.close() {
            return Ok(());
        }
        let message =
            format!("cannot close the vault {}: this thread has not opened it", self.label());
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    fn label(&self) -> &str {
        &self.contents.handle.config().label
    }

    #[cold]
    fn cannot(&self, verb: &str, error: VaultError) -> Error {
        explain(verb, self.label(), error)
    }
}

impl<T: ?Sized> Drop for Vault<T> {
    fn drop(&mut self) {
        let is_last_alias = Arc::strong_count(&self.blocks) == 1;
        while is_last_alias && self.contents.handle.close() {}
    }
}

impl<T: ?Sized> fmt::Debug for Vault<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vault")
            .field("name", &format_args!("{}", self.label()))
            .field("technique", &self.technique())
            .finish_non_exhaustive()
    }
}

#[cold]
fn explain(verb: &str, label: &str, error: VaultError) -> Error {
    let (kind, why) = match error {
        VaultError::NoKey => (
            ErrorKind::Unavailable,
            "every protection key is in use: have fewer vaults open or pinned at once, or use \
             another technique"
                .into(),
        ),
        VaultError::KeysInherited => (
            ErrorKind::Unavailable,
            "threads that were started inside scopes may still have the protection keys: start \
             threads outside scopes, or use another technique"
                .into(),
        ),
        VaultError::CannotLock(errno) => (
            ErrorKind::System,
            format!(
                "its memory cannot be locked ({errno}): raise `ulimit -l`, have fewer vaults open or \
                 pinned at once, or make it with allow_swap"
            ),
        ),
        VaultError::Tampered => (ErrorKind::Tampered, "it was changed while it was closed".into()),
        VaultError::Overlaps => (ErrorKind::InvalidInput, "another vault has that memory".into()),
        VaultError::ReadOnly => (ErrorKind::InvalidInput, "it was adopted as read-only".into()),
        VaultError::System(errno @ rustix::io::Errno::NOMEM) => {
            (ErrorKind::System, format!("{errno}: check `ulimit -v` and vm.max_map_count"))
        }
        VaultError::System(errno) => (ErrorKind::System, errno.to_string()),
    };
    Error::new(kind, format!("cannot {verb} the vault {label}: {why}"))
}

/// A vault's name as messages show it: quoted and escaped.
pub fn label(vault: &Vault) -> &str {
    vault.label()
}
