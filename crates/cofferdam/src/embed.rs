//! What a binding to another language needs beyond the rest of the API.
//!
//! The C and Python interfaces and the `cofferdam` command use nothing else that is special. A
//! Rust program has no need of this module.
//!
//! | To | Use |
//! |---|---|
//! | have errors name options as the binding spells them | [`Interface`] |
//! | set a policy's options by [`Key`], and check a nested domain's policy | [`PolicyExt`] |
//! | make errors of its own | [`Error::new`](crate::Error::new), [`panic_message`] |
//! | keep its own state with a domain, and manage or scan the guest's pages | [`DomainExt`] |
//! | grant files one by one, as an interpreter imports them | [`DomainExt::admit_path`] |
//! | let its code in a guest ask the host for a service | [`host_call`], [`DomainExt::on_host_call`] |
//! | give counters and refusals for domains that it manages | [`Meter`] |
//! | show or clear the cache on disk | [`DiskCache`] |
//! | keep global tables that survive `fork`, and notice stray writes | [`Mutex`], [`OnceLock`], [`Checked`] |
//! | tell a callback from a coroutine that runs while the callback waits | [`StackMark`] |
//!
//! ```
//! use cofferdam::embed::{DomainExt, host_call};
//! use cofferdam::{Image, Policy};
//!
//! const DOUBLE: u64 = 0x100;
//!
//! extern "C" fn in_guest(number: u64) -> u64 {
//!     // SAFETY: this service takes no pointer.
//!     unsafe { host_call(DOUBLE, [number, 0, 0, 0, 0]) }
//! }
//!
//! let address = in_guest as *const () as usize;
//! let mut domain = Image::containing(address, &Policy::new())?.spawn()?;
//! domain.on_host_call(|_, service, [number, ..]| match service {
//!     DOUBLE => Ok(number.wrapping_mul(2)),
//!     _ => Ok(cofferdam::embed::REFUSED),
//! });
//! let in_guest = domain.own_function::<fn(u64) -> u64>(address)?;
//! assert_eq!(domain.call(&in_guest, (21,))?, 42);
//! # Ok::<(), cofferdam::Error>(())
//! ```

use std::ops::DerefMut;

pub use cofferdam_options::{Interface, Key, Value};
pub use cofferdam_os::checked::Checked;
pub use cofferdam_os::fork::OnceLock;
use cofferdam_os::{fork, thread};
pub use cofferdam_runtime::disk::DiskCache;
pub use cofferdam_runtime::monitor::host_call::REFUSED;
pub use cofferdam_runtime::policy::PolicyExt;

pub use crate::domain::{DomainExt, panic_message};
pub use crate::image::Meter;
pub use crate::sys::guest::host_call;
use crate::{Image, Region, Result};

/// Like [`Image::prepare`], for just the host's function at `address` and what it calls.
pub fn prepare_function(image: &Image, address: usize) -> Result<()> {
    image.prepare_own(&[address])
}

/// Fails in a forked child that could not be given a copy of the Region's contents.
///
/// Call this before using [`Region::as_host_ptr`]. Safe borrows make the check themselves.
pub fn check_contents(region: &Region) -> Result<()> {
    region.check_contents()
}

/// A mutex that `fork` waits for, so that no child inherits it locked. A panic does not poison it.
///
/// Hold it briefly, and never while a guest or the user's code runs.
#[derive(Debug, Default)]
pub struct Mutex<T>(fork::Mutex<T>);

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self(fork::Mutex::new(value))
    }

    /// Locks the mutex. Drop the guards of nested locks in the reverse of the order of locking.
    #[inline]
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.lock()
    }
}

/// A position on the host's stack, which may be a coroutine's.
#[derive(Clone, Copy, Debug)]
pub struct StackMark(thread::StackPosition);

impl StackMark {
    /// The position of the caller's frame.
    #[inline(always)]
    pub fn here() -> Self {
        Self(thread::StackPosition::here())
    }

    /// True if the caller runs beneath the marked frame, and not in another coroutine.
    #[inline]
    pub fn encloses_caller(self) -> bool {
        self.0.encloses_caller()
    }
}
