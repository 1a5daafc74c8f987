//! The functions and types that go with the [`sandbox`](macro@crate::sandbox) attribute.
//!
//! ```text
//!  host                                        │ guest
//!  arguments ─▶ Request ─▶ Group ─▶ Instance ──┼─▶ inside::serve ─▶ the body
//!                          pool     services ◀─┼── parcels, records, panics, nested calls, streams
//!  result ◀─ wire::Decoder ◀─ Reply ◀──────────┼── wire::Encoder
//! ```
#![allow(missing_docs, reason = "most of what is `pub` is only for the attribute's code")]

mod buffer;
mod deadlock;
mod declaration;
mod group;
mod inside;
mod instance;
mod io_error;
mod nesting;
mod object;
mod outcome;
mod passing;
mod records;
mod request;
mod service;
mod stream;
mod sys;
mod task;
mod template;
mod wire;

use std::sync::Arc;

pub use self::buffer::Buffer;
use self::declaration::Declaration;
use self::group::Group;
use crate::{Counters, Error, ErrorKind, Policy, Refusal, Result};

/// Changes the policy of a sandboxed function, or of a named domain, from its next call on.
///
/// `name` is the domain's, or else the function's or the type's, with as much of its path as sets it
/// apart. `adjust` gets the policy that the source and [`configure_all`] give, and takes the place
/// of any earlier one. The domains are made afresh, so persistent state is lost. Objects that exist
/// keep their state and their policy.
///
/// ```
/// use std::time::Duration;
///
/// #[cofferdam::sandbox(timeout = "1h")]
/// fn spin() -> cofferdam::Result<()> {
///     loop {}
/// }
///
/// cofferdam::sandbox::configure("spin", |policy| policy.timeout(Duration::from_millis(10)))?;
/// assert_eq!(spin().unwrap_err().kind(), cofferdam::ErrorKind::Timeout);
/// # Ok::<(), cofferdam::Error>(())
/// ```
pub fn configure(
    name: &str,
    adjust: impl Fn(Policy) -> Policy + Send + Sync + 'static,
) -> Result<()> {
    in_host(name, "change a policy", "configure")?.adjust(Some(Arc::new(adjust)));
    Ok(())
}

/// Does now what the first call of a sandboxed function, or into a named domain, would have to:
/// loads the image, runs `init`, and [translates](crate::Image::prepare) the functions.
///
/// `name` is as for [`configure`], which undoes this.
pub fn prepare(name: &str) -> Result<()> {
    in_host(name, "prepare a domain", "prepare")?.prepare()
}

/// What a sandboxed function, a named domain or the objects of a type have done so far.
///
/// `name` is as for [`configure`].
pub fn counters(name: &str) -> Result<Counters> {
    Ok(in_host(name, "read counters", "counters")?.meter.counters())
}

/// The last 16 things that a sandbox's calls were refused, oldest first, even if they went on.
///
/// `name` is as for [`configure`].
pub fn refusals(name: &str) -> Result<Vec<Refusal>> {
    Ok(in_host(name, "see refusals", "refusals")?.meter.refusals())
}

fn in_host(name: &str, action: &str, function: &str) -> Result<&'static Group> {
    if crate::guest::is_guest() {
        let message = format!("a guest cannot {action}: call `{function}` in the host");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Group::named(name)
}

/// Like [`configure`], for every sandboxed function, those of other crates included.
pub fn configure_all(adjust: impl Fn(Policy) -> Policy + Send + Sync + 'static) {
    template::adjust_all(Arc::new(adjust));
    Declaration::all().for_each(|declaration| declaration.group().adjust(None));
}

#[cfg(all(any(test, fuzzing), target_arch = "x86_64"))]
pub(crate) fn decode<'de, T: serde_core::Deserialize<'de>>(
    bytes: &'de [u8],
    budget: usize,
) -> wire::Result<T> {
    wire::Decoder::only(bytes, budget)
}

/// What the attribute's expansion refers to. This is no part of the interface.
#[doc(hidden)]
pub mod __private {
    pub use super::declaration::{Declaration, Options};
    pub use super::inside::{Outbox, block_on, initialise, serve};
    pub use super::object::{
        Handle, drop_object, keep_object, require_domain, take_object, with_object,
    };
    pub use super::outcome::{Outcome, WithIoError, WithOpaqueError, read};
    pub use super::passing::{Choose, Otherwise, Way, WayBack};
    pub use super::request::Request;
    pub use super::stream::{Remote, Stream};
    pub use super::sys::Inbox;
}
