//! What a sandboxed function's guest can ask for in a host call. It may be hostile, so each service
//! has a limit, and none outlasts the call.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cofferdam_runtime::monitor::host_call::REFUSED;

use super::group::Group;
use super::instance::{bad_reply, too_large};
use super::template::Settings;
use super::wire::Parcel;
use super::{deadlock, nesting, records};
use crate::domain::DomainExt;
use crate::{Domain, Error, ErrorKind, Ptr, Result};

/// Each takes the address and the length of some bytes. This one also takes the size of their
/// elements, and keeps them as the next long run of the reply.
pub(super) const PARCEL: u64 = 0x10;
/// The message of a panic that has just begun, and the address and the length of its location.
pub(super) const PANICKING: u64 = 0x11;
/// A log record or a tracing event.
pub(super) const RECORD: u64 = 0x12;
/// Arguments, and the number and a hash of the function to call. Answers with a length.
pub(super) const CALL: u64 = 0x13;
/// Room of that length for the outcome of the call.
pub(super) const FETCH: u64 = 0x14;

const MAX_LOCATION: u64 = 1 << 10;

/// The least that a parcel counts for, so that empty ones are not free.
const PARCEL_OVERHEAD: usize = 64;

/// The host's side of one instance's host calls.
pub(super) struct Desk {
    group: &'static Group,
    settings: Arc<Settings>,
    has_pending: AtomicBool,
    /// A reply has proved to be bad, so the guest's state is not to be trusted.
    is_blamed: AtomicBool,
    pending: Mutex<Pending>,
}

/// What has come in host calls during the call in progress.
#[derive(Default)]
pub(super) struct Pending {
    pub parcels: Vec<Parcel>,
    parcel_bytes: usize,
    record_bytes: usize,
    nested_outcome: Vec<u8>,
    /// The latest panic, with the stack from before it unwound.
    panic: Option<Error>,
    /// Why a service ended the call.
    verdict: Option<Error>,
}

impl Desk {
    pub fn open(domain: &mut Domain, group: &'static Group, settings: &Arc<Settings>) -> Arc<Self> {
        let (has_pending, is_blamed, pending) = Default::default();
        let desk =
            Arc::new(Self { group, settings: settings.clone(), has_pending, is_blamed, pending });
        let kept = desk.clone();
        domain.on_host_call(move |domain, service, args| {
            desk.has_pending.store(true, Relaxed);
            desk.serve(domain, service, args).map_err(|error| {
                let text = error.to_string();
                desk.pending().verdict = Some(error);
                text.into()
            })
        });
        kept
    }

    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        !(self.has_pending.load(Relaxed) | self.is_blamed.load(Relaxed))
    }

    #[inline(always)]
    pub fn clear(&self) -> Pending {
        if !self.has_pending.load(Relaxed) {
            return Pending::default();
        }
        self.has_pending.store(false, Relaxed);
        std::mem::take(&mut self.pending())
    }

    pub fn blame(&self) {
        self.is_blamed.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn take_blame(&self) -> bool {
        self.is_blamed.load(Relaxed) && self.is_blamed.swap(false, Relaxed)
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(
        &self,
        domain: &mut Domain,
        service: u64,
        [address, length, c, d, _]: [u64; 5],
    ) -> Result<u64> {
        let (bytes, limit) = ((address, length as usize), self.settings.max_reply);
        match service {
            PARCEL => {
                let mut pending = self.pending();
                let total = pending.parcel_bytes.saturating_add(bytes.1.max(PARCEL_OVERHEAD));
                if total > limit {
                    return Err(too_large(limit));
                }
                pending.parcel_bytes = total;
                pending.parcels.push(Parcel::copy(domain, address, bytes.1, c).map_err(bad_reply)?);
            }
            PANICKING => {
                let location = domain.copy_out::<u8>(Ptr::at(c), d.min(MAX_LOCATION) as usize);
                let location = String::from_utf8_lossy(&location.unwrap_or_default()).into_owned();
                self.pending().panic = Some(domain.panic_report(address, length).context(location));
            }
            RECORD => {
                let mut spent = self.pending().record_bytes;
                deadlock::holding(self.group, || records::relay(domain, bytes, &mut spent));
                self.pending().record_bytes = spent;
            }
            CALL => {
                let outcome = nesting::serve(domain, (self.group, &self.settings), bytes, [c, d]);
                let length = outcome.len() as u64;
                self.pending().nested_outcome = outcome;
                return Ok(length);
            }
            FETCH => {
                let outcome = std::mem::take(&mut self.pending().nested_outcome);
                domain.write_slice(Ptr::at(address), &outcome[..outcome.len().min(bytes.1)])?;
            }
            _ => return Ok(REFUSED),
        }
        Ok(0)
    }
}

impl Pending {
    /// The best account of a call that has ended with `error`.
    #[cold]
    pub fn explain(self, error: Error) -> Error {
        match (error.kind(), self.verdict, self.panic) {
            (ErrorKind::Callback, Some(verdict), _) => verdict,
            (ErrorKind::Panic, _, Some(panic)) if panic.message() == error.message() => panic,
            // So ends a panic that cannot unwind, as with `panic = "abort"`.
            (ErrorKind::Abort, _, Some(panic)) => panic.with_source(error.into()),
            _ => error,
        }
    }
}
