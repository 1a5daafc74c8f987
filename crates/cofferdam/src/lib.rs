//! Runs unmodified native libraries in isolated, recoverable domains inside the process.
//!
//! A crash, a hang or a stray access becomes an [`Error`], the domain is rolled back, and the
//! process goes on.
//!
//! ```
//! use cofferdam::{ErrorKind, Image, Ptr};
//!
//! let zlib = Image::open("libz.so.1")?;
//! let crc32 = zlib.function::<fn(u64, Ptr<u8>, u32) -> u64>("crc32")?;
//!
//! let mut domain = zlib.spawn()?;
//! let text = domain.copy_in(b"hello")?;
//! assert_eq!(domain.call(&crc32, (0, text, 5))?, 0x3610_a686);
//!
//! let crash = domain.call(&crc32, (0, Ptr::at(8), 5)).unwrap_err();
//! assert_eq!(crash.kind(), ErrorKind::BadRead);
//! # Ok::<(), cofferdam::Error>(())
//! ```
//!
//! Start at [`#[sandbox]`](macro@sandbox) for a function of your own, at [`Image`] for a library,
//! or at [`Program`] for a whole program. A [`Policy`] says what the guest may ask of the system,
//! and a [`Vault`] keeps a secret from the rest of the process. The [`guide`] explains each.
#![cfg_attr(
    not(all(target_arch = "x86_64", feature = "sandbox", feature = "vault")),
    allow(dead_code, unused_imports, reason = "some parts serve only what is left out")
)]

#[cfg(feature = "domains")]
mod domain;
#[cfg(feature = "domains")]
pub mod embed;
#[cfg(all(any(test, fuzzing), target_arch = "x86_64"))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(feature = "domains")]
pub mod guest;
#[cfg(all(doc, not(doctest), feature = "sandbox"))]
pub mod guide;
#[cfg(feature = "domains")]
mod image;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "domains")]
mod pool;
#[cfg(feature = "domains")]
mod program;
#[cfg(feature = "domains")]
mod region;
#[cfg(feature = "sandbox")]
pub mod sandbox;
#[cfg(feature = "domains")]
mod sys;
#[cfg(feature = "domains")]
mod value;

/// Runs a function's body in a domain, so that it cannot take the process down.
///
/// ```
/// #[cofferdam::sandbox(timeout = "2s", memory = "256M")]
/// fn first(bytes: &[u8]) -> Result<u8, cofferdam::Error> {
///     Ok(bytes[0])
/// }
///
/// assert_eq!(first(b"").unwrap_err().kind(), cofferdam::ErrorKind::Panic);
/// assert_eq!(first(b"dam")?, b'd');
/// # Ok::<(), cofferdam::Error>(())
/// ```
///
/// Arguments and results are copied, as plain data or through serde. **Statics are the domain's own
/// copies**, as they were before `main`. A function that cannot return an [`Error`] panics with it.
///
/// The options are `timeout`, `memory`, `stack`, `max_reply`, `persistent`, `transient`, `domain`,
/// `init`, `instances`, `calls`, `cpus`, `max_processes`, `read`, `write`, `hide`, `presets`,
/// `engine`, `core_directory` and `policy`. On an `impl` block, the attribute gives each object a
/// domain of its own, and `handle` names the type that stands for one.
/// [The guide](guide::sandbox) explains them, and [`sandbox::configure`] changes a policy at run time.
#[cfg(feature = "sandbox")]
pub use cofferdam_macros::sandbox;
#[cfg(feature = "domains")]
pub use cofferdam_options::Preset;
#[cfg(feature = "domains")]
pub use cofferdam_os::error::CoreFile;
pub use cofferdam_os::{Access, Error, ErrorKind, Frame, Refusal, Result};
#[cfg(feature = "domains")]
pub use cofferdam_runtime::{Engine, Needs, OverBudget, Policy, Recorder};
#[cfg(feature = "vault")]
pub use cofferdam_vault::{Seal, Sealed, ShadowStack, Technique, Vault, VaultBuilder, VaultStack};

#[cfg(feature = "metrics")]
pub use self::metrics::record_metrics;
#[cfg(feature = "domains")]
pub use domain::{Canceller, Checkpoint, Domain, Image, RegionAllocator};
#[cfg(feature = "domains")]
pub use image::{Counters, Failures};
#[cfg(feature = "domains")]
pub use pool::{Lease, Pool};
#[cfg(feature = "domains")]
pub use program::{Outcome, Program, Signaller};
#[cfg(feature = "domains")]
pub use region::{Region, RegionMut, RegionRef};
#[cfg(feature = "domains")]
pub use value::{__c_struct, CType, Complex, Function, LongDouble, Ptr, Signature, c_size_of};

/// Signatures that are known only at run time, for bindings to other languages.
///
/// ```
/// use cofferdam::Image;
/// use cofferdam::dynamic::{Prototype, Type, Value};
///
/// let libm = Image::open("libm.so.6")?;
/// let ldexp = libm.function::<fn()>("ldexp")?.as_ptr();
/// let prototype = Prototype::new(&[Type::F64, Type::I32], &Type::F64)?;
///
/// let args = [Value::Float(1.5), Value::Signed(3)];
/// let result = libm.spawn()?.call_dynamic(ldexp, &prototype, args, &mut [])?;
/// assert_eq!(result, Value::Float(12.0));
/// # Ok::<(), cofferdam::Error>(())
/// ```
#[cfg(feature = "domains")]
pub mod dynamic {
    pub use crate::value::{Prototype, Type, Value};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/sandbox.md")]
struct SandboxGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/vaults.md")]
struct VaultsGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/policy.md")]
struct PolicyGuide;

/// Puts Cofferdam's signal handlers back in front of any that were installed since.
///
/// Cofferdam handles `SIGSEGV`, `SIGBUS`, `SIGILL`, `SIGFPE` and `SIGTRAP`, and passes on what no
/// guest caused. Calls put it back in front by themselves, but a thread that makes thousands a second
/// does not look at each. Call this if you install a handler that does not chain while one does.
pub fn reinstall_signal_handlers() -> Result<()> {
    cofferdam_os::signals::put_in_front()
        .map_err(|cause| Error::system("install signal handlers", cause))
}
