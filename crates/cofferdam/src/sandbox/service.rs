//! What a sandboxed function's guest can ask for in a host call. The guest may be hostile, so
//! each service has a limit, and keeps nothing beyond the call.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cofferdam_runtime::monitor::host_call::REFUSED;

use super::group::Group;
use super::instance::{bad_reply, too_large};
use super::template::Settings;
use super::wire::Parcel;
use super::{deadlock, nesting, records, sys};
use crate::domain::DomainExt;
use crate::{Domain, Error, ErrorKind, Ptr, Result};

// The first two arguments of each service are the address and the length of some bytes.

/// Keeps the bytes as the reply's next long run. Also takes the size of their elements.
pub(super) const PARCEL: u64 = 0x10;
/// Notes the message of a panic that has begun. Also takes the address and length of its location.
pub(super) const PANICKING: u64 = 0x11;
/// Relays a log record or a tracing event.
pub(super) const RECORD: u64 = 0x12;
/// Makes a nested call with the bytes as its arguments. Also takes the function's number and the
/// hash of its path. Returns the length of the outcome.
pub(super) const CALL: u64 = 0x13;
/// Overwrites the bytes with the outcome of the latest [`CALL`], or the error of a stream.
pub(super) const FETCH: u64 = 0x14;
// These use the bytes as a stream's buffer. They also take the stream's number.
pub(super) const READ: u64 = 0x15;
pub(super) const WRITE: u64 = 0x16;
pub(super) const FLUSH: u64 = 0x17;

const MAX_LOCATION: u64 = 1 << 10;

/// The least that a parcel counts for, so that empty ones are not free.
const PARCEL_OVERHEAD: usize = 64;

/// A guest holds this from a host call to its [`fetch`], since the host keeps one outcome at a time.
pub(super) fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The guest's half of [`FETCH`].
pub(super) fn fetch(length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    sys::have_filled(FETCH, &mut bytes, 0);
    bytes
}

/// The host's side of one instance's host calls.
pub(super) struct Services {
    group: &'static Group,
    settings: Arc<Settings>,
    has_pending: AtomicBool,
    /// True if a reply has proved to be bad, so that the guest must be rolled back.
    is_blamed: AtomicBool,
    pending: Mutex<Pending>,
}

/// What has come in host calls during the call in progress.
#[derive(Default)]
pub(super) struct Pending {
    pub parcels: Vec<Parcel>,
    parcel_bytes: usize,
    record_bytes: usize,
    outcome: Vec<u8>,
    /// The latest panic, with the stack from before it unwound.
    panic: Option<Error>,
    /// Why a service ended the call.
    verdict: Option<Error>,
}

impl Services {
    pub fn open(domain: &mut Domain, group: &'static Group, settings: &Arc<Settings>) -> Arc<Self> {
        let (has_pending, is_blamed, pending) = Default::default();
        let services =
            Arc::new(Self { group, settings: settings.clone(), has_pending, is_blamed, pending });
        let kept = services.clone();
        domain.on_host_call(move |domain, service, args| {
            services.has_pending.store(true, Relaxed);
            services.serve(domain, service, args).map_err(|error| {
                let text = error.to_string();
                services.pending().verdict = Some(error);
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

    pub fn is_blamed(&self) -> bool {
        self.is_blamed.load(Relaxed)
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
                self.pending().outcome = outcome;
                return Ok(length);
            }
            FETCH => {
                let outcome = std::mem::take(&mut self.pending().outcome);
                domain.write_slice(Ptr::at(address), &outcome[..outcome.len().min(bytes.1)])?;
            }
            READ | WRITE | FLUSH => {
                let serve = || sys::lent::borrow(self, |it| it.serve(domain, service, bytes, c));
                let Some(served) = deadlock::holding(self.group, serve) else { return Ok(REFUSED) };
                let (answer, error) = served?;
                self.pending().outcome = error;
                return Ok(answer);
            }
            _ => return Ok(REFUSED),
        }
        Ok(0)
    }
}

impl Pending {
    /// Replaces the error that ended a call with a more telling one, if a host call left any.
    #[cold]
    pub fn explain(self, error: Error) -> Error {
        match (error.kind(), self.verdict, self.panic) {
            (ErrorKind::Callback, Some(verdict), _) => verdict,
            (ErrorKind::Panic, _, Some(panic)) if panic.message() == error.message() => panic,
            // A panic that cannot unwind ends as an abort, as with `panic = "abort"`.
            (ErrorKind::Abort, _, Some(panic)) => panic.with_source(error.into()),
            _ => error,
        }
    }
}
